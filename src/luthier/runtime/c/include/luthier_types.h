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

/* Start from zeros, which mean the defaults, and set `size`. `open` keeps none of the pointers.
 * Of several models' headers, the first one included defines this type, so include the newest first. */
typedef struct {
    size_t size;         /* sizeof(luthier_options) */
    int32_t threads;     /* the caller's included; by default, one for each core of the class */
    const char *variant; /* by default, the one that best fits this CPU and the threads */
    int32_t cores;       /* LUTHIER_CORES_*, among the cores that the process may use */
    int32_t pin;         /* if not 0, each thread keeps to one of those cores */

    /* For a library with separate weights, a .params file or its contents. By default, the file beside the library. */
    const char *weights_path;
    const void *weights_data;
    size_t weights_size;

    const char *cache_dir;        /* a folder in which the library may keep files */
    const char *calibration_path; /* remembers the fastest variant; by default a file in `cache_dir`, or none */
    int64_t calibrate_ms;         /* if above 0 and `variant` is NULL, the time to spend finding that variant */

    int64_t gpu; /* for a GPU variant, the device's number, as `luthier devices` lists them */

    uint64_t seed; /* of the model's random operators. Contexts with equal seeds draw equal numbers */
} luthier_options;

#endif
