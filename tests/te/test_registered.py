"""Operators registered for ONNX nodes, their records, and the manual."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import luthier
from luthier import te
from luthier.compiler.pipeline import read_model
from luthier.frontend import custom
from luthier.graph.fusion import partition
from luthier.te.building import graph_of

X = np.random.default_rng(0).standard_normal((9, 20), np.float32)
W = np.random.default_rng(1).standard_normal((20, 33), np.float32)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(custom, "CUSTOM_CONVERTERS", {})


def model(inputs=("x", "w"), outputs=("y",), relu=False, **attributes):
    nodes = [helper.make_node("Mine", inputs, outputs, "layer", domain="com.example", **attributes)]
    opsets = [helper.make_opsetid("com.example", 1)]
    if relu:
        nodes, outputs = [*nodes, helper.make_node("Relu", ["y"], ["z"])], ["z"]
        opsets.append(helper.make_opsetid("", 17))
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, X.shape)
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "net", [source], results, [numpy_helper.from_array(W, "w")])
    return helper.make_model(graph, opset_imports=opsets)


def register(define):
    te.register("Mine", domain="com.example")(define)


def product(x, w, *, scale=1.0):
    k = te.reduce_axis(x.shape[1])
    return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k) * scale)


def run(source, folder):
    luthier.compile(source, folder / "net.so")
    return list(luthier.load(folder / "net.so").run({"x": X}).values())


def test_a_registered_node_is_one_task_with_the_work_that_follows(tmp_path):
    register(product)
    source = model(relu=True, scale=0.5)
    assert [[step.operator for step in task.steps] for task in read_model(source).tasks] == [["custom", "relu"]]
    np.testing.assert_allclose(*run(source, tmp_path), np.maximum(X @ W * 0.5, 0), atol=1e-5)


def test_attributes_missing_inputs_and_several_outputs_reach_the_definition(tmp_path):
    seen = {}

    def define(x, absent, again, *, table, **others):
        seen.update(others, absent=absent)
        scaled = te.compute(x.shape, lambda i, j: x[i, j] * te.constant(table)[j])
        return scaled, te.compute(x.shape, lambda i, j: scaled[i, j] + again[i, j])

    register(define)
    attributes = {"count": 3, "mode": "wrap", "pads": [1, 2], "names": ["a", "b"]}
    first, second = run(model(("x", "", "x"), "yz", table=numpy_helper.from_array(X[0]), **attributes), tmp_path)
    assert seen == {"count": 3, "mode": "wrap", "pads": (1, 2), "names": ("a", "b"), "absent": None}
    np.testing.assert_allclose([first, second], [X * X[0], X * X[0] + X], atol=1e-6)


@pytest.mark.parametrize(
    ("define", "options", "words"),
    [
        (None, {}, "luthier.te.register"),
        (product, {"alpha": 1}, "unexpected keyword argument 'alpha'"),
        (product, {"inputs": ["x"]}, "missing a required argument: 'w'"),
        (product, {"outputs": "yz"}, "it has 2 outputs, and its definition returns 1"),
        (product, {"inputs": "xx"}, 'node "layer" (Mine): a reduction reads axis 0 of "x"'),
        (lambda x, w: None, {}, "must be tensors"),
    ],
)
def test_a_node_that_does_not_fit_is_named(define, options, words):
    if define:
        register(define)
    with pytest.raises(luthier.LuthierError) as caught:
        read_model(model(**options))
    assert words in str(caught.value)
    assert '"layer"' in str(caught.value)


def test_records_follow_the_formula_and_not_its_names(tmp_path):
    def renamed(left, right):
        inner = te.reduce_axis((0, 20), name="inner")
        return te.compute((9, 33), lambda m, n: te.sum(left[m, inner] * right[inner, n], inner) * 1.0, name="other")

    register(product)
    tuned = luthier.tune(model(), tmp_path / "net.so", trials=6, tuner="random", time=20)
    assert (tuned.tasks["tuned"], tuned.trials > 0, dict(tuned.failures)) == (1, True, {})
    register(renamed)
    assert luthier.compile(model(), tmp_path / "net.so").tasks["tuned"] == 1
    register(lambda x, w: product(x, w, scale=2.0))
    assert luthier.compile(model(), tmp_path / "net.so").tasks["tuned"] == 0
    np.testing.assert_allclose(luthier.load(tmp_path / "net.so").run({"x": X})["y"], X @ W * 2, atol=2e-5)


def test_the_stored_form_of_a_definition_does_not_change():
    """Records hold it. It reads: for i of 2, the greatest over k of 3 of input 0 at (i + k) // 2, plus -inf."""
    x, k = te.placeholder(2), te.reduce_axis(3)
    (task,) = partition(graph_of(x, te.compute(2, lambda i: te.max(x[(i + k) // 2] + -np.inf, axis=k)))).tasks
    index = [0, [1, ["//", [0, [1, ["axis", 0]], [1, ["axis", 1]]], [2]]]]
    nodes = [["read", 0, [], [index]], ["number", ["float32", "-inf"], [], []], ["binary", "add", [0, 1], []]]
    assert json.loads(task.signature)["steps"] == [["custom", [0], {"definition": [1, [[2], "max", [3], nodes]]}]]


def test_the_manual_names_everything_and_its_code_runs(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / "custom-operators.md").read_text()
    assert [name for name in te.__all__ if f"te.{name}" not in text] == []
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(text.split("```python\n")[1].split("```")[0], names)
    np.testing.assert_allclose(names["c"], np.maximum(names["a"] @ names["b"], 0), rtol=1e-5)
