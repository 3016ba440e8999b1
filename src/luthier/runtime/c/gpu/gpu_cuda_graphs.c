/* Gives commands to CUDA: one by one, or as a graph if the same ones have come before.
 * A graph is found by its commands' contents, so no change of sizes, addresses or branches can make it stale.
 * Graphs are built node by node, because another thread that waits for the device would spoil a stream's capture. */
#include "checksum.h"
#include "gpu_cuda.h"

/* A graph costs several times more to build than its commands do to issue, and so has to be used again and again. */
enum { FEWEST_COMMANDS = 3, REPAYING_LAUNCHES = 8, MOST_PATIENCE = 64 };

static size_t size_of(const cuda_command *command) { return sizeof *command + command->count * sizeof(uintptr_t); }

#define EACH_COMMAND(name)                                                                              \
    for (cuda_command *name = (void *)gpu->commands; (char *)name < gpu->commands + gpu->command_bytes; \
         name = (void *)((char *)name + size_of(name)))

/* Ends them with NULL, so that a kernel that takes more fails at once, and reads nothing stale. */
static void **point_at_values(cuda_command *command, void **parameters) {
    for (size_t i = 0; i < command->count; i++) parameters[i] = (uintptr_t *)(command + 1) + i;
    parameters[command->count] = NULL;
    return parameters;
}

static int issue(luthier_gpu *gpu, cuda_command *command, luthier_error *error) {
    cu_address to = command->to, from = command->from;
    size_t size = command->size;
    int code;
    switch (command->kind) {
    case CUDA_UPLOAD:
        code = gpu->MemcpyHtoDAsync(to, (const void *)from, size, gpu->stream);
        return luthier_cuda_check(gpu, code, error, "send %zu bytes to the GPU", size);
    case CUDA_DOWNLOAD:
        code = gpu->MemcpyDtoHAsync((void *)to, from, size, gpu->stream);
        return luthier_cuda_check(gpu, code, error, "fetch %zu bytes from the GPU", size);
    case CUDA_COPY:
        code = gpu->MemcpyDtoDAsync(to, from, size, gpu->stream);
        return luthier_cuda_check(gpu, code, error, "copy %zu bytes within the GPU", size);
    }
    void *parameters[CUDA_MOST_PARAMETERS + 1];
    code = gpu->LaunchKernel(command->kernel->handle, (unsigned)command->groups, 1, 1, (unsigned)command->threads, 1, 1,
                             0, gpu->stream, point_at_values(command, parameters), NULL);
    return luthier_cuda_check(gpu, code, error, "launch %s in %zu blocks of %zu", command->kernel->symbol,
                              command->groups, command->threads);
}

/* Graphs */

static cu_copy_side side_of(cu_address address, bool is_on_host, size_t size) {
    if (is_on_host)
        return (cu_copy_side){.type = CU_MEMORYTYPE_HOST, .host = (void *)address, .pitch = size, .height = 1};
    return (cu_copy_side){.type = CU_MEMORYTYPE_DEVICE, .device = address, .pitch = size, .height = 1};
}

/* The node follows `*last`, unless that is NULL, and takes its place. */
static int add_node(luthier_gpu *gpu, cu_handle graph, cuda_command *command, cu_handle *last) {
    cu_handle previous = *last, *dependencies = previous ? &previous : NULL;
    if (command->kind != CUDA_LAUNCH) {
        cu_copy_node copy = {side_of(command->from, command->kind == CUDA_UPLOAD, command->size),
                             side_of(command->to, command->kind == CUDA_DOWNLOAD, command->size), command->size, 1, 1};
        return gpu->GraphAddMemcpyNode(last, graph, dependencies, previous != NULL, &copy, gpu->context);
    }
    void *parameters[CUDA_MOST_PARAMETERS + 1];
    cu_kernel_node launch = {.function = command->kernel->handle,
                             .grid = {(unsigned)command->groups, 1, 1},
                             .block = {(unsigned)command->threads, 1, 1},
                             .parameters = point_at_values(command, parameters)};
    return gpu->GraphAddKernelNode(last, graph, dependencies, previous != NULL, &launch);
}

