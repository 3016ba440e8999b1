/* The steps of a routine that involve the GPU. The host waits only where it needs their results. */
#include "session.h"

static size_t first_block(void) { return LUTHIER_FIRST_TENSOR + count_tensors(); }

/* NULL for an address on the host. */
static luthier_gpu_memory *memory_at(const luthier_session *session, const luthier_address *address) {
    return address->base < first_block() ? NULL : session->blocks[address->base - first_block()];
}

/* A graph serves only the very same commands. So one that may differ in the next run goes alone. */
static int expect(luthier_session *session, bool is_steady, luthier_error *error) {
    const luthier_gpu_driver *driver = session->needs->driver;
    if (!driver->gather) return LUTHIER_OK;
    if (!is_steady) return driver->submit(session->gpu, NULL, error);
    driver->gather(session->gpu);
    return LUTHIER_OK;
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
    expect(session, true, error);
    return needs->driver->launch(session->gpu, built->kernel, groups, threads, session->arguments,
                                 (size_t)(next - session->arguments), seconds, error);
}

int luthier_session_fetch(luthier_session *session, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                          luthier_error *error) {
    const luthier_gpu_driver *driver = session->needs->driver;
    int status = expect(session, session->has_fixed_transfers, error);
    if (status != LUTHIER_OK) return status;
    session->is_fetching = true;
    return (driver->fetch ? driver->fetch : driver->download)(session->gpu, to, from, offset, size, error);
}

/* Reports an error that a kernel has found in the data, and clears it for the next run. */
static int report(luthier_session *session, int32_t number, luthier_error *error) {
    const luthier_gpu_needs *needs = session->needs;
    int32_t zero = 0;
    int status = needs->driver->upload(session->gpu, session->status, 0, &zero, sizeof zero, error);
    if (status == LUTHIER_OK) status = needs->driver->finish(session->gpu, error);
    if (status != LUTHIER_OK) return status;
    if (number < 0 || (size_t)number > needs->error_count)
        return luthier_fail(error, LUTHIER_GPU_FAILED, "a kernel failed with status %d", (int)number);
    return luthier_fail(error, LUTHIER_BAD_DATA, "%s%s", needs->errors[number - 1],
                        session->has_earlier_runs ? " (in one of the runs since the last wait)" : "");
}

int luthier_session_wait(luthier_session *session, luthier_error *error) {
    int32_t number = 0;
    int status = LUTHIER_OK;
    if (session->may_have_failed)
        status = luthier_session_fetch(session, &number, session->status, 0, sizeof number, error);
    int finished = session->needs->driver->finish(session->gpu, status == LUTHIER_OK ? error : NULL);
    session->is_fetching = false;
    if (status != LUTHIER_OK || (status = finished) != LUTHIER_OK) return status;
    if (number) status = report(session, number, error);
    session->may_have_failed = session->has_earlier_runs = false;
    return status;
}

/* This also finds any error, and the host must not act on what came of one: a loop might never end. */
int luthier_session_settle(luthier_session *session, luthier_error *error) {
    return session->is_fetching ? luthier_session_wait(session, error) : expect(session, false, error);
}

/* One end of a transfer. The caller's device memory has no block, and its address is the offset. */
typedef struct {
    char *on_host;
    luthier_gpu_memory *memory;
    size_t offset;
} transfer_end;

static transfer_end end_at(const luthier_session *session, const luthier_address *address, char *pointer,
                           size_t shift) {
    if (address->base >= first_block())
        return (transfer_end){NULL, memory_at(session, address), address->offset + shift};
    size_t tensor = address->base - LUTHIER_FIRST_TENSOR;
    if (tensor < count_tensors() && session->tensors[tensor].place == ON_DEVICE)
        return (transfer_end){NULL, NULL, (uintptr_t)pointer + shift};
    return (transfer_end){pointer + shift, NULL, 0};
}

static int transfer(luthier_session *session, transfer_end from, transfer_end to, size_t size, bool is_stacking,
                    luthier_error *error) {
    const luthier_gpu_driver *driver = session->needs->driver;
    if (to.on_host) return luthier_session_fetch(session, to.on_host, from.memory, from.offset, size, error);
    int status = from.on_host && session->is_fetching ? luthier_session_wait(session, error) : LUTHIER_OK;
    bool is_steady = from.on_host ? session->has_fixed_transfers : from.memory && to.memory && !is_stacking;
    if (status != LUTHIER_OK || (status = expect(session, is_steady, error)) != LUTHIER_OK) return status;
    if (from.on_host) return driver->upload(session->gpu, to.memory, to.offset, from.on_host, size, error);
    return driver->copy(session->gpu, to.memory, to.offset, from.memory, from.offset, size, error);
}

int luthier_session_perform(luthier_session *session, const luthier_step *step, const luthier_address *addresses,
                            void *const *pointers, double *seconds, luthier_error *error) {
    if (step->operation == LUTHIER_DISPATCH) return dispatch(session, step, addresses, seconds, error);
    if (!step->amount) return LUTHIER_OK;
    bool is_stacking = step->operation == LUTHIER_GPU_STACK;
    int64_t slot = 0;
    if (is_stacking) memcpy(&slot, pointers[2], sizeof slot);
    transfer_end from = end_at(session, &addresses[0], pointers[0], 0);
    transfer_end to = end_at(session, &addresses[1], pointers[1], (size_t)(slot * step->amount));
    return transfer(session, from, to, (size_t)step->amount, is_stacking, error);
}

int luthier_session_conclude(luthier_session *session, int status, luthier_error *error) {
    /* State may advance only once the run is known to have succeeded. */
    bool is_in_doubt = session->may_have_failed && luthier_this_program.state_count;
    if (status == LUTHIER_OK && session->is_on_stream && !is_in_doubt) return luthier_session_settle(session, error);
    /* The first failure is the one to report. */
    luthier_error later;
    bool may_hide_another = status != LUTHIER_OK && session->has_earlier_runs;
    int waited = luthier_session_wait(session, status == LUTHIER_OK ? error : &later);
    if (may_hide_another && waited != LUTHIER_OK) luthier_explain(error, "; also, %s", later.message);
    return status == LUTHIER_OK ? waited : status;
}
