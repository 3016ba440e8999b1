/* Runs a kernel whose basic blocks count themselves, and writes the counts. counting.py writes the request. */
#include "system.h"

#include "pool.h"

static size_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
    return (size_t)value;
}

static void *filled(size_t size, size_t word) {
    size_t *memory = mmap(NULL, size + sizeof word, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) exit(3);
    for (size_t i = 0; word && i * sizeof word < size; i++) memory[i] = word;
    return memory;
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[count - 1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 4;
    size_t blocks = number(), buffer_count = number();
    void *buffers[buffer_count];
    for (size_t i = 0; i < buffer_count; i++) {
        size_t size = number();
        buffers[i] = filled(size, number());
    }
    for (size_t function = 0, functions = number(); function < functions; function++) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "function%zu", function);
        size_t items = number(), scratch_size = number(), parameter_count = number();
        void *parameters[parameter_count + 1];
        for (size_t i = 0; i < parameter_count; i++) parameters[i] = buffers[number()];
        if (((luthier_kernel)dlsym(library, symbol))(parameters, 0, items, filled(scratch_size, 0), 0) != 0) return 5;
        fwrite(dlsym(library, "counts"), sizeof(int64_t), blocks, stdout);
    }
    return 0;
}
