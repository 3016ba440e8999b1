/* A call's items are cut into one contiguous share per thread, so the same rows stay on the same core from layer to
 * layer. Shares are claimed in shrinking chunks, by their owner or by any thread that has run out of work.
 * The caller waits for items and never for threads, so a worker that is asleep or descheduled holds nobody up.
 *
 * Threads that share a core only slow each other down. So the team is no larger than the number of cores that the
 * threads may use between them, and the other workers are parked. The caller reviews this now and then.
 *
 * Where cores differ, each thread keeps to one kind. Those on slow cores come last in the team. They share the last
 * items of a call, as many as pace.h allows, and never take another's. */
#include "pace.h"
#include "placement.h"
#include "pool.h"

enum {
    LINE = 128,          /* cache lines are fetched in pairs */
    MOST_CHUNKS = 5,     /* 1/2, 1/4, 1/8, 1/16 and 1/16 of a share */
    CHUNK_BITS = 4,      /* of a claim */
    PAUSES_PER_LOOK = 64 /* at the clock */
};

/* Nanoseconds of waiting. */
enum {
    WORKER_YIELD_EVERY = 25000, /* on a shared core, the thread that we wait for may need ours */
    CALLER_YIELD_EVERY = 50000,
    CROWDED_AFTER = 200000, /* a yield this long gave the core to a thread with real work */
    CROWDED_FOR = 10000000, /* and for so long after it, a worker yields without spinning first */
    CALLER_NAP_AFTER = 1000000, /* an idle core draws over a worker that lost its own in mid-chunk */
    SLEEP_IN_RUN = 4000000,     /* outlasts serial steps, so that workers wake once per inference */
    SLEEP_BETWEEN_RUNS = 300000 /* bridges back-to-back inferences */
};

enum { REVIEW_EVERY = 25000000 }; /* nanoseconds; looked at when a run starts */

typedef struct {
    uint64_t sequence;
    luthier_kernel kernel;
    void *const *arguments;
    int64_t items;
    int64_t slow_items; /* of those */
    int32_t shares, slow_shares; /* the slow ones follow the others */
    bool backwards;
    int64_t done, taken; /* each thread has its own copies: the end of its last chunk, and the items that it did */
} call;

typedef struct {
    /* sequence << CHUNK_BITS | chunks claimed. A claim left from an earlier call means that none are, so starting a
     * call writes to no member's line. */
    _Alignas(LINE) _Atomic uint64_t claim;
    _Atomic uint64_t finished; /* items that this thread has ever done */
    _Atomic int64_t ended, taken; /* of the last call with slow items that it worked on: when, and how many items */

    _Alignas(LINE) luthier_pool *pool;
    void *scratch;
    system_thread thread;
    int64_t crowded_until;
    uint32_t review;                           /* the last that this worker has answered */
    _Atomic uint64_t cores[SYSTEM_CORE_WORDS]; /* its answer: those that it may use */
} member;

struct luthier_pool {
    /* The current call, under a sequence lock: `sequence` is odd while the rest changes. */
    _Alignas(LINE) _Atomic uint64_t sequence;
    _Atomic(luthier_kernel) kernel;
    _Atomic(void *const *) arguments;
    _Atomic int64_t items, slow_items;
    _Atomic int32_t shares, slow_shares;
    _Atomic bool backwards;

    /* Seldom written. */
    _Alignas(LINE) _Atomic int32_t status;
    _Atomic uint32_t alarm;  /* sleepers wait for it to change */
    _Atomic uint32_t review; /* when it changes, workers look at their cores. Parked ones wait for that */
    _Atomic int32_t team;    /* the first members, who get shares */
    _Atomic bool sleepers, stopping;
    _Atomic bool cores_changed; /* a worker's, since the team was sized */
    int32_t threads;
    luthier_cores cores;

    _Alignas(LINE) _Atomic bool running;

    /* The caller's alone. */
    _Alignas(LINE) uint64_t issued; /* items ever handed out */
    uint32_t float_mode, process;
    int32_t started; /* members with a thread in `process`, the caller included */
    char *scratch;
    size_t scratch_size;
    int64_t next_review;
    int32_t slow_team; /* the last members of the team, who are on slow cores */
    visit stay;
    pace paces[PACES];

    member members[];
};

static size_t pool_size(int32_t threads) { return sizeof(luthier_pool) + (size_t)threads * sizeof(member); }

