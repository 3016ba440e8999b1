/* Times whole inferences of a library's variants, in turns. */
#include "agent.h"

#define FEWEST_SAMPLES 3
#define MOST_SAMPLES 20000
/* Turns that each variant gets, if the time allows. */
#define TURNS 12
/* A turn starts with untimed runs for this long, while the last variant's workers stop spinning and the caches
 * refill. A run that is far longer hardly notices either. */
#define SETTLING_SECONDS 1e-3
#define LONG_RUN_SECONDS 40e-3
#define FLUSH_ALLOWANCE 600.0

/* Shared with the child. */
typedef struct {
    int status;
    luthier_error error;
    size_t sample_count;
    bool counts_turns; /* an older library cannot */
} report;

typedef struct {
    const char *name; /* empty for the default */
    size_t kernel_count;
    double *samples;        /* shared */
    double *kernel_medians; /* shared; the lower quartiles follow, and then the medians of the turns */
    double *deviation;      /* shared; of its outputs from the first variant's */
    luthier_context *context;
    double *kernel_samples; /* by kernel, then by sample: all the seconds, and then all the turns */
    double *latest;         /* of the last run, by kernel */
    int64_t *turns;         /* likewise */
} contender;

typedef struct {
    subject model;
    contender *variants;
    size_t variant_count;
    luthier_tensor *first_outputs;
    double seconds;
    int64_t number;
    size_t repeat, capacity;
    size_t private_cache_size, shared_cache_size; /* to clear before each run, unless both are 0 */
    report *report;
} contest;

static bool run(const contest *all, const contender *variant) {
    report *result = all->report;
    result->status = subject_run(&all->model, variant->context, variant->latest, variant->kernel_count, &result->error);
    return result->status == LUTHIER_OK;
}

/* Runs at least once. Gives the seconds per run, or a negative number after an error. */
static double run_for(const contest *all, const contender *variant, double seconds) {
    double start = now(), runs = 0;
    do {
        if (!run(all, variant)) return -1;
        runs++;
    } while (now() - start < seconds);
    return (now() - start) / runs;
}

/* Gives the seconds that it took. */
static double flush(const contest *all) {
    if (!all->private_cache_size && !all->shared_cache_size) return 0;
    double start = now();
    child_begins(0, "clearing the caches", FLUSH_ALLOWANCE);
    caches_displace_all(all->private_cache_size, all->shared_cache_size);
    return now() - start;
}

/* A kernel's turns in each sample, over all of the sample's runs. */
static double *turns_of(const contest *all, const contender *variant, size_t kernel) {
    return variant->kernel_samples + (variant->kernel_count + kernel) * all->capacity;
}

static bool take_sample(const contest *all, contender *variant, size_t sample) {
    double start = now(), number = (double)all->number;
    for (int64_t call = 0; call < all->number; call++) {
        start += flush(all);
        if (!run(all, variant)) return false;
        for (size_t index = 0; index < variant->kernel_count; index++) {
            variant->kernel_samples[index * all->capacity + sample] += variant->latest[index] / number;
            turns_of(all, variant, index)[sample] += (double)variant->turns[index];
        }
    }
    variant->samples[sample] = (now() - start) / number;
    return true;
}

static int ascending(const void *first, const void *second) {
    double left = *(const double *)first, right = *(const double *)second;
    return (left > right) - (left < right);
}

/* It sorts the values. */
static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* Keeps the first variant's outputs, and compares each later one's with them. */
static void compare_outputs(contest *all, const contender *variant) {
    if (variant == all->variants) all->first_outputs = child_allocate(all->model.output_count * sizeof(luthier_tensor));
    for (size_t index = 0; index < all->model.output_count; index++) {
        const luthier_tensor *output = &all->model.outputs[index];
        luthier_tensor *first = &all->first_outputs[index];
        if (!is_floating(output->dtype)) continue;
        size_t bytes = element_size(output->dtype); /* its buffer is made for the bounds, and may be far larger */
        for (int axis = 0; axis < output->rank; axis++) bytes *= (size_t)output->shape[axis];
        if (variant == all->variants) {
            first->data = memcpy(child_allocate(bytes), output->data, bytes);
            first->bytes = bytes;
        }
        size_t count = (first->bytes < bytes ? first->bytes : bytes) / element_size(output->dtype);
        double difference = relative_difference(output->data, first->data, output->dtype, count);
        if (difference > *variant->deviation) *variant->deviation = difference;
    }
}

/* Opens every variant and runs it. Gives the seconds that one run of each takes together, or a negative number. */
static double open_variants(contest *all) {
    double total = 0;
    for (contender *variant = all->variants; variant < all->variants + all->variant_count; variant++) {
        all->report->status = subject_open(&all->model, variant->name, &variant->context, &all->report->error);
        if (all->report->status != LUTHIER_OK) return -1;
        variant->latest = child_allocate(variant->kernel_count * sizeof(double));
        variant->turns = child_allocate(variant->kernel_count * sizeof(int64_t));
        if (all->report->counts_turns) all->model.table->count_turns(variant->context, variant->turns);
        variant->kernel_samples = calloc(2 * variant->kernel_count + 1, all->capacity * sizeof(double));
        if (!variant->kernel_samples) child_fails("there is no memory for the profile");
        double seconds = run_for(all, variant, 0);
        /* After one run each, so that all have drawn the same random numbers. */
        if (seconds >= 0 && all->variant_count > 1) compare_outputs(all, variant);
        if (seconds >= 0 && seconds < LONG_RUN_SECONDS) seconds = run_for(all, variant, SETTLING_SECONDS);
        if (seconds < 0) return -1;
        total += seconds;
    }
    return total;
}

