"""The deployment benchmark runs from end to end, on a small stand-in for its models."""

import os
import re

import onnx
import pytest

from benchmarks import deployment
from benchmarks.models import IMAGE
from tests.emulation import program
from tests.frontend.models import Net

RATIO = r"\d+\.\d+ ms, [\w -]+ \d+\.\d+ ms, \d+\.\d+x \(\d+\.\d+-\d+\.\d+\)"


@pytest.fixture(autouse=True)
def small_and_short(tmp_path, monkeypatch):
    net = Net()
    net.inputs["input"] = net.normal(*IMAGE)
    net.Conv("input", net.normal(8, 3, 3, 3), strides=[8, 8])
    onnx.save(net.case().model, tmp_path / "model.onnx")
    monkeypatch.setattr(deployment, "model_path", lambda name: tmp_path / "model.onnx")
    monkeypatch.setattr(deployment, "TURN_SECONDS", 0.01)
    monkeypatch.setattr(deployment, "THREADS", (2,))
    monkeypatch.setattr(deployment, "REPETITIONS", {"runs": 10, "opens": 10})


def test_variants_and_memory_are_reported(capsys):
    program("cc")
    assert deployment.main(["--rounds", "2", "--parts", "variants", "memory"]) == 0
    text = capsys.readouterr().out
    _, portable_ms, host_ms, ratio, portable_mb, host_mb = text.splitlines()[2].strip("|").split("|")
    assert ratio.strip().startswith(f"{float(portable_ms) / float(host_ms):.2f}x")
    assert float(portable_mb) > float(host_mb) and "| 10 opens" in text


@pytest.mark.slow
def test_denormals_and_cores_are_reported(capsys):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs a CPU with two cores")
    assert deployment.main(["--rounds", "2", "--parts", "denormals", "cores"]) == 0
    assert len(re.findall(RATIO, capsys.readouterr().out)) == 3


@pytest.mark.slow
def test_the_cost_of_a_call_is_reported(capsys):
    program("cc")
    assert deployment.main(["--rounds", "1", "--parts", "calls"]) == 0
    rows = re.findall(r"out +\| +(\S+) +\| +(\S+) +\| +(\S+)", capsys.readouterr().out)
    assert len(rows) == 3
    for python, plain, difference in rows:
        assert float(python) - float(plain) == pytest.approx(float(difference), abs=0.02)


def test_missing_records_are_named(tmp_path, capsys):
    assert deployment.main(["--parts", "variants", "--records", str(tmp_path / "absent.jsonl")]) == 2
    assert "absent.jsonl" in capsys.readouterr().err
