/* Prints the positions that NonZero finds, twice with one output tensor. */
#include <stdio.h>

#include "libfind.h"

int main(void) {
    float images[2][6] = {{0, 1, 0, 1, 0, 1}, {0}};
    int64_t positions[12];
    luthier_tensor input = find_inputs(NULL)[0], output = find_outputs(NULL)[0];
    find_context *context;
    if (find_open(NULL, &context, NULL)) return 1;
    printf("at most %dx%d\n", (int)output.shape[0], (int)output.shape[1]);
    for (int image = 0; image < 2; image++) {
        input.data = images[image];
        output.data = positions;
        if (find_run(context, &input, 1, &output, 1, NULL)) return 1;
        printf("%dx%d:", (int)output.shape[0], (int)output.shape[1]);
        for (int64_t i = 0; i < output.shape[0] * output.shape[1]; i++) printf(" %d", (int)positions[i]);
        printf("\n");
    }
    find_close(context);
    return 0;
}
