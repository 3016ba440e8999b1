"""The runtime's GPU code under gcc's sanitizers."""

from dataclasses import replace
from pathlib import Path

import pytest

from luthier.library.program import Module
from luthier.library.tables import write_tables
from luthier.target import parse_target
from luthier.toolchain.sources import GPU_PLAN_SOURCES, GPU_SOURCES, RUNTIME_FOLDER, RUNTIME_SOURCES
from tests.deployment.programs import output_of, run
from tests.deployment.sanitizers import gcc
from tests.emulation import opencl, program
from tests.frontend.models import Net
from tests.gpu.cuda_stand_in import HERE, StandIn, build_driver
from tests.gpu.libraries import assemble
from tests.gpu.test_cuda_plans import chain
from tests.gpu.test_models import sorting_between

CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "program.h"

int main(void) {
    const luthier_table *table = &luthier_function_table;
    luthier_tensor input = table->inputs(NULL)[0], output = table->outputs(NULL)[0];
    input.data = calloc(1, input.bytes), output.data = malloc(output.bytes);
    luthier_context *context;
    double seconds[2];
    if (table->open(NULL, &context, NULL) || table->run(context, &input, 1, &output, 1, NULL) ||
        table->profile(context, &input, 1, &output, 1, seconds, 2, NULL))
        return 1;
    printf("%s %s %g\\n", table->selected(), table->variant(context), *(float *)output.data);
    table->close(context);
    free(input.data), free(output.data);
    return 0;
}
"""


def write_parts(whole, folder):
    tables = write_tables(whole, "det", Path(folder))
    for number, contents in enumerate(whole.objects):
        (Path(folder) / f"kernels{number}.o").write_bytes(contents)
    return tables


def check_clean(files, folder, printed, **variables):
    runtime = [RUNTIME_FOLDER / name for name in (*RUNTIME_SOURCES, *GPU_PLAN_SOURCES, *GPU_SOURCES)]
    files = [*runtime, *folder.glob("*.o"), *files]
    output_of([*gcc("address,undefined"), *files, "-lm", "-ldl", "-Wl,-znoexecstack", "-o", "caller"], folder)
    # The driver keeps memory of its own, so only what the runtime itself allocated is a leak.
    fixed_addresses = [program("setarch"), "-R"]
    command = [*fixed_addresses * (run([*fixed_addresses, "true"], folder).returncode == 0), folder / "caller"]
    done = run(command, folder, ASAN_OPTIONS="detect_leaks=1", LSAN_OPTIONS="exitcode=0", **variables)
    assert (done.stdout, done.returncode) == (printed, 0), done.stderr
    assert "ERROR: AddressSanitizer" not in done.stderr
    assert not [line for line in done.stderr.splitlines() if line.split()[:1] == ["#1"] and str(RUNTIME_FOLDER) in line]


@pytest.mark.slow
def test_falling_back_running_and_closing(tmp_path):
    opencl()
    whole = assemble(sorting_between().model)
    broken = replace(whole.variants[0], name="broken", modules=(Module(b"nonsense"),))
    tables = write_parts(replace(whole, variants=(broken, *whole.variants)), tmp_path)
    (tmp_path / "caller.c").write_text(CALLER)
    check_clean(["caller.c", tables], tmp_path, "broken opencl 1\n")


def write_cuda_parts(folder):
    """The host reads the input and writes the output, and the GPU works between."""
    net = Net()
    net.CumSum(chain(net, net.CumSum(net.input(4, 8), 1)), 0)
    print(write_parts(assemble(net.case().model, parse_target("cuda -arch=sm_61", 1)), folder))


@pytest.mark.slow
def test_graphs_and_streams_on_the_stand_in_for_cuda(tmp_path):
    stand_in = StandIn(tmp_path / "stand-in")
    tables = stand_in.call(write_cuda_parts, str(tmp_path)).strip()
    variables = {name: stand_in.environment[name] for name in ("CUDA_STAND_IN", "LUTHIER_CUDA_LIBRARY")}
    check_clean([HERE / "stream_caller.c", tables, build_driver()], tmp_path, "done\n", **variables)