/* Does the items in [from, to). A kernel's own loop only goes forwards. */
static int32_t do_items(call *current, int64_t from, int64_t to, void *scratch) {
    int32_t status = 0;
    while (from < to && !status) {
        int64_t first = current->backwards ? to - 1 : from;
        status = current->kernel(current->arguments, first, to, scratch, current->done);
        current->done = to;
        to = first;
    }
    return status;
}

/* Does what is unclaimed of one thread's share. */
static void drain_share(luthier_pool *pool, call *current, int32_t owner, member *self) {
    int64_t start = 0, items = current->items - current->slow_items;
    int32_t place = owner, shares = current->shares;
    if (owner >= shares) start = items, items = current->slow_items, place -= shares, shares = current->slow_shares;
    int64_t even = items / shares, extra = items % shares;
    int64_t size = even + (place < extra);
    if (size == 0) return;
    int64_t end = start + even * place + (place < extra ? place : extra) + size;
    uint64_t chunks = 64 - (uint64_t)__builtin_clzll((uint64_t)size);
    if (chunks > MOST_CHUNKS) chunks = MOST_CHUNKS;

    _Atomic uint64_t *claim = &pool->members[owner].claim;
    uint64_t first = current->sequence << CHUNK_BITS;
    uint64_t seen = atomic_load_explicit(claim, memory_order_relaxed);
    for (;;) {
        /* A thread that is late for a call finds it all claimed, or a later call's claim, which is larger still. */
        uint64_t chunk = seen < first ? 0 : seen - first;
        if (chunk >= chunks) return;
        if (!atomic_compare_exchange_weak_explicit(claim, &seen, first + chunk + 1, memory_order_relaxed,
                                                   memory_order_relaxed))
            continue;
        seen = first + chunk + 1;
        int64_t left = size >> chunk, after = chunk + 1 == chunks ? 0 : size >> (chunk + 1);
        int64_t from = current->backwards ? end - size + after : end - left, to = from + left - after;
        int32_t status = do_items(current, from, to, self->scratch);
        if (status) atomic_store_explicit(&pool->status, status, memory_order_relaxed);
        if (current->slow_items) {
            atomic_store_explicit(&self->ended, system_nanoseconds(), memory_order_relaxed);
            atomic_store_explicit(&self->taken, current->taken += to - from, memory_order_relaxed);
        }
        uint64_t finished = atomic_load_explicit(&self->finished, memory_order_relaxed);
        atomic_store_explicit(&self->finished, finished + (uint64_t)(to - from), memory_order_release);
    }
}

static void work(luthier_pool *pool, call *current, member *self) {
    int32_t owner = (int32_t)(self - pool->members), shares = current->shares + current->slow_shares;
    if (owner >= shares) return;
    for (int32_t visits = owner < current->shares ? shares : 1; visits; visits--) {
        drain_share(pool, current, owner, self);
        if (atomic_load_explicit(&pool->sequence, memory_order_relaxed) != current->sequence) return;
        if (++owner == shares) owner = 0;
    }
}

/* Replaces `current` if a later call has been published. */
static bool read_call(luthier_pool *pool, call *current) {
    call next = {.sequence = atomic_load_explicit(&pool->sequence, memory_order_acquire)};
    if (next.sequence == current->sequence || next.sequence % 2) return false;
    next.kernel = atomic_load_explicit(&pool->kernel, memory_order_acquire);
    next.arguments = atomic_load_explicit(&pool->arguments, memory_order_acquire);
    next.items = atomic_load_explicit(&pool->items, memory_order_acquire);
    next.slow_items = atomic_load_explicit(&pool->slow_items, memory_order_acquire);
    next.shares = atomic_load_explicit(&pool->shares, memory_order_acquire);
    next.slow_shares = atomic_load_explicit(&pool->slow_shares, memory_order_acquire);
    next.backwards = atomic_load_explicit(&pool->backwards, memory_order_acquire);
    if (atomic_load_explicit(&pool->sequence, memory_order_relaxed) != next.sequence) return false;
    *current = next;
    return true;
}

static void sleep_until_woken(luthier_pool *pool, uint64_t sequence) {
    uint32_t alarm = atomic_load(&pool->alarm);
    atomic_store(&pool->sleepers, true);
    if (atomic_load(&pool->sequence) == sequence && !atomic_load(&pool->stopping)) system_wait(&pool->alarm, alarm);
}

