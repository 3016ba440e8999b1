/* Takes a run's sizes from its inputs, picks the plan for them, and works out what follows from them. */
#include "core.h"

/* A formula is an operation and its operands. SIZE has a size's number. SUM has a constant and a count, and then so
 * many pairs of a weight and a formula. The others have two formulas. */
enum { SIZE, SUM, MULTIPLY, DIVIDE, MODULO, LEAST, GREATEST };

static int64_t work_out(const int64_t **code, const int64_t *sizes) {
    int64_t operation = *(*code)++;
    if (operation == SIZE) return sizes[*(*code)++];
    if (operation == SUM) {
        int64_t total = *(*code)++;
        for (int64_t count = *(*code)++; count; count--) {
            int64_t weight = *(*code)++;
            total += weight * work_out(code, sizes);
        }
        return total;
    }
    int64_t first = work_out(code, sizes), second = work_out(code, sizes);
    if (operation == MULTIPLY) return first * second;
    if (operation == LEAST || operation == GREATEST) return (first < second) == (operation == LEAST) ? first : second;
    /* As in Python, but a divisor is at least 1. */
    if (second < 1) second = 1;
    int64_t quotient = first / second - (first % second < 0);
    return operation == DIVIDE ? quotient : first - quotient * second;
}

int64_t luthier_work_out(const int64_t *formula, const luthier_machine *machine) {
    return work_out(&formula, (const int64_t *)(void *)machine->bases[LUTHIER_ARENA]);
}

/* The size that an input's axis has in a plan, or NULL if its extent is fixed. */
static const luthier_size *size_at(const luthier_plan *plan, size_t input, size_t axis) {
    for (size_t i = 0; i < plan->open_extent_count; i++)
        if (plan->open_extents[i].tensor == input && plan->open_extents[i].axis == axis)
            return &plan->sizes[plan->open_extents[i].formula[1]];
    return NULL;
}

/* The first of the inputs' axes that has this size. */
static const luthier_open_extent *source_of(const luthier_plan *plan, const luthier_size *size) {
    const luthier_open_extent *extent = plan->open_extents;
    while (&plan->sizes[extent->formula[1]] != size) extent++;
    return extent;
}

/* How many of the inputs fit the plan, before one that does not. Enters their sizes in the table. */
static size_t count_fitting(const luthier_plan *plan, const luthier_tensor **inputs, int64_t *table) {
    const luthier_open_extent *open = plan->open_extents;
    size_t open_count = 0, next = 0;
    for (; open_count < plan->open_extent_count && open[open_count].tensor < program->input_count; open_count++)
        table[open[open_count].formula[1]] = LUTHIER_FREE_EXTENT;
    for (size_t i = 0; i < program->input_count; i++) {
        if (plan->side && plan->side->ignores[i]) continue;
        if (inputs[i]->rank != plan->inputs[i].rank) return i;
        for (size_t axis = 0; axis < (size_t)inputs[i]->rank; axis++) {
            int64_t extent = inputs[i]->shape[axis], most = plan->inputs[i].shape[axis];
            bool is_free = extent == LUTHIER_FREE_EXTENT && i >= count_fed();
            if (next == open_count || open[next].tensor != i || open[next].axis != axis) {
                if (extent != most && !is_free) return i;
                continue;
            }
            int64_t number = open[next++].formula[1];
            if (table[number] == LUTHIER_FREE_EXTENT) table[number] = is_free ? most : extent;
            if (!is_free && (extent < plan->sizes[number].low || extent > most || extent != table[number])) return i;
        }
    }
    return program->input_count;
}

static void explain_shape(luthier_error *error, const luthier_tensor *tensor, const luthier_plan *plan, size_t input) {
    luthier_explain(error, "[");
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        const luthier_size *size = plan ? size_at(plan, input, (size_t)axis) : NULL;
        luthier_explain(error, "%s", axis ? ", " : "");
        if (size) luthier_explain(error, "%lld..", (long long)size->low);
        luthier_explain(error, "%lld", (long long)tensor->shape[axis]);
    }
    luthier_explain(error, "]");
}

/* Explains an input's misfit if a range is its cause, and says whether one is. */
static bool explain_range(const luthier_variant *variant, const luthier_tensor **inputs, size_t input,
                          luthier_error *error) {
    const luthier_tensor *given = inputs[input];
    for (size_t axis = 0; axis < (size_t)given->rank; axis++) {
        /* Several plans may share out one range. */
        int64_t extent = given->shape[axis], low = INT64_MAX, high = 0;
        const luthier_open_extent *rival = NULL;
        const char *name = NULL;
        if (extent == LUTHIER_FREE_EXTENT && input >= count_fed()) continue;
        for (const luthier_plan *plan = variant->plans; plan < variant->plans + variant->plan_count; plan++) {
            if (plan->inputs[input].rank != given->rank) continue;
            const luthier_size *size = size_at(plan, input, axis);
            int64_t most = plan->inputs[input].shape[axis], least = size ? size->low : most;
            if (least < low) low = least;
            if (most > high) high = most;
            if (!size) continue;
            const luthier_open_extent *source = source_of(plan, size);
            if (!name) name = size->name;
            if (inputs[source->tensor]->shape[source->axis] != extent) rival = source;
        }
        if (!name || (low <= extent && extent <= high && !rival)) continue;
        luthier_explain(error, "axis %zu (%.120s) has the range %lld..%lld, and is %lld", axis, name, (long long)low,
                        (long long)high, (long long)extent);
        if (low <= extent && extent <= high)
            luthier_explain(error, " here but %lld on axis %zu of input \"%.120s\"",
                            (long long)inputs[rival->tensor]->shape[rival->axis], rival->axis,
                            program->inputs[rival->tensor].name);
        return true;
    }
    return false;
}

