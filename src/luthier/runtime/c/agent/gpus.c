/* Opening and describing a GPU. Only a child ever loads a driver, so a broken one cannot hurt the agent. */
#include "agent.h"

#define OPENING_ALLOWANCE 60.0

/* A driver may hold even the smallest kernel to fewer threads than the device has. */
static const char PROBE[] = "__kernel void luthier_probe(__global float *values) {\n"
                            "  __local float first[1];\n"
                            "  if (get_local_id(0) == 0) first[0] = values[0];\n"
                            "  barrier(CLK_LOCAL_MEM_FENCE);\n"
                            "  values[get_global_id(0) + 1] = first[0];\n"
                            "}\n";

void read_gpu_address(request *incoming, gpu_address *address) {
    const char *api = read_text(incoming);
    address->driver = !strcmp(api, "opencl") ? &luthier_opencl : !strcmp(api, "cuda") ? &luthier_cuda : NULL;
    if (*api && !address->driver) incoming->malformed = true;
    address->index = (int32_t)read_integer(incoming, 0, INT32_MAX);
}

int child_open_gpu(const gpu_address *address, luthier_gpu **gpu, luthier_gpu_facts *facts, luthier_error *error) {
    child_begins(-1, "opening the GPU's driver", OPENING_ALLOWANCE);
    return address->driver->open(address->index, gpu, facts, error);
}

/* Shared with the child. */
typedef struct {
    gpu_address address;
    int status;
    luthier_error error;
    luthier_gpu_facts facts;
    size_t kernel_threads;
} survey;

static void describe(void *argument) {
    survey *found = argument;
    const luthier_gpu_driver *driver = found->address.driver;
    luthier_gpu *gpu;
    found->status = child_open_gpu(&found->address, &gpu, &found->facts, &found->error);
    if (found->status || driver != &luthier_opencl) return;
    luthier_gpu_program *program;
    luthier_gpu_kernel *probe;
    char log[MESSAGE_SIZE];
    child_begins(-1, "building a first kernel", OPENING_ALLOWANCE);
    found->status = driver->build(gpu, &(luthier_gpu_module){.text = PROBE}, 1, NULL, &program, log, sizeof log,
                                  &found->error);
    if (found->status) return;
    found->status = driver->find_kernel(gpu, program, "luthier_probe", &probe, &found->kernel_threads, &found->error);
}

void answer_gpu(request *incoming) {
    gpu_address address;
    read_gpu_address(incoming, &address);
    if (!address.driver) incoming->malformed = true;
    if (!request_complete(incoming)) return;
    survey *found = request_share(incoming, sizeof *found, "to describe a GPU");
    if (!found) return;
    found->address = address;
    ending end = run_in_child(describe, found);
    write_integer(end.verdict.failure ? LUTHIER_GPU_FAILED : found->status);
    write_text(end.verdict.failure ? end.verdict.message : found->error.message);
    if (!end.verdict.failure && !found->status) {
        const luthier_gpu_facts *facts = &found->facts;
        write_text(facts->name);
        write_text(facts->vendor);
        write_text(facts->driver);
        write_integer(facts->is_processor);
        write_integer(facts->architecture);
        write_integer((int64_t)facts->most_threads);
        write_integer((int64_t)facts->shared_bytes);
        write_integer((int64_t)facts->image_extent);
        write_integer((int64_t)found->kernel_threads);
        write_integer(facts->has_half);
        write_integer(facts->units);
    }
    send_frame(FRAME_ANSWER);
}
