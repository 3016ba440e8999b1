/* Breaks a rule of the C interface, so that the runtime's own code commits a fault which a sanitizer must catch. */
#include <pthread.h>

#include "cases.h"

static void *leave_open(void *unused) {
    open_on(1);
    return unused;
}

/* The calls are refused, so only the bookkeeping is raced for. */
static void *run_without_outputs(void *context) {
    for (int run = 0; run < 1000; run++) det_run(context, cases[0].inputs, INPUTS, NULL, OUTPUTS, NULL);
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    read_cases();
    det_context *context = open_on(1), *other;
    pthread_t thread;
    if (strcmp(arguments[1], "closed") == 0) {
        det_close(context);
        run_cases(context);
    } else if (strcmp(arguments[1], "unclosed") == 0) {
        /* On a thread that ends, so that no stale register or stack slot points at the context. */
        pthread_create(&thread, NULL, leave_open, NULL);
        pthread_join(thread, NULL);
    } else if (strcmp(arguments[1], "misaligned") == 0) {
        luthier_options zeros[2] = {{0}};
        det_open((luthier_options *)((char *)zeros + 1), &other, NULL);
    } else if (strcmp(arguments[1], "shared") == 0) {
        pthread_create(&thread, NULL, run_without_outputs, context);
        run_without_outputs(context);
        pthread_join(thread, NULL);
    }
    det_close(context);
    return 0;
}
