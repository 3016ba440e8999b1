/* Reading a batch, and giving one of its jobs its code and memory. */
#include "batch.h"

#include <float.h>

#define MOST_LABELLED 64

static size_t read_size(request *incoming) { return (size_t)read_integer(incoming, 0, LARGEST_BUFFER); }

static int read_dtype(request *incoming) {
    int dtype = (int)read_integer(incoming, 0, 255);
    if (element_size(dtype) == 0) incoming->malformed = true;
    return dtype;
}

static size_t read_element_count(request *incoming) { return (size_t)read_integer(incoming, 0, LARGEST_BUFFER / 8); }

static numbers read_numbers(request *incoming, int64_t lowest, int64_t highest) {
    numbers list = {.count = read_count(incoming)};
    list.items = request_allocate(incoming, list.count, sizeof *list.items);
    for (size_t index = 0; index < list.count; index++)
        list.items[index] = (size_t)read_integer(incoming, lowest, highest);
    return list;
}

static void read_launch(request *incoming, invocation *call) {
    call->is_cooperative = read_integer(incoming, 0, 1);
    call->reports_errors = read_integer(incoming, 0, 1);
    call->widths = read_numbers(incoming, 0, INT32_MAX);
    if (call->widths.count != call->buffers.count) incoming->malformed = true;
    call->gpu_arguments = request_allocate(incoming, call->buffers.count + 2, sizeof *call->gpu_arguments);
}

static invocations read_invocations(request *incoming, int64_t last_buffer, bool may_launch) {
    invocations calls = {.count = read_count(incoming)};
    calls.items = request_allocate(incoming, calls.count, sizeof *calls.items);
    for (invocation *call = calls.items; call < calls.items + calls.count && !incoming->malformed; call++) {
        call->symbol = read_text(incoming);
        call->items = read_integer(incoming, 0, INT64_MAX);
        call->buffers = read_numbers(incoming, 0, last_buffer);
        call->arguments = request_allocate(incoming, call->buffers.count, sizeof *call->arguments);
        call->threads = (size_t)read_integer(incoming, 0, may_launch ? INT32_MAX : 0);
        if (call->threads) read_launch(incoming, call);
    }
    return calls;
}

static bool contains(const numbers *list, size_t number) {
    for (size_t index = 0; index < list->count; index++)
        if (list->items[index] == number) return true;
    return false;
}

static bool is_timed(const job *work, size_t number) {
    for (size_t index = 0; index < work->timed.count; index++)
        if (contains(&work->timed.items[index].buffers, number)) return true;
    return false;
}

static size_t buffer_size(const job *work, const problem *task, size_t number) {
    if (number >= task->input_count) return work->sizes.items[number - task->input_count];
    return task->inputs[number].count * element_size(task->inputs[number].dtype);
}

static void read_job(request *incoming, const problem *task, job *work, bool has_gpu) {
    work->module.text = read_text(incoming);
    span binary = read_bytes(incoming);
    work->module.binary_size = binary.size;
    /* A driver reads it as an ELF file, which must be aligned. */
    if (binary.size) work->module.binary = memcpy(request_allocate(incoming, binary.size, 1), binary.data, binary.size);
    work->sizes = read_numbers(incoming, 0, LARGEST_BUFFER);
    size_t count = work->buffer_count = task->input_count + work->sizes.count;
    int64_t last = (int64_t)count - 1;
    work->scratch_size = read_size(incoming);
    work->setup = read_invocations(incoming, last, false);
    work->timed = read_invocations(incoming, last, has_gpu && *work->module.text);
    work->finish = read_invocations(incoming, last, false);
    work->poisoned = read_numbers(incoming, (int64_t)task->input_count, last);
    work->cold = read_numbers(incoming, 0, last);
    work->result = (size_t)read_integer(incoming, 0, last);
    work->labels = read_numbers(incoming, 0, INT32_MAX);
    if (incoming->malformed || work->labels.count != work->sizes.count ||
        buffer_size(work, task, work->result) < task->result_size) {
        incoming->malformed = true;
        return;
    }
    work->buffers = request_allocate(incoming, count, sizeof *work->buffers);
    work->cold_set.items = request_allocate(incoming, count, sizeof(buffer *));
    work->warm_set.items = request_allocate(incoming, count, sizeof(buffer *));
    for (size_t number = 0; number < count; number++) {
        if (!is_timed(work, number)) continue;
        buffer_set *set = contains(&work->cold, number) ? &work->cold_set : &work->warm_set;
        set->items[set->count++] = &work->buffers[number];
        set->bytes += buffer_size(work, task, number);
    }
}

