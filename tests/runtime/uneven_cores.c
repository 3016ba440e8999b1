/* The pool on made-up cores and a virtual clock, with coroutines for threads. Only items take time.
 *
 *     uneven_cores ALLOWED SLOW ITEM_NANOSECONDS CALLS SLOWNESS... < counts
 *
 * The first two are masks of cores, and each core has a slowness in percent. For each count of items, a new pool makes
 * the calls, and a line gives their times. */
#include "system.h"

#include <ucontext.h>

enum { MOST_THREADS = 16, STACK = 256 << 10, MOST_ITEMS = 4096 };

typedef struct {
    ucontext_t context;
    void *(*function)(void *), *argument;
    uint64_t cores, seen; /* its affinity, and the last event that it has looked at */
    int64_t busy_until;   /* 0 unless it is in a kernel */
    bool has_ended;
} coroutine;

static coroutine threads[MOST_THREADS], *self = threads, *joined;
static char stacks[MOST_THREADS][STACK], counts[MOST_ITEMS];
static int thread_count = 1, core_count, slowness[MOST_THREADS];
static uint64_t allowed, occupied, events;
static int64_t clock_now = 1, item_time;

/* Goes to a thread that has something new to look at, or else moves the clock to the end of the next chunk. */
static void take_turns(void) {
    coroutine *before = self, *next = joined && !joined->has_ended ? joined : NULL;
    for (coroutine *other = threads; other < threads + thread_count && !next; other++)
        if (!other->has_ended && !other->busy_until && other->seen != events) next = other;
    if (!next) {
        for (coroutine *other = threads; other < threads + thread_count; other++)
            if (other->busy_until && (!next || other->busy_until < next->busy_until)) next = other;
        if (!next) fputs("every thread waits\n", stderr), exit(1);
        clock_now = next->busy_until;
    }
    next->seen = events;
    if ((self = next) != before) swapcontext(&before->context, &next->context);
}

static void run_thread(void) {
    self->function(self->argument);
    self->has_ended = true;
    events++;
    take_turns();
}

static bool start_thread(system_thread *handle, void *(*function)(void *), void *argument) {
    coroutine *made = &threads[*handle = (system_thread)thread_count++];
    *made = (coroutine){.function = function, .argument = argument, .cores = self->cores, .seen = events++};
    getcontext(&made->context);
    made->context.uc_stack = (stack_t){.ss_sp = stacks[made - threads], .ss_size = STACK};
    makecontext(&made->context, run_thread, 0);
    return true;
}

static void join_thread(system_thread handle) {
    /* A worker looks whether to stop only after many pauses, so it gets every turn until then. */
    for (joined = &threads[handle]; !joined->has_ended;) take_turns();
    joined = NULL;
}

static bool confine_thread(const system_cores *set) {
    if (set->words[0] & allowed) self->cores = set->words[0] & allowed;
    return set->words[0] & allowed;
}

#define system_nanoseconds() clock_now
#define system_pause take_turns
#define system_yield() ((void)0)
#define system_nap() ((void)0)
#define system_wait(word, value) ((void)(value)) /* as if it woke at once */
#define system_wake_all(word) events++
#define system_start_thread start_thread
#define system_join_thread join_thread
#define system_confine_thread confine_thread
#define system_awake_cores() ((system_cores){{self->cores}})
#define system_allowed_cores system_awake_cores
#include "../os/pool.c"

/* Runs on the slowest vacant core that the thread may have, as a system that saves power would choose. */
static int32_t spend_time(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done) {
    (void)arguments, (void)scratch, (void)done;
    int core = -1;
    for (int other = 0; other < core_count; other++)
        if ((self->cores & ~occupied) >> other & 1 && (core < 0 || slowness[other] > slowness[core])) core = other;
    if (core < 0) return 1;
    for (int64_t item = begin; item < end; item++) counts[item]++;
    occupied ^= (uint64_t)1 << core;
    self->busy_until = clock_now + (end - begin) * item_time * slowness[core] / 100;
    events++;
    take_turns();
    events++;
    self->busy_until = 0;
    occupied ^= (uint64_t)1 << core;
    return 0;
}

int main(int count, char **words) {
    self->cores = allowed = (uint64_t)atoi(words[1]);
    luthier_cores cores = {.set = {{allowed}}, .slow = {{(uint64_t)atoi(words[2])}}};
    if (cores.slow.words[0]) cores.fast = __builtin_popcountll(allowed & ~cores.slow.words[0]);
    item_time = atoi(words[3]);
    for (; 5 + core_count < count; core_count++) slowness[core_count] = atoi(words[5 + core_count]);

    for (int items; scanf("%d", &items) == 1 && items <= MOST_ITEMS; thread_count = 1) {
        luthier_pool *pool = luthier_pool_create(system_count_cores(&cores.set), 0, &cores);
        luthier_pool_enter(pool);
        for (int call = 0; call < atoi(words[4]); call++) {
            int64_t start = clock_now;
            memset(counts, 0, sizeof counts);
            if (luthier_pool_call(pool, spend_time, NULL, items, call % 3 == 2)) return 2;
            for (int item = 0; item < MOST_ITEMS; item++)
                if (counts[item] != (item < items)) return 3;
            printf("%lld ", (long long)(clock_now - start));
        }
        puts("");
        luthier_pool_leave(pool);
        luthier_pool_destroy(pool);
        if (self->cores != allowed) return 4;
    }
    return 0;
}
