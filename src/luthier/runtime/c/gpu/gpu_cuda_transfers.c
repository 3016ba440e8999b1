/* CUDA's copies. Only those from and to pinned memory leave the host free, so data pass through a stage of that.
 * The stage fills from its start, and is empty again after a wait. So like runs use like addresses, as graphs need. */
#include "gpu_cuda.h"

enum { LINE = 64, LARGEST_STAGE = 64 << 20 };

/* Heads staged data that go on to the host's own memory at the next wait. */
struct cuda_delivery {
    cuda_delivery *next;
    void *to;
    size_t size;
};

void luthier_cuda_reserve(luthier_gpu *gpu, size_t size, size_t count) {
    if (luthier_cuda_enter(gpu, NULL)) return;
    size = size < LARGEST_STAGE ? size + 2 * LINE * count : LARGEST_STAGE;
    void *stage;
    if (!gpu->MemAllocHost(&stage, size)) gpu->stage = stage, gpu->stage_size = size / LINE * LINE;
    luthier_cuda_leave(gpu, 0);
}

int luthier_cuda_wait(luthier_gpu *gpu, luthier_error *error) {
    int status = luthier_cuda_submit(gpu, NULL, error);
    /* Also after a failure, since the commands before it may be under way. */
    int refusal = luthier_cuda_enter(gpu, error), code = refusal ? 0 : gpu->StreamSynchronize(gpu->stream);
    if (!refusal) luthier_cuda_leave(gpu, 0);
    if (!status) status = refusal ? refusal : luthier_cuda_check(gpu, code, error, "finish the kernels");
    for (cuda_delivery *delivery = gpu->first_delivery; delivery && !status; delivery = delivery->next)
        memcpy(delivery->to, (char *)delivery + LINE, delivery->size);
    gpu->first_delivery = gpu->last_delivery = NULL, gpu->staged = 0;
    return status;
}

/* Takes `size` bytes of the stage, after a wait if it is full. `room` is NULL if it could never hold them. */
static int take_room(luthier_gpu *gpu, size_t size, char **room, luthier_error *error) {
    *room = NULL;
    /* A forked child does not even have the stage's pages. */
    if (gpu_is_inherited(gpu->process)) return gpu_refuse_child(error, LUTHIER_GPU_FAILED);
    if (size > gpu->stage_size) return luthier_cuda_submit(gpu, NULL, error); /* no graph may have other host memory */
    int status = size > gpu->stage_size - gpu->staged ? luthier_cuda_wait(gpu, error) : 0;
    if (!status) *room = gpu->stage + gpu->staged, gpu->staged += (size + LINE - 1) / LINE * LINE;
    return status;
}

static int locate(const luthier_gpu_memory *memory, size_t offset, size_t size, cu_address *address,
                  luthier_error *error) {
    *address = memory ? memory->address + offset : offset;
    return memory ? gpu_check_range(offset, size, memory->size, error) : 0;
}

int luthier_cuda_upload(luthier_gpu *gpu, luthier_gpu_memory *to, size_t offset, const void *from, size_t size,
                        luthier_error *error) {
    cuda_command command = {.kind = CUDA_UPLOAD, .size = size};
    char *room;
    int status = locate(to, offset, size, &command.to, error);
    if (status || !size || (status = take_room(gpu, size, &room, error))) return status;
    command.from = (cu_address)(room ? memcpy(room, from, size) : from);
    status = luthier_cuda_add(gpu, command, NULL, error);
    /* The caller may have pinned its memory, and then the copy has not yet read it. */
    return status || room ? status : luthier_cuda_wait(gpu, error);
}

int luthier_cuda_fetch(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                       luthier_error *error) {
    cuda_command command = {.kind = CUDA_DOWNLOAD, .size = size};
    char *room;
    int status = locate(from, offset, size, &command.from, error);
    if (status || !size || (status = take_room(gpu, LINE + size, &room, error))) return status;
    /* Earlier data for the same place must not arrive later. */
    if (!room && gpu->first_delivery && (status = luthier_cuda_wait(gpu, error))) return status;
    command.to = (cu_address)(room ? room + LINE : to);
    if ((status = luthier_cuda_add(gpu, command, NULL, error)) || !room) return status;
    cuda_delivery *delivery = (void *)room;
    *delivery = (cuda_delivery){NULL, to, size};
    *(gpu->last_delivery ? &gpu->last_delivery->next : &gpu->first_delivery) = delivery;
    gpu->last_delivery = delivery;
    return 0;
}

int luthier_cuda_download(luthier_gpu *gpu, void *to, luthier_gpu_memory *from, size_t offset, size_t size,
                          luthier_error *error) {
    int status = luthier_cuda_fetch(gpu, to, from, offset, size, error);
    return status || !size ? status : luthier_cuda_wait(gpu, error);
}

int luthier_cuda_copy(luthier_gpu *gpu, luthier_gpu_memory *to, size_t to_offset, luthier_gpu_memory *from,
                      size_t from_offset, size_t size, luthier_error *error) {
    cuda_command command = {.kind = CUDA_COPY, .size = size};
    int status = locate(to, to_offset, size, &command.to, error);
    if (!status) status = locate(from, from_offset, size, &command.from, error);
    return status || !size ? status : luthier_cuda_add(gpu, command, NULL, error);
}
