/* What footprint.c asks of an engine: a classifier with one float tensor in and one out. Failures end the program. */
#ifndef FOOTPRINT_ENGINE_H
#define FOOTPRINT_ENGINE_H

enum { CHANNELS = 3, SIDE = 224, INPUT_COUNT = CHANNELS * SIDE * SIDE, OUTPUT_COUNT = 1000 };

void engine_open(const char *model, int threads, float *input, float *output);
void engine_run(void);
_Noreturn void fail(const char *message);

#endif
