// A stand-in for libcuda, which runs kernels on the processor and ends the process at any misuse of the driver API.
// CUDA_STAND_IN is the folder that cuda_stand_in.py fills. CUDA_STAND_IN_CARDS lists the cards' architectures.
// With CUDA_STAND_IN_CALLS, the file "calls" lists them. CUDA_STAND_IN_TICK is the events' step, in milliseconds.
#include <dlfcn.h>
#include <elf.h>

#include <climits>
#include <sstream>

#include "cuda_work.h"

static Card &card_of(int device) {
    REQUIRE(device >= 0 && device < (int)cards.size(), "an invalid device");
    return cards[device];
}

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
        {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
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
    note_call(__func__);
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
    std::map<int, int> known = {{1, MOST_THREADS}, {5, MOST_BLOCKS},        {8, 48 << 10},
                                {16, 20},          {75, architecture / 10}, {76, architecture % 10}};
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

// For tests: how often a function has been called, or how many "kernels", "uploads", "downloads", "copies" within the
// device, "pageable" transfers and "waits" of the host there have been.
long stand_in_count(const char *name) {
    std::lock_guard<std::mutex> held(lock);
    return counts[name];
}

long stand_in_live(const char *kind) {
    std::lock_guard<std::mutex> held(lock);
    long count = 0;
    for (auto &[handle, object] : objects) count += object->is_live && !strcmp(object->kind, kind);
    return count;
}

// The `number`-th call of a function from now on will do nothing, and return `code`.
void stand_in_fail(const char *name, long number, int code) {
    std::lock_guard<std::mutex> held(lock);
    faults[name] = {counts[name] + number, code};
}
}