/* If that fails, the commands can still go one by one. */
static void build(luthier_gpu *gpu, cuda_graph *entry) {
    cu_handle graph, last = NULL;
    entry->is_refused = true;
    if (!(entry->commands = malloc(entry->size))) return;
    memcpy(entry->commands, gpu->commands, entry->size);
    if (gpu->GraphCreate(&graph, 0)) return;
    int code = 0;
    EACH_COMMAND(command) code = code ? code : add_node(gpu, graph, command, &last);
    entry->is_refused = code || gpu->GraphInstantiateWithFlags(&entry->executable, graph, 0);
    if (entry->is_refused) entry->executable = NULL;
    /* Its first launch would do this, but then it would count in that launch's time. */
    if (entry->executable) gpu->GraphUpload(entry->executable, gpu->stream);
    gpu->GraphDestroy(graph);
}

/* The driver lets a graph that is under way finish. */
static void forget(luthier_gpu *gpu, cuda_graph *entry) {
    if (entry->executable && !gpu_is_inherited(gpu->process)) gpu->GraphExecDestroy(entry->executable);
    free(entry->commands);
    *entry = (cuda_graph){0};
}

void luthier_cuda_forget_graphs(luthier_gpu *gpu) {
    for (size_t i = 0; i < CUDA_MOST_GRAPHS; i++) forget(gpu, &gpu->graphs[i]);
}

/* The entry for the present commands. A new one replaces the one that was used longest ago. */
static cuda_graph *find_entry(luthier_gpu *gpu) {
    size_t size = gpu->command_bytes;
    uint64_t checksum = luthier_checksum(gpu->commands, size);
    cuda_graph *oldest = gpu->graphs;
    for (cuda_graph *entry = gpu->graphs; entry < gpu->graphs + CUDA_MOST_GRAPHS; entry++) {
        bool is_alike = entry->size == size && entry->checksum == checksum;
        if (is_alike && (!entry->commands || memcmp(entry->commands, gpu->commands, size) == 0)) return entry;
        if (entry->last_use < oldest->last_use) oldest = entry;
    }
    /* Where sizes vary so much that graphs leave before they have paid, later ones must show more use first. */
    if (oldest->executable && oldest->launches < REPAYING_LAUNCHES && gpu->patience < MOST_PATIENCE) gpu->patience++;
    if (oldest->launches >= REPAYING_LAUNCHES && gpu->patience) gpu->patience--;
    forget(gpu, oldest);
    *oldest = (cuda_graph){.checksum = checksum, .size = size};
    return oldest;
}

/* NULL if the commands should go one by one. */
static cu_handle find_graph(luthier_gpu *gpu, bool is_wanted_now) {
    if (gpu->command_count < FEWEST_COMMANDS) return NULL;
    cuda_graph *entry = find_entry(gpu);
    entry->last_use = ++gpu->clock;
    if (!entry->executable && !entry->is_refused && (entry->sightings++ > gpu->patience || is_wanted_now))
        build(gpu, entry);
    if (entry->executable) entry->launches++, gpu->graph_launches++;
    return entry->executable;
}

/* Submitting */

static int issue_all(luthier_gpu *gpu, double *seconds, luthier_error *error) {
    cu_handle graph = find_graph(gpu, seconds != NULL);
    int status = seconds ? luthier_cuda_start_timing(gpu, seconds, error) : 0;
    if (!graph)
        EACH_COMMAND(command) status = status ? status : issue(gpu, command, error);
    else if (!status)
        status = luthier_cuda_check(gpu, gpu->GraphLaunch(graph, gpu->stream), error, "launch a graph of %zu steps",
                                    gpu->command_count);
    return seconds && !status ? luthier_cuda_stop_timing(gpu, error) : status;
}

void luthier_cuda_gather(luthier_gpu *gpu) { gpu->is_gathering = true; }

int luthier_cuda_submit(luthier_gpu *gpu, double *seconds, luthier_error *error) {
    gpu->is_gathering = false;
    if (!gpu->command_count) return 0;
    int status = luthier_cuda_enter(gpu, error);
    if (!status) status = luthier_cuda_leave(gpu, issue_all(gpu, seconds, error));
    gpu->command_count = gpu->command_bytes = 0;
    return status;
}

int luthier_cuda_add(luthier_gpu *gpu, cuda_command command, const uintptr_t *values, luthier_error *error) {
    if (size_of(&command) > CUDA_COMMAND_BYTES - gpu->command_bytes) {
        int status = luthier_cuda_submit(gpu, NULL, error);
        if (status) return status;
        gpu->is_gathering = true;
    }
    char *place = gpu->commands + gpu->command_bytes;
    memcpy(place, &command, sizeof command);
    if (command.count) memcpy(place + sizeof command, values, command.count * sizeof *values);
    gpu->command_count++, gpu->command_bytes += size_of(&command);
    return gpu->is_gathering ? 0 : luthier_cuda_submit(gpu, NULL, error);
}
