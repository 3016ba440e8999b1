/* The part of OpenCL 1.2 that Luthier uses, so that building needs no SDK, and what the gpu_opencl files share. */
#pragma once

#include "gpu_driving.h"

typedef void *cl_handle; /* a platform, device, context, queue, program, kernel, memory object or event */

typedef struct {
    uint32_t order, type;
} cl_image_format;

typedef struct {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    cl_handle buffer;
} cl_image_desc;

enum { CL_MEM_OBJECT_ALLOCATION_FAILURE = -4, CL_OUT_OF_HOST_MEMORY = -6 };
enum { CL_PLATFORM_VERSION = 0x0901, CL_CONTEXT_PLATFORM = 0x1084 };
enum { CL_DEVICE_TYPE_CPU = 2, CL_DEVICE_TYPE_GPU = 4, CL_DEVICE_TYPE_ALL = 0xFFFFFFFF };
enum {
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_IMAGE2D_MAX_WIDTH = 0x1011,
    CL_DEVICE_IMAGE2D_MAX_HEIGHT = 0x1012,
    CL_DEVICE_IMAGE_SUPPORT = 0x1016,
    CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DEVICE_VENDOR = 0x102C,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_VERSION = 0x102F,
    CL_DEVICE_EXTENSIONS = 0x1030,
};
enum { CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7, CL_QUEUE_PROFILING_ENABLE = 2, CL_MEM_READ_WRITE = 1 };
enum { CL_RGBA = 0x10B5, CL_FLOAT = 0x10DE, CL_MEM_OBJECT_IMAGE2D = 0x10F1 };
enum { CL_PROGRAM_BINARY_SIZES = 0x1165, CL_PROGRAM_BINARIES = 0x1166, CL_PROGRAM_BUILD_LOG = 0x1183 };
enum { CL_DEVICE_PROFILING_TIMER_RESOLUTION = 0x1025 };
enum { CL_KERNEL_WORK_GROUP_SIZE = 0x11B0, CL_PROFILING_COMMAND_START = 0x1282, CL_PROFILING_COMMAND_END = 0x1283 };

#define CL_QUERY uint32_t name, size_t capacity, void *value, size_t *size
#define CL_EVENTS uint32_t awaited_count, const cl_handle *awaited, cl_handle *event
#define CL_REGION const size_t *origin, const size_t *region, size_t row_pitch, size_t slice_pitch