static void read_problem(request *incoming, problem *task) {
    task->identity.data = incoming->rest.data;
    read_bytes(incoming); /* the key */
    task->input_count = read_count(incoming);
    task->inputs = request_allocate(incoming, task->input_count, sizeof *task->inputs);
    for (input *source = task->inputs; source < task->inputs + task->input_count; source++) {
        source->dtype = read_dtype(incoming);
        source->count = read_element_count(incoming);
        source->low = read_real(incoming, -DBL_MAX);
        source->high = read_real(incoming, source->low);
        source->rectified = read_integer(incoming, 0, 1);
    }
    task->result_dtype = read_dtype(incoming);
    task->result_count = read_element_count(incoming);
    task->result_size = task->result_count * element_size(task->result_dtype);
    task->identity.size = (size_t)(incoming->rest.data - task->identity.data);
    task->tolerance = read_real(incoming, 0);
    read_job(incoming, task, &task->reference, false);
}

static void read_timing(request *incoming, timing *rules) {
    rules->threads = (int)read_integer(incoming, 1, LUTHIER_MOST_THREADS);
    rules->cores = (int)read_integer(incoming, 1, LUTHIER_MOST_THREADS);
    rules->private_cache_size = read_size(incoming);
    rules->shared_cache_size = read_size(incoming);
    rules->coldness = (enum coldness)read_integer(incoming, COLDNESS_WARM, COLDNESS_FLUSH);
    rules->number = read_integer(incoming, 0, INT64_MAX);
    rules->repeat = (size_t)read_integer(incoming, 1, MOST_REPEATS);
    rules->keep = read_size(incoming);
    rules->min_repeat_seconds = read_real(incoming, 0);
    rules->timeout = read_real(incoming, 0);
    rules->drop_ratio = read_real(incoming, 0);
    rules->warm_up_seconds = read_real(incoming, 0);
    rules->build_timeout = read_real(incoming, 0);
    rules->patience = read_real(incoming, 0);
}

void read_batch(request *incoming, batch *work) {
    work->library = read_bytes(incoming);
    read_problem(incoming, &work->problem);
    read_timing(incoming, &work->timing);
    read_gpu_address(incoming, &work->gpu);
    work->gpu_name = read_text(incoming);
    work->job_count = read_count(incoming);
    work->jobs = request_allocate(incoming, work->job_count, sizeof *work->jobs);
    for (size_t index = 0; index < work->job_count && !incoming->malformed; index++)
        read_job(incoming, &work->problem, &work->jobs[index], work->gpu.driver != NULL);
}

static void bind_calls(const invocations *calls, void *library, const buffer *buffers) {
    for (invocation *call = calls->items; call < calls->items + calls->count; call++) {
        if (call->threads) continue;
        call->function = (luthier_kernel)dlsym(library, call->symbol);
        if (!call->function) child_fails("the library has no function %s", call->symbol);
        for (size_t index = 0; index < call->buffers.count; index++)
            call->arguments[index] = buffers[call->buffers.items[index]].data;
    }
}

/* The labelled buffers of this child. They last until its batch is over. */
static struct {
    size_t label;
    buffer memory;
} labelled[MOST_LABELLED];
static size_t labelled_count;

static bool find_labelled(size_t label, size_t size, buffer *memory) {
    for (size_t index = 0; index < labelled_count; index++) {
        if (labelled[index].label != label || labelled[index].memory.size != size) continue;
        *memory = labelled[index].memory;
        return true;
    }
    return false;
}

typedef struct {
    const buffer *items;
    size_t count;
} buffer_run;

