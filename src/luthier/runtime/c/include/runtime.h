/* What core/ and gpu/ share: the setting of a context, and the running of routines. */
#pragma once

#include "cores.h"
#include "error.h"
#include "files.h"
#include "program.h"

#define NO_CONTEXT_MEMORY(error) luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for a context")

/* What a context will run on. */
typedef struct {
    uint64_t features;
    luthier_cores cores;
    luthier_kinds kinds; /* left empty if nothing depends on them */
    int32_t threads;
    int32_t gpu;           /* the device's number */
    const char *cache_dir; /* or NULL */
} luthier_setting;

typedef struct luthier_session luthier_session;

/* What routines run with. */
typedef struct {
    luthier_pool *pool;
    char **bases;    /* by an address's `base` */
    void **pointers; /* room for any routine's addresses */
    bool may_release; /* the pages of the weights come back from a file if they are dropped */
    int64_t deadline; /* if not 0, no step starts once system_nanoseconds has passed it */
    int (*should_stop)(void); /* see `watch` in luthier.h */
    int64_t *turns;           /* see `count_turns` there */
    luthier_observer observer; /* and `observe` */
    const struct luthier_engine *engine; /* both NULL without a GPU */
    luthier_session *session;
} luthier_machine;

/* What a routine ends with at its deadline. Only calibration sets one, so no caller sees this. */
enum { LUTHIER_LATE = -1 };

/* Runs a plan's steps, or those that pack weights. Adds each call's time to `seconds[kernel]`, below `capacity`. */
int luthier_execute(const luthier_machine *machine, const luthier_routine *routine, double *seconds, size_t capacity,
                    luthier_error *error);

/* Runs a variant on a GPU. gpu/session.c supplies it. */
typedef struct luthier_engine {
    /* Whether the device is there and has the limits that the variant needs. Builds nothing. */
    bool (*fits)(const luthier_variant *variant, const luthier_setting *setting);
    /* Builds the kernels and allocates the blocks. On failure there is nothing to close. */
    int (*open)(const luthier_variant *variant, const luthier_setting *setting, luthier_session **session,
                luthier_error *error);
    void (*close)(luthier_session *session);
    /* Until `end`, work goes to the caller's stream, and the caller's tensors are on the device. Only for CUDA. */
    int (*borrow)(luthier_session *session, void *stream, luthier_error *error);
    /* Reads the first byte of such an input. */
    int (*peek)(luthier_session *session, size_t input, const void *data, uint8_t *value, luthier_error *error);
    /* These enclose a run. `shaped` has its inputs and outputs, whose `bases` may be changed to copies on the host. */
    int (*begin)(luthier_session *session, const luthier_plan *plan, const luthier_tensor *shaped, char **bases,
                 luthier_error *error);
    int (*end)(luthier_session *session, const luthier_tensor *shaped, int status, luthier_error *error);
    /* `pointers` holds those of the step's `addresses` that are on the host. `seconds` may be NULL. */
    int (*perform)(luthier_session *session, const luthier_step *step, const luthier_address *addresses,
                   void *const *pointers, double *seconds, luthier_error *error);
    /* Before a step of the host's: sets the GPU to work, and waits for any data that are on their way from it. */
    int (*settle)(luthier_session *session, luthier_error *error);
    /* Ends a routine that has got as far as `status`, and gives its final one. The GPU is idle afterwards, unless a
     * run on the caller's stream has succeeded so far. */
    int (*conclude)(luthier_session *session, int status, luthier_error *error);
    /* Waits until the GPU is idle, and reports any error that its kernels have found. */
    int (*wait)(luthier_session *session, luthier_error *error);
    /* Each state has two blocks on the GPU. These fill the start of the current one, and exchange the two. */
    int (*set_state)(luthier_session *session, size_t state, const void *data, size_t size, luthier_error *error);
    void (*swap_state)(luthier_session *session, size_t state);
    uint64_t (*graph_launches)(const luthier_session *session);
} luthier_engine;
