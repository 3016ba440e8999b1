/* The part of CUDA's driver API that Luthier uses, so that building needs no SDK, and what the gpu_cuda files share. */
#pragma once

#include "gpu_driving.h"

typedef void *cu_handle;      /* a context, stream, module, function, event, graph or node */
typedef uintptr_t cu_address; /* in the device's memory */

enum { CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222, CUDA_ERROR_NOT_FOUND = 500 };
enum {
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK = 8,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
};
enum { CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0, CU_STREAM_NON_BLOCKING = 1 };
enum { CU_JIT_ERROR_LOG_BUFFER = 5, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6 };
enum { CU_EVENT_DISABLE_TIMING = 2, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906 };
enum { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2 };
enum {
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
};

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
    cu_handle function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
    cu_handle kernel, context; /* only without a function */
} cu_kernel_node;

typedef struct {
    size_t x, y, z, level;
    int type;
    void *host;
    cu_address device;
    cu_handle array, reserved;
    size_t pitch, height;
} cu_copy_side;

/* CUDA_MEMCPY3D_v2 */
typedef struct {
    cu_copy_side from, to;
    size_t width, height, depth;
} cu_copy_node;

/* Each as (name without "cu", the suffix of its symbol, parameters). All return an error code. */
#define CUDA_FUNCTIONS(X)                                                                                             \
    X(Init, "", unsigned flags)                                                                                       \
    X(DriverGetVersion, "", int *version)                                                                             \
    X(GetErrorName, "", int code, const char **name)                                                                  \
    X(GetErrorString, "", int code, const char **text)                                                                \
    X(DeviceGetCount, "", int *count)                                                                                 \
    X(DeviceGet, "", int *device, int index)                                                                          \
    X(DeviceGetName, "", char *name, int capacity, int device)                                                        \
    X(DeviceGetAttribute, "", int *value, int attribute, int device)                                                  \
    X(DeviceTotalMem, "_v2", size_t *size, int device)                                                                \
    X(DevicePrimaryCtxRetain, "", cu_handle *context, int device)                                                     \
    X(DevicePrimaryCtxRelease, "_v2", int device)                                                                     \
    X(CtxPushCurrent, "_v2", cu_handle context)                                                                       \
    X(CtxPopCurrent, "_v2", cu_handle *context)                                                                       \
    X(StreamCreate, "", cu_handle *stream, unsigned flags)                                                            \
    X(StreamSynchronize, "", cu_handle stream)                                                                        \
    X(StreamWaitEvent, "", cu_handle stream, cu_handle event, unsigned flags)                                         \
    X(StreamIsCapturing, "", cu_handle stream, int *status)                                                           \
    X(StreamGetCtx, "", cu_handle stream, cu_handle *context)                                                         \
    X(StreamDestroy, "_v2", cu_handle stream)                                                                         \
    X(ModuleLoadDataEx, "", cu_handle *module, const void *image, unsigned count, int *options, void **values)        \
    X(ModuleGetFunction, "", cu_handle *function, cu_handle module, const char *name)                                 \
    X(ModuleUnload, "", cu_handle module)                                                                             \
    X(FuncGetAttribute, "", int *value, int attribute, cu_handle function)                                            \
    X(MemAlloc, "_v2", cu_address *address, size_t size)                                                              \
    X(MemFree, "_v2", cu_address address)                                                                             \
    X(MemAllocHost, "_v2", void **memory, size_t size)                                                                \
    X(MemFreeHost, "", void *memory)                                                                                  \
    X(PointerGetAttributes, "", unsigned count, int *attributes, void **values, cu_address pointer)                   \
    X(MemcpyHtoDAsync, "_v2", cu_address to, const void *from, size_t size, cu_handle stream)                         \
    X(MemcpyDtoHAsync, "_v2", void *to, cu_address from, size_t size, cu_handle stream)                               \
    X(MemcpyDtoDAsync, "_v2", cu_address to, cu_address from, size_t size, cu_handle stream)                          \
    X(LaunchKernel, "", cu_handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,      \
      unsigned block_y, unsigned block_z, unsigned shared_bytes, cu_handle stream, void **parameters, void **extra)   \
    X(GraphCreate, "", cu_handle *graph, unsigned flags)                                                              \
    X(GraphAddKernelNode, "_v2", cu_handle *node, cu_handle graph, const cu_handle *dependencies, size_t count,       \
      const cu_kernel_node *launch)                                                                                   \
    X(GraphAddMemcpyNode, "", cu_handle *node, cu_handle graph, const cu_handle *dependencies, size_t count,          \
      const cu_copy_node *copy, cu_handle context)                                                                    \
    X(GraphInstantiateWithFlags, "", cu_handle *executable, cu_handle graph, unsigned long long flags)                \
    X(GraphDestroy, "", cu_handle graph)                                                                              \
    X(GraphUpload, "", cu_handle executable, cu_handle stream)                                                        \
    X(GraphLaunch, "", cu_handle executable, cu_handle stream)                                                        \
    X(GraphExecDestroy, "", cu_handle executable)                                                                     \
    X(EventCreate, "", cu_handle *event, unsigned flags)                                                              \
    X(EventRecord, "", cu_handle event, cu_handle stream)                                                             \
    X(EventElapsedTime, "", float *milliseconds, cu_handle start, cu_handle end)                                      \
    X(EventDestroy, "_v2", cu_handle event)

