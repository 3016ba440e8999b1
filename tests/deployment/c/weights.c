/* Opens a library with separate weights from libdet.params: by path and from memory, sound and damaged. */
#include <pthread.h>

#include "cases.h"

enum { BAD_WEIGHTS = 5, HEADER = 64, THREADS = 4 };

static char *sound;
static size_t size;

static int open_and_run(luthier_options options) {
    options.size = sizeof options, options.threads = 2;
    det_context *context;
    int status = det_open(&options, &context, &(luthier_error){{0}});
    CHECK(!status == !!context);
    if (context) run_cases(context);
    det_close(context);
    return status;
}

/* The first `length` bytes, with one bit flipped if `damaged` is among them, must be refused both ways. */
static void refuse(size_t length, size_t damaged) {
    char *data = memcpy(calloc(1, length ? length : 1), sound, length < size ? length : size);
    if (damaged < length) data[damaged] ^= 1;
    CHECK(open_and_run((luthier_options){.weights_data = data, .weights_size = length}) == BAD_WEIGHTS);
    FILE *file = fopen("damaged.params", "wb");
    CHECK(file && fwrite(data, 1, length, file) == length && fclose(file) == 0);
    CHECK(open_and_run((luthier_options){.weights_path = "damaged.params"}) == BAD_WEIGHTS);
    free(data);
}

/* The memory has any alignment, stays as it was, and is freed before the runs. */
static void open_from_a_copy(size_t offset) {
    char *block = malloc(offset + size), *data = memcpy(block + offset, sound, size);
    luthier_options options = {.size = sizeof options, .threads = 2, .weights_data = data, .weights_size = size};
    det_context *context;
    CHECK(det_open(&options, &context, NULL) == 0 && memcmp(data, sound, size) == 0);
    free(memset(block, 0xFF, offset + size));
    run_cases(context);
    det_close(context);
}

static void *open_both_ways(void *unused) {
    for (size_t offset = 0; offset < 64; offset += 21) {
        open_from_a_copy(offset);
        CHECK(open_and_run((luthier_options){.weights_path = "libdet.params"}) == 0);
    }
    return unused;
}

int main(void) {
    read_cases();
    FILE *file = fopen("libdet.params", "rb");
    CHECK(file && (sound = malloc(1 << 20)) && (size = fread(sound, 1, 1 << 20, file)) > HEADER && fclose(file) == 0);

    open_both_ways(NULL);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, open_both_ways, NULL) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    for (size_t at = 0; at <= HEADER; at++) refuse(at, SIZE_MAX), refuse(size, at);
    refuse(size - 1, SIZE_MAX), refuse(size + 1, SIZE_MAX), refuse(size, size / 2), refuse(size, size - 1);
    char long_path[6000] = {0};
    const char *paths[] = {"absent.params", ".", "", memset(long_path, 'p', sizeof long_path - 1)};
    for (int i = 0; i < 4; i++) CHECK(open_and_run((luthier_options){.weights_path = paths[i]}) == BAD_WEIGHTS);
    CHECK(open_and_run((luthier_options){.weights_size = size}) == 1);
    CHECK(open_and_run((luthier_options){.weights_path = "libdet.params", .weights_data = sound}) == 1);
    return 0;
}
