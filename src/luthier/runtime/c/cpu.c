#include "system.h"

#include <cpuid.h>

#include "cpu.h"

/* The CPUID results that hold feature bits. */
enum { BASIC_ECX, BASIC_EDX, STRUCTURED_EBX, EXTENDED_ECX, WORD_COUNT };
/* Registers that the operating system must save, as bits of XCR0. */
enum { NO_STATE = 0, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
enum { OSXSAVE_BIT = 27 };

static const struct {
    const char *name;
    uint8_t word, bit, state;
} FEATURES[] = {
    {"avx", BASIC_ECX, 28, YMM_STATE},
    {"avx2", STRUCTURED_EBX, 5, YMM_STATE},
    {"avx512bw", STRUCTURED_EBX, 30, ZMM_STATE},
    {"avx512cd", STRUCTURED_EBX, 28, ZMM_STATE},
    {"avx512dq", STRUCTURED_EBX, 17, ZMM_STATE},
    {"avx512f", STRUCTURED_EBX, 16, ZMM_STATE},
    {"avx512vl", STRUCTURED_EBX, 31, ZMM_STATE},
    {"bmi", STRUCTURED_EBX, 3, NO_STATE},
    {"bmi2", STRUCTURED_EBX, 8, NO_STATE},
    {"cx16", BASIC_ECX, 13, NO_STATE},
    {"f16c", BASIC_ECX, 29, YMM_STATE},
    {"fma", BASIC_ECX, 12, YMM_STATE},
    {"lzcnt", EXTENDED_ECX, 5, NO_STATE},
    {"movbe", BASIC_ECX, 22, NO_STATE},
    {"popcnt", BASIC_ECX, 23, NO_STATE},
    {"sahf", EXTENDED_ECX, 0, NO_STATE},
    {"sse2", BASIC_EDX, 26, NO_STATE},
    {"sse3", BASIC_ECX, 0, NO_STATE},
    {"sse4.1", BASIC_ECX, 19, NO_STATE},
    {"sse4.2", BASIC_ECX, 20, NO_STATE},
    {"ssse3", BASIC_ECX, 9, NO_STATE},
    {"xsave", BASIC_ECX, OSXSAVE_BIT, NO_STATE},
};
enum { FEATURE_COUNT = sizeof FEATURES / sizeof *FEATURES };

luthier_cpu luthier_detect_cpu(void) {
    unsigned words[WORD_COUNT] = {0}, state = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &words[BASIC_ECX], &words[BASIC_EDX]);
    __get_cpuid_count(7, 0, &a, &words[STRUCTURED_EBX], &c, &d);
    __get_cpuid(0x80000001, &a, &b, &words[EXTENDED_ECX], &d);
    if (words[BASIC_ECX] >> OSXSAVE_BIT & 1) __asm__ volatile("xgetbv" : "=a"(state), "=d"(d) : "c"(0));

    luthier_cpu cpu = {0};
    for (int i = 0; i < FEATURE_COUNT; i++) {
        bool saved = (state & FEATURES[i].state) == FEATURES[i].state;
        if (saved && words[FEATURES[i].word] >> FEATURES[i].bit & 1) cpu.features |= (uint64_t)1 << i;
    }
    return cpu;
}

bool luthier_cpu_has(luthier_cpu cpu, const char *feature) {
    for (int i = 0; i < FEATURE_COUNT; i++)
        if (strcmp(FEATURES[i].name, feature) == 0) return cpu.features >> i & 1;
    return false;
}

/* The number at the start of a field of a group's file. "max", "-1" and a missing file all give 0. */
static int64_t group_number(const char *mount, const char *group, const char *file, bool second_field) {
    char path[1024], text[64];
    if (snprintf(path, sizeof path, "%s%s/%s", mount, group, file) >= (int)sizeof path) return 0;
    system_read_text(path, text, sizeof text);
    const char *digit = text;
    if (second_field && (digit = strchr(text, ' '))) digit++;
    int64_t number = 0;
    for (; digit && *digit >= '0' && *digit <= '9' && number < INT64_MAX / 100; digit++)
        number = number * 10 + (*digit - '0');
    return number;
}

/* Walks up to the mount's root, which is where a container may see its own group. Consumes `group`. */
static int64_t tightest_quota(const char *mount, char *group, bool unified, int64_t cores) {
    for (;;) {
        int64_t quota = group_number(mount, group, unified ? "cpu.max" : "cpu.cfs_quota_us", false);
        int64_t period = group_number(mount, group, unified ? "cpu.max" : "cpu.cfs_period_us", unified);
        if (quota && period && (quota + period - 1) / period < cores) cores = (quota + period - 1) / period;
        char *slash = strrchr(group, '/');
        if (!slash) return cores;
        *slash = '\0';
    }
}

int32_t luthier_quota_cores(const char *membership, const char *mount) {
    char text[4096], cpu_mount[512];
    system_read_text(membership, text, sizeof text);
    snprintf(cpu_mount, sizeof cpu_mount, "%s/cpu", mount);
    int64_t cores = INT32_MAX;
    /* Each line is "number:controllers:group", with no controllers for the unified hierarchy. */
    for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        char listed[256];
        snprintf(listed, sizeof listed, ",%.250s,", controllers + 1);
        if (!controllers[1]) cores = tightest_quota(mount, group, true, cores);
        if (strstr(listed, ",cpu,")) cores = tightest_quota(cpu_mount, group, false, cores);
    }
    return (int32_t)cores;
}

int32_t luthier_usable_cores(void) {
    int32_t cores = system_allowed_cores(), quota = luthier_quota_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    if (quota < cores) cores = quota;
    return cores;
}
