/* Builds OpenCL programs, and keeps their binaries in the caller's folder. */
#include "gpu_opencl.h"

#include "checksum.h"
#include "files.h"

struct luthier_gpu_program {
    cl_handle handle;
    luthier_gpu_kernel *kernels;
};

/* A cache file is this, then the driver's binary. Its name leaves out the driver, so an update replaces the file. */
typedef struct {
    char format[16];
    uint64_t source_key, device_key, driver_key, size, checksum;
} cache_header;

typedef struct {
    char text[320];
} build_options;

/* Denormals are flushed on processors too. Where the driver cannot round quotients and roots correctly, or the device
 * lacks an extension, the kernels do without: see codegen/opencl_maths.py and codegen/c_products.py. */
static build_options options_for(const luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count) {
    bool uses_dot = false; /* which compilers declare only for OpenCL C 3.0 */
    for (size_t i = 0; i < count && gpu->has_dot; i++) uses_dot |= strstr(modules[i].text, "dot_4x8packed") != NULL;
    build_options options;
    snprintf(options.text, sizeof options.text, "%s -w -cl-denorms-are-zero%s%s%s",
             uses_dot ? "-cl-std=CL3.0 -DLUTHIER_cl_khr_integer_dot_product" : "-cl-std=CL1.2",
             gpu->divides_exactly ? " -cl-fp32-correctly-rounded-divide-sqrt -DLUTHIER_EXACT_DRIVER" : "",
             gpu->has_half ? " -DLUTHIER_cl_khr_fp16" : "",
             gpu->has_arm_dot ? " -DLUTHIER_cl_arm_integer_dot_product_int8" : "");
    return options;
}

static cache_header header_for(const luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count,
                               const char *options) {
    uint64_t key = luthier_checksum(options, strlen(options));
    for (size_t i = 0; i < count; i++)
        key = luthier_scramble(key) + luthier_checksum(modules[i].text, strlen(modules[i].text));
    return (cache_header){"luthier-cl 1", key, gpu->device_key, gpu->driver_key, 0, 0};
}

/* NULL unless the file is whole, is for this source and driver, and the driver takes it. */
static cl_handle load_cached(luthier_gpu *gpu, const char *path, cache_header header, const char *options) {
    size_t size;
    const char *reason, *file = luthier_map_file(path, &size, &reason);
    cl_handle program = NULL;
    if (file && size > sizeof header) {
        const unsigned char *binary = (const unsigned char *)file + sizeof header;
        size_t length = size - sizeof header;
        header.size = length, header.checksum = luthier_checksum(binary, length);
        int32_t code = 0;
        if (!memcmp(file, &header, sizeof header))
            program = gpu->CreateProgramWithBinary(gpu->context, 1, &gpu->device, &length, &binary, NULL, &code);
        if (program && (code || gpu->BuildProgram(program, 1, &gpu->device, options, NULL, NULL))) {
            gpu->ReleaseProgram(program);
            program = NULL;
        }
    }
    luthier_unmap_file(file, size);
    return program;
}

static void store(luthier_gpu *gpu, const char *path, cache_header header, cl_handle program) {
    size_t size = 0;
    if (gpu->GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL) || !size) return;
    unsigned char *file = malloc(sizeof header + size), *binary = file ? file + sizeof header : NULL;
    if (file && !gpu->GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) {
        header.size = size, header.checksum = luthier_checksum(binary, size);
        memcpy(file, &header, sizeof header);
        luthier_replace_file(path, file, sizeof header + size);
    }
    free(file);
}