static void hold_contest(void *argument) {
    contest *all = argument;
    subject_load(&all->model);
    all->report->counts_turns = all->model.table->size > offsetof(luthier_table, count_turns);
    double round_seconds = open_variants(all);
    if (round_seconds < 0) return;
    round_seconds += flush(all) * (double)all->variant_count;

    /* Very short runs are grouped, so that the samples last for the whole time. */
    double runs = all->seconds / round_seconds;
    if (all->number == 0) all->number = all->repeat || runs > 1e15 ? 1 : 1 + (int64_t)(2 * runs / MOST_SAMPLES);
    double per_turn = (all->repeat ? (double)all->repeat : runs / (double)all->number) / TURNS;
    size_t turn_length = per_turn < 1 ? 1 : per_turn < MOST_SAMPLES ? (size_t)per_turn : MOST_SAMPLES;
    bool settles = all->variant_count > 1 && round_seconds < LONG_RUN_SECONDS * (double)all->variant_count;

    size_t count = 0;
    double deadline = now() + all->seconds;
    while (count < all->capacity) {
        double start = now();
        size_t end = count + turn_length < all->capacity ? count + turn_length : all->capacity;
        for (contender *variant = all->variants; variant < all->variants + all->variant_count; variant++) {
            if (settles && run_for(all, variant, SETTLING_SECONDS) < 0) return;
            for (size_t sample = count; sample < end; sample++)
                if (!take_sample(all, variant, sample)) return;
        }
        count = end;
        if (!all->repeat && count >= FEWEST_SAMPLES && now() + (now() - start) / 2 > deadline) break;
    }
    for (contender *variant = all->variants; variant < all->variants + all->variant_count; variant++)
        for (size_t index = 0; index < variant->kernel_count; index++) {
            double *samples = variant->kernel_samples + index * all->capacity;
            variant->kernel_medians[index] = median(samples, count);
            variant->kernel_medians[variant->kernel_count + index] = samples[(count - 1) / 4];
            double turns = median(turns_of(all, variant, index), count);
            variant->kernel_medians[2 * variant->kernel_count + index] = turns / (double)all->number;
        }
    all->report->sample_count = count;
}

static void read_contest(request *incoming, contest *all) {
    read_subject(incoming, &all->model);
    all->variant_count = read_count(incoming);
    if (all->variant_count == 0) incoming->malformed = true;
    all->variants = request_allocate(incoming, all->variant_count, sizeof *all->variants);
    for (size_t index = 0; index < all->variant_count; index++) {
        all->variants[index].name = read_text(incoming);
        all->variants[index].kernel_count = (size_t)read_integer(incoming, 0, 1 << 20);
    }
    all->model.open_limit = read_real(incoming, 0);
    all->model.run_limit = read_real(incoming, 0);
    all->private_cache_size = (size_t)read_integer(incoming, 0, LARGEST_BUFFER / 2);
    all->shared_cache_size = (size_t)read_integer(incoming, 0, LARGEST_BUFFER / 2);
    all->seconds = read_real(incoming, 0);
    all->number = read_integer(incoming, 0, INT64_MAX);
    all->repeat = (size_t)read_integer(incoming, 0, MOST_REPEATS);
    all->capacity = all->repeat ? all->repeat : MOST_SAMPLES;
}

void answer_model(request *incoming) {
    contest all = {0};
    read_contest(incoming, &all);
    if (!request_complete(incoming)) return;
    size_t reals = 0;
    for (size_t index = 0; index < all.variant_count; index++)
        reals += 1 + all.capacity + 3 * all.variants[index].kernel_count;
    all.report = request_share(incoming, sizeof(report) + reals * sizeof(double), "for the samples");
    if (!all.report) return;
    double *next = (double *)(all.report + 1);
    for (contender *variant = all.variants; variant < all.variants + all.variant_count; variant++) {
        variant->deviation = next++;
        variant->samples = next;
        variant->kernel_medians = next + all.capacity;
        next += all.capacity + 3 * variant->kernel_count;
    }

    ending end = run_in_child(hold_contest, &all);
    if (end.verdict.failure == FAILURE_TIMEOUT && end.subject == SUBJECT_INFERENCE) {
        write_integer(STATUS_RUN_TIMEOUT);
        write_text(end.verdict.message);
        send_frame(FRAME_ANSWER);
    } else if (end.verdict.failure) {
        refuse("%s", end.verdict.message);
    } else {
        write_integer(all.report->status);
        write_text(all.report->error.message);
        for (contender *variant = all.variants; variant < all.variants + all.variant_count; variant++) {
            write_reals(variant->samples, all.report->sample_count);
            write_reals(variant->kernel_medians, variant->kernel_count);
            write_reals(variant->kernel_medians + variant->kernel_count, variant->kernel_count);
            write_real(*variant->deviation);
            size_t counted = all.report->counts_turns ? variant->kernel_count : 0;
            write_reals(variant->kernel_medians + 2 * variant->kernel_count, counted);
        }
        send_frame(FRAME_ANSWER);
    }
}
