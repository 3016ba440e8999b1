/* An OpenCL library in front of small_gpu.c, which keeps a ledger and has a coarse clock.
 * The file "ledger" in SMALL_GPU_FOLDER gets a line for each object that is made or released: its kind, 1 or -1, and
 * the process. By the clock, a launch takes a microsecond for each work-group. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define QUERY uint32_t name, size_t capacity, void *value, size_t *size

enum { TICK_NANOSECONDS = 20000, MOST_EVENTS = 1 << 16 };
enum { TIMER_RESOLUTION = 0x1025, COMMAND_START = 0x1282 };

static struct {
    void *handle;
    uint64_t start, end;
} events[MOST_EVENTS];
static size_t event_count;
static uint64_t nanoseconds;

static void enter(const char *kind, int change) {
    char path[4096];
    snprintf(path, sizeof path, "%s/ledger", getenv("SMALL_GPU_FOLDER"));
    FILE *file = fopen(path, "a");
    fprintf(file, "%s %d %d\n", kind, change, (int)getpid());
    fclose(file);
}

#define MAKES(kind, name, parameters, arguments) \
    void *name parameters { return enter(kind, 1), NEXT(name) arguments; }
#define RELEASES(kind, name) \
    int32_t name(void *handle) { return enter(kind, -1), NEXT(name)(handle); }

MAKES("context", clCreateContext, (void *a, uint32_t b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f))
MAKES("buffer", clCreateBuffer, (void *a, uint64_t b, size_t c, void *d, void *e), (a, b, c, d, e))
MAKES("program", clCreateProgramWithSource, (void *a, uint32_t b, void *c, void *d, void *e), (a, b, c, d, e))
MAKES("kernel", clCreateKernel, (void *a, void *b, void *c), (a, b, c))
RELEASES("buffer", clReleaseMemObject)
RELEASES("program", clReleaseProgram)
RELEASES("kernel", clReleaseKernel)
RELEASES("event", clReleaseEvent)

int32_t clGetDeviceInfo(void *device, QUERY) {
    if (name != TIMER_RESOLUTION) return NEXT(clGetDeviceInfo)(device, name, capacity, value, size);
    return *(size_t *)value = TICK_NANOSECONDS, 0;
}

int32_t clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t dimensions, const size_t *offset,
                               const size_t *global, const size_t *local, uint32_t count, const void *awaited,
                               void **event) {
    int32_t code = NEXT(clEnqueueNDRangeKernel)(queue, kernel, dimensions, offset, global, local, count, awaited, event);
    if (code || !event) return code;
    enter("event", 1);
    size_t index = event_count++ % MOST_EVENTS;
    events[index].handle = *event, events[index].start = nanoseconds;
    events[index].end = nanoseconds += 1000 * *global / *local;
    return 0;
}

/* The latest first, since a handle may be given out again. */
int32_t clGetEventProfilingInfo(void *event, QUERY) {
    (void)capacity, (void)size;
    size_t index = event_count;
    while (events[--index % MOST_EVENTS].handle != event) {}
    uint64_t time = name == COMMAND_START ? events[index % MOST_EVENTS].start : events[index % MOST_EVENTS].end;
    return *(uint64_t *)value = time - time % TICK_NANOSECONDS, 0;
}
