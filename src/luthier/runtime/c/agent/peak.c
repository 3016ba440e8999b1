/* The machine's limits: float32 multiply-adds and reading from memory. Each is the best of several tries. */
#include "agent.h"

#define TRIES 5
#define FIRST_STEPS 10000
/* A burst is far shorter than a scheduler's time slice, so on busy cores some still find every thread running. */
#define BURST_SECONDS 3e-4
#define ALL_BURSTS_SECONDS 0.15
#define ALLOWANCE 300.0
#define LINE 64
#define SKEW 5 /* lines, so that the streams do not meet in the same sets of the caches */
#define PREFETCH_BYTES 1024
#define SMALLEST_READ ((size_t)128 << 20)
#define LARGEST_READ ((size_t)1 << 30)
#define SHARE_OF_MEMORY 8

/* Enough independent sums to cover the latency of a multiply and an add, and few enough to stay in registers. */
#if defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif

#if defined(__x86_64__)
#define WITH(features) __attribute__((target(features), min_vector_width(512)))
#define STEP(sum, factor) (sum * factor + factor)
#else
#define WITH(features)
#define STEP(sum, factor) (sum + sum * -factor) /* ARM's instruction overwrites the addend */
#endif

typedef struct {
    buffer memory;
    size_t streams, ahead; /* how many places a thread reads side by side, and how many bytes ahead it prefetches */
} reading;

/* The two loops at one vector width. Operands and results are volatile, so that nothing is folded away. */
#define DEFINE_LOOPS(name, bytes, attributes)                                                                       \
    typedef float name##_vector __attribute__((vector_size(bytes)));                                                \
    attributes static void name##_multiply(void *steps, int member, int members, void *scratch) {                   \
        (void)member, (void)members, (void)scratch;                                                                 \
        volatile name##_vector operand = (name##_vector){0} + 0.5f;                                                 \
        name##_vector factor = operand, sums[SUMS];                                                                 \
        _Pragma("unroll") for (int sum = 0; sum < SUMS; sum++) sums[sum] = operand;                                 \
        for (int step = *(int *)steps; step > 0; step--)                                                            \
            _Pragma("unroll") for (int sum = 0; sum < SUMS; sum++) sums[sum] = STEP(sums[sum], factor);             \
        _Pragma("unroll") for (int sum = 0; sum < SUMS; sum++) operand = sums[sum];                                 \
    }                                                                                                               \
    attributes static void name##_read(void *source, int member, int members, void *scratch) {                      \
        (void)scratch;                                                                                              \
        const reading *job = source;                                                                                \
        size_t streams = job->streams, ahead = job->ahead, step = LINE / (bytes);                                   \
        size_t length = (job->memory.size / LINE / streams / (size_t)members - SKEW) * step;                        \
        const name##_vector *data = (name##_vector *)job->memory.data + (size_t)member * streams * length;          \
        for (size_t index = 0; index < length; index += step)                                                       \
            for (const name##_vector *line = data + index; line < data + streams * length; line += length) {        \
                if (ahead) __builtin_prefetch((const char *)line + ahead);                                          \
                for (size_t part = 0; part < step; part++) (void)((const volatile name##_vector *)line)[part];      \
            }                                                                                                       \
    }

DEFINE_LOOPS(narrow, 16, )
DEFINE_LOOPS(medium, 32, WITH("avx2,fma"))
DEFINE_LOOPS(wide, 64, WITH("avx512f,fma"))

typedef struct {
    int threads;
    size_t vector_bytes, shared_cache_size;
    double *results; /* shared: FLOP/s, then bytes/s */
} peak;

/* Goes on trying for `patience` seconds. */
static double shortest(share_of_work work, void *argument, double patience) {
    double best = 0, end = now() + patience;
    for (int attempt = 0; attempt < TRIES || now() < end; attempt++) {
        double start = now();
        team_each(work, argument);
        double seconds = now() - start;
        if (attempt == 0 || seconds < best) best = seconds;
    }
    return best;
}

static void measure_peak(void *argument) {
    const peak *job = argument;
    size_t bytes = job->vector_bytes;
    child_begins(0, "measuring the peak", ALLOWANCE);
    team_start(job->threads, 0);
    share_of_work multiply = bytes == 64 ? wide_multiply : bytes == 32 ? medium_multiply : narrow_multiply;
    int steps = FIRST_STEPS;
    while (steps < INT32_MAX / 4 && shortest(multiply, &steps, 10 * BURST_SECONDS) < BURST_SECONDS) steps *= 2;
    double seconds = shortest(multiply, &steps, ALL_BURSTS_SECONDS);
    job->results[0] = 2.0 * steps * SUMS * (double)(bytes / sizeof(float)) * job->threads / seconds;

    size_t size = 8 * job->shared_cache_size;
    size = size < SMALLEST_READ ? SMALLEST_READ : size > LARGEST_READ ? LARGEST_READ : size;
    if (size > memory_size() / SHARE_OF_MEMORY) size = (size_t)(memory_size() / SHARE_OF_MEMORY);
    reading way;
    if (!buffer_create(&way.memory, size)) child_fails("there is no memory for measuring the bandwidth");
    share_of_work read = bytes == 64 ? wide_read : bytes == 32 ? medium_read : narrow_read;
    /* A core is limited by the misses that it has under way, and cores differ in what keeps the most of them going. */
    job->results[1] = 0;
    for (way.streams = 4; way.streams <= 8; way.streams *= 2) {
        way.ahead = way.streams > 4 ? PREFETCH_BYTES : 0;
        double speed = (double)size / shortest(read, &way, 0);
        if (speed > job->results[1]) job->results[1] = speed;
    }
}

void answer_peak(request *incoming) {
    peak job;
    job.threads = (int)read_integer(incoming, 1, LUTHIER_MOST_THREADS);
    job.vector_bytes = (size_t)read_integer(incoming, 16, 64);
    job.shared_cache_size = (size_t)read_integer(incoming, 0, LARGEST_BUFFER / 8);
    if (job.vector_bytes & (job.vector_bytes - 1)) incoming->malformed = true;
    if (!request_complete(incoming)) return;
    job.results = request_share(incoming, 2 * sizeof(double), "for the answer");
    if (!job.results || !run_or_refuse(measure_peak, &job)) return;
    write_real(job.results[0]);
    write_real(job.results[1]);
    send_frame(FRAME_ANSWER);
}
