import json
import shutil
from pathlib import Path

import pytest

from luthier.records import read_records
from luthier.target import host_target
from tests.cli.commands import as_json, refusal, succeeds

CONVOLUTION = [["TENSOR", [1, 4, 6, 6], "float32"], ["TENSOR", [8, 4, 3, 3], "float32"], [1, 1], [1, 1, 1, 1], [1, 1]]


def log_line(error):
    entity = [["tile_ic", "sp", [-1, 4]], ["tile_oc", "sp", [-1, 8]], ["tile_ow", "sp", [-1, 3]]]
    return json.dumps(
        {
            "input": ["llvm", "conv2d_NCHWc.x86", [*CONVOLUTION, "NCHW", "NCHW", "float32"], {}],
            "config": {"index": 1, "code_hash": None, "entity": entity},
            "result": [[1e-5], error, 1.0, 1.6e9],
            "version": 0.2,
        }
    )


def test_show(tuned):
    found = as_json("records", "show", tuned.records)
    assert (found["trials"], found["plans"], len(found["tasks"])) == (6, 1, 2)
    out = succeeds("records", "show", tuned.records).out
    assert "conv3x3+relu 1x4x6x6 -> 1x8x6x6" in out and "6 trials" in out
    assert f"{host_target().name} on 1 thread" in out


def test_the_best_records_build_the_same_library(tuned):
    found = as_json("records", "best", tuned.records, "-o", "best 层.jsonl")
    assert found["written"] == len(read_records(["best 层.jsonl"]).entries) < found["read"]
    succeeds("compile", tuned.model, "-o", "net.so", "--records", "best 层.jsonl", "--threads", 1, "--strict")
    assert as_json("inspect", "net.so") == as_json("inspect", tuned.library)


def test_merge_keeps_each_record_once(tuned):
    lines = tuned.records.read_text().splitlines(keepends=True)
    Path("a").write_text("".join(lines[:4]))
    Path("b").write_text("".join(lines[2:]))
    assert f"added {len(lines)} to all" in succeeds("records", "merge", "a", "b", "-o", "all").out
    assert as_json("records", "merge", "a", "b", "-o", "a")["written"] == len(lines) - 4
    assert Path("a").read_text() == Path("all").read_text() == "".join(lines)


def test_import_gives_hints_that_compile_ignores(tuned):
    Path("tvm.log").write_text(f"{log_line(0)}\n{log_line(4)}\n")
    found = as_json("records", "import", "tvm.log", "-o", "hints.jsonl")
    assert (found["imported"], found["skipped"]) == (1, 1)
    assert "imported 1 into hints.jsonl" in succeeds("records", "import", "tvm.log", "-o", "hints.jsonl").out
    assert as_json("records", "show", "hints.jsonl")["hints"] == 1
    assert as_json("tasks", tuned.model, "--records", "hints.jsonl")["counts"]["default"] == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "missing command"),
        ("show none", "no records file none"),
        ("show m.onnx", "does not hold Luthier's records"),
        ("best r.jsonl -o r.jsonl", "would replace the input"),
        ("best r.jsonl -o m.onnx", "does not hold Luthier's records"),
        ("best r.jsonl -o none/best", "none/best"),
        ("merge r.jsonl -o m.onnx", "does not hold Luthier's records"),
        ("import m.onnx -o out", "not an AutoTVM log"),
        ("import r.jsonl -o r.jsonl", "would replace the input"),
    ],
)
def test_bad_usage_changes_no_file(tuned, words, cause):
    shutil.copy(tuned.model, "m.onnx")
    shutil.copy(tuned.records, "r.jsonl")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in refusal("records", *words.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