static void wake(luthier_pool *pool) {
    atomic_store(&pool->sleepers, false);
    atomic_fetch_add(&pool->alarm, 1);
    system_wake_all(&pool->alarm);
}

/* Takes no fence. A worker that dozes off at this very moment misses one call, which the others do for it. */
static void wake_any_sleepers(luthier_pool *pool) {
    if (atomic_load_explicit(&pool->sleepers, memory_order_relaxed)) wake(pool);
}

static void report_cores(luthier_pool *pool, member *self) {
    system_cores cores = settle(&pool->cores, (int32_t)(self - pool->members));
    bool changed = false;
    for (size_t i = 0; i < SYSTEM_CORE_WORDS; i++) {
        if (atomic_load_explicit(&self->cores[i], memory_order_relaxed) == cores.words[i]) continue;
        atomic_store_explicit(&self->cores[i], cores.words[i], memory_order_relaxed);
        changed = true;
    }
    if (changed) atomic_store(&pool->cores_changed, true);
}

/* Answers reviews, and stays parked until this worker is in the team. False when the pool is stopping. */
static bool await_team(luthier_pool *pool, member *self) {
    for (;;) {
        uint32_t review = atomic_load_explicit(&pool->review, memory_order_acquire);
        if (atomic_load_explicit(&pool->stopping, memory_order_relaxed)) return false;
        if (review != self->review) {
            self->review = review;
            report_cores(pool, self);
        }
        if (self - pool->members < atomic_load_explicit(&pool->team, memory_order_relaxed)) return true;
        system_wait(&pool->review, review);
    }
}

/* False when the pool is stopping. */
static bool await_call(luthier_pool *pool, call *current, member *self) {
    int64_t since = 0, yielded = 0;
    while (await_team(pool, self)) {
        for (int i = 0; i < PAUSES_PER_LOOK; i++) {
            if (read_call(pool, current)) return true;
            system_pause();
        }
        int64_t now = system_nanoseconds();
        if (!since) since = yielded = now;
        bool running = atomic_load_explicit(&pool->running, memory_order_relaxed);
        if (now - since > (running ? SLEEP_IN_RUN : SLEEP_BETWEEN_RUNS)) {
            sleep_until_woken(pool, current->sequence);
            since = 0;
        } else if (now - yielded > WORKER_YIELD_EVERY || now < self->crowded_until) {
            system_yield();
            yielded = system_nanoseconds();
            if (yielded - now > CROWDED_AFTER) self->crowded_until = yielded + CROWDED_FOR;
        }
    }
    return false;
}

static bool all_finished(luthier_pool *pool) {
    uint64_t finished = 0;
    for (int32_t i = 0; i < pool->threads; i++)
        finished += atomic_load_explicit(&pool->members[i].finished, memory_order_acquire);
    return finished == pool->issued;
}

static void await_items(luthier_pool *pool) {
    int64_t since = 0, yielded = 0;
    for (;;) {
        for (int i = 0; i < PAUSES_PER_LOOK; i++) {
            if (all_finished(pool)) return;
            system_pause();
        }
        int64_t now = system_nanoseconds();
        if (!since) since = yielded = now;
        if (now - since > CALLER_NAP_AFTER) {
            system_nap();
        } else if (now - yielded > CALLER_YIELD_EVERY) {
            system_yield();
            yielded = now;
        }
    }
}

static void call_review(luthier_pool *pool, bool any_parked) {
    atomic_fetch_add(&pool->review, 1);
    if (any_parked) system_wake_all(&pool->review);
}

/* The workers count too, since a program may keep its own thread to fewer cores than they have. */
static int32_t count_shared_cores(luthier_pool *pool, system_cores *cores) {
    for (int32_t number = 1; number < pool->started; number++)
        for (size_t i = 0; i < SYSTEM_CORE_WORDS; i++)
            cores->words[i] |= atomic_load_explicit(&pool->members[number].cores[i], memory_order_relaxed);
    return system_count_cores(cores);
}

/* Sets `slow_team`, and returns the size of a team for cores of both kinds. Slow members come after all the fast ones,
 * so they work only if those all have cores. Without any fast core, all members are alike. */
static int32_t size_mixed_team(luthier_pool *pool, system_cores *cores, int32_t team) {
    count_shared_cores(pool, cores);
    system_remove_cores(cores, &pool->cores.slow);
    int32_t fast = system_count_cores(cores);
    pool->slow_team = fast >= pool->cores.fast && team > pool->cores.fast ? team - pool->cores.fast : 0;
    return fast && fast < pool->cores.fast ? fast : team;
}

