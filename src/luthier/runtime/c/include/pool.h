/* The threads that run kernels. One thread at a time uses a pool, and does a share of the work itself:
 *
 *     luthier_pool_enter(pool);
 *     status = luthier_pool_call(pool, kernel, arguments, items, false);   any number of times
 *     luthier_pool_leave(pool);
 *
 * A pool stays usable in the child of a fork. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LUTHIER_MOST_THREADS = 1024 };

/* Does the items in [begin, end), and returns 0 or the number of an error. */
typedef int32_t (*luthier_kernel)(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done);

typedef struct luthier_pool luthier_pool;

struct luthier_cores;

/* `threads` counts the caller. Each gets `scratch_size` bytes, aligned to 64, and keeps to `cores` unless that is NULL.
 * NULL if memory or threads run out. */
luthier_pool *luthier_pool_create(int32_t threads, size_t scratch_size, const struct luthier_cores *cores);
void luthier_pool_destroy(luthier_pool *pool);

/* Wakes the workers, and makes the calling thread flush denormals and keep to the cores as they do.
 * Workers for which there is no core stay asleep. */
void luthier_pool_enter(luthier_pool *pool);
/* Returns when all items are done: 0, or one of the errors that the kernel returned.
 * With `backwards`, each thread starts at the end of its share, whose data a call just before left in its cache. */
int32_t luthier_pool_call(luthier_pool *pool, luthier_kernel kernel, void *const *arguments, int64_t items,
                          bool backwards);
/* The same with an item for each thread, however slow its core is. */
int32_t luthier_pool_call_each(luthier_pool *pool, luthier_kernel kernel, void *const *arguments);
/* Restores the calling thread's floating-point mode and cores. The workers fall asleep soon after. */
void luthier_pool_leave(luthier_pool *pool);
