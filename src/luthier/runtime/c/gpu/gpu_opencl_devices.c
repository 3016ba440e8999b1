/* Finds an OpenCL driver, and opens one of its devices. */
#include "gpu_opencl.h"

#include "checksum.h"

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64, MOST_DIMENSIONS = 16, LONGEST_TEXT = 1024 };

#if defined(_WIN32)
static const char *const LIBRARIES[] = {"OpenCL.dll", NULL};
#define REMEDY "install the GPU's driver"
#elif defined(__ANDROID__)
#if defined(__LP64__)
#define IN_VENDOR(name) "/vendor/lib64/" name, "/system/vendor/lib64/" name
#else
#define IN_VENDOR(name) "/vendor/lib/" name, "/system/vendor/lib/" name
#endif
/* An app may load only bare names. The paths are for programs that a shell starts. */
static const char *const LIBRARIES[] = {"libOpenCL.so", "libOpenCL-pixel.so", "libOpenCL-car.so", "libGLES_mali.so",
                                        "libPVROCL.so", "libOpenCL.so.1", IN_VENDOR("libOpenCL.so"),
                                        IN_VENDOR("libOpenCL-pixel.so"), IN_VENDOR("egl/libGLES_mali.so"),
                                        IN_VENDOR("libPVROCL.so"), NULL};
#define REMEDY "name libOpenCL.so in <uses-native-library> in the app's manifest"
#else
static const char *const LIBRARIES[] = {"libOpenCL.so.1", "libOpenCL.so", "libmali.so", NULL};
#define REMEDY "install the GPU's OpenCL driver"
#endif

typedef struct {
    cl_handle platform, device;
} place;

