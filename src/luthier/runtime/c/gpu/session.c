/* A session: one context's hold on a GPU, with its built kernels and its memory. */
#include "runtime.h"

enum { TEXEL_BYTES = 16, LOG_CAPACITY = 64 << 10 };

#define UNFIT(format, ...) luthier_fail(error, LUTHIER_NO_GPU, "%s " format, facts->name, __VA_ARGS__)

typedef struct {
    luthier_gpu_kernel *kernel;
    size_t most_threads;
} built_function;

struct luthier_session {
    const luthier_gpu_needs *needs;
    luthier_gpu *gpu;
    luthier_gpu_program *program;
    built_function *functions;
    luthier_gpu_memory **blocks;
    luthier_gpu_argument *arguments; /* room for any dispatch's */
    luthier_gpu_memory *status;      /* an int32: 0, or one more than the place of an error among the variant's */
    bool may_have_failed;            /* a kernel that can set the status has been queued since it was last read */
};

/* Opening and closing */

static bool fits_threads(const luthier_gpu_function *function, size_t limit) {
    size_t groups = 1, threads = function->threads;
    return luthier_gpu_fit(&groups, &threads, function->is_cooperative, limit);
}

static int check_block(const luthier_gpu_block *block, const luthier_gpu_facts *facts, luthier_error *error) {
    if (block->size > facts->largest_size)
        return UNFIT("allocates at most %llu bytes in one piece, and the model needs %zu",
                     (unsigned long long)facts->largest_size, block->size);
    size_t height = block->width ? block->size / TEXEL_BYTES / block->width : 0;
    if (block->width > facts->image_extent || height > facts->image_extent)
        return UNFIT("has images of up to %zu texels a side, and the kernels need %zu by %zu", facts->image_extent,
                     block->width, height);
    return LUTHIER_OK;
}

static int check_limits(const luthier_gpu_needs *needs, const luthier_gpu_facts *facts, luthier_error *error) {
    if (facts->architecture < needs->architecture)
        return UNFIT("is sm_%d, and the kernels need sm_%d or later", (int)facts->architecture,
                     (int)needs->architecture);
    if (facts->shared_bytes < needs->shared_bytes)
        return UNFIT("has %zu bytes of local memory, and the kernels need %zu", facts->shared_bytes,
                     needs->shared_bytes);
    for (size_t i = 0; i < needs->function_count; i++)
        if (!fits_threads(&needs->functions[i], facts->most_threads))
            return UNFIT("has work-groups of up to %zu threads, and a kernel needs %zu", facts->most_threads,
                         needs->functions[i].threads);
    int status = LUTHIER_OK;
    for (size_t i = 0; i < needs->block_count && status == LUTHIER_OK; i++)
        status = check_block(&needs->blocks[i], facts, error);
    return status;
}

static bool fits(const luthier_variant *variant, const luthier_setting *setting) {
    luthier_gpu *gpu;
    luthier_gpu_facts facts;
    luthier_error unused;
    if (variant->gpu->driver->open(setting->gpu, &gpu, &facts, &unused) != LUTHIER_OK) return false;
    variant->gpu->driver->close(gpu);
    return check_limits(variant->gpu, &facts, NULL) == LUTHIER_OK;
}

/* An error has room only for the log's start, and after a fallback there is no error at all. */
static void keep_log(const char *log, const char *folder) {
    char path[LUTHIER_LONGEST_PATH];
    if (folder && *log && snprintf(path, sizeof path, "%s/luthier-build.log", folder) < (int)sizeof path)
        luthier_replace_file(path, log, strlen(log));
}

static int build(luthier_session *session, const char *cache_dir, luthier_error *error) {
    const luthier_gpu_needs *needs = session->needs;
    if (!needs->module_count) return LUTHIER_OK;
    char *log = calloc(LOG_CAPACITY, 1);
    if (!log) return NO_CONTEXT_MEMORY(error);
    int status = needs->driver->build(session->gpu, needs->modules, needs->module_count, cache_dir, &session->program,
                                      log, LOG_CAPACITY, error);
    if (status != LUTHIER_OK) keep_log(log, cache_dir);
    free(log);
    return status;
}

