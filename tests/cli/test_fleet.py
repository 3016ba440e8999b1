"""A real fleet, made of this machine under different limits."""

import json
import shutil

import numpy as np
import onnx
import pytest

import luthier
from luthier.cli import main
from luthier.runtime import describe
from luthier.target import host_target, usable_cores
from tests.frontend.models import run_reference
from tests.tuning.replay import convolutions

pytestmark = pytest.mark.skipif(
    usable_cores() < 2 or host_target().name not in ("x86-64-v3", "x86-64-v4"),
    reason="needs a CPU with two cores and AVX2",
)


@pytest.mark.slow
def test_tune_compile_inspect_and_report_agree_on_a_fleet(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = convolutions(2, gemm=True)
    onnx.save(case.model, "m.onnx")
    devices = ["local:threads=1", "local:threads=2", "local:threads=2,isa=v2"]
    tuned = luthier.tune("m.onnx", "m.so", trials=18, devices=devices)
    matrix = tuned.fleet
    assert [(each["target"], each["threads"]) for each in matrix["devices"]] == [
        (host_target().name, 2),
        (host_target().name, 1),
        ("x86-64-v2", 2),
    ]
    assert all(isinstance(cell, float) for cell in matrix["plans"][matrix["portable"]]["slowdowns"])
    assert "unmeasured" not in json.dumps(matrix)

    expected = run_reference(case.model, case.inputs)
    for variant in tuned.variants:
        for name, found in luthier.load("m.so", variant=variant).run(case.inputs).items():
            np.testing.assert_allclose(found, expected[name], atol=2e-4 * np.abs(expected[name]).max())
    assert [luthier.load("m.so", threads).variant for threads in (2, 1)] == list(tuned.variants[:2])

    shutil.move("m.so", "tuned.so")
    capsys.readouterr()
    assert main(["compile", "m.onnx", "-o", "m.so", "--strict"]) == 0
    assert (tmp_path / "m.so").read_bytes() == (tmp_path / "tuned.so").read_bytes()
    assert main(["inspect", "m.so"]) == 0
    assert capsys.readouterr().out.count("cannot run") == 2 * json.dumps(matrix).count("cannot run") > 0
    assert main(["report", "m.records.jsonl", "-o", "r.html"]) == 0
    assert "on a fleet of 3 devices" in (page := (tmp_path / "r.html").read_text()) and "cannot run" in page


@pytest.mark.slow
@pytest.mark.parametrize(("target", "name"), [("x86-64-windows", "m.dll"), ("x86-64-android", "libm2.so")])
def test_other_systems_are_tuned_on_linux(tmp_path, target, name):
    model = convolutions().model
    tuned = luthier.tune(model, tmp_path / name, targets=[f"{target} -mcpu=x86-64-v2"], trials=2, threads=1)
    assert (tuned.trials, tuned.tasks["tuned"], tuned.variants) == (2, 1, ("x86-64-v2",))
    assert describe(tmp_path / name)["platform"] == target


@pytest.mark.slow
def test_the_command_that_tunes_a_fleet_further_asks_for_its_devices():
    model = convolutions(2, gemm=True).model
    luthier.tune(model, "m.so", trials=2, time="10m", devices=["local:threads=1", "local:threads=2,isa=v2"])
    command, remark, *_ = luthier.compile(model, "m.so").notes
    assert "to tune: luthier tune" in command and "a --device for each device" in remark
