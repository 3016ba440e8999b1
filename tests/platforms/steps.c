/* Runs the harness's decoder for each count of tokens in counts.in, where 0 is a reset.
 * It declares what it needs of the C library, so that it builds for Windows without one. */
#include "decoder.h"

void *fopen(const char *path, const char *mode);
size_t fread(void *, size_t, size_t, void *), fwrite(const void *, size_t, size_t, void *);
int fclose(void *file), puts(const char *text);
_Noreturn void exit(int status);

int run_models(void) {
    static luthier_error error;
    static int64_t ids[32], mask[32], pick;
    static float logits[32 * 4];
    decoder_context *context;
    size_t count;
    const luthier_tensor *declared = decoder_inputs(&count);
    if (count != 3 || decoder_open(NULL, &context, &error)) puts(error.message), exit(1);
    luthier_tensor inputs[] = {declared[0], declared[1], declared[2]}, output = *decoder_outputs(NULL);
    inputs[0].data = ids, inputs[1].data = mask, inputs[2].data = &pick, output.data = logits;
    void *counts = fopen("counts.in", "rb"), *results = fopen("logits.out", "wb");
    for (int64_t tokens, cached = 0; fread(&tokens, sizeof tokens, 1, counts);) {
        if (!tokens) {
            decoder_reset(context);
            cached = 0;
            continue;
        }
        for (int64_t i = 0; i < tokens; i++) ids[i] = (cached + i) % 11, mask[cached + i] = 1;
        inputs[0].shape[1] = tokens, inputs[1].shape[1] = cached + tokens;
        if (decoder_run(context, inputs, 3, &output, 1, &error)) {
            puts(error.message);
            continue;
        }
        fwrite(logits, 4 * sizeof *logits, (size_t)tokens, results);
        cached += tokens;
    }
    decoder_close(context);
    return fclose(results);
}

#ifndef NO_MAIN
int main(void) { exit(run_models()); }
#endif
