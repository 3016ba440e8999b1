/* What the files of this folder offer each other. */
#pragma once

#include "runtime.h"

static const luthier_program *const program = &luthier_this_program;

#define EACH_VARIANT(name) \
    for (const luthier_variant *name = program->variants; name < program->variants + program->variant_count; name++)

/* How many inputs and outputs the caller sees. */
static inline size_t count_fed(void) { return program->input_count - program->state_count; }
static inline size_t count_returned(void) { return program->output_count - program->state_count; }

/* options.c */

/* Fills `options` from any version of them, or from NULL, and from the environment. */
int luthier_read_options(const luthier_options *given, luthier_options *options, luthier_error *error);

/* choice.c */

void luthier_survey(const luthier_options *options, luthier_setting *setting);
/* Adds to `error` each feature that is missing. */
bool luthier_runs_on(const luthier_variant *variant, const luthier_setting *setting, luthier_error *error);
/* How far the threads that it was planned for are from the setting's. */
int32_t luthier_thread_gap(const luthier_variant *variant, const luthier_setting *setting);
/* The choice once the GPU variant `failed`, unless that is NULL, and those before it would not open. NULL if there is
 * none. `name` is a variant's, or what comes before the '@' in several, or NULL for any. */
const luthier_variant *luthier_next_variant(const char *name, const luthier_setting *setting,
                                            const luthier_variant *failed);
/* Says why there is no choice, and returns the status. */
int luthier_refuse_variant(const char *name, const luthier_setting *setting, luthier_error *error);

/* weights.c */

typedef struct {
    const char *data;
    uint64_t checksum; /* 0 for the library's own */
    bool may_release;  /* their pages come back from a file if they are dropped */
    const char *file;  /* the mapping that holds them, if any */
    size_t file_size;
    char *copy; /* of the caller's memory, if that is not aligned */
} luthier_weights;

/* Finds the weights, and checks that they are whole and fit. On failure there is nothing to close. */
int luthier_open_weights(const luthier_options *options, luthier_weights *weights, luthier_error *error);
/* Runs a routine that reads the weights and writes `size` bytes at `packed`, which is NULL if there was no memory. */
int luthier_pack_weights(luthier_weights *weights, luthier_machine machine, const luthier_routine *routine,
                         char *packed, size_t size, luthier_error *error);
void luthier_close_weights(luthier_weights *weights);

/* packing.c */

/* Packed weights: made by the first context with a variant and some weights, and freed by the last. */
typedef struct luthier_packed {
    struct luthier_packed *_Atomic next;
    const luthier_variant *variant;
    uint64_t checksum; /* of the weights that it was made from */
    char *memory;
    size_t users;
} luthier_packed;

/* `packed` stays NULL on failure. */
int luthier_acquire_packed(const luthier_variant *variant, luthier_weights *weights, const luthier_machine *machine,
                           luthier_packed **packed, luthier_error *error);
void luthier_release_packed(luthier_packed *packed);

/* tensors.c */

typedef struct {
    const luthier_tensor *inputs;
    size_t input_count;
    luthier_tensor *outputs;
    size_t output_count;
    bool has_switch_data; /* although the other inputs may have none */
    bool is_on_stream;    /* and so the tensors are in a CUDA device's memory */
    void *stream;
} luthier_request;

/* Finds the plan for the inputs' shapes, and writes the outputs' types and shapes. With `has_data` it also checks the
 * buffers and points the machine at them, and without it writes the outputs' bytes. NULL if the request is wrong. */
const luthier_plan *luthier_bind(luthier_context *context, const luthier_request *request, bool has_data,
                                 luthier_error *error);
/* Gives the caller's outputs the types and shapes in `context->shaped`. */
void luthier_report_shapes(const luthier_context *context, const luthier_request *request, bool with_bytes);

/* sizes.c */

/* The plan for the inputs in `context->matched`, whose sizes it enters in the table. NULL if there is none.
 * `side` is the value of the switch, if the model has one. */
const luthier_plan *luthier_find_plan(const luthier_context *context, bool side, luthier_error *error);
int64_t luthier_work_out(const int64_t *formula, const luthier_machine *machine);
/* Fills `context->shaped`. Before the run, an extent that data decides is its bound. */
void luthier_shape_tensors(luthier_context *context, const luthier_plan *plan, bool has_run);

/* state.c */

/* After a reset, the extent of an axis that does not grow: the first run decides it. */
enum { LUTHIER_FREE_EXTENT = -1 };

typedef struct {
    luthier_tensor tensor; /* the next run's input */
    char *spare;           /* where a plan writes the output, unless it works in place */
} luthier_kept;

int luthier_open_state(luthier_context *context, luthier_error *error);
void luthier_close_state(luthier_context *context);
void luthier_reset_state(luthier_context *context);
/* See `hold` in luthier.h. */
int luthier_hold_state(luthier_context *context, const luthier_tensor *tensors, luthier_error *error);
/* Points the machine at the state, once `context->shaped` is filled. */
int luthier_begin_state(luthier_context *context, luthier_error *error);
/* Makes the outputs of a run that has succeeded the inputs of the next. */
void luthier_advance_state(luthier_context *context, const luthier_plan *plan);

/* context.c */

/* What random operators draw from: `STREAM` in graph/nodes.py. */
typedef struct {
    uint64_t seed, runs; /* a run counts once it has succeeded */
} luthier_stream;

/* One variant, with the threads and the memory to run it. */
struct luthier_context {
    const luthier_variant *variant;
    int32_t threads;
    luthier_machine machine;
    luthier_packed *packed;
    const luthier_tensor **matched; /* the caller's inputs and outputs, in the model's order */
    luthier_tensor *shaped;         /* the model's, at the sizes of this run */
    luthier_stream stream;
    luthier_kept *kept; /* for each state */
    char *state_memory;
    bool is_fresh, is_held; /* no run has advanced the state since the last reset; none will until the next */
};

/* The context does not depend on `weights` afterwards. On failure it is NULL. */
int luthier_open_context(const luthier_variant *variant, const luthier_setting *setting, luthier_weights *weights,
                         luthier_context **context, luthier_error *error);
/* Opens the variant that `name` chooses, which must exist. If that is for a GPU and fails, opens the next. */
int luthier_open_usual(const char *name, const luthier_setting *setting, luthier_weights *weights,
                       luthier_context **context, luthier_error *error);
int luthier_run_context(luthier_context *context, const luthier_request *request, double *seconds, size_t capacity,
                        luthier_error *error);
void luthier_close_context(luthier_context *context);

/* calibration_file.c */

typedef struct {
    uint64_t key;     /* stands for the library and the setting */
    uint64_t budget;  /* the milliseconds that proved too few to time every variant, or UINT64_MAX */
    uint64_t variant; /* its place in the library */
} luthier_verdict;

uint64_t luthier_calibration_key(const luthier_setting *setting);
/* Fills in the verdict that has this key, if there is one. */
bool luthier_recall_verdict(const luthier_options *options, luthier_verdict *verdict);
void luthier_record_verdict(const luthier_options *options, const luthier_verdict *verdict);

/* calibration.c */

/* Opens the variant that the options' file remembers, or else the fastest that their budget finds.
 * This fails only where an open without calibration would. */
int luthier_open_fastest(const luthier_setting *setting, luthier_weights *weights, const luthier_options *options,
                         luthier_context **context, luthier_error *error);
