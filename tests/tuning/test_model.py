"""Tuning whole models on this machine. Nothing here depends on how fast anything is."""

import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
import pytest

from luthier.api.tuning import Tuning
from luthier.compiler.lookup import look_up
from luthier.compiler.pipeline import Assembler, build_library, read_model
from luthier.devices import open_device
from luthier.errors import DeviceError, UsageError
from luthier.options.building import BuildOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.records import Trial, read_records
from luthier.runtime import load
from luthier.target import parse_target
from luthier.tuning.progress import Observer
from tests.frontend.models import Net, run_reference
from tests.tuning.replay import convolutions, products

CASE = convolutions(2, gemm=True)
SCRIPT = """
import sys, luthier
luthier.tune(sys.argv[1], sys.argv[2], records=sys.argv[3], trials=int(sys.argv[4]), seed=int(sys.argv[5]))
"""


@pytest.fixture(scope="module")
def device():
    with open_device() as opened:
        yield opened


def tune(case, device, folder, observer=None, targets=(), input=None, **search):
    options = BuildOptions(case.model, folder / "m.so", targets, records=folder / "m.jsonl")
    with (
        patch("luthier.resolver.devices.open_device", return_value=nullcontext(device)),
        Tuning(options, TuneOptions(**search), DeviceOptions(input)) as tuning,
    ):
        return tuning.run(observer or Observer(), time.monotonic())


def assert_right(case, library):
    outputs = load(library).run(case.inputs)
    for name, expected in run_reference(case.model, case.inputs).items():
        np.testing.assert_allclose(outputs[name], expected, atol=2e-4 * np.abs(expected).max())


def new_trials(path):
    entries = read_records([path]).entries
    return [each for each in entries if isinstance(each, Trial) and each.kind == "trial" and not each.retimed]


def test_tune_builds_what_compile_would_from_its_records(device, tmp_path):
    outcome = tune(CASE, device, tmp_path, trials=12)
    assert (outcome.trials, outcome.failures, outcome.interrupted) == (12, {}, False)
    assert outcome.tuned_ms <= outcome.untuned_ms
    assert_right(CASE, tmp_path / "m.so")

    partition = read_model(CASE.model)
    found = look_up(partition, device.target(), read_records([tmp_path / "m.jsonl"]))
    assert found.planned
    assert found.counts == {"tuned": 2, "transferred": 0, "default": 0}
    build_library(Assembler(partition), [found.choice], tmp_path / "again.so")
    tuned, compiled = load(tmp_path / "m.so"), load(tmp_path / "again.so")
    assert tuned.description["variants"] == compiled.description["variants"]
    np.testing.assert_equal(tuned.run(CASE.inputs), compiled.run(CASE.inputs))


def test_a_deadline_that_has_passed_still_gives_a_library_and_the_way_to_resume(device, tmp_path):
    outcome = tune(CASE, device, tmp_path, time=1e-3)
    assert (outcome.trials, outcome.unmeasured) == (0, (0, 1))
    assert any("to resume: luthier tune" in note for note in outcome.notes)
    assert outcome.tuned_ms == outcome.untuned_ms
    assert_right(CASE, tmp_path / "m.so")


def test_ctrl_c_keeps_the_records_and_builds_from_them(device, tmp_path):
    class Impatient(Observer):
        def progress(self, progress):
            if progress.phase == "searching" and all(task.trials for task in progress.tasks):
                raise KeyboardInterrupt

    outcome = tune(CASE, device, tmp_path, Impatient())
    assert outcome.interrupted
    assert len(new_trials(tmp_path / "m.jsonl")) == outcome.trials > 2
    assert outcome.tasks["tuned"] == 2
    assert_right(CASE, tmp_path / "m.so")


def test_a_timeout_that_is_too_short_is_explained_and_the_library_is_still_built(device, tmp_path):
    outcome = tune(products(), device, tmp_path, timeout=1e-9)
    assert set(outcome.failures) == {"timeout"}
    assert any('"MatMul0"' in note and "--timeout" in note for note in outcome.notes)
    assert_right(products(), tmp_path / "m.so")


def test_a_variant_that_the_device_cannot_run_gets_transferred_schedules(tmp_path):
    with open_device("local:isa=v2") as old:
        wide, narrow = "x86-64-v3", "x86-64-v2"
        outcome = tune(products(), old, tmp_path, targets=[wide, narrow], trials=2)
        assert outcome.tasks == {"tuned": 1, "transferred": 1, "default": 0}
        assert {trial.machine.features for trial in new_trials(tmp_path / "m.jsonl")} == {parse_target(narrow).features}
        with pytest.raises(DeviceError, match="cannot run x86-64-v3"):
            tune(products(), old, tmp_path, targets=[wide])


