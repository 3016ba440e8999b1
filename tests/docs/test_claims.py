"""What the pages promise of features in combination."""

import luthier
from tests.deployment.programs import output_of, run
from tests.docs.models import image_model
from tests.emulation import opencl, program

MAIN = """
#include <stdio.h>
#include "libdet.h"
int main(void) {
    det_context *context;
    return det_open(NULL, &context, NULL) || puts(det_context_variant(context)) < 0;
}
"""


def test_a_static_program_falls_back_from_a_gpu_to_the_processor(tmp_path):
    opencl()
    luthier.compile(image_model().model, tmp_path / "libdet.a", targets=["opencl", "x86-64-v2"])
    (tmp_path / "main.c").write_text(MAIN)
    # The linker warns of dlopen in a static program.
    flags = ["-static", "-lm", "-ldl", "-pthread"]
    assert run([program("cc"), "main.c", "libdet.a", *flags, "-o", "main"], tmp_path).returncode == 0
    assert output_of(["./main"], tmp_path) == "x86-64-v2\n"
