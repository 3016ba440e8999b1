#ifndef LUTHIER_TYPES_H
#define LUTHIER_TYPES_H

#include <stddef.h>
#include <stdint.h>

/* A dense, row-major tensor in the caller's memory. */
typedef struct {
    const char *name;    /* NULL stands for the model's tensor at the same position */
    int32_t dtype, rank; /* dtype is ONNX's number: 1 for float32, 7 for int64 */
    int64_t shape[8];
    void *data;
    size_t bytes;
} luthier_tensor;

typedef struct {
    char message[512];
} luthier_error;

/* Classes of cores. The default is the fast ones, unless more threads are asked for than there are of those. */
enum { LUTHIER_CORES_DEFAULT, LUTHIER_CORES_FAST, LUTHIER_CORES_ALL, LUTHIER_CORES_SLOW };

/* Start from zeros, which mean the defaults, and set `size`. */
typedef struct {
    size_t size;         /* sizeof(luthier_options) */
    int32_t threads;     /* the caller's included; by default, one for each core of the class */
    const char *variant; /* by default, the first that this CPU can run */
    int32_t cores;       /* LUTHIER_CORES_*, among the cores that the process may use */
    int32_t pin;         /* if not 0, each thread keeps to one of those cores */
} luthier_options;

#endif
