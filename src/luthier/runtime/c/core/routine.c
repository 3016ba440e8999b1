/* Interprets routines. */
#include "core.h"

/* In nanoseconds: between calls of `should_stop`, and what steps must take for the clock to be cheap beside them. */
enum { WATCH_INTERVAL = 50000000, SHORT_STEPS = 20000 };
enum { MOST_UNTIMED_STEPS = 32 };

/* When a run last read the clock and last asked whether to stop, and how many steps lie between two readings. */
typedef struct {
    int64_t read, asked;
    int stride, countdown;
} stopwatch;

static int64_t read_integer(const void *place) {
    int64_t value;
    memcpy(&value, place, sizeof value);
    return value;
}

static void write_integer(void *place, int64_t value) { memcpy(place, &value, sizeof value); }

/* Writes only the pointers that change, so the rest stay in the workers' caches from run to run. */
static void resolve_addresses(const luthier_machine *machine, const luthier_routine *routine) {
    for (size_t i = 0; i < routine->address_count; i++) {
        const luthier_address *address = &routine->addresses[i];
        void *pointer = (void *)((uintptr_t)machine->bases[address->base] + address->offset);
        if (machine->pointers[i] != pointer) machine->pointers[i] = pointer;
    }
}

static int call(luthier_pool *pool, const luthier_step *step, void *const *arguments, bool is_odd_turn,
                double *seconds, size_t capacity, luthier_error *error) {
    bool timed = step->kernel >= 0 && (size_t)step->kernel < capacity;
    int64_t start = timed ? system_nanoseconds() : 0;
    int32_t status = luthier_pool_call(pool, step->function, arguments, step->amount, step->alternates && is_odd_turn);
    if (timed) seconds[step->kernel] += 1e-9 * (double)(system_nanoseconds() - start);
    if (status == 0) return LUTHIER_OK;
    if (status > 0 && status <= step->error_count)
        return luthier_fail(error, LUTHIER_BAD_DATA, "%s", step->errors[status - 1]);
    return luthier_fail(error, LUTHIER_BAD_DATA, "a kernel failed with status %d", (int)status);
}

static bool is_stopped(const luthier_machine *machine, stopwatch *watch) {
    if (--watch->countdown > 0) return false;
    int64_t now = system_nanoseconds();
    if (!watch->asked) watch->asked = now;
    if (now - watch->read > SHORT_STEPS)
        watch->stride = 1;
    else if (watch->stride < MOST_UNTIMED_STEPS)
        watch->stride *= 2;
    watch->countdown = watch->stride;
    watch->read = now;
    if (now - watch->asked < WATCH_INTERVAL) return false;
    /* The caller's code runs with its own cores and floating-point mode. */
    if (!machine->engine) luthier_pool_leave(machine->pool);
    bool stops = machine->should_stop();
    if (!machine->engine) luthier_pool_enter(machine->pool);
    watch->asked = system_nanoseconds();
    return stops;
}

/* A kernel may be several steps in a row, so only a step that does not go on from the `last` begins a turn. */
static void count_turn(int64_t *turns, const luthier_step *step, const luthier_step **last) {
    if (step->operation != LUTHIER_CALL && step->operation != LUTHIER_DISPATCH) return;
    if (!*last || (*last)->kernel != step->kernel || *last >= step) turns[step->kernel]++;
    *last = step;
}

/* Copies as much of the step's result as the observer asks for. */
static int offer_result(const luthier_machine *machine, const luthier_routine *routine, const luthier_step *step,
                        luthier_error *error) {
    const luthier_engine *engine = machine->engine;
    size_t bytes = 0, number = step->first_address + step->result - 1;
    void *copy = NULL;
    if (!engine) luthier_pool_leave(machine->pool);
    machine->observer(step->kernel, (const int64_t *)machine->bases[LUTHIER_ARENA], &bytes, &copy);
    if (!engine) luthier_pool_enter(machine->pool);
    if (!copy || !bytes) return LUTHIER_OK;
    if (!engine || step->operation == LUTHIER_CALL) {
        memcpy(copy, machine->pointers[number], bytes);
        return LUTHIER_OK;
    }
    luthier_step fetch = {.operation = LUTHIER_GPU_COPY, .amount = (int64_t)bytes};
    luthier_address ends[] = {routine->addresses[number], {LUTHIER_ARENA, 0}};
    int status = engine->perform(machine->session, &fetch, ends, (void *[]){NULL, copy}, NULL, error);
    return status == LUTHIER_OK ? engine->settle(machine->session, error) : status;
}

