/* A library's entry points: choosing a variant, and opening, running and closing contexts. */
#include "system.h"

#include "cores.h"
#include "cpu.h"
#include "error.h"
#include "packing.h"
#include "tensors.h"

struct luthier_context {
    const luthier_variant *variant;
    int32_t threads;
    luthier_machine machine;
    const luthier_tensor **matched;
};

static const luthier_program *const program = &luthier_this_program;

static const luthier_tensor *list_inputs(size_t *count) {
    if (count) *count = program->input_count;
    return program->inputs;
}

static const luthier_tensor *list_outputs(size_t *count) {
    if (count) *count = program->output_count;
    return program->outputs;
}

static const char *describe(void) { return program->description; }

/* What the environment asks for, or 0. */
static int default_threads(int32_t *threads, luthier_error *error) {
    static const char *const names[] = {"LUTHIER_NUM_THREADS", "TVM_NUM_THREADS"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]), *at = text;
        if (!text) continue;
        while (*at == ' ') at++;
        for (*threads = 0; *at >= '0' && *at <= '9' && *threads <= LUTHIER_MOST_THREADS; at++)
            *threads = 10 * *threads + (*at - '0');
        while (*at == ' ') at++;
        if (*at || *threads > LUTHIER_MOST_THREADS)
            return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                                "%s is '%.40s'; set it to a count from 1 to %d, or unset it", names[i], text,
                                LUTHIER_MOST_THREADS);
        if (*threads) return LUTHIER_OK;
    }
    return LUTHIER_OK;
}

/* The caller's header may be older or newer than the library. */
static int read_options(const luthier_options *given, luthier_options *options, luthier_error *error) {
    *options = (luthier_options){0};
    if (given) {
        /* Every version of the options has `threads`, so a size left at zero is safe to read that far. */
        size_t size = given->size ? given->size : offsetof(luthier_options, variant);
        if (size < offsetof(luthier_options, threads) + sizeof given->threads || size > SYSTEM_PAGE)
            return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.size is %zu; set it to sizeof(luthier_options)",
                                size);
        options->threads = given->threads;
        if (size >= offsetof(luthier_options, cores)) options->variant = given->variant;
        if (size >= sizeof *options) options->cores = given->cores, options->pin = given->pin;
        for (size_t i = sizeof *options; i < size; i++)
            if (((const char *)given)[i])
                return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                                    "an option is set that this library is too old to know; build it again");
    }
    if (options->threads < 0 || options->threads > LUTHIER_MOST_THREADS)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "cannot run on %d threads; give 1 to %d, or 0 for the default",
                            (int)options->threads, LUTHIER_MOST_THREADS);
    if (options->cores < LUTHIER_CORES_DEFAULT || options->cores > LUTHIER_CORES_SLOW)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.cores is %d; set it to one of LUTHIER_CORES_*",
                            (int)options->cores);
    return options->threads ? LUTHIER_OK : default_threads(&options->threads, error);
}

/* Names in `error` each feature that is missing. */
static bool can_run(const luthier_variant *variant, luthier_cpu cpu, luthier_error *error) {
    bool complete = true;
    for (size_t i = 0; i < variant->feature_count; i++) {
        if (luthier_cpu_has(cpu, variant->features[i])) continue;
        if (complete) luthier_explain(error, "; variant %s needs", variant->name);
        luthier_explain(error, "%s %s", complete ? "" : ",", variant->features[i]);
        complete = false;
    }
    return complete;
}

static int choose_variant(const char *name, const luthier_variant **chosen, luthier_error *error) {
    luthier_cpu cpu = luthier_detect_cpu();
    bool known = false;
    luthier_error reasons = {"this CPU lacks features that the library was built for"};
    for (size_t i = 0; i < program->variant_count; i++) {
        const luthier_variant *variant = &program->variants[i];
        if (name && strcmp(name, variant->name) != 0) continue;
        known = true;
        if (can_run(variant, cpu, &reasons)) {
            *chosen = variant;
            return LUTHIER_OK;
        }
    }
    if (known || !name) return luthier_fail(error, LUTHIER_UNSUPPORTED_CPU, "%s", reasons.message);
    luthier_fail(error, LUTHIER_BAD_ARGUMENT, "there is no variant \"%s\"; the library has:", name);
    for (size_t i = 0; i < program->variant_count; i++)
        luthier_explain(error, "%s %s", i ? "," : "", program->variants[i].name);
    return LUTHIER_BAD_ARGUMENT;
}

