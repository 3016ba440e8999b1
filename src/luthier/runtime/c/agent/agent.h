/* The measuring agent: a program that answers requests on standard input and output, and opens no socket.
 * It never runs generated code itself. Forked children do, so a crash or a hang costs one job. */
#pragma once

#include "cores.h"

#define MESSAGE_SIZE 4096 /* room for a compiler's log */
#define CACHE_LINE 64
#define MOST_REPEATS 1000000
#define PRINTF_LIKE(position) __attribute__((format(printf, position, position + 1)))

/* memory.c */

#define LARGEST_BUFFER ((int64_t)(SIZE_MAX >> 2 < (uint64_t)1 << 40 ? SIZE_MAX >> 2 : (uint64_t)1 << 40))

typedef struct {
    uint8_t *data;
    size_t size;
    uint8_t *pages, *mapping;
    size_t pages_size, mapping_size;
} buffer;

bool buffer_reserve(buffer *memory, size_t size);
void buffer_populate(const buffer *memory, size_t share, size_t shares);
bool buffer_create(buffer *memory, size_t size);
bool buffer_create_shared(buffer *memory, size_t size);
void buffer_freeze(const buffer *memory);
void buffer_release(buffer *memory);

/* wire.c: frames, as luthier/devices/protocol.py describes them. */

enum frame_kind {
    FRAME_HELLO = 1, FRAME_BATCH, FRAME_MODEL, FRAME_PEAK, FRAME_ANSWER, FRAME_REFUSAL, FRAME_BUSY,
    FRAME_READ, FRAME_KEEP, FRAME_RUN, FRAME_GPU
};

typedef struct {
    const uint8_t *data;
    size_t size;
} span;

/* A request being read. Once `malformed` is set every read gives zero, so it is checked once, at the end. */
typedef struct {
    int kind;
    uint8_t *payload;
    span rest;
    bool malformed;
    union allocation *allocations;
    buffer shared;
} request;

void wire_open(void);
void wire_leave_to_parent(void);
bool wire_wait(int file, int milliseconds);
void request_receive(request *incoming);
void *request_allocate(request *incoming, size_t count, size_t size);
void *request_share(request *incoming, size_t size, const char *purpose);
bool request_complete(const request *incoming);
void request_release(request *incoming);
int64_t read_integer(request *incoming, int64_t lowest, int64_t highest);
size_t read_count(request *incoming);
double read_real(request *incoming, double lowest);
span read_bytes(request *incoming);
const char *read_text(request *incoming);
void write_integer(int64_t value);
void write_real(double value);
void write_reals(const double *values, size_t count);
void write_bytes(span bytes);
void write_text(const char *text);
void send_frame(enum frame_kind kind);
void refuse(const char *format, ...) PRINTF_LIKE(1);

/* child.c: work in a forked child, under a deadline that the child moves as it goes. */

enum failure {
    FAILURE_NONE, FAILURE_CRASHED, FAILURE_TIMEOUT, FAILURE_WRONG_RESULT,
    FAILURE_INVALID, FAILURE_DEVICE_BUILD_FAILED, FAILURE_BUILD_TIMEOUT,
    FAILURE_BAD_INPUTS /* no job's fault: the reference has refused the problem's inputs */
};

typedef struct {
    enum failure failure;
    char message[MESSAGE_SIZE];
} verdict;

typedef struct {
    verdict verdict;
    int64_t subject; /* what the child last said that it was working on */
} ending;

static inline double now(void) { return 1e-9 * (double)system_nanoseconds(); }

extern const char *agent_path; /* as it was started */

bool condemn(verdict *result, enum failure failure, const char *format, ...) PRINTF_LIKE(3);
ending run_in_child(void (*work)(void *), void *argument);
bool run_or_refuse(void (*work)(void *), void *argument);
/* Once its work has returned, the child waits for `run_in_child` with the same work, and does it again with its first
 * argument. Only one child may wait at a time. */
