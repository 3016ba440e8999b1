/* Runs decoder.so on tensors from standard input, and answers each run with its error and its one output. */
#include "decoder.h"

/* Tests build C without the C library's headers. */
extern void *stdin, *stdout;
size_t fread(void *, size_t, size_t, void *), fwrite(const void *, size_t, size_t, void *);
int fflush(void *file);

enum { MOST_INPUTS = 8, MOST_BYTES = 1 << 12 };

int main(void) {
    static _Alignas(64) char data[MOST_INPUTS + 1][MOST_BYTES];
    luthier_tensor inputs[MOST_INPUTS], output = {.data = data[MOST_INPUTS], .bytes = MOST_BYTES};
    decoder_context *context;
    size_t count;
    const luthier_tensor *declared = decoder_inputs(&count);
    if (count > MOST_INPUTS || decoder_open(NULL, &context, NULL)) return 1;
    for (;;) {
        for (size_t i = 0; i < count; i++) {
            inputs[i] = declared[i];
            inputs[i].data = data[i];
            if (!fread(inputs[i].shape, sizeof inputs[i].shape, 1, stdin) || !fread(data[i], MOST_BYTES, 1, stdin))
                return decoder_close(context), 0;
        }
        luthier_error error = {{0}};
        decoder_run(context, inputs, count, &output, 1, &error);
        fwrite(&error, sizeof error, 1, stdout);
        fwrite(output.data, MOST_BYTES, 1, stdout);
        fflush(stdout);
    }
}
