/* A user's program against libnet.h, which uses every function and option. It takes a weights file and a folder. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libnet.h"

static float image[16 * 12 * 12];

static void classify(const luthier_options *options) {
    float scores[4];
    luthier_tensor input = {"x0", 1, 4, {1, 16, 12, 12}, image, sizeof image}, output = net_outputs(NULL)[0];
    output.data = scores;
    net_context *context;
    luthier_error error;
    if (net_open(options, &context, &error) || net_run(context, &input, 1, &output, 1, &error)) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
    printf("%s %d", net_context_variant(context), (int)net_context_threads(context));
    for (int64_t i = 0; i < output.shape[output.rank - 1]; i++) printf(" %f", scores[i]);
    puts("");
    net_close(context);
}

int main(int count, char **arguments) {
    static char weights[1 << 16];
    size_t inputs, outputs;
    if (count != 3 || net_inputs(&inputs)->bytes != sizeof image || !net_outputs(&outputs)) return 2;
    if (inputs != 1 || outputs != 1 || !strstr(net_describe(), "\"variants\"")) return 3;
    for (size_t i = 0; i < sizeof image / sizeof *image; i++) image[i] = (float)((int)(i * 7 % 17) - 8) / 8;

    classify(NULL);
    classify(&(luthier_options){.size = sizeof(luthier_options),
                                .threads = 1,
                                .variant = "x86-64-v2",
                                .cores = LUTHIER_CORES_ALL,
                                .pin = 1,
                                .weights_path = arguments[1]});

    FILE *file = fopen(arguments[1], "rb");
    if (!file) return 4;
    size_t size = fread(weights, 1, sizeof weights, file);
    fclose(file);
    classify(&(luthier_options){.size = sizeof(luthier_options),
                                .weights_data = weights,
                                .weights_size = size,
                                .cache_dir = arguments[2],
                                .calibration_path = "calibration",
                                .calibrate_ms = 1000,
                                .gpu = 0});
    return 0;
}
