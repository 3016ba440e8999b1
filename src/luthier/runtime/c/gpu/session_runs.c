/* The start and the end of a run on a GPU, where the caller may give a stream and device pointers. */
#include "session.h"

static const luthier_program *const program = &luthier_this_program;

/* At its largest shape. NULL for state, which the caller does not give. */
static const luthier_tensor *declared(size_t tensor) {
    bool is_input = tensor < program->input_count;
    size_t number = is_input ? tensor : tensor - program->input_count;
    if (number + program->state_count >= (is_input ? program->input_count : program->output_count)) return NULL;
    return is_input ? &program->inputs[number] : &program->outputs[number];
}

static int check_pointer(luthier_session *session, size_t tensor, const void *data, luthier_error *error) {
    luthier_error reason;
    int status = session->needs->driver->check_pointer(session->gpu, data, &reason);
    if (status == LUTHIER_OK) return status;
    return luthier_fail(error, status, "%s \"%.120s\": %.300s", tensor < program->input_count ? "input" : "output",
                        declared(tensor)->name, reason.message);
}

int luthier_session_borrow(luthier_session *session, void *stream, luthier_error *error) {
    int status = session->needs->driver->borrow_stream(session->gpu, stream, error);
    session->is_on_stream = status == LUTHIER_OK;
    return status;
}

int luthier_session_peek(luthier_session *session, size_t input, const void *data, uint8_t *value,
                         luthier_error *error) {
    int status = check_pointer(session, input, data, error);
    return status == LUTHIER_OK ? session->needs->driver->download(session->gpu, value, NULL, (uintptr_t)data, 1, error)
                                : status;
}

static bool is_on_gpu(const luthier_step *step) { return step->operation >= LUTHIER_DISPATCH; }

static void mark_mirrored(luthier_session *session, const luthier_routine *routine) {
    for (size_t i = 0; i < routine->step_count; i++) {
        const luthier_step *step = &routine->steps[i];
        size_t end = i + 1 < routine->step_count ? step[1].first_address : routine->address_count;
        for (size_t k = step->first_address; k < end && !is_on_gpu(step); k++) {
            size_t tensor = routine->addresses[k].base - LUTHIER_FIRST_TENSOR;
            if (tensor < count_tensors() && declared(tensor)) session->tensors[tensor].place = MIRRORED;
        }
    }
}

static int place_tensors(luthier_session *session, const luthier_plan *plan, const luthier_tensor *shaped,
                         char **bases, luthier_error *error) {
    int status = LUTHIER_OK;
    for (size_t i = 0; i < count_tensors() && status == LUTHIER_OK; i++) {
        if (!declared(i)) continue;
        session->tensors[i].place = ON_DEVICE, session->tensors[i].data = bases[i];
        bool is_ignored = plan->side && i < program->input_count && plan->side->ignores[i];
        if (shaped[i].bytes && !is_ignored) status = check_pointer(session, i, bases[i], error);
    }
    mark_mirrored(session, &plan->routine);
    for (size_t i = 0; i < count_tensors() && status == LUTHIER_OK; i++) {
        caller_tensor *tensor = &session->tensors[i];
        if (tensor->place != MIRRORED) continue;
        if (!tensor->mirror && !(tensor->mirror = system_map_sparse(declared(i)->bytes)))
            return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for a copy of \"%.120s\"", declared(i)->name);
        bases[i] = tensor->mirror;
        if (i < program->input_count)
            status = luthier_session_fetch(session, bases[i], NULL, (uintptr_t)tensor->data, shaped[i].bytes, error);
    }
    return status;
}

static bool has_jumps(const luthier_routine *routine) {
    for (size_t i = 0; i < routine->step_count; i++)
        if (routine->steps[i].operation == LUTHIER_JUMP) return true;
    return false;
}

int luthier_session_begin(luthier_session *session, const luthier_plan *plan, const luthier_tensor *shaped,
                          char **bases, luthier_error *error) {
    session->has_earlier_runs = session->may_have_failed;
    if (session->is_on_stream) return place_tensors(session, plan, shaped, bases + LUTHIER_FIRST_TENSOR, error);
    session->has_fixed_transfers = !plan->size_count && !has_jumps(&plan->routine);
    return LUTHIER_OK;
}

int luthier_session_end(luthier_session *session, const luthier_tensor *shaped, int status, luthier_error *error) {
    const luthier_gpu_driver *driver = session->needs->driver;
    session->has_fixed_transfers = false;
    if (!session->is_on_stream) return status;
    for (size_t i = 0; i < count_tensors(); i++) {
        caller_tensor *tensor = &session->tensors[i];
        uintptr_t address = (uintptr_t)tensor->data;
        if (tensor->place == MIRRORED && i >= program->input_count && status == LUTHIER_OK)
            status = driver->upload(session->gpu, NULL, address, tensor->mirror, shaped[i].bytes, error);
        tensor->place = ON_HOST;
    }
    if (session->is_fetching) status = luthier_session_conclude(session, status, error);
    session->is_on_stream = false;
    int returned = driver->return_stream(session->gpu, status == LUTHIER_OK ? error : NULL);
    return status == LUTHIER_OK ? returned : status;
}

void luthier_session_unmap_mirrors(luthier_session *session) {
    for (size_t i = 0; session->tensors && i < count_tensors(); i++)
        if (declared(i)) system_unmap(session->tensors[i].mirror, declared(i)->bytes);
}
