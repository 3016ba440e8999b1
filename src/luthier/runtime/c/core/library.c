/* A library's entry points. */
#include "core.h"

static const luthier_tensor *list_inputs(size_t *count) {
    if (count) *count = count_fed();
    return program->inputs;
}

static const luthier_tensor *list_outputs(size_t *count) {
    if (count) *count = count_returned();
    return program->outputs;
}

static const char *describe(void) { return program->description; }

static int open_context(const luthier_options *given, luthier_context **result, luthier_error *error) {
    if (!result) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the place for the context is NULL");
    *result = NULL;
    if (error) *error->message = '\0'; /* after a success, it says only why a GPU's variant was passed over */
    luthier_options options;
    int status = luthier_read_options(given, &options, error);
    if (status != LUTHIER_OK) return status;

    luthier_setting setting;
    luthier_weights weights;
    luthier_survey(&options, &setting);
    /* A wrong name or CPU is reported before the weights are read. */
    if (!luthier_next_variant(options.variant, &setting, NULL))
        return luthier_refuse_variant(options.variant, &setting, error);
    status = luthier_open_weights(&options, &weights, error);
    if (status != LUTHIER_OK) return status;
    if (options.calibrate_ms && !options.variant)
        status = luthier_open_fastest(&setting, &weights, &options, result, error);
    else
        status = luthier_open_usual(options.variant, &setting, &weights, result, error);
    luthier_close_weights(&weights);
    if (status != LUTHIER_OK) return status;
    /* Calibration may have run it. */
    (*result)->stream = (luthier_stream){.seed = options.seed};
    luthier_reset_state(*result);
    return status;
}

static int profile(luthier_context *context, const luthier_tensor *inputs, size_t input_count, luthier_tensor *outputs,
                   size_t output_count, double *seconds, size_t capacity, luthier_error *error) {
    if (!context) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the context is NULL; open one first");
    luthier_request request = {inputs, input_count, outputs, output_count, .has_switch_data = true};
    return luthier_run_context(context, &request, seconds, seconds ? capacity : 0, error);
}

static int run(luthier_context *context, const luthier_tensor *inputs, size_t input_count, luthier_tensor *outputs,
               size_t output_count, luthier_error *error) {
    return profile(context, inputs, input_count, outputs, output_count, NULL, 0, error);
}

static int run_on_stream(luthier_context *context, const luthier_tensor *inputs, size_t input_count,
                         luthier_tensor *outputs, size_t output_count, void *stream, luthier_error *error) {
    if (!context) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the context is NULL; open one first");
    luthier_request request = {inputs, input_count, outputs, output_count, true, true, stream};
    return luthier_run_context(context, &request, NULL, 0, error);
}

static int synchronize(luthier_context *context, luthier_error *error) {
    if (!context) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the context is NULL; open one first");
    return context->machine.engine ? context->machine.engine->wait(context->machine.session, error) : LUTHIER_OK;
}

static int output_shapes(luthier_context *context, const luthier_tensor *inputs, size_t input_count,
                         luthier_tensor *outputs, size_t output_count, size_t *number, luthier_error *error) {
    if (!context) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the context is NULL; open one first");
    luthier_request request = {inputs, input_count, outputs, output_count, .has_switch_data = number != NULL};
    const luthier_plan *plan = luthier_bind(context, &request, false, error);
    if (plan && number) *number = (size_t)(plan - context->variant->plans);
    return plan ? LUTHIER_OK : LUTHIER_BAD_ARGUMENT;
}

static size_t state_count(void) { return program->state_count; }
static size_t kernel_count(const luthier_context *context) { return context ? context->variant->kernel_count : 0; }
static const char *variant_name(const luthier_context *context) { return context ? context->variant->name : NULL; }
static int32_t thread_count(const luthier_context *context) { return context ? context->threads : 0; }

static void watch(luthier_context *context, int (*should_stop)(void)) {
    if (context) context->machine.should_stop = should_stop;
}

static void count_turns(luthier_context *context, int64_t *turns) {
    if (context) context->machine.turns = turns;
}

static void observe(luthier_context *context, luthier_observer observer) {
    if (context) context->machine.observer = observer;
}

static uint64_t graph_launches(const luthier_context *context) {
    return context && context->machine.engine ? context->machine.engine->graph_launches(context->machine.session) : 0;
}

static const char *selected_name(void) {
    luthier_options options;
    luthier_setting setting;
    /* A thread count that the environment gets wrong is for `open` to report. */
    if (luthier_read_options(NULL, &options, NULL) != LUTHIER_OK) options.threads = 0;
    luthier_survey(&options, &setting);
    const luthier_variant *variant = luthier_next_variant(NULL, &setting, NULL);
    while (variant && variant->gpu && !variant->gpu->engine->fits(variant, &setting))
        variant = luthier_next_variant(NULL, &setting, variant);
    return variant ? variant->name : NULL;
}

const luthier_table luthier_function_table = {
    .version = LUTHIER_TABLE_VERSION,
    .size = sizeof(luthier_table),
    .inputs = list_inputs,
    .outputs = list_outputs,
    .describe = describe,
    .open = open_context,
    .run = run,
    .close = luthier_close_context,
    .profile = profile,
    .kernel_count = kernel_count,
    .variant = variant_name,
    .threads = thread_count,
    .selected = selected_name,
    .watch = watch,
    .output_shapes = output_shapes,
    .reset = luthier_reset_state,
    .state_count = state_count,
    .hold = luthier_hold_state,
    .count_turns = count_turns,
    .run_on_stream = run_on_stream,
    .synchronize = synchronize,
    .graph_launches = graph_launches,
    .observe = observe,
};
