"""Ranges as users type them, and as the commands show them."""

import re
import shlex

import numpy as np
import onnx
import pytest

import luthier
from luthier.cli.flags import read_shapes
from luthier.compiler.pipeline import read_model
from luthier.errors import UsageError
from luthier.ir.extents import Dim
from luthier.library.sizes import kernels_at
from luthier.options.building import BuildOptions
from luthier.runtime import describe
from tests.cli.commands import as_json, refusal, shell_words, succeeds
from tests.emulation import program
from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet


def dims_of(given):
    return BuildOptions("model.onnx", dims=given).dims


@pytest.mark.parametrize(
    "given",
    [
        *({"n": value} for value in ((1, 32), [1, 32], range(1, 33), "1..32", np.array([1, 32]))),
        *("n=1..32", ["n = 1 .. 32"], "n=1-32", "n=1:32", "n:1..32", "n=[1...32]", '"n"=1..32'),
    ],
)
def test_a_range_is_read_as_people_write_it(given):
    assert dims_of(given) == {"n": Dim(1, 32)}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("n=32..1", "is empty"),
        ("n=-1", "negative"),
        ("n=1..8@9", "usual size 9 is outside"),
        ("n=1..99999999999", "at most 2147483647"),
        ("n=1,8", "cannot read"),
        ("n=1..", "cannot read"),
        ("1..8", "cannot read"),
        (["n=1", "n=2"], "twice"),
        ({"n": (1.5, 2)}, "1.5"),
        ({"n": True}, "True"),
        ({"n": None}, "None"),
        ({"n": range(1, 9, 2)}, "gaps"),
    ],
)
def test_what_is_no_range_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        dims_of(given)


def test_the_command_that_tunes_has_the_same_ranges():
    shapes = {"x": (1, (2, 9, (3, 4))), "y": [(1, 2), (3, 4)]}
    options = BuildOptions("m.onnx", shapes=shapes, dims={"a + 1": "0..5@2,3", "b\n": 8})
    assert options.shapes == {"x": [(1, Dim(2, 9, (3, 4)))], "y": [(1, 2), (3, 4)]}
    words = shlex.split(options.tune_command())
    after = {flag: [words[n + 1] for n, word in enumerate(words) if word == flag] for flag in ("--shape", "--dim")}
    assert read_shapes(after["--shape"]) == options.shapes and dims_of(after["--dim"]) == options.dims


def forms(declared, shapes=None, dims=()):
    """Each graph's inputs, for a model that keeps them apart."""
    net = RangedNet()
    model = net.model(*(net.Relu(net.ranged(*shape)) for shape in declared))
    names = [info.name for info in model.graph.input]
    options = BuildOptions(model, shapes={names[n]: given for n, given in (shapes or {}).items()}, dims=dims)
    graphs = read_model(model, options.shapes, dims=options.dims).graphs
    texts = (" ".join(",".join(map(str, value.shape)) for value in graph.inputs) for graph in graphs)
    return list(dict.fromkeys(text.replace(names[0], "x") for text in texts))


def test_names_and_shapes_combine():
    assert forms([("n", 3), ("n", 2)], {0: [(4, 3), (5, 3)]}, "n=1..8") == ["4,3 4,2", "5,3 5,2", "n,3 n,2"]
    assert forms([("n", 3)], {0: ["1..8,3", "4,3"]}) == ["4,3", "n,3"]
    assert forms([("n", 3)], {0: (4, 3)}, "n=4") == ["4,3"]
    assert forms([("n", 3), ("m", 2)], {0: (4, 3)}, "m=1..8") == ["4,3 m,2"]
    assert forms([("n", "n")], dims="n=1..3") == ["n,n'"]
    assert forms([("None", "None")], dims="None=1..3") == forms([("?", -1)], {0: "1..3,1..3"}) == ["x[0],x[1]"]
    assert forms([("past + 1",)], dims="past+1=1..3") == ["past + 1"]
    with pytest.raises(UsageError, match=r"(?s)names bach, which is no dimension.*did you mean batch"):
        forms([("batch", 3)], dims="bach=1..8")
    with pytest.raises(UsageError, match="smaller ranges"):
        forms([("n", "m")], dims=["n=1..100000", "m=1..100000"])


