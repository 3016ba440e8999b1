// Runs a grid on the processor, with a fibre for each thread of a block where threads meet.
#pragma once

#include <ucontext.h>

#include <vector>

#define STAND_IN_DRIVER
#include "cuda_device.h"

[[noreturn]] __attribute__((format(printf, 1, 2))) static void violation(const char *format, ...);

#include "cuda_tensor_cores.h"

using Entry = void (*)(stand_in_thread *, const unsigned long long *);

namespace blocks {

constexpr unsigned WARP = 32, STACK = 256 << 10;
enum State { READY, AT_BARRIER, AT_SHUFFLE, AT_MMA, DONE };

struct Fibre {
    ucontext_t context;
    State state;
    int place, distance;
    float given, taken;
    stand_in_fragments *fragments;
};

static stand_in_thread now;
static std::vector<Fibre> fibres;
static ucontext_t scheduler;
static Entry entry;
static const unsigned long long *values;

static void suspend(State state, int place) {
    Fibre &own = fibres[now.thread.x];
    own.state = state, own.place = place;
    swapcontext(&own.context, &scheduler);
}

static void barrier(int place) { suspend(AT_BARRIER, place); }

static float shuffle(unsigned mask, float value, int distance, int place) {
    if (mask != ~0u || distance < 0 || distance >= (int)WARP) violation("a shuffle by %d with mask %x", distance, mask);
    Fibre &own = fibres[now.thread.x];
    own.given = value, own.distance = distance;
    suspend(AT_SHUFFLE, place);
    return own.taken;
}

static void mma(stand_in_fragments *own, int place) {
    fibres[now.thread.x].fragments = own;
    suspend(AT_MMA, place);
}

static void start() {
    entry(&now, values);
    suspend(DONE, -1);
}

static bool is_alike(const Fibre &first, const Fibre &second) {
    return first.state == second.state && first.place == second.place;
}

// Each thread runs as far ahead as it may, in an order that changes with the block, so a missing barrier shows.
static void run_warp(unsigned first, bool is_backwards) {
    unsigned count = now.size.x - first < WARP ? now.size.x - first : WARP;
    for (Fibre *lanes = &fibres[first];;) {
        for (unsigned step = 0; step < count; step++) {
            now.thread.x = first + (is_backwards ? count - 1 - step : step);
            swapcontext(&scheduler, &fibres[now.thread.x].context);
        }
        bool meets = false;
        for (unsigned lane = 0; lane < count; lane++)
            meets |= lanes[lane].state == AT_SHUFFLE || lanes[lane].state == AT_MMA;
        if (!meets) return;
        stand_in_fragments *fragments[WARP];
        for (unsigned lane = 0; lane < WARP; lane++) {
            if (lane >= count || !is_alike(lanes[lane], *lanes))
                violation("lane %u is missing from an instruction of its warp", lane);
            fragments[lane] = lanes[lane].fragments;
        }
        if (lanes->state == AT_MMA)
            tensor_cores::multiply(fragments);
        else
            for (unsigned lane = 0; lane < WARP; lane++) lanes[lane].taken = lanes[lane ^ lanes[lane].distance].given;
    }
}

static void run_block(char *stacks) {
    for (unsigned thread = 0; thread < now.size.x; thread++) {
        ucontext_t &context = fibres[thread].context;
        getcontext(&context);
        context.uc_stack = {stacks + (size_t)thread * STACK, 0, STACK};
        makecontext(&context, start, 0);
    }
    unsigned warps = (now.size.x + WARP - 1) / WARP;
    bool is_backwards = now.block.x % 2;
    do {
        for (unsigned step = 0; step < warps; step++)
            run_warp(WARP * (is_backwards ? warps - 1 - step : step), is_backwards);
        for (const Fibre &each : fibres)
            if (!is_alike(each, fibres[0])) violation("the threads of a block do not reach the same barrier");
    } while (fibres[0].state != DONE);
}

static void run(Entry kernel, const unsigned long long *arguments, unsigned grid, unsigned threads, bool meets) {
    static char *stacks = new char[1024 * STACK];
    entry = kernel, values = arguments, now = {{0}, {0}, {threads}, barrier, shuffle, mma};
    fibres.resize(threads);
    // Backwards, because no order is promised.
    for (now.block.x = grid; now.block.x--;)
        if (meets)
            run_block(stacks);
        else
            for (now.thread.x = 0; now.thread.x < threads; now.thread.x++) entry(&now, values);
}

}  // namespace blocks
