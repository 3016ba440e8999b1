"""`make gpu-check`, on PoCL and on the stand-in for CUDA."""

import ctypes
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from luthier.schedules.catalogue import SPACES
from luthier.target import parse_target
from tests.emulation import opencl
from tests.frontend.models import Fed, single
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.cuda_tensors import Device

BRIEFLY = ("--kernels", "2", "--time", "0")
BYTES = [f"gpu-{name}:{dtype}" for name in ("direct", "matmul", "depthwise") for dtype in ("int8", "uint8")]
CHECKS = [*(name for name in SPACES if name.startswith("gpu-")), *BYTES, *gpu_check.SMALL_MODELS, "state"]
ON_AMPERE = ["gpu-direct:f16", "gpu-matmul:f16", "cuda-mma:f16", "cuda-mma:int8", "cuda-mma:uint8"]


def verdicts(text):
    return {name: verdict for verdict, name in re.findall(r"^  (ok|FAILED) +(\S+)", text, re.MULTILINE)}


@pytest.mark.slow
def test_a_wrong_answer_fails_and_a_processor_is_labelled(capsys, monkeypatch):
    opencl()
    real = gpu_check.reference

    def wrong_for_words(model, inputs):
        factor = 1.001 if inputs["input"].dtype.kind == "i" else 1
        return {name: factor * array for name, array in real(model, inputs).items()}

    monkeypatch.setattr(gpu_check, "reference", wrong_for_words)
    assert gpu_check.main(["--target", "opencl", *BRIEFLY]) == 1
    text = capsys.readouterr().out
    assert verdicts(text) == dict.fromkeys(CHECKS, "ok") | {"attention": "FAILED"}
    assert "a CPU implementation" in text


@pytest.mark.slow
def test_cuda(tmp_path):
    text = StandIn(tmp_path).run("-m", "benchmarks.gpu_check", "--target", "cuda", *BRIEFLY, cards="86")
    assert verdicts(text) == dict.fromkeys([*CHECKS, *ON_AMPERE, "graphs", "streams"], "ok")
    assert "cuda-sm86 on CPU stand-in" in text


def time_and_check_with_a_refused_graph(folder):
    case = single("Gather", np.eye(6, dtype=np.float32), Fed([3, 1, 4, 1, 5]))  # one kernel builds sooner
    gpu_check.MODELS["attention"] = gpu_check.SMALL_MODELS["attention"] = lambda: (case.model, case.inputs)
    target, arguments = parse_target("cuda -arch=sm_61", 1), Namespace(device="local", gpu=None)
    assert gpu_check.Race("attention", arguments, Path(folder))._untuned("cuda", target, "f32")
    with Device() as device:
        device.driver.stand_in_fail(b"cuGraphCreate", ctypes.c_long(1), 1)
        assert not gpu_check.check_cuda(target, Path(folder), None)


@pytest.mark.slow
def test_cuda_is_timed_from_python_and_a_refused_graph_shows(tmp_path):
    text = StandIn(tmp_path / "stand-in").call(time_and_check_with_a_refused_graph, str(tmp_path))
    assert verdicts(text) == {"untuned": "ok", "graphs": "FAILED", "streams": "ok"}
    assert re.search(r"[\d.]+ ms with transfers, [\d.]+ ms on device tensors", text)


@pytest.mark.slow
def test_a_model_is_timed_untuned_and_tuned_and_checked_in_pytorch(capfd):
    opencl()
    flags = "--target opencl --kernels 1 --models convolutions --precisions f32 --trials 4 --tuner ga"
    assert gpu_check.main(flags.split()) == 0
    text = capfd.readouterr().out
    assert verdicts(text) == dict.fromkeys([*CHECKS, "untuned", "tuning", "tuned", "PyTorch"], "ok")
    assert text.count("kernels take") == text.count("\nmedian ") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_check.SMALL_MODELS)
def test_pytorch_runs_the_small_models(name):
    from benchmarks.gpu_check.pytorch import run_in_torch

    model, inputs = gpu_check.SMALL_MODELS[name]()
    assert gpu_check.compare(name, run_in_torch(model, inputs, "f32", 0)[0], gpu_check.reference(model, inputs))


@pytest.mark.parametrize("text", ["cuda -arch=sm_90 -compute_units=78", "opencl -device=adreno"])
def test_untuned_kernels_are_for_the_very_device(text, monkeypatch):
    monkeypatch.setattr(gpu_check.luthier, "compile", lambda *_, targets, **__: Namespace(variants=targets))
    target = parse_target(text, 1)
    built_for = parse_target(gpu_check.compile_for(target, None, Path()), 1).gpu
    assert replace(built_for, stated=target.gpu.stated) == target.gpu and built_for.units == target.gpu.units


def test_without_a_gpu(capsys, monkeypatch, tmp_path):
    for api in ("OPENCL", "CUDA"):
        monkeypatch.setenv(f"LUTHIER_{api}_LIBRARY", str(tmp_path / "lost.so"))
    assert gpu_check.main([]) == 3
    assert "there is no GPU to check" in capsys.readouterr().err
    assert gpu_check.main(["--target", "host"]) == 2