struct luthier_gpu_memory {
    cu_address address;
    size_t size;
};

enum { CUDA_MOST_PARAMETERS = 1024 }; /* a kernel's take at most 4096 bytes */
enum { CUDA_COMMAND_BYTES = 512 << 10, CUDA_MOST_GRAPHS = 64 };
enum { CUDA_LAUNCH, CUDA_UPLOAD, CUDA_DOWNLOAD, CUDA_COPY };

/* A launch or a copy. Every field is a word, so that no padding keeps equal commands from having equal bytes. */
typedef struct {
    size_t kind;
    cu_address to, from;
    size_t size;
    luthier_gpu_kernel *kernel;
    size_t groups, threads;
    size_t count; /* of parameters, whose values follow as a word each */
} cuda_command;

/* Commands that were submitted together. */
typedef struct {
    uint64_t checksum, last_use;
    size_t size, sightings, launches;
    char *commands; /* these two once it has a graph */
    cu_handle executable;
    bool is_refused;
} cuda_graph;

typedef struct cuda_delivery cuda_delivery;

struct luthier_gpu {
#define CUDA_POINTER(name, suffix, ...) int (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(CUDA_POINTER)
    int device, ordinal, most_groups;
    cu_handle context, own_stream;
    cu_handle stream;   /* that commands go to: ours, or a borrowed one */
    cu_handle returned; /* an event: the end of the work on the stream that was borrowed last */
    uint32_t process;
    luthier_gpu_facts facts;
    gpu_timing *timings, *spare_timings; /* spare ones keep their events */

    char *stage; /* pinned, or NULL */
    size_t stage_size, staged;
    cuda_delivery *first_delivery, *last_delivery;

    cuda_graph graphs[CUDA_MOST_GRAPHS];
    uint64_t clock;  /* counts their uses */
    uint64_t graph_launches;
    size_t patience; /* how many more times than twice commands must come to get a graph */
    bool is_gathering;
    size_t command_count, command_bytes;
    _Alignas(cuda_command) char commands[CUDA_COMMAND_BYTES];
};

/* 0 if `code` is. `action` completes "CUDA could not". */
__attribute__((format(printf, 4, 5))) int luthier_cuda_check(luthier_gpu *gpu, int code, luthier_error *error,
                                                             const char *action, ...);

/* Our context is current only between these two, so any thread may call, and the caller's own context stays. */
static inline int luthier_cuda_enter(luthier_gpu *gpu, luthier_error *error) {
    if (gpu_is_inherited(gpu->process)) return gpu_refuse_child(error, LUTHIER_GPU_FAILED);
    return luthier_cuda_check(gpu, gpu->CtxPushCurrent(gpu->context), error, "use its context");
}

static inline int luthier_cuda_leave(luthier_gpu *gpu, int status) {
    cu_handle ours;
    gpu->CtxPopCurrent(&ours);
    return status;
}

int luthier_open_cuda(int32_t index, luthier_gpu **gpu, luthier_gpu_facts *facts, luthier_error *error);
int luthier_cuda_build(luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count, const char *cache_dir,
                       luthier_gpu_program **program, char *log, size_t log_capacity, luthier_error *error);
int luthier_cuda_find_kernel(luthier_gpu *gpu, luthier_gpu_program *program, const char *symbol,
                             luthier_gpu_kernel **kernel, size_t *most_threads, luthier_error *error);
void luthier_cuda_release_program(luthier_gpu *gpu, luthier_gpu_program *program);

/* These two bracket commands whose time the next `finish` collects. The context is current. */
int luthier_cuda_start_timing(luthier_gpu *gpu, double *seconds, luthier_error *error);
int luthier_cuda_stop_timing(luthier_gpu *gpu, luthier_error *error);

/* Queues a command, and submits it unless commands are being gathered. */
int luthier_cuda_add(luthier_gpu *gpu, cuda_command command, const uintptr_t *values, luthier_error *error);
void luthier_cuda_gather(luthier_gpu *gpu);
int luthier_cuda_submit(luthier_gpu *gpu, double *seconds, luthier_error *error);
/* Before any memory or kernel that they use is released. The context is current, unless this is a forked child. */
void luthier_cuda_forget_graphs(luthier_gpu *gpu);

void luthier_cuda_reserve(luthier_gpu *gpu, size_t size, size_t count);
/* Ends all commands, and hands over the data that were fetched. */
int luthier_cuda_wait(luthier_gpu *gpu, luthier_error *error);
int luthier_cuda_upload(luthier_gpu *gpu, luthier_gpu_memory *to, size_t offset, const void *from, size_t size,
                        luthier_error *error);
int luthier_cuda_fetch(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                       luthier_error *error);
int luthier_cuda_download(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                          luthier_error *error);
int luthier_cuda_copy(luthier_gpu *gpu, luthier_gpu_memory *to, size_t to_offset, luthier_gpu_memory *from,
                      size_t from_offset, size_t size, luthier_error *error);

int luthier_cuda_borrow_stream(luthier_gpu *gpu, void *stream, luthier_error *error);
int luthier_cuda_return_stream(luthier_gpu *gpu, luthier_error *error);
int luthier_cuda_check_pointer(luthier_gpu *gpu, const void *pointer, luthier_error *error);
