"""The benchmark of families."""

import re
from dataclasses import replace

import pytest

from benchmarks import compare, families
from tests.benchmarks.test_benchmark import result, row


def test_the_mean_is_geometric_and_leaves_out_wrong_answers():
    def family(name, untuned):
        return replace(row(name), results={"untuned": untuned, "onnxruntime": result(8), "openvino": result(4)})

    rows = [family("gru", result(8)), family("mlp", result(0.5)), family("tcn", result(0.1, error=0.5))]
    (line,) = families.summary(rows, 3)
    assert line.endswith("1 thread: geometric mean 2.00x on 2 of 3 families, lowest 0.50x (GRU).")


@pytest.mark.slow
def test_a_whole_run_on_two_families(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(compare, "TURN_SECONDS", 0)
    flags = "--models mlp graph --threads 1 --rounds 2 --engines untuned onnxruntime"
    assert families.main([*flags.split(), "--folder", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "| Small MLP" in printed and "| Graph network" in printed
    assert re.search(r"geometric mean \d+\.\d\dx on 2 of 2 families", printed.splitlines()[-1])
