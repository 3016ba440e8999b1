// The stand-in driver's launches and copies, alone and in graphs. The structures are as cuda.h lays them out.
#pragma once

#include <set>

#include "cuda_streams.h"

constexpr size_t MOST_PITCH = 0x7FFFFFFF;
enum { HOST_MEMORY = 1, DEVICE_MEMORY = 2 };

struct KernelNodeParams {
    Function *func;
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    void **kernelParams, **extra, *kern, *ctx;
};

struct Memcpy3D {
    size_t srcXInBytes, srcY, srcZ, srcLOD;
    int srcMemoryType;
    Address srcHost, srcDevice, srcArray, reserved0;
    size_t srcPitch, srcHeight, dstXInBytes, dstY, dstZ, dstLOD;
    int dstMemoryType;
    Address dstHost, dstDevice, dstArray, reserved1;
    size_t dstPitch, dstHeight, WidthInBytes, Height, Depth;
};

struct Node {
    Work work;
    std::vector<Node *> dependencies;
};
struct Graph : Object {
    std::vector<Node *> nodes;
};
struct Executable : Object {
    std::shared_ptr<std::vector<Work>> work;
    Mark last_launch;
};

// The real driver cannot count the parameters. Luthier ends them with a null, and so this one can.
static Work launching(const KernelNodeParams &given) {
    Function *function = valid(given.func, "function");
    unsigned grid = given.gridDimX, threads = given.blockDimX;
    bool is_flat = given.gridDimY == 1 && given.gridDimZ == 1 && given.blockDimY == 1 && given.blockDimZ == 1;
    REQUIRE(is_flat && !given.sharedMemBytes && !given.extra && !given.kern && !given.ctx, "not implemented");
    REQUIRE(grid && grid <= MOST_BLOCKS, "a grid of %u blocks", grid);
    REQUIRE(threads && threads <= function->most_threads, "a block of %u threads", threads);
    std::vector<Address> values, pointers;
    void **parameters = given.kernelParams;
    for (int size : function->sizes) {
        REQUIRE(*parameters, "too few parameters");
        values.push_back(0);
        memcpy(&values.back(), *parameters++, size);
        if (size == 8) inside(values.back(), 0), pointers.push_back(values.back());
    }
    REQUIRE(!*parameters, "too many parameters");
    return [=] {
        for (Address each : pointers) inside(each, 0);
        blocks::run(valid(function, "function")->entry, values.data(), grid, threads, function->meets);
        counts["kernels"]++;
    };
}

// Memory must be valid both now and when the copy runs. Even pageable memory is read only then.
static Work copying(Address to, int to_type, Address from, int from_type, size_t size, bool must_be_pinned = false) {
    auto is_locked = [=](Address address, int type) {
        REQUIRE(type == HOST_MEMORY || type == DEVICE_MEMORY, "the memory type %d", type);
        return type == HOST_MEMORY ? is_pinned((void *)address, size) : inside(address, size) != nullptr;
    };
    bool is_to_locked = is_locked(to, to_type), is_pageable = !is_locked(from, from_type) || !is_to_locked;
    REQUIRE(!is_pageable || !must_be_pinned, "pageable memory in a graph");
    REQUIRE(to + size <= from || from + size <= to, "a copy onto itself");
    return [=] {
        is_locked(to, to_type), is_locked(from, from_type);
        memcpy((void *)to, (void *)from, size);
        counts[from_type == HOST_MEMORY ? "uploads" : to_type == HOST_MEMORY ? "downloads" : "copies"]++;
        counts["pageable"] += is_pageable;
    };
}

static void check_plane(const Memcpy3D *copy) {
    REQUIRE(!copy->srcLOD && !copy->dstLOD && !copy->reserved0 && !copy->reserved1, "a reserved field is set");
    REQUIRE(copy->WidthInBytes && copy->Height && copy->Depth == 1, "a copy that is not one plane");
    REQUIRE(!(copy->srcXInBytes | copy->srcY | copy->srcZ | copy->dstXInBytes | copy->dstY | copy->dstZ),
            "not implemented");
    for (size_t height : {copy->srcHeight, copy->dstHeight})
        REQUIRE(!height || height >= copy->Height, "a height of %zu", height);
}

static int add_node(Node **node, Graph *graph, Node *const *dependencies, size_t count, Work work) {
    std::set<Node *> known(valid(graph, "graph")->nodes.begin(), graph->nodes.end());
    for (size_t number = 0; number < count; number++)
        REQUIRE(known.erase(dependencies[number]), "a dependency that is repeated, or not of the graph");
    return graph->nodes.push_back(*node = new Node{work, {dependencies, dependencies + count}}), 0;
}

