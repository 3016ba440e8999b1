// A stand-in for libcuda, which runs kernels on the processor and ends the process at any misuse of the driver API.
// CUDA_STAND_IN is the folder that cuda_stand_in.py fills. CUDA_STAND_IN_CARDS lists the cards' architectures.
// Work waits in its stream until that is synchronised, so nothing can rely on its being done sooner.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdarg>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>

#include "cuda_blocks.h"

using std::string;
using Address = unsigned long long;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_BINARY_FOR_GPU = 209 };
enum { INVALID_PTX = 218, UNSUPPORTED_PTX_VERSION = 222, NOT_FOUND = 500 };
constexpr size_t PAGE = 4096, MEMORY = 2ul << 30, MOST_THREADS = 1024, MOST_BLOCKS = 0x7FFFFFFF;
constexpr char POISON = -1;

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
struct Stream : Object {
    std::vector<std::function<void()>> work;
};
struct Event : Object {
    bool is_recorded, is_done;
    long order;
    std::chrono::steady_clock::time_point time;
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
struct Allocation : Object {
    size_t size;
};

static std::mutex lock;
static pid_t started;
static std::vector<Card> cards;
static std::map<void *, Object *> objects;
static std::map<Address, Allocation *> allocations;
static thread_local std::vector<Card *> contexts;

static struct Leaks {
    ~Leaks() {
        if (started != getpid()) return;
        for (auto &[handle, object] : objects) REQUIRE(!object->is_live, "a leaked %s", object->kind);
        for (Card &card : cards) REQUIRE(!card.retained, "a leaked context");
        REQUIRE(contexts.empty(), "a context is still current");
    }
} leaks;

#define STARTED                                     \
    std::lock_guard<std::mutex> held(lock);         \
    REQUIRE(started, "%s before cuInit", __func__); \
    REQUIRE(started == getpid(), "%s in a forked child", __func__)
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

static Card &card_of(int device) {
    REQUIRE(device >= 0 && device < (int)cards.size(), "an invalid device");
    return cards[device];
}

static void *inside(Address address, size_t size) {
    auto found = allocations.upper_bound(address);
    REQUIRE(found != allocations.begin(), "an address outside any allocation");
    --found;
    REQUIRE(address - found->first + size <= found->second->size, "%zu bytes outside any allocation", size);
    valid(found->second, "allocation");
    return (void *)address;
}

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static string recorded(const string &path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

// The path, without a suffix, of the files that were recorded when NVRTC compiled this kernel.
static string stem_of(const string &kernel, int architecture) {
    char folder[PATH_MAX];
    string link = setting("CUDA_STAND_IN", "") + "/" + kernel + ".sm" + std::to_string(architecture);
    REQUIRE(realpath(link.c_str(), folder), "NVRTC never made %s", kernel.c_str());
    return string(folder) + "/kernels";
}

static Function *read_function(const string &ptx, size_t at, const string &name, const string &stem) {
    Function *function = create<Function>("function");
    string head = ptx.substr(at, ptx.find('{', at) - at);
    for (size_t next = 0; (next = head.find(".param .", next)) != string::npos; next++)
        function->sizes.push_back(atoi(&head[next + 9]) / 8);
    size_t bound = head.find(".maxntid ");
    function->most_threads = bound == string::npos ? MOST_THREADS : atoi(&head[bound + 9]);
    string source = recorded(stem + ".cu");
    function->meets = source.find("__syncthreads") != string::npos || source.find("__shfl") != string::npos;
    void *library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    REQUIRE(library && (function->entry = (Entry)dlsym(library, ("run_" + name).c_str())), "%s", dlerror());
    return function;
}

// The name of its first kernel, and its architecture.
static string read_cubin(const char *image, int &architecture) {
    REQUIRE((uintptr_t)image % 8 == 0, "a cubin that is not aligned");
    auto *header = (const Elf64_Ehdr *)image;
    REQUIRE(header->e_machine == EM_CUDA, "an ELF file that is no cubin");
    architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF;
    auto *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    for (int number = 0; number < header->e_shnum; number++) {
        const char *name = image + sections[header->e_shstrndx].sh_offset + sections[number].sh_name;
        if (!strncmp(name, ".text.", 6)) return name + 6;
    }
    violation("a cubin without kernels");
}

static int refuse_ptx(int code, const char *why, unsigned count, const int *options, void **values) {
    char *log = nullptr;
    size_t capacity = 0;
    for (unsigned number = 0; number < count; number++) {
        if (options[number] == 5) log = (char *)values[number];
        if (options[number] == 6) capacity = (size_t)values[number];
    }
    if (log) snprintf(log, capacity, "ptxas fatal: %s", why);
    return code;
}

extern "C" {

int cuGetErrorName(int code, const char **name) {
    static const std::map<int, const char *> NAMES = {
        {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
        {NO_DEVICE, "CUDA_ERROR_NO_DEVICE"},
        {NO_BINARY_FOR_GPU, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
        {INVALID_PTX, "CUDA_ERROR_INVALID_PTX"},
        {UNSUPPORTED_PTX_VERSION, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"},
        {NOT_FOUND, "CUDA_ERROR_NOT_FOUND"},
    };
    *name = NAMES.count(code) ? NAMES.at(code) : nullptr;
    return *name ? 0 : INVALID_VALUE;
}

int cuGetErrorString(int, const char **text) { return *text = "the stand-in refused", 0; }
int cuDriverGetVersion(int *version) { return *version = 12090, 0; }

int cuInit(unsigned flags) {
    std::lock_guard<std::mutex> held(lock);
    REQUIRE(!flags, "cuInit with flags");
    REQUIRE(!started || started == getpid(), "cuInit in a forked child");
    if (started) return 0;
    std::istringstream listed(setting("CUDA_STAND_IN_CARDS", "61"));
    for (int architecture; listed >> architecture;) cards.push_back({architecture, 0});
    if (cards.empty()) return NO_DEVICE;
    return started = getpid(), 0;
}

int cuDeviceGetCount(int *count) {
    STARTED;
    return *count = cards.size(), 0;
}

int cuDeviceGet(int *device, int index) {
    STARTED;
    return card_of(*device = index), 0;
}

int cuDeviceGetName(char *name, int capacity, int device) {
    STARTED;
    return snprintf(name, capacity, "CPU stand-in for sm_%d", card_of(device).architecture), 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    STARTED;
    int architecture = card_of(device).architecture;
    std::map<int, int> known = {
        {1, MOST_THREADS}, {5, MOST_BLOCKS}, {8, 48 << 10}, {75, architecture / 10}, {76, architecture % 10}};
    REQUIRE(known.count(attribute), "the unknown attribute %d", attribute);
    return *value = known[attribute], 0;
}

int cuDeviceTotalMem_v2(size_t *size, int device) {
    STARTED;
    return card_of(device), *size = MEMORY, 0;
}

int cuDevicePrimaryCtxRetain(Card **context, int device) {
    STARTED;
    return (*context = &card_of(device))->retained++, 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    STARTED;
    Card &card = card_of(device);
    REQUIRE(card.retained--, "a context is released that was not retained");
    for (auto &[handle, object] : objects)
        REQUIRE(card.retained || object->card != &card || !object->is_live, "a leaked %s", object->kind);
    return 0;
}

int cuCtxPushCurrent_v2(Card *context) {
    STARTED;
    REQUIRE(context >= &cards.front() && context <= &cards.back() && context->retained, "an invalid context");
    return contexts.push_back(context), 0;
}

int cuCtxPopCurrent_v2(Card **context) {
    STARTED;
    REQUIRE(!contexts.empty(), "there is no context to pop");
    if (context) *context = contexts.back();
    return contexts.pop_back(), 0;
}

int cuCtxGetCurrent(Card **context) {
    STARTED;
    return *context = contexts.empty() ? nullptr : contexts.back(), 0;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags <= 1, "a stream with unknown flags");
    return *stream = create<Stream>("stream"), 0;
}

int cuStreamSynchronize(Stream *stream) {
    IN_CONTEXT;
    for (auto &each : valid(stream, "stream")->work) each();
    return stream->work.clear(), 0;
}

int cuStreamDestroy_v2(Stream *stream) {
    IN_CONTEXT;
    REQUIRE(valid(stream, "stream")->work.empty(), "a stream is destroyed with work in it");
    return stream->is_live = false, 0;
}

int cuModuleLoadDataEx(Module **module, const char *image, unsigned count, int *options, void **values) {
    IN_CONTEXT;
    bool is_cubin = !strncmp(image, ELFMAG, SELFMAG);
    int built, own = contexts.back()->architecture;
    string first;
    if (is_cubin) {
        first = read_cubin(image, built);
        if (built / 10 != own / 10 || built > own) return NO_BINARY_FOR_GPU;
    } else {
        const char *version = strstr(image, ".version "), *target = strstr(image, ".target sm_");
        const char *entry = strstr(image, ".entry ");
        if (!version || !target || !entry) return refuse_ptx(INVALID_PTX, "syntax error", count, options, values);
        if (atof(version + 9) > std::stod(setting("CUDA_STAND_IN_PTX", "99")))
            return refuse_ptx(UNSUPPORTED_PTX_VERSION, "unsupported .version", count, options, values);
        if ((built = atoi(target + 11)) > own)
            return refuse_ptx(INVALID_PTX, "a newer .target", count, options, values);
        first = string(entry + 7, strcspn(entry + 7, "( \n"));
    }
    string stem = stem_of(first, built), ptx = recorded(stem + ".ptx");
    string made = is_cubin ? recorded(stem + ".cubin") : ptx + '\0';
    REQUIRE(!memcmp(image, made.data(), made.size()), "a module that is not what NVRTC made");
    std::ofstream(setting("CUDA_STAND_IN", "") + "/loads", std::ios::app) << (is_cubin ? "cubin\n" : "ptx\n");
    *module = create<Module>("module");
    for (size_t at = 0; (at = ptx.find(".entry ", at)) != string::npos;) {
        at += 7;
        string name = ptx.substr(at, strcspn(&ptx[at], "( \n"));
        (*module)->functions[name] = read_function(ptx, at, name, stem);
    }
    return 0;
}

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
    IN_CONTEXT;
    if (!valid(module, "module")->functions.count(name)) return NOT_FOUND;
    return *function = module->functions[name], 0;
}

int cuModuleUnload(Module *module) {
    IN_CONTEXT;
    for (auto &[name, function] : valid(module, "module")->functions) function->is_live = false;
    return module->is_live = false, 0;
}

int cuFuncGetAttribute(int *value, int attribute, Function *function) {
    IN_CONTEXT;
    REQUIRE(attribute == 0, "the unknown attribute %d", attribute);
    return *value = valid(function, "function")->most_threads, 0;
}

// Between inaccessible pages, full of NaN. It is aligned to 16 bytes, less than the driver's 256, to end near the page.
int cuMemAlloc_v2(Address *address, size_t size) {
    IN_CONTEXT;
    REQUIRE(size, "an allocation of 0 bytes");
    if (size > MEMORY) return OUT_OF_MEMORY;
    size_t pages = round_up(size, PAGE);
    char *start = (char *)mmap(nullptr, pages + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    if (mprotect(start, pages, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    memset(start, POISON, pages);
    *address = (Address)start + pages - round_up(size, 16);
    (allocations[*address] = create<Allocation>("allocation"))->size = size;
    return 0;
}

int cuMemFree_v2(Address address) {
    IN_CONTEXT;
    REQUIRE(allocations.count(address), "an invalid allocation");
    Allocation *allocation = valid(allocations[address], "allocation");
    size_t pages = round_up(allocation->size, PAGE);
    char *start = (char *)(address / PAGE * PAGE), *data = (char *)address;
    for (char *at = start; at < start + pages; at = at + 1 == data ? data + allocation->size : at + 1)
        REQUIRE((at >= data && at < data + allocation->size) || *at == POISON, "a kernel wrote outside an allocation");
    mmap(start, pages, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return allocation->is_live = false, 0;
}

int cuMemcpyHtoDAsync_v2(Address to, const void *from, size_t size, Stream *stream) {
    IN_CONTEXT;
    inside(to, size);
    return valid(stream, "stream")->work.push_back([=] { memcpy(inside(to, size), from, size); }), 0;
}

int cuMemcpyDtoHAsync_v2(void *to, Address from, size_t size, Stream *stream) {
    IN_CONTEXT;
    inside(from, size);
    return valid(stream, "stream")->work.push_back([=] { memcpy(to, inside(from, size), size); }), 0;
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t size, Stream *stream) {
    IN_CONTEXT;
    inside(to, size), inside(from, size);
    REQUIRE(to + size <= from || from + size <= to, "a copy onto itself");
    return valid(stream, "stream")->work.push_back([=] { memcpy(inside(to, size), inside(from, size), size); }), 0;
}

// The real driver cannot count `parameters`. Luthier ends them with a null, and so this one can.
int cuLaunchKernel(Function *function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream *stream, void **parameters,
                   void **extra) {
    IN_CONTEXT;
    valid(function, "function");
    REQUIRE(grid_y == 1 && grid_z == 1 && threads_y == 1 && threads_z == 1 && !shared && !extra, "not implemented");
    REQUIRE(grid && grid <= MOST_BLOCKS, "a grid of %u blocks", grid);
    REQUIRE(threads && threads <= function->most_threads, "a block of %u threads", threads);
    std::vector<Address> values, pointers;
    for (int size : function->sizes) {
        REQUIRE(*parameters, "too few parameters");
        values.push_back(0);
        memcpy(&values.back(), *parameters++, size);
        if (size == 8) inside(values.back(), 0), pointers.push_back(values.back());
    }
    REQUIRE(!*parameters, "too many parameters");
    valid(stream, "stream")->work.push_back([=] {
        for (Address each : pointers) inside(each, 0);
        blocks::run(valid(function, "function")->entry, values.data(), grid, threads, function->meets);
    });
    return 0;
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(!flags, "an event with flags");
    return *event = create<Event>("event"), 0;
}

int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT;
    static long count;
    valid(event, "event")->is_recorded = true, event->is_done = false, event->order = count++;
    valid(stream, "stream")->work.push_back([=] {
        event->is_done = true, event->time = std::chrono::steady_clock::now();
    });
    return 0;
}

int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    IN_CONTEXT;
    REQUIRE(valid(start, "event")->is_recorded && valid(end, "event")->is_recorded, "an event that was not recorded");
    REQUIRE(start->is_done && end->is_done, "an event that has not happened yet");
    REQUIRE(start->order < end->order, "events in the wrong order");
    return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), 0;
}

int cuEventDestroy_v2(Event *event) {
    IN_CONTEXT;
    return valid(event, "event")->is_live = false, 0;
}
}
