/* target/processors.py names cores from the same facts. */
#include "system.h"

#include "cores.h"
#include "kinds.h"

enum { LONGEST_LISTING = 256 << 10, TOLERANCE_KILOHERTZ = 10000 };

/* The decimal or 0x number that `text` starts with, or -1. */
static int32_t read_number(const char *text) {
    static const char DIGITS[] = "0123456789abcdef";
    int32_t base = strncmp(text, "0x", 2) == 0 ? 16 : 10, number = -1;
    if (base == 16) text += 2;
    for (const char *digit; (digit = memchr(DIGITS, *text, (size_t)base)) && number < INT32_MAX / 16; text++)
        number = (number < 0 ? 0 : number * base) + (int32_t)(digit - DIGITS);
    return number;
}

/* The number in a line "key : number", or -1. */
static int32_t read_field(const char *line, const char *key) {
    if (strncmp(line, key, strlen(key)) != 0) return -1;
    for (line += strlen(key); *line == ' ' || *line == '\t';) line++;
    if (*line++ != ':') return -1;
    while (*line == ' ' || *line == '\t') line++;
    return read_number(line);
}

static const char *next_line(const char *line) {
    const char *end = strchr(line, '\n');
    return end ? end + 1 : NULL;
}

/* The design in the lines up to the next core's, or 0. */
static int32_t read_design(const char *line) {
    int32_t implementer = -1, part = -1;
    for (; line && read_field(line, "processor") < 0; line = next_line(line)) {
        if (implementer < 0) implementer = read_field(line, "CPU implementer");
        if (part < 0) part = read_field(line, "CPU part");
    }
    return implementer >= 0 && implementer <= 0xFF && part >= 0 && part <= 0xFFF ? implementer << 12 | part : 0;
}

static void add_design(luthier_kinds *kinds, int32_t design, const char *folder, int32_t core) {
    char path[1024], text[32];
    snprintf(path, sizeof path, "%s/cpu%d/cpufreq/cpuinfo_max_freq", folder, (int)core);
    system_read_text(path, text, sizeof text);
    int32_t kilohertz = read_number(text);
    for (size_t i = 0; i < kinds->count; i++)
        if (kinds->designs[i].design == design && kinds->designs[i].kilohertz == kilohertz) return;
    if (kinds->count == LUTHIER_MOST_KINDS) return;
    kinds->designs[kinds->count].design = design;
    kinds->designs[kinds->count++].kilohertz = kilohertz;
}

void luthier_read_designs(const char *listing, const char *folder, const luthier_cores *cores, luthier_kinds *kinds) {
    char *text = malloc(LONGEST_LISTING);
    if (!text) return;
    system_read_text(listing, text, LONGEST_LISTING);
    /* Old kernels list the cores' numbers first, and then one description for all. */
    int32_t last = 0;
    for (const char *line = text; line; line = next_line(line))
        if (read_field(line, "processor") >= 0) last = read_design(next_line(line));
    for (const char *line = text; line; line = next_line(line)) {
        int32_t core = read_field(line, "processor");
        if (core < 0 || core >= SYSTEM_MOST_CORES || !system_has_core(&cores->set, core)) continue;
        int32_t own = read_design(next_line(line));
        if (own || last) add_design(kinds, own ? own : last, folder, core);
    }
    free(text);
}

#if defined(__x86_64__)

#include <cpuid.h>

void luthier_detect_kinds(const luthier_cores *cores, luthier_kinds *kinds) {
    (void)cores;
    memset(kinds, 0, sizeof *kinds);
    unsigned words[LUTHIER_LONGEST_BRAND / 4 + 1] = {0};
    for (unsigned leaf = 0, *four = words; leaf < 3; leaf++, four += 4)
        __get_cpuid(0x80000002 + leaf, &four[0], &four[1], &four[2], &four[3]);
    char *end = kinds->brand;
    for (const char *letter = (const char *)words; *letter; letter++)
        if (*letter != ' ' || (end > kinds->brand && letter[1] && letter[1] != ' ')) *end++ = *letter;
}

#else

void luthier_detect_kinds(const luthier_cores *cores, luthier_kinds *kinds) {
    memset(kinds, 0, sizeof *kinds);
    luthier_read_designs("/proc/cpuinfo", "/sys/devices/system/cpu", cores, kinds);
}

#endif

bool luthier_has_kind(const luthier_kinds *kinds, const luthier_kind *kind) {
    if (*kind->brand) return strcmp(kind->brand, kinds->brand) == 0;
    for (size_t i = 0; i < kinds->count; i++) {
        int64_t gap = kinds->designs[i].kilohertz - (int64_t)1000 * kind->megahertz;
        bool is_near = !kind->megahertz || (gap >= -TOLERANCE_KILOHERTZ && gap <= TOLERANCE_KILOHERTZ);
        if (kinds->designs[i].design == kind->design && is_near) return true;
    }
    return false;
}
