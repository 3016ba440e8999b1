/* What a process holds before and after many runs, opens or loads of a library, as JSON:
 *
 *     endurance LIBRARY runs|opens|loads|leaks COUNT
 *
 * `leaks` opens without closing, which shows that the figures can grow. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "luthier.h"

enum { WARM_UP = 20, MOST_TENSORS = 8 };

typedef struct {
    long resident_bytes, heap_bytes, mappings, threads, descriptors;
} holdings;

static const char *path;
static void *library;
static const luthier_table *table;
static luthier_context *context;
static luthier_error error;

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void load(void) {
    if (!(library = dlopen(path, RTLD_NOW)) || !(table = dlsym(library, LUTHIER_TABLE_SYMBOL))) fail(dlerror());
}

static void open_context(void) {
    if (table->open(&(luthier_options){.size = sizeof(luthier_options), .threads = 2}, &context, &error))
        fail(error.message);
}

static void give_zeros(luthier_tensor *tensors, const luthier_tensor *declared, size_t count) {
    if (count > MOST_TENSORS) fail("the model has too many tensors");
    for (size_t i = 0; i < count; i++) {
        void *data = tensors[i].data ? tensors[i].data : calloc(1, declared[i].bytes + 1);
        tensors[i] = declared[i];
        tensors[i].data = data;
    }
}

static void run(void) {
    static luthier_tensor inputs[MOST_TENSORS], outputs[MOST_TENSORS];
    size_t input_count, output_count;
    const luthier_tensor *declared_inputs = table->inputs(&input_count);
    const luthier_tensor *declared_outputs = table->outputs(&output_count);
    give_zeros(inputs, declared_inputs, input_count);
    give_zeros(outputs, declared_outputs, output_count);
    if (table->run(context, inputs, input_count, outputs, output_count, &error)) fail(error.message);
}

static void open_run_close(void) { open_context(), run(), table->close(context); }
static void load_use_unload(void) { load(), open_run_close(), dlclose(library); }

/* Without stdio, whose buffers would come from the heap. */
static char *read_text(const char *name) {
    static char text[1 << 18];
    int file = open(name, O_RDONLY);
    if (file < 0) fail(name);
    size_t length = 0;
    for (ssize_t count; (count = read(file, text + length, sizeof text - 1 - length)) > 0;) length += (size_t)count;
    close(file);
    text[length] = '\0';
    return text;
}

static long count_entries(const char *name) {
    DIR *folder = opendir(name);
    if (!folder) fail(name);
    long count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static holdings measure(long threads) {
    /* A thread that has been joined is still listed for a moment. */
    for (int wait = 0; wait < 1000 && count_entries("/proc/self/task") > threads; wait++) usleep(1000);
    holdings now = {.threads = count_entries("/proc/self/task"), .descriptors = count_entries("/proc/self/fd")};
    for (char *letter = read_text("/proc/self/maps"); *letter; letter++) now.mappings += *letter == '\n';
    now.resident_bytes = 1024 * atol(strstr(read_text("/proc/self/smaps_rollup"), "Rss:") + strlen("Rss:"));
    struct mallinfo2 heap = mallinfo2();
    now.heap_bytes = (long)(heap.uordblks + heap.hblkhd);
    return now;
}

static void print(const char *before, holdings held, const char *after) {
    printf("%s{\"resident_bytes\": %ld, \"heap_bytes\": %ld, \"mappings\": %ld, "
           "\"threads\": %ld, \"descriptors\": %ld}%s",
           before, held.resident_bytes, held.heap_bytes, held.mappings, held.threads, held.descriptors, after);
}

int main(int count, char **arguments) {
    if (count != 4) fail("usage: endurance LIBRARY runs|opens|loads|leaks COUNT");
    path = arguments[1];
    void (*step)(void) = strcmp(arguments[2], "runs") == 0    ? run
                         : strcmp(arguments[2], "opens") == 0 ? open_run_close
                         : strcmp(arguments[2], "loads") == 0 ? load_use_unload
                                                              : open_context;
    if (step != load_use_unload) load();
    if (step == run) open_context();
    long threads = step == run ? 2 : step == open_context ? 1 << 20 : 1;
    /* The C library's caches of stacks and blocks fill first, and measuring itself touches pages. */
    for (int i = 0; i < WARM_UP; i++) step(), measure(threads);
    holdings before = measure(threads);
    for (long left = atol(arguments[3]); left > 0; left--) step();
    holdings after = measure(threads);
    print("[", before, ", ");
    print("", after, "]\n");
    return 0;
}