static void report_log(luthier_gpu *gpu, cl_handle program, char *log, size_t capacity, luthier_error *error) {
    size_t size = 0;
    gpu->GetProgramBuildInfo(program, gpu->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *whole = calloc(size + 1, 1);
    if (whole && !gpu->GetProgramBuildInfo(program, gpu->device, CL_PROGRAM_BUILD_LOG, size, whole, NULL)) {
        if (log) snprintf(log, capacity, "%s", whole);
        if (*whole) luthier_explain(error, ": %s", whole);
    }
    free(whole);
}

static int compile(luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count, const char *options,
                   cl_handle *program, char *log, size_t log_capacity, luthier_error *error) {
    const char **texts = calloc(count, sizeof *texts);
    if (!texts) return gpu_no_memory(error);
    for (size_t i = 0; i < count; i++) texts[i] = modules[i].text;
    int32_t code;
    *program = gpu->CreateProgramWithSource(gpu->context, (uint32_t)count, texts, NULL, &code);
    free(texts);
    if (code) return luthier_opencl_check(code, error, "take the kernels' source");
    code = gpu->BuildProgram(*program, 1, &gpu->device, options, NULL, NULL);
    int status = luthier_opencl_check(code, error, "compile the kernels");
    if (status) {
        report_log(gpu, *program, log, log_capacity, error);
        gpu->ReleaseProgram(*program);
    }
    return status;
}

int luthier_opencl_build(luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count, const char *cache_dir,
                         luthier_gpu_program **built, char *log, size_t log_capacity, luthier_error *error) {
    *built = NULL;
    if (log && log_capacity) *log = '\0';
    if (gpu_is_inherited(gpu->process)) return gpu_refuse_child(error, LUTHIER_GPU_FAILED);
    luthier_gpu_program *program = calloc(1, sizeof *program);
    if (!program) return gpu_no_memory(error);
    build_options options = options_for(gpu, modules, count);
    cache_header header = header_for(gpu, modules, count, options.text);
    char path[LUTHIER_LONGEST_PATH];
    unsigned long long name = luthier_scramble(header.source_key) + header.device_key;
    int length = cache_dir ? snprintf(path, sizeof path, "%s/luthier-opencl-%016llx.bin", cache_dir, name) : 0;
    bool is_cached = count && length > 0 && (size_t)length < sizeof path && *cache_dir;
    /* The compiler runs on this thread, and folds constants in its mode. */
    uint32_t mode = system_swap_float_mode(SYSTEM_USUAL_FLOAT_MODE);
    int status = 0;
    if (is_cached) program->handle = load_cached(gpu, path, header, options.text);
    if (count && !program->handle) {
        status = compile(gpu, modules, count, options.text, &program->handle, log, log_capacity, error);
        if (!status && is_cached) store(gpu, path, header, program->handle);
    }
    system_swap_float_mode(mode);
    if (status)
        free(program);
    else
        *built = program;
    return status;
}

int luthier_opencl_find_kernel(luthier_gpu *gpu, luthier_gpu_program *program, const char *symbol,
                               luthier_gpu_kernel **found, size_t *most_threads, luthier_error *error) {
    if (gpu_is_inherited(gpu->process)) return gpu_refuse_child(error, LUTHIER_GPU_FAILED);
    luthier_gpu_kernel *kernel = *found = gpu_add_kernel(&program->kernels, symbol);
    if (!kernel) return gpu_no_memory(error);
    int32_t code;
    kernel->handle = gpu->CreateKernel(program->handle, symbol, &code);
    if (code) return luthier_opencl_check(code, error, "find the kernel %s", symbol);
    code = gpu->GetKernelWorkGroupInfo(kernel->handle, gpu->device, CL_KERNEL_WORK_GROUP_SIZE, sizeof *most_threads,
                                       most_threads, NULL);
    return luthier_opencl_check(code, error, "read the limits of %s", symbol);
}

void luthier_opencl_release_program(luthier_gpu *gpu, luthier_gpu_program *program) {
    if (!program) return;
    bool is_ours = !gpu_is_inherited(gpu->process);
    for (luthier_gpu_kernel *kernel; (kernel = program->kernels); free(kernel)) {
        program->kernels = kernel->next;
        if (is_ours && kernel->handle) gpu->ReleaseKernel(kernel->handle);
    }
    if (is_ours && program->handle) gpu->ReleaseProgram(program->handle);
    free(program);
}