def sentences(seed=0):
    """Two inputs, of which one has no names, and a table of 77 positions."""
    net = RangedNet(seed=seed)
    x, y = net.ranged("batch", "tokens", 4), net.ranged("None", "None", 4)
    length = net.Slice(net.Shape(x), [1], [2])
    positions = net.Slice(net.constant(net.normal(1, 77, 4)), [0], length, [1])
    return net, net.model(net.Concat(net.Add(x, positions), y, axis=2))


def test_the_hint_for_open_dimensions_works_when_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(sentences()[1], "a model.onnx")
    command = re.search("as in (luthier .*)", refusal("tasks", "a model.onnx"))[1]
    assert "--dim batch=1..8 --dim tokens=1..77 " in command
    dims = as_json(*shell_words(command)[1:])["dims"]
    assert ("tokens", 1, 77) in [(dim["name"], dim["min"], dim["max"]) for dim in dims]


@pytest.mark.parametrize("names", [("audio_dynamic_axes_1", "audio_dynamic_axes_2"), (None, None), ("?", "?")])
def test_the_hint_takes_a_first_axis_without_a_name_of_its_own_for_the_batch(names, tmp_path):
    source, result = (onnx.helper.make_tensor_value_info(name, 1, names) for name in ("audio", "y"))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["audio"], ["y"])], "net", [source], [result])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    assert re.findall(r"=(\d+\.\.\d+)", refusal("tasks", tmp_path / "m.onnx")) == ["1..8", "1..160000"]