static void populate_share(void *argument, int member, int members, void *scratch) {
    (void)scratch;
    const buffer_run *run = argument;
    for (size_t index = 0; index < run->count; index++)
        buffer_populate(&run->items[index], (size_t)member + index, (size_t)members);
}

void job_bind(job *work, void *library, const solution *known) {
    memcpy(work->buffers, known->inputs, known->input_count * sizeof *work->buffers);
    buffer *own = work->buffers + known->input_count;
    buffer *fresh = calloc(work->sizes.count + 1, sizeof *fresh);
    if (!fresh) child_fails("there is no memory for a job");
    for (size_t index = 0; index < work->sizes.count; index++) {
        size_t size = work->sizes.items[index], *label = &work->labels.items[index];
        if (find_labelled(*label, size, &own[index])) continue;
        if (!buffer_reserve(&own[index], size)) child_fails("there is no memory for a buffer of %zu bytes", size);
        fresh[index] = own[index];
        if (labelled_count == MOST_LABELLED) *label = 0;
        if (*label == 0) continue;
        labelled[labelled_count].label = *label;
        labelled[labelled_count++].memory = own[index];
    }
    team_each(populate_share, &(buffer_run){fresh, work->sizes.count});
    free(fresh);
    bind_calls(&work->setup, library, work->buffers);
    bind_calls(&work->timed, library, work->buffers);
    bind_calls(&work->finish, library, work->buffers);
}

void job_release(job *work, const solution *known) {
    for (size_t index = 0; index < work->sizes.count; index++)
        if (work->labels.items[index] == 0) buffer_release(&work->buffers[known->input_count + index]);
}

bool job_run(const invocations *calls, verdict *result) {
    for (const invocation *call = calls->items; call < calls->items + calls->count; call++) {
        int32_t status = team_run(call->function, call->items, call->arguments);
        if (status != 0)
            return condemn(result, FAILURE_WRONG_RESULT, "%s reported error %d", call->symbol, (int)status);
    }
    return true;
}

/* Whether the call only packs the problem's inputs into weights that other jobs may share. */
static bool packs_shared_weights(const job *work, const invocation *call, size_t inputs) {
    for (const size_t *number = call->buffers.items; number < call->buffers.items + call->buffers.count; number++)
        if (*number >= inputs && !(work->labels.items[*number - inputs] && contains(&work->cold, *number))) return false;
    return true;
}

static bool are_alike(const invocation *first, const invocation *second) {
    return first->function == second->function && first->items == second->items &&
           first->buffers.count == second->buffers.count &&
           memcmp(first->arguments, second->arguments, first->buffers.count * sizeof *first->arguments) == 0;
}

static const invocation **done;
static size_t done_count;

/* Ends what the jobs of a batch have shared. */
void jobs_forget(void) {
    while (labelled_count) buffer_release(&labelled[--labelled_count].memory);
    done_count = 0;
}

/* Leaves out the packing that an earlier job of this child has done. */
bool job_set_up(const job *work, const solution *known, verdict *result) {
    done = realloc(done, (done_count + work->setup.count + 1) * sizeof *done);
    if (!done) child_fails("there is no memory for a job");
    size_t earlier = done_count;
    for (invocation *call = work->setup.items; call < work->setup.items + work->setup.count; call++) {
        bool is_shared = packs_shared_weights(work, call, known->input_count), is_done = false;
        for (size_t index = 0; is_shared && index < earlier; index++) is_done |= are_alike(call, done[index]);
        if (is_done) continue;
        if (!job_run(&(invocations){call, 1}, result)) return false;
        if (is_shared) done[done_count++] = call;
    }
    return true;
}

static void poison_scratch(void *size, int member, int members, void *scratch) {
    (void)member, (void)members;
    memset(scratch, 0xFF, *(const size_t *)size);
}

/* Scratch too: in a model it holds whatever the last kernel left. */
void job_poison(const job *work) {
    for (size_t index = 0; index < work->poisoned.count; index++) {
        const buffer *memory = &work->buffers[work->poisoned.items[index]];
        memset(memory->data, 0xFF, memory->size);
    }
    if (work->scratch_size) team_each(poison_scratch, (void *)&work->scratch_size);
}
