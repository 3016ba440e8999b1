/* A child's threads: the pool that libraries ship with, held in mid-inference for as long as the child lives. */
#include "agent.h"

#include <sched.h>
#include <stdatomic.h>

#include "pool.h"

/* A thread that has not come by then has no core, and another does its share. */
#define GATHERING_SECONDS 3e-3

static luthier_pool *pool;
static int size;

void team_start(int threads, size_t scratch_size) {
    pool = luthier_pool_create(threads, scratch_size);
    if (!pool) child_fails("cannot start %d threads with %zu bytes of scratch each", threads, scratch_size);
    size = threads;
    luthier_pool_enter(pool);
}

int32_t team_run(kernel function, int64_t items, void *const *arguments) {
    return luthier_pool_call(pool, function, arguments, items);
}

typedef struct {
    share_of_work work;
    void *argument;
    atomic_int arrived;
    double deadline;
} gathering;

static int32_t gather(void *const *arguments, int64_t begin, int64_t end, void *scratch) {
    gathering *all = arguments[0];
    atomic_fetch_add(&all->arrived, (int)(end - begin));
    for (int64_t member = begin; member < end; member++) all->work(all->argument, (int)member, size, scratch);
    /* The pool lets a thread that is done take others' items, so each waits until all are taken. */
    while (atomic_load(&all->arrived) < size && now() < all->deadline) sched_yield();
    return 0;
}

/* Runs `work` once on each thread, waking those that sleep. */
void team_each(share_of_work work, void *argument) {
    gathering all = {work, argument, 0, now() + GATHERING_SECONDS};
    team_run(gather, size, (void *[]){&all});
}