void child_stays(void);
void dismiss_child(void);
void child_begins(int64_t subject, const char *activity, double allowance);
void child_begins_building(int64_t subject, const char *activity, double allowance);
_Noreturn void child_fails(const char *format, ...) PRINTF_LIKE(1);
void *child_load(const span *parts, size_t count);

/* values.c: elements, by ONNX's type numbers. */

size_t element_size(int dtype);
bool is_floating(int dtype);
void fill_uniform(void *data, int dtype, size_t count, double low, double high, bool rectified, uint64_t seed);
double largest_magnitude(const void *data, int dtype, size_t count);
double relative_difference(const void *actual, const void *expected, int dtype, size_t count);
void compare_values(const void *actual, const void *expected, int dtype, size_t count, double magnitude,
                    double tolerance, verdict *result);

/* team.c: a child's threads, on the pool that libraries ship with, and the state of their caches. */

typedef void (*share_of_work)(void *argument, int member, int members, void *scratch);

/* Keeps the allowed cores busy for a moment, until the kernel has woken so many of them, or all. */
void wake_cores(int wanted);
/* For each child anew, since a thread loses its affinity when all its cores go offline. */
void keep_to_chosen_cores(void);
/* The chosen cores if they are of two kinds, and otherwise NULL. */
const luthier_cores *mixed_cores(void);

void team_start(int threads, size_t scratch_size);
void team_stop(void);
int32_t team_run(luthier_kernel function, int64_t items, void *const *arguments);
void team_each(share_of_work work, void *argument);

/* machine.c */

uint64_t memory_size(void);

/* caches.c */

typedef struct {
    const buffer **items;
    size_t count, bytes;
} buffer_set;

void caches_touch(const buffer_set *set, size_t scratch_size);
void caches_flush(const buffer_set *set, size_t shared_cache_size);
void caches_flush_scratch(size_t begin, size_t end);
void caches_displace(size_t private_cache_size);
void caches_displace_all(size_t private_cache_size, size_t shared_cache_size);

/* gpus.c: the GPU that a request names. */

typedef struct {
    const luthier_gpu_driver *driver; /* NULL if none is named */
    int32_t index;
} gpu_address;

void read_gpu_address(request *incoming, gpu_address *address);
int child_open_gpu(const gpu_address *address, luthier_gpu **gpu, luthier_gpu_facts *facts, luthier_error *error);

/* library.c: a whole library with inputs for it, as luthier/devices/models.py sends them. */

typedef struct {
    const char *path; /* if empty, the library is the parts */
    span parts[3];    /* the middle one came earlier, and was kept */
    span weights;     /* a .params file, if its data is not NULL */
    int threads, gpu;
    double open_limit, run_limit; /* in seconds; 0 for the default */
    luthier_tensor *inputs, *outputs;
    size_t input_count, output_count;
    const luthier_tensor *state; /* NULL, or what the library's state starts as: it comes after the inputs */
    uint64_t seed;
    const luthier_table *table;
} subject;

/* Who answers for a child's ending. */
enum { SUBJECT_OPENING, SUBJECT_INFERENCE };
/* In an answer, in the place of a library's status. */
enum { STATUS_RUN_TIMEOUT = 100 };

void read_subject(request *incoming, subject *model);

/* For a child. An empty name is the default variant. A run profiles the first `count` kernels. */
void *child_allocate(size_t size);
void subject_load(subject *model);
int subject_open(const subject *model, const char *variant, luthier_context **context, luthier_error *error);
int subject_run(const subject *model, luthier_context *context, double *seconds, size_t count, luthier_error *error);

/* batch.c: ends the child that has kept a GPU's driver open since the last batch, if there is one. */
void release_gpu(void);

/* The requests. Each reads its payload and sends one answer or refusal. */

void answer_hello(request *incoming);
void answer_read(request *incoming);
void answer_batch(request *incoming);
void answer_keep(request *incoming);
void answer_model(request *incoming);
void answer_run(request *incoming);
void answer_peak(request *incoming);
void answer_gpu(request *incoming);