static void close_context(luthier_context *context) {
    if (!context) return;
    luthier_pool_destroy(context->machine.pool);
    char **bases = context->machine.bases;
    if (bases) {
        if (bases[LUTHIER_PACKED]) luthier_release_packed(context->variant);
        system_unmap(bases[LUTHIER_ARENA], context->variant->arena_size);
    }
    free(bases);
    free(context->machine.pointers);
    free(context->matched);
    free(context);
}

/* Gets all that runs will need. close_context undoes as much of it as was done. */
static int equip(luthier_context *context, const luthier_cores *cores, luthier_error *error) {
    const luthier_variant *variant = context->variant;
    luthier_machine *machine = &context->machine;
    size_t tensors = program->input_count + program->output_count;
    /* One more than needed, since calloc may answer NULL for nothing. */
    context->matched = calloc(tensors + 1, sizeof *context->matched);
    machine->pointers = calloc(variant->address_count + 1, sizeof *machine->pointers);
    machine->bases = calloc(LUTHIER_FIRST_TENSOR + tensors, sizeof *machine->bases);
    if (!context->matched || !machine->pointers || !machine->bases)
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for a context");

    machine->bases[LUTHIER_WEIGHTS] = (char *)program->weights;
    machine->bases[LUTHIER_ARENA] = system_map(variant->arena_size);
    if (!machine->bases[LUTHIER_ARENA])
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for %zu bytes of activations", variant->arena_size);
    machine->pool = luthier_pool_create(context->threads, variant->scratch_size, cores);
    if (!machine->pool)
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "cannot start %d thread(s) with %zu bytes of scratch each",
                            (int)context->threads, variant->scratch_size);
    int status = luthier_acquire_packed(variant, machine, error);
    /* Last, when the source weights have left memory. */
    if (status == LUTHIER_OK) system_touch(machine->bases[LUTHIER_ARENA], variant->arena_size);
    return status;
}

static int open_context(const luthier_options *given, luthier_context **result, luthier_error *error) {
    if (!result) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the place for the context is NULL");
    *result = NULL;
    luthier_options options;
    const luthier_variant *variant = NULL;
    int status = read_options(given, &options, error);
    if (status == LUTHIER_OK) status = choose_variant(options.variant, &variant, error);
    if (status != LUTHIER_OK) return status;

    luthier_context *context = calloc(1, sizeof *context);
    if (!context) return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for a context");
    context->variant = variant;
    luthier_cores cores = luthier_choose_cores(options.cores, options.threads);
    cores.pinned = options.pin != 0;
    context->threads = options.threads ? options.threads : cores.usable;
    if (context->threads > LUTHIER_MOST_THREADS) context->threads = LUTHIER_MOST_THREADS;
    status = equip(context, &cores, error);
    if (status == LUTHIER_OK)
        *result = context;
    else
        close_context(context);
    return status;
}

static int profile(luthier_context *context, const luthier_tensor *inputs, size_t input_count, luthier_tensor *outputs,
                   size_t output_count, double *seconds, size_t capacity, luthier_error *error) {
    if (!context) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the context is NULL; open one first");
    if (!seconds) capacity = 0;
    luthier_request request = {inputs, input_count, outputs, output_count};
    const luthier_plan *plan = luthier_bind(context->variant, &request, context->matched, context->machine.bases, error);
    if (!plan) return LUTHIER_BAD_ARGUMENT;
    for (size_t i = 0; i < capacity; i++) seconds[i] = 0;
    int status = luthier_execute(&context->machine, &plan->routine, seconds, capacity, error);
    if (status == LUTHIER_OK) luthier_trim(plan, &request, context->matched, context->machine.bases);
    return status;
}

static int run(luthier_context *context, const luthier_tensor *inputs, size_t input_count, luthier_tensor *outputs,
               size_t output_count, luthier_error *error) {
    return profile(context, inputs, input_count, outputs, output_count, NULL, 0, error);
}

static size_t kernel_count(const luthier_context *context) { return context->variant->kernel_count; }
static const char *variant_name(const luthier_context *context) { return context->variant->name; }
static int32_t thread_count(const luthier_context *context) { return context->threads; }

static const char *selected_name(void) {
    const luthier_variant *variant = NULL;
    return choose_variant(NULL, &variant, NULL) == LUTHIER_OK ? variant->name : NULL;
}

const luthier_table luthier_function_table = {
    .version = LUTHIER_TABLE_VERSION,
    .size = sizeof(luthier_table),
    .inputs = list_inputs,
    .outputs = list_outputs,
    .describe = describe,
    .open = open_context,
    .run = run,
    .close = close_context,
    .profile = profile,
    .kernel_count = kernel_count,
    .variant = variant_name,
    .threads = thread_count,
    .selected = selected_name,
};
