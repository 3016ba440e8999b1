/* gpu.h through CUDA's driver API: memory, launches and their times. */
#include "gpu_cuda.h"

static int allocate(luthier_gpu *gpu, size_t size, size_t width, luthier_gpu_memory **made, luthier_error *error) {
    *made = NULL;
    if (width) return luthier_fail(error, LUTHIER_GPU_FAILED, "CUDA kernels take no images");
    int status = luthier_cuda_enter(gpu, error);
    if (status) return status;
    luthier_gpu_memory *memory = malloc(sizeof *memory);
    if (!memory) return luthier_cuda_leave(gpu, gpu_no_memory(error));
    int code = gpu->MemAlloc(&memory->address, size ? size : 1);
    if (code)
        free(memory);
    else
        memory->size = size, *made = memory;
    return luthier_cuda_leave(gpu, luthier_cuda_check(gpu, code, error, "allocate %zu bytes", size));
}

static void release(luthier_gpu *gpu, luthier_gpu_memory *memory) {
    if (memory && !luthier_cuda_enter(gpu, NULL)) {
        luthier_cuda_wait(gpu, NULL);
        luthier_cuda_forget_graphs(gpu);
        luthier_cuda_leave(gpu, gpu->MemFree(memory->address));
    }
    free(memory);
}

static void move_timing(gpu_timing **from, gpu_timing **to) {
    gpu_timing *timing = *from;
    *from = timing->next, timing->next = *to, *to = timing;
}

/* Leaves the timing first among the spare ones, where it stays if the launch fails. */
int luthier_cuda_start_timing(luthier_gpu *gpu, double *seconds, luthier_error *error) {
    if (!gpu->spare_timings && !(gpu->spare_timings = calloc(1, sizeof(gpu_timing)))) return gpu_no_memory(error);
    gpu_timing *timing = gpu->spare_timings;
    timing->seconds = seconds;
    int code = timing->start ? 0 : gpu->EventCreate(&timing->start, 0);
    if (!code && !timing->end) code = gpu->EventCreate(&timing->end, 0);
    return luthier_cuda_check(gpu, code ? code : gpu->EventRecord(timing->start, gpu->stream), error, "time a launch");
}

int luthier_cuda_stop_timing(luthier_gpu *gpu, luthier_error *error) {
    int code = gpu->EventRecord(gpu->spare_timings->end, gpu->stream);
    if (!code) move_timing(&gpu->spare_timings, &gpu->timings);
    return luthier_cuda_check(gpu, code, error, "time a launch");
}

/* A span is a graph, as a library's run is, so the host's time for each launch is no part of it. */
static int start_span(luthier_gpu *gpu, luthier_error *error) {
    int status = luthier_cuda_submit(gpu, NULL, error);
    if (!status) luthier_cuda_gather(gpu);
    return status;
}

/* As NVIDIA documents it for cuEventElapsedTime. */
static double tick(luthier_gpu *gpu) { return (void)gpu, 0.5e-6; }

static int launch(luthier_gpu *gpu, luthier_gpu_kernel *kernel, size_t groups, size_t threads,
                  const luthier_gpu_argument *arguments, size_t count, double *seconds, luthier_error *error) {
    if (groups > (size_t)gpu->most_groups || threads > gpu->facts.most_threads || count > CUDA_MOST_PARAMETERS / 2)
        return luthier_fail(error, LUTHIER_GPU_FAILED,
                            "%s needs %zu blocks of %zu threads with %zu operands, and %s allows %d of %zu with %d",
                            kernel->symbol, groups, threads, count, gpu->facts.name, gpu->most_groups,
                            gpu->facts.most_threads, CUDA_MOST_PARAMETERS / 2);
    uintptr_t values[CUDA_MOST_PARAMETERS], *next = values;
    for (const luthier_gpu_argument *given = arguments; given < arguments + count; given++) {
        if (given->role != LUTHIER_GPU_INTEGER) *next++ = given->memory ? given->memory->address : 0;
        if (given->role == LUTHIER_GPU_BUFFER || given->role == LUTHIER_GPU_INTEGER) *next++ = given->number;
    }
    if (!groups) return 0;
    cuda_command command = {.kind = CUDA_LAUNCH, .kernel = kernel, .groups = groups, .threads = threads};
    command.count = (size_t)(next - values);
    if (!seconds) return luthier_cuda_add(gpu, command, values, error);
    int status = start_span(gpu, error);
    if (!status) status = luthier_cuda_add(gpu, command, values, error);
    return status ? status : luthier_cuda_submit(gpu, seconds, error);
}

static int finish(luthier_gpu *gpu, luthier_error *error) {
    int status = luthier_cuda_wait(gpu, error), code = 0;
    bool is_entered = !status && gpu->timings && !(status = luthier_cuda_enter(gpu, error));
    for (gpu_timing *timing; (timing = gpu->timings); move_timing(&gpu->timings, &gpu->spare_timings)) {
        float milliseconds;
        if (is_entered && !code && !(code = gpu->EventElapsedTime(&milliseconds, timing->start, timing->end)))
            *timing->seconds += milliseconds * 1e-3;
    }
    return is_entered ? luthier_cuda_leave(gpu, luthier_cuda_check(gpu, code, error, "time the kernels")) : status;
}

static void close_gpu(luthier_gpu *gpu) {
    if (!gpu) return;
    bool is_entered = !luthier_cuda_enter(gpu, NULL);
    luthier_cuda_wait(gpu, NULL);
    luthier_cuda_forget_graphs(gpu);
    if (is_entered && gpu->stage) gpu->MemFreeHost(gpu->stage);
    if (is_entered && gpu->returned) gpu->EventDestroy(gpu->returned);
    while (gpu->timings) move_timing(&gpu->timings, &gpu->spare_timings);
    for (gpu_timing *timing; (timing = gpu->spare_timings); free(timing)) {
        gpu->spare_timings = timing->next;
        if (is_entered && timing->start) gpu->EventDestroy(timing->start);
        if (is_entered && timing->end) gpu->EventDestroy(timing->end);
    }
    if (is_entered) luthier_cuda_leave(gpu, gpu->StreamDestroy(gpu->own_stream));
    if (!gpu_is_inherited(gpu->process)) gpu->DevicePrimaryCtxRelease(gpu->device);
    free(gpu);
}

static uint64_t graph_launches(const luthier_gpu *gpu) { return gpu->graph_launches; }

const luthier_gpu_driver luthier_cuda = {
    .api = "cuda",
    .open = luthier_open_cuda,
    .close = close_gpu,
    .build = luthier_cuda_build,
    .find_kernel = luthier_cuda_find_kernel,
    .release_program = luthier_cuda_release_program,
    .allocate = allocate,
    .release = release,
    .upload = luthier_cuda_upload,
    .download = luthier_cuda_download,
    .copy = luthier_cuda_copy,
    .launch = launch,
    .finish = finish,
    .start_span = start_span,
    .end_span = luthier_cuda_submit,
    .tick = tick,
    .gather = luthier_cuda_gather,
    .submit = luthier_cuda_submit,
    .reserve = luthier_cuda_reserve,
    .fetch = luthier_cuda_fetch,
    .borrow_stream = luthier_cuda_borrow_stream,
    .return_stream = luthier_cuda_return_stream,
    .check_pointer = luthier_cuda_check_pointer,
    .graph_launches = graph_launches,
};
