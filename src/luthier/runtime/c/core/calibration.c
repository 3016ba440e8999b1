/* The best variant so far meets each of the others in turn. They take turns to run, so a CPU that speeds up or slows
 * down favours neither, and no more than two are ever open. */
#include "core.h"

#include "checksum.h"

/* Times are in nanoseconds. */
enum {
    MILLISECOND = 1000000,
    TURN = 2 * MILLISECOND, /* outlasts the spinning of the other context's workers */
    FEWEST_ROUNDS = 3,      /* before a wide gap ends a duel */
    MOST_ROUNDS = 12,
    WIDE_GAP_PERCENT = 150,
    WINNING_PERCENT = 98, /* anything closer may be noise */
};

enum { FLOAT32 = 1, FLOAT16 = 10, FLOAT64 = 11, BFLOAT16 = 16 };

#define NEVER INT64_MAX

typedef struct {
    const luthier_setting *setting;
    luthier_weights *weights;
    luthier_request sample; /* made-up inputs and state, and room for the outputs */
    luthier_context *best;
    int64_t deadline;
    int64_t opening, running; /* the longest open so far, and the best variant's run */
} contest;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void shrink_to_usual(const luthier_plan *plan, size_t number, luthier_tensor *input) {
    for (size_t i = 0; i < plan->open_extent_count; i++) {
        const luthier_open_extent *extent = &plan->open_extents[i];
        if (extent->tensor != number) continue;
        const luthier_size *size = &plan->sizes[extent->formula[1]];
        input->bytes = input->bytes / (size_t)size->high * (size_t)size->usual;
        input->shape[extent->axis] = size->usual;
    }
}

/* False if there is no memory. Free the sample either way. */
static bool create_sample(const luthier_plan *plan, luthier_request *sample) {
    size_t inputs = program->input_count, outputs = program->output_count;
    luthier_tensor *tensors = calloc(inputs + outputs + 1, sizeof *tensors);
    if (!tensors) return false;
    *sample = (luthier_request){tensors, inputs, tensors + inputs, outputs, .has_switch_data = true};
    for (size_t i = 0; i < inputs + outputs; i++) {
        tensors[i] = i < inputs ? plan->inputs[i] : plan->outputs[i - inputs];
        if (i < inputs) shrink_to_usual(plan, i, &tensors[i]);
        if (!(tensors[i].data = system_map(tensors[i].bytes))) return false;
        /* An output has room for its bound, of which a run may use little. */
        if (i < inputs || (!plan->size_count && i < inputs + count_returned())) system_touch(tensors[i].data, tensors[i].bytes);
    }
    return true;
}

/* In the low bytes, which come first in memory. */
static uint64_t element_bits(int32_t dtype, uint64_t noise, uint8_t integer) {
    if (dtype == FLOAT16) return 0x3800 | noise >> 54;
    if (dtype == BFLOAT16) return 0x3F00 | noise >> 57;
    if (dtype == FLOAT32) return 0x3F000000 | noise >> 41;
    return dtype == FLOAT64 ? 0x3FE0000000000000 | noise >> 12 : integer;
}

/* Floats get values in [0.5, 1), and every other element gets `integer`. */
static void fill_sample(const luthier_request *sample, uint8_t integer) {
    for (size_t i = 0; i < sample->input_count; i++) {
        const luthier_tensor *input = &sample->inputs[i];
        size_t count = 1;
        for (int32_t axis = 0; axis < input->rank; axis++) count *= (size_t)input->shape[axis];
        for (size_t n = 0, size = count ? input->bytes / count : 0; n < count; n++) {
            uint64_t bits = element_bits(input->dtype, luthier_scramble(n + i), integer);
            memcpy((char *)input->data + n * size, &bits, size);
        }
    }
}

static void free_sample(luthier_request *sample) {
    for (size_t i = 0; i < sample->input_count + sample->output_count; i++)
        system_unmap(sample->inputs[i].data, sample->inputs[i].bytes);
    free((void *)sample->inputs);
}

/* Without variants for this device, wider vectors promise the most, and then a plan for about as many threads. */
static bool promises_more(const luthier_variant *a, const luthier_variant *b, const luthier_setting *setting) {
    if (a->feature_count != b->feature_count) return a->feature_count > b->feature_count;
    int32_t gap_a = luthier_thread_gap(a, setting), gap_b = luthier_thread_gap(b, setting);
    return gap_a != gap_b ? gap_a < gap_b : a < b;
}

/* The most promising after `previous`, which is NULL at first. */
static const luthier_variant *next_rival(const luthier_variant *previous, const luthier_variant *usual,
                                         const luthier_setting *setting) {
    const luthier_variant *next = NULL;
    EACH_VARIANT(rival) {
        if (rival == usual || !luthier_runs_on(rival, setting, NULL)) continue;
        if (rival->gpu && rival < usual) continue; /* it would not open */
        if (previous && !promises_more(previous, rival, setting)) continue;
        if (!next || promises_more(rival, next, setting)) next = rival;
    }
    return next;
}

/* Runs once, and again until `end`, and lowers `fastest` to the shortest time. No run goes on past `deadline`. */
static int take_turn(contest *all, luthier_context *context, int64_t end, int64_t deadline, int64_t *fastest) {
    int status;
    int64_t now = system_nanoseconds();
    luthier_request request = all->sample;
    request.input_count = count_fed(), request.output_count = count_returned();
    context->machine.deadline = deadline;
    do {
        int64_t start = now;
        status = luthier_run_context(context, &request, NULL, 0, NULL);
        now = system_nanoseconds();
        if (status == LUTHIER_OK) *fastest = least(*fastest, now - start);
    } while (status == LUTHIER_OK && now < end);
    context->machine.deadline = 0;
    return status;
}

