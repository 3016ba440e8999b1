/* Keeps a thread to chosen cores without overruling others. The cores that a thread may use change from outside in two
 * ways: someone sets its affinity, as taskset does, or the system's limit moves, as when Android changes an app's
 * cpuset. The thread gets what is in both, and Linux remembers the affinity while the limit is narrower. */
#pragma once

#include "cores.h"

static inline bool same_cores(const system_cores *a, const system_cores *b) { return memcmp(a, b, sizeof *a) == 0; }

/* This thread's allowed cores. Runs ask often, so no file is read while the expected ones are those awake. */
static inline system_cores current_cores(const system_cores *expected) {
    system_cores awake = system_awake_cores();
    return same_cores(&awake, expected) ? awake : system_allowed_cores();
}

/* Leaves in `set` what `wanted` has too, unless that is nothing. */
static inline void narrow_cores(system_cores *set, const system_cores *wanted) {
    uint64_t common = 0;
    for (size_t i = 0; i < SYSTEM_CORE_WORDS; i++) common |= set->words[i] & wanted->words[i];
    for (size_t i = 0; common && i < SYSTEM_CORE_WORDS; i++) set->words[i] &= wanted->words[i];
}

static inline system_cores every_core(void) {
    system_cores set;
    memset(&set, 0xFF, sizeof set);
    return set;
}

/* Clears this thread's affinity, and gives the system's limit. None if that cannot be done. */
static inline system_cores lift_affinity(void) {
    system_cores every = every_core();
    return system_confine_thread(&every) ? system_allowed_cores() : (system_cores){{0}};
}

static inline bool is_placed(const luthier_cores *cores) { return cores->confined || cores->pinned || cores->fast; }

/* The cores that thread `number` should have. The fast ones go to the first threads, so the caller has one.
 * Pinning counts down from the last of a kind, which on phones is the fastest. */
static inline system_cores find_home(const luthier_cores *cores, int32_t number) {
    system_cores home = cores->set;
    if (number < cores->fast) system_remove_cores(&home, &cores->slow);
    else if (cores->fast) home = cores->slow, number -= cores->fast;
    int32_t count = cores->pinned ? system_count_cores(&home) : 0;
    if (!count) return home;
    system_cores one = {{0}};
    for (int core = SYSTEM_MOST_CORES - 1, skipped = 0; core >= 0; core--)
        if (system_has_core(&home, core) && skipped++ == number % count) system_add_core(&one, core);
    return one;
}

/* Moves a worker to what it is allowed of its home, and gives the cores that it has then. If that is nothing it stays,
 * since moving would erase the affinity that takes it home when the limit widens. */
static inline system_cores settle(const luthier_cores *cores, int32_t number) {
    system_cores home = find_home(cores, number), allowed = current_cores(&home), place = allowed;
    if (!is_placed(cores)) return allowed;
    narrow_cores(&place, &home);
    return !same_cores(&place, &allowed) && system_confine_thread(&place) ? place : allowed;
}

/* The stay of a caller's thread in its place, for one run. */
typedef struct {
    system_cores own, place;
    system_cores way_back; /* every core, if `own` was just the system's limit: that may widen again */
    bool is_planned, has_moved;
} visit;

static inline void begin_visit(visit *stay, const luthier_cores *cores) {
    system_cores own = stay->is_planned ? current_cores(&stay->own) : system_allowed_cores();
    bool is_new = !stay->is_planned || !same_cores(&own, &stay->own);
    if (is_new) {
        system_cores home = find_home(cores, 0);
        stay->own = stay->place = own;
        narrow_cores(&stay->place, &cores->set);
        narrow_cores(&stay->place, &home);
        stay->is_planned = true;
    }
    stay->has_moved = !same_cores(&stay->place, &own);
    if (!stay->has_moved) return;
    if (is_new) {
        system_cores limit = lift_affinity();
        stay->way_back = same_cores(&limit, &own) ? every_core() : own;
    }
    stay->has_moved = system_confine_thread(&stay->place);
    if (!stay->has_moved) system_confine_thread(&stay->way_back);
}

static inline void end_visit(const visit *stay) {
    if (!stay->has_moved) return;
    system_cores now = current_cores(&stay->place);
    if (!same_cores(&now, &stay->place)) {
        system_cores limit = lift_affinity(), remaining = stay->place;
        if (same_cores(&now, &limit)) return;
        narrow_cores(&remaining, &limit);
        /* The limit does not explain the change, so an affinity was set during the run. It stands. */
        if (!same_cores(&now, &remaining)) {
            system_confine_thread(&now);
            return;
        }
    }
    system_confine_thread(&stay->way_back);
}
