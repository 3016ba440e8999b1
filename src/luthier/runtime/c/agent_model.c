/* Times whole inferences of a library's variants, in turns. */
#include "agent.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "luthier.h"

#define ALLOWANCE 600.0
#define FEWEST_SAMPLES 3
#define MOST_SAMPLES 20000
/* Turns that each variant gets, if the time allows. */
#define TURNS 12
/* A turn starts with untimed runs for this long, while the last variant's workers stop spinning and the caches
 * refill. A run that is far longer hardly notices either. */
#define SETTLING_SECONDS 1e-3
#define LONG_RUN_SECONDS 40e-3
#define MOST_RANK ((int64_t)(sizeof(luthier_tensor){0}.shape / sizeof(int64_t)))

/* Shared with the child. */
typedef struct {
    int status;
    luthier_error error;
    size_t sample_count;
} report;

typedef struct {
    const char *name; /* empty for the default */
    size_t kernel_count;
    double *samples;        /* shared */
    double *kernel_medians; /* shared; the lower quartiles follow */
    double *deviation;      /* shared; of its outputs from the first variant's */
    luthier_context *context;
    double *kernel_samples; /* by kernel, then by sample */
    double *latest;         /* of the last run, by kernel */
} contender;

typedef struct {
    const char *path;
    contender *variants;
    luthier_tensor *inputs, *outputs, *first_outputs;
    size_t variant_count, input_count, output_count;
    int threads;
    double seconds;
    int64_t number;
    size_t repeat, capacity;
    report *report;
    const luthier_table *table;
} contest;

static void *allocate(size_t size) {
    buffer memory;
    if (!buffer_create(&memory, size)) child_fails("there is no memory for %zu bytes", size);
    return memory.data;
}

static void prepare_tensors(contest *all) {
    for (luthier_tensor *input = all->inputs; input < all->inputs + all->input_count; input++)
        input->data = memcpy(allocate(input->bytes), input->data, input->bytes);
    const luthier_tensor *largest = all->table->outputs(&all->output_count);
    all->outputs = allocate(all->output_count * sizeof *all->outputs);
    for (size_t index = 0; index < all->output_count; index++) {
        all->outputs[index] = largest[index];
        all->outputs[index].data = allocate(largest[index].bytes);
    }
}

