/* Uses two libraries through their headers alone. Builds as C and as C++. */
#include <stdio.h>
#include <string.h>
#include <xmmintrin.h>

#include "libdet.h"
#include "libpair.h"

#define CHECK(condition) \
    if (!(condition)) return printf("line %d: %s\n%s\n", __LINE__, #condition, error.message), 1
#define REFUSED(call, text) CHECK((call) != 0 && strstr(error.message, text))

static luthier_error error;

/* det is y = 2wx + w for w = 1, 2, 3, 4. */
static int use_det(void) {
    size_t inputs, outputs;
    luthier_tensor x = *det_inputs(&inputs), y = *det_outputs(&outputs), bad;
    CHECK(inputs == 1 && outputs == 1 && strcmp(x.name, "input.1") == 0 && x.bytes == 16);
    CHECK(strstr(det_describe(), "\"input.1\""));

    det_context *context;
    struct {
        luthier_options known;
        size_t later;
    } options;
    memset(&options, 0, sizeof options);
    options.known.size = sizeof options;
    options.later = 1;
    REFUSED(det_open(&options.known, &context, &error), "too old");
    options.later = 0;
    options.known.threads = -1;
    REFUSED(det_open(&options.known, &context, &error), "-1 threads");
    REFUSED(det_run(context, &x, 1, &y, 1, &error), "context is NULL");
    options.known.threads = 2;
    options.known.size = offsetof(luthier_options, variant);
    options.known.variant = "beyond the size";
    CHECK(det_open(&options.known, &context, &error) == 0);

    float memory[10] __attribute__((aligned(64))) = {0, 1, 1, 1, 2};
    x.data = memory + 1;
    y.data = memory + 5;
    y.rank = 0;
    _MM_SET_ROUNDING_MODE(_MM_ROUND_UP);
    unsigned mode = _mm_getcsr();
    CHECK(det_run(context, &x, 1, &y, 1, NULL) == 0);
    CHECK(_mm_getcsr() == mode);
    CHECK(memory[5] == 3 && memory[8] == 20 && memory[9] == 0 && y.rank == 1 && y.shape[0] == 4);

#define BAD_INPUT(change, text) \
    bad = x, bad.change;        \
    CHECK(det_run(context, &bad, 1, &y, 1, NULL) != 0); \
    REFUSED(det_run(context, &bad, 1, &y, 1, &error), text)
    BAD_INPUT(name = "input", "inputs are: \"input.1\"");
    BAD_INPUT(name = "w", "became a constant");
    BAD_INPUT(bytes = 12, "expected 16 bytes, got 12");
    BAD_INPUT(bytes = 32, "expected 16 bytes, got 32");
    BAD_INPUT(dtype = 11, "(float32), got 11 (float64)");
    BAD_INPUT(shape[0] = 5, "expected shape [4], got [5]");
    BAD_INPUT(rank = 99, "got 99");
    BAD_INPUT(data = NULL, "data is NULL");
    BAD_INPUT(data = memory + 2, "overlaps");
    REFUSED(det_run(context, &x, 0, &y, 1, &error), "expected 1 input(s), got 0");
    REFUSED(det_run(context, &x, 1, NULL, 1, &error), "NULL");
    y.bytes = 15;
    REFUSED(det_run(context, &x, 1, &y, 1, &error), "output \"y\": expected 16 bytes");
    det_close(context);
    det_close(NULL);
    return 0;
}

/* pair is y = a mod b, for 2 elements or for 1. */
static int use_pair(void) {
    pair_context *context;
    CHECK(pair_open(NULL, &context, NULL) == 0);
    float a[] = {7, 9}, b[] = {4, 5}, result[] = {0, 0};
    luthier_tensor inputs[] = {pair_inputs(NULL)[1], pair_inputs(NULL)[0]}, y = *pair_outputs(NULL);
    inputs[0].data = b;
    inputs[1].data = a;
    y.data = result;
    inputs[0].shape[0] = 1;
    REFUSED(pair_run(context, inputs, 2, &y, 1, &error), "same plan");
    inputs[1].shape[0] = 1;
    CHECK(pair_run(context, inputs, 2, &y, 1, &error) == 0);
    CHECK(result[0] == 3 && result[1] == 0 && y.shape[0] == 1);
    inputs[0].shape[0] = inputs[1].shape[0] = 2;
    CHECK(pair_run(context, inputs, 2, &y, 1, &error) == 0);
    CHECK(result[1] == 4 && y.shape[0] == 2);
    inputs[1].name = "b";
    REFUSED(pair_run(context, inputs, 2, &y, 1, &error), "twice");
    pair_close(context);
    return 0;
}

int main(void) { return use_det() || use_pair(); }
