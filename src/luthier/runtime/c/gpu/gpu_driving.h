/* What the OpenCL and CUDA sides of gpu.h have in common. */
#pragma once

#include "error.h"
#include "gpu.h"

static inline int gpu_no_memory(luthier_error *error) {
    return luthier_fail(error, LUTHIER_NO_RESOURCES, "out of memory while driving the GPU");
}

/* A forked child has the driver's locks but not its threads, so a call there could wait for ever. */
static inline bool gpu_is_inherited(uint32_t process) { return process != system_process(); }

static inline int gpu_refuse_child(luthier_error *error, int status) {
    return luthier_fail(error, status,
                        "the GPU driver was started before this process was forked, and cannot work here; open the "
                        "model only after forking, or start a new program (in Python, the \"spawn\" method)");
}

/* Which process started a driver. Each library has its own copy of this runtime, and must see what the others did.
 * So the mark is a mapping with a name, which a forked child inherits and a new program does not. */
#if defined(__ANDROID__) || defined(_WIN32)

/* Apps do not fork, and on old Androids memfd_create may end them. */
static inline uint32_t gpu_read_mark(const char *api) { return (void)api, 0; }
static inline void gpu_leave_mark(const char *api) { (void)api; }

#else

enum { GPU_LONGEST_MARK = 64, GPU_CLOSE_ON_EXEC = 1 };

/* 0 if there is none. */
static inline uint32_t gpu_read_mark(const char *api) {
    char start[GPU_LONGEST_MARK], chunk[4096];
    snprintf(start, sizeof start, "/memfd:luthier-%s-started-by-", api);
    int file = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    uint32_t process = 0;
    const char *next = start;
    bool is_whole = false;
    for (ssize_t count; !is_whole && (count = read(file, chunk, sizeof chunk)) > 0;)
        for (const char *at = chunk; at < chunk + count && !is_whole; at++)
            if (*next)
                next = *at == *next ? next + 1 : start;
            else if (!(is_whole = *at < '0' || *at > '9'))
                process = 10 * process + (uint32_t)(*at - '0');
    close(file);
    return process;
}

static inline void gpu_leave_mark(const char *api) {
    if (gpu_read_mark(api)) return;
    char name[GPU_LONGEST_MARK];
    snprintf(name, sizeof name, "luthier-%s-started-by-%u", api, (unsigned)system_process());
    int file = (int)syscall(SYS_memfd_create, name, GPU_CLOSE_ON_EXEC);
    if (file < 0) return;
    mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, 0);
    close(file);
}

#endif

/* One for each driver. Starts take turns, because some drivers show no devices while another thread starts them. */
typedef struct {
    const char *api;
    _Atomic uint32_t process, is_busy;
    bool is_started;
    uint32_t float_mode;
} gpu_gate;

/* False in a forked child. The driver's threads inherit the floating-point mode, and loading it may change ours. */
static inline bool gpu_enter(gpu_gate *gate) {
    uint32_t starter = gate->process ? 0 : gpu_read_mark(gate->api);
    if (starter && gpu_is_inherited(starter)) return false;
    for (;; system_nap()) {
        uint32_t first = 0;
        if (!atomic_compare_exchange_strong(&gate->process, &first, system_process()) && gpu_is_inherited(first))
            return false;
        if (!atomic_exchange(&gate->is_busy, 1)) break;
    }
    gate->process = system_process();
    gate->float_mode = system_swap_float_mode(SYSTEM_USUAL_FLOAT_MODE);
    return true;
}

static inline void gpu_leave(gpu_gate *gate, bool has_started) {
    system_swap_float_mode(gate->float_mode);
    if (has_started && !gate->is_started) gpu_leave_mark(gate->api);
    gate->is_started |= has_started;
    if (!gate->is_started) gate->process = 0;
    gate->is_busy = 0;
}

static inline int gpu_no_such_device(luthier_error *error, const char *api, int32_t index, int count) {
    return luthier_fail(error, LUTHIER_NO_GPU, "there is no %s device %d; choose a GPU from 0 to %d", api, (int)index,
                        count - 1);
}

static inline int gpu_check_range(size_t offset, size_t size, size_t whole, luthier_error *error) {
    if (offset <= whole && size <= whole - offset) return 0;
    return luthier_fail(error, LUTHIER_GPU_FAILED, "%zu bytes at %zu lie outside GPU memory of %zu bytes", size, offset,
                        whole);
}

struct luthier_gpu_kernel {
    luthier_gpu_kernel *next; /* of its program */
    void *handle;             /* NULL if the driver did not find it */
    char symbol[];
};

/* NULL if there is no memory. */
static inline luthier_gpu_kernel *gpu_add_kernel(luthier_gpu_kernel **kernels, const char *symbol) {
    luthier_gpu_kernel *kernel = calloc(1, sizeof *kernel + strlen(symbol) + 1);
    if (!kernel) return NULL;
    memcpy(kernel->symbol, symbol, strlen(symbol));
    kernel->next = *kernels;
    return *kernels = kernel;
}

/* One launch or several, whose time the next `finish` collects. */
typedef struct gpu_timing {
    struct gpu_timing *next;
    void *start, *end; /* events. On OpenCL, those of the first launch and of the last, if that is another */
    double *seconds;
} gpu_timing;
