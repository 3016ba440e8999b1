/* Calls of every small size back to back, each reading what other threads wrote. For the thread sanitizer. */
#include "system.h"

#include "cores.h"
#include "pool.h"

enum { MOST_ITEMS = 40 };

static int32_t count(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done) {
    /* What this thread did last in this call is in its scratch. */
    if (done && *(int64_t *)scratch != done) return 1;
    *(int64_t *)scratch = end;
    for (int64_t i = begin; i < end; i++) ((int *)arguments[0])[i]++;
    system_yield();
    return 0;
}

int main(void) {
    /* The last pools have two fast cores, and slow ones for their other threads. */
    luthier_cores mixed = {.set = {{0xFF}}, .fast = 2, .slow = {{0x3F}}};
    for (int32_t number = 0; number < 7; number++) {
        int32_t threads = number < 5 ? number + 1 : number - 2;
        int counts[MOST_ITEMS] = {0}, expected[MOST_ITEMS] = {0};
        void *arguments[] = {counts};
        luthier_pool *pool = luthier_pool_create(threads, 8, number < 5 ? NULL : &mixed);
        luthier_pool_enter(pool);
        for (int call = 0; call < 400; call++) {
            int items = call * 7 % (MOST_ITEMS + 1);
            for (int i = 0; i < items; i++) expected[i]++;
            if (luthier_pool_call(pool, count, arguments, items, call % 3 == 0)) return 1;
            if (memcmp(counts, expected, sizeof counts)) return 1;
        }
        luthier_pool_leave(pool);
        luthier_pool_destroy(pool);
    }
    return 0;
}
