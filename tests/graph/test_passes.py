"""Each pass rewrites what it should and leaves the rest. `check` holds every result to ONNX Runtime's."""

from math import pi, sqrt

import numpy as np
import pytest

from luthier.graph.tasks import Group
from tests.frontend.models import Net, check, operators


def simplified(net, *outputs):
    return operators(check(net.case(*outputs)))


def batch_norm(net, x, channels):
    return net.BatchNormalization(x, *(net.normal(channels) for _ in range(3)), np.abs(net.normal(channels)) + 0.1)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_normalisation_and_scales_fold_into_a_convolution(biased, groups):
    net = Net()
    y = net.Conv(
        net.input(1, 4, 6, 6), net.normal(6, 4 // groups, 3, 3), net.normal(6) if biased else None, group=groups
    )
    net.Mul(net.Sub(net.Mul(net.normal(1, 6, 1, 1), batch_norm(net, y, 6)), 0.5), 3.0)
    assert simplified(net) == ["conv", "add"]


@pytest.mark.parametrize("transposed", [0, 1])
def test_scales_fold_into_a_matrix_product(transposed):
    net = Net()
    batch_norm(net, net.Gemm(net.input(3, 5), net.normal(5, 5), net.normal(5), transB=transposed, alpha=2.0), 5)
    assert simplified(net) == ["matmul", "add"]


@pytest.mark.parametrize("obstacle", ["across", "output", "shared weights", "fed weights", "divisor"])
def test_a_scale_that_cannot_fold_stays(obstacle):
    net = Net()
    x = net.input(1, 4, 4, 4)
    weight = (net.feed if obstacle == "fed weights" else net.constant)(net.normal(4, 4, 1, 1))
    y = net.Conv(net.Conv(x, weight) if obstacle == "shared weights" else x, weight)
    scale = net.normal(4) if obstacle == "across" else net.normal(4, 1, 1)
    z = net.Div(scale, y) if obstacle == "divisor" else net.Mul(y, scale)
    assert simplified(net, z, *[y] * (obstacle == "output"))[-1] in ("multiply", "divide")


def test_the_graph_does_not_depend_on_the_values_of_weights():
    def signature(fill):
        net = Net()
        x = net.Conv(net.input(1, 2, 3, 3), fill((2, 2, 1, 1), "f"), fill(2, "f"))
        net.Add(net.Mul(net.Relu(x), fill((), "f")), fill((), "f"))
        return Group.of(check(net.case()).nodes).task.signature

    assert signature(np.zeros) == signature(np.ones) == signature(lambda shape, dtype: np.full(shape, 0.5, dtype))


@pytest.mark.parametrize(
    ("pads", "fill", "mode", "folds"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 1], None, "constant", True),
        ([0, 0, 1, 0, 0, 0, 2, 1], 0.0, "constant", True),
        ([0, 0, 1, 0, 0, 2], None, "constant", True),
        ([0, 0, 1, 0, 0, 0, 2, 1], 1.0, "constant", False),
        ([0, 0, 1, 0, 0, 0, 2, 1], None, "reflect", False),
        ([1, 0, 1, 0, 0, 0, 2, 1], None, "constant", False),
    ],
)
def test_only_spatial_zeros_fold_into_a_convolution(pads, fill, mode, folds):
    net, spatial = Net(), len(pads) // 2 - 2
    padded = net.Pad(net.input(1, 2, *[5] * spatial), pads, fill, mode=mode)
    net.Conv(padded, net.normal(3, 2, *[3] * spatial), pads=[1] * 2 * spatial, strides=[2] * spatial)
    assert ("pad" not in simplified(net)) == folds


def test_element_wise_work_stays_next_to_one_dimensional_convolutions():
    net = Net()
    first = net.Relu(batch_norm(net, net.Conv(net.input(2, 3, 9), net.normal(4, 3, 3), net.normal(4)), 4))
    net.Mul(net.Add(net.Conv(first, net.normal(4, 4, 1)), first), net.normal(7))
    assert simplified(net) == ["reshape", "conv", "add", "relu", "conv", "add", "multiply", "reshape"]


def test_views_merge_and_identities_go():
    net = Net()
    x = net.Transpose(net.Transpose(net.input(2, 3, 4), perm=[1, 2, 0]), perm=[0, 2, 1])
    x = net.Reshape(net.Expand(net.Flatten(x), [1, 1]), [1, 24])
    net.Transpose(x)
    assert simplified(net) == ["transpose", "reshape"]
    net = Net()
    net.Transpose(net.Transpose(net.input(2, 3)))
    assert simplified(net) == []


