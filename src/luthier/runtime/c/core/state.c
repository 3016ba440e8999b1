/* The tensors that stay in a context from one run to the next. Each lies with the strides of its largest shape. */
#include "core.h"

static size_t count_from(const luthier_tensor *tensor, int32_t first_axis) {
    size_t count = 1;
    for (int32_t axis = first_axis; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

/* Fills the part of a state that `shaped` covers, from `axis` in, with dense data or else with zeros. */
static void fill(char *place, const luthier_state *state, const luthier_tensor *shaped, int32_t axis,
                 const char *data) {
    size_t count = count_from(shaped, axis), bytes = count * state->element_size;
    if (!count) return;
    if (count_from(shaped, axis + 1) == count_from(&state->largest, axis + 1)) {
        if (data)
            memcpy(place, data, bytes);
        else if (*place || memcmp(place, place + 1, bytes - 1)) /* pages that are only read take no memory */
            memset(place, 0, bytes);
        return;
    }
    size_t extent = (size_t)shaped->shape[axis], stride = count_from(&state->largest, axis + 1) * state->element_size;
    for (size_t i = 0; i < extent; i++)
        fill(place + i * stride, state, shaped, axis + 1, data ? data + i * (bytes / extent) : NULL);
}

/* Fills a state. If it lies on a GPU, the host's buffer is only its mirror, which is sent up to the last element. */
static int set(luthier_context *context, size_t number, const luthier_tensor *shaped, const char *data,
               luthier_error *error) {
    const luthier_state *state = &program->states[number];
    const luthier_machine *machine = &context->machine;
    char *place = context->kept[number].tensor.data;
    fill(place, state, shaped, 0, data);
    if (!machine->engine || !count_from(shaped, 0)) return LUTHIER_OK;
    size_t last = 0;
    for (int32_t axis = 0; axis < shaped->rank; axis++)
        last += (size_t)(shaped->shape[axis] - 1) * count_from(&state->largest, axis + 1);
    return machine->engine->set_state(machine->session, number, place, (last + 1) * state->element_size, error);
}

int luthier_open_state(luthier_context *context, luthier_error *error) {
    if (!program->state_count) return LUTHIER_OK;
    context->kept = calloc(program->state_count, sizeof *context->kept);
    context->state_memory = system_map_sparse(program->state_size);
    if (!context->kept || !context->state_memory)
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for %zu bytes of state", program->state_size);
    luthier_reset_state(context);
    return LUTHIER_OK;
}

void luthier_close_state(luthier_context *context) {
    system_unmap(context->state_memory, program->state_size);
    free(context->kept);
}

void luthier_reset_state(luthier_context *context) {
    if (!context) return;
    context->is_fresh = true;
    context->is_held = false;
    for (size_t i = 0; i < program->state_count; i++) {
        const luthier_state *state = &program->states[i];
        luthier_kept *kept = &context->kept[i];
        *kept = (luthier_kept){state->largest, context->state_memory + state->spare_offset};
        kept->tensor.data = context->state_memory + state->offset;
        for (int32_t axis = 0; axis < kept->tensor.rank; axis++)
            kept->tensor.shape[axis] = state->growing_axes >> axis & 1 ? 0 : LUTHIER_FREE_EXTENT;
    }
}

int luthier_begin_state(luthier_context *context, luthier_error *error) {
    int status = LUTHIER_OK;
    size_t inputs = count_fed(), outputs = program->input_count + count_returned();
    for (size_t i = 0; i < program->state_count; i++) {
        const luthier_kept *kept = &context->kept[i];
        context->machine.bases[LUTHIER_FIRST_TENSOR + inputs + i] = kept->tensor.data;
        context->machine.bases[LUTHIER_FIRST_TENSOR + outputs + i] = kept->spare;
        /* Only now is it known how much of the state must be zero. */
        if (context->is_fresh && status == LUTHIER_OK)
            status = set(context, i, &context->shaped[inputs + i], NULL, error);
    }
    return status;
}

void luthier_advance_state(luthier_context *context, const luthier_plan *plan) {
    if (context->is_held) return;
    context->is_fresh = false;
    const luthier_tensor *results = context->shaped + program->input_count + count_returned();
    for (size_t i = 0; i < program->state_count; i++) {
        luthier_kept *kept = &context->kept[i];
        memcpy(kept->tensor.shape, results[i].shape, sizeof kept->tensor.shape);
        if (!plan->swaps[i]) continue;
        char *old = kept->tensor.data;
        kept->tensor.data = kept->spare;
        kept->spare = old;
        if (context->machine.engine) context->machine.engine->swap_state(context->machine.session, i);
    }
}

static bool fits(const luthier_tensor *given, const luthier_state *state) {
    if (given->dtype != state->largest.dtype || given->rank != state->largest.rank) return false;
    for (int32_t axis = 0; axis < given->rank; axis++)
        if (given->shape[axis] < 0 || given->shape[axis] > state->largest.shape[axis]) return false;
    return given->bytes >= count_from(given, 0) * state->element_size && (given->data || !count_from(given, 0));
}

int luthier_hold_state(luthier_context *context, const luthier_tensor *tensors, luthier_error *error) {
    if (!context) return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the context is NULL; open one first");
    for (size_t i = 0; tensors && i < program->state_count; i++)
        if (!fits(&tensors[i], &program->states[i]))
            return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "state \"%.120s\" cannot have the given type and shape",
                                program->states[i].largest.name);
    for (size_t i = 0; tensors && i < program->state_count; i++) {
        luthier_tensor *own = &context->kept[i].tensor;
        memcpy(own->shape, tensors[i].shape, sizeof own->shape);
        int status = set(context, i, own, tensors[i].data, error);
        if (status != LUTHIER_OK) return status;
        context->is_fresh = false;
    }
    context->is_held = true;
    return LUTHIER_OK;
}