def test_what_would_spoil_the_end_is_refused_at_the_start(device, tmp_path):
    with pytest.raises(UsageError, match="--only names task 9"):
        tune(CASE, device, tmp_path, only=(9,))
    with pytest.raises(UsageError, match="no folder"):
        tune(CASE, device, tmp_path / "absent")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bad", [{"time": 0}, {"time": float("nan")}, {"trials": -1}, {"repeat": 0}, {"tuner": "xbg"}, {"cache": "cold"}]
)
def test_a_bad_option_names_its_flag(bad):
    with pytest.raises(UsageError, match=f"--{next(iter(bad))}"):
        TuneOptions(**bad)


def start_tuner(folder, name, trials, seed=0):
    arguments = (folder / "m.onnx", folder / name, folder / "m.jsonl", trials, seed)
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *map(str, arguments)])


def test_a_killed_tuner_resumes_past_its_torn_record(device, tmp_path):
    case, records = products(), tmp_path / "m.jsonl"
    onnx.save(case.model, tmp_path / "m.onnx")
    tuner = start_tuner(tmp_path, "killed.so", 10_000)
    try:
        while tuner.poll() is None and not (records.exists() and records.read_bytes().count(b"\n") > 3):
            time.sleep(0.02)
    finally:
        tuner.kill()
        tuner.wait()
    lines = records.read_bytes().splitlines(keepends=True)
    records.write_bytes(b"".join(lines[:-1]) + lines[-1][: len(lines[-1]) // 2])
    whole = new_trials(records)

    outcome = tune(case, device, tmp_path, trials=5)
    assert any(f"m.jsonl:{len(lines)}" in note and "cut short" in note for note in outcome.notes)
    trials = new_trials(records)
    assert trials[: len(whole)] == whole != []
    assert len({trial.setting for trial in trials}) == len(trials) == len(whole) + 5


@pytest.mark.slow
def test_two_tuners_share_one_file(tmp_path):
    onnx.save(products().model, tmp_path / "m.onnx")
    tuners = [start_tuner(tmp_path, f"m{seed}.so", 14, seed) for seed in range(2)]
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    assert read_records([tmp_path / "m.jsonl"]).notes == ()
    assert len(new_trials(tmp_path / "m.jsonl")) == 28


def test_weights_that_outgrow_the_cache_are_timed_cold_and_the_latency_is_the_whole_models(device, tmp_path):
    case, timed = products(16, rows=1, size=1024), []

    class Watched:
        def target(self, threads):
            return replace(device.target(threads), l3_bytes=32 << 20)

        def __getattr__(self, name):
            return getattr(device, name)

        def time_model(self, *arguments, **keywords):
            timed.append(device.time_model(*arguments, **keywords))
            return timed[-1]

    outcome = tune(case, Watched(), tmp_path, trials=1)
    assert {trial.cache for trial in new_trials(tmp_path / "m.jsonl")} == {"flush"}
    untuned = timed[-1][0]
    assert len(untuned.kernel_seconds) == 16
    assert outcome.untuned_ms == pytest.approx(1e3 * np.median(untuned.samples))


@pytest.mark.parametrize("cancels", [False, True])
def test_plans_are_checked_against_plain_sums_and_the_untuned_one_too(device, tmp_path, cancels):
    """Plain sums of eighths are exact, and Winograd's are not. Taking the sums away leaves little but that error."""
    net = Net()
    x, weights = (np.round(8 * net.normal(*shape)) / 8 for shape in ((1, 32, 28, 28), (32, 32, 3, 3)))
    sums = net.Conv(net.feed(x), weights, pads=[1] * 4)
    (exact,) = run_reference(net.case().model, net.inputs).values()
    net.Sub(sums, exact * cancels - np.float32(2**-6))
    case = net.case()

    class FavoursWinograd:
        """Real outputs, and made-up times by which the first plan, of plain sums, is the slowest."""

        def __getattr__(self, name):
            return getattr(device, name)

        def time_model(self, *arguments, **keywords):
            first, *others = device.time_model(*arguments, **keywords)
            return [replace(first, quiet_kernel_seconds=(1e3,) * len(first.kernel_seconds)), *others]

    outcome = tune(case, FavoursWinograd(), tmp_path, trials=0, input=case.inputs)
    kernels = load(tmp_path / "m.so").description["variants"][0]["plans"][0]["kernels"]
    assert any("winograd" in kernel["algorithm"] for kernel in kernels) != cancels
    assert any("moved the outputs" in note for note in outcome.notes) == cancels
    assert_right(case, tmp_path / "m.so")
