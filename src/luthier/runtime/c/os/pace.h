/* How many of a call's items go to threads on slow cores. Nobody can take over an item that has been started, so a slow
 * thread gets only what it will finish before the fast ones would have finished without it. How slow it is depends on
 * the kernel, and is measured for each. */
#pragma once

#include "system.h"

#include "pool.h"

/* Slowness is a slow thread's time for an item over a fast one's, in units of 1 / EVEN_PACE. */
enum { EVEN_PACE = 1 << 12, GUESSED_SLOWNESS = 4 * EVEN_PACE, MOST_SLOWNESS = 1 << 30 };
/* Nanoseconds that slow threads are charged for each call, since their results must cross to another cluster. */
enum { HANDOVER = 2000 };
enum { PACES = 1024, MOST_PROBES = 8 };

typedef struct {
    luthier_kernel kernel;
    int64_t slowness, latest; /* the estimate, and the last measurement */
} pace;

static inline int64_t divide_up(int64_t count, int64_t parts) { return (count + parts - 1) / parts; }

/* The kernel's entry in a table of PACES. Where that is crowded, it takes another kernel's. */
static inline pace *find_pace(pace *table, luthier_kernel kernel) {
    uint32_t place = (uint32_t)(uintptr_t)kernel * 2654435761u >> 16;
    pace *found = &table[place % PACES];
    for (int probes = 1; probes < MOST_PROBES && found->kernel && found->kernel != kernel; probes++)
        found = &table[++place % PACES];
    if (found->kernel != kernel) *found = (pace){kernel, GUESSED_SLOWNESS, 0};
    return found;
}

/* The items for all the `slow` threads together that end the call soonest, and of equal counts the least.
 * They must end before the fast threads would alone, even if they take an eighth longer than is expected. */
static inline int64_t count_slow_items(const pace *known, int64_t items, int32_t fast, int32_t slow) {
    int64_t each = items * EVEN_PACE / (fast * known->slowness + slow * EVEN_PACE); /* all would end together */
    int64_t best = 0, alone = divide_up(items, fast) * EVEN_PACE, soonest = alone;
    for (int64_t share = each ? each - 1 : 0; share <= each + 1; share++) {
        int64_t rounds = divide_up(items - share * slow, fast), slow_end = share * known->slowness;
        if (rounds < slow_end / EVEN_PACE) rounds = slow_end / EVEN_PACE;
        int64_t end = rounds * EVEN_PACE > slow_end ? rounds * EVEN_PACE : slow_end;
        if (end < soonest && slow_end + slow_end / 8 <= alone) soonest = end, best = items - rounds * fast;
    }
    return best;
}

/* `measured` is 0 if no slow thread came in time to start an item, which holds nobody up and so counts for little.
 * One bad call may be an interruption, so it takes two in a row to raise the estimate. */
static inline void note_slowness(pace *known, int64_t measured) {
    if (!measured) measured = known->slowness + known->slowness / 8;
    measured = measured < EVEN_PACE ? EVEN_PACE : measured > MOST_SLOWNESS ? MOST_SLOWNESS : measured;
    int64_t confirmed = measured < known->latest ? measured : known->latest;
    if (confirmed > known->slowness) known->slowness = confirmed;
    else if (measured < known->slowness) known->slowness -= (known->slowness - measured) / 4;
    known->latest = measured;
}

/* A call that gives slow threads nothing says nothing of them. They get another try after some hundreds of those. */
static inline void forget_slowness(pace *known) {
    if (known->slowness > GUESSED_SLOWNESS) known->slowness -= (known->slowness - GUESSED_SLOWNESS) / 512;
}
