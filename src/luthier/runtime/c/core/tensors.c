/* Checks the caller's tensors against the model's. */
#include "core.h"

#define REFUSE(...) (luthier_fail(error, LUTHIER_BAD_ARGUMENT, __VA_ARGS__), false)

enum { MOST_AXES = 8 };

static const char *type_name(int32_t dtype) {
    static const char *const NAMES[] = {"undefined", "float32", "uint8", "int8",    "uint16",  "int16",  "int32",
                                        "int64",     "string",  "bool",  "float16", "float64", "uint32", "uint64"};
    if (dtype == 16) return "bfloat16";
    return (size_t)dtype < sizeof NAMES / sizeof *NAMES ? NAMES[dtype] : "unknown";
}

static void explain_names(luthier_error *error, const char *role, const luthier_tensor *declared, size_t count) {
    luthier_explain(error, "; the model's %ss are:%s", role, count ? "" : " none");
    for (size_t i = 0; i < count; i++) luthier_explain(error, "%s \"%.120s\"", i ? "," : "", declared[i].name);
}

static bool check_not_hidden(const luthier_request *request, luthier_error *error) {
    for (size_t i = 0; request->inputs && i < request->input_count; i++) {
        const char *name = request->inputs[i].name;
        for (size_t folded = 0; name && folded < program->folded_input_count; folded++)
            if (strcmp(name, program->folded_inputs[folded]) == 0)
                return REFUSE("input \"%.120s\" became a constant when the library was built, and cannot be fed", name);
        for (size_t state = count_fed(); name && state < program->input_count; state++)
            if (strcmp(name, program->inputs[state].name) == 0)
                return REFUSE("input \"%.120s\" is state that the context keeps, and cannot be fed", name);
    }
    return true;
}

/* Sets `matched[i]` to the caller's tensor for `declared[i]`. */
static bool match_names(const char *role, const luthier_tensor *declared, size_t count, const luthier_tensor *given,
                        size_t given_count, const luthier_tensor **matched, luthier_error *error) {
    if (count && !given) return REFUSE("the array of %ss is NULL", role);
    if (given_count != count) {
        luthier_fail(error, LUTHIER_BAD_ARGUMENT, "expected %zu %s(s), got %zu", count, role, given_count);
        explain_names(error, role, declared, count);
        return false;
    }
    for (size_t i = 0; i < count; i++)
        matched[i] = !given[i].name || strcmp(given[i].name, declared[i].name) == 0 ? &given[i] : NULL;
    for (size_t i = 0; i < count; i++) {
        if (matched[i] == &given[i]) continue;
        size_t place = 0;
        while (place < count && (matched[place] || strcmp(given[i].name, declared[place].name) != 0)) place++;
        if (place == count) {
            luthier_fail(error, LUTHIER_BAD_ARGUMENT, "%s \"%.120s\" is unknown or given twice", role, given[i].name);
            explain_names(error, role, declared, count);
            return false;
        }
        matched[place] = &given[i];
    }
    return true;
}

static bool check_types(const luthier_tensor **inputs, luthier_error *error) {
    for (size_t i = 0; i < count_fed(); i++) {
        const luthier_tensor *declared = &program->inputs[i], *given = inputs[i];
        if (given->dtype != declared->dtype)
            return REFUSE("input \"%.120s\": expected dtype %d (%s), got %d (%s)", declared->name, (int)declared->dtype,
                          type_name(declared->dtype), (int)given->dtype, type_name(given->dtype));
        if (given->rank < 0 || given->rank > MOST_AXES)
            return REFUSE("input \"%.120s\": expected rank %d, got %d", declared->name, (int)declared->rank,
                          (int)given->rank);
    }
    return true;
}

static bool check_buffer(const char *role, const luthier_tensor *wanted, size_t most, const luthier_tensor *given,
                         luthier_error *error) {
    if (given->bytes < wanted->bytes || given->bytes > most)
        return REFUSE("%s \"%.120s\": expected %zu bytes, got %zu", role, wanted->name, wanted->bytes, given->bytes);
    if (wanted->bytes && !given->data) return REFUSE("%s \"%.120s\": data is NULL", role, wanted->name);
    return true;
}

