/* A caller's own CUDA streams and device pointers. */
#include "gpu_cuda.h"

static int check_stream(luthier_gpu *gpu, cu_handle stream, luthier_error *error) {
    int capture = 0, code = gpu->StreamIsCapturing(stream, &capture);
    if (code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || (!code && capture))
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                            "the stream is being captured, and a run launches a graph of its own; run the model "
                            "outside the capture");
    cu_handle context = NULL;
    if (!code) code = gpu->StreamGetCtx(stream, &context);
    if (!code && context != gpu->context)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                            "the stream is not of the primary context of CUDA device %d, where the model runs",
                            gpu->ordinal);
    return luthier_cuda_check(gpu, code, error, "use the stream");
}

int luthier_cuda_borrow_stream(luthier_gpu *gpu, void *stream, luthier_error *error) {
    int status = luthier_cuda_enter(gpu, error);
    if (status) return status;
    if (!(status = check_stream(gpu, stream, error))) {
        int code = gpu->returned ? gpu->StreamWaitEvent(stream, gpu->returned, 0)
                                 : gpu->EventCreate(&gpu->returned, CU_EVENT_DISABLE_TIMING);
        status = luthier_cuda_check(gpu, code, error, "order the stream after the last run");
    }
    if (!status) gpu->stream = stream;
    return luthier_cuda_leave(gpu, status);
}

/* The caller may then destroy its stream, so only an event stands for what is left there. */
int luthier_cuda_return_stream(luthier_gpu *gpu, luthier_error *error) {
    int status = luthier_cuda_enter(gpu, error);
    if (!status) {
        int code = gpu->EventRecord(gpu->returned, gpu->stream);
        if (!code) code = gpu->StreamWaitEvent(gpu->own_stream, gpu->returned, 0);
        if (code) gpu->StreamSynchronize(gpu->stream);
        status = luthier_cuda_leave(gpu, luthier_cuda_check(gpu, code, error, "mark the end of the run"));
    }
    gpu->stream = gpu->own_stream;
    return status;
}

int luthier_cuda_check_pointer(luthier_gpu *gpu, const void *pointer, luthier_error *error) {
    int status = luthier_cuda_enter(gpu, error);
    if (status) return status;
    int attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    int type = 0, is_managed = 0, ordinal = 0;
    int code = gpu->PointerGetAttributes(3, attributes, (void *[]){&type, &is_managed, &ordinal}, (cu_address)pointer);
    luthier_cuda_leave(gpu, 0);
    if (code) return luthier_cuda_check(gpu, code, error, "look at the pointer %p", pointer);
    if (!is_managed && type != CU_MEMORYTYPE_DEVICE)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                            "%p is not in a GPU's memory; a run on a stream takes device pointers, and a plain run "
                            "takes the host's",
                            pointer);
    if (!is_managed && ordinal != gpu->ordinal)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "it is on CUDA device %d, and the model runs on device %d",
                            ordinal, gpu->ordinal);
    return 0;
}
