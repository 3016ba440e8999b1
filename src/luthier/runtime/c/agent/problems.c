/* Problems' inputs and reference results, kept so that a slow reference runs once. Children inherit them. */
#include "batch.h"

#define MOST_SOLUTIONS 128
#define MOST_BYTES ((uint64_t)1 << 30)
#define SHARE_OF_MEMORY 8
#define REFERENCE_ALLOWANCE 600.0

/* The most recently used comes first. */
static solution kept[MOST_SOLUTIONS];
static size_t kept_count;

void solution_release(solution *known) {
    for (size_t index = 0; index < known->input_count; index++) buffer_release(&known->inputs[index]);
    free(known->inputs);
    buffer_release(&known->identity);
    buffer_release(&known->expected);
}

static void make_room(size_t needed) {
    uint64_t share = memory_size() / SHARE_OF_MEMORY;
    uint64_t budget = share < MOST_BYTES ? share : MOST_BYTES, total = needed;
    for (size_t index = 0; index < kept_count; index++) total += kept[index].bytes;
    while (kept_count == MOST_SOLUTIONS || (kept_count > 0 && total > budget)) {
        total -= kept[--kept_count].bytes;
        solution_release(&kept[kept_count]);
    }
}

/* Puts `known` first, in place of the entry at `index`. */
static const solution *put_first(solution known, size_t index) {
    memmove(kept + 1, kept, index * sizeof *kept);
    kept[0] = known;
    return kept;
}

static bool create_inputs(const problem *task, solution *known) {
    known->inputs = calloc(task->input_count + 1, sizeof *known->inputs);
    if (!known->inputs) return false;
    known->input_count = task->input_count;
    for (size_t index = 0; index < task->input_count; index++) {
        const input *source = &task->inputs[index];
        buffer *memory = &known->inputs[index];
        if (!buffer_create(memory, source->count * element_size(source->dtype))) return false;
        fill_uniform(memory->data, source->dtype, source->count, source->low, source->high, source->rectified, index);
        buffer_freeze(memory);
        known->bytes += memory->pages_size;
    }
    return true;
}

/* For a child that did not inherit the solution. The inputs are seeded, so they come out the same. */
bool solution_rebuild(const problem *task, const void *expected, solution *known) {
    *known = (solution){0};
    if (!create_inputs(task, known) || !buffer_create(&known->expected, task->result_size)) return false;
    memcpy(known->expected.data, expected, task->result_size);
    buffer_freeze(&known->expected);
    known->magnitude = largest_magnitude(known->expected.data, task->result_dtype, task->result_count);
    return true;
}

typedef struct {
    batch *work;
    const solution *known;
    buffer result;
} reference_run;

/* Who answers for the reference's failure. */
enum { SUBJECT_REFERENCE, SUBJECT_INPUTS };

static void run_reference(void *argument) {
    reference_run *run = argument;
    job *reference = &run->work->problem.reference;
    void *library = child_load(&run->work->library, 1);
    child_begins(SUBJECT_REFERENCE, "its run", REFERENCE_ALLOWANCE);
    team_start(run->work->timing.cores, reference->scratch_size);
    job_bind(reference, library, run->known);
    verdict result;
    if (!job_run(&reference->setup, &result)) child_fails("%s", result.message);
    job_poison(reference);
    if (!job_run(&reference->timed, &result) || !job_run(&reference->finish, &result)) {
        /* A kernel reports only what is wrong with its data. */
        child_begins(SUBJECT_INPUTS, "its run", REFERENCE_ALLOWANCE);
        child_fails("%s", result.message);
    }
    memcpy(run->result.data, reference->buffers[reference->result].data, run->result.size);
}

/* NULL, with the reason in `result`, if the reference fails. */
const solution *solve(batch *work, verdict *result) {
    const problem *task = &work->problem;
    for (size_t index = 0; index < kept_count; index++) {
        const buffer *identity = &kept[index].identity;
        if (identity->size == task->identity.size && memcmp(identity->data, task->identity.data, identity->size) == 0)
            return put_first(kept[index], index);
    }

    solution known = {0};
    reference_run run = {.work = work, .known = &known};
    if (!create_inputs(task, &known) || !buffer_create(&known.identity, task->identity.size) ||
        !buffer_create(&known.expected, task->result_size) || !buffer_create_shared(&run.result, task->result_size)) {
        condemn(result, FAILURE_CRASHED, "there is no memory for the inputs and the reference's result");
        solution_release(&known);
        return NULL;
    }
    ending end = run_in_child(run_reference, &run);
    /* Into private memory, which can lie on huge pages and which no child can change. */
    memcpy(known.expected.data, run.result.data, task->result_size);
    buffer_release(&run.result);
    if (end.verdict.failure) {
        enum failure failure = end.subject == SUBJECT_INPUTS ? FAILURE_BAD_INPUTS : end.verdict.failure;
        condemn(result, failure, "%s%s", end.subject < 0 ? "" : "the reference failed: ", end.verdict.message);
        solution_release(&known);
        return NULL;
    }
    buffer_freeze(&known.expected);
    memcpy(known.identity.data, task->identity.data, task->identity.size);
    known.magnitude = largest_magnitude(known.expected.data, task->result_dtype, task->result_count);
    known.bytes += known.expected.pages_size;
    make_room(known.bytes);
    return put_first(known, kept_count++);
}
