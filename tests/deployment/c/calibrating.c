/* Calibrates with a file that is missing, sound, damaged, out of reach, and written by several threads at once. */
#include <pthread.h>
#include <unistd.h>

#include "cases.h"

enum { THREADS = 3 };

static const char *const PATH = "fastest.calibration";
static const char *weights; /* NULL if they are embedded */

static void calibrate(const char *path, int64_t milliseconds, int threads) {
    luthier_options options = {.size = sizeof options, .threads = threads, .weights_path = weights};
    options.calibration_path = path, options.calibrate_ms = milliseconds;
    det_context *context;
    CHECK(det_open(&options, &context, NULL) == 0);
    run_cases(context);
    det_close(context);
}

static void *calibrate_beside_others(void *threads) {
    calibrate(PATH, 50, (int)(intptr_t)threads);
    return NULL;
}

static void write_file(const char *data, size_t length) {
    FILE *file = fopen(PATH, "wb");
    CHECK(file && fwrite(data, 1, length, file) == length && fclose(file) == 0);
}

int main(int count, char **arguments) {
    weights = count > 1 ? arguments[1] : NULL;
    read_cases();
    unlink(PATH);
    calibrate(PATH, INT64_MAX, 2); /* so that every variant is tried */
    calibrate(PATH, INT64_MAX, 2);

    static char saved[8192];
    FILE *file = fopen(PATH, "rb");
    CHECK(file);
    size_t size = fread(saved, 1, sizeof saved, file);
    CHECK(size && fclose(file) == 0);
    for (size_t at = 0; at < size; at += 7) {
        write_file(saved, at), calibrate(PATH, 1, 2);
        saved[at] ^= 0x40;
        write_file(saved, size), calibrate(PATH, 1, 2);
        saved[at] ^= 0x40;
    }
    write_file(saved, sizeof saved), calibrate(PATH, 1, 2);

    char long_path[6000] = {0};
    const char *paths[] = {NULL, ".", "absent/file", memset(long_path, 'p', sizeof long_path - 1)};
    for (int i = 0; i < 4; i++) calibrate(paths[i], 5, 1);

    unlink(PATH);
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, calibrate_beside_others, (void *)(i + 1)) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return 0;
}
