/* The table of functions that every library exports under one name, for callers that do not know its prefix. */
#ifndef LUTHIER_H
#define LUTHIER_H

#include "luthier_types.h"

#define LUTHIER_TABLE_SYMBOL "luthier_function_table"
#define LUTHIER_TABLE_VERSION 1

/* What the functions return. */
enum {
    LUTHIER_OK = 0,
    LUTHIER_BAD_ARGUMENT = 1,
    LUTHIER_UNSUPPORTED_CPU = 2,
    LUTHIER_NO_RESOURCES = 3,
    LUTHIER_BAD_DATA = 4, /* a kernel refused its input's values, such as an index out of range */
    LUTHIER_BAD_WEIGHTS = 5,
    LUTHIER_NO_GPU = 6,     /* no driver, no such device, or one that the kernels do not fit */
    LUTHIER_GPU_FAILED = 7, /* the driver could not build or run them */
    LUTHIER_STOPPED = 8,    /* by the function given to `watch` */
};

typedef struct luthier_context luthier_context;

/* May set `copy` to room for the first `bytes` of the buffer that holds the kernel's result. `sizes` has the values of
 * the plan's dims. */
typedef void (*luthier_observer)(int32_t kernel, const int64_t *sizes, size_t *bytes, void **copy);

/* A later version only adds fields at the end. */
typedef struct {
    uint32_t version;
    uint32_t size;

    /* The prefixed functions of the library's own header. */
    const luthier_tensor *(*inputs)(size_t *count);
    const luthier_tensor *(*outputs)(size_t *count);
    const char *(*describe)(void);
    int (*open)(const luthier_options *options, luthier_context **context, luthier_error *error);
    int (*run)(luthier_context *context, const luthier_tensor *inputs, size_t input_count, luthier_tensor *outputs,
               size_t output_count, luthier_error *error);
    void (*close)(luthier_context *context);

    /* A run that also sets `seconds[k]` to the time in the plan's k-th kernel, for k below `capacity`. */
    int (*profile)(luthier_context *context, const luthier_tensor *inputs, size_t input_count, luthier_tensor *outputs,
                   size_t output_count, double *seconds, size_t capacity, luthier_error *error);
    /* The most kernels in any plan of the context's variant. */
    size_t (*kernel_count)(const luthier_context *context);
    const char *(*variant)(const luthier_context *context);
    int32_t (*threads)(const luthier_context *context);
    /* The variant that `open` would choose by default, or NULL if none can run here. Builds no GPU kernels. */
    const char *(*selected)(void);
    /* From now on a run calls `should_stop` between kernels, on the caller's thread and about 20 times a second, and
     * ends if that is not 0. NULL turns this off. */
    void (*watch)(luthier_context *context, int (*should_stop)(void));
    /* As the prefixed function. Unless `plan` is NULL, it gets the number of the plan that a run would take. */
    int (*output_shapes)(luthier_context *context, const luthier_tensor *inputs, size_t input_count,
                         luthier_tensor *outputs, size_t output_count, size_t *plan, luthier_error *error);
    void (*reset)(luthier_context *context);
    /* How many pairs of an input and an output stay in a context. */
    size_t (*state_count)(void);
    /* For timing: until `reset`, runs do all their work but do not advance the state. Unless `state` is NULL, it has a
     * tensor for each pair, in the description's order, which the state first becomes. */
    int (*hold)(luthier_context *context, const luthier_tensor *state, luthier_error *error);
    /* From now on `profile` also sets `turns[k]`, for k below its `capacity`, to how often the k-th kernel ran: many
     * times in a loop, and never in a branch that was not taken. NULL turns this off. */
    void (*count_turns)(luthier_context *context, int64_t *turns);
    /* As the prefixed functions. */
    int (*run_on_stream)(luthier_context *context, const luthier_tensor *inputs, size_t input_count,
                         luthier_tensor *outputs, size_t output_count, void *stream, luthier_error *error);
    int (*synchronize)(luthier_context *context, luthier_error *error);
    /* How many CUDA graphs the context has launched. Where the driver refuses one, its steps go one by one. */
    uint64_t (*graph_launches)(const luthier_context *context);
    /* From now on a run offers `observer` each kernel's result, on the caller's thread. NULL turns this off. */
    void (*observe)(luthier_context *context, luthier_observer observer);
} luthier_table;

#endif