def test_the_hint_knows_a_signal_and_a_recurrent_state_by_their_forms(tmp_path):
    forms = {"x": (1, [None, None]), "ids": (7, [None, None]), "state": (1, [2, None, 8])}
    tensors = [onnx.helper.make_tensor_value_info(name, *form) for name, form in forms.items()]
    graph = onnx.helper.make_graph([], "net", tensors, tensors)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    ranges = re.findall(r"\[1\]=(\d+\.\.\d+)", refusal("tasks", tmp_path / "m.onnx"))
    assert ranges == ["1..160000", "1..512", "1..8"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def model(seed, name):
        net = RangedNet(seed=seed)
        x, y = net.ranged("b", name, 16), net.ranged("b", name, 8)
        return net, net.model(net.Add(net.MatMul(x, net.constant(net.normal(16, 8))), y))

    folder, dims = tmp_path_factory.mktemp("ranges"), {"b": 2, "n": "1..64@40,3"}
    luthier.compile(model(0, "n")[1], folder / "a.so", dims=dims, weights="separate", threads=1)
    return folder / "a.so", *model(1, "renamed")


def test_run_takes_sizes(built):
    library, net, _ = built

    def shape(*flags):
        return as_json("run", library, *flags)["outputs"][0]["shape"]

    assert shape() == [2, 40, 8]
    assert shape("--dim", "n=7", "--dim", "b=2") == shape("--shape", f"{next(iter(net.inputs))}=2,7,16") == [2, 7, 8]
    assert "has the range 1..64, and is 65" in refusal("run", library, "--dim", "n=65")
    assert "a run has one size" in refusal("run", library, "--dim", "n=1..5")
    assert "those that do are b, n" in refusal("run", library, "--dim", "m=1")


def test_bench_profiles_the_plan_that_runs(built):
    for size in (3, 57):
        result = as_json("bench", built[0], "--dim", f"n={size}", "--repeat", 2, "--profile")
        assert sum(kernel["flops"] for kernel in result["kernels"]) == 2 * 2 * size * 16 * 8
        assert result["kernels"][0]["summary"] == f"matmul+add 2x{size}x16 -> 2x{size}x8"


def test_a_profile_has_the_shapes_and_counts_of_a_library_for_that_size(tmp_path):
    net = RangedNet(h=(3, 40, (9,)), w=(3, 40, (9,)))
    features = net.Conv(net.ranged(1, 2, "h", "w"), net.normal(3, 2, 3, 3), strides=[2, 2])
    model = net.model(net.Softmax(features))

    def kernels(dims, **sizes):
        luthier.compile(model, tmp_path / "a.so", dims=dims, threads=1)
        (plan,) = describe(tmp_path / "a.so")["variants"][0]["plans"]
        found = kernels_at(plan, {name: array.shape for name, array in net.inputs_at(**sizes).items()})
        return {(kernel["summary"], kernel["flops"]) for kernel in found if kernel["task"] >= 0}

    assert kernels(net.dims, h=14, w=31) == kernels({"h": 14, "w": 31}, h=14, w=31)


def test_a_profile_does_not_guess_a_size_that_data_decides(tmp_path):
    net = RangedNet(n=(1, 40))
    model = net.model(net.Sqrt(net.Cast(net.NonZero(net.ranged("n", 3)), to=1)))
    luthier.compile(model, tmp_path / "a.so", dims=net.dims, threads=1)
    last = as_json("bench", tmp_path / "a.so", "--dim", "n=7", "--repeat", 2, "--profile")["kernels"][-1]
    assert last["summary"].endswith("-> 2x?") and last["flops"] == 0


def test_ranges_are_shown(built):
    library = built[0]
    dims = as_json("inspect", library)["dims"]
    assert dims[1] == {"name": "n", "min": 1, "max": 64, "usual": [3, 40]}
    assert re.search(r"(?s)float32 \[2, n, 16\].*1\.\.64.*while n <= 10", succeeds("inspect", library).out)
    with luthier.load(library) as model:
        (x, y), (output,) = model.inputs, model.outputs
        assert x.ranges == ((2, 2), (1, 64), (16, 16)) and output.extents == (2, "n", 8) and model.dims["n"] == (1, 64)
        assert model.output_shapes({x.name: (2, 5, 16), y.name: np.zeros((2, 5, 8))}) == {output.name: (2, 5, 8)}
        with pytest.raises(UsageError, match="is 6 here but 5"):
            model.output_shapes({x.name: (2, 5, 16), y.name: (2, 6, 8)})


def test_new_weights_fit_a_range_whatever_its_name(built, tmp_path):
    library, net, retrained = built
    luthier.weights(retrained, library, tmp_path / "new.params")
    inputs = net.inputs_at(b=2, renamed=9)
    with luthier.load(library, weights=tmp_path / "new.params") as model:
        assert_same(model.run(inputs), run_reference(retrained, inputs))


def test_the_hint_also_bounds_a_size_that_data_decides(tmp_path):
    net = RangedNet()
    x = net.ranged("n")
    length = net.Cast(net.ReduceSum(x, keepdims=0), to=onnx.TensorProto.INT64)
    onnx.save(net.model(net.Range(np.int64(0), length, np.int64(1))), tmp_path / "m.onnx")
    command = re.search("as in (luthier .*)", refusal("tasks", tmp_path / "m.onnx"))[1]
    dims = as_json(*shell_words(command)[1:])["dims"]
    assert [(dim["name"], dim.get("from_data")) for dim in dims] == [("n", None), ("range_length", True)]


@pytest.mark.slow
def test_another_device_runs_and_profiles_any_size(tmp_path):
    program("qemu-aarch64")
    net = RangedNet(n=(1, 64, (2, 40)))
    model = net.model(net.MatMul(net.ranged("n", 16), net.constant(net.normal(16, 8))))
    library, inputs = tmp_path / "a.so", net.inputs_at(n=21)
    luthier.compile(model, library, dims=net.dims, targets=["aarch64-linux"])
    np.savez(tmp_path / "in.npz", **inputs)
    succeeds("run", library, "--device", "qemu", "--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert_same(dict(np.load(tmp_path / "out.npz")), run_reference(model, inputs))
    result = as_json("bench", library, "--device", "qemu", "--dim", "n=40", "--repeat", 2, "--profile")
    assert sum(kernel["flops"] for kernel in result["kernels"]) == 2 * 40 * 16 * 8
