/* A child's threads: the pool that libraries ship with, held in mid-inference for as long as the child lives. */
#include "agent.h"

/* A thread that has not come by then has no core, and another does its share. */
#define GATHERING_SECONDS 3e-3
/* A phone's kernel reviews its cores every 20 to 100 ms. One that stays parked for longer may be too hot. */
#define WAKING_SECONDS 0.3
#define MOST_WAKERS 16

static luthier_pool *pool;
static int size;

typedef struct {
    int wanted;
    double deadline;
} waking;

static bool are_awake(int wanted) {
    system_cores awake = system_awake_cores();
    return system_count_cores(&awake) >= wanted;
}

static void *keep_busy(void *argument) {
    const waking *goal = argument;
    while (!are_awake(goal->wanted) && now() < goal->deadline) {}
    return NULL;
}

void wake_cores(int wanted) {
    system_cores allowed = system_allowed_cores();
    int count = system_count_cores(&allowed), started = 0;
    waking goal = {wanted < count ? wanted : count, now() + WAKING_SECONDS};
    if (are_awake(goal.wanted)) return;
    system_thread wakers[MOST_WAKERS];
    while (started < goal.wanted && started < MOST_WAKERS && system_start_thread(&wakers[started], keep_busy, &goal))
        started++;
    while (started) system_join_thread(wakers[--started]);
}

void team_start(int threads, size_t scratch_size) {
    wake_cores(threads);
    pool = luthier_pool_create(threads, scratch_size, mixed_cores());
    if (!pool) child_fails("cannot start %d threads with %zu bytes of scratch each", threads, scratch_size);
    size = threads;
    luthier_pool_enter(pool);
}

void team_stop(void) {
    luthier_pool_leave(pool);
    luthier_pool_destroy(pool);
}

int32_t team_run(luthier_kernel function, int64_t items, void *const *arguments) {
    return luthier_pool_call(pool, function, arguments, items, false);
}

typedef struct {
    share_of_work work;
    void *argument;
    double deadline;
    atomic_int arrived;
    _Atomic uint64_t taken[SYSTEM_CORE_WORDS];
} gathering;

/* The system often starts or wakes a thread on another's core, and parts them only after longer than a batch
 * lasts. So a thread that finds its core taken moves to a free one. It is not pinned there. */
static void take_a_core(gathering *all) {
    for (int attempt = 0; attempt < size; attempt++) {
        int core = sched_getcpu();
        if (core < 0 || core >= SYSTEM_MOST_CORES) return;
        uint64_t bit = (uint64_t)1 << core % 64;
        if (!(atomic_fetch_or(&all->taken[core / 64], bit) & bit)) return;
        system_cores allowed = system_allowed_cores(), vacant = system_awake_cores();
        for (size_t word = 0; word < SYSTEM_CORE_WORDS; word++) vacant.words[word] &= ~atomic_load(&all->taken[word]);
        if (!system_confine_thread(&vacant)) return;
        system_confine_thread(&allowed);
    }
}

static int32_t gather(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done) {
    (void)done;
    gathering *all = arguments[0];
    if (size > 1 && now() < all->deadline) take_a_core(all);
    atomic_fetch_add(&all->arrived, (int)(end - begin));
    /* The pool lets a thread that is done take others' items, so each waits until all are taken. */
    while (atomic_load(&all->arrived) < size && now() < all->deadline) sched_yield();
    for (int64_t member = begin; member < end; member++) all->work(all->argument, (int)member, size, scratch);
    return 0;
}

/* Runs `work` once on each thread, waking those that sleep. */
void team_each(share_of_work work, void *argument) {
    gathering all = {.work = work, .argument = argument, .deadline = now() + GATHERING_SECONDS};
    luthier_pool_call_each(pool, gather, (void *[]){&all});
}
