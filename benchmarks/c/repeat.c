/* Runs a tiny model many times, for a Python program that times the C interface beside its own. */
#include "luthier.h"

enum { MOST_TENSORS = 2, MOST_FLOATS = 64 };

/* Gives the first status that is not 0. */
int repeat(const luthier_table *table, luthier_context *context, int count) {
    static float data[2][MOST_TENSORS][MOST_FLOATS];
    luthier_tensor tensors[2][MOST_TENSORS];
    size_t counts[2];
    const luthier_tensor *declared[2] = {table->inputs(&counts[0]), table->outputs(&counts[1])};
    for (int side = 0; side < 2; side++)
        for (size_t i = 0; i < counts[side]; i++) {
            if (i >= MOST_TENSORS || declared[side][i].bytes > sizeof **data) return LUTHIER_BAD_ARGUMENT;
            tensors[side][i] = declared[side][i];
            tensors[side][i].name = NULL; /* in order, as Python gives them */
            tensors[side][i].data = data[side][i];
        }
    int status = LUTHIER_OK;
    while (count-- && status == LUTHIER_OK)
        status = table->run(context, tensors[0], counts[0], tensors[1], counts[1], NULL);
    return status;
}
