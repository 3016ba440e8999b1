"""Whole quantised models: what stays in eight bits, and how far they are from their float originals."""

from functools import partial

import numpy as np
import pytest

import luthier
from benchmarks.models import MODELS, Unavailable, input_shapes, make_inputs, model_path
from luthier.compiler.pipeline import read_model
from luthier.graph.evaluate import evaluate_graph
from tests.frontend.models import Net, assert_same, run_reference
from tests.graph.quantised_models import distance, quantise, residual, samples, sequence

SETTINGS = {
    "qdq": {},
    "qdq-signed": {"activations": "QInt8", "per_channel": False},
    "qdq-symmetric-keeps-relu": {"activations": "QInt8", "ActivationSymmetric": True},
    "qdq-keeps-relu": {"QDQKeepRemovableActivations": True, "AddQDQPairToWeight": True, "DedicatedQDQPair": True},
    "qdq-unsigned-weights": {"weights": "QUInt8", "UseQDQContribOps": True},
    "operators": {"form": "QOperator"},
    "operators-signed": {"form": "QOperator", "activations": "QInt8"},
    "operators-unsigned-weights": {"form": "QOperator", "weights": "QUInt8", "per_channel": False},
    "dynamic": {"form": "dynamic", "weights": "QUInt8", "per_channel": False},
}
QUICK = ((residual, "operators"), (sequence, "qdq-signed"))
CASES = [
    pytest.param(make, name, marks=() if (make, name) in QUICK else pytest.mark.slow)
    for make in (residual, sequence)
    for name in SETTINGS
    if make is residual or name in ("qdq-signed", "operators-unsigned-weights", "dynamic")
]


def assert_as_close_as_onnx_runtime(run, path, original, feeds):
    assert distance(run, original, feeds) <= 1.2 * distance(partial(run_reference, path), original, feeds) < 0.5


@pytest.mark.parametrize("signed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [residual, sequence])
@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "dynamic"])
def test_tensors_stay_in_eight_bits_between_layers(tmp_path, make, name, signed):
    case = make()
    path = quantise(case, tmp_path / "m.onnx", **SETTINGS[name])
    model = read_model(path, signed=signed)
    (graph,) = model.graphs
    # One number for each channel may be wider. Asymmetric weights need the activations' sums too, in int32.
    maps = [
        group
        for group in model.groups
        if group.output not in model.exits and max(group.output.shape[2:], default=1) > 1
    ]
    allowed = ("int8", "uint8", *["int32"] * ("unsigned-weights" in name))
    assert [[node.operator for node in group.nodes] for group in maps if group.output.dtype.name not in allowed] == []
    products = [
        [each.dtype.name for each in node.inputs] for node in graph.nodes if node.operator in ("conv", "matmul")
    ]
    assert products and all(each == ["int8" if signed else "uint8", "int8"] for each in products)
    assert graph.unfused == ()
    assert_as_close_as_onnx_runtime(partial(evaluate_graph, graph), path, case.model, samples(case, 2, seed=2))


@pytest.mark.parametrize(("make", "name"), CASES)
def test_a_compiled_model_is_as_close_to_its_original_as_in_onnx_runtime(tmp_path, make, name):
    case = make()
    path = quantise(case, tmp_path / "m.onnx", **SETTINGS[name])
    luthier.compile(path, tmp_path / "m.so", threads=2)
    assert_as_close_as_onnx_runtime(luthier.load(tmp_path / "m.so").run, path, case.model, samples(case, 8, seed=2))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.original])
def test_real_models_are_as_close_to_their_originals_as_in_onnx_runtime(tmp_path, name):
    try:
        path, original = model_path(name), model_path(MODELS[name].original)
    except Unavailable as error:
        pytest.skip(str(error))
    luthier.compile(path, tmp_path / "m.so", shapes=input_shapes(name))
    feeds = [make_inputs(name, seed) for seed in range(3)]
    assert_as_close_as_onnx_runtime(luthier.load(tmp_path / "m.so").run, path, original, feeds)