static int find_functions(luthier_session *session, const luthier_gpu_facts *facts, luthier_error *error) {
    const luthier_gpu_needs *needs = session->needs;
    for (size_t i = 0; i < needs->function_count; i++) {
        const luthier_gpu_function *function = &needs->functions[i];
        built_function *built = &session->functions[i];
        int status = needs->driver->find_kernel(session->gpu, session->program, function->symbol, &built->kernel,
                                                &built->most_threads, error);
        if (status != LUTHIER_OK) return status;
        if (built->most_threads > facts->most_threads) built->most_threads = facts->most_threads;
        if (!fits_threads(function, built->most_threads))
            return UNFIT("allows %s work-groups of up to %zu threads, and it needs %zu; tune on this device",
                         function->symbol, built->most_threads, function->threads);
    }
    return LUTHIER_OK;
}

static int equip(luthier_session *session, const luthier_setting *setting, luthier_error *error) {
    const luthier_gpu_needs *needs = session->needs;
    const luthier_gpu_driver *driver = needs->driver;
    luthier_gpu_facts facts;
    int32_t zero = 0;
    int status = driver->open(setting->gpu, &session->gpu, &facts, error);
    luthier_gpu *gpu = session->gpu;
    if (status == LUTHIER_OK) status = check_limits(needs, &facts, error);
    if (status == LUTHIER_OK) status = build(session, setting->cache_dir, error);
    if (status == LUTHIER_OK) status = find_functions(session, &facts, error);
    for (size_t i = 0; i < needs->block_count && status == LUTHIER_OK; i++)
        status = driver->allocate(gpu, needs->blocks[i].size, needs->blocks[i].width, &session->blocks[i], error);
    if (status == LUTHIER_OK) status = driver->allocate(gpu, sizeof zero, 0, &session->status, error);
    return status == LUTHIER_OK ? driver->upload(gpu, session->status, 0, &zero, sizeof zero, error) : status;
}

static void close_session(luthier_session *session) {
    const luthier_gpu_driver *driver = session->needs->driver;
    for (size_t i = 0; session->gpu && i < session->needs->block_count; i++)
        driver->release(session->gpu, session->blocks[i]);
    driver->release(session->gpu, session->status);
    driver->release_program(session->gpu, session->program);
    driver->close(session->gpu);
    free(session->functions);
    free(session->blocks);
    free(session->arguments);
    free(session);
}

static int open_session(const luthier_variant *variant, const luthier_setting *setting, luthier_session **result,
                        luthier_error *error) {
    luthier_session *session = calloc(1, sizeof *session);
    if (!session) return NO_CONTEXT_MEMORY(error);
    session->needs = variant->gpu;
    session->functions = calloc(variant->gpu->function_count + 1, sizeof *session->functions);
    session->blocks = calloc(variant->gpu->block_count, sizeof *session->blocks);
    session->arguments = calloc(variant->address_count + 2, sizeof *session->arguments);
    bool has_memory = session->functions && session->blocks && session->arguments;
    int status = has_memory ? equip(session, setting, error) : NO_CONTEXT_MEMORY(error);
    if (status == LUTHIER_OK)
        *result = session;
    else
        close_session(session);
    return status;
}

/* The steps of a routine that involve the GPU */

static size_t first_block(void) {
    return LUTHIER_FIRST_TENSOR + luthier_this_program.input_count + luthier_this_program.output_count;
}

/* NULL for an address on the host. */
static luthier_gpu_memory *memory_at(const luthier_session *session, const luthier_address *address) {
    return address->base < first_block() ? NULL : session->blocks[address->base - first_block()];
}

static int dispatch(luthier_session *session, const luthier_step *step, const luthier_address *addresses,
                    double *seconds, luthier_error *error) {
    const luthier_gpu_needs *needs = session->needs;
    const luthier_dispatch *what = step->dispatch;
    luthier_gpu_argument *next = session->arguments;
    for (const luthier_address *address = addresses; address < addresses + what->address_count; address++) {
        bool is_image = needs->blocks[address->base - first_block()].width != 0;
        luthier_gpu_role role = is_image ? LUTHIER_GPU_IMAGE : LUTHIER_GPU_BUFFER;
        *next++ = (luthier_gpu_argument){role, memory_at(session, address), (uint32_t)address->offset};
    }
    if (what->first_error >= 0) {
        *next++ = (luthier_gpu_argument){LUTHIER_GPU_POINTER, session->status, 0};
        *next++ = (luthier_gpu_argument){LUTHIER_GPU_INTEGER, NULL, (uint32_t)what->first_error};
        session->may_have_failed = true;
    }
    const luthier_gpu_function *function = &needs->functions[what->function];
    const built_function *built = &session->functions[what->function];
    size_t groups = (size_t)step->amount, threads = function->threads;
    luthier_gpu_fit(&groups, &threads, function->is_cooperative, built->most_threads); /* which open has checked */
    return needs->driver->launch(session->gpu, built->kernel, groups, threads, session->arguments,
                                 (size_t)(next - session->arguments), seconds, error);
}

