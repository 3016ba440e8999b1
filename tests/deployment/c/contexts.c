/* Eight threads with a context each must give the very bytes that serial runs give. They open and close at different
 * times, so the shared packed weights come and go. */
#include <pthread.h>

#include "cases.h"

enum { THREADS = 8, RUNS = 200 };

static luthier_tensor serial[CASES][OUTPUTS];

static void *use_a_context(void *argument) {
    int self = (int)(intptr_t)argument, threads = 1 + self % 3;
    det_context *context = open_on(threads);
    for (int run = 0; run < RUNS; run++) {
        int number = (run + self) % CASES;
        luthier_tensor outputs[OUTPUTS];
        make_outputs(outputs);
        CHECK(det_run(context, cases[number].inputs, INPUTS, outputs, OUTPUTS, NULL) == 0);
        for (int i = 0; i < OUTPUTS; i++) CHECK(!memcmp(outputs[i].data, serial[number][i].data, outputs[i].bytes));
        free_outputs(outputs);
        if (run % 64 == self) det_close(context), context = open_on(threads);
    }
    det_close(context);
    return NULL;
}

int main(void) {
    read_cases();
    det_context *context = open_on(1);
    for (int number = 0; number < CASES; number++) {
        make_outputs(serial[number]);
        CHECK(det_run(context, cases[number].inputs, INPUTS, serial[number], OUTPUTS, NULL) == 0);
        check_outputs(serial[number], number);
    }
    det_close(context);

    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, use_a_context, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return 0;
}
