/* A model as constant tables, which library/tables.py writes and the runtime reads. Private to one library. */
#pragma once

#include "gpu.h"
#include "luthier.h"
#include "pool.h"

/* What an address is relative to. The model's inputs follow, then its outputs, then the blocks on a GPU. */
enum { LUTHIER_ARENA, LUTHIER_PACKED, LUTHIER_WEIGHTS, LUTHIER_STREAM, LUTHIER_FIRST_TENSOR };

typedef struct {
    size_t base, offset;
} luthier_address;

/* `a`, `b` and `c` are a step's first addresses. */
typedef enum {
    LUTHIER_CALL,            /* `function` on `amount` items */
    LUTHIER_COPY,            /* `amount` bytes from a to b */
    LUTHIER_STACK,           /* `amount` bytes from a to the slot of b that the int64 at c numbers */
    LUTHIER_RELEASE,         /* the pages of `amount` bytes of weights at a */
    LUTHIER_JUMP,            /* to step `amount` */
    LUTHIER_JUMP_UNLESS,     /* the bool at a holds */
    LUTHIER_JUMP_IF_REACHED, /* the int64 at a has reached the one at b */
    LUTHIER_INCREMENT,       /* the int64 at a */
    LUTHIER_CLEAR,           /* `amount` bytes at a */
    LUTHIER_CHECK,           /* fails with the step's one error if `amount` is negative */
    LUTHIER_DISPATCH,        /* `amount` work-groups on the GPU */
    LUTHIER_GPU_COPY,        /* as LUTHIER_COPY, with a or b or both on the GPU */
    LUTHIER_GPU_STACK,       /* as LUTHIER_STACK, likewise */
} luthier_operation;

typedef struct {
    size_t function, address_count;
    int32_t first_error; /* its place among the variant's errors, or -1 if it reports none */
} luthier_dispatch;

typedef struct {
    luthier_operation operation;
    bool alternates; /* a call that goes backwards in a loop's odd turns */
    bool is_undo;    /* it restores what the step before overwrote, and runs only if the routine then fails */
    uint16_t result; /* if it completes its kernel's result: which of its addresses that is, from 1 */
    size_t first_address;
    int64_t amount;
    const int64_t *formula; /* if not NULL, it gives the amount: see core/sizes.c */
    union {
        luthier_kernel function;
        const luthier_dispatch *dispatch;
    };
    int32_t kernel; /* that a profile charges, or -1 */
    int32_t error_count;
    const char *const *errors;
} luthier_step;

typedef struct {
    const luthier_step *steps;
    size_t step_count;
    const luthier_address *addresses;
    size_t address_count;
} luthier_routine;
/* A number that a run takes from an input's shape or from data. A table of their values starts the arena. */
typedef struct {
    const char *name;
    int64_t low, high, usual;
} luthier_size;

/* An extent that varies. `tensor` counts the inputs and then the outputs. An input's formula is one size. */
typedef struct {
    size_t tensor, axis;
    const int64_t *formula;
    bool is_by_data;
} luthier_open_extent;

typedef struct {
    const int64_t *condition; /* holds where it is not negative */
    const char *message;
} luthier_check;

/* The runs in which a switch, an input of one boolean, has this value. The plans of one side are together. */
typedef struct {
    size_t input;
    bool value;
    const bool *ignores; /* for each input: whether only the other side reads it, so that it may have any shape */
} luthier_side;

typedef struct {
    const luthier_tensor *inputs, *outputs; /* with their largest shapes */
    luthier_routine routine;
    const luthier_size *sizes;
    const luthier_open_extent *open_extents; /* in order */
    const luthier_check *checks;
    size_t size_count, open_extent_count, check_count;
    const int64_t *class_limit; /* NULL, or a formula that is negative where a later plan is faster */
    const luthier_side *side;   /* NULL if the model has no switch */
    const bool *swaps;          /* for each state, whether the plan writes it to the spare buffer, and not in place */
} luthier_plan;

typedef struct {
    const char *symbol;
    size_t threads; /* in a work-group */
    bool is_cooperative;
} luthier_gpu_function;

/* One allocation on a GPU. With a width in texels, it is an image. */
typedef struct {
    size_t size, width;
} luthier_gpu_block;

/* The rest of the runtime reaches GPU code only through this, so a library with no GPU variant links none of it. */
extern const struct luthier_engine luthier_gpu_engine;

typedef struct {
    const struct luthier_engine *engine;
    const luthier_gpu_driver *driver;
    const luthier_gpu_module *modules;
    size_t module_count;
    const luthier_gpu_function *functions;
    size_t function_count;
    const luthier_gpu_block *blocks;
    size_t block_count;
    const char *const *errors;
    size_t error_count;
    luthier_routine upload; /* of the weights. Its LUTHIER_PACKED is `staging_size` bytes that are freed afterwards */
    size_t staging_size;
    size_t shared_bytes; /* the most local memory that a function uses */
    int32_t architecture;
} luthier_gpu_needs;

/* `Core` in library/program.py. */
typedef struct {
    const char *brand;
    int32_t design, megahertz;
} luthier_kind;

typedef struct {
    const char *name;
    const char *const *features;
    size_t feature_count;
    const luthier_kind *kinds; /* if any, it is for the devices whose cores in use include them all */
    size_t kind_count;
    int32_t threads; /* that it was planned for */
    const luthier_plan *plans;
    size_t plan_count;
    luthier_routine prepare;
    size_t packed_size;
    size_t touched_size; /* of the arena, at open. Pages that only large sizes need stay unused until then */
    size_t arena_size, scratch_size, address_count, kernel_count; /* the most that any of its routines needs */
    const luthier_gpu_needs *gpu;                                 /* NULL if it runs on the processor alone */
} luthier_variant;

/* An input and an output that stay in the context. */
typedef struct {
    luthier_tensor largest; /* with the input's name */
    size_t element_size;
    uint32_t growing_axes;       /* a bit for each */
    size_t offset, spare_offset; /* of its two buffers. They are one if no plan swaps them */
} luthier_state;

typedef struct {
    const luthier_tensor *inputs, *outputs; /* with their largest shapes */
    size_t input_count, output_count;
    const luthier_state *states; /* here and in each plan, they are the last of the inputs and of the outputs */
    size_t state_count, state_size;
    const char *const *folded_inputs;
    size_t folded_input_count;
    const luthier_variant *variants;
    size_t variant_count;
    const char *weights;
    size_t weights_size;
    /* If not NULL, the weights are in a file of this name with this fingerprint, and only `prepare` reads them. */
    const char *weights_name;
    uint8_t fingerprint[32];
    const char *description;
    uint64_t identity; /* changes with the plans and their kernels, but not with the weights' values */
} luthier_program;

extern const luthier_program luthier_this_program;
extern const luthier_table luthier_function_table;