@pytest.mark.parametrize("name", ["qdq", "operators"])
def test_a_model_that_is_quantised_again_needs_no_new_code(tmp_path, name):
    first, second = (quantise(residual(seed), tmp_path / f"{seed}.onnx", **SETTINGS[name]) for seed in (0, 1))
    assert read_model(first).signature == read_model(second).signature


@pytest.mark.slow
def test_separate_weights_carry_scales_and_zero_points(tmp_path):
    first, second = (quantise(residual(seed), tmp_path / f"{seed}.onnx") for seed in (0, 1))
    luthier.compile(first, tmp_path / "m.so", weights="separate")
    luthier.weights(second, tmp_path / "m.so", tmp_path / "m.params")
    case = residual(1)
    assert_as_close_as_onnx_runtime(luthier.load(tmp_path / "m.so").run, second, case.model, samples(case, 4, seed=2))


def weights(net, *shape, axis=0):
    scales = net.random.uniform(0.005, 0.02, shape[axis]).astype(np.float32)
    return net.DequantizeLinear(net.random.integers(-127, 128, shape, np.int8), scales, axis=axis)


def rounded(net, x, scale=0.05, zero=np.uint8(120)):  # noqa: B008
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)


def checked(case):
    """The graph, once it has agreed with ONNX Runtime."""
    (graph,) = read_model(case.model).graphs
    assert_same(evaluate_graph(graph, case.inputs), run_reference(case.model, case.inputs))
    return graph


def operands(graph):
    nodes = (node for each, _ in graph.nested() for node in each.nodes if node.operator in ("conv", "matmul"))
    return [(node.inputs[1].dtype.name, node.inputs[1].constant is not None) for node in nodes]


def test_weights_alone_stay_bytes_unless_other_work_reads_them():
    net = Net()
    x = net.Conv(net.input(1, 3, 5, 4), weights(net, 6, 3, 1, 1))
    net.MatMul(x, net.Transpose(net.Mul(weights(net, 7, 4), 2.0)))
    graph = checked(net.case())
    assert operands(graph) == [("int8", True), ("float32", True)]
    assert not graph.unfused


def test_a_dequantised_constant_can_decide_a_shape():
    net = Net()
    shape = net.Cast(net.Reshape(net.DequantizeLinear(np.int8([[4, 6]]), 0.5), [2]), to=7)
    net.Reshape(net.input(6), shape)
    checked(net.case())


def test_scales_that_change_along_the_sum_run_in_float_and_are_named():
    net = Net()
    net.MatMul(rounded(net, net.input(3, 8)), weights(net, 8, 5, axis=0))
    assert checked(net.case()).unfused == ("MatMul3",)


def test_a_branch_multiplies_by_outer_weights_as_bytes_and_names_what_it_cannot():
    net = Net()
    x, table, across = net.input(3, 8), weights(net, 8, 5, axis=1), weights(net, 8, 5, axis=0)
    branches = net.graph(lambda: net.MatMul(rounded(net, x), table)), net.graph(lambda: net.MatMul(x, across))
    net.If(net.feed(True), then_branch=branches[0], else_branch=branches[1])
    graph = checked(net.case())
    assert operands(graph) == [("int8", True), ("float32", True)]
    assert len(graph.unfused) == 1


def test_rows_whose_number_depends_on_data():
    net = Net()
    rows = net.Compress(net.input(5, 8), net.feed([True, False, True, True, False]), axis=0)
    net.MatMul(rounded(net, rows), weights(net, 8, 5, axis=1))
    assert operands(checked(net.case())) == [("int8", True)]


def test_a_negative_scale_reverses_the_order():
    net = Net()
    x = net.MaxPool(rounded(net, net.input(1, 2, 4, 4), -0.05), kernel_shape=[2, 2])
    rounded(net, net.Relu(rounded(net, x)), -0.03)
    checked(net.case())
