/* All that the runtime needs from the operating system and the processor. Include it first. */
#ifndef LUTHIER_SYSTEM_H
#define LUTHIER_SYSTEM_H

#include "libc.h"

#if !defined(__x86_64__) && !defined(__aarch64__) && !defined(__arm__)
#error "the runtime supports only x86-64, AArch64 and ARMv7"
#endif

enum {
    SYSTEM_PAGE = 4096, /* the smallest */
    SYSTEM_HUGE_PAGE = 2 << 20,
    SYSTEM_HUGE_FROM = 256 << 10, /* below this, a huge page wastes more than it gains */
    SYSTEM_SPARE = 256,           /* readable bytes after a mapping, for vector loads that run past a tail */
};

static inline size_t system_round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* Time */

static inline int64_t system_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Memory */

static inline size_t system_page_size(void) { return getauxval(AT_PAGESZ); }

static inline size_t system_mapped_size(size_t size) {
    return system_round_up(size + SYSTEM_SPARE, size >= SYSTEM_HUGE_FROM ? SYSTEM_HUGE_PAGE : SYSTEM_PAGE);
}

/* Page-aligned zeros, on huge pages where the system offers them. NULL if there is no memory. */
static inline void *system_map(size_t size) {
    size_t mapped = system_mapped_size(size);
    size_t slack = size >= SYSTEM_HUGE_FROM ? SYSTEM_HUGE_PAGE : 0;
    char *memory = mmap(NULL, mapped + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    if (!slack) return memory;
    size_t head = system_round_up((uintptr_t)memory, SYSTEM_HUGE_PAGE) - (uintptr_t)memory;
    if (head) munmap(memory, head);
    munmap(memory + head + mapped, slack - head);
    madvise(memory + head, mapped, MADV_HUGEPAGE);
    return memory + head;
}

/* `size` is the one given to system_map. */
static inline void system_unmap(void *memory, size_t size) {
    if (memory) munmap(memory, system_mapped_size(size));
}

/* Takes the page faults of fresh zeros now, so that a run does not. */
static inline void system_touch(void *memory, size_t size) {
    for (size_t offset = 0; offset < size; offset += SYSTEM_PAGE) ((volatile char *)memory)[offset] = 0;
}

/* Drops the pages of a read-only file mapping that overlap a range. Reading them later brings them back. */
static inline void system_release(const void *memory, size_t size) {
    size_t head = (uintptr_t)memory % system_page_size();
    if (size) madvise((void *)((uintptr_t)memory - head), head + size, MADV_DONTNEED);
}

/* Threads */

typedef pthread_t system_thread;

static inline bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument) {
    return pthread_create(thread, NULL, function, argument) == 0;
}

static inline void system_join_thread(system_thread thread) { pthread_join(thread, NULL); }
static inline uint32_t system_process(void) { return (uint32_t)getpid(); }
#if defined(__x86_64__)
static inline void system_pause(void) { __builtin_ia32_pause(); }
#else
static inline void system_pause(void) { __asm__ volatile("yield"); }
#endif
static inline void system_yield(void) { sched_yield(); }
static inline void system_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

/* Sleeps if `word` still holds `value`. May return early. */
static inline void system_wait(_Atomic uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static inline void system_wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

/* Cores */

enum { SYSTEM_MOST_CORES = 8192, SYSTEM_CORE_WORDS = SYSTEM_MOST_CORES / 64 };

typedef struct {
    uint64_t words[SYSTEM_CORE_WORDS];
} system_cores;

static inline bool system_has_core(const system_cores *set, int core) { return set->words[core / 64] >> core % 64 & 1; }
static inline void system_add_core(system_cores *set, int core) { set->words[core / 64] |= (uint64_t)1 << core % 64; }

static inline int32_t system_count_cores(const system_cores *set) {
    int32_t count = 0;
    for (size_t i = 0; i < SYSTEM_CORE_WORDS; i++) count += __builtin_popcountll(set->words[i]);
    return count;
}

/* Those that this thread may run on. None if the system does not say. */
static inline system_cores system_allowed_cores(void) {
    system_cores set = {{0}};
    sched_getaffinity(0, sizeof set, (cpu_set_t *)&set);
    return set;
}

static inline bool system_confine_thread(const system_cores *set) {
    return sched_setaffinity(0, sizeof *set, (const cpu_set_t *)set) == 0;
}

/* Floating point. The kernels' mode rounds to nearest, masks exceptions, and flushes denormals on input and output.
 * system_swap_float_mode sets this thread's mode and returns the one before. */

#if defined(__x86_64__)

enum { SYSTEM_KERNEL_FLOAT_MODE = 0x9FC0 };

static inline uint32_t system_swap_float_mode(uint32_t mode) {
    uint32_t previous;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(previous) : "m"(mode) : "memory");
    return previous;
}

#else

enum { SYSTEM_KERNEL_FLOAT_MODE = 1 << 24 };

static inline uint32_t system_swap_float_mode(uint32_t mode) {
    uintptr_t previous;
#if defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(previous) : "r"((uintptr_t)mode) : "memory");
#else
    __asm__ volatile("vmrs %0, fpscr\n\tvmsr fpscr, %1" : "=&r"(previous) : "r"(mode) : "memory");
#endif
    return (uint32_t)previous;
}

#endif

/* Files */

/* Reads the start of a small file as a string, which is empty if the file cannot be read. */
static inline void system_read_text(const char *path, char *text, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    size_t length = 0;
    for (ssize_t count; file >= 0 && (count = read(file, text + length, capacity - 1 - length)) > 0;)
        length += (size_t)count;
    text[length] = '\0';
    if (file >= 0) close(file);
}

#endif
