"""Models that seeded data does not suit: a loop that never ends on it, or an index that it puts out of range."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import luthier
from luthier.devices import Device
from luthier.errors import RunTimeout
from luthier.tuning.confirm.confirmer import Confirmer
from tests.api.models import saved
from tests.cli.commands import as_json, refusal
from tests.emulation import emulator
from tests.frontend.models import Net, assert_same, run_reference

FORMALS = np.int64(0), np.True_, np.float32([0, 0])  # like the inputs of a body


def growing():
    """Multiplies by the input until the product passes 100. Seeded factors are below 1."""
    net = Net()
    factor = net.feed([2.0, 3.0])

    def body(number, _, product):
        grown = net.Mul(product, factor)
        return net.Less(net.ReduceMax(grown, keepdims=0), 100.0), grown

    net.Loop(None, True, [1.0, 1.0], body=net.graph(body, *FORMALS))
    return net.case()


CASE, ENDLESS = growing(), {"x0": np.float32([1, 1])}


@pytest.fixture(autouse=True)
def short_limits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("luthier.tuning.confirm.whole_runs._SEEDED_SHARE", 0)
    monkeypatch.setattr("luthier.devices.models._SEEDED_RUN_SECONDS", 0.3)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return luthier.compile(CASE.model, tmp_path_factory.mktemp("loop") / "m.so", threads=2).library


def assert_right(model, case=CASE):
    assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))


def test_tune_waits_for_an_endless_loop_once_and_says_to_pass_real_inputs():
    with patch.object(Device, "time_model", autospec=True, side_effect=Device.time_model) as timing:
        result = as_json("tune", saved(CASE.model, "m.onnx"), "-o", "m.so", "--trials", 3, "--threads", 1)
    assert [call.kwargs["conditions"].run_limit for call in timing.call_args_list] == [1]
    assert (result["trials"], result["failures"], result["untuned_ms"], result["tuned_ms"]) == (3, {}, None, None)
    assert any("pass real inputs with --input" in note for note in result["notes"])
    assert_right(luthier.load("m.so"))


@pytest.mark.slow
def test_tune_on_another_device_does_the_same():
    emulator("cortex-a53")
    result = luthier.tune(CASE.model, "m.so", trials=1, devices="qemu:cortex-a53")
    assert result.tuned_ms is None and any("--input" in note for note in result.notes)
    assert "--input" in refusal("bench", "m.so", "--device", "qemu:cortex-a53", status=3)


@pytest.mark.slow
def test_real_inputs_time_the_loop_and_a_plan_that_does_not_end_is_not_shipped():
    assert luthier.tune(CASE.model, "m.so", trials=2, input=CASE.inputs).tuned_ms > 0
    with patch.object(Confirmer, "confirm", side_effect=RunTimeout("an inference took too long")):
        result = luthier.tune(CASE.model, "m.so", trials=2, input=CASE.inputs)
    assert result.tuned_ms == result.untuned_ms and any("untuned plan is kept" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "is_timed"), [(4, True), (100, False)])
def test_seeded_inputs_that_the_model_refuses_do_not_end_tuning(offset, is_timed):
    net = Net()
    net.Gather(net.normal(5, 8), net.Add(net.feed(np.full(16, -offset)), offset))
    case = net.case()
    result = luthier.tune(case.model, "m.so", trials=2)
    assert (result.trials, result.failures, result.tuned_ms is not None) == (2, {}, is_timed)
    assert any("--input" in note for note in result.notes) != is_timed
    assert_right(luthier.load("m.so"), case)
    with pytest.raises(luthier.LuthierError, match="out of range"):
        luthier.tune(case.model, "m.so", trials=0, input={"x0": np.full(16, 200)})


def test_bench_says_to_pass_real_inputs(library):
    assert "pass real ones with --input" in refusal("bench", library, status=3)
    np.savez("real.npz", **CASE.inputs)
    assert as_json("bench", library, "--input", "real.npz", "--repeat", 1)["median_ms"] > 0


def test_only_a_loop_that_data_ends_gets_the_short_limit(library):
    net = Net()
    net.Loop(2000, True, net.input(2), body=net.graph(lambda _, go, x: (go, net.Neg(x)), *FORMALS))
    counted = luthier.compile(net.case().model, "m.so").library
    plans = [luthier.load(path).description["variants"][0]["plans"][0] for path in (library, counted)]
    assert [plan.get("open_ended", False) for plan in plans] == [True, False]


def test_ctrl_c_ends_a_run_and_leaves_the_model_usable(library):
    with luthier.load(library) as model, ThreadPoolExecutor(1) as other_thread:
        for run in (model.run, model.profile):
            other_thread.submit(assert_right, model).result()
            for _ in range(2):  # a thread's later runs take a shorter way
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    run(ENDLESS)
                assert_right(model)


def test_handlers_run_in_the_callers_float_mode_and_only_an_exception_ends_the_run(library):
    halves = []

    def handler(number, frame):
        halves.append(sys.float_info.min / 2)
        if len(halves) == 3:
            raise TimeoutError
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with luthier.load(library) as model, pytest.raises(TimeoutError):
            handler(signal.SIGUSR1, None)
            model.run(ENDLESS)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(halves) == 3 and all(halves)


def test_ctrl_c_ends_the_run_command(library):
    script = "import signal, sys; from luthier.cli import main; signal.signal(2, signal.default_int_handler); "
    command = [sys.executable, "-c", f"{script}sys.exit(main())", "run", library]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "seeded inputs" in process.stderr.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (130, "interrupted\n")
        finally:
            process.kill()
