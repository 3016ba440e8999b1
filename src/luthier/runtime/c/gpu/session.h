/* What the session files share. */
#pragma once

#include "runtime.h"

typedef struct {
    luthier_gpu_kernel *kernel;
    size_t most_threads;
} built_function;

/* An input or an output, in a run on the caller's stream. */
typedef struct {
    enum { ON_HOST, ON_DEVICE, MIRRORED } place; /* a mirror stands in for it where the host reads or writes it */
    char *data, *mirror;
} caller_tensor;

struct luthier_session {
    const luthier_gpu_needs *needs;
    luthier_gpu *gpu;
    luthier_gpu_program *program;
    built_function *functions;
    luthier_gpu_memory **blocks;
    luthier_gpu_argument *arguments; /* room for any dispatch's */
    luthier_gpu_memory *status;      /* an int32: 0, or one more than the place of an error among the variant's */
    caller_tensor *tensors;          /* the inputs, and then the outputs */
    bool may_have_failed;            /* a kernel that can set the status has been queued since it was last read */
    bool has_earlier_runs;           /* and not only by the latest run */
    bool is_fetching;                /* data are on their way to the host */
    bool is_on_stream;               /* of the caller */
    bool has_fixed_transfers;        /* every run of this plan makes the same, so that they can be part of a graph */
};

static inline size_t count_tensors(void) {
    return luthier_this_program.input_count + luthier_this_program.output_count;
}

/* session_steps.c */

/* Starts a download, whose data are there after luthier_session_wait. */
int luthier_session_fetch(luthier_session *session, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                          luthier_error *error);
int luthier_session_perform(luthier_session *session, const luthier_step *step, const luthier_address *addresses,
                            void *const *pointers, double *seconds, luthier_error *error);
int luthier_session_settle(luthier_session *session, luthier_error *error);
int luthier_session_wait(luthier_session *session, luthier_error *error);
int luthier_session_conclude(luthier_session *session, int status, luthier_error *error);

/* session_runs.c */

int luthier_session_borrow(luthier_session *session, void *stream, luthier_error *error);
int luthier_session_peek(luthier_session *session, size_t input, const void *data, uint8_t *value,
                         luthier_error *error);
int luthier_session_begin(luthier_session *session, const luthier_plan *plan, const luthier_tensor *shaped,
                          char **bases, luthier_error *error);
int luthier_session_end(luthier_session *session, const luthier_tensor *shaped, int status, luthier_error *error);
void luthier_session_unmap_mirrors(luthier_session *session);
