/* Answers a batch, through as many children as its jobs bring down. A GPU's child stays on for the next batch. */
#include "batch.h"

/* A driver that was just killed may need another try. */
#define OPENING_ATTEMPTS 3
/* Then a new child takes over. That frees the batches' libraries, and whatever the driver has leaked. */
#define MOST_BATCHES 64
#define SMALLEST_BOARD ((size_t)32 << 20)

/* What a GPU's child is told. It may be older than the batch, so it gets nothing by inheritance. */
typedef struct {
    measurement state;
    span payload;
    const uint8_t *expected;
} order;

/* Shared with that child: an order, then the records and samples, the expected result and the request. */
static buffer board;
static gpu_address board_gpu;

void release_gpu(void) {
    dismiss_child();
    buffer_release(&board);
}

/* Returns zeroed room for `size` bytes of records and samples, or NULL. */
static record *post_order(const request *incoming, const batch *work, size_t size) {
    size_t payload_size = (size_t)(incoming->rest.data - incoming->payload);
    size_t needed = sizeof(order) + size + work->problem.result_size + payload_size;
    if (needed > board.size || work->gpu.driver != board_gpu.driver || work->gpu.index != board_gpu.index) {
        release_gpu();
        board_gpu = work->gpu;
        if (!buffer_create_shared(&board, needed + needed / 2 + SMALLEST_BOARD)) return NULL;
    }
    order *given = (order *)board.data;
    given->expected = (uint8_t *)(given + 1) + size;
    uint8_t *payload = (uint8_t *)given->expected + work->problem.result_size;
    given->payload = (span){memcpy(payload, incoming->payload, payload_size), payload_size};
    return memset(given + 1, 0, size);
}

/* A wrong result may have come with stray stores, and a failed build may have left the driver unwell. */
static size_t count_mishaps(const measurement *state) {
    size_t count = 0;
    for (const record *known = state->records; known < state->records + state->work.job_count; known++)
        count += known->verdict.failure && known->verdict.failure != FAILURE_INVALID;
    return count;
}

static void follow_order(void *argument) {
    static int batches;
    const order *given = argument;
    request incoming = {.rest = given->payload};
    measurement state = given->state;
    solution known;
    state.work = (batch){0};
    read_batch(&incoming, &state.work);
    state.work.timing = given->state.work.timing;
    if (!solution_rebuild(&state.work.problem, given->expected, &known))
        child_fails("there is no memory for the inputs and the reference's result");
    state.known = &known;
    size_t earlier_mishaps = count_mishaps(&state);
    run_rounds(&state);
    if (++batches == MOST_BATCHES || count_mishaps(&state) > earlier_mishaps) return;
    for (size_t index = 0; index < state.work.job_count; index++)
        if (!state.records[index].settled) settle(&state, index);
    team_stop();
    jobs_forget();
    solution_release(&known);
    request_release(&incoming);
    child_stays();
}

static ending run_child(measurement *state) {
    if (!state->work.gpu.driver) return run_in_child(run_rounds, state);
    order *given = (order *)board.data;
    given->state = *state;
    memcpy((void *)given->expected, state->known->expected.data, state->known->expected.size);
    return run_in_child(follow_order, given);
}

static void fail_unsettled(measurement *state, const verdict *reason) {
    for (size_t index = 0; index < state->work.job_count; index++)
        if (!state->records[index].settled) state->records[index].verdict = *reason;
}

/* Each child that dies settles one job. False if a GPU cannot be opened, which is no job's fault. */
static bool measure(measurement *state, verdict *reason) {
    state->known = solve(&state->work, reason);
    if (!state->known) {
        fail_unsettled(state, reason);
        return true;
    }
    for (size_t attempt = 0; attempt < state->work.job_count; attempt++) {
        ending end = run_child(state);
        for (int tries = 1; end.verdict.failure && end.subject < 0 && state->work.gpu.driver; tries++) {
            *reason = end.verdict;
            if (tries == OPENING_ATTEMPTS) return false;
            end = run_child(state);
        }
        if (!end.verdict.failure) break;
        if (end.subject < 0 || (size_t)end.subject >= state->work.job_count) {
            fail_unsettled(state, &end.verdict);
            break;
        }
        state->records[end.subject] = (record){.verdict = end.verdict, .settled = true};
        /* Unchecked jobs go first, so that good ones are not set up again for each that fails. */
        state->first = (size_t)end.subject + 1;
    }
    return true;
}

static bool has_weights(const batch *work) {
    for (size_t index = 0; index < work->job_count; index++)
        if (work->jobs[index].cold_set.bytes) return true;
    return false;
}

void answer_batch(request *incoming) {
    measurement state = {0};
    read_batch(incoming, &state.work);
    if (!request_complete(incoming)) return;
    if (!has_weights(&state.work)) state.work.timing.coldness = COLDNESS_WARM;

    size_t count = state.work.job_count, repeat = state.work.timing.repeat;
    size_t job_size = sizeof(record) + repeat * sizeof(double);
    if (!state.work.gpu.driver) release_gpu();
    if (count <= (size_t)LARGEST_BUFFER / job_size) {
        if (state.work.gpu.driver)
            state.records = post_order(incoming, &state.work, count * job_size);
        else if (buffer_create_shared(&incoming->shared, count * job_size))
            state.records = (record *)incoming->shared.data;
    }
    if (!state.records) {
        refuse("there is no memory for %zu samples of %zu jobs", repeat, count);
        return;
    }
    state.samples = (double *)(state.records + count);
    state.deadline = now() + state.work.timing.patience;
    verdict reason;
    if (count && !measure(&state, &reason)) {
        refuse("%s", reason.message);
        return;
    }

    write_integer((int64_t)count);
    for (size_t index = 0; index < count; index++) {
        const record *known = &state.records[index];
        write_integer(known->verdict.failure);
        write_text(known->verdict.message);
        write_reals(state.samples + index * repeat, known->verdict.failure ? 0 : known->sample_count);
    }
    send_frame(FRAME_ANSWER);
}
