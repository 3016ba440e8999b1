/* What the agent tells of its machine. The client makes sense of the files. */
#include "agent.h"

#define LARGEST_TEXT ((size_t)1 << 20)

/* The physical memory, in bytes. */
uint64_t memory_size(void) {
    char text[128];
    system_read_text("/proc/meminfo", text, sizeof text);
    const char *at = text;
    while (*at && (*at < '0' || *at > '9')) at++;
    uint64_t kilobytes = (uint64_t)system_read_number(&at, 10);
    return kilobytes ? kilobytes << 10 : (uint64_t)1 << 30;
}

static void write_cores(const system_cores *set) {
    write_integer(system_count_cores(set));
    for (int core = 0; core < SYSTEM_MOST_CORES; core++)
        if (system_has_core(set, core)) write_integer(core);
}

static luthier_cores chosen;

void keep_to_chosen_cores(void) {
    if (!chosen.confined || system_confine_thread(&chosen.set)) return;
    /* The kernel refuses a set of which every core is parked. */
    wake_cores(LUTHIER_MOST_THREADS);
    system_confine_thread(&chosen.set);
}

const luthier_cores *mixed_cores(void) { return chosen.fast ? &chosen : NULL; }

/* Chooses cores by the rule that libraries follow. */
void answer_hello(request *incoming) {
    int32_t wanted = (int32_t)read_integer(incoming, LUTHIER_CORES_DEFAULT, LUTHIER_CORES_SLOW);
    int32_t threads = (int32_t)read_integer(incoming, 0, LUTHIER_MOST_THREADS);
    if (!request_complete(incoming)) return;
    wake_cores(LUTHIER_MOST_THREADS); /* a cluster that is offline does not show what it is */
    luthier_cores every = luthier_choose_cores(LUTHIER_CORES_ALL, 0);
    chosen = luthier_choose_cores(wanted, threads);

    uint64_t features = luthier_detect_features();
    write_integer(__builtin_popcountll(features));
    for (int number = 0; luthier_feature_name(number); number++)
        if (features >> number & 1) write_text(luthier_feature_name(number));
    write_cores(&every.set);
    write_cores(&chosen.set);
    write_integer(chosen.usable);
    send_frame(FRAME_ANSWER);
}

/* The start of each of some text files. One that cannot be read is empty. */
void answer_read(request *incoming) {
    size_t count = read_count(incoming);
    const char **paths = request_allocate(incoming, count, sizeof *paths);
    for (size_t index = 0; index < count; index++) paths[index] = read_text(incoming);
    if (!request_complete(incoming)) return;
    char *text = request_allocate(incoming, LARGEST_TEXT, 1);
    for (size_t index = 0; index < count; index++) {
        system_read_text(paths[index], text, LARGEST_TEXT);
        write_text(text);
    }
    send_frame(FRAME_ANSWER);
}