static void explain_misfit(const luthier_variant *variant, const luthier_tensor **inputs, size_t culprit,
                           luthier_error *error) {
    bool is_state = culprit >= count_fed();
    luthier_fail(error, LUTHIER_BAD_ARGUMENT, "%s \"%.120s\": ",
                 is_state ? "call reset first, or keep to the sizes of the earlier runs: state" : "input",
                 program->inputs[culprit].name);
    if (explain_range(variant, inputs, culprit, error)) return;
    size_t listed = 0;
    for (const luthier_plan *plan = variant->plans; plan < variant->plans + variant->plan_count; plan++) {
        if (plan->class_limit) continue; /* the last size class speaks for all */
        luthier_explain(error, "%s", listed++ ? " or " : "expected shape ");
        explain_shape(error, &plan->inputs[culprit], plan, culprit);
    }
    luthier_explain(error, ", got ");
    explain_shape(error, inputs[culprit], NULL, 0);
    if (culprit && listed > 1) luthier_explain(error, "; all inputs' shapes must be of the same plan");
}

static const luthier_check *failed_check(const luthier_plan *plan, const luthier_machine *machine) {
    for (size_t i = 0; i < plan->check_count; i++)
        if (luthier_work_out(plan->checks[i].condition, machine) < 0) return &plan->checks[i];
    return NULL;
}

/* Gives the extent of the first axis of the state that grows. */
static void explain_length(const luthier_context *context, luthier_error *error) {
    for (size_t i = 0; i < program->state_count; i++)
        for (int32_t axis = 0; axis < context->kept[i].tensor.rank; axis++)
            if (program->states[i].growing_axes >> axis & 1) {
                luthier_explain(error, ", with %lld cached", (long long)context->kept[i].tensor.shape[axis]);
                return;
            }
}

/* The variant with only the plans for this value of its switch. */
static luthier_variant one_side(luthier_variant variant, bool value) {
    if (!variant.plans->side) return variant;
    for (; variant.plans->side->value != value; variant.plan_count--) variant.plans++;
    while (variant.plans[variant.plan_count - 1].side->value != value) variant.plan_count--;
    return variant;
}

const luthier_plan *luthier_find_plan(const luthier_context *context, bool side, luthier_error *error) {
    const luthier_variant serving = one_side(*context->variant, side), *variant = &serving;
    const luthier_machine *machine = &context->machine;
    const luthier_check *invalid = NULL;
    size_t culprit = 0; /* the furthest input at which a plan failed */
    for (const luthier_plan *plan = variant->plans; plan < variant->plans + variant->plan_count; plan++) {
        size_t fitting = count_fitting(plan, context->matched, (int64_t *)(void *)machine->bases[LUTHIER_ARENA]);
        if (fitting < program->input_count) {
            if (fitting > culprit) culprit = fitting;
        } else if (!plan->class_limit || luthier_work_out(plan->class_limit, machine) >= 0) {
            if (!(invalid = failed_check(plan, machine))) return plan;
        }
    }
    if (!invalid && variant->plans->side && culprit >= count_fed() && context->is_fresh) {
        luthier_fail(error, LUTHIER_BAD_ARGUMENT, "state \"%.120s\" is empty: run first with input \"%.120s\" %s",
                     program->inputs[culprit].name, program->inputs[variant->plans->side->input].name,
                     side ? "false" : "true");
        return NULL;
    }
    if (!invalid) {
        explain_misfit(variant, context->matched, culprit, error);
        return NULL;
    }
    if (program->state_count)
        luthier_fail(error, LUTHIER_BAD_ARGUMENT, "%s; this run has", invalid->message);
    else
        luthier_fail(error, LUTHIER_BAD_ARGUMENT, "the model is invalid for");
    for (size_t i = 0; i < count_fed(); i++) {
        luthier_explain(error, "%s input \"%.120s\" of shape ", i ? "," : "", program->inputs[i].name);
        explain_shape(error, context->matched[i], NULL, 0);
    }
    if (program->state_count)
        explain_length(context, error);
    else
        luthier_explain(error, ": %s", invalid->message);
    return NULL;
}

void luthier_shape_tensors(luthier_context *context, const luthier_plan *plan, bool has_run) {
    size_t inputs = program->input_count;
    for (size_t i = 0; i < inputs + program->output_count; i++)
        context->shaped[i] = i < inputs ? plan->inputs[i] : plan->outputs[i - inputs];
    for (size_t i = 0; i < plan->open_extent_count; i++) {
        const luthier_open_extent *extent = &plan->open_extents[i];
        luthier_tensor *tensor = &context->shaped[extent->tensor];
        if (extent->is_by_data && !has_run) continue;
        size_t bound = (size_t)tensor->shape[extent->axis];
        tensor->shape[extent->axis] = luthier_work_out(extent->formula, &context->machine);
        if (bound) tensor->bytes = tensor->bytes / bound * (size_t)tensor->shape[extent->axis];
    }
}
