// The stand-in driver's streams and events. Work runs only once the host waits for it, or for work that CUDA's rules
// order after it. So whatever lacks an ordering runs in the wrong order.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>

#include "cuda_memory.h"

using Work = std::function<void()>;
using Time = std::chrono::steady_clock::time_point;

struct Stream : Object {
    std::deque<Work> work;
    size_t done;
    bool is_blocking, is_capturing;
};

// All that a stream had been given at some moment.
struct Mark {
    Stream *stream;
    size_t count;
};

struct Event : Object {
    Mark mark;
    bool has_timing;
    long order;
    std::shared_ptr<Time> time;
};

static std::map<Card *, Stream> legacy_streams;
static std::vector<Stream *> streams;  // the others

static Mark end_of(Stream *stream) { return {stream, stream->done + stream->work.size()}; }
static bool is_reached(Mark mark) { return !mark.stream || mark.stream->done >= mark.count; }

static void run_to(Mark mark) {
    while (!is_reached(mark)) {
        Work next = std::move(mark.stream->work.front());
        mark.stream->work.pop_front();
        contexts.push_back(mark.stream->card);
        next();
        contexts.pop_back();
        mark.stream->done++;
    }
}

static int wait_for(Mark mark) {
    counts["waits"]++;
    if (is_reached(mark)) return 0;
    protect_device(PROT_READ | PROT_WRITE);
    run_to(mark);
    return protect_device(PROT_NONE), 0;
}

static void follow(Stream *stream, Mark mark) {
    if (!is_reached(mark)) stream->work.push_back([=] { run_to(mark); });
}

// Null and 1 are the current context's legacy default stream.
static Stream *stream_of(Stream *handle) {
    if ((uintptr_t)handle > 1) return valid(handle, "stream");
    Stream *legacy = &legacy_streams[contexts.back()];
    return legacy->card = contexts.back(), legacy;
}

// The legacy stream and the blocking streams wait for each other.
static Stream *ordered(Stream *handle) {
    Stream *stream = stream_of(handle), *legacy = stream_of(nullptr);
    REQUIRE(!stream->is_capturing, "a stream is used while its owner captures it");
    if (stream->is_blocking) follow(stream, end_of(legacy));
    for (Stream *other : streams)
        if (stream == legacy && other->is_blocking && other->card == legacy->card) {
            REQUIRE(!other->is_capturing, "the legacy stream is used while a blocking one is captured");
            follow(stream, end_of(other));
        }
    return stream;
}

static int enqueue(Stream *handle, Work work) { return ordered(handle)->work.push_back(work), 0; }

extern "C" {

int cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags <= 1, "a stream with unknown flags");
    streams.push_back(*stream = create<Stream>("stream"));
    return (*stream)->is_blocking = !flags, 0;
}

int cuStreamSynchronize(Stream *stream) {
    IN_CONTEXT;
    return wait_for(end_of(ordered(stream)));
}

int cuCtxSynchronize() {
    IN_CONTEXT;
    Stream *legacy = stream_of(nullptr);
    for (Stream *stream : streams)
        if (stream->card == legacy->card) {
            REQUIRE(!stream->is_capturing, "a wait for the device during a capture");
            follow(legacy, end_of(stream));
        }
    return wait_for(end_of(legacy));
}

// Its work goes on.
int cuStreamDestroy_v2(Stream *stream) {
    IN_CONTEXT;
    return valid(stream, "stream")->is_live = false, 0;
}

int cuStreamGetCtx(Stream *stream, Card **context) {
    IN_CONTEXT;
    REQUIRE((uintptr_t)stream <= 1 || (objects.count(stream) && stream->is_live), "an invalid stream");
    return *context = (uintptr_t)stream <= 1 ? contexts.back() : stream->card, 0;
}

// Only so that a test can hand over a stream in this state.
int cuStreamBeginCapture_v2(Stream *stream, int) {
    IN_CONTEXT;
    return valid(stream, "stream")->is_capturing = true, 0;
}

int cuStreamEndCapture(Stream *stream, void **graph) {
    IN_CONTEXT;
    return valid(stream, "stream")->is_capturing = false, *graph = nullptr, 0;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    IN_CONTEXT;
    bool is_legacy = (uintptr_t)stream <= 1;
    REQUIRE(is_legacy || (objects.count(stream) && stream->is_live), "an invalid stream");
    for (Stream *other : streams)
        if (is_legacy && other->is_blocking && other->is_capturing) return STREAM_CAPTURE_IMPLICIT;
    return *status = !is_legacy && stream->is_capturing, 0;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(!flags, "a wait with flags");
    return follow(ordered(stream), valid(event, "event")->mark), 0;
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0 || flags == 2, "an event with unknown flags");
    return (*event = create<Event>("event"))->has_timing = !flags, 0;
}

int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT;
    static long count;
    auto time = valid(event, "event")->time = std::make_shared<Time>();
    enqueue(stream, [=] { *time = std::chrono::steady_clock::now(); });
    return event->mark = end_of(stream_of(stream)), event->order = count++, 0;
}

int cuEventQuery(Event *event) {
    IN_CONTEXT;
    return is_reached(valid(event, "event")->mark) ? 0 : NOT_READY;
}

int cuEventSynchronize(Event *event) {
    IN_CONTEXT;
    return wait_for(valid(event, "event")->mark);
}

int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    IN_CONTEXT;
    REQUIRE(valid(start, "event")->time && valid(end, "event")->time, "an event that was not recorded");
    REQUIRE(start->has_timing && end->has_timing, "an event without timing");
    REQUIRE(is_reached(start->mark) && is_reached(end->mark), "an event that has not happened yet");
    REQUIRE(start->order < end->order, "events in the wrong order");
    double tick = std::stod(setting("CUDA_STAND_IN_TICK", "0.0005"));
    double elapsed = std::chrono::duration<double, std::milli>(*end->time - *start->time).count();
    return *milliseconds = long(elapsed / tick) * tick, 0;
}

int cuEventDestroy_v2(Event *event) {
    IN_CONTEXT;
    return valid(event, "event")->is_live = false, 0;
}
}
