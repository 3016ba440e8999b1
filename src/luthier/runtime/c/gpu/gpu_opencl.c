/* gpu.h through OpenCL: memory, launches and their times. */
#include "gpu_opencl.h"

enum { TEXEL_BYTES = 16, LAUNCHES_IN_A_FLUSH = 8 };

struct luthier_gpu_memory {
    cl_handle handle;
    size_t size, region[3]; /* the region is zeros for a buffer */
};

static const size_t ORIGIN[3];

static int check_process(const luthier_gpu *gpu, luthier_error *error) {
    return gpu_is_inherited(gpu->process) ? gpu_refuse_child(error, LUTHIER_GPU_FAILED) : 0;
}

static int allocate(luthier_gpu *gpu, size_t size, size_t width, luthier_gpu_memory **made, luthier_error *error) {
    *made = NULL;
    if (check_process(gpu, error)) return LUTHIER_GPU_FAILED;
    luthier_gpu_memory *memory = calloc(1, sizeof *memory);
    if (!memory) return gpu_no_memory(error);
    int32_t code;
    if (width) {
        cl_image_desc shape = {.type = CL_MEM_OBJECT_IMAGE2D, .width = width, .height = size / TEXEL_BYTES / width};
        cl_image_format format = {CL_RGBA, CL_FLOAT};
        cl_handle image = gpu->CreateImage(gpu->context, CL_MEM_READ_WRITE, &format, &shape, NULL, &code);
        *memory = (luthier_gpu_memory){image, width * shape.height * TEXEL_BYTES, {width, shape.height, 1}};
    } else {
        memory->handle = gpu->CreateBuffer(gpu->context, CL_MEM_READ_WRITE, size ? size : 1, NULL, &code);
        memory->size = size;
    }
    if (code)
        free(memory);
    else
        *made = memory;
    return luthier_opencl_check(code, error, "allocate %s of %zu bytes", width ? "an image" : "a buffer", size);
}

static void release(luthier_gpu *gpu, luthier_gpu_memory *memory) {
    if (memory && !gpu_is_inherited(gpu->process)) gpu->ReleaseMemObject(memory->handle);
    free(memory);
}

static int check_transfer(const luthier_gpu *gpu, const luthier_gpu_memory *memory, size_t offset, size_t size,
                          luthier_error *error) {
    if (check_process(gpu, error) || gpu_check_range(offset, size, memory->size, error)) return LUTHIER_GPU_FAILED;
    if (!*memory->region || size == memory->size) return 0;
    return luthier_fail(error, LUTHIER_GPU_FAILED, "an image of %zu bytes must be transferred whole", memory->size);
}

static int upload(luthier_gpu *gpu, luthier_gpu_memory *to, size_t offset, const void *from, size_t size,
                  luthier_error *error) {
    int status = check_transfer(gpu, to, offset, size, error);
    if (status || !size) return status;
    int32_t code =
        *to->region
            ? gpu->EnqueueWriteImage(gpu->queue, to->handle, true, ORIGIN, to->region, 0, 0, from, 0, NULL, NULL)
            : gpu->EnqueueWriteBuffer(gpu->queue, to->handle, true, offset, size, from, 0, NULL, NULL);
    return luthier_opencl_check(code, error, "send %zu bytes to the GPU", size);
}

static int download(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                    luthier_error *error) {
    int status = check_transfer(gpu, from, offset, size, error);
    if (status || !size) return status;
    int32_t code =
        *from->region
            ? gpu->EnqueueReadImage(gpu->queue, from->handle, true, ORIGIN, from->region, 0, 0, to, 0, NULL, NULL)
            : gpu->EnqueueReadBuffer(gpu->queue, from->handle, true, offset, size, to, 0, NULL, NULL);
    return luthier_opencl_check(code, error, "fetch %zu bytes from the GPU", size);
}

static int copy(luthier_gpu *gpu, luthier_gpu_memory *to, size_t to_offset, luthier_gpu_memory *from,
                size_t from_offset, size_t size, luthier_error *error) {
    int status = check_transfer(gpu, to, to_offset, size, error);
    if (!status) status = check_transfer(gpu, from, from_offset, size, error);
    if (status || !size) return status;
    int32_t code =
        gpu->EnqueueCopyBuffer(gpu->queue, from->handle, to->handle, from_offset, to_offset, size, 0, NULL, NULL);
    return luthier_opencl_check(code, error, "copy %zu bytes within the GPU", size);
}

/* Profiling slows every command on some drivers, so the queue has it only from the first timed launch. */
static int32_t start_profiling(luthier_gpu *gpu) {
    int32_t code = gpu->Finish(gpu->queue);
    if (code) return code;
    cl_handle queue = gpu->CreateCommandQueue(gpu->context, gpu->device, CL_QUEUE_PROFILING_ENABLE, &code);
    if (code) return code;
    gpu->ReleaseCommandQueue(gpu->queue);
    gpu->queue = queue, gpu->is_profiling = true;
    return 0;
}