/* `is_due`: also asks the workers to look at their cores, if those matter. A later run sees their answers. */
static void size_team(luthier_pool *pool, bool is_due) {
    atomic_exchange(&pool->cores_changed, false);
    /* A core that the kernel has parked counts, since only more running threads than cores will wake it. */
    system_cores cores = current_cores(&pool->cores.set);
    if (is_placed(&pool->cores)) narrow_cores(&cores, &pool->cores.set);
    int32_t count = system_count_cores(&cores), team = pool->threads;
    bool is_short = count && count < pool->threads;
    if (is_short && (count = count_shared_cores(pool, &cores)) < team) team = count;
    if (pool->cores.fast) team = size_mixed_team(pool, &cores, team);
    int32_t before = atomic_exchange(&pool->team, team);
    if (team > before || (is_due && (is_short || is_placed(&pool->cores)))) call_review(pool, before < pool->threads);
}

static void review_cores(luthier_pool *pool) {
    int64_t now = system_nanoseconds();
    bool is_due = now >= pool->next_review;
    if (is_due) pool->next_review = now + REVIEW_EVERY, pool->stay.is_planned = false;
    if (is_due || atomic_load_explicit(&pool->cores_changed, memory_order_relaxed)) size_team(pool, is_due);
}

static void *worker(void *argument) {
    member *self = argument;
    call current = {0};
    report_cores(self->pool, self);
    system_swap_float_mode(SYSTEM_KERNEL_FLOAT_MODE);
    while (await_call(self->pool, &current, self)) work(self->pool, &current, self);
    return NULL;
}

/* Starts from a clean state, because a fork may have caught the parent's threads in mid-call. */
static bool start_workers(luthier_pool *pool) {
    pool->process = system_process();
    pool->issued = 0;
    pool->next_review = 0;
    atomic_store(&pool->team, pool->threads);
    atomic_store(&pool->sequence, 0);
    atomic_store(&pool->status, 0);
    for (int32_t i = 0; i < pool->threads; i++) {
        atomic_store(&pool->members[i].claim, 0);
        atomic_store(&pool->members[i].finished, 0);
    }
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        member *next = &pool->members[pool->started];
        if (!system_start_thread(&next->thread, worker, next)) return false;
    }
    return true;
}

luthier_pool *luthier_pool_create(int32_t threads, size_t scratch_size, const luthier_cores *cores) {
    if (threads < 1 || threads > LUTHIER_MOST_THREADS) return NULL;
    luthier_pool *pool = system_map(pool_size(threads));
    if (!pool) return NULL;
    /* Whole pages, so that one core's prefetcher does not pull in another's lines. */
    size_t stride = system_round_up(scratch_size + SYSTEM_SPARE, SYSTEM_PAGE);
    pool->threads = threads;
    if (cores) pool->cores = *cores;
    /* So few threads may be one pool of many, which would crowd the fast cores. The system places them. */
    if (threads <= pool->cores.fast) pool->cores.fast = 0;
    pool->scratch_size = stride * (size_t)threads;
    pool->scratch = system_map(pool->scratch_size);
    if (pool->scratch) {
        system_touch(pool->scratch, pool->scratch_size);
        for (int32_t i = 0; i < threads; i++) {
            pool->members[i].pool = pool;
            pool->members[i].scratch = pool->scratch + stride * (size_t)i;
        }
        if (start_workers(pool)) return pool;
    }
    luthier_pool_destroy(pool);
    return NULL;
}

void luthier_pool_destroy(luthier_pool *pool) {
    if (!pool) return;
    if (pool->process == system_process()) {
        atomic_store(&pool->stopping, true);
        wake(pool);
        call_review(pool, true);
        for (int32_t i = 1; i < pool->started; i++) system_join_thread(pool->members[i].thread);
    }
    system_unmap(pool->scratch, pool->scratch_size);
    system_unmap(pool, pool_size(pool->threads));
}

