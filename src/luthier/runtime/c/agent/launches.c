/* Runs a job's timed calls on a GPU. The host lays the job's buffers out, and they cross when the other side needs
 * them, which is never timed. */
#include "batch.h"

/* Seconds between two events. Starting the launches takes some microseconds, which must not count for much either. */
#define SHORTEST_SPAN 500e-6
#define FEWEST_TICKS 200
/* A span's launches must fit in a driver's queue, or in one graph. Each counts for its buffers and a few more. */
#define MOST_WORDS 16384
#define LAUNCH_WORDS 16

struct mirror {
    luthier_gpu_memory *memory; /* NULL if no launch uses the buffer */
    enum { HOST_IS_NEWER, BOTH_ALIKE, GPU_IS_NEWER } state;
};

/* This child's. */
static const luthier_gpu_driver *driver;
static luthier_gpu *gpu;
static luthier_gpu_memory *status_word; /* where kernels report an index out of range */
static luthier_error error;

/* After an error a driver's state is unknown, so the other jobs get a new child. */
static void require(int status) {
    if (status) child_fails("%s", error.message);
}

void launches_open(const batch *work) {
    static luthier_gpu_facts facts;
    driver = work->gpu.driver;
    if (!gpu) require(child_open_gpu(&work->gpu, &gpu, &facts, &error));
    if (strcmp(facts.name, work->gpu_name) != 0)
        child_fails("its GPU was %s, and is now %s", work->gpu_name, facts.name);
    if (!status_word) require(driver->allocate(gpu, sizeof(int32_t), 0, &status_word, &error));
}

static bool find_kernel(job *work, invocation *call, verdict *result) {
    size_t limit;
    if (driver->find_kernel(gpu, work->program, call->symbol, &call->gpu_kernel, &limit, &error))
        return condemn(result, FAILURE_DEVICE_BUILD_FAILED, "%s", error.message);
    size_t groups = (size_t)call->items, threads = call->threads;
    if (!luthier_gpu_fit(&groups, &threads, call->is_cooperative, limit))
        return condemn(result, FAILURE_INVALID,
                       "a work-group of %zu is above the driver's limit of %zu for this kernel", call->threads, limit);
    call->items = (int64_t)groups;
    call->threads = threads;
    return true;
}

bool launches_build(job *work, verdict *result) {
    if (!*work->module.text) return true;
    char log[MESSAGE_SIZE] = "";
    if (driver->build(gpu, &work->module, 1, NULL, &work->program, log, sizeof log, &error))
        return condemn(result, FAILURE_DEVICE_BUILD_FAILED, "%s", *log ? log : error.message);
    for (invocation *call = work->timed.items; call < work->timed.items + work->timed.count; call++)
        if (call->threads && !find_kernel(work, call, result)) return false;
    return true;
}

void launches_bind(job *work) {
    work->passes = 1;
    work->mirrors = calloc(work->buffer_count + 1, sizeof *work->mirrors);
    if (!work->mirrors) child_fails("there is no memory for a job");
    for (invocation *call = work->timed.items; call < work->timed.items + work->timed.count; call++) {
        if (!call->threads) continue;
        for (size_t index = 0; index < call->buffers.count; index++) {
            size_t number = call->buffers.items[index], width = call->widths.items[index];
            size_t size = work->buffers[number].size;
            luthier_gpu_memory **memory = &work->mirrors[number].memory;
            if (!*memory) require(driver->allocate(gpu, size ? size : 1, width, memory, &error));
            luthier_gpu_role role = width ? LUTHIER_GPU_IMAGE : LUTHIER_GPU_BUFFER;
            call->gpu_arguments[index] = (luthier_gpu_argument){role, *memory, 0};
        }
        call->gpu_arguments[call->buffers.count] = (luthier_gpu_argument){LUTHIER_GPU_POINTER, status_word, 0};
        call->gpu_arguments[call->buffers.count + 1] = (luthier_gpu_argument){LUTHIER_GPU_INTEGER, NULL, 0};
    }
}

static void bring_to_gpu(const job *work, size_t number) {
    struct mirror *copy = &work->mirrors[number];
    const buffer *memory = &work->buffers[number];
    if (copy->state != HOST_IS_NEWER) return;
    if (memory->size) require(driver->upload(gpu, copy->memory, 0, memory->data, memory->size, &error));
    copy->state = BOTH_ALIKE;
}

