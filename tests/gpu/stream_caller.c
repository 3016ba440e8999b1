/* Two threads, each with a context, run a model of one input and one output plainly and on a stream, and compare. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

int cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int);
int cuCtxPushCurrent_v2(void *), cuCtxPopCurrent_v2(void **);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *), cuStreamDestroy_v2(void *);
int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *), cuMemcpyDtoHAsync_v2(void *, void *, size_t, void *);
void stand_in_fail(const char *name, long number, int code);

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d failed\n", __LINE__), exit(1)))

static const luthier_table *const table = &luthier_function_table;

static void *work(void *must_fail) {
    luthier_context *context;
    luthier_error error;
    EXPECT(!table->open(NULL, &context, &error));
    luthier_tensor input = table->inputs(NULL)[0], output = table->outputs(NULL)[0];
    luthier_tensor far_input = input, far_output = output;
    void *primary, *stream, *fetched = malloc(output.bytes);
    input.data = malloc(input.bytes), output.data = malloc(output.bytes);
    EXPECT(!cuDevicePrimaryCtxRetain(&primary, 0) && !cuCtxPushCurrent_v2(primary) && !cuStreamCreate(&stream, 1));
    EXPECT(!cuMemAlloc_v2(&far_input.data, input.bytes) && !cuMemAlloc_v2(&far_output.data, output.bytes));
    if (must_fail) stand_in_fail("cuGraphAddKernelNode_v2", 2, 1);
    for (size_t turn = 0; turn < 6; turn++) {
        for (size_t i = 0; i < input.bytes / sizeof(float); i++) ((float *)input.data)[i] = (float)(i * turn % 7) / 9;
        if (must_fail && turn == 4) {
            stand_in_fail("cuGraphLaunch", 1, 1);
            EXPECT(table->run(context, &input, 1, &output, 1, &error) == LUTHIER_GPU_FAILED);
        }
        EXPECT(!table->run(context, &input, 1, &output, 1, &error));
        EXPECT(table->run_on_stream(context, &far_input, 1, &output, 1, stream, NULL) == LUTHIER_BAD_ARGUMENT);
        cuMemcpyHtoDAsync_v2(far_input.data, input.data, input.bytes, stream);
        EXPECT(!table->run_on_stream(context, &far_input, 1, &far_output, 1, stream, &error));
        cuMemcpyDtoHAsync_v2(fetched, far_output.data, output.bytes, stream);
        EXPECT(!cuStreamSynchronize(stream) && memcmp(fetched, output.data, output.bytes) == 0);
    }
    EXPECT(!table->synchronize(context, &error));
    table->close(context);
    cuMemFree_v2(far_input.data), cuMemFree_v2(far_output.data), cuStreamDestroy_v2(stream);
    cuCtxPopCurrent_v2(NULL), cuDevicePrimaryCtxRelease_v2(0);
    free(input.data), free(output.data), free(fetched);
    return NULL;
}

int main(void) {
    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, work, NULL));
    work(NULL);
    EXPECT(!pthread_join(other, NULL));
    work(&other);
    return puts("done") < 0;
}
