/* A batch, as luthier/devices/jobs.py describes it. */
#pragma once

#include "agent.h"

typedef struct {
    size_t *items, count;
} numbers;

typedef struct {
    const char *symbol;
    int64_t items;
    numbers buffers;
    luthier_kernel function; /* this and the arguments are set when the job is bound */
    void **arguments;

    size_t threads; /* in each of `items` work-groups on a GPU; 0 on the host */
    bool is_cooperative, reports_errors;
    numbers widths; /* of each buffer that is an image, in texels */
    luthier_gpu_kernel *gpu_kernel;
    luthier_gpu_argument *gpu_arguments;
} invocation;

typedef struct {
    invocation *items;
    size_t count;
} invocations;

typedef struct {
    numbers sizes, labels;
    size_t scratch_size;
    invocations setup, timed, finish;
    numbers poisoned, cold;
    size_t result;
    buffer *buffers; /* when bound: the problem's inputs, then the job's own */
    size_t buffer_count;
    buffer_set cold_set, warm_set;

    luthier_gpu_module module;
    luthier_gpu_program *program;
    struct mirror *mirrors; /* of the buffers, on a GPU */
    size_t passes;          /* over the timed calls, between two of its events */
} job;

typedef struct {
    int dtype;
    size_t count;
    double low, high;
    bool rectified;
} input;

typedef struct {
    span identity; /* the bytes of the key, the inputs and the result's type and count */
    input *inputs;
    size_t input_count;
    int result_dtype;
    size_t result_count, result_size;
    double tolerance;
    job reference;
} problem;

enum coldness { COLDNESS_WARM, COLDNESS_SHARED, COLDNESS_FLUSH };

typedef struct {
    int threads, cores; /* for the jobs, and for the reference */
    size_t private_cache_size, shared_cache_size;
    enum coldness coldness;
    int64_t number;
    size_t repeat, keep;
    double min_repeat_seconds, timeout, drop_ratio, warm_up_seconds, build_timeout, patience;
} timing;

typedef struct {
    span library;
    problem problem;
    timing timing;
    job *jobs;
    size_t job_count;
    gpu_address gpu;
    const char *gpu_name;
} batch;

/* A problem's inputs and the reference's result. All are read-only. */
typedef struct {
    buffer identity, expected, *inputs;
    size_t input_count, bytes;
    double magnitude; /* the largest in `expected` */
} solution;

/* What is known of a job. It is shared with the child, and so survives it. */
typedef struct {
    verdict verdict;
    bool settled; /* failed or dropped: a later child leaves it alone */
    size_t sample_count;
    double first_run, fastest;
} record;

typedef struct {
    batch work;
    const solution *known;
    record *records;
    double *samples; /* `repeat` for each job */
    size_t first;    /* the job that this child starts with */
    double deadline; /* after it, no further job is started */
} measurement;

/* rounds.c */
void run_rounds(void *state);
void settle(measurement *state, size_t index);

/* jobs.c */
void read_batch(request *incoming, batch *work);
void job_bind(job *work, void *library, const solution *known);
void job_release(job *work, const solution *known);
bool job_set_up(const job *work, const solution *known, verdict *result);
bool job_run(const invocations *calls, verdict *result);
void job_poison(const job *work);
void jobs_forget(void);

/* launches.c */
#define LONGEST_SPAN 0.25 /* seconds that several passes should take at most, by the host's clock */
void launches_open(const batch *work);
bool launches_build(job *work, verdict *result);
void launches_bind(job *work);
void launches_upload(const job *work);
bool launches_run(const job *work, double *seconds, verdict *result);
bool launches_lengthen(job *work, double seconds, double wall_seconds);
void launches_download(const job *work);
void launches_release(job *work);

/* problems.c */
const solution *solve(batch *work, verdict *result);
bool solution_rebuild(const problem *task, const void *expected, solution *known);
void solution_release(solution *known);