/* The host may then change what kernels write: the poisoned buffers. */
void launches_download(const job *work) {
    for (size_t index = 0; index < work->poisoned.count; index++) {
        struct mirror *copy = &work->mirrors[work->poisoned.items[index]];
        const buffer *memory = &work->buffers[work->poisoned.items[index]];
        if (copy->state == GPU_IS_NEWER && memory->size)
            require(driver->download(gpu, memory->data, copy->memory, 0, memory->size, &error));
        copy->state = HOST_IS_NEWER;
    }
}

void launches_upload(const job *work) {
    for (size_t index = 0; index < work->poisoned.count; index++)
        work->mirrors[work->poisoned.items[index]].state = HOST_IS_NEWER;
    for (size_t number = 0; number < work->buffer_count; number++)
        if (work->mirrors[number].memory) bring_to_gpu(work, number);
}

/* Times so many passes over these launches, between two events. */
static void run_span(const job *work, const invocation *first, const invocation *end, size_t passes, double *seconds) {
    for (const invocation *call = first; call < end; call++)
        for (size_t index = 0; call->items && index < call->buffers.count; index++) {
            bring_to_gpu(work, call->buffers.items[index]);
            work->mirrors[call->buffers.items[index]].state = GPU_IS_NEWER;
        }
    require(driver->start_span(gpu, &error));
    for (size_t pass = 0; pass < passes; pass++)
        for (const invocation *call = first; call < end; call++)
            require(driver->launch(gpu, call->gpu_kernel, (size_t)call->items, call->threads, call->gpu_arguments,
                                   call->buffers.count + (call->reports_errors ? 2 : 0), NULL, &error));
    require(driver->end_span(gpu, seconds, &error));
    require(driver->finish(gpu, &error));
}

/* The seconds for one pass are by the device's own events, and by the clock for any call that stays on the host.
 * Each pass takes the calls in order, so a kernel finds what a pass of its own would have left. */
bool launches_run(const job *work, double *seconds, verdict *result) {
    const invocation *end = work->timed.items + work->timed.count;
    int32_t status = 0;
    bool reports_errors = false;
    for (const invocation *call = work->timed.items; call < end; call++) reports_errors |= call->reports_errors;
    if (reports_errors) require(driver->upload(gpu, status_word, 0, &status, sizeof status, &error));
    *seconds = 0;
    for (invocation *call = work->timed.items; call < end; call++) {
        if (call->threads) {
            const invocation *first = call;
            while (call + 1 < end && call[1].threads) call++;
            run_span(work, first, call + 1, work->passes, seconds);
            continue;
        }
        launches_download(work);
        double start = now();
        if (!job_run(&(invocations){call, 1}, result)) return false;
        *seconds += now() - start;
    }
    *seconds /= (double)work->passes;
    if (reports_errors) require(driver->download(gpu, &status, status_word, 0, sizeof status, &error));
    if (status) condemn(result, FAILURE_WRONG_RESULT, "a kernel reported error %d", (int)status);
    return !status;
}

/* Gives the job more passes, if its last run was too short for the clock. That run took `wall_seconds` in all. */
bool launches_lengthen(job *work, double seconds, double wall_seconds) {
    size_t words = 0, before = work->passes;
    for (const invocation *call = work->timed.items; call < work->timed.items + work->timed.count; call++) {
        if (!call->threads) return false;
        words += call->buffers.count + LAUNCH_WORDS;
    }
    double ticks = FEWEST_TICKS * driver->tick(gpu), wanted = ticks > SHORTEST_SPAN ? ticks : SHORTEST_SPAN;
    while (words && seconds * (double)work->passes < wanted && 2 * work->passes * words <= MOST_WORDS &&
           (wall_seconds *= 2) < LONGEST_SPAN)
        work->passes *= 2;
    return work->passes > before;
}

void launches_release(job *work) {
    for (size_t number = 0; work->mirrors && number < work->buffer_count; number++)
        driver->release(gpu, work->mirrors[number].memory);
    driver->release_program(gpu, work->program);
    free(work->mirrors);
}