/* Ones suit lengths, masks and counts. Zeros suit a table of one row, and end a loop that ones keep going. */
static int find_inputs(contest *all) {
    int status = LUTHIER_OK;
    for (int integer = 1; integer >= 0; integer--) {
        fill_sample(&all->sample, (uint8_t)integer);
        luthier_hold_state(all->best, all->sample.inputs + count_fed(), NULL);
        /* A run that takes over a third of the time leaves too little for a duel anyway. */
        int64_t now = system_nanoseconds();
        int ending = take_turn(all, all->best, now, now + (all->deadline - now) / 3, &all->running);
        if (ending == LUTHIER_OK) return ending;
        if (status != LUTHIER_LATE) status = ending;
    }
    return status;
}

/* Closes the loser. No round but the first starts after `end`. False if more time might have given another result. */
static bool duel(contest *all, luthier_context *rival, int64_t end) {
    int64_t ours = NEVER, theirs = NEVER, turn = least(TURN, (end - system_nanoseconds()) / (2 * FEWEST_ROUNDS));
    int status = LUTHIER_OK, rounds = 0;
    while (status == LUTHIER_OK && rounds < MOST_ROUNDS) {
        int64_t start = system_nanoseconds();
        status = take_turn(all, rival, start + turn, all->deadline, &theirs);
        if (status == LUTHIER_OK) status = take_turn(all, all->best, system_nanoseconds() + turn, all->deadline, &ours);
        if (status != LUTHIER_OK) break;
        int64_t now = system_nanoseconds();
        bool is_wide = theirs * 100 > ours * WIDE_GAP_PERCENT || ours * 100 > theirs * WIDE_GAP_PERCENT;
        if ((++rounds >= FEWEST_ROUNDS && is_wide) || now + (now - start) > end) break;
    }
    if (ours != NEVER) all->running = ours;
    bool is_beaten = theirs != NEVER && theirs * 100 < all->running * WINNING_PERCENT;
    luthier_close_context(is_beaten ? all->best : rival);
    if (is_beaten) all->best = rival, all->running = theirs;
    return rounds > 0 || status != LUTHIER_LATE;
}

/* False if time or memory ran out before every variant was judged. */
static bool hold_contest(contest *all, const luthier_variant *usual) {
    if (!create_sample(&usual->plans[0], &all->sample)) return false;
    int status = find_inputs(all);
    if (status != LUTHIER_OK) return status != LUTHIER_LATE;
    int64_t waiting = 0;
    for (const luthier_variant *variant = NULL; (variant = next_rival(variant, usual, all->setting));) waiting++;
    bool is_complete = true;
    for (const luthier_variant *variant = NULL; (variant = next_rival(variant, usual, all->setting)); waiting--) {
        /* Packing cannot stop halfway, so it does not start unless a round will fit after it. */
        int64_t start = system_nanoseconds();
        if (start + all->opening + 2 * all->running > all->deadline) return false;
        luthier_context *rival;
        if (luthier_open_context(variant, all->setting, all->weights, &rival, NULL) != LUTHIER_OK) {
            is_complete = false;
            continue;
        }
        luthier_hold_state(rival, all->sample.inputs + count_fed(), NULL);
        int64_t opening = system_nanoseconds() - start;
        if (opening > all->opening) all->opening = opening;
        is_complete &= duel(all, rival, start + (all->deadline - start) / waiting);
    }
    return is_complete;
}

static const luthier_variant *remembered(const luthier_options *options, const luthier_setting *setting, uint64_t key) {
    luthier_verdict verdict = {.key = key};
    if (!luthier_recall_verdict(options, &verdict) || verdict.budget < (uint64_t)options->calibrate_ms) return NULL;
    if (verdict.variant >= program->variant_count) return NULL;
    const luthier_variant *variant = &program->variants[verdict.variant];
    return luthier_runs_on(variant, setting, NULL) ? variant : NULL;
}

int luthier_open_fastest(const luthier_setting *setting, luthier_weights *weights, const luthier_options *options,
                         luthier_context **context, luthier_error *error) {
    int64_t start = system_nanoseconds();
    uint64_t key = luthier_calibration_key(setting);
    const luthier_variant *known = remembered(options, setting, key);
    if (known && luthier_open_context(known, setting, weights, context, NULL) == LUTHIER_OK) return LUTHIER_OK;
    int status = luthier_open_usual(NULL, setting, weights, context, error);
    if (status != LUTHIER_OK) return status;

    const luthier_variant *usual = (*context)->variant;
    contest all = {.setting = setting, .weights = weights, .best = *context, .running = NEVER};
    all.deadline = start + least(options->calibrate_ms, INT32_MAX) * MILLISECOND;
    all.opening = system_nanoseconds() - start;
    bool is_complete = !next_rival(NULL, usual, setting) || hold_contest(&all, usual);
    free_sample(&all.sample);
    *context = all.best;
    uint64_t budget = is_complete ? UINT64_MAX : (uint64_t)options->calibrate_ms;
    luthier_record_verdict(options, &(luthier_verdict){key, budget, (uint64_t)(all.best->variant - program->variants)});
    return LUTHIER_OK;
}
