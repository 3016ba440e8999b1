/* The engine as a Luthier library, through its header alone. ENTRY(name) puts the library's prefix before a name. */
#include LIBRARY_HEADER

#include "engine.h"

static ENTRY(context) *context;
static luthier_tensor image, logits;
static luthier_error error;

void engine_open(const char *model, int threads, float *input, float *output) {
    (void)model; /* it is linked in */
    luthier_options options = {.size = sizeof options, .threads = threads};
    if (ENTRY(open)(&options, &context, &error)) fail(error.message);
    size_t count;
    image = ENTRY(inputs)(&count)[0];
    image.data = input;
    image.bytes = INPUT_COUNT * sizeof(float);
    logits = ENTRY(outputs)(&count)[0];
    logits.data = output;
    logits.bytes = OUTPUT_COUNT * sizeof(float);
}

void engine_run(void) {
    if (ENTRY(run)(context, &image, 1, &logits, 1, &error)) fail(error.message);
}