/* The name of a function that is missing, or NULL. */
static const char *bind(luthier_gpu *gpu, void *library) {
    /* Pixel phones hand out the functions only through these two. */
    void (*enable)(void) = system_find_symbol(library, "enableOpenCL");
    void *(*find)(const char *) = enable ? system_find_symbol(library, "loadOpenCLPointer") : NULL;
    if (enable) enable();
#define BIND(result, name, ...) \
    if (!(gpu->name = find ? find("cl" #name) : system_find_symbol(library, "cl" #name))) return "cl" #name;
    OPENCL_FUNCTIONS(BIND)
    return NULL;
}

/* Some drivers that run on the processor claim every type. */
static uint64_t type_of(luthier_gpu *gpu, cl_handle device) {
    uint64_t type = 0;
    gpu->GetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    return type & CL_DEVICE_TYPE_CPU ? CL_DEVICE_TYPE_CPU : type & CL_DEVICE_TYPE_GPU;
}

static int list_devices(luthier_gpu *gpu, place places[MOST_DEVICES]) {
    cl_handle platforms[MOST_PLATFORMS], devices[MOST_DEVICES];
    uint32_t platform_count = 0, device_count;
    int count = 0, gpus = 0;
    if (gpu->GetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count)) return 0;
    for (uint32_t p = 0; p < platform_count && p < MOST_PLATFORMS; p++) {
        if (gpu->GetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MOST_DEVICES, devices, &device_count)) continue;
        for (uint32_t d = 0; d < device_count && count < MOST_DEVICES; d++, count++) {
            int at = type_of(gpu, devices[d]) == CL_DEVICE_TYPE_GPU ? gpus++ : count;
            memmove(places + at + 1, places + at, (size_t)(count - at) * sizeof *places);
            places[at] = (place){platforms[p], devices[d]};
        }
    }
    return count;
}

/* Takes the first library that has a device. Of those that fail, the one that got furthest is reported. */
static int find_device(luthier_gpu *gpu, int32_t index, luthier_error *error) {
    const char *given[] = {getenv("LUTHIER_OPENCL_LIBRARY"), NULL};
    const char *const *names = *given && **given ? given : LIBRARIES;
    char reason[256] = "", failure[256];
    for (; *names; names++) {
        void *library = system_load_library(*names, failure, sizeof failure);
        if (!library) {
            if (!*reason) memcpy(reason, failure, sizeof reason);
            continue;
        }
        const char *missing = bind(gpu, library);
        place places[MOST_DEVICES];
        int count = missing ? 0 : list_devices(gpu, places);
        if (!count) {
            snprintf(reason, sizeof reason, "%s has no %s", *names, missing ? missing : "devices");
            continue;
        }
        gpu->process = system_process();
        if (index < 0 || index >= count) return gpu_no_such_device(error, "OpenCL", index, count);
        gpu->platform = places[index].platform, gpu->device = places[index].device;
        return 0;
    }
    return luthier_fail(error, LUTHIER_NO_GPU,
                        "no OpenCL driver was found (%s); " REMEDY ", or set LUTHIER_OPENCL_LIBRARY to its path",
                        reason);
}

/* OpenCL refuses a buffer that is too short, so the text is read whole and then cut. Returns its checksum. */
static uint64_t read_text(luthier_gpu *gpu, uint32_t name, char *text, size_t capacity) {
    char whole[LONGEST_TEXT] = "";
    if (name == CL_PLATFORM_VERSION)
        gpu->GetPlatformInfo(gpu->platform, name, sizeof whole - 1, whole, NULL);
    else
        gpu->GetDeviceInfo(gpu->device, name, sizeof whole - 1, whole, NULL);
    snprintf(text, capacity, "%s", whole);
    return luthier_checksum(whole, strlen(whole));
}

static size_t least(uint64_t first, size_t second) { return first < second ? (size_t)first : second; }

static bool has_extension(luthier_gpu *gpu, const char *name) {
    enum { CAPACITY = 1 << 16 };
    char *list = calloc(CAPACITY + 1, 1);
    size_t length = strlen(name);
    bool found = false;
    if (list && !gpu->GetDeviceInfo(gpu->device, CL_DEVICE_EXTENSIONS, CAPACITY, list, NULL))
        for (const char *at = list; *at && !found; at++)
            found = (at == list || at[-1] == ' ') && !strncmp(at, name, length) && (!at[length] || at[length] == ' ');
    free(list);
    return found;
}

/* Most Adrenos are all named "QUALCOMM Adreno(TM)". Only the version has the model: "OpenCL 2.0 Adreno(TM) 640". */
static void name_adreno(luthier_gpu_facts *facts, const char *version) {
    char *brand = strstr(facts->name, "Adreno");
    const char *model = strstr(version, "Adreno");
    if (brand && model && !strncmp(model, brand, strlen(brand)))
        snprintf(brand, sizeof facts->name - (size_t)(brand - facts->name), "%s", model);
}

static int read_facts(luthier_gpu *gpu, luthier_gpu_facts *facts, luthier_error *error) {
    *facts = (luthier_gpu_facts){.is_processor = type_of(gpu, gpu->device) == CL_DEVICE_TYPE_CPU};
    char version[64];
    gpu->device_key = read_text(gpu, CL_DEVICE_NAME, facts->name, sizeof facts->name);
    read_text(gpu, CL_DEVICE_VENDOR, facts->vendor, sizeof facts->vendor);
    uint64_t versions[] = {read_text(gpu, CL_DRIVER_VERSION, facts->driver, sizeof facts->driver),
                           read_text(gpu, CL_PLATFORM_VERSION, NULL, 0),
                           read_text(gpu, CL_DEVICE_VERSION, version, sizeof version)};
    gpu->driver_key = luthier_checksum(versions, sizeof versions);
    name_adreno(facts, version);
    if (!strncmp(version, "OpenCL 1.0", 10) || !strncmp(version, "OpenCL 1.1", 10))
        return luthier_fail(error, LUTHIER_NO_GPU, "%s has only %s, and 1.2 is needed; update its driver", facts->name,
                            version);
    size_t group = 0, sides[MOST_DIMENSIONS] = {0}, width = 0, height = 0;
    uint64_t shared = 0, arithmetic = 0;
    uint32_t has_images = 0;
#define READ(name, value) gpu->GetDeviceInfo(gpu->device, CL_DEVICE_##name, sizeof value, &value, NULL)
    int32_t code = READ(MAX_WORK_GROUP_SIZE, group);
    if (!code) code = READ(MAX_WORK_ITEM_SIZES, sides);
    if (!code) code = READ(LOCAL_MEM_SIZE, shared);
    if (!code) code = READ(MAX_MEM_ALLOC_SIZE, facts->largest_size);
    if (!READ(IMAGE_SUPPORT, has_images) && has_images && !READ(IMAGE2D_MAX_WIDTH, width) &&
        !READ(IMAGE2D_MAX_HEIGHT, height))
        facts->image_extent = least(width, height);
    if (READ(MAX_COMPUTE_UNITS, facts->units)) facts->units = 0;
    if (!READ(SINGLE_FP_CONFIG, arithmetic)) gpu->divides_exactly = arithmetic & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    facts->has_half = gpu->has_half = has_extension(gpu, "cl_khr_fp16");
    gpu->has_dot = has_extension(gpu, "cl_khr_integer_dot_product") && !strncmp(version, "OpenCL 3.", 9);
    gpu->has_arm_dot = has_extension(gpu, "cl_arm_integer_dot_product_int8");
    facts->most_threads = least(group, *sides), facts->shared_bytes = least(shared, INT32_MAX);
    return luthier_opencl_check(code, error, "read the limits of %s", facts->name) ? LUTHIER_NO_GPU : 0;
}

static int start(luthier_gpu *gpu, const char *name, luthier_error *error) {
    int32_t code;
    intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)gpu->platform, 0};
    gpu->context = gpu->CreateContext(properties, 1, &gpu->device, NULL, NULL, &code);
    if (!code) {
        gpu->queue = gpu->CreateCommandQueue(gpu->context, gpu->device, 0, &code);
        if (code) gpu->ReleaseContext(gpu->context);
    }
    return luthier_opencl_check(code, error, "open %s", name) ? LUTHIER_NO_GPU : 0;
}

int luthier_open_opencl(int32_t index, luthier_gpu **opened, luthier_gpu_facts *facts, luthier_error *error) {
    static gpu_gate gate = {.api = "opencl"};
    *opened = NULL;
    if (!gpu_enter(&gate)) return gpu_refuse_child(error, LUTHIER_NO_GPU);
    luthier_gpu *gpu = calloc(1, sizeof *gpu);
    int status = gpu ? find_device(gpu, index, error) : gpu_no_memory(error);
    if (!status) status = read_facts(gpu, facts, error);
    if (!status) status = start(gpu, facts->name, error);
    gpu_leave(&gate, gpu && gpu->process);
    if (status)
        free(gpu);
    else
        *opened = gpu;
    return status;
}
