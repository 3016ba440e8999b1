/* An OpenCL driver that allows each kernel only LIMIT threads, whatever the device's limit. The rest is the system's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum { KERNEL_WORK_GROUP_SIZE = 0x11B0, INVALID_WORK_GROUP_SIZE = -54 };

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))

int32_t clGetKernelWorkGroupInfo(void *kernel, void *device, uint32_t name, size_t size, void *value, size_t *used) {
    int32_t code = REAL(clGetKernelWorkGroupInfo)(kernel, device, name, size, value, used);
    if (name == KERNEL_WORK_GROUP_SIZE) *(size_t *)value = LIMIT;
    return code;
}

int32_t clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t axes, const size_t *offset, const size_t *total,
                               const size_t *group, uint32_t count, const void *events, void *event) {
    if (*group > LIMIT) return INVALID_WORK_GROUP_SIZE;
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, total, group, count, events, event);
}