static void schedule(Node *node, std::set<Node *> &seen, std::vector<Work> &order) {
    if (!seen.insert(node).second) return;
    for (Node *earlier : node->dependencies) schedule(earlier, seen, order);
    order.push_back(node->work);
}

extern "C" {

int cuLaunchKernel(Function *function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream *stream, void **parameters,
                   void **extra) {
    IN_CONTEXT;
    return enqueue(stream, launching({function, grid, grid_y, grid_z, threads, threads_y, threads_z, shared, parameters,
                                      extra, nullptr, nullptr}));
}

int cuMemcpyHtoDAsync_v2(Address to, const void *from, size_t size, Stream *stream) {
    IN_CONTEXT;
    return enqueue(stream, copying(to, DEVICE_MEMORY, (Address)from, HOST_MEMORY, size));
}

int cuMemcpyDtoHAsync_v2(void *to, Address from, size_t size, Stream *stream) {
    IN_CONTEXT;
    return enqueue(stream, copying((Address)to, HOST_MEMORY, from, DEVICE_MEMORY, size));
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t size, Stream *stream) {
    IN_CONTEXT;
    return enqueue(stream, copying(to, DEVICE_MEMORY, from, DEVICE_MEMORY, size));
}

int cuMemcpy3DAsync_v2(const Memcpy3D *copy, Stream *stream) {
    IN_CONTEXT;
    check_plane(copy);
    REQUIRE(copy->srcMemoryType == DEVICE_MEMORY && copy->dstMemoryType == DEVICE_MEMORY, "not implemented");
    for (size_t pitch : {copy->srcPitch, copy->dstPitch})
        REQUIRE(pitch >= copy->WidthInBytes && pitch <= MOST_PITCH, "a pitch of %zu", pitch);
    for (size_t row = 0; row < copy->Height; row++)
        enqueue(stream, copying(copy->dstDevice + row * copy->dstPitch, DEVICE_MEMORY,
                                copy->srcDevice + row * copy->srcPitch, DEVICE_MEMORY, copy->WidthInBytes));
    return 0;
}

int cuGraphCreate(Graph **graph, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(!flags, "a graph with flags");
    return *graph = create<Graph>("graph"), 0;
}

int cuGraphAddKernelNode_v2(Node **node, Graph *graph, Node *const *dependencies, size_t count,
                            const KernelNodeParams *launch) {
    IN_CONTEXT;
    return add_node(node, graph, dependencies, count, launching(*launch));
}

int cuGraphAddMemcpyNode(Node **node, Graph *graph, Node *const *dependencies, size_t count, const Memcpy3D *copy,
                         Card *context) {
    IN_CONTEXT;
    REQUIRE(context == contexts.back(), "a node of another context");
    check_plane(copy);
    REQUIRE(copy->Height == 1, "a copy that is not one row");
    for (size_t pitch : {copy->srcPitch, copy->dstPitch})
        if (pitch && (pitch < copy->WidthInBytes || pitch > MOST_PITCH)) return INVALID_VALUE;
    Address to = copy->dstMemoryType == HOST_MEMORY ? copy->dstHost : copy->dstDevice;
    Address from = copy->srcMemoryType == HOST_MEMORY ? copy->srcHost : copy->srcDevice;
    Work work = copying(to, copy->dstMemoryType, from, copy->srcMemoryType, copy->WidthInBytes, true);
    return add_node(node, graph, dependencies, count, work);
}

// Nodes that no dependency orders run in the opposite order to that in which they were added.
int cuGraphInstantiateWithFlags(Executable **executable, Graph *graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(!flags, "a graph with flags");
    auto order = std::make_shared<std::vector<Work>>();
    std::set<Node *> seen;
    for (size_t number = valid(graph, "graph")->nodes.size(); number--;) schedule(graph->nodes[number], seen, *order);
    return (*executable = create<Executable>("executable graph"))->work = order, 0;
}

int cuGraphDestroy(Graph *graph) {
    IN_CONTEXT;
    for (Node *node : valid(graph, "graph")->nodes) delete node;
    return graph->is_live = false, 0;
}

int cuGraphUpload(Executable *executable, Stream *stream) {
    IN_CONTEXT;
    return follow(ordered(stream), valid(executable, "executable graph")->last_launch), 0;
}

int cuGraphLaunch(Executable *executable, Stream *stream) {
    IN_CONTEXT;
    follow(ordered(stream), valid(executable, "executable graph")->last_launch);
    enqueue(stream, [work = executable->work] {
        for (Work &each : *work) each();
    });
    return executable->last_launch = end_of(stream_of(stream)), 0;
}

// A launch that is under way goes on.
int cuGraphExecDestroy(Executable *executable) {
    IN_CONTEXT;
    valid(executable, "executable graph")->work = nullptr;
    return executable->is_live = false, 0;
}
}
