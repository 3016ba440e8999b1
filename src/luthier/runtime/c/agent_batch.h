/* A batch, as luthier/devices/jobs.py describes it. */
#ifndef LUTHIER_AGENT_BATCH_H
#define LUTHIER_AGENT_BATCH_H

#include "agent.h"

typedef struct {
    size_t *items, count;
} numbers;

typedef struct {
    const char *symbol;
    int64_t items;
    numbers buffers;
    kernel function; /* this and the arguments are set when the job is bound */
    void **arguments;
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
    buffer_set cold_set, warm_set;
} job;

typedef struct {
    int dtype;
    size_t count;
    double low, high;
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
    double min_repeat_seconds, timeout, drop_ratio, warm_up_seconds;
} timing;

typedef struct {
    span library;
    problem problem;
    timing timing;
    job *jobs;
    size_t job_count;
} batch;

/* A problem's inputs and the reference's result. All are read-only. */
typedef struct {
    buffer identity, expected, *inputs;
    size_t input_count, bytes;
    double magnitude; /* the largest in `expected` */
} solution;

/* agent_jobs.c */
void read_batch(request *incoming, batch *work);
void job_bind(job *work, void *library, const solution *known);
void job_release(job *work, const solution *known);
bool job_run(const invocations *calls, verdict *result);
void job_poison(const job *work);

/* agent_problems.c */
const solution *solve(batch *work, verdict *result);

#endif
