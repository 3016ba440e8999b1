/* What this machine's cores offer, and which of them threads should run on. */
#pragma once

#include "system.h"

#include "program.h"

/* os/cpu.c */

/* A bit for each numbered feature that both the CPU and the operating system support. */
uint64_t luthier_detect_features(void);
/* `name` is LLVM's. One that is not known here counts as missing. */
bool luthier_has_feature(uint64_t features, const char *name);
/* The features that are known here, numbered from 0. NULL after the last. */
const char *luthier_feature_name(int number);

/* os/cores.c */

typedef struct luthier_cores {
    system_cores set;
    int32_t usable; /* how many there are, held to the CPU quota of the process's control groups */
    bool confined;  /* the set is smaller than the one that the process is allowed */
    bool pinned;    /* each thread keeps to one core of the set */
    int32_t fast;   /* how many of the set are fast, if it has slow cores too; or else 0 */
    system_cores slow; /* those others */
} luthier_cores;

/* The allowed cores of a class, one of LUTHIER_CORES_*. Where it has none, all of them.
 * The default class is the fast one, unless that has fewer cores than `threads`. */
luthier_cores luthier_choose_cores(int32_t wanted, int32_t threads);
/* Takes out of `allowed` the offline cores that nothing describes, and finds the `slow` cores.
 * `listing` and `folder` are in the form of /proc/cpuinfo and /sys/devices/system/cpu. */
void luthier_sort_cores(const char *listing, const char *folder, system_cores *allowed, system_cores *slow);
/* The tightest quota, in whole cores, on the groups that the file `membership` lists under `mount`; or INT32_MAX. */
int32_t luthier_quota_cores(const char *membership, const char *mount);

/* os/kinds.c */

enum { LUTHIER_MOST_KINDS = 16, LUTHIER_LONGEST_BRAND = 48 };

/* An x86 CPU has a brand, and an ARM one has designs. Whatever is unused is zero. */
typedef struct {
    char brand[LUTHIER_LONGEST_BRAND + 1];
    size_t count;
    struct {
        int32_t design, kilohertz;
    } designs[LUTHIER_MOST_KINDS];
} luthier_kinds;

/* `kinds` starts as zeros. */
void luthier_detect_kinds(const luthier_cores *cores, luthier_kinds *kinds);
/* Adds the designs of `cores`, from files in the form of /proc/cpuinfo and /sys/devices/system/cpu. */
void luthier_read_designs(const char *listing, const char *folder, const luthier_cores *cores, luthier_kinds *kinds);
bool luthier_has_kind(const luthier_kinds *kinds, const luthier_kind *kind);

/* os/chip.c: the design of each core of an ARM chip. target/processors.py and designs.py hold the same rules. */

#define LUTHIER_CPU_FOLDER "/sys/devices/system/cpu"
#if defined(__x86_64__)
#define LUTHIER_CPU_LISTING "" /* it names no designs, and may take 10 ms to read */
#else
#define LUTHIER_CPU_LISTING "/proc/cpuinfo"
#endif

typedef struct {
    const char *folder;
    int32_t count; /* of cores, up to the last that has a design */
    bool is_vague; /* an old kernel gave one design for all, which may be wrong for some */
    int32_t designs[SYSTEM_MOST_CORES]; /* implementer << 12 | part, or 0 */
    int32_t twins[SYSTEM_MOST_CORES];   /* whose files describe a core: its own, unless it is offline */
    system_cores hidden;                /* offline with all of their cluster, so that nothing describes them */
} luthier_chip;

/* From files in the form of /proc/cpuinfo and /sys/devices/system/cpu. To be freed. NULL if there is no memory. */
luthier_chip *luthier_read_chip(const char *listing, const char *folder);
/* The number in one of a core's files, or -1. */
int32_t luthier_core_number(const luthier_chip *chip, int32_t core, const char *file);

/* Whether a design runs in order, as all that are made to save power do. */
bool luthier_is_small(int32_t design);
/* Whether it is known to be made for speed. A design that is too new is neither. */
bool luthier_is_large(int32_t design);
/* Whether it is known to have nothing beyond ARMv8.0. */
bool luthier_is_armv8_0(int32_t design);
