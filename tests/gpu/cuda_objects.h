// The stand-in driver's objects, and what every call checks first.
#pragma once

#include <unistd.h>

#include <cstdarg>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

#include "cuda_blocks.h"

using std::string;
using Address = unsigned long long;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_BINARY_FOR_GPU = 209 };
enum { INVALID_PTX = 218, UNSUPPORTED_PTX_VERSION = 222, NOT_FOUND = 500, NOT_READY = 600 };
enum { STREAM_CAPTURE_IMPLICIT = 906 };
constexpr size_t PAGE = 4096, MEMORY = 2ul << 30, MOST_THREADS = 1024, MOST_BLOCKS = 0x7FFFFFFF;

static string setting(const char *name, const char *usual) { return getenv(name) ? getenv(name) : usual; }

static void violation(const char *format, ...) {
    char text[512];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fprintf(stderr, "CUDA stand-in: %s\n", text);
    // Also in a file, because the agent outlives a child that ends like this.
    std::ofstream(setting("CUDA_STAND_IN", "") + "/violations", std::ios::app) << text << std::endl;
    _exit(86);
}

#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

struct Card {
    int architecture, retained;
};
struct Object {
    Card *card;
    const char *kind;
    bool is_live = true;  // objects are never freed, so that a stale handle is never valid again
};
struct Function : Object {
    Entry entry;
    std::vector<int> sizes;
    unsigned most_threads;
    bool meets;
};
struct Module : Object {
    std::map<string, Function *> functions;
};

static std::mutex lock;
static pid_t started;
static std::vector<Card> cards;
static std::map<void *, Object *> objects;
static std::map<string, long> counts;
static std::map<string, std::pair<long, int>> faults;  // by function: the call that fails, and its code
static thread_local std::vector<Card *> contexts;

static struct Leaks {
    ~Leaks() {
        if (started != getpid()) return;
        for (auto &[handle, object] : objects) REQUIRE(!object->is_live, "a leaked %s", object->kind);
        for (Card &card : cards) REQUIRE(!card.retained, "a leaked context");
        REQUIRE(contexts.empty(), "a context is still current");
    }
} leaks;

static void note_call(const char *name) {
    if (getenv("CUDA_STAND_IN_CALLS"))
        std::ofstream(setting("CUDA_STAND_IN", "") + "/calls", std::ios::app) << name << "\n";
}

#define STARTED                                                     \
    std::lock_guard<std::mutex> held(lock);                         \
    REQUIRE(started, "%s before cuInit", __func__);                 \
    REQUIRE(started == getpid(), "%s in a forked child", __func__); \
    note_call(__func__);                                            \
    if (++counts[__func__] == faults[__func__].first) return faults[__func__].second
#define IN_CONTEXT \
    STARTED;       \
    REQUIRE(!contexts.empty() && contexts.back()->retained, "%s without a current context", __func__)

template <class Type> static Type *create(const char *kind) {
    Type *object = new Type{};
    object->card = contexts.back(), object->kind = kind;
    objects[object] = object;
    return object;
}

template <class Type> static Type *valid(Type *handle, const char *kind) {
    auto found = objects.find(handle);
    REQUIRE(found != objects.end() && handle->is_live && !strcmp(handle->kind, kind), "an invalid %s", kind);
    REQUIRE(handle->card == contexts.back(), "a %s of another context", kind);
    return handle;
}
