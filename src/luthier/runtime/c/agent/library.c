/* Receiving, opening and running a whole library. */
#include "agent.h"

#define ALLOWANCE 600.0
#define MOST_RANK ((int64_t)(sizeof(luthier_tensor){0}.shape / sizeof(int64_t)))

/* The weights, which all the libraries of a model share, so that they cross the cable once. */
static struct {
    uint8_t *payload;
    span bytes;
} kept;

void answer_keep(request *incoming) {
    span bytes = read_bytes(incoming);
    if (!request_complete(incoming)) return;
    free(kept.payload);
    kept.payload = incoming->payload;
    kept.bytes = bytes;
    incoming->payload = NULL;
    send_frame(FRAME_ANSWER);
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

void read_subject(request *incoming, subject *model) {
    model->path = read_text(incoming);
    model->parts[0] = read_bytes(incoming);
    model->parts[1] = kept.bytes;
    model->parts[2] = read_bytes(incoming);
    /* A head with no tail is a whole library, and what was kept is its weights file. */
    if (model->parts[0].size && !model->parts[2].size) {
        model->weights = kept.bytes;
        model->parts[1].size = 0;
    }
    model->threads = (int)read_integer(incoming, 0, LUTHIER_MOST_THREADS);
    model->gpu = (int)read_integer(incoming, 0, INT32_MAX);
    model->input_count = read_count(incoming);
    model->inputs = request_allocate(incoming, model->input_count, sizeof *model->inputs);
    for (size_t index = 0; index < model->input_count; index++) read_tensor(incoming, &model->inputs[index]);
}

void *child_allocate(size_t size) {
    buffer memory;
    if (!buffer_create(&memory, size)) child_fails("there is no memory for %zu bytes", size);
    return memory.data;
}

/* A library from before state has a shorter table. */
static size_t count_states(const luthier_table *table) {
    return table->size > offsetof(luthier_table, hold) ? table->state_count() : 0;
}

void subject_load(subject *model) {
    void *library = *model->path ? dlopen(model->path, RTLD_NOW) : child_load(model->parts, 3);
    if (!library) child_fails("the library does not load: %s", dlerror());
    model->table = dlsym(library, LUTHIER_TABLE_SYMBOL);
    if (!model->table) child_fails("the library was not built by Luthier");
    for (luthier_tensor *input = model->inputs; input < model->inputs + model->input_count; input++)
        input->data = memcpy(child_allocate(input->bytes), input->data, input->bytes);
    size_t fed, states = count_states(model->table);
    model->table->inputs(&fed);
    if (states && model->input_count == fed + states) {
        model->state = model->inputs + fed;
        model->input_count = fed;
    }
    const luthier_tensor *largest = model->table->outputs(&model->output_count);
    model->outputs = child_allocate(model->output_count * sizeof *model->outputs);
    for (size_t index = 0; index < model->output_count; index++) {
        model->outputs[index] = largest[index];
        model->outputs[index].data = child_allocate(largest[index].bytes);
    }
}

int subject_open(const subject *model, const char *variant, luthier_context **context, luthier_error *error) {
    luthier_options options = {.size = sizeof options, .threads = model->threads, .variant = *variant ? variant : NULL};
    options.cores = LUTHIER_CORES_ALL; /* the agent keeps to the chosen ones already */
    options.gpu = model->gpu;
    options.seed = model->seed;
    options.weights_data = model->weights.data;
    options.weights_size = model->weights.size;
    child_begins(SUBJECT_OPENING, "opening the model", model->open_limit ? model->open_limit : ALLOWANCE);
    int status = model->table->open(&options, context, error);
    /* Every run then does the same work, and no cache fills up. */
    return status == LUTHIER_OK && count_states(model->table) ? model->table->hold(*context, model->state, error) : status;
}

int subject_run(const subject *model, luthier_context *context, double *seconds, size_t count, luthier_error *error) {
    child_begins(SUBJECT_INFERENCE, "an inference", model->run_limit ? model->run_limit : ALLOWANCE);
    return model->table->profile(context, model->inputs, model->input_count, model->outputs, model->output_count,
                                 seconds, count, error);
}

/* One inference, whose outputs go back to the client */

/* Shared with the child. The outputs' bytes follow their descriptions. */
typedef struct {
    int status;
    luthier_error error;
    luthier_tensor outputs[];
} report;

typedef struct {
    subject model;
    const char *variant;
    size_t output_count, room; /* bytes, for all outputs at their largest */
    report *report;
} inference;

static void infer(void *argument) {
    inference *job = argument;
    report *result = job->report;
    luthier_context *context;
    subject_load(&job->model);
    if (job->model.output_count != job->output_count) child_fails("the library does not match its description");
    result->status = subject_open(&job->model, job->variant, &context, &result->error);
    if (result->status == LUTHIER_OK) result->status = subject_run(&job->model, context, NULL, 0, &result->error);
    uint8_t *next = (uint8_t *)(result->outputs + job->output_count), *end = next + job->room;
    for (size_t index = 0; index < job->output_count && result->status == LUTHIER_OK; index++) {
        luthier_tensor output = job->model.outputs[index];
        output.bytes = element_size(output.dtype);
        for (int axis = 0; axis < output.rank; axis++) output.bytes *= (size_t)output.shape[axis];
        if (output.bytes > (size_t)(end - next)) child_fails("the library does not match its description");
        output.data = memcpy(next, output.data, output.bytes);
        result->outputs[index] = output;
        next += output.bytes;
    }
}

void answer_run(request *incoming) {
    inference job = {0};
    read_subject(incoming, &job.model);
    job.variant = read_text(incoming);
    job.output_count = (size_t)read_integer(incoming, 0, 1 << 20);
    job.room = (size_t)read_integer(incoming, 0, LARGEST_BUFFER);
    job.model.seed = (uint64_t)read_integer(incoming, INT64_MIN, INT64_MAX);
    if (!request_complete(incoming)) return;
    size_t size = sizeof(report) + job.output_count * sizeof(luthier_tensor) + job.room;
    job.report = request_share(incoming, size, "for the outputs");
    if (!job.report || !run_or_refuse(infer, &job)) return;
    write_integer(job.report->status);
    write_text(job.report->error.message);
    for (size_t index = 0; index < job.output_count; index++) {
        const luthier_tensor *output = &job.report->outputs[index];
        write_integer(output->rank);
        for (int axis = 0; axis < output->rank; axis++) write_integer(output->shape[axis]);
        write_bytes((span){output->data, output->bytes});
    }
    send_frame(FRAME_ANSWER);
}
