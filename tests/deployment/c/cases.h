/* Runs the cases in cases.bin, which models.py writes. Buffers have their exact sizes, for the address sanitizer. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libdet.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _Exit(99)))

enum { INPUTS = 3, OUTPUTS = 2, CASES = 6, FLOAT32 = 1 };

static struct {
    luthier_tensor inputs[INPUTS], expected[OUTPUTS];
} cases[CASES];

static inline luthier_tensor read_tensor(FILE *file, const char *name) {
    int64_t head[11];
    CHECK(fread(head, sizeof head, 1, file) == 1);
    size_t bytes = (size_t)head[10];
    luthier_tensor tensor = {name, (int32_t)head[0], (int32_t)head[1], {0}, malloc(bytes), bytes};
    memcpy(tensor.shape, head + 2, sizeof tensor.shape);
    CHECK(fread(tensor.data, 1, bytes, file) == bytes);
    return tensor;
}

static inline void read_cases(void) {
    FILE *file = fopen("cases.bin", "rb");
    CHECK(file);
    for (int number = 0; number < CASES; number++) {
        for (int i = 0; i < INPUTS; i++) cases[number].inputs[i] = read_tensor(file, det_inputs(NULL)[i].name);
        for (int i = 0; i < OUTPUTS; i++) cases[number].expected[i] = read_tensor(file, det_outputs(NULL)[i].name);
    }
    fclose(file);
}

static inline void make_outputs(luthier_tensor *outputs) {
    for (int i = 0; i < OUTPUTS; i++) {
        outputs[i] = det_outputs(NULL)[i];
        outputs[i].data = memset(malloc(outputs[i].bytes), 0xFF, outputs[i].bytes);
    }
}

static inline void free_outputs(luthier_tensor *outputs) {
    for (int i = 0; i < OUTPUTS; i++) free(outputs[i].data);
}

static inline bool is_close(const luthier_tensor *actual, const luthier_tensor *expected) {
    if (actual->dtype != expected->dtype || actual->rank != expected->rank) return false;
    if (memcmp(actual->shape, expected->shape, (size_t)expected->rank * sizeof(int64_t))) return false;
    if (expected->dtype != FLOAT32) return memcmp(actual->data, expected->data, expected->bytes) == 0;
    const float *ours = actual->data, *theirs = expected->data;
    for (size_t i = 0; i < expected->bytes / sizeof(float); i++)
        if (!(fabsf(ours[i] - theirs[i]) <= 1e-4f * (1 + fabsf(theirs[i])))) return false;
    return true;
}

static inline void check_outputs(const luthier_tensor *outputs, int number) {
    for (int i = 0; i < OUTPUTS; i++) CHECK(is_close(&outputs[i], &cases[number].expected[i]));
}

static inline void run_cases(det_context *context) {
    for (int number = 0; number < CASES; number++) {
        luthier_tensor outputs[OUTPUTS];
        make_outputs(outputs);
        CHECK(det_run(context, cases[number].inputs, INPUTS, outputs, OUTPUTS, NULL) == 0);
        check_outputs(outputs, number);
        free_outputs(outputs);
    }
}

static inline det_context *open_on(int threads) {
    det_context *context;
    CHECK(det_open(&(luthier_options){.size = sizeof(luthier_options), .threads = threads}, &context, NULL) == 0);
    return context;
}
