/* A session: one context's hold on a GPU, with its built kernels and its memory. */
#include "session.h"

enum { TEXEL_BYTES = 16, LOG_CAPACITY = 64 << 10 };
enum { SPARE_STAGE = 1 << 20 }; /* bytes for the transfers of sizes, of loops and of layers on the host */

#define UNFIT(format, ...) luthier_fail(error, LUTHIER_NO_GPU, "%s " format, facts->name, __VA_ARGS__)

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

/* The caller's tensors are all that a run must transfer. */
static void reserve_stage(const luthier_session *session) {
    const luthier_program *program = &luthier_this_program;
    size_t size = SPARE_STAGE;
    for (size_t i = 0; i + program->state_count < program->input_count; i++) size += program->inputs[i].bytes;
    for (size_t i = 0; i + program->state_count < program->output_count; i++) size += program->outputs[i].bytes;
    session->needs->driver->reserve(session->gpu, size, count_tensors());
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
    if (status == LUTHIER_OK) status = driver->upload(gpu, session->status, 0, &zero, sizeof zero, error);
    if (status == LUTHIER_OK && driver->reserve) reserve_stage(session);
    return status;
}

static void close_session(luthier_session *session) {
    const luthier_gpu_driver *driver = session->needs->driver;
    for (size_t i = 0; session->gpu && i < session->needs->block_count; i++)
        driver->release(session->gpu, session->blocks[i]);
    driver->release(session->gpu, session->status);
    driver->release_program(session->gpu, session->program);
    driver->close(session->gpu);
    luthier_session_unmap_mirrors(session);
    free(session->tensors);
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
    session->tensors = calloc(count_tensors() + 1, sizeof *session->tensors);
    bool has_memory = session->functions && session->blocks && session->arguments && session->tensors;
    int status = has_memory ? equip(session, setting, error) : NO_CONTEXT_MEMORY(error);
    if (status == LUTHIER_OK)
        *result = session;
    else
        close_session(session);
    return status;
}

/* State. Its blocks follow the arena's: see library/gpu_layout.py. */

static luthier_gpu_memory **state_blocks(luthier_session *session, size_t state) {
    return session->blocks + 1 + 2 * state;
}

static int set_state(luthier_session *session, size_t state, const void *data, size_t size, luthier_error *error) {
    int status = session->needs->driver->upload(session->gpu, *state_blocks(session, state), 0, data, size, error);
    /* The next run may be on another stream. */
    return status == LUTHIER_OK ? session->needs->driver->finish(session->gpu, error) : status;
}

static void swap_state(luthier_session *session, size_t state) {
    luthier_gpu_memory **pair = state_blocks(session, state), *old = pair[0];
    pair[0] = pair[1];
    pair[1] = old;
}

static uint64_t graph_launches(const luthier_session *session) {
    const luthier_gpu_driver *driver = session->needs->driver;
    return driver->graph_launches ? driver->graph_launches(session->gpu) : 0;
}

const luthier_engine luthier_gpu_engine = {
    .fits = fits,
    .open = open_session,
    .close = close_session,
    .borrow = luthier_session_borrow,
    .peek = luthier_session_peek,
    .begin = luthier_session_begin,
    .end = luthier_session_end,
    .perform = luthier_session_perform,
    .settle = luthier_session_settle,
    .conclude = luthier_session_conclude,
    .wait = luthier_session_wait,
    .set_state = set_state,
    .swap_state = swap_state,
    .graph_launches = graph_launches,
};
