#include "cores.h"

#if defined(__x86_64__)

#include <cpuid.h>

/* The CPUID results that hold feature bits. */
enum { BASIC_ECX, BASIC_EDX, STRUCTURED_EBX, STRUCTURED_ECX, SECOND_EAX, EXTENDED_ECX, WORD_COUNT };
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
    {"avx512bf16", SECOND_EAX, 5, ZMM_STATE},
    {"avx512vnni", STRUCTURED_ECX, 11, ZMM_STATE},
    {"avxvnni", SECOND_EAX, 4, YMM_STATE},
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

uint64_t luthier_detect_features(void) {
    unsigned words[WORD_COUNT] = {0}, state = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &words[BASIC_ECX], &words[BASIC_EDX]);
    if (__get_cpuid_count(7, 0, &a, &words[STRUCTURED_EBX], &words[STRUCTURED_ECX], &d) && a >= 1)
        __get_cpuid_count(7, 1, &words[SECOND_EAX], &b, &c, &d);
    __get_cpuid(0x80000001, &a, &b, &words[EXTENDED_ECX], &d);
    if (words[BASIC_ECX] >> OSXSAVE_BIT & 1) __asm__ volatile("xgetbv" : "=a"(state), "=d"(d) : "c"(0));

    uint64_t features = 0;
    for (int i = 0; i < FEATURE_COUNT; i++) {
        bool saved = (state & FEATURES[i].state) == FEATURES[i].state;
        if (saved && words[FEATURES[i].word] >> FEATURES[i].bit & 1) features |= (uint64_t)1 << i;
    }
    return features;
}

#else

/* Bits of the kernel's HWCAP and HWCAP2. A kernel without the second gives 0 for it. */
static const struct {
    const char *name;
    uint8_t word, bit;
    bool is_extension; /* of ARMv8.0 */
} FEATURES[] = {
#if defined(__aarch64__)
    {"bf16", AT_HWCAP2, 14, true},    {"dotprod", AT_HWCAP, 20, true}, {"fp-armv8", AT_HWCAP, 0, false},
    {"fullfp16", AT_HWCAP, 10, true}, {"i8mm", AT_HWCAP2, 13, true},   {"neon", AT_HWCAP, 1, false},
#else
    {"neon", AT_HWCAP, 12, false}, {"vfp4", AT_HWCAP, 16, false},
#endif
};
enum { FEATURE_COUNT = sizeof FEATURES / sizeof *FEATURES };

/* Some kernels, such as the Exynos 9810's, report the features of the small cores, which the large ones lack.
 * Every core counts and not only the chosen ones, since the system may move a thread to any of them. */
static bool may_lack_extensions(void) {
    luthier_chip *chip = luthier_read_chip(LUTHIER_CPU_LISTING, LUTHIER_CPU_FOLDER);
    if (!chip) return true;
    bool lacks = false, are_all_small = chip->count > 0;
    for (int32_t core = 0; core < chip->count; core++) {
        lacks |= luthier_is_armv8_0(chip->designs[core]);
        are_all_small &= !chip->designs[core] || luthier_is_small(chip->designs[core]);
    }
    /* If the large cores are all offline for now, they may be of that kind. */
    lacks |= SYSTEM_PARKS_OFFLINE && are_all_small && system_count_cores(&chip->hidden);
    free(chip);
    return lacks;
}

uint64_t luthier_detect_features(void) {
    uint64_t features = 0, extensions = 0;
    for (int i = 0; i < FEATURE_COUNT; i++) {
        features |= (uint64_t)(getauxval(FEATURES[i].word) >> FEATURES[i].bit & 1) << i;
        extensions |= (uint64_t)FEATURES[i].is_extension << i;
    }
    if (features & extensions && may_lack_extensions()) features &= ~extensions;
    return features;
}

#endif

const char *luthier_feature_name(int number) { return number < FEATURE_COUNT ? FEATURES[number].name : NULL; }

bool luthier_has_feature(uint64_t features, const char *name) {
    for (int i = 0; i < FEATURE_COUNT; i++)
        if (strcmp(FEATURES[i].name, name) == 0) return features >> i & 1;
    return false;
}
