/* Checks and times the jobs of a batch, in rounds of one sample each. */
#include "batch.h"

/* Seconds for set-up and checking, on top of the limit on the timed calls. */
#define UNTIMED_ALLOWANCE 10.0
#define PASSES_ALLOWANCE (8 * LONGEST_SPAN)
/* A first run also pays for mapping its code, and may meet a stray delay. Alone, it condemns a job only if it is
 * this many times over the limit for dropping, after taking off this many seconds. */
#define FIRST_RUN_FACTOR 2.5
#define FIRST_RUN_SLACK 20e-3
/* Below this many seconds a warm sample starts with an untimed call, for the code and the branch predictors. */
#define SHORT_CALL 300e-6
/* A job below this many seconds is dropped only after so many runs. */
#define CHEAP_CALL 2e-3
#define CHEAP_RUNS 4

static bool timed_call(measurement *state, size_t index, double *seconds) {
    const job *work = &state->work.jobs[index];
    record *known = &state->records[index];
    double limit = state->work.timing.timeout;
    child_begins((int64_t)index, "one call", work->passes > 1 ? limit + PASSES_ALLOWANCE : limit);
    double start = now();
    bool on_gpu = state->work.gpu.driver != NULL;
    bool succeeded = on_gpu ? launches_run(work, seconds, &known->verdict) : job_run(&work->timed, &known->verdict);
    if (!on_gpu) *seconds = now() - start;
    child_begins((int64_t)index, "checking", limit + UNTIMED_ALLOWANCE);
    if (succeeded && *seconds > limit)
        condemn(&known->verdict, FAILURE_TIMEOUT, "one call took longer than the limit of %g s", limit);
    return !known->verdict.failure;
}

/* Some drivers compile a kernel only when it is first launched, so that launch is a part of building. */
static bool load_on_gpu(measurement *state, size_t index) {
    job *work = &state->work.jobs[index];
    const timing *rules = &state->work.timing;
    verdict *result = &state->records[index].verdict;
    double seconds;
    launches_bind(work);
    launches_upload(work);
    child_begins_building((int64_t)index, "the first launch, at which a driver may compile,",
                          rules->build_timeout + rules->timeout);
    bool succeeded = launches_run(work, &seconds, result);
    child_begins((int64_t)index, "set-up", rules->timeout + UNTIMED_ALLOWANCE);
    return succeeded;
}

/* A tiny kernel is timed over many launches. It is checked after one, since it may update its buffers in place. */
static bool lengthen_on_gpu(measurement *state, size_t index, double wall_seconds) {
    double *seconds = &state->records[index].first_run;
    while (launches_lengthen(&state->work.jobs[index], *seconds, wall_seconds)) {
        double start = now();
        if (!timed_call(state, index, seconds)) return false;
        wall_seconds = now() - start;
    }
    return true;
}

static bool check(measurement *state, size_t index, void *library) {
    job *work = &state->work.jobs[index];
    record *known = &state->records[index];
    const problem *task = &state->work.problem;
    bool on_gpu = state->work.gpu.driver != NULL;
    if (on_gpu) {
        child_begins_building((int64_t)index, "the driver's build", state->work.timing.build_timeout);
        if (!launches_build(work, &known->verdict)) return false;
    }
    child_begins((int64_t)index, "set-up", state->work.timing.timeout + UNTIMED_ALLOWANCE);
    job_bind(work, library, state->known);
    if (!job_set_up(work, state->known, &known->verdict)) return false;
    if (on_gpu && !load_on_gpu(state, index)) return false;
    job_poison(work);
    if (on_gpu) launches_upload(work);
    double start = now();
    if (!timed_call(state, index, &known->first_run)) return false;
    double wall_seconds = now() - start;
    if (on_gpu) launches_download(work);
    if (!job_run(&work->finish, &known->verdict)) return false;
    if (on_gpu) launches_upload(work);
    compare_values(work->buffers[work->result].data, state->known->expected.data, task->result_dtype,
                   task->result_count, state->known->magnitude, task->tolerance, &known->verdict);
    return !known->verdict.failure && (!on_gpu || lengthen_on_gpu(state, index, wall_seconds));
}

/* The warm buffers come last, so that nothing displaces them and every thread is spinning when the call starts. */
static void arrange_caches(const measurement *state, size_t index) {
    const job *work = &state->work.jobs[index];
    const timing *rules = &state->work.timing;
    if (state->work.gpu.driver) return;
    if (rules->coldness != COLDNESS_FLUSH) caches_touch(&work->cold_set, 0);
    if (rules->coldness == COLDNESS_SHARED) caches_displace(rules->private_cache_size);
    if (rules->coldness == COLDNESS_FLUSH) caches_flush(&work->cold_set, rules->shared_cache_size);
    /* Other kernels keep only as much scratch warm as a core's own cache holds. */
    size_t warm = work->scratch_size;
    if (rules->coldness == COLDNESS_FLUSH && warm > rules->private_cache_size) {
        warm = rules->private_cache_size;
        caches_flush_scratch(warm, work->scratch_size);
    }
    caches_touch(&work->warm_set, warm);
}

