"""Tuning for OpenCL, on PoCL."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.records import read_records
from tests.api.models import saved, small_net
from tests.cli.commands import as_json, refusal, succeeds
from tests.devices.conftest import phone  # noqa: F401
from tests.devices.farm import Farm
from tests.emulation import opencl
from tests.frontend.models import Fed, Net, assert_same, run_reference, single
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.small_gpu import small_gpu, small_gpu_library  # noqa: F401

# ruff: noqa: F811

RECORDS = Path("m.records.jsonl")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    opencl()
    monkeypatch.chdir(tmp_path)


def dense(layers=1):
    net = Net()
    x = net.input(16, 64)
    for width in range(layers):
        x = net.Relu(net.MatMul(x, net.normal(64 + 8 * width, 72 + 8 * width)))
    return net.case()


def tune(case, *flags, target="opencl"):
    saved(case.model, "m.onnx")
    return as_json("tune", "m.onnx", "-o", "m.so", "--target", target, *flags)


def check_library(case, variant):
    with luthier.load("m.so") as model:
        assert model.variant == variant
        assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))


def check_rebuilt(*flags):
    Path("again").mkdir()
    result = as_json("compile", "m.onnx", "-o", "again/m.so", "--records", RECORDS, *flags)
    assert Path("again/m.so").read_bytes() == Path("m.so").read_bytes()
    return result


def trials():
    entries = read_records([RECORDS]).entries
    return [each for each in entries if getattr(each, "kind", "") == "trial" and not each.retimed]


def test_compile_rebuilds_what_was_tuned_within_a_small_gpus_limits(small_gpu):
    """D6."""
    small_gpu.set(name="Adreno (TM) 640")
    result = tune(dense(), "--trials", 4, "--tuner", "random")
    assert (result["variants"], result["device"], result["trials"]) == (["opencl-adreno"], "Adreno (TM) 640", 4)
    assert set(result["failures"]) <= {"invalid"} and result["tuned_ms"] > 0
    (machine,) = {each.machine for each in read_records([RECORDS]).entries}
    assert {"family=adreno", "most_threads=128", "shared_bytes=16384"} <= machine.features
    assert (machine.threads, machine.device) == (1, "Adreno (TM) 640")
    assert small_gpu.launches()
    check_library(dense(), "opencl-adreno")
    assert small_gpu.launches()
    assert check_rebuilt("--target", "opencl", "--strict")["tasks"]["tuned"] == 1
    assert "Adreno (TM) 640: opencl-adreno\n" in succeeds("records", "show", RECORDS).out
    assert as_json("tasks", "m.onnx", "--records", RECORDS)["counts"] == {"tuned": 0, "transferred": 0, "default": 1}


@pytest.mark.slow
@pytest.mark.parametrize("kernel_limit", [32, 4])
def test_no_limit_is_broken_in_a_longer_search(small_gpu, kernel_limit):
    """D6. Under the lower limit even defaults are refused, and tuning has to find schedules that run."""
    small_gpu.set(kernel_limit=kernel_limit, name="NVIDIA")
    net = Net()
    x = net.Conv(net.input(1, 32, 12, 12), net.normal(32, 32, 3, 3) / 16, pads=[1] * 4)
    net.Softmax(net.Reshape(x, [8, 576]))
    result = tune(net.case(), "--trials", 24, "--tuner", "random", "--early-stopping", 0)
    assert set(result["failures"]) == {"invalid"}
    assert all(f"limit of {kernel_limit} for this kernel" in each.message for each in trials() if each.failure)
    assert any(local_bytes for _, local_bytes in small_gpu.launches())
    assert (result["untuned_ms"] is None) == (kernel_limit == 4)
    check_library(net.case(), "opencl-nvidia")
    assert small_gpu.launches()


@pytest.mark.slow
def test_a_failed_build_a_crash_and_a_hang_each_cost_one_candidate(small_gpu):
    small_gpu.set(faults="..bch")
    result = tune(dense(), "--trials", 8, "--timeout", 1, target="opencl -max_num_threads=32")
    assert (result["trials"], result["failures"]) == (8, {"device_build_failed": 1, "crashed": 1, "timeout": 1})
    assert any("out of registers" in note for note in result["notes"])
    assert "out of registers\n1 error" in next(x.message for x in trials() if x.failure == "device_build_failed")
    check_library(dense(), "opencl")


@pytest.mark.slow
def test_tuning_replaces_a_default_that_the_driver_cannot_build(small_gpu):
    small_gpu.set(faults="bb")
    result = tune(dense(), "--trials", 5, target="opencl -max_num_threads=32")
    assert result["untuned_ms"] is None and result["tuned_ms"] > 0
    assert any("the untuned model does not run" in note for note in result["notes"])
    check_library(dense(), "opencl")
    check_rebuilt("--target", "opencl -max_num_threads=32")


@pytest.mark.parametrize(
    "case",
    [
        single("Relu", Fed(Net().normal(3, 5))),
        pytest.param(dense(layers=2), marks=pytest.mark.slow),
        pytest.param(single("Conv", Fed(Net().normal(1, 1, 8, 8)), Net().normal(1, 1, 3, 3)), marks=pytest.mark.slow),
    ],
    ids=["relu", "dense", "one layout"],
)
def test_with_no_layout_to_choose_the_build_succeeds(case):
    """T10."""
    result = tune(case, "--trials", 2)
    assert (result["failures"], result["unmeasured"]) == ({}, [])
    check_library(case, "opencl-cpu")
    assert not any(getattr(each, "kind", "") == "conversion" for each in read_records([RECORDS]).entries)


def test_a_missing_gpu_is_refused_before_tuning():
    saved(dense().model, "m.onnx")
    words = ("tune", "m.onnx", "-o", "m.so", "--target", "opencl")
    assert "OpenCL device 7" in refusal(*words, "--gpu", 7, status=3)
    assert "--gpu is -1" in refusal(*words, "--gpu", -1)
    assert not RECORDS.exists()


def test_tasks_are_tuned_step_by_step():
    seen = []
    tasks = luthier.extract_tasks(dense().model, "opencl -device=mali")
    luthier.tune_tasks(tasks, trials=2, runner=luthier.Runner(gpu=0), records=RECORDS, callbacks=[seen.append])
    assert [(each.space[:3], each.failure) for each in seen] == [("gpu", None)] * 2
    assert luthier.compile(dense().model, "m.so", targets="opencl -device=mali").tasks["tuned"] == 1


@pytest.mark.slow
def test_a_fleet_of_processors_carries_a_gpu_variant():
    targets = ("--target", "opencl", "--target", "host")
    devices = ("--device", "local:threads=1", "--device", "local:threads=2")
    result = tune(dense(), *targets[2:], *devices, "--trials", 6)
    assert result["variants"][0] == "opencl-cpu" and len(result["fleet"]["devices"]) == 2
    assert any("tuned on local:threads=1 alone" in note for note in result["notes"])
    check_library(dense(), "opencl-cpu")
    check_rebuilt(*targets)


@pytest.mark.slow
def test_a_gpu_is_tuned_and_run_through_a_farm(tmp_path, monkeypatch):
    case = small_net()
    np.savez("in.npz", **case.inputs)
    with closing(Farm(tmp_path)) as farm:
        farm.serve("pc")
        flags = ("--device", "key:pc", *farm.flags)
        result = tune(case, "--trials", 4, "--target", "x86-64-v2", *flags)
        assert (result["variants"], result["failures"]) == (["opencl-cpu", "x86-64-v2"], {})
        ran = as_json("run", "m.so", "--input", "in.npz", "--output", "out.npz", *flags)
        assert ran["variant"] == as_json("bench", "m.so", "--repeat", 2, *flags)["variant"] == "opencl-cpu"
        assert_same(dict(np.load("out.npz")), run_reference(case.model, case.inputs))
        monkeypatch.setenv("LUTHIER_OPENCL_LIBRARY", str(tmp_path / "missing.so"))
        farm.serve("bare")
        assert as_json("run", "m.so", "--device", "key:bare", *farm.flags)["variant"] == "x86-64-v2"


@pytest.mark.slow
def test_a_phone_without_a_driver_is_refused_or_tunes_its_processor(phone):
    saved(dense().model, "m.onnx")
    assert "no OpenCL driver" in refusal(
        "tune", "m.onnx", "-o", "m.so", "--device", "adb", "--target", "opencl", status=3
    )
    result = tune(dense(), "--device", "adb", "--target", "aarch64-android", "--trials", 1)
    assert result["variants"] == ["opencl", "aarch64-android"]
    assert any("built without measuring" in note for note in result["notes"])
    assert as_json("run", "m.so", "--device", "adb")["variant"] == "aarch64-android"
    check_rebuilt("--target", "opencl", "--target", "aarch64-android")


@pytest.mark.slow
def test_cuda_is_tuned_for_the_chosen_card(tmp_path):
    driver, case = StandIn(tmp_path / "cuda"), dense()
    saved(case.model, "m.onnx")
    np.savez("in.npz", **case.inputs)

    def command(*words):
        return driver.attempt("-m", "luthier", *map(str, words), cards="61 80")

    words = ("tune", "m.onnx", "-o", "m.so", "--trials", 3, "--build-timeout", 120, "--json", "--target")
    assert "cannot run cuda-sm80" in command(*words, "cuda -arch=sm_80").stderr
    ending = command(*words, "cuda", "--gpu", 1)
    assert ending.returncode == 0, ending.stderr
    assert [json.loads(ending.stdout)[key] for key in ("variants", "trials", "failures")] == [["cuda-sm80"], 3, {}]
    assert command("run", "m.so", "--gpu", 1, "--input", "in.npz", "--output", "out.npz").returncode == 0
    assert_same(dict(np.load("out.npz")), run_reference(case.model, case.inputs))
    assert driver.take("violations") == []
    check_rebuilt("--target", "cuda")
