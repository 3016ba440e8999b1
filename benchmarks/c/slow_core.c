/* Preloaded, it makes one core stand in for a small one: kernels take thrice as long there, and /sys may say so. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "slow_core.h"

enum { SLOWNESS = 3, CAPACITY = 1024 };

static int small_core = -1;
static bool is_declared;

void make_small(int core, bool declares) { small_core = core, is_declared = declares; }

int open(const char *path, int flags, ...) {
    int core, length = 0, ends[2];
    sscanf(path, "/sys/devices/system/cpu/cpu%d/cpu_capacity%n", &core, &length);
    if (length && is_declared && core < sysconf(_SC_NPROCESSORS_CONF) && !pipe(ends)) {
        dprintf(ends[1], "%d\n", core == small_core ? CAPACITY / SLOWNESS : CAPACITY);
        close(ends[1]);
        return ends[0];
    }
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int32_t run_held(held_kernel function, void *const *arguments, int64_t begin, int64_t end, void *scratch,
                 int64_t done) {
    if (sched_getcpu() != small_core) return function(arguments, begin, end, scratch, done);
    int64_t start = nanoseconds();
    int32_t status = function(arguments, begin, end, scratch, done);
    for (int64_t until = start + SLOWNESS * (nanoseconds() - start); nanoseconds() < until;) {}
    return status;
}