static int32_t set_arguments(luthier_gpu *gpu, cl_handle kernel, const luthier_gpu_argument *arguments, size_t count) {
    int32_t code = 0;
    uint32_t index = 0;
    for (const luthier_gpu_argument *given = arguments; !code && given < arguments + count; given++) {
        if (given->role != LUTHIER_GPU_INTEGER)
            code = gpu->SetKernelArg(kernel, index++, sizeof(cl_handle), given->memory ? &given->memory->handle : NULL);
        if (!code && (given->role == LUTHIER_GPU_BUFFER || given->role == LUTHIER_GPU_INTEGER))
            code = gpu->SetKernelArg(kernel, index++, sizeof given->number, &given->number);
    }
    return code;
}

/* The latest timing is open until it knows where its seconds go. */
static gpu_timing *open_span(const luthier_gpu *gpu) {
    return gpu->timings && !gpu->timings->seconds ? gpu->timings : NULL;
}

static int start_span(luthier_gpu *gpu, luthier_error *error) {
    int status = check_process(gpu, error);
    if (!status && !gpu->is_profiling) status = luthier_opencl_check(start_profiling(gpu), error, "time a launch");
    if (status) return status;
    gpu_timing *timing = calloc(1, sizeof *timing);
    if (!timing) return gpu_no_memory(error);
    timing->next = gpu->timings, gpu->timings = timing;
    return 0;
}

static int end_span(luthier_gpu *gpu, double *seconds, luthier_error *error) {
    (void)error;
    gpu->timings->seconds = seconds;
    return 0;
}

static double tick(luthier_gpu *gpu) {
    size_t nanoseconds = 0;
    gpu->GetDeviceInfo(gpu->device, CL_DEVICE_PROFILING_TIMER_RESOLUTION, sizeof nanoseconds, &nanoseconds, NULL);
    return 1e-9 * (double)nanoseconds;
}

static int launch(luthier_gpu *gpu, luthier_gpu_kernel *kernel, size_t groups, size_t threads,
                  const luthier_gpu_argument *arguments, size_t count, double *seconds, luthier_error *error) {
    int status = check_process(gpu, error);
    if (status || !groups || (seconds && (status = start_span(gpu, error)))) return status;
    gpu_timing *span = open_span(gpu);
    cl_handle event = NULL;
    size_t total = groups * threads;
    int32_t code = set_arguments(gpu, kernel->handle, arguments, count);
    if (!code)
        code = gpu->EnqueueNDRangeKernel(gpu->queue, kernel->handle, 1, NULL, &total, &threads, 0, NULL,
                                         span ? &event : NULL);
    if (!code && span) {
        if (span->end) gpu->ReleaseEvent(span->end);
        *(span->start ? &span->end : &span->start) = event;
    }
    if (seconds) end_span(gpu, seconds, error);
    /* A phone's driver may start nothing before a flush, and the GPU would wait for the whole model to be queued.
     * In a span that is welcome, since the GPU then never waits for the host. */
    if (!code && !open_span(gpu) && ++gpu->unflushed == LAUNCHES_IN_A_FLUSH)
        gpu->unflushed = 0, code = gpu->Flush(gpu->queue);
    return luthier_opencl_check(code, error, "launch %s in %zu groups of %zu", kernel->symbol, groups, threads);
}

static int32_t add_time(luthier_gpu *gpu, const gpu_timing *timing) {
    if (!timing->start || !timing->seconds) return 0;
    cl_handle last = timing->end ? timing->end : timing->start;
    uint64_t start, end;
    int32_t code = gpu->GetEventProfilingInfo(timing->start, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL);
    if (!code) code = gpu->GetEventProfilingInfo(last, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
    if (!code && end > start) *timing->seconds += (double)(end - start) * 1e-9;
    return code;
}

static void drop_timings(luthier_gpu *gpu) {
    for (gpu_timing *timing; (timing = gpu->timings); free(timing)) {
        gpu->timings = timing->next;
        if (gpu_is_inherited(gpu->process)) continue;
        if (timing->start) gpu->ReleaseEvent(timing->start);
        if (timing->end) gpu->ReleaseEvent(timing->end);
    }
}

static int finish(luthier_gpu *gpu, luthier_error *error) {
    if (check_process(gpu, error)) return LUTHIER_GPU_FAILED;
    int32_t code = gpu->Finish(gpu->queue);
    gpu->unflushed = 0;
    for (const gpu_timing *timing = gpu->timings; timing && !code; timing = timing->next) code = add_time(gpu, timing);
    drop_timings(gpu);
    return luthier_opencl_check(code, error, "finish the kernels");
}

static void close_gpu(luthier_gpu *gpu) {
    if (!gpu) return;
    drop_timings(gpu);
    if (!gpu_is_inherited(gpu->process)) {
        gpu->Finish(gpu->queue);
        gpu->ReleaseCommandQueue(gpu->queue);
        gpu->ReleaseContext(gpu->context);
    }
    free(gpu);
}

const luthier_gpu_driver luthier_opencl = {
    .api = "opencl",
    .open = luthier_open_opencl,
    .close = close_gpu,
    .build = luthier_opencl_build,
    .find_kernel = luthier_opencl_find_kernel,
    .release_program = luthier_opencl_release_program,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .download = download,
    .copy = copy,
    .launch = launch,
    .finish = finish,
    .start_span = start_span,
    .end_span = end_span,
    .tick = tick,
};
