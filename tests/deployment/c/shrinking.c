/* A pool of four threads on a simulated phone, whose cores are taken away and given back. */
#include "system.h"

#include "cores.h"
#include "eight_cores.h"
#include "pool.h"

enum { THREADS = 4, ITEMS = 12, SLOW = 0x0F, FAST = 0xF0 };

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _Exit(99)))

/* The pool looks at its cores only now and then. */
#define EVENTUALLY(condition)                                                                \
    for (int64_t deadline = system_nanoseconds() + 30000000000; run(), !(condition); system_nap()) \
    CHECK(system_nanoseconds() < deadline && #condition)

static luthier_pool *pool;
static int shares;          /* of the last run */
static unsigned during_run; /* the caller's cores */
static _Atomic int first_chunk;

static unsigned own_cores(void) { return (unsigned)system_allowed_cores().words[0]; }

static int32_t note_chunk(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done) {
    (void)scratch, (void)done;
    if (begin == 0) first_chunk = (int)end;
    for (int64_t i = begin; i < end; i++) ((char *)arguments[0])[i]++;
    return 0;
}

static void run(void) {
    char counts[ITEMS] = {0};
    luthier_pool_enter(pool);
    during_run = own_cores();
    CHECK(luthier_pool_call(pool, note_chunk, (void *[]){counts}, ITEMS, false) == 0);
    luthier_pool_leave(pool);
    for (int i = 0; i < ITEMS; i++) CHECK(counts[i] == 1);
    /* A lone thread does all items at once. Otherwise the first chunk is half a share, rounded up. */
    shares = first_chunk == ITEMS ? 1 : first_chunk == 3 ? 2 : first_chunk == 2 ? THREADS : 0;
}

/* Between runs, when the caller has every core. */
static bool is_at_full_strength(bool confined, bool pinned) {
    if (shares != THREADS) return false;
    if (pinned) return threads_on(0x40) == 1 && threads_on(0x20) == 1 && threads_on(0x10) == 1;
    return confined ? threads_on(FAST) == THREADS - 1 : threads_on(ALL_CORES) == THREADS;
}

static void start(bool confined, bool pinned) {
    luthier_pool_destroy(pool);
    limit_cores(ALL_CORES, true);
    luthier_cores cores = {.set = {{confined ? FAST : ALL_CORES}}, .confined = confined, .pinned = pinned};
    pool = luthier_pool_create(THREADS, 0, &cores);
    EVENTUALLY(is_at_full_strength(confined, pinned));
}

static void the_team_follows_the_cores(bool confined, bool pinned, bool forgets) {
    start(confined, pinned);
    unsigned usual = during_run;
    CHECK(usual == (pinned ? 0x80 : confined ? FAST : ALL_CORES));
    limit_cores(0x01, forgets);
    EVENTUALLY(shares == 1);
    limit_cores(0x03, forgets);
    EVENTUALLY(shares == 2);
    limit_cores(SLOW | 0x30, forgets);
    /* Several reviews, so that the workers see a limit that leaves them only some of their cores. */
    int64_t later = system_nanoseconds() + 80000000;
    EVENTUALLY(system_nanoseconds() > later && during_run == (confined ? 0x30 : SLOW | 0x30));
    limit_cores(ALL_CORES, forgets);
    CHECK(own_cores() == ALL_CORES);
    EVENTUALLY(during_run == usual && is_at_full_strength(confined, pinned));
}

static void an_affinity_from_outside_stands(bool confined, bool pinned) {
    start(confined, pinned);
    EVENTUALLY((confine_all_threads(0x02), run(), shares == 1));
    CHECK(during_run == 0x02 && threads_on(0x02) == THREADS);
    confine_all_threads(ALL_CORES);
    EVENTUALLY(is_at_full_strength(confined, pinned));

    luthier_pool_enter(pool);
    confine_all_threads(0x04);
    luthier_pool_leave(pool);
    CHECK(own_cores() == 0x04);
}

static void a_limit_that_comes_in_a_run_is_not_kept(unsigned limit, bool forgets) {
    start(true, false);
    luthier_pool_enter(pool);
    limit_cores(limit, forgets);
    luthier_pool_leave(pool);
    CHECK(own_cores() == limit);
    limit_cores(ALL_CORES, forgets);
    CHECK(own_cores() == ALL_CORES);
}

static void a_caller_on_one_core_keeps_its_workers(void) {
    start(false, false);
    system_confine_thread(&(system_cores){{0x01}});
    limit_cores(0x01, false);
    EVENTUALLY(shares == 1);
    limit_cores(ALL_CORES, false);
    EVENTUALLY(shares == THREADS);
    CHECK(during_run == 0x01);
}

/* The kernel wakes a parked core only for more running threads than there are cores awake. */
static void parked_cores_keep_their_threads(bool confined, bool pinned, unsigned parked) {
    park_cores(parked);
    luthier_pool_destroy(pool);
    limit_cores(ALL_CORES, true);
    luthier_cores cores = {.set = {{confined ? FAST : ALL_CORES}}, .confined = confined, .pinned = pinned};
    pool = luthier_pool_create(THREADS, 0, &cores);
    for (int64_t later = system_nanoseconds() + 60000000; system_nanoseconds() < later;) {
        run();
        CHECK(shares == THREADS && own_cores() == ALL_CORES);
    }
    /* Nor does a limit go unseen. */
    limit_cores(0x01, false);
    EVENTUALLY(shares == 1);
    limit_cores(ALL_CORES, false);
    EVENTUALLY(shares == THREADS);
    park_cores(0);
    EVENTUALLY(is_at_full_strength(confined, pinned));
}

static _Atomic unsigned places; /* the cores of the threads that did items */

static int32_t note_place(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done) {
    (void)arguments, (void)begin, (void)end, (void)scratch, (void)done;
    places |= own_cores();
    system_nap();
    return 0;
}

static unsigned working_cores(void) {
    places = 0;
    luthier_pool_enter(pool);
    CHECK(luthier_pool_call_each(pool, note_place, NULL) == 0);
    luthier_pool_leave(pool);
    return places;
}

/* Two fast cores and two slow ones. */
static void a_mixed_team_follows_the_cores(bool forgets) {
    luthier_pool_destroy(pool);
    limit_cores(0x33, true);
    pool = luthier_pool_create(THREADS, 0, &(luthier_cores){.set = {{0x33}}, .fast = 2, .slow = {{0x03}}});
    for (int round = 0; round < 2; round++) {
        EVENTUALLY(during_run == 0x30 && threads_on(0x30) == 1 && threads_on(0x03) == 2 && working_cores() == 0x33);
        limit_cores(0x13, forgets);
        EVENTUALLY(shares == 1 && during_run == 0x10);
        limit_cores(0x03, forgets);
        EVENTUALLY(shares == 2 && during_run == 0x03);
        limit_cores(0x33, forgets);
    }
}

int main(void) {
    for (int kind = 0; kind < 4; kind++) {
        for (int forgets = 0; forgets < 2; forgets++) the_team_follows_the_cores(kind & 1, kind & 2, forgets);
        an_affinity_from_outside_stands(kind & 1, kind & 2);
        parked_cores_keep_their_threads(kind & 1, kind & 2, 0xC0);
        parked_cores_keep_their_threads(kind & 1, kind & 2, 0xFC);
    }
    for (int forgets = 0; forgets < 2; forgets++) {
        a_limit_that_comes_in_a_run_is_not_kept(SLOW, forgets);
        a_limit_that_comes_in_a_run_is_not_kept(SLOW | 0x10, forgets);
        a_mixed_team_follows_the_cores(forgets);
    }
    a_caller_on_one_core_keeps_its_workers();
    luthier_pool_destroy(pool);
    return 0;
}
