/* Runs a model with one input and one output, which are files of raw elements:  main INPUT OUTPUT */
#include <stdio.h>
#include <stdlib.h>

#include "libmodel.h"

static int read_file(const char *path, luthier_tensor *tensor) {
    FILE *file = fopen(path, "rb");
    int is_whole = file && fread(tensor->data, 1, tensor->bytes, file) == tensor->bytes && fgetc(file) == EOF;
    if (file) fclose(file);
    if (!is_whole) fprintf(stderr, "%s must be a file of %zu bytes\n", path, tensor->bytes);
    return !is_whole;
}

static int write_file(const char *path, const luthier_tensor *tensor) {
    FILE *file = fopen(path, "wb");
    int is_whole = file && fwrite(tensor->data, 1, tensor->bytes, file) == tensor->bytes;
    if (file && fclose(file)) is_whole = 0;
    if (!is_whole) perror(path);
    return !is_whole;
}

static int infer(const luthier_tensor *input, luthier_tensor *output) {
    model_context *context;
    luthier_error error;
    /* Opening packs the weights and starts threads. A real program opens once and runs many times. */
    int status = model_open(NULL, &context, &error);
    if (status == 0) status = model_run(context, input, 1, output, 1, &error);
    if (status != 0) fprintf(stderr, "%s\n", error.message);
    model_close(context);
    return status;
}

int main(int count, char **arguments) {
    if (count != 3) {
        fprintf(stderr, "usage: %s INPUT OUTPUT\n", arguments[0]);
        return 2;
    }
    /* The library gives names, types, shapes and sizes. The caller adds the memory. */
    luthier_tensor input = model_inputs(NULL)[0], output = model_outputs(NULL)[0];
    input.data = malloc(input.bytes);
    output.data = malloc(output.bytes);
    int failed = !input.data || !output.data || read_file(arguments[1], &input) || infer(&input, &output) ||
                 write_file(arguments[2], &output);
    free(input.data);
    free(output.data);
    return failed;
}
