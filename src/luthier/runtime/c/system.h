/* All that the runtime needs from the operating system and the C library. Include it first.
 * A libc function that the runtime calls must also be listed in toolchain/platforms.py. */
#ifndef LUTHIER_SYSTEM_H
#define LUTHIER_SYSTEM_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <fcntl.h>       /* open */
#include <linux/futex.h> /* constants only */
#include <pthread.h>     /* pthread_create, pthread_join */
#include <sched.h>       /* sched_getaffinity, sched_yield */
#include <stdio.h>       /* snprintf, vsnprintf */
#include <stdlib.h>      /* calloc, free, getenv */
#include <string.h>      /* memcpy, memmove, memset, strchr, strcmp, strlen, strrchr, strstr */
#include <sys/mman.h>    /* madvise, mmap, munmap */
#include <sys/syscall.h> /* constants only */
#include <time.h>        /* clock_gettime, nanosleep */
#include <unistd.h>      /* close, getpid, read, syscall */

#if !defined(__x86_64__)
#error "the runtime supports only x86-64"
#endif

enum {
    SYSTEM_PAGE = 4096,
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
    size_t head = (uintptr_t)memory % SYSTEM_PAGE;
    if (size) madvise((void *)((uintptr_t)memory - head), head + size, MADV_DONTNEED);
}

/* Threads */

typedef pthread_t system_thread;

static inline bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument) {
    return pthread_create(thread, NULL, function, argument) == 0;
}

static inline void system_join_thread(system_thread thread) { pthread_join(thread, NULL); }
static inline uint32_t system_process(void) { return (uint32_t)getpid(); }
static inline void system_pause(void) { __builtin_ia32_pause(); }
static inline void system_yield(void) { sched_yield(); }
static inline void system_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

/* Sleeps if `word` still holds `value`. May return early. */
static inline void system_wait(_Atomic uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static inline void system_wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

/* How many cores this thread may run on. */
static inline int32_t system_allowed_cores(void) {
    uint64_t mask[128] = {0};
    if (sched_getaffinity(0, sizeof mask, (cpu_set_t *)mask) != 0) return 1;
    int32_t count = 0;
    for (size_t i = 0; i < sizeof mask / sizeof *mask; i++) count += __builtin_popcountll(mask[i]);
    return count;
}

/* Floating point */

/* Rounding to nearest, exceptions masked, denormals flushed on input and output. */
enum { SYSTEM_KERNEL_FLOAT_MODE = 0x9FC0 };

/* Sets this thread's mode and returns the one before. */
static inline uint32_t system_swap_float_mode(uint32_t mode) {
    uint32_t previous;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(previous) : "m"(mode) : "memory");
    return previous;
}

/* Files */

/* Reads the start of a small file as a string, which is empty if the file cannot be read. */
static inline void system_read_text(const char *path, char *text, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, text, capacity - 1);
    text[length > 0 ? length : 0] = '\0';
    if (file >= 0) close(file);
}

#endif