/* Reports an error that a kernel has found in the data, and clears it for the next run. */
static int check_status(luthier_session *session, luthier_error *error) {
    if (!session->may_have_failed) return LUTHIER_OK;
    const luthier_gpu_needs *needs = session->needs;
    int32_t number = 0, zero = 0;
    int status = needs->driver->download(session->gpu, &number, session->status, 0, sizeof number, error);
    if (status == LUTHIER_OK && number)
        status = needs->driver->upload(session->gpu, session->status, 0, &zero, sizeof zero, error);
    if (status != LUTHIER_OK) return status;
    session->may_have_failed = false;
    if (!number) return LUTHIER_OK;
    if (number > 0 && (size_t)number <= needs->error_count)
        return luthier_fail(error, LUTHIER_BAD_DATA, "%s", needs->errors[number - 1]);
    return luthier_fail(error, LUTHIER_GPU_FAILED, "a kernel failed with status %d", (int)number);
}

static int transfer(luthier_session *session, const luthier_address *addresses, void *const *pointers, size_t shift,
                    size_t size, luthier_error *error) {
    const luthier_gpu_driver *driver = session->needs->driver;
    luthier_gpu_memory *from = memory_at(session, &addresses[0]), *to = memory_at(session, &addresses[1]);
    size_t from_offset = addresses[0].offset, to_offset = addresses[1].offset + shift;
    if (!size) return LUTHIER_OK;
    if (from && to) return driver->copy(session->gpu, to, to_offset, from, from_offset, size, error);
    if (to) return driver->upload(session->gpu, to, to_offset, pointers[0], size, error);
    /* The host must not act on what came of an error: a loop might never end. */
    int status = check_status(session, error);
    if (status != LUTHIER_OK) return status;
    return driver->download(session->gpu, (char *)pointers[1] + shift, from, from_offset, size, error);
}

static int perform_step(luthier_session *session, const luthier_step *step, const luthier_address *addresses,
                        void *const *pointers, double *seconds, luthier_error *error) {
    if (step->operation == LUTHIER_DISPATCH) return dispatch(session, step, addresses, seconds, error);
    int64_t slot = 0;
    if (step->operation == LUTHIER_GPU_STACK) memcpy(&slot, pointers[2], sizeof slot);
    return transfer(session, addresses, pointers, (size_t)(slot * step->amount), (size_t)step->amount, error);
}

static int conclude_steps(luthier_session *session, int status, luthier_error *error) {
    /* The first failure is the one to report. */
    luthier_error later;
    int checked = check_status(session, status == LUTHIER_OK ? error : &later);
    if (status == LUTHIER_OK) status = checked;
    int finished = session->needs->driver->finish(session->gpu, status == LUTHIER_OK ? error : &later);
    return status == LUTHIER_OK ? finished : status;
}

/* State. Its blocks follow the arena's: see library/gpu_layout.py. */

static luthier_gpu_memory **state_blocks(luthier_session *session, size_t state) {
    return session->blocks + 1 + 2 * state;
}

static int set_state(luthier_session *session, size_t state, const void *data, size_t size, luthier_error *error) {
    return session->needs->driver->upload(session->gpu, *state_blocks(session, state), 0, data, size, error);
}

static void swap_state(luthier_session *session, size_t state) {
    luthier_gpu_memory **pair = state_blocks(session, state), *old = pair[0];
    pair[0] = pair[1];
    pair[1] = old;
}

const luthier_engine luthier_gpu_engine = {
    .fits = fits,
    .open = open_session,
    .close = close_session,
    .perform = perform_step,
    .conclude = conclude_steps,
    .set_state = set_state,
    .swap_state = swap_state,
};
