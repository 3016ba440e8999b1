/* The part of system.h that is for Windows. system_linux.h says what each function does. */
#pragma once

/* Time */

static inline int64_t system_nanoseconds(void) {
    int64_t count, per_second;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&per_second);
    return count / per_second * 1000000000 + count % per_second * 1000000000 / per_second;
}

/* Memory. Large pages need a privilege that programs seldom have. */

static inline size_t system_page_size(void) { return SYSTEM_PAGE; }

static inline void *system_map(size_t size) {
    return VirtualAlloc(NULL, size + SYSTEM_SPARE, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

static inline void *system_map_sparse(size_t size) { return system_map(size); }

static inline void system_unmap(void *memory, size_t size) {
    (void)size;
    if (memory) VirtualFree(memory, 0, MEM_RELEASE);
}

/* Unlocking pages that are not locked takes them out of the working set. */
static inline void system_release(const void *memory, size_t size) {
    if (size) VirtualUnlock((void *)memory, size);
}

/* Threads */

typedef struct {
    HANDLE handle;
    void *(*function)(void *), *argument;
} system_thread;

static inline DWORD system_thread_main(void *given) {
    system_thread *thread = given;
    thread->function(thread->argument);
    return 0;
}

/* `thread` must stay where it is until it is joined. */
static inline bool system_start_thread(system_thread *thread, void *(*function)(void *), void *argument) {
    *thread = (system_thread){.function = function, .argument = argument};
    thread->handle = CreateThread(NULL, 0, system_thread_main, thread, 0, NULL);
    return thread->handle != NULL;
}

static inline void system_join_thread(system_thread thread) {
    WaitForSingleObject(thread.handle, INFINITE);
    CloseHandle(thread.handle);
}

static inline uint32_t system_process(void) { return GetCurrentProcessId(); }
static inline void system_yield(void) { SwitchToThread(); }
/* The shortest sleep lasts a tick of the clock, which may be 16 ms. */
static inline void system_nap(void) { SwitchToThread(); }

static inline void system_wait(_Atomic uint32_t *word, uint32_t value) {
    WaitOnAddress((void *)word, &value, sizeof value, INFINITE);
}

static inline void system_wake_all(_Atomic uint32_t *word) { WakeByAddressAll((void *)word); }

/* Cores. Each word of a set is a processor group, and a thread's affinity lies within one. */

static inline system_cores system_allowed_cores(void) {
    system_cores set = {{0}};
    GROUP_AFFINITY affinity;
    if (GetThreadGroupAffinity(GetCurrentThread(), &affinity) && affinity.Group < SYSTEM_CORE_WORDS)
        set.words[affinity.Group] = affinity.Mask;
    return set;
}

static inline system_cores system_awake_cores(void) { return system_allowed_cores(); }

static inline bool system_confine_thread(const system_cores *set) {
    for (uint16_t group = 0; group < SYSTEM_CORE_WORDS; group++) {
        GROUP_AFFINITY affinity = {.Mask = set->words[group], .Group = group};
        if (affinity.Mask) return SetThreadGroupAffinity(GetCurrentThread(), &affinity, NULL);
    }
    return false;
}

/* The cores of the lowest efficiency class, which is the slowest. None if there is only one class. */
system_cores luthier_least_class(void);
/* The same, of what GetLogicalProcessorInformationEx says about cores. */
system_cores luthier_least_class_of(const void *entries, size_t size);

/* Libraries */

/* A bare name is not looked for in the working folder, which anyone may fill. */
static inline void *system_load_library(const char *name, char *reason, size_t capacity) {
    wchar_t wide[WINDOWS_LONGEST_VARIABLE];
    DWORD flags = strchr(name, '\\') || strchr(name, '/') ? 0 : LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    bool fits = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, name, -1, wide, WINDOWS_LONGEST_VARIABLE);
    void *library = fits ? LoadLibraryExW(wide, NULL, flags) : NULL;
    snprintf(reason, capacity, "%s: Windows error %lu", name, GetLastError());
    return library;
}

static inline void *system_find_symbol(void *library, const char *name) { return GetProcAddress(library, name); }

/* Files */

/* Its callers read /proc and /sys, and on Windows those paths are folders that anyone may fill. */
static inline void system_read_text(const char *path, char *text, size_t capacity) {
    (void)path, (void)capacity;
    *text = '\0';
}

static inline system_cores system_read_cores(const char *path, const char *label) {
    (void)path, (void)label;
    return (system_cores){{0}};
}
