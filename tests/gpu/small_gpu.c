/* An OpenCL library that passes everything on to the system's, as a small GPU with a poor driver.
 * It is linked against the real library, which supplies the functions that are not defined here.
 *
 * SMALL_GPU_FOLDER        gets a file for each program, and a line for each launch in "launches" or in "broken"
 * SMALL_GPU_KERNEL_LIMIT  the work-group limit of every kernel but the agent's probe
 * SMALL_GPU_NAME          the device's
 * SMALL_GPU_EXTENSIONS    the device's, in place of the real ones
 * SMALL_GPU_FAULTS        a letter for each distinct program, in the order that they are first seen: b fails to build,
 *                         c crashes, h hangs at its second launch, B hangs in its build, s is slow to compile */
#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEVICE_THREADS 256
#define PROBE_THREADS 128
#define LOCAL_BYTES 16384
#define SLOW_MICROSECONDS 1200000
#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))
#define QUERY uint32_t name, size_t capacity, void *value, size_t *size

enum { DEVICE_TYPE = 0x1000, GROUP_SIZE = 0x1004, LOCAL_SIZE = 0x1023, NAME = 0x102B, BUILD_LOG = 0x1183 };
enum { VENDOR = 0x102C };
enum { KERNEL_PROGRAM = 0x1194, KERNEL_GROUP_SIZE = 0x11B0, KERNEL_LOCAL_SIZE = 0x11B2, TYPE_GPU = 4 };
enum { EXTENSIONS = 0x1030 };

int32_t clGetKernelInfo(void *kernel, QUERY);

static struct program {
    void *handle;
    char fault;
    int is_probe, launches;
} programs[4096];
static size_t program_count;

static const char *setting(const char *name, const char *usual) { return getenv(name) ? getenv(name) : usual; }

static FILE *open_in_folder(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SMALL_GPU_FOLDER"), name);
    return fopen(path, mode);
}

static char fault_of(uint64_t hash) {
    char name[32];
    snprintf(name, sizeof name, "program%016llx", (unsigned long long)hash);
    FILE *file = open_in_folder(name, "r");
    if (file) {
        char known = (char)fgetc(file);
        fclose(file);
        return known;
    }
    size_t seen = 0;
    DIR *folder = opendir(getenv("SMALL_GPU_FOLDER"));
    for (struct dirent *entry; (entry = readdir(folder));) seen += !strncmp(entry->d_name, "program", 7);
    closedir(folder);
    const char *faults = setting("SMALL_GPU_FAULTS", "");
    char fault = seen < strlen(faults) ? faults[seen] : '.';
    fputc(fault, file = open_in_folder(name, "w"));
    fclose(file);
    return fault;
}

/* The latest first, since a handle may be given out again. */
static struct program *find(void *handle) {
    for (size_t index = program_count; index--;)
        if (programs[index].handle == handle) return &programs[index];
    abort();
}

static struct program *program_of(void *kernel) {
    void *handle;
    clGetKernelInfo(kernel, KERNEL_PROGRAM, sizeof handle, &handle, NULL);
    return find(handle);
}

static size_t limit_of(void *kernel) {
    return program_of(kernel)->is_probe ? PROBE_THREADS : (size_t)atoi(setting("SMALL_GPU_KERNEL_LIMIT", "32"));
}

static int32_t answer(const void *data, size_t length, size_t capacity, void *value, size_t *size) {
    if (size) *size = length;
    if (value && capacity < length) return -30;
    if (value) memcpy(value, data, length);
    return 0;
}

int32_t clGetDeviceInfo(void *device, QUERY) {
    const char *own = setting("SMALL_GPU_NAME", "Small GPU");
    if (!strcmp(own, "crash")) raise(SIGSEGV);
    const char *extensions = getenv("SMALL_GPU_EXTENSIONS");
    if (name == EXTENSIONS && extensions) return answer(extensions, strlen(extensions) + 1, capacity, value, size);
    switch (name) {
    case DEVICE_TYPE: return answer(&(uint64_t){TYPE_GPU}, 8, capacity, value, size);
    case GROUP_SIZE: return answer(&(size_t){DEVICE_THREADS}, sizeof(size_t), capacity, value, size);
    case LOCAL_SIZE: return answer(&(uint64_t){LOCAL_BYTES}, 8, capacity, value, size);
    case VENDOR: /* PoCL gives the processor's, and an Intel one would decide the family */
    case NAME: return answer(own, strlen(own) + 1, capacity, value, size);
    default: return REAL(clGetDeviceInfo)(device, name, capacity, value, size);
    }
}

void *clCreateProgramWithSource(void *context, uint32_t count, const char **texts, const size_t *lengths,
                                int32_t *code) {
    struct program *made = &programs[program_count++];
    uint64_t hash = 0;
    for (uint32_t index = 0; index < count; index++) {
        made->is_probe |= strstr(texts[index], "luthier_probe") != NULL;
        for (const char *at = texts[index]; *at; at++) hash = hash * 1099511628211u + (uint8_t)*at;
    }
    made->fault = made->is_probe ? '.' : fault_of(hash);
    return made->handle = REAL(clCreateProgramWithSource)(context, count, texts, lengths, code);
}

int32_t clBuildProgram(void *program, uint32_t count, void *devices, const char *options, void *callback, void *data) {
    char fault = find(program)->fault;
    if (fault == 'b') return -11;
    if (fault == 's') usleep(SLOW_MICROSECONDS);
    while (fault == 'B') pause();
    return REAL(clBuildProgram)(program, count, devices, options, callback, data);
}

int32_t clGetProgramBuildInfo(void *program, void *device, QUERY) {
    static const char log[] = "<source>:3:1: error: out of registers\n1 error generated.";
    if (name == BUILD_LOG && find(program)->fault == 'b') return answer(log, sizeof log, capacity, value, size);
    return REAL(clGetProgramBuildInfo)(program, device, name, capacity, value, size);
}

int32_t clGetKernelWorkGroupInfo(void *kernel, void *device, QUERY) {
    if (name == KERNEL_GROUP_SIZE) return answer(&(size_t){limit_of(kernel)}, sizeof(size_t), capacity, value, size);
    return REAL(clGetKernelWorkGroupInfo)(kernel, device, name, capacity, value, size);
}

int32_t clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t dimensions, const size_t *offset,
                               const size_t *global, const size_t *local, uint32_t count, const void *awaited,
                               void *event) {
    struct program *own = program_of(kernel);
    uint64_t local_bytes = 0;
    if (clGetKernelWorkGroupInfo(kernel, NULL, KERNEL_LOCAL_SIZE, sizeof local_bytes, &local_bytes, NULL)) abort();
    int is_broken = local[0] > limit_of(kernel) || local_bytes > LOCAL_BYTES;
    FILE *file = open_in_folder(is_broken ? "broken" : "launches", "a");
    fprintf(file, "%zu %llu\n", local[0], (unsigned long long)local_bytes);
    fclose(file);
    if (is_broken) return -54;
    if (own->fault == 'c') raise(SIGSEGV);
    if (own->fault == 's' && !own->launches) usleep(SLOW_MICROSECONDS);
    while (own->fault == 'h' && own->launches) pause();
    own->launches++;
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, dimensions, offset, global, local, count, awaited, event);
}
