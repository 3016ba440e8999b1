/* Hand-written kernels for the agent's tests: y = W x with W of ROWS x DEPTH, done well and badly. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ROWS = 48, DEPTH = 37 };

#define KERNEL(name)                                                                                          \
    int32_t name(__attribute__((unused)) void *const *arguments, __attribute__((unused)) int64_t begin, \
                 __attribute__((unused)) int64_t end, __attribute__((unused)) void *scratch,    \
                 __attribute__((unused)) int64_t done)
#define FLOATS(index) ((float *)arguments[index])

static int32_t multiply(void *const *arguments, int64_t begin, int64_t end, int depth) {
    for (int64_t row = begin; row < end; row++) {
        float sum = 0;
        for (int k = 0; k < depth; k++) sum += FLOATS(0)[row * DEPTH + k] * FLOATS(1)[k];
        FLOATS(2)[row] = sum;
    }
    return 0;
}

static void nap(long milliseconds) { nanosleep(&(struct timespec){0, milliseconds * 1000000}, NULL); }

/* Appends a letter to the file that the test watches. */
static void note(char letter) {
    FILE *file = fopen(getenv("KERNEL_DIARY"), "a");
    fputc(letter, file);
    fclose(file);
}

KERNEL(good) { return multiply(arguments, begin, end, DEPTH); }
KERNEL(skips_last_k) { return multiply(arguments, begin, end, DEPTH - 1); }
KERNEL(skips_last_row) { return multiply(arguments, begin, end == ROWS ? end - 1 : end, DEPTH); }
KERNEL(overruns) { return multiply(arguments, begin, end, DEPTH) + (int)(((volatile float *)arguments[2])[ROWS] = 0); }
KERNEL(writes_input) { return (int)(((volatile float *)arguments[1])[0] = 0); }
KERNEL(aborts) { abort(); }
KERNEL(traps) { return raise(SIGILL); }
KERNEL(exits) { _exit(0); }
KERNEL(reports) { return 3; }
KERNEL(spins) { for (;;) __asm__ volatile(""); }
KERNEL(sleeps) { nap(100); return good(arguments, begin, end, scratch, done); }
KERNEL(prints) { puts("chatter"); fflush(stdout); return good(arguments, begin, end, scratch, done); }
KERNEL(note_a) { note('a'); return 0; }
KERNEL(note_b) { note('b'); return 0; }

KERNEL(crashes_later) {
    static int calls;
    if (++calls == 4) abort();
    return 0;
}

KERNEL(accumulates) {
    for (int64_t row = begin; row < end; row++)
        for (int k = 0; k < DEPTH; k++) FLOATS(2)[row] += FLOATS(0)[row * DEPTH + k] * FLOATS(1)[k];
    return 0;
}

KERNEL(trusts_scratch) {
    good(arguments, begin, end, scratch, done);
    for (int64_t row = begin; row < end; row++) FLOATS(2)[row] += *(float *)scratch;
    return 0;
}

KERNEL(transpose) {
    for (int64_t row = begin; row < end; row++)
        for (int k = 0; k < DEPTH; k++) FLOATS(1)[k * ROWS + row] = FLOATS(0)[row * DEPTH + k];
    return 0;
}

/* Takes transposed weights, sums backwards, and writes the rows in reverse. */
KERNEL(packed) {
    if (((uintptr_t)arguments[0] | (uintptr_t)arguments[1] | (uintptr_t)arguments[2] | (uintptr_t)scratch) % 64) return 1;
    for (int64_t row = begin; row < end; row++) {
        float *sum = scratch;
        *sum = 0;
        for (int k = DEPTH - 1; k >= 0; k--) *sum += FLOATS(0)[k * ROWS + row] * FLOATS(1)[k];
        FLOATS(2)[ROWS - 1 - row] = *sum;
    }
    return 0;
}

KERNEL(reverse) {
    for (int64_t row = begin; row < end; row++) FLOATS(1)[row] = FLOATS(0)[ROWS - 1 - row];
    return 0;
}

KERNEL(requires_flush_to_zero) {
    volatile float tiny = 1e-30f, small = 1e-10f, product = tiny * small;
    uint32_t bits;
    float value = product;
    memcpy(&bits, &value, sizeof bits);
    return bits != 0;
}

/* One item is one byte. These let a test hand the agent exact values, and see the ones that it made. */
static int32_t load(const char *suffix, void *data, int64_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", getenv("KERNEL_DIARY"), suffix);
    FILE *file = fopen(path, "rb");
    size_t count = fread(data, 1, (size_t)size, file);
    fclose(file);
    return count != (size_t)size;
}

KERNEL(load_expected) { return load("expected", arguments[0], end); }
KERNEL(load_actual) { return load("actual", arguments[0], end); }

KERNEL(dump) {
    FILE *file = fopen(getenv("KERNEL_DIARY"), "wb");
    fwrite(arguments[0], 1, (size_t)end, file);
    return fclose(file);
}

static int32_t count_from(void *const *arguments, int64_t begin, int64_t end, int first) {
    for (int64_t row = begin; row < end; row++) ((uint8_t *)arguments[2])[row] = (uint8_t)(first + row);
    return 0;
}

KERNEL(bytes) { return count_from(arguments, begin, end, 10); }
KERNEL(bytes_one_off) { return count_from(arguments, begin, end, 11); }
KERNEL(bytes_two_off) { return count_from(arguments, begin, end, 8); }
