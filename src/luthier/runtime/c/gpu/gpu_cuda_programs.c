/* Loads CUDA modules: a cubin where one fits the card, and otherwise the PTX, which the driver compiles and caches. */
#include "gpu_cuda.h"

enum { LONGEST_LOG = 4096 };

struct luthier_gpu_program {
    luthier_gpu_kernel *kernels;
    size_t count;
    cu_handle modules[];
};

static int architecture_of(const char *ptx) {
    static const char MARK[] = ".target sm_";
    const char *digit = strstr(ptx, MARK);
    if (!digit) return 0;
    digit += sizeof MARK - 1;
    return (int)system_read_number(&digit, 10);
}

static bool load_cubin(luthier_gpu *gpu, const char *cubin, size_t size, cu_handle *loaded) {
    /* The driver reads it as an ELF file in place, so it must be aligned. */
    void *copy = malloc(size);
    bool is_loaded = copy && !gpu->ModuleLoadDataEx(loaded, memcpy(copy, cubin, size), 0, NULL, NULL);
    free(copy);
    return is_loaded;
}

/* A cubin runs only within its major version, and from its minor one on. */
static bool load_fitting_cubin(luthier_gpu *gpu, const luthier_gpu_module *module, cu_handle *loaded) {
    uint32_t own = (uint32_t)gpu->facts.architecture;
    struct {
        uint32_t architecture, size;
    } head;
    for (size_t at = 0; at + sizeof head <= module->binary_size; at += sizeof head + head.size) {
        const char *start = (const char *)module->binary + at;
        memcpy(&head, start, sizeof head);
        if (head.size > module->binary_size - at - sizeof head) break;
        bool fits = head.architecture <= own && head.architecture / 10 == own / 10;
        if (fits && load_cubin(gpu, start + sizeof head, head.size, loaded)) return true;
    }
    return false;
}

static int load(luthier_gpu *gpu, const luthier_gpu_module *module, cu_handle *loaded, char *log, size_t log_capacity,
                luthier_error *error) {
    int built = architecture_of(module->text), own = gpu->facts.architecture;
    if (built > own)
        return luthier_fail(error, LUTHIER_NO_GPU,
                            "the kernels are for sm_%d or newer, and %s is sm_%d; build with --target \"cuda "
                            "-arch=sm_%d\"",
                            built, gpu->facts.name, own, own);
    if (load_fitting_cubin(gpu, module, loaded)) return 0;
    char text[LONGEST_LOG] = "";
    int options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {text, (void *)(sizeof text - 1)};
    int code = gpu->ModuleLoadDataEx(loaded, module->text, 2, options, values);
    int status = luthier_cuda_check(gpu, code, error, "compile the kernels for sm_%d", own);
    if (code == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
        luthier_explain(error, "; update the driver (%s), or build with --target \"cuda -arch=sm_%d\"",
                        gpu->facts.driver, own);
        status = LUTHIER_NO_GPU;
    }
    if (code && *text) luthier_explain(error, ": %s", text);
    if (code && log) snprintf(log, log_capacity, "%s", text);
    return status;
}

int luthier_cuda_build(luthier_gpu *gpu, const luthier_gpu_module *modules, size_t count, const char *cache_dir,
                       luthier_gpu_program **built, char *log, size_t log_capacity, luthier_error *error) {
    (void)cache_dir;
    *built = NULL;
    if (log && log_capacity) *log = '\0';
    int status = luthier_cuda_enter(gpu, error);
    if (status) return status;
    luthier_gpu_program *program = calloc(1, sizeof *program + count * sizeof(cu_handle));
    if (!program) return luthier_cuda_leave(gpu, gpu_no_memory(error));
    uint32_t mode = system_swap_float_mode(SYSTEM_USUAL_FLOAT_MODE);
    for (size_t i = 0; i < count && !status; i++)
        if (!(status = load(gpu, &modules[i], &program->modules[i], log, log_capacity, error))) program->count++;
    system_swap_float_mode(mode);
    if (status)
        luthier_cuda_release_program(gpu, program);
    else
        *built = program;
    return luthier_cuda_leave(gpu, status);
}

int luthier_cuda_find_kernel(luthier_gpu *gpu, luthier_gpu_program *program, const char *symbol,
                             luthier_gpu_kernel **found, size_t *most_threads, luthier_error *error) {
    luthier_gpu_kernel *kernel = *found = gpu_add_kernel(&program->kernels, symbol);
    int status = kernel ? luthier_cuda_enter(gpu, error) : gpu_no_memory(error);
    if (status) return status;
    int code = CUDA_ERROR_NOT_FOUND, limit = 0;
    for (size_t i = 0; i < program->count && code == CUDA_ERROR_NOT_FOUND; i++)
        code = gpu->ModuleGetFunction(&kernel->handle, program->modules[i], symbol);
    if (!code) code = gpu->FuncGetAttribute(&limit, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel->handle);
    *most_threads = (size_t)limit;
    return luthier_cuda_leave(gpu, luthier_cuda_check(gpu, code, error, "find the kernel %s", symbol));
}

void luthier_cuda_release_program(luthier_gpu *gpu, luthier_gpu_program *program) {
    if (!program) return;
    if (!luthier_cuda_enter(gpu, NULL)) {
        luthier_cuda_wait(gpu, NULL);
        luthier_cuda_forget_graphs(gpu);
        for (size_t i = 0; i < program->count; i++) gpu->ModuleUnload(program->modules[i]);
        luthier_cuda_leave(gpu, 0);
    }
    for (luthier_gpu_kernel *kernel; (kernel = program->kernels); free(kernel)) program->kernels = kernel->next;
    free(program);
}
