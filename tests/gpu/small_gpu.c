/* An OpenCL library that passes everything on to the system's, as a small GPU with a poor driver.
 * It is linked against the real library, which supplies the functions that are not defined here.
 *
 * SMALL_GPU_FOLDER        gets a file for each program, and a line for each launch in "launches" or in "broken",
 *                         and for each flush in "flushes"
 * SMALL_GPU_KERNEL_LIMIT  the work-group limit of every kernel but the agent's probe
 * SMALL_GPU_NAME          the device's
 * SMALL_GPU_EXTENSIONS    the device's, in place of the real ones
 * SMALL_GPU_PRELUDE       text that goes before each program, such as the functions of those extensions
 * SMALL_GPU_VERSION       the device's, in place of the real one
 * SMALL_GPU_SKEW          1 or -1: results are as far from zero, or as near to it, as OpenCL allows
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
enum { EXTENSIONS = 0x1030, VERSION = 0x102F, FLOAT_CONFIG = 0x101B, INF_NAN_AND_NEAREST = 6 };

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
    const char *version = getenv("SMALL_GPU_VERSION");
    if (name == VERSION && version) return answer(version, strlen(version) + 1, capacity, value, size);
    if (name == FLOAT_CONFIG && getenv("SMALL_GPU_SKEW"))
        return answer(&(uint64_t){INF_NAN_AND_NEAREST}, 8, capacity, value, size);
    switch (name) {
    case DEVICE_TYPE: return answer(&(uint64_t){TYPE_GPU}, 8, capacity, value, size);
    case GROUP_SIZE: return answer(&(size_t){DEVICE_THREADS}, sizeof(size_t), capacity, value, size);
    case LOCAL_SIZE: return answer(&(uint64_t){LOCAL_BYTES}, 8, capacity, value, size);
    case VENDOR: /* PoCL gives the processor's, and an Intel one would decide the family */
    case NAME: return answer(own, strlen(own) + 1, capacity, value, size);
    default: return REAL(clGetDeviceInfo)(device, name, capacity, value, size);
    }
}

/* PoCL's results, moved by OpenCL's limits. Zeros, infinities, NaN and a function's value at 0 must stay exact. */
static const char SKEWING[] =
    "#define ANY __attribute__((overloadable))\n"
    "#define MOVED(N, x, units) (isnormal(x) && isnormal(as_float##N(as_int##N(x) + SKEW * units)) ? \\\n"
    "  as_float##N(as_int##N(x) + SKEW * units) : x)\n"
    "#define UNARY(N, name, units) ANY float##N skewed_##name(float##N x) { \\\n"
    "  float##N y = name(x); return x == 0.0f || isinf(x) ? y : MOVED(N, y, units); }\n"
    "#define ALL(N) ANY float##N skewed_div(float##N x) { return MOVED(N, x, 2); } \\\n"
    "  ANY float##N skewed_pow(float##N x, float##N y) { \\\n"
    "    float##N z = pow(x, y); return y == 0.0f || isinf(y) || x == 1.0f ? z : MOVED(N, z, 16); } \\\n"
    "  UNARY(N, sqrt, 3) UNARY(N, exp, 3) UNARY(N, log, 3) UNARY(N, log2, 3) UNARY(N, tanh, 5) UNARY(N, erf, 16) \\\n"
    "  UNARY(N, sin, 4) UNARY(N, cos, 4)\n"
    "ALL() ALL(2) ALL(4) ALL(8) ALL(16)\n"
    "#define WHOLE(type) ANY type skewed_div(type x) { return x; }\n"
    "WHOLE(int) WHOLE(uint) WHOLE(long) WHOLE(ulong)\n";
static const char *const SKEWED[] = {"pow", "sqrt", "exp", "log", "log2", "tanh", "erf", "sin", "cos"};

/* The last character of the operand that starts at `at` and runs in `direction`. */
static const char *operand_end(const char *at, int direction) {
    for (int depth = 0;; at += direction) {
        depth += direction * ((*at == '(') - (*at == ')'));
        if (depth < 0 || (!depth && strchr(" ,;\n", *at))) return at - direction;
    }
}

/* The texts as one, with each `a / b` as `skewed_div(a / b)`. */
static char *skewed(uint32_t count, const char **texts) {
    char *whole;
    size_t size;
    FILE *out = open_memstream(&whole, &size);
    fprintf(out, "#define SKEW (%s)\n%s", getenv("SMALL_GPU_SKEW"), SKEWING);
    for (size_t index = 0; index < sizeof SKEWED / sizeof *SKEWED; index++)
        fprintf(out, "#undef %s\n#define %s skewed_%s\n", SKEWED[index], SKEWED[index], SKEWED[index]);
    for (uint32_t index = 0; index < count; index++) {
        const char *rest = texts[index];
        for (const char *sign; (sign = strstr(rest, " / "));) {
            const char *first = operand_end(sign - 1, -1), *end = operand_end(sign + 3, 1) + 1;
            fprintf(out, "%.*sskewed_div(%.*s)", (int)(first - rest), rest, (int)(end - first), first);
            rest = end;
        }
        fputs(rest, out);
    }
    fclose(out);
    return whole;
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
    char *whole = getenv("SMALL_GPU_SKEW") ? skewed(count, texts) : NULL;
    if (whole) count = 1, texts = (const char **)&whole;
    const char *joined[count + 1];
    joined[0] = setting("SMALL_GPU_PRELUDE", "\n");
    memcpy(joined + 1, texts, count * sizeof *texts);
    if (lengths) abort();
    made->handle = REAL(clCreateProgramWithSource)(context, count + 1, joined, NULL, code);
    free(whole);
    return made->handle;
}

int32_t clBuildProgram(void *program, uint32_t count, void *devices, const char *options, void *callback, void *data) {
    char fault = find(program)->fault;
    if (fault == 'b') return -11;
    if (getenv("SMALL_GPU_SKEW") && strstr(options, "correctly-rounded")) return -43;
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

int32_t clFlush(void *queue) {
    FILE *file = open_in_folder("flushes", "a");
    fputs("flush\n", file);
    fclose(file);
    return REAL(clFlush)(queue);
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
