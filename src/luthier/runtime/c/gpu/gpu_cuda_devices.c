/* Finds NVIDIA's driver, and opens one of its devices. */
#include "gpu_cuda.h"

#if defined(_WIN32)
#define LIBRARY "nvcuda.dll"
#else
#define LIBRARY "libcuda.so.1"
#endif

int luthier_cuda_check(luthier_gpu *gpu, int code, luthier_error *error, const char *action, ...) {
    if (!code) return 0;
    char text[256];
    va_list values;
    va_start(values, action);
    vsnprintf(text, sizeof text, action, values);
    va_end(values);
    const char *name, *meaning;
    int status = code == CUDA_ERROR_OUT_OF_MEMORY ? LUTHIER_NO_RESOURCES : LUTHIER_GPU_FAILED;
    if (gpu->GetErrorName(code, &name) || gpu->GetErrorString(code, &meaning))
        return luthier_fail(error, status, "CUDA could not %s (error %d)", text, code);
    return luthier_fail(error, status, "CUDA could not %s: %s (%s)", text, meaning, name);
}

static int load(luthier_gpu *gpu, luthier_error *error) {
    const char *given = getenv("LUTHIER_CUDA_LIBRARY"), *path = given && *given ? given : LIBRARY;
    char reason[256];
    void *library = system_load_library(path, reason, sizeof reason);
    if (!library)
        return luthier_fail(error, LUTHIER_NO_GPU,
                            "no CUDA driver was found (%s); install NVIDIA's driver, or set LUTHIER_CUDA_LIBRARY to "
                            "its path",
                            reason);
    const char *missing = NULL;
#define BIND(name, suffix, ...) \
    if (!(gpu->name = system_find_symbol(library, "cu" #name suffix)) && !missing) missing = "cu" #name suffix;
    CUDA_FUNCTIONS(BIND)
    if (!missing) return 0;
    return luthier_fail(error, LUTHIER_NO_GPU, "%s has no %s; install an NVIDIA driver for CUDA 12", path, missing);
}

static int find_device(luthier_gpu *gpu, int32_t index, luthier_error *error) {
    int count = 0, code = gpu->Init(0);
    if (!code) gpu->process = system_process(), code = gpu->DeviceGetCount(&count);
    if (luthier_cuda_check(gpu, code, error, "start") || !count) {
        if (!code) luthier_fail(error, 0, "CUDA has no devices");
        luthier_explain(error, "; check that nvidia-smi shows the GPU, and that CUDA_VISIBLE_DEVICES does not hide it");
        return LUTHIER_NO_GPU;
    }
    if (index < 0 || index >= count) return gpu_no_such_device(error, "CUDA", index, count);
    gpu->ordinal = index;
    return luthier_cuda_check(gpu, gpu->DeviceGet(&gpu->device, index), error, "find its device") ? LUTHIER_NO_GPU : 0;
}

static int read_facts(luthier_gpu *gpu) {
    luthier_gpu_facts *facts = &gpu->facts;
    int threads = 0, shared = 0, major = 0, minor = 0, version = 0;
    size_t size = 0;
#define READ(name, value) gpu->DeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_##name, gpu->device)
    int code = gpu->DeviceGetName(facts->name, sizeof facts->name - 1, gpu->device);
    if (!code) code = gpu->DriverGetVersion(&version);
    if (!code) code = gpu->DeviceTotalMem(&size, gpu->device);
    if (!code) code = READ(MAX_THREADS_PER_BLOCK, threads);
    if (!code) code = READ(MAX_GRID_DIM_X, gpu->most_groups);
    if (!code) code = READ(MAX_SHARED_MEMORY_PER_BLOCK, shared);
    if (!code) code = READ(MULTIPROCESSOR_COUNT, facts->units);
    if (!code) code = READ(COMPUTE_CAPABILITY_MAJOR, major);
    if (!code) code = READ(COMPUTE_CAPABILITY_MINOR, minor);
    snprintf(facts->vendor, sizeof facts->vendor, "NVIDIA");
    snprintf(facts->driver, sizeof facts->driver, "CUDA %d.%d", version / 1000, version % 1000 / 10);
    facts->architecture = 10 * major + minor, facts->largest_size = size;
    facts->has_half = facts->architecture >= 53;
    facts->most_threads = (size_t)threads, facts->shared_bytes = (size_t)shared;
    return code;
}

/* The primary context is the one that other CUDA libraries in the process use, so it costs no second copy. */
static int start(luthier_gpu *gpu, luthier_error *error) {
    int code = read_facts(gpu);
    if (!code && !(code = gpu->DevicePrimaryCtxRetain(&gpu->context, gpu->device))) {
        if (!(code = gpu->CtxPushCurrent(gpu->context)))
            code = luthier_cuda_leave(gpu, gpu->StreamCreate(&gpu->own_stream, CU_STREAM_NON_BLOCKING));
        if (code) gpu->DevicePrimaryCtxRelease(gpu->device);
    }
    gpu->stream = gpu->own_stream;
    return luthier_cuda_check(gpu, code, error, "open %s", gpu->facts.name) ? LUTHIER_NO_GPU : 0;
}

int luthier_open_cuda(int32_t index, luthier_gpu **opened, luthier_gpu_facts *facts, luthier_error *error) {
    static gpu_gate gate = {.api = "cuda"};
    *opened = NULL;
    if (!gpu_enter(&gate)) return gpu_refuse_child(error, LUTHIER_NO_GPU);
    luthier_gpu *gpu = calloc(1, sizeof *gpu);
    int status = gpu ? load(gpu, error) : gpu_no_memory(error);
    if (!status) status = find_device(gpu, index, error);
    if (!status) status = start(gpu, error);
    gpu_leave(&gate, gpu && gpu->process);
    if (status)
        free(gpu);
    else
        *opened = gpu, *facts = gpu->facts;
    return status;
}