static bool overlap(const void *a, size_t a_size, const void *b, size_t b_size) {
    return a_size && b_size && (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}

static bool check_buffers(const luthier_plan *plan, const luthier_tensor *shaped, const luthier_tensor **matched,
                          luthier_error *error) {
    size_t inputs = program->input_count;
    /* A buffer made for the largest shape serves the smaller ones. */
    for (size_t i = 0; i < count_fed(); i++) {
        size_t most = plan->side && plan->side->ignores[i] ? SIZE_MAX : program->inputs[i].bytes;
        if (!check_buffer("input", &shaped[i], most, matched[i], error)) return false;
    }
    for (size_t i = 0; i < count_returned(); i++) {
        const luthier_tensor *wanted = &shaped[inputs + i], *given = matched[inputs + i];
        if (!check_buffer("output", wanted, SIZE_MAX, given, error)) return false;
        for (size_t k = 0; k < inputs + i; k++) {
            const luthier_tensor *other = &shaped[k];
            if (count_fed() <= k && k < inputs) continue;
            if (overlap(given->data, wanted->bytes, matched[k]->data, other->bytes))
                return REFUSE("output \"%.120s\" overlaps \"%.120s\"; give each output its own buffer", wanted->name,
                              other->name);
        }
    }
    return true;
}

/* Shapes each output as on the side where it is larger, for a caller who has not said which will run. */
static const luthier_plan *shape_either_side(luthier_context *context, const luthier_request *request,
                                             luthier_error *error) {
    const luthier_plan *first = luthier_find_plan(context, false, NULL);
    if (first) {
        luthier_shape_tensors(context, first, false);
        luthier_report_shapes(context, request, true);
    }
    const luthier_plan *second = luthier_find_plan(context, true, first ? NULL : error);
    if (!second) return first;
    luthier_shape_tensors(context, second, false);
    for (size_t i = program->input_count; first && i < program->input_count + count_returned(); i++)
        if (context->matched[i]->bytes > context->shaped[i].bytes) context->shaped[i] = *context->matched[i];
    luthier_report_shapes(context, request, true);
    return second;
}

const luthier_plan *luthier_bind(luthier_context *context, const luthier_request *request, bool has_data,
                                 luthier_error *error) {
    const luthier_tensor **matched = context->matched;
    size_t inputs = program->input_count, fed = count_fed(), outputs = count_returned();
    if (!check_not_hidden(request, error) ||
        !match_names("input", program->inputs, fed, request->inputs, request->input_count, matched, error) ||
        !match_names("output", program->outputs, outputs, request->outputs, request->output_count, matched + inputs,
                     error) ||
        !check_types(matched, error))
        return NULL;
    for (size_t i = fed; i < inputs; i++) matched[i] = &context->kept[i - fed].tensor;
    const luthier_side *side = context->variant->plans->side;
    const luthier_tensor *flag = side ? matched[side->input] : NULL;
    if (flag && has_data && !check_buffer("input", &program->inputs[side->input], 1, flag, error)) return NULL;
    if (flag && !(request->has_switch_data && flag->data)) return shape_either_side(context, request, error);
    const luthier_machine *machine = &context->machine;
    uint8_t value = 0;
    if (flag && !request->is_on_stream)
        value = *(const uint8_t *)flag->data;
    else if (flag && machine->engine->peek(machine->session, side->input, flag->data, &value, error) != LUTHIER_OK)
        return NULL;
    const luthier_plan *plan = luthier_find_plan(context, value, error);
    if (!plan) return NULL;
    luthier_shape_tensors(context, plan, false);
    if (has_data && !check_buffers(plan, context->shaped, matched, error)) return NULL;
    for (size_t i = 0; i < inputs + outputs; i++) context->machine.bases[LUTHIER_FIRST_TENSOR + i] = matched[i]->data;
    luthier_report_shapes(context, request, !has_data);
    return plan;
}

void luthier_report_shapes(const luthier_context *context, const luthier_request *request, bool with_bytes) {
    for (size_t i = program->input_count; i < program->input_count + count_returned(); i++) {
        const luthier_tensor *shaped = &context->shaped[i];
        luthier_tensor *output = &request->outputs[context->matched[i] - request->outputs];
        output->dtype = shaped->dtype;
        output->rank = shaped->rank;
        memcpy(output->shape, shaped->shape, sizeof output->shape);
        if (with_bytes) output->bytes = shaped->bytes;
    }
}