def test_duplicates_merge_but_equal_constants_do_not():
    net = Net()
    x = net.input(5)
    net.Sub(net.Mul(net.Exp(net.Neg(x)), 2.0), net.Mul(net.Exp(net.Neg(x)), 2.0))
    assert simplified(net) == ["negate", "exp", "multiply", "multiply", "subtract"]


_GATES = {
    "divided": lambda net, x: net.Erf(net.Div(x, sqrt(2))),
    "multiplied": lambda net, x: net.Erf(net.Mul(sqrt(0.5), x)),
    "cubed": lambda net, x: net.Tanh(net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), sqrt(2 / pi))),
    "factored": lambda net, x: net.Tanh(
        net.Mul(net.Mul(x, 0.7978845608), net.Add(1.0, net.Mul(net.Mul(x, 0.044715), x)))
    ),
}
_PRODUCTS = {
    "half last": lambda net, x, gate: net.Mul(net.Mul(x, gate), 0.5),
    "half of x": lambda net, x, gate: net.Mul(net.Mul(x, 0.5), gate),
    "half of the gate": lambda net, x, gate: net.Mul(x, net.Div(gate, 2.0)),
}


@pytest.mark.parametrize("gate", _GATES)
@pytest.mark.parametrize("product", _PRODUCTS)
def test_gelu_is_recognised(gate, product):
    net = Net()
    x = net.Mul(net.input(3, 7), net.input(7))
    _PRODUCTS[product](net, x, net.Add(_GATES[gate](net, x), 1.0))
    assert simplified(net) == ["multiply", "gelu"]


@pytest.mark.parametrize(("root", "one", "half"), [(1.5, 1.0, 0.5), (sqrt(2), 2.0, 0.5), (sqrt(2), 1.0, 0.4)])
def test_other_numbers_are_not_gelu(root, one, half):
    net = Net()
    x = net.input(9)
    net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, root)), one)), half)
    assert "gelu" not in simplified(net)


def normalised(net, x, axes):
    centred = net.Sub(x, net.ReduceMean(x, axes=axes))
    return net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=axes), 0.01)))


@pytest.mark.parametrize("axes", [[-1], [1, 2]])
def test_layer_norm_is_recognised_with_its_scale_and_bias(axes):
    net = Net()
    net.Add(net.normal(5), net.Mul(normalised(net, net.input(2, 3, 5), axes), net.normal(5)))
    assert simplified(net) == ["layer_norm"]


def test_a_normalisation_over_an_inner_axis_is_not_layer_norm():
    net = Net()
    normalised(net, net.input(2, 3, 5), [1])
    assert "layer_norm" not in simplified(net)


def test_softmax_is_recognised():
    net = Net()
    x = net.input(2, 3, 5)
    powers = net.Exp(net.Sub(x, net.ReduceMax(x, axes=[1])))
    net.Div(powers, net.ReduceSum(powers, [1]))
    assert simplified(net) == ["softmax"]


def attention_weights(net, scaled, mask=None, axis=-1):
    """The weights and the values, with 3 heads of 4 over 5 tokens."""

    def heads(order):
        x = net.Reshape(net.input(2, 5, 12), [2, 5, 3, 4])
        x = net.Transpose(net.Mul(x, 0.7) if scaled == "before transposes" else x, perm=order)
        return net.Mul(0.7, x) if scaled == "after transposes" else x

    scores = net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    scores = net.Div(scores, 2.0) if scaled == "scores" else scores
    weights = net.Softmax(scores if mask is None else net.Add(mask, scores), axis=axis)
    return weights, net.Transpose(net.Reshape(net.input(2, 5, 12), [2, 5, 3, 4]), perm=[0, 2, 1, 3])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("scaled", ["nowhere", "scores", "before transposes", "after transposes"])
def test_attention_is_recognised(scaled, masked):
    net = Net()
    net.MatMul(*attention_weights(net, scaled, net.input(2, 1, 1, 5) if masked else None))
    graph = check(net.case())
    assert sorted(operators(graph)) == ["attention", *["reshape"] * 3, *["transpose"] * 3]
    assert {node.attributes["order"] for node in graph.nodes if node.operator == "transpose"} == {(0, 2, 1, 3)}