static bool run(const contest *all, const contender *variant) {
    report *result = all->report;
    child_begins(0, "an inference", ALLOWANCE);
    if (variant->kernel_count)
        result->status = all->table->profile(variant->context, all->inputs, all->input_count, all->outputs,
                                             all->output_count, variant->latest, variant->kernel_count, &result->error);
    else
        result->status = all->table->run(variant->context, all->inputs, all->input_count, all->outputs,
                                         all->output_count, &result->error);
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

static bool take_sample(const contest *all, contender *variant, size_t sample) {
    double start = now(), number = (double)all->number;
    for (int64_t call = 0; call < all->number; call++) {
        if (!run(all, variant)) return false;
        for (size_t index = 0; index < variant->kernel_count; index++)
            variant->kernel_samples[index * all->capacity + sample] += variant->latest[index] / number;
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
    if (variant == all->variants) all->first_outputs = allocate(all->output_count * sizeof *all->outputs);
    for (size_t index = 0; index < all->output_count; index++) {
        const luthier_tensor *output = &all->outputs[index];
        luthier_tensor *first = &all->first_outputs[index];
        if (!is_floating(output->dtype)) continue;
        if (variant == all->variants) {
            first->data = memcpy(allocate(output->bytes), output->data, output->bytes);
            first->bytes = output->bytes;
        }
        size_t count = (first->bytes < output->bytes ? first->bytes : output->bytes) / element_size(output->dtype);
        double difference = relative_difference(output->data, first->data, output->dtype, count);
        if (difference > *variant->deviation) *variant->deviation = difference;
    }
}

/* Opens every variant and runs it. Gives the seconds that one run of each takes together, or a negative number. */
static double open_variants(contest *all) {
    double total = 0;
    for (contender *variant = all->variants; variant < all->variants + all->variant_count; variant++) {
        luthier_options options = {.size = sizeof options, .threads = all->threads};
        if (*variant->name) options.variant = variant->name;
        child_begins(0, "opening the model", ALLOWANCE);
        all->report->status = all->table->open(&options, &variant->context, &all->report->error);
        if (all->report->status != LUTHIER_OK) return -1;
        variant->latest = allocate(variant->kernel_count * sizeof(double));
        variant->kernel_samples = calloc(variant->kernel_count + 1, all->capacity * sizeof(double));
        if (!variant->kernel_samples) child_fails("there is no memory for the profile");
        double seconds = run_for(all, variant, 0);
        if (seconds >= 0 && seconds < LONG_RUN_SECONDS) seconds = run_for(all, variant, SETTLING_SECONDS);
        if (seconds < 0) return -1;
        if (all->variant_count > 1) compare_outputs(all, variant);
        total += seconds;
    }
    return total;
}

static void hold_contest(void *argument) {
    contest *all = argument;
    void *library = dlopen(all->path, RTLD_NOW);
    if (!library) child_fails("the library does not load: %s", dlerror());
    all->table = dlsym(library, LUTHIER_TABLE_SYMBOL);
    if (!all->table) child_fails("the library was not built by Luthier");
    prepare_tensors(all);
    double round_seconds = open_variants(all);
    if (round_seconds < 0) return;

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
        }
    all->report->sample_count = count;
}

static void read_tensor(request *incoming, luthier_tensor *tensor) {
    tensor->name = read_text(incoming);
    tensor->dtype = (int32_t)read_integer(incoming, 0, 255);
    tensor->rank = (int32_t)read_integer(incoming, 0, MOST_RANK);
    for (int axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = read_integer(incoming, 0, INT64_MAX);
    span contents = read_bytes(incoming);
    tensor->data = (void *)contents.data;
    tensor->bytes = contents.size;
}

static void read_contest(request *incoming, contest *all) {
    all->path = read_text(incoming);
    all->variant_count = read_count(incoming);
    if (all->variant_count == 0) incoming->malformed = true;
    all->variants = request_allocate(incoming, all->variant_count, sizeof *all->variants);
    for (size_t index = 0; index < all->variant_count; index++) {
        all->variants[index].name = read_text(incoming);
        all->variants[index].kernel_count = (size_t)read_integer(incoming, 0, 1 << 20);
    }
    all->input_count = read_count(incoming);
    all->inputs = request_allocate(incoming, all->input_count, sizeof *all->inputs);
    for (size_t index = 0; index < all->input_count; index++) read_tensor(incoming, &all->inputs[index]);
    all->threads = (int)read_integer(incoming, 0, MOST_THREADS);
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
        reals += 1 + all.capacity + 2 * all.variants[index].kernel_count;
    buffer shared;
    if (!buffer_create_shared(&shared, sizeof(report) + reals * sizeof(double))) {
        refuse("there is no memory for the samples");
        return;
    }
    all.report = (report *)shared.data;
    double *next = (double *)(all.report + 1);
    for (contender *variant = all.variants; variant < all.variants + all.variant_count; variant++) {
        variant->deviation = next++;
        variant->samples = next;
        variant->kernel_medians = next + all.capacity;
        next += all.capacity + 2 * variant->kernel_count;
    }

    ending end = run_in_child(hold_contest, &all);
    if (end.verdict.failure) {
        refuse("%s", end.verdict.message);
    } else {
        write_integer(all.report->status);
        write_text(all.report->error.message);
        for (contender *variant = all.variants; variant < all.variants + all.variant_count; variant++) {
            write_reals(variant->samples, all.report->sample_count);
            write_reals(variant->kernel_medians, variant->kernel_count);
            write_reals(variant->kernel_medians + variant->kernel_count, variant->kernel_count);
            write_real(*variant->deviation);
        }
        send_frame(FRAME_ANSWER);
    }
    buffer_release(&shared);
}
