/* The caller rounds upwards, keeps denormals, and traps on any inexact result. No call is affected or changes that. */
#include <xmmintrin.h>

#include "cases.h"

enum { MODE = (_MM_MASK_MASK & ~_MM_MASK_INEXACT) | _MM_ROUND_UP };

int main(void) {
    read_cases();
    luthier_tensor outputs[OUTPUTS], inputs[INPUTS];
    make_outputs(outputs);
    memcpy(inputs, cases[1].inputs, sizeof inputs);
    inputs[1].data = (int64_t[]){0, 0, 0, 99};
    unsigned usual = _mm_getcsr();

    _mm_setcsr(MODE);
    det_context *context = open_on(2);
    CHECK(_mm_getcsr() == MODE);
    CHECK(det_run(context, inputs, INPUTS, outputs, OUTPUTS, NULL) == 4 && _mm_getcsr() == MODE);
    CHECK(det_run(context, cases[1].inputs, INPUTS, outputs, OUTPUTS, NULL) == 0 && _mm_getcsr() == MODE);
    det_close(context);
    CHECK(_mm_getcsr() == MODE);

    _mm_setcsr(usual);
    check_outputs(outputs, 1);
    free_outputs(outputs);
    return 0;
}