void luthier_pool_enter(luthier_pool *pool) {
    if (pool->threads > 1) {
        atomic_store_explicit(&pool->running, true, memory_order_relaxed);
        /* A fork leaves the workers behind. If new ones cannot start, the caller does their shares. */
        if (pool->process != system_process()) start_workers(pool);
    }
    if (pool->threads > 1 || is_placed(&pool->cores)) review_cores(pool);
    wake_any_sleepers(pool);
    if (is_placed(&pool->cores)) begin_visit(&pool->stay, &pool->cores);
    pool->float_mode = system_swap_float_mode(SYSTEM_KERNEL_FLOAT_MODE);
}

static int32_t share_out(luthier_pool *pool, call *current) {
    if (current->items == 1 || current->shares + current->slow_shares == 1)
        return do_items(current, 0, current->items, pool->members[0].scratch);

    current->sequence = atomic_load_explicit(&pool->sequence, memory_order_relaxed) + 2;
    atomic_store_explicit(&pool->sequence, current->sequence - 1, memory_order_relaxed);
    atomic_store_explicit(&pool->kernel, current->kernel, memory_order_release);
    atomic_store_explicit(&pool->arguments, current->arguments, memory_order_release);
    atomic_store_explicit(&pool->items, current->items, memory_order_release);
    atomic_store_explicit(&pool->slow_items, current->slow_items, memory_order_release);
    atomic_store_explicit(&pool->shares, current->shares, memory_order_release);
    atomic_store_explicit(&pool->slow_shares, current->slow_shares, memory_order_release);
    atomic_store_explicit(&pool->backwards, current->backwards, memory_order_release);
    atomic_store_explicit(&pool->sequence, current->sequence, memory_order_release);
    pool->issued += (uint64_t)current->items;
    wake_any_sleepers(pool);

    work(pool, current, &pool->members[0]);
    await_items(pool);

    int32_t status = atomic_load_explicit(&pool->status, memory_order_relaxed);
    if (status) atomic_store_explicit(&pool->status, 0, memory_order_relaxed);
    return status;
}

/* Of the slowest member in a call that is over, or 0. Times run from its `start`, so to come late is to be slow. */
static int64_t measure_slowness(const luthier_pool *pool, const call *over, int64_t start) {
    int64_t fast_time = 1, fast_items = 0, slow_time = 0, slow_items = 1;
    for (int32_t number = 0; number < over->shares + over->slow_shares; number++) {
        int64_t time = atomic_load_explicit(&pool->members[number].ended, memory_order_relaxed) - start;
        int64_t items = atomic_load_explicit(&pool->members[number].taken, memory_order_relaxed);
        if (time <= 0) continue;
        if (number < over->shares) {
            fast_items += items;
            if (time > fast_time) fast_time = time;
        } else if ((time + HANDOVER) * slow_items > slow_time * items) {
            slow_time = time + HANDOVER, slow_items = items;
        }
    }
    if (!slow_time || !fast_items) return 0;
    return slow_time * EVEN_PACE / fast_time * divide_up(fast_items, over->shares) / slow_items;
}

static int32_t share_unevenly(luthier_pool *pool, call *current) {
    pace *known = find_pace(pool->paces, current->kernel);
    current->shares -= pool->slow_team;
    current->slow_items = count_slow_items(known, current->items, current->shares, pool->slow_team);
    if (!current->slow_items) {
        forget_slowness(known);
        return share_out(pool, current);
    }
    current->slow_shares = pool->slow_team;
    int64_t start = system_nanoseconds();
    int32_t status = share_out(pool, current);
    note_slowness(known, measure_slowness(pool, current, start));
    return status;
}

int32_t luthier_pool_call(luthier_pool *pool, luthier_kernel kernel, void *const *arguments, int64_t items,
                          bool backwards) {
    if (items <= 0) return 0;
    int32_t team = atomic_load_explicit(&pool->team, memory_order_relaxed);
    call current = {.kernel = kernel, .arguments = arguments, .items = items, .shares = team, .backwards = backwards};
    return pool->slow_team ? share_unevenly(pool, &current) : share_out(pool, &current);
}

int32_t luthier_pool_call_each(luthier_pool *pool, luthier_kernel kernel, void *const *arguments) {
    int32_t team = atomic_load_explicit(&pool->team, memory_order_relaxed);
    return share_out(pool, &(call){.kernel = kernel, .arguments = arguments, .items = pool->threads, .shares = team});
}

void luthier_pool_leave(luthier_pool *pool) {
    atomic_store_explicit(&pool->running, false, memory_order_relaxed);
    system_swap_float_mode(pool->float_mode);
    end_visit(&pool->stay);
}
