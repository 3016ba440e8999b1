/* What libraries and the agent need of a GPU. OpenCL and CUDA each supply it, from a driver that is found at run time.
 * One thread at a time uses a luthier_gpu, and it may be another thread each time. Commands run in the order given.
 * Functions that can fail return 0, or a status with the reason in `error`. What they fail to open, build
 * or allocate is NULL, and releasing or closing NULL does nothing.
 * No driver survives fork: once a process has opened a GPU, every call in its children fails or does nothing. */
#pragma once

#include <stdbool.h>

#include "luthier.h"

typedef struct luthier_gpu luthier_gpu;
typedef struct luthier_gpu_program luthier_gpu_program;
typedef struct luthier_gpu_kernel luthier_gpu_kernel;
typedef struct luthier_gpu_memory luthier_gpu_memory;

typedef struct {
    char name[128], vendor[64], driver[128];
    bool is_processor;     /* the driver runs kernels on the CPU */
    bool has_half;         /* float16 arithmetic */
    int32_t architecture;  /* CUDA's, such as 61 */
    int32_t units;         /* compute units, or multiprocessors; 0 if the driver does not say */
    size_t most_threads;   /* in a work-group */
    size_t shared_bytes;   /* of local memory */
    size_t image_extent;   /* the most texels along either side; 0 without images */
    uint64_t largest_size; /* of one allocation */
} luthier_gpu_facts;

/* Some kernels: OpenCL C, or PTX with cubins. `text` ends with a zero.
 * In `binary`, each cubin follows its architecture and its size, of 32 bits each. */
typedef struct {
    const char *text;
    const void *binary;
    size_t binary_size;
} luthier_gpu_module;

/* A buffer is two parameters, its memory and `number` as an offset in bytes. The others are one. */
typedef enum { LUTHIER_GPU_BUFFER, LUTHIER_GPU_IMAGE, LUTHIER_GPU_POINTER, LUTHIER_GPU_INTEGER } luthier_gpu_role;

typedef struct {
    luthier_gpu_role role;
    luthier_gpu_memory *memory;
    uint32_t number;
} luthier_gpu_argument;

typedef struct {
    const char *api; /* "opencl" or "cuda" */

    /* Devices are numbered from 0, GPUs first. LUTHIER_NO_GPU if there is no driver, or no such device. */
    int (*open)(int32_t index, luthier_gpu **gpu, luthier_gpu_facts *facts, luthier_error *error);
    /* Waits for what is under way. Programs and memory are released first, by the caller. */
    void (*close)(luthier_gpu *gpu);

    /* `cache_dir` may be NULL. On failure the compiler's log is in `log`, and its start in `error`. */
    int (*build)(luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count, const char *cache_dir,
                 luthier_gpu_program **program, char *log, size_t log_capacity, luthier_error *error);
    /* It lasts as long as its program. `most_threads` is this kernel's own limit, which may be below the device's. */
    int (*find_kernel)(luthier_gpu *gpu, luthier_gpu_program *program, const char *symbol, luthier_gpu_kernel **kernel,
                       size_t *most_threads, luthier_error *error);
    void (*release_program)(luthier_gpu *gpu, luthier_gpu_program *program);

    /* With a `width` in texels of four floats, an image of as many rows as `size` bytes fill. */
    int (*allocate)(luthier_gpu *gpu, size_t size, size_t width, luthier_gpu_memory **memory, luthier_error *error);
    void (*release)(luthier_gpu *gpu, luthier_gpu_memory *memory);
    /* These two return when the host's side is free again. An image is transferred whole. */
    int (*upload)(luthier_gpu *gpu, luthier_gpu_memory *to, size_t offset, const void *from, size_t size,
                  luthier_error *error);
    int (*download)(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                    luthier_error *error);
    /* Between buffers, or parts of one that do not overlap. */
    int (*copy)(luthier_gpu *gpu, luthier_gpu_memory *to, size_t to_offset, luthier_gpu_memory *from,
                size_t from_offset, size_t size, luthier_error *error);

    /* Returns at once. Unless `seconds` is NULL, the next `finish` adds to it the time by the device's own events. */
    int (*launch)(luthier_gpu *gpu, luthier_gpu_kernel *kernel, size_t groups, size_t threads,
                  const luthier_gpu_argument *arguments, size_t count, double *seconds, luthier_error *error);
    int (*finish)(luthier_gpu *gpu, luthier_error *error);

    /* Only launches, which are not timed themselves, may come between these. They run back to back, and the next
     * `finish` adds to `seconds` the time from the first's start to the last's end. */
    int (*start_span)(luthier_gpu *gpu, luthier_error *error);
    int (*end_span)(luthier_gpu *gpu, double *seconds, luthier_error *error);
    /* The seconds in one step of the events' clock, or 0 if the driver does not say. */
    double (*tick)(luthier_gpu *gpu);

    /* Only CUDA has the rest, which are otherwise NULL. */

    /* Launches and copies from `gather` on are held back until `submit`, a wait or a timed launch. They go as one graph
     * if the same have come before, or if `seconds` is not NULL: the next `finish` then adds their time to it. */
    void (*gather)(luthier_gpu *gpu);
    int (*submit)(luthier_gpu *gpu, double *seconds, luthier_error *error);
    /* Pins memory, if it can, so that `count` transfers of `size` bytes in all need no wait. Called at most once. */
    void (*reserve)(luthier_gpu *gpu, size_t size, size_t count);
    /* As `download`, but the data may arrive as late as the next `finish`. */
    int (*fetch)(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                 luthier_error *error);
    /* Between these, commands go to the caller's stream. All that came before is finished, or was on such a stream. */
    int (*borrow_stream)(luthier_gpu *gpu, void *stream, luthier_error *error);
    int (*return_stream)(luthier_gpu *gpu, luthier_error *error);
    /* Whether it points into this device's memory. Transfers and copies then take it as an offset into NULL. */
    int (*check_pointer)(luthier_gpu *gpu, const void *pointer, luthier_error *error);
    uint64_t (*graph_launches)(const luthier_gpu *gpu);
} luthier_gpu_driver;

extern const luthier_gpu_driver luthier_opencl, luthier_cuda;

/* Threads that never meet may go in smaller groups than were planned. False if the launch cannot keep to `limit`. */
static inline bool luthier_gpu_fit(size_t *groups, size_t *threads, bool is_cooperative, size_t limit) {
    while (*threads > limit && *threads % 2 == 0 && !is_cooperative) *threads /= 2, *groups *= 2;
    return *threads <= limit;
}
