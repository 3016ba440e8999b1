/* The part of system.h that is for Linux and Android. */
#pragma once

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

/* The same on small pages, for memory of which only scattered parts may ever be used. */
static inline void *system_map_sparse(size_t size) {
    size_t mapped = system_mapped_size(size);
    void *memory = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, mapped, MADV_NOHUGEPAGE);
    return memory;
}

/* `size` is the one that it was mapped with. */
static inline void system_unmap(void *memory, size_t size) {
    if (memory) munmap(memory, system_mapped_size(size));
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
static inline void system_yield(void) { sched_yield(); }
static inline void system_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

/* Sleeps if `word` still holds `value`. May return early. */
static inline void system_wait(_Atomic uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static inline void system_wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

/* Files */

static inline bool system_write_all(int file, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(file, (const char *)data + done, size - done);
        if (count == 0 || (count < 0 && errno != EINTR)) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

/* Reads the start of a small file as a string, which is empty if the file cannot be read. */
static inline void system_read_text(const char *path, char *text, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    size_t length = 0;
    for (ssize_t count; file >= 0 && (count = read(file, text + length, capacity - 1 - length)) > 0;)
        length += (size_t)count;
    text[length] = '\0';
    if (file >= 0) close(file);
}

/* Cores */

/* Phones also park a core by taking it offline. Elsewhere that is someone's lasting decision. */
#ifdef __ANDROID__
enum { SYSTEM_PARKS_OFFLINE = true };
#else
enum { SYSTEM_PARKS_OFFLINE = false };
#endif

/* The list such as "0-3,7" that follows `label` in a file. None if it is not there. */
static inline system_cores system_read_cores(const char *path, const char *label) {
    char text[8192];
    system_read_text(path, text, sizeof text);
    system_cores set = {{0}};
    const char *at = strstr(text, label);
    if (!at) return set;
    at += strlen(label);
    for (int64_t first = -1; *at >= '0' && *at <= '9'; at++) {
        int64_t last = system_read_number(&at, 10);
        for (int64_t core = first < 0 ? last : first; core <= last && core < SYSTEM_MOST_CORES; core++)
            system_add_core(&set, (int)core);
        first = *at == '-' ? last : -1;
        if (*at != '-' && *at != ',' && *at != ' ') break;
    }
    return set;
}

/* Those that this thread can run on at this moment. None if the system does not say. */
static inline system_cores system_awake_cores(void) {
    system_cores set = {{0}};
    sched_getaffinity(0, sizeof set, (cpu_set_t *)&set);
    return set;
}

/* The same, and those that the kernel has parked until there is work for them. This reads files, and so is slower. */
static inline system_cores system_allowed_cores(void) {
    const char *existing_file =
        SYSTEM_PARKS_OFFLINE ? "/sys/devices/system/cpu/present" : "/sys/devices/system/cpu/online";
    system_cores set = system_awake_cores(), existing = system_read_cores(existing_file, "");
    if (memcmp(&set, &existing, sizeof set) == 0) return set;
    system_cores listed = system_read_cores("/proc/thread-self/status", "\nCpus_allowed_list:\t");
    for (size_t i = 0; i < SYSTEM_CORE_WORDS; i++) set.words[i] |= listed.words[i] & existing.words[i];
    return set;
}

static inline bool system_confine_thread(const system_cores *set) {
    return sched_setaffinity(0, sizeof *set, (const cpu_set_t *)set) == 0;
}

/* Libraries */

/* NULL if it cannot be loaded, and then `reason` says why. It stays for good, because its threads may outlive us. */
static inline void *system_load_library(const char *name, char *reason, size_t capacity) {
#ifndef __ANDROID__
    /* A program linked with -static has no global symbols. A driver would bring in a second C library, and crash. */
    if (!dlsym(NULL, "malloc")) {
        snprintf(reason, capacity, "a program linked with -static cannot load a driver");
        return NULL;
    }
#endif
    void *library = dlopen(name, RTLD_NOW);
    const char *text = library ? NULL : dlerror();
    snprintf(reason, capacity, "%s", text ? text : name);
    return library;
}

static inline void *system_find_symbol(void *library, const char *name) { return dlsym(library, name); }
