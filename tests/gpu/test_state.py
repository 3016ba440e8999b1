"""State on OpenCL and CUDA. Nothing here runs on a GPU: only on PoCL, Oclgrind and a stand-in for CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import luthier
from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.library.routines import flatten
from luthier.options.building import BuildOptions
from tests.emulation import oclgrind, opencl
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.libraries import opencl_target
from tests.state.small_decoders import Decoder, check_merged, check_steps

KINDS = ("concat", "attention", "scatter", "ring", "indexed", "grouped", "nbit", "fixed", "recurrent", "scanned")


@pytest.mark.slow
def test_steps_on_pocl(tmp_path):
    opencl()
    check_steps(KINDS, tmp_path, "opencl")


@pytest.mark.slow
def test_steps_on_the_stand_in_for_cuda(tmp_path):
    StandIn(tmp_path / "stand-in").call(check_steps, KINDS, str(tmp_path), "cuda -arch=sm_61")


@pytest.mark.slow
def test_a_merged_decoder_on_pocl_and_on_the_stand_in(tmp_path):
    opencl()
    check_merged(tmp_path, "opencl")
    StandIn(tmp_path / "stand-in").call(check_merged, str(tmp_path), "cuda -arch=sm_61")


def check_briefly(folder):
    decoder = Decoder("grouped")
    with luthier.load(decoder.compile(folder, "opencl")) as library:
        list(decoder.steps(library, [(2, [2, 1]), (1, [3, 2])]))


@pytest.mark.slow
def test_steps_are_clean_under_oclgrind(tmp_path):
    """Oclgrind ends with status 0 whatever it finds, so its output is the verdict."""
    code = f"from {__name__} import check_briefly; check_briefly({str(tmp_path)!r})"
    root, environment = Path(__file__).parents[2], os.environ | oclgrind()
    done = subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("kind", ["concat", "grouped", "recurrent", "scanned"])
def test_state_is_transferred_only_for_a_kernel_on_the_host(kind):
    decoder = Decoder(kind)
    given = BuildOptions.among({"state": decoder.state, "dims": decoder.dims}, decoder.model)
    partition = read_model(decoder.model, dims=given.dims, state=given.state)
    for plan in Assembler(partition).program([choose(partition, Costs(opencl_target()))]).variants[0].plans:
        touching = (step for step in flatten(plan.steps) if any(x.space == "gpu_state" for x in step.addresses))
        assert {step.operation for step in touching} == {"DISPATCH", *["GPU_COPY"] * (kind == "scanned")}
        assert set(plan.swaps) == {kind in ("recurrent", "scanned")}