def test_attention_that_clears_hidden_rows_is_recognised():
    net = Net()
    weights, values = attention_weights(net, "scores", net.feed(np.float32([0, -np.inf, 0, 0, 0]).reshape(5, 1)))
    net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), values)
    assert set(simplified(net)) == {"attention", "reshape", "transpose"}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_clearing_hidden_rows_keeps_what_the_values_spoil(value):
    net = Net()
    scores = net.MatMul(net.input(2, 5, 4), net.input(2, 4, 5))
    weights = net.Softmax(net.Add(scores, net.feed(np.float32([0, -np.inf, 0, 0, 0]).reshape(5, 1))))
    values = net.normal(2, 5, 3)
    values[1, 2, 0] = value
    net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), net.feed(values))
    assert "attention" in simplified(net)


@pytest.mark.parametrize("obstacle", ["axis", "output", "broadcast", "larger mask"])
def test_what_attention_cannot_express_stays(obstacle):
    net = Net()
    mask = net.input(2, 1, 1, 1, 5) if obstacle == "larger mask" else None
    weights, values = attention_weights(net, "scores", mask, axis=2 if obstacle == "axis" else -1)
    result = net.MatMul(weights, net.input(5, 4) if obstacle == "broadcast" else values)
    assert "attention" not in simplified(net, result, *[weights] * (obstacle == "output"))


def test_the_transposes_around_channels_last_convolutions_cancel():
    net = Net()

    def convolve(x, channels):
        y = net.Conv(net.Transpose(x, perm=[0, 3, 1, 2]), net.normal(8, channels, 3, 3))
        return net.Add(net.Transpose(y, perm=[0, 2, 3, 1]), net.normal(8))

    first = net.Relu(convolve(net.input(1, 9, 9, 3), 3))
    second = convolve(net.Pad(first, [0, 1, 1, 0] * 2), 8)
    convolve(net.Concat(net.Mul(net.Add(second, first), net.input(1, 1, 1, 8)), first, axis=3), 16)
    found = operators(check(net.case()))
    assert [place for place, name in enumerate(found) if name == "transpose"] == [0, len(found) - 1]
    assert "pad" not in found


@pytest.mark.parametrize("transposed", [0, 1])
def test_tied_embeddings_are_stored_once(transposed):
    net = Net()
    table = net.constant(net.normal(6, 6))
    net.Gemm(net.Gather(table, net.feed([1, 4, 2])), net.Transpose(table), transB=transposed)
    graph = check(net.case())
    assert len({value for node in graph.nodes for value in node.inputs if value.shape == (6, 6)}) == 1


@pytest.mark.parametrize("ceil", [0, 1])
@pytest.mark.parametrize("residual", [False, True])
def test_an_average_pool_moves_ahead_of_a_pointwise_convolution(residual, ceil):
    net = Net()
    x = net.input(2, 4, 7, 9)
    y = batch_norm(net, net.Conv(net.Relu(x), net.normal(4, 4, 1, 1), net.normal(4)), 4)
    y = net.Add(x, y) if residual else y
    net.AveragePool(y, kernel_shape=[3, 2], strides=[3, 2], ceil_mode=ceil, count_include_pad=1)
    assert simplified(net) == ["relu", "average_pool", "conv", "add", *["average_pool", "add"] * residual]


@pytest.mark.parametrize("obstacle", ["pads", "window", "stride", "padded", "activation", "output", "row", "spread"])
def test_an_average_pool_that_cannot_move_stays(obstacle):
    net = Net()
    x = net.input(1, 4, *((1, 1) if obstacle == "spread" else (8, 8)))
    given = {"stride": {"strides": [2, 2]}, "padded": {"pads": [1] * 4}}.get(obstacle, {})
    y = net.Conv(x, net.normal(4, 4, 1, 3 if obstacle == "window" else 1), net.normal(4), **given)
    if obstacle in ("row", "spread"):
        y = net.Add(y, net.input(8) if obstacle == "row" else net.input(1, 4, 8, 8))
    y = net.Relu(y) if obstacle == "activation" else y
    z = net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2], pads=[int(obstacle == "pads")] * 4, count_include_pad=1)
    assert simplified(net, z, *[y] * (obstacle == "output"))[-1] == "average_pool"
