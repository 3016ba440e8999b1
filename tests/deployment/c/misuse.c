/* Wrong calls get an error that says what is wrong, and leave the context usable. Needs the library's header alone. */
#include "cases.h"

static luthier_error error;

#define REFUSED(call, status, text) CHECK((call) == (status) && strstr(error.message, text))

/* Runs the first case after `change`, with and without a place for the error. */
#define REFUSED_AFTER(change, status, text)                                                \
    do {                                                                                   \
        luthier_tensor inputs[INPUTS], outputs[OUTPUTS];                                   \
        memcpy(inputs, cases[0].inputs, sizeof inputs);                                    \
        memcpy(outputs, buffers, sizeof outputs);                                          \
        change;                                                                            \
        CHECK(det_run(context, inputs, INPUTS, outputs, OUTPUTS, NULL) == (status));       \
        REFUSED(det_run(context, inputs, INPUTS, outputs, OUTPUTS, &error), status, text); \
        run_cases(context);                                                                \
    } while (0)

static void open_wrongly(const char *long_name) {
    det_context *context;
    REFUSED(det_open(NULL, NULL, &error), 1, "NULL");
    REFUSED(det_open(&(luthier_options){.size = 3}, &context, &error), 1, "options.size");
    size_t size = sizeof(luthier_options);
    REFUSED(det_open(&(luthier_options){.size = size, .threads = 1 << 20}, &context, &error), 1, "threads");
    REFUSED(det_open(&(luthier_options){.size = size, .cores = 9}, &context, &error), 1, "options.cores");
    REFUSED(det_open(&(luthier_options){.size = size, .variant = "neon"}, &context, &error), 1, "x86-64-v2");
    REFUSED(det_open(&(luthier_options){.size = size, .variant = long_name}, &context, &error), 1, "no variant");
    CHECK(!context);
    det_close(context);

    /* A program built with the first header has only this much. */
    size = offsetof(luthier_options, variant);
    void *old = memcpy(malloc(size), &(luthier_options){.size = size, .threads = 2}, size);
    CHECK(det_open(old, &context, &error) == 0);
    det_close(context);
    free(old);
}

static void run_wrongly(det_context *context, const char *long_name) {
    luthier_tensor buffers[OUTPUTS];
    make_outputs(buffers);
    int64_t beyond[] = {0, 1, 10, 2};
    REFUSED_AFTER(inputs[0].name = "input", 1, "inputs are: \"input.1\"");
    REFUSED_AFTER(inputs[0].name = long_name, 1, "input \"nnn");
    REFUSED_AFTER(inputs[1].name = "input.1", 1, "twice");
    REFUSED_AFTER(outputs[1].name = "boxes", 1, "output \"boxes\"");
    REFUSED_AFTER(inputs[0].bytes -= 4, 1, "expected 4608 bytes, got 4604");
    REFUSED_AFTER(inputs[0].shape[0] = 2, 1, "[1, 8, 12, 12] or [3, 8, 12, 12], got [2, 8, 12, 12]");
    REFUSED_AFTER(inputs[0].shape[3] = INT64_MIN, 1, "expected shape");
    REFUSED_AFTER(inputs[0].rank = -1, 1, "got -1");
    REFUSED_AFTER(inputs[0].rank = 9, 1, "got 9");
    REFUSED_AFTER(inputs[0].dtype = -7, 1, "got -7");
    REFUSED_AFTER(inputs[2].data = NULL, 1, "data is NULL");
    REFUSED_AFTER(outputs[0].bytes = 4, 1, "expected 16 bytes, got 4");
    REFUSED_AFTER(outputs[0].data = inputs[0].data, 1, "overlaps");
    REFUSED_AFTER(inputs[1].data = beyond, 4, "index");
    REFUSED(det_run(NULL, cases[0].inputs, INPUTS, buffers, OUTPUTS, &error), 1, "context is NULL");
    REFUSED(det_run(context, NULL, INPUTS, buffers, OUTPUTS, &error), 1, "NULL");
    REFUSED(det_run(context, cases[0].inputs, 1, buffers, OUTPUTS, &error), 1, "expected 3 input(s), got 1");
    free_outputs(buffers);
}

static void run_off_by_four_bytes(det_context *context, int number) {
    luthier_tensor inputs[INPUTS], outputs[OUTPUTS];
    memcpy(inputs, cases[number].inputs, sizeof inputs);
    make_outputs(outputs);
    char *image = malloc(inputs[0].bytes + 4), *scores = realloc(outputs[0].data, outputs[0].bytes + 4);
    inputs[0].data = memcpy(image + 4, inputs[0].data, inputs[0].bytes);
    outputs[0].data = scores + 4;
    CHECK(det_run(context, inputs, INPUTS, outputs, OUTPUTS, &error) == 0);
    check_outputs(outputs, number);
    outputs[0].data = scores;
    free_outputs(outputs);
    free(image);
}

int main(void) {
    char long_name[2000] = {0};
    memset(long_name, 'n', sizeof long_name - 1);
    CHECK(strcmp(det_inputs(NULL)->name, "input.1") == 0);
    read_cases();
    open_wrongly(long_name);
    det_context *context = open_on(2);
    run_wrongly(context, long_name);
    for (int number = 0; number < CASES; number++) run_off_by_four_bytes(context, number);
    det_close(context);
    return 0;
}
