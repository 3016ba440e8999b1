#include "cores.h"

/* Larger machines have one kind of core. */
enum { MOST_COMPARED = 256, MOST_OFFLINE = 8 };

/* The number at the start of a field of a file. "max", "-1" and a missing file all give 0. */
static int64_t file_number(const char *mount, const char *group, const char *file, bool second_field) {
    char path[1024], text[64];
    if (snprintf(path, sizeof path, "%s%s/%s", mount, group, file) >= (int)sizeof path) return 0;
    system_read_text(path, text, sizeof text);
    const char *digit = text;
    if (second_field && (digit = strchr(text, ' '))) digit++;
    return digit ? system_read_number(&digit, 10) : 0;
}

/* Walks up to the mount's root, which is where a container may see its own group. Consumes `group`. */
static int64_t tightest_quota(const char *mount, char *group, bool unified, int64_t cores) {
    for (;;) {
        int64_t quota = file_number(mount, group, unified ? "cpu.max" : "cpu.cfs_quota_us", false);
        int64_t period = file_number(mount, group, unified ? "cpu.max" : "cpu.cfs_period_us", unified);
        if (quota && period && (quota - 1) / period + 1 < cores) cores = (quota - 1) / period + 1;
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

/* Of the slowest kind, an ARM or AMD core is slow only if it is not large, and has at most 5/8 of the best speed.
 * AMD's compact cores are its large ones at a lower clock, where Intel's are of a smaller design. */
static bool counts_as_slow(const luthier_chip *chip, int32_t core, int64_t speed, int64_t highest) {
    int32_t design = chip->is_vague ? 0 : chip->designs[core];
    if (!design && luthier_core_number(chip, core, "cpufreq/amd_pstate_highest_perf") <= 0) return true;
    return !luthier_is_large(design) && 8 * speed <= 5 * highest;
}

/* Cores of one kind differ by a few percent, so the slowest kind ends at the first gap of over an eighth. */
static system_cores slow_by_speed(const luthier_chip *chip, const char *file) {
    int64_t speeds[MOST_COMPARED], limit = INT64_MAX, highest = 0;
    int count = 0;
    for (int last = 0; count < MOST_COMPARED && count <= last + MOST_OFFLINE; count++) {
        int64_t speed = speeds[count] = luthier_core_number(chip, count, file);
        if (speed > 0) last = count;
        if (speed > 0 && speed < limit) limit = speed;
        if (speed > highest) highest = speed;
    }
    for (int core = 0; core < count; core++)
        if (speeds[core] > limit && speeds[core] - limit <= limit / 8) limit = speeds[core], core = -1;
    system_cores slow = {{0}};
    for (int core = 0; core < count && limit < highest; core++)
        if (speeds[core] > 0 && speeds[core] <= limit && counts_as_slow(chip, core, speeds[core], highest))
            system_add_core(&slow, core);
    return slow;
}

static system_cores slow_cores(const luthier_chip *chip) {
    system_cores small = {{0}};
    bool has_larger = false;
    for (int32_t core = 0; core < chip->count && !chip->is_vague; core++) {
        if (luthier_is_small(chip->designs[core])) system_add_core(&small, core);
        else has_larger |= chip->designs[core] != 0;
    }
    if (system_count_cores(&small)) return has_larger ? small : (system_cores){{0}};
    /* The capacity also tells apart designs that run at one frequency. Older kernels lack it. */
    system_cores slow = slow_by_speed(chip, "cpu_capacity");
    return system_count_cores(&slow) ? slow : slow_by_speed(chip, "cpufreq/cpuinfo_max_freq");
}

void luthier_sort_cores(const char *listing, const char *folder, system_cores *allowed, system_cores *slow) {
    luthier_chip *chip = luthier_read_chip(listing, folder);
    if (!chip) return;
    system_remove_cores(allowed, &chip->hidden);
    *slow = slow_cores(chip);
    free(chip);
}

luthier_cores luthier_choose_cores(int32_t wanted, int32_t threads) {
    luthier_cores cores = {.set = system_allowed_cores()};
    system_cores slow = {{0}};
    luthier_sort_cores(LUTHIER_CPU_LISTING, LUTHIER_CPU_FOLDER, &cores.set, &slow);
#if defined(_WIN32)
    slow = luthier_least_class(); /* there are no files to read */
#endif
    system_cores fast = cores.set;
    system_remove_cores(&fast, &slow);
    slow = cores.set;
    system_remove_cores(&slow, &fast);
    int32_t fast_count = system_count_cores(&fast);
    if (fast_count && system_count_cores(&slow)) {
        cores.confined = wanted ? wanted != LUTHIER_CORES_ALL : fast_count >= threads;
        if (cores.confined) cores.set = wanted == LUTHIER_CORES_SLOW ? slow : fast;
        else cores.fast = fast_count, cores.slow = slow;
    }
    int32_t count = system_count_cores(&cores.set), quota = luthier_quota_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    cores.usable = quota < count ? quota : count ? count : 1;
    return cores;
}