static void add_sample(measurement *state, size_t index, double seconds) {
    record *known = &state->records[index];
    if (known->sample_count == 0 || seconds < known->fastest) known->fastest = seconds;
    state->samples[index * state->work.timing.repeat + known->sample_count++] = seconds;
}

static bool take_sample(measurement *state, size_t index) {
    const timing *rules = &state->work.timing;
    const record *known = &state->records[index];
    bool warm = rules->coldness == COLDNESS_WARM;
    double seconds, total = 0, start = now();
    int64_t calls = 0;
    child_begins((int64_t)index, "arranging the caches", rules->timeout + UNTIMED_ALLOWANCE);
    if (warm) {
        arrange_caches(state, index);
        bool is_short = (known->sample_count ? known->fastest : known->first_run) < SHORT_CALL;
        if (is_short && !timed_call(state, index, &seconds)) return false;
    }
    do {
        if (!warm) arrange_caches(state, index);
        if (!timed_call(state, index, &seconds)) return false;
        total += seconds;
        calls++;
    } while (rules->number ? calls < rules->number : now() - start < rules->min_repeat_seconds);
    add_sample(state, index, total / (double)calls);
    return true;
}

/* The time above which a job is clearly slower than the best so far. More samples leave less doubt. */
static double drop_limit(const measurement *state, size_t index) {
    const timing *rules = &state->work.timing;
    double best = INFINITY;
    if (rules->drop_ratio == 0 || index < rules->keep) return INFINITY;
    for (size_t other = 0; other < state->work.job_count; other++) {
        const record *known = &state->records[other];
        if (other != index && known->sample_count && !known->verdict.failure && known->fastest < best)
            best = known->fastest;
    }
    size_t samples = state->records[index].sample_count;
    return best * (1 + (rules->drop_ratio - 1) / (samples > 2 ? (double)samples - 1 : 1));
}

/* Judged between rounds, when all have met the same conditions. Several runs must agree, since one may have been
 * disturbed, and more of them where they are cheap. */
static bool is_clearly_slower(const measurement *state, size_t index) {
    const record *known = &state->records[index];
    double limit = drop_limit(state, index);
    size_t runs = known->sample_count + (known->first_run > limit);
    return known->fastest > limit && runs >= (known->fastest < CHEAP_CALL ? CHEAP_RUNS : 2);
}

/* Whether the checked run alone shows that timing the job would be a waste. */
static bool is_hopeless(const measurement *state, size_t index) {
    const timing *rules = &state->work.timing;
    if (rules->drop_ratio == 0 || index < rules->keep) return false;
    for (size_t other = 0; other < state->work.job_count; other++) {
        const record *rival = &state->records[other];
        double limit = FIRST_RUN_FACTOR * rules->drop_ratio * rival->first_run + FIRST_RUN_SLACK;
        if (!rival->settled && state->records[index].first_run > limit) return true;
    }
    return false;
}

void settle(measurement *state, size_t index) {
    state->records[index].settled = true;
    if (state->work.gpu.driver) {
        child_begins((int64_t)index, "releasing its memory", UNTIMED_ALLOWANCE);
        launches_release(&state->work.jobs[index]);
    }
    job_release(&state->work.jobs[index], state->known);
}

/* After a pause, a core may take milliseconds of vector work to reach its full speed. */
static void warm_up(measurement *state) {
    double seconds, end = now() + state->work.timing.warm_up_seconds;
    for (size_t turn = 0; now() < end; turn++) {
        size_t index = turn % state->work.job_count;
        if (state->records[index].settled) continue;
        arrange_caches(state, index);
        if (!timed_call(state, index, &seconds)) settle(state, index);
    }
}

void run_rounds(void *argument) {
    measurement *state = argument;
    const batch *work = &state->work;
    size_t scratch_size = 0;
    for (size_t index = 0; index < work->job_count; index++) {
        if (state->records[index].settled) continue;
        /* Samples from an earlier child would not belong to these rounds. */
        state->records[index].sample_count = 0;
        if (work->jobs[index].scratch_size > scratch_size) scratch_size = work->jobs[index].scratch_size;
    }
    void *library = child_load(&work->library, 1);
    team_start(work->timing.threads, scratch_size);
    if (work->gpu.driver) launches_open(work);
    for (size_t turn = 0; turn < work->job_count; turn++) {
        size_t index = (state->first + turn) % work->job_count;
        record *known = &state->records[index];
        bool is_too_late = index >= work->timing.keep && known->first_run == 0 && now() > state->deadline;
        if (!known->settled && (is_too_late || !check(state, index, library))) settle(state, index);
    }
    for (size_t index = 0; index < work->job_count; index++) {
        if (state->records[index].settled || !is_hopeless(state, index)) continue;
        add_sample(state, index, state->records[index].first_run);
        settle(state, index);
    }
    warm_up(state);
    for (size_t round = 0; round < work->timing.repeat; round++) {
        for (size_t index = 0; index < work->job_count; index++)
            if (!state->records[index].settled && !take_sample(state, index)) settle(state, index);
        for (size_t index = 0; index < work->job_count; index++)
            if (!state->records[index].settled && is_clearly_slower(state, index)) settle(state, index);
    }
}
