/* The engine as ONNX Runtime's C API with its defaults. Its wheel has the library but no header, so the few
 * functions needed are taken by their places in the API's table, which never change. */
#include <stddef.h>
#include <stdint.h>

#include "engine.h"

enum {
    GET_ERROR_MESSAGE = 2,
    CREATE_ENV = 3,
    CREATE_SESSION = 7,
    RUN = 9,
    CREATE_SESSION_OPTIONS = 10,
    SET_INTRA_OP_NUM_THREADS = 24,
    CREATE_TENSOR_WITH_DATA = 49,
    CREATE_CPU_MEMORY_INFO = 69,
};
enum { API_VERSION = 1, LOG_ERRORS = 3, FLOAT_TENSOR = 1, ARENA_ALLOCATOR = 1, DEFAULT_MEMORY = 0 };

typedef void (*entry)(void);
typedef struct {
    const entry *(*get_api)(uint32_t version);
} api_base;
const api_base *OrtGetApiBase(void);

static const entry *api;
static void *session, *image, *logits;

/* The function at `place`, which takes these types and returns a status. */
#define API(place, ...) ((void *(*)(__VA_ARGS__))api[place])

static void check(void *status) {
    if (status) fail(API(GET_ERROR_MESSAGE, void *)(status));
}

static void *tensor(float *data, size_t count, const int64_t *shape, size_t rank) {
    void *memory, *value;
    check(API(CREATE_CPU_MEMORY_INFO, int, int, void **)(ARENA_ALLOCATOR, DEFAULT_MEMORY, &memory));
    check(API(CREATE_TENSOR_WITH_DATA, void *, void *, size_t, const int64_t *, size_t, int, void **)(
        memory, data, count * sizeof(float), shape, rank, FLOAT_TENSOR, &value));
    return value;
}

void engine_open(const char *model, int threads, float *input, float *output) {
    void *environment, *options;
    api = OrtGetApiBase()->get_api(API_VERSION);
    if (!api) fail("this ONNX Runtime does not offer version 1 of its C API");
    check(API(CREATE_ENV, int, const char *, void **)(LOG_ERRORS, "footprint", &environment));
    check(API(CREATE_SESSION_OPTIONS, void **)(&options));
    check(API(SET_INTRA_OP_NUM_THREADS, void *, int)(options, threads));
    check(API(CREATE_SESSION, void *, const char *, void *, void **)(environment, model, options, &session));
    image = tensor(input, INPUT_COUNT, (int64_t[]){1, CHANNELS, SIDE, SIDE}, 4);
    logits = tensor(output, OUTPUT_COUNT, (int64_t[]){1, OUTPUT_COUNT}, 2);
}

void engine_run(void) {
    const char *input = "input", *output = "logits";
    check(API(RUN, void *, void *, const char **, void **, size_t, const char **, size_t, void **)(
        session, NULL, &input, &image, 1, &output, 1, &logits));
}
