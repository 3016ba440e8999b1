/* Put ahead of the runtime's sources, it sends the pool's one call of a kernel through slow_core.c. */
#include <stdint.h>

typedef int32_t (*held_kernel)(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done);

__attribute__((weak, visibility("default"))) int32_t run_held(held_kernel function, void *const *arguments,
                                                              int64_t begin, int64_t end, void *scratch, int64_t done);

#define kernel(...) kernel ? run_held(current->kernel, __VA_ARGS__) : 0
