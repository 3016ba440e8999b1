/* Runs the models "old" and "new". FIRST and SECOND are their headers, in either order, of which the first counts. */
#include <stdio.h>
#include <string.h>

#include FIRST
#include SECOND

#define RUN(prefix)                                                                                       \
    do {                                                                                                  \
        prefix##_context *context;                                                                        \
        luthier_tensor input = *prefix##_inputs(NULL), output = *prefix##_outputs(NULL);                  \
        float x[] = {1, 2, 3}, y[4];                                                                      \
        input.data = x;                                                                                   \
        output.data = y;                                                                                  \
        if (prefix##_open(&given.options, &context, &error) || prefix##_run(context, &input, 1, &output, 1, &error)) \
            puts(error.message);                                                                          \
        else                                                                                              \
            printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);                                              \
        prefix##_close(context);                                                                          \
    } while (0)

int main(void) {
    /* A library that read past the options' size would find pointers that lead nowhere. */
    struct {
        luthier_options options;
        char beyond[128];
    } given;
    luthier_error error;
    memset(&given, 0x55, sizeof given);
    memset(&given.options, 0, sizeof given.options);
    given.options.size = sizeof given.options;
    given.options.threads = 2;
    given.options.variant = "x86-64-v2";
    given.options.cores = LUTHIER_CORES_ALL;
    RUN(old);
    RUN(new);
#ifdef CALIBRATE
    given.options.calibrate_ms = 10;
    RUN(old);
    RUN(new);
#endif
    return 0;
}
