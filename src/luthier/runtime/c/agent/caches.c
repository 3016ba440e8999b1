/* Puts buffers where a kernel would find them in the middle of a model. Each thread takes an equal stretch of
 * each buffer, as a kernel's threads do. */
#include "agent.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static void read_lines(const uint8_t *data, size_t size) {
    for (size_t offset = 0; offset < size; offset += CACHE_LINE) (void)((const volatile uint8_t *)data)[offset];
}

static span stretch(const buffer *memory, int member, int members) {
    size_t lines = (memory->size + CACHE_LINE - 1) / CACHE_LINE;
    size_t begin = lines * (size_t)member / (size_t)members, end = lines * (size_t)(member + 1) / (size_t)members;
    return (span){memory->data + begin * CACHE_LINE, (end - begin) * CACHE_LINE};
}

typedef struct {
    const buffer_set *set;
    size_t scratch_size;
} touching;

static void touch_share(void *argument, int member, int members, void *scratch) {
    const touching *what = argument;
    read_lines(scratch, what->scratch_size);
    for (size_t index = 0; index < what->set->count; index++) {
        span part = stretch(what->set->items[index], member, members);
        read_lines(part.data, part.size);
    }
}

/* Brings the buffers and each thread's scratch into the caches. It leaves every thread awake and spinning. */
void caches_touch(const buffer_set *set, size_t scratch_size) {
    team_each(touch_share, &(touching){set, scratch_size});
}

static void read_whole(void *argument, int member, int members, void *scratch) {
    (void)member, (void)members, (void)scratch;
    const span *filler = argument;
    read_lines(filler->data, filler->size);
}

/* Enough other memory that reading it pushes everything out of a cache of this size. */
static span filler_for(size_t cache_size) {
    static buffer filler;
    size_t size = 2 * cache_size; /* replacement is not strictly by age */
    if (filler.size < size) {
        buffer_release(&filler);
        if (!buffer_create(&filler, size)) child_fails("there is no memory for clearing the caches");
    }
    return (span){filler.data, size};
}

void caches_displace(size_t cache_size) {
    span filler = filler_for(cache_size);
    team_each(read_whole, &filler);
}

/* For a library's buffers and threads, which are out of reach: this thread visits each core in turn. */
void caches_displace_all(size_t private_cache_size, size_t shared_cache_size) {
    span filler = filler_for(private_cache_size + shared_cache_size);
    system_cores allowed = system_allowed_cores();
    for (int core = 0; core < SYSTEM_MOST_CORES; core++) {
        if (!system_has_core(&allowed, core)) continue;
        system_cores one = {{0}};
        system_add_core(&one, core);
        if (system_confine_thread(&one)) read_lines(filler.data, 2 * private_cache_size);
    }
    system_confine_thread(&allowed);
    read_lines(filler.data, filler.size);
}

#if defined(__x86_64__) || defined(__aarch64__)

static void flush_lines(span part) {
#if defined(__x86_64__)
    /* Asked once: under a hypervisor CPUID is slow. */
    static _Atomic int has_clflushopt = -1;
    unsigned eax, ebx, ecx, edx;
    if (has_clflushopt < 0) has_clflushopt = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_CLFLUSHOPT);
    bool unordered = has_clflushopt;
    for (size_t offset = 0; offset < part.size; offset += CACHE_LINE) {
        if (unordered) __asm__ volatile("clflushopt %0" : : "m"(part.data[offset]));
        else __asm__ volatile("clflush %0" : : "m"(part.data[offset]));
    }
    __asm__ volatile("mfence" : : : "memory");
#else
    for (size_t offset = 0; offset < part.size; offset += CACHE_LINE)
        __asm__ volatile("dc civac, %0" : : "r"(part.data + offset) : "memory");
    __asm__ volatile("dsb ish" : : : "memory");
#endif
}

static void flush_share(void *argument, int member, int members, void *scratch) {
    (void)scratch;
    const buffer_set *set = argument;
    for (size_t index = 0; index < set->count; index++) flush_lines(stretch(set->items[index], member, members));
}

/* Takes the buffers out of every cache. */
void caches_flush(const buffer_set *set, size_t shared_cache_size) {
    (void)shared_cache_size;
    team_each(flush_share, (void *)set);
}

static void flush_own_scratch(void *argument, int member, int members, void *scratch) {
    (void)member, (void)members;
    const size_t *ends = argument;
    flush_lines((span){(uint8_t *)scratch + ends[0], ends[1] - ends[0]});
}

void caches_flush_scratch(size_t begin, size_t end) { team_each(flush_own_scratch, (size_t[]){begin, end}); }

#else

void caches_flush_scratch(size_t begin, size_t end) { (void)begin, (void)end; }

/* Here a program has no instruction that flushes a line. */
void caches_flush(const buffer_set *set, size_t shared_cache_size) {
    (void)set;
    caches_displace(shared_cache_size);
}

#endif
