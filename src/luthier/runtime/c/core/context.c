/* Opens, runs and closes contexts. */
#include "core.h"

/* Gets all that runs will need. luthier_close_context undoes as much of it as was done. */
static int equip(luthier_context *context, const luthier_setting *setting, luthier_weights *weights,
                 luthier_error *error) {
    const luthier_variant *variant = context->variant;
    luthier_machine *machine = &context->machine;
    size_t tensors = program->input_count + program->output_count;
    const luthier_gpu_needs *gpu = variant->gpu;
    if (gpu) {
        int status = gpu->engine->open(variant, setting, &machine->session, error);
        if (status != LUTHIER_OK) return status;
        machine->engine = gpu->engine;
    }
    /* One more than needed, since calloc may answer NULL for nothing. */
    context->matched = calloc(tensors + 1, sizeof *context->matched);
    context->shaped = calloc(tensors + 1, sizeof *context->shaped);
    machine->pointers = calloc(variant->address_count + 1, sizeof *machine->pointers);
    machine->bases = calloc(LUTHIER_FIRST_TENSOR + tensors + (gpu ? gpu->block_count : 0), sizeof *machine->bases);
    if (!context->matched || !context->shaped || !machine->pointers || !machine->bases) return NO_CONTEXT_MEMORY(error);

    machine->bases[LUTHIER_STREAM] = (char *)&context->stream;
    machine->bases[LUTHIER_ARENA] = system_map(variant->arena_size);
    if (!machine->bases[LUTHIER_ARENA])
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for %zu bytes of activations", variant->arena_size);
    machine->pool = luthier_pool_create(context->threads, variant->scratch_size, &setting->cores);
    if (!machine->pool)
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "cannot start %d thread(s) with %zu bytes of scratch each",
                            (int)context->threads, variant->scratch_size);
    int status = luthier_acquire_packed(variant, weights, machine, &context->packed, error);
    if (status == LUTHIER_OK && gpu) {
        /* Each packing passes through one piece of host memory, which is gone before the first run. */
        char *staging = system_map(gpu->staging_size);
        status = luthier_pack_weights(weights, *machine, &gpu->upload, staging, gpu->staging_size, error);
        system_unmap(staging, gpu->staging_size);
    }
    if (status != LUTHIER_OK) return status;
    machine->bases[LUTHIER_PACKED] = context->packed->memory;
    machine->bases[LUTHIER_WEIGHTS] = (char *)program->weights; /* plans read only the library's own in place */
    /* Last, when the source weights have left memory. */
    system_touch(machine->bases[LUTHIER_ARENA], variant->touched_size);
    return LUTHIER_OK;
}

int luthier_open_context(const luthier_variant *variant, const luthier_setting *setting, luthier_weights *weights,
                         luthier_context **result, luthier_error *error) {
    *result = NULL;
    luthier_context *context = calloc(1, sizeof *context);
    if (!context) return NO_CONTEXT_MEMORY(error);
    context->variant = variant;
    context->threads = setting->threads;
    int status = luthier_open_state(context, error);
    if (status == LUTHIER_OK) status = equip(context, setting, weights, error);
    if (status == LUTHIER_OK)
        *result = context;
    else
        luthier_close_context(context);
    return status;
}

int luthier_open_usual(const char *name, const luthier_setting *setting, luthier_weights *weights,
                       luthier_context **context, luthier_error *error) {
    const luthier_variant *variant = luthier_next_variant(name, setting, NULL);
    int status = LUTHIER_OK;
    for (; variant && variant->gpu; variant = luthier_next_variant(name, setting, variant)) {
        luthier_error reason = {{0}};
        int failure = luthier_open_context(variant, setting, weights, context, &reason);
        if (failure == LUTHIER_OK) return failure;
        /* What a driver said takes the place of the news that other drivers are missing. */
        if (status == LUTHIER_OK || (status == LUTHIER_NO_GPU && failure != LUTHIER_NO_GPU))
            status = luthier_fail(error, failure, "variant %s: %s", variant->name, reason.message);
        else
            luthier_explain(error, "; variant %s: %s", variant->name, reason.message);
    }
    return variant ? luthier_open_context(variant, setting, weights, context, error) : status;
}

static int borrow_stream(luthier_context *context, void *stream, luthier_error *error) {
    const luthier_variant *variant = context->variant;
    if (variant->gpu && variant->gpu->driver->borrow_stream)
        return context->machine.engine->borrow(context->machine.session, stream, error);
    return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                        "streams and device pointers need a CUDA variant, and this context runs %s; build with "
                        "--target cuda, or use a plain run",
                        variant->name);
}

int luthier_run_context(luthier_context *context, const luthier_request *request, double *seconds, size_t capacity,
                        luthier_error *error) {
    const luthier_machine *machine = &context->machine;
    const luthier_engine *engine = machine->engine;
    int status = request->is_on_stream ? borrow_stream(context, request->stream, error) : LUTHIER_OK;
    if (status != LUTHIER_OK) return status;
    const luthier_plan *plan = luthier_bind(context, request, true, error);
    if (!plan) return engine ? engine->end(machine->session, NULL, LUTHIER_BAD_ARGUMENT, error) : LUTHIER_BAD_ARGUMENT;
    for (size_t i = 0; i < capacity; i++) seconds[i] = 0;
    for (size_t i = 0; machine->turns && i < capacity; i++) machine->turns[i] = 0;
    status = luthier_begin_state(context, error);
    if (status == LUTHIER_OK && engine)
        status = engine->begin(machine->session, plan, context->shaped, machine->bases, error);
    if (status == LUTHIER_OK) status = luthier_execute(machine, &plan->routine, seconds, capacity, error);
    if (status == LUTHIER_OK && plan->size_count) {
        luthier_shape_tensors(context, plan, true);
        luthier_report_shapes(context, request, false);
    }
    if (engine) status = engine->end(machine->session, context->shaped, status, error);
    if (status != LUTHIER_OK) return status;
    context->stream.runs++;
    luthier_advance_state(context, plan);
    return status;
}

void luthier_close_context(luthier_context *context) {
    if (!context) return;
    if (context->machine.engine) context->machine.engine->close(context->machine.session);
    luthier_pool_destroy(context->machine.pool);
    luthier_release_packed(context->packed);
    if (context->machine.bases) system_unmap(context->machine.bases[LUTHIER_ARENA], context->variant->arena_size);
    luthier_close_state(context);
    free(context->machine.bases);
    free(context->machine.pointers);
    free(context->matched);
    free(context->shaped);
    free(context);
}