/* Each as (result, name without "cl", parameters). No callback is ever given, so no driver thread runs our code. */
#define OPENCL_FUNCTIONS(X)                                                                                            \
    X(int32_t, GetPlatformIDs, uint32_t capacity, cl_handle *platforms, uint32_t *count)                               \
    X(int32_t, GetPlatformInfo, cl_handle platform, CL_QUERY)                                                          \
    X(int32_t, GetDeviceIDs, cl_handle platform, uint64_t type, uint32_t capacity, cl_handle *devices,                 \
      uint32_t *count)                                                                                                 \
    X(int32_t, GetDeviceInfo, cl_handle device, CL_QUERY)                                                              \
    X(cl_handle, CreateContext, const intptr_t *properties, uint32_t count, const cl_handle *devices, void *callback,  \
      void *data, int32_t *code)                                                                                       \
    X(cl_handle, CreateCommandQueue, cl_handle context, cl_handle device, uint64_t properties, int32_t *code)          \
    X(cl_handle, CreateProgramWithSource, cl_handle context, uint32_t count, const char **texts,                       \
      const size_t *lengths, int32_t *code)                                                                            \
    X(cl_handle, CreateProgramWithBinary, cl_handle context, uint32_t count, const cl_handle *devices,                 \
      const size_t *sizes, const unsigned char **binaries, int32_t *codes, int32_t *code)                              \
    X(int32_t, BuildProgram, cl_handle program, uint32_t count, const cl_handle *devices, const char *options,         \
      void *callback, void *data)                                                                                      \
    X(int32_t, GetProgramInfo, cl_handle program, CL_QUERY)                                                            \
    X(int32_t, GetProgramBuildInfo, cl_handle program, cl_handle device, CL_QUERY)                                     \
    X(cl_handle, CreateKernel, cl_handle program, const char *name, int32_t *code)                                     \
    X(int32_t, GetKernelWorkGroupInfo, cl_handle kernel, cl_handle device, CL_QUERY)                                   \
    X(int32_t, SetKernelArg, cl_handle kernel, uint32_t index, size_t size, const void *value)                         \
    X(cl_handle, CreateBuffer, cl_handle context, uint64_t flags, size_t size, void *data, int32_t *code)              \
    X(cl_handle, CreateImage, cl_handle context, uint64_t flags, const cl_image_format *format,                        \
      const cl_image_desc *shape, void *data, int32_t *code)                                                           \
    X(int32_t, EnqueueReadBuffer, cl_handle queue, cl_handle buffer, uint32_t blocks, size_t offset, size_t size,      \
      void *data, CL_EVENTS)                                                                                           \
    X(int32_t, EnqueueWriteBuffer, cl_handle queue, cl_handle buffer, uint32_t blocks, size_t offset, size_t size,     \
      const void *data, CL_EVENTS)                                                                                     \
    X(int32_t, EnqueueCopyBuffer, cl_handle queue, cl_handle from, cl_handle to, size_t from_offset, size_t to_offset, \
      size_t size, CL_EVENTS)                                                                                          \
    X(int32_t, EnqueueReadImage, cl_handle queue, cl_handle image, uint32_t blocks, CL_REGION, void *data, CL_EVENTS)  \
    X(int32_t, EnqueueWriteImage, cl_handle queue, cl_handle image, uint32_t blocks, CL_REGION, const void *data,      \
      CL_EVENTS)                                                                                                       \
    X(int32_t, EnqueueNDRangeKernel, cl_handle queue, cl_handle kernel, uint32_t dimensions, const size_t *offset,     \
      const size_t *global_size, const size_t *local_size, CL_EVENTS)                                                  \
    X(int32_t, GetEventProfilingInfo, cl_handle event, CL_QUERY)                                                       \
    X(int32_t, Flush, cl_handle queue)                                                                                 \
    X(int32_t, Finish, cl_handle queue)                                                                                \
    X(int32_t, ReleaseCommandQueue, cl_handle queue)                                                                   \
    X(int32_t, ReleaseContext, cl_handle context)                                                                      \
    X(int32_t, ReleaseEvent, cl_handle event)                                                                          \
    X(int32_t, ReleaseKernel, cl_handle kernel)                                                                        \
    X(int32_t, ReleaseMemObject, cl_handle memory)                                                                     \
    X(int32_t, ReleaseProgram, cl_handle program)

struct luthier_gpu {
#define OPENCL_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
    OPENCL_FUNCTIONS(OPENCL_POINTER)
    cl_handle platform, device, context, queue;
    uint32_t process, unflushed; /* launches since the queue was last flushed */
    bool is_profiling, divides_exactly, has_half, has_dot, has_arm_dot;
    uint64_t device_key, driver_key; /* checksums of the device's name, and of the versions */
    gpu_timing *timings;
};

/* 0 if `code` is. `action` completes "OpenCL could not". */
__attribute__((format(printf, 3, 4))) int luthier_opencl_check(int32_t code, luthier_error *error, const char *action,
                                                               ...);
int luthier_open_opencl(int32_t index, luthier_gpu **gpu, luthier_gpu_facts *facts, luthier_error *error);
int luthier_opencl_build(luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count, const char *cache_dir,
                         luthier_gpu_program **program, char *log, size_t log_capacity, luthier_error *error);
int luthier_opencl_find_kernel(luthier_gpu *gpu, luthier_gpu_program *program, const char *symbol,
                               luthier_gpu_kernel **kernel, size_t *most_threads, luthier_error *error);
void luthier_opencl_release_program(luthier_gpu *gpu, luthier_gpu_program *program);
