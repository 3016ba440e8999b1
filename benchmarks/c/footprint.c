/* footprint MODEL THREADS: opens and runs a model on the floats on standard input, and prints what it cost as JSON. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "engine.h"

enum { RUNS = 10 };

/* The program's own definitions take the place of glibc's in every library, and count the calls. */
static atomic_long allocations;

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

static void *counted(void *memory) {
    atomic_fetch_add(&allocations, 1);
    return memory;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *realloc(void *old, size_t size) { return counted(__libc_realloc(old, size)); }
void *memalign(size_t alignment, size_t size) { return counted(__libc_memalign(alignment, size)); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }

int posix_memalign(void **memory, size_t alignment, size_t size) {
    *memory = memalign(alignment, size);
    return *memory ? 0 : ENOMEM;
}

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    return counted((void *)syscall(SYS_mmap, address, size, protection, flags, file, offset));
}

void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Not getrusage: its figure starts from that of the process that forked this one. */
static long peak_resident_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    long kibibytes;
    while (status && fgets(line, sizeof line, status))
        if (sscanf(line, "VmHWM: %ld", &kibibytes) == 1) return kibibytes * 1024;
    fail("/proc/self/status gives no peak memory");
}

int main(int count, char **arguments) {
    static float input[INPUT_COUNT], output[OUTPUT_COUNT];
    if (count != 3) fail("usage: footprint MODEL THREADS < INPUT");
    if (fread(input, sizeof input, 1, stdin) != 1) fail("the input is too short");

    double start = now();
    engine_open(arguments[1], atoi(arguments[2]), input, output);
    double opened = now();
    long after_open = allocations;
    engine_run();
    double ran = now();
    long after_first = allocations;
    for (int run = 0; run < RUNS; run++) engine_run();
    long after_all = allocations;

    printf("{\"open_seconds\": %g, \"first_run_seconds\": %g, \"peak_bytes\": %ld, ", opened - start, ran - opened,
           peak_resident_bytes());
    printf("\"first_run_allocations\": %ld, \"run_allocations\": %g, \"output\": [", after_first - after_open,
           (double)(after_all - after_first) / RUNS);
    for (int index = 0; index < OUTPUT_COUNT; index++) printf("%s%.9g", index ? ", " : "", (double)output[index]);
    puts("]}");
    return 0;
}
