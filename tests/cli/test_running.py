import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from luthier.cli.output import table_lines
from luthier.target import host_target
from tests.api.models import ODD_NAME, embedding, named_relu, saved, small_net, two_inputs
from tests.cli.commands import as_json, refusal, succeeds
from tests.frontend.models import assert_same, run_reference

CASE = small_net()
X = CASE.inputs["x0"]


def built(model, *flags):
    succeeds("compile", saved(model, "m.onnx"), "-o", "m.so", *flags)
    return "m.so"


def test_a_tuned_library_matches_onnx_runtime_from_npy_to_npy(tuned):
    np.save("in.npy", np.asfortranarray(X))
    (summary,) = as_json("run", tuned.library, "--input", "in.npy", "--output", "out.npy", "--threads", 2)["outputs"]
    result = np.load("out.npy")
    assert_same({summary["name"]: result}, run_reference(CASE.model, CASE.inputs))
    assert (summary["min"], summary["max"], summary["shape"]) == (result.min(), result.max(), [1, 5])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x0": X.astype(np.float64)}, "expected dtype float32, got float64"),
        ({"image": X}, 'unknown input "image"; missing input "x0"'),
        ({"x0": X.transpose(0, 2, 3, 1)}, "expected shape [1, 4, 6, 6], got [1, 6, 6, 4]"),
    ],
)
def test_r8_wrong_arrays_get_expected_and_actual(tuned, arrays, message):
    np.savez("in.npz", **arrays)
    assert message in refusal("run", tuned.library, "--input", "in.npz", "--output", "out.npz")
    assert message in refusal("bench", tuned.library, "--input", "in.npz")
    assert message in refusal("tune", tuned.model, "-o", "m.so", "--input", "in.npz", "--trials", 1)
    assert os.listdir() == ["in.npz"]


def test_outputs_go_only_where_they_fit_and_destroy_nothing():
    case = two_inputs()
    library = built(case.model)
    np.savez("in.npz", **case.inputs)
    before = Path("in.npz").read_bytes()
    assert "would replace the input in.npz" in refusal("run", library, "--input", "in.npz", "--output", "./in.npz")
    assert "would replace the input m.so" in refusal("run", library, "--output", library)
    assert "ends in .npz" in refusal("run", library, "--output", "m.onnx")
    assert "has 2 outputs" in refusal("run", library, "--output", "out.npy")
    assert "no folder" in refusal("run", library, "--output", "none/out.npz")
    assert Path("in.npz").read_bytes() == before


@pytest.mark.parametrize("rows", [1, 2, 50])
def test_default_inputs_are_seeded_and_valid_token_ids(rows):
    library = built(embedding(rows).model)
    assert as_json("run", library) == as_json("run", library)
    assert as_json("bench", library, "--repeat", 1)["median_ms"] > 0


def test_tuning_makes_valid_token_ids_too():
    assert as_json("tune", saved(embedding(1).model, "m.onnx"), "-o", "m.so", "--trials", 0)["untuned_ms"] > 0


def test_an_index_out_of_range_is_an_error():
    np.save("ids.npy", np.full((1, 16), 50))
    assert 'node "Gather0"' in refusal("run", built(embedding(50).model), "--input", "ids.npy")


def test_values_that_are_not_finite_stay_out_of_json():
    np.save("in.npy", np.array([[1, 3, np.inf], [np.inf, -1, 4]], np.float32))
    (summary,) = as_json("run", built(named_relu("x", "relu", "y")), "--input", "in.npy")["outputs"]
    assert [summary[key] for key in ("min", "max", "mean", "not_finite")] == [0, 4, 2, 2]


def test_names_stay_text():
    source, result = f"in {ODD_NAME}", f"out {ODD_NAME}"
    library = built(named_relu(source, ODD_NAME, result, ("n", 3)), "--shape", f"{source}=2,3")
    shown = ODD_NAME.replace("\x1b", "\\x1b").replace("\n", "\\n")
    for words in (("inspect",), ("run", "--output", "out.npz")):
        out = succeeds(*words, library).out
        assert shown in out and "\x1b" not in out
    out = succeeds("bench", library, "--profile", "--repeat", 1).out
    assert shown[-20:] in out and "\x1b" not in out
    assert list(np.load("out.npz")) == [result]
    assert [each["name"] for each in as_json("inspect", library)["inputs"]] == [source]
    np.savez("in.npz", y=X)
    assert "\x1b" not in refusal("run", library, "--input", "in.npz")


def test_inspect_shows_each_kernels_algorithm_and_layouts(tuned):
    found, text = as_json("inspect", tuned.library), succeeds("inspect", tuned.library).out
    assert found["inputs"] == [{"name": "x0", "dtype": "float32", "shape": [1, 4, 6, 6]}]
    assert [each["shape"] for each in found["outputs"]] == [[1, 5]]
    assert found["selected"] == host_target().name and f"would run {found['selected']}" in text
    for kernel in found["variants"][0]["plans"][0]["kernels"]:
        (line,) = (line for line in text.splitlines() if kernel["summary"] in line)
        assert kernel["algorithm"] in line and line.endswith(f"-> {kernel['layouts'][-1]}")


def test_bench_and_its_profile(tuned):
    found = as_json("bench", tuned.library, "--profile", "--repeat", 7, "--min-repeat-ms", 0.1, "--threads", 1)
    assert (found["samples"], found["threads"]) == (7, 1)
    assert 0 < found["min_ms"] <= found["p10_ms"] <= found["median_ms"] <= found["p90_ms"]
    (convolution,) = (kernel for kernel in found["kernels"] if kernel["task"] == 0)
    assert convolution["gflops"] == pytest.approx(2 * 8 * 6 * 6 * 4 * 3 * 3 / convolution["ms"] / 1e6)
    assert convolution["share_of_peak"] == pytest.approx(convolution["gflops"] / found["peak_gflops"])


@pytest.mark.skipif(host_target().name == "x86-64-v2", reason="needs a CPU that runs two variants")
@pytest.mark.parametrize("words", [("run",), ("bench", "--repeat", 1)])
def test_variants_and_a_devices_limits(tuned, words):
    library = built(named_relu("x", "relu", "y"), "--target", "x86-64")
    assert as_json(*words, library)["variant"] == host_target().name
    assert as_json(*words, library, "--variant", "x86-64-v2")["variant"] == "x86-64-v2"
    limited = as_json(*words, library, "--device", "local:threads=1,isa=v2")
    assert (limited["variant"], limited["threads"]) == ("x86-64-v2", 1)
    assert "x86-64-v3" in refusal(*words, library, "--variant", "fast")
    assert "it lacks avx" in refusal(*words, tuned.library, "--device", "local:isa=v2", status=3)


@pytest.mark.parametrize("name", ["run", "bench", "inspect"])
def test_bad_libraries(tuned, name):
    shutil.copy(tuned.model, "m.onnx")
    Path("cut.so").write_bytes(tuned.library.read_bytes()[:5000])
    assert "must be compiled first" in refusal(name, "m.onnx")
    assert "truncated" in refusal(name, "cut.so")
    assert "No such file" in refusal(name, "none.so")


def test_a_table_is_cut_to_the_terminal_in_its_text_and_never_in_its_numbers():
    lines = table_lines(("name", ">time"), [("层" * 30, "123456789012345 ms"), ("short", "1 ms")], 40)
    assert lines == ["name" + " " * 32 + "time", "层" * 9 + "..  123456789012345 ms", "short" + " " * 31 + "1 ms"]
    assert table_lines(["<layer"], [["/encoder/layer.11/MatMul"]], 12) == ["layer", "...11/MatMul"]