/* Puts back the state that the first `count` steps have overwritten. The run's own error is the one to report. */
static void undo(const luthier_machine *machine, const luthier_routine *routine, size_t count) {
    const luthier_engine *engine = machine->engine;
    luthier_error unused;
    while (count--) {
        luthier_step step = routine->steps[count];
        if (!step.is_undo) continue;
        if (step.formula) step.amount = luthier_work_out(step.formula, machine);
        if (step.amount <= 0) continue;
        void *const *operands = machine->pointers + step.first_address;
        if (engine)
            engine->perform(machine->session, &step, routine->addresses + step.first_address, operands, NULL, &unused);
        else
            call(machine->pool, &step, operands, false, NULL, 0, &unused);
    }
    if (engine) engine->conclude(machine->session, LUTHIER_OK, &unused);
}

int luthier_execute(const luthier_machine *machine, const luthier_routine *routine, double *seconds, size_t capacity,
                    luthier_error *error) {
    int status = LUTHIER_OK;
    /* Beside a GPU, workers wake only for the host's kernels, and the driver meets the caller's thread as it was. */
    const luthier_engine *engine = machine->engine;
    if (!engine) luthier_pool_enter(machine->pool);
    resolve_addresses(machine, routine);
    stopwatch watch = {.stride = 1};
    bool is_odd_turn = false; /* of the loop that was tested last */
    const luthier_step *counted = NULL;
    size_t next = 0;
    while (next < routine->step_count && status == LUTHIER_OK) {
        /* Before anything can end the run, since the step that this undoes has run. */
        if (routine->steps[next].is_undo) {
            next++;
            continue;
        }
        if (machine->deadline && system_nanoseconds() > machine->deadline) {
            status = LUTHIER_LATE;
            break;
        }
        if (machine->should_stop && is_stopped(machine, &watch)) {
            status = luthier_fail(error, LUTHIER_STOPPED, "the run was stopped");
            break;
        }
        const luthier_step *step = &routine->steps[next++];
        luthier_step sized;
        if (step->formula) {
            sized = *step;
            sized.amount = luthier_work_out(step->formula, machine);
            step = &sized;
            if (step->amount <= 0 && step->operation != LUTHIER_CHECK) continue;
        }
        /* Those before the check are the host's. A check reads only sizes, which never come from the GPU. */
        bool needs_results = engine && step->operation < LUTHIER_CHECK;
        if (needs_results && (status = engine->settle(machine->session, error)) != LUTHIER_OK) break;
        if ((size_t)step->kernel < capacity && machine->turns)
            count_turn(machine->turns, &routine->steps[next - 1], &counted);
        void *const *operands = machine->pointers + step->first_address;
        size_t amount = (size_t)step->amount;
        switch (step->operation) {
        case LUTHIER_CALL:
            if (engine) luthier_pool_enter(machine->pool);
            status = call(machine->pool, step, operands, is_odd_turn, seconds, capacity, error);
            if (engine) luthier_pool_leave(machine->pool);
            break;
        case LUTHIER_COPY:
            if (amount) memmove(operands[1], operands[0], amount);
            break;
        case LUTHIER_STACK:
            if (amount) memmove((char *)operands[1] + (size_t)read_integer(operands[2]) * amount, operands[0], amount);
            break;
        case LUTHIER_RELEASE:
            if (machine->may_release) system_release(operands[0], amount);
            break;
        case LUTHIER_JUMP:
            next = amount;
            break;
        case LUTHIER_JUMP_UNLESS:
            if (!*(const uint8_t *)operands[0]) next = amount;
            break;
        case LUTHIER_JUMP_IF_REACHED:
            if (read_integer(operands[0]) >= read_integer(operands[1])) next = amount;
            is_odd_turn = next != amount && read_integer(operands[0]) % 2;
            break;
        case LUTHIER_INCREMENT:
            write_integer(operands[0], read_integer(operands[0]) + 1);
            break;
        case LUTHIER_CLEAR:
            memset(operands[0], 0, amount);
            break;
        case LUTHIER_CHECK:
            if (step->amount < 0) status = luthier_fail(error, LUTHIER_BAD_DATA, "%s", step->errors[0]);
            break;
        case LUTHIER_DISPATCH:
        case LUTHIER_GPU_COPY:
        case LUTHIER_GPU_STACK:
            status = engine->perform(machine->session, step, routine->addresses + step->first_address, operands,
                                     (size_t)step->kernel < capacity ? seconds + step->kernel : NULL, error);
            break;
        }
        if (machine->observer && step->result && status == LUTHIER_OK)
            status = offer_result(machine, routine, step, error);
    }
    if (engine) status = engine->conclude(machine->session, status, error);
    if (status != LUTHIER_OK) undo(machine, routine, next);
    if (!engine) luthier_pool_leave(machine->pool);
    return status;
}
