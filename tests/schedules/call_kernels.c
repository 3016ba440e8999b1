/* Calls kernels on buffers between guard pages, for a CPU that the tests themselves do not run on.
 * Reads what harness.py writes, as 64-bit numbers and bytes, and writes the buffers back. */
#include "system.h"

#include "pool.h"

static size_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
    return (size_t)value;
}

static char *fenced(size_t size, bool at_start) {
    size_t page = system_page_size(), pages = system_round_up(size, page);
    char *memory = mmap(NULL, pages + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || (pages && mprotect(memory + page, pages, PROT_READ | PROT_WRITE) != 0)) exit(3);
    return memory + page + (at_start ? 0 : pages - size);
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[count - 1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 4;
    size_t at_start = number(), buffer_count = number(), sizes[buffer_count];
    char *buffers[buffer_count];
    for (size_t i = 0; i < buffer_count; i++) {
        buffers[i] = fenced(sizes[i] = number(), at_start);
        if (fread(buffers[i], 1, sizes[i], stdin) != sizes[i]) return 2;
    }
    for (size_t function = 0, functions = number(); function < functions; function++) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "function%zu", function);
        size_t scratch_size = number(), parameter_count = number();
        void *parameters[parameter_count + 1], *scratch = fenced(scratch_size, at_start);
        for (size_t i = 0; i < parameter_count; i++) parameters[i] = buffers[number()];
        for (size_t ranges = number(); ranges > 0; ranges--) {
            int64_t begin = number(), end = number(), done = number();
            if (done == 0) memset(scratch, 0xFF, scratch_size);
            if (((luthier_kernel)dlsym(library, symbol))(parameters, begin, end, scratch, done) != 0) return 5;
        }
    }
    for (size_t i = 0; i < buffer_count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
    return 0;
}
