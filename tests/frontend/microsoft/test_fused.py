"""ONNX Runtime's fused activations, products, normalisations and LSTM."""

from itertools import product

import numpy as np
import pytest

import luthier
from tests.frontend.microsoft.nets import MicrosoftNet, check_at, whole_numbers
from tests.frontend.models import operators, run_reference
from tests.sizes.harness import check_sizes


def activations(net):
    x, bias = net.ranged("n", "t", 6), net.normal(6)
    plain = [net.own(name, x) for name in ("Gelu", "FastGelu", "QuickGelu")]
    return [*plain, net.own("BiasGelu", x, bias), net.own("FastGelu", x, bias), net.own("QuickGelu", x, alpha=1.0)]


def matmuls(net):
    results = [net.own("TransposeMatMul", net.ranged("n", "t", 5), net.normal(4, 5), transB=1, alpha=0.5)]
    results.append(net.own("FusedMatMul", net.ranged("n", "t", 5), net.normal(5), transB=1))
    for turned, batch in product((0, 1), repeat=2):
        sides = [(["t", 5][:: -1 if turned else 1], batch), ([5, 4][:: 1 if turned else -1], 1 - batch)]
        left, right = (net.ranged(*((a, "n", 2, b) if moved else ("n", 2, a, b))) for (a, b), moved in sides)
        flags = {"transA": turned, "transB": 1 - turned, "transBatchA": batch, "transBatchB": 1 - batch}
        results.append(net.own("FusedMatMul", left, right, alpha=0.3, **flags))
    return results


def gemms(net):
    operands = net.ranged("t", 5), net.normal(4, 5), net.normal(4)
    forms = {"Relu": {}, "Tanh": {}, "Softplus": {}, "LeakyRelu": {"activation_alpha": 0.2}}
    forms |= {"Selu": {"activation_alpha": 1.5, "activation_gamma": 1.1}}
    for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus"):
        forms[name] = {"activation_alpha": 0.3, "activation_beta": 0.4}
    return [net.own("FusedGemm", *operands, transB=1, beta=0.5, activation=name, **forms[name]) for name in forms]


def convolutions(net):
    operands = net.ranged("n", 4, "t", 5), net.normal(6, 2, 3, 3), net.normal(6)
    window = {"pads": [1] * 4, "group": 2}
    forms = {"Clip": [0.0, 2.0], "LeakyRelu": [0.1], "HardSigmoid": [0.2, 0.4], "Sigmoid": None}
    results = [net.own("FusedConv", *operands, activation=a, activation_params=forms[a], **window) for a in forms]
    return [*results, net.own("FusedConv", *operands, net.ranged("n", 6, "t", 5), activation="Relu", **window)]


def normalisations(net):
    x, skip, shared = net.ranged("n", "t", 8), net.ranged("n", "t", 8), net.ranged("t", 8)
    scale, shift, bias = (net.normal(8) for _ in range(3))
    results = [net.own("SkipLayerNormalization", x, shared, scale)]
    net.own("SkipLayerNormalization", x, skip, scale, shift, bias, epsilon=0.1, outputs=4)
    results += net.without(1, 2)
    net.own("SkipSimplifiedLayerNormalization", x, skip, scale, bias, outputs=4)
    results += net.without(1, 2)
    return [*results, *net.SimplifiedLayerNormalization(x, scale, epsilon=0.01, outputs=2)]


def embeddings(net):
    tokens, segments, mask, places = (net.ranged("n", "t", make=whole_numbers(0, high)) for high in (11, 2, 2, 9))
    shapes = ((11, 8), (9, 8), (2, 8), (8,), (8,))
    words, by_place, _, *parameters = floats = [net.normal(*shape) for shape in shapes]
    small = [net.bytes(*shape, dtype=np.uint8) for shape in shapes]
    scales, zeros = [0.01, 0.02, 0.03, 0.01, 0.02], [np.uint8(60 + n) for n in range(5)]
    return [
        *net.own("EmbedLayerNormalization", tokens, segments, *floats, mask, outputs=3),
        *net.own("EmbedLayerNormalization", tokens, None, words, by_place, None, *parameters, None, places, outputs=2),
        *net.own("QEmbedLayerNormalization", tokens, segments, *small, mask, *scales, *zeros, outputs=2),
    ]


def forerunners(net):
    x, grid = net.ranged("n", 2, "t", 5), net.ranged("n", 3, 4, 2)
    return [net.own("GridSample", x, grid, padding_mode="border"), net.own("Trilu", x, 1, upper=0)]


FAMILIES = [forerunners, activations, matmuls, gemms, convolutions, normalisations, embeddings]


@pytest.mark.parametrize("build", FAMILIES)
def test_at_fixed_sizes(build):
    net = MicrosoftNet()
    check_at(net, *build(net), n=2, t=3)


@pytest.mark.slow
@pytest.mark.parametrize("build", FAMILIES)
def test_with_ranges(build, tmp_path):
    net = MicrosoftNet(n=(1, 3, (2,)), t=(1, 9, (5,)))
    outputs = build(net)
    net.dims = {name: dim for name, dim in net.dims.items() if any(name in shape for shape in net.declared.values())}
    check_sizes(net, tmp_path, *outputs, sizes=3)


def lstm(net, direction, per_column, dtype):
    ways = 1 + (direction == "bidirectional")
    shape = (ways, 32) if per_column else (ways,)
    scales = [net.random.uniform(0.005, 0.01, shape).astype(np.float32) for _ in range(2)]
    zero = np.full(shape, 0 if dtype == np.int8 else 60, dtype)
    weights = net.bytes(ways, 5, 32, dtype=dtype), net.bytes(ways, 8, 32, dtype=dtype), net.normal(ways, 64)
    state = net.ranged(ways, "n", 8), net.ranged(ways, "n", 8)
    operands = net.ranged("t", "n", 5), *weights, None, *state, None, scales[0], zero, scales[1], zero
    return net.own("DynamicQuantizeLSTM", *operands, direction=direction, hidden_size=8, outputs=3)


@pytest.mark.parametrize(
    "form", [("forward", False, np.uint8), ("reverse", True, np.int8), ("bidirectional", True, np.int8)]
)
def test_a_quantised_lstm_rounds_as_onnx_runtime_does_and_multiplies_bytes(form):
    net = MicrosoftNet()
    graph = check_at(net, *lstm(net, *form), n=2, t=4)
    nodes = [*graph.nodes, *(inner for node in graph.nodes for body in node.bodies for inner in body.nodes)]
    assert {node.inputs[1].dtype.name for node in nodes if node.operator == "matmul"} == {"int8"}


@pytest.mark.slow
def test_a_quantised_lstm_with_ranges(tmp_path):
    net = MicrosoftNet(n=(1, 2, (1,)), t=(1, 6, (4,)))
    check_sizes(net, tmp_path, *lstm(net, "bidirectional", False, np.int8), sizes=2)


def test_operators_that_onnx_runtime_has_only_for_gpus_match_their_spelt_out_forms():
    net = MicrosoftNet(opset=21)
    x, skip, bias, scale = net.input(2, 3, 5, 4), net.input(2, 3, 5, 4), net.normal(4), net.normal(4)
    total, matrix, filters = net.Add(x, bias), net.normal(4, 4), net.normal(6, 3, 3, 4)
    values, gates = net.Split(total, axis=-1, num_outputs=2, outputs=2)
    by_image = net.normal(2, 4)

    def first(value):
        return net.Transpose(value, perm=[0, 3, 1, 2])

    def last(value):
        return net.Transpose(value, perm=[0, 2, 3, 1])

    def grouped(value):
        return net.GroupNormalization(first(value), scale, bias, num_groups=2)

    normalised, rows = grouped(net.Add(total, by_image[:, None, None])), net.Reshape(total, [2, 3, 20])
    pairs = {
        net.own("BiasAdd", x, bias, skip): net.Add(total, skip),
        net.own("BiasSplitGelu", x, bias): net.Mul(values, net.Gelu(gates)),
        net.own("BiasSoftmax", x, bias, axis=2, is_inner_broadcast=0): net.Reshape(net.Softmax(rows), [2, 3, 5, 4]),
        net.own("GemmFastGelu", x, matrix, bias): net.Gelu(net.Add(net.MatMul(x, matrix), bias), approximate="tanh"),
        net.own("NhwcConv", x, filters, pads=[1] * 4): last(net.Conv(first(x), first(filters), pads=[1] * 4)),
        net.own("GroupNorm", x, scale, bias, groups=2, activation=0): last(grouped(x)),
        net.own("SkipGroupNorm", x, scale, bias, by_image, bias, groups=2, activation=1): last(
            net.Mul(normalised, net.Sigmoid(normalised))
        ),
    }
    assert "group_norm" in operators(check_at(net, *pairs, reference=pairs.values()))


@pytest.mark.parametrize("build", [activations, normalisations])
def test_in_float16(build):
    net = MicrosoftNet()
    outputs = build(net)
    net.to_float16()
    check_at(net, *outputs, tolerance=3e-3, n=2, t=3)


@pytest.mark.slow
def test_quantised_operators_with_ranges(tmp_path):
    net = MicrosoftNet(n=(1, 3, (2,)), t=(2, 9, (5,)))
    x, y = ((net.ranged("n", 4, "t", 6, make=whole_numbers(0, 256, np.uint8)), 0.02, np.uint8(120)) for _ in range(2))
    out, rows = (0.0437, np.uint8(110)), (net.ranged("t", 6, make=whole_numbers(0, 256, np.uint8)), 0.02, np.uint8(9))
    weights, chosen = net.bytes(6, 5), net.ranged("n", 4, "t", 6, make=whole_numbers(0, 2, bool))
    whole = [
        *(net.own(name, *x, *y, *out) for name in ("QLinearAdd", "QLinearMul")),
        *(net.own(name, *x, *out) for name in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool")),
        net.own("QLinearSoftmax", *x, 1 / 256, np.uint8(0), axis=2, opset=13),
        net.own("QLinearAveragePool", *x, *out, kernel_shape=[2, 2], strides=[2, 2], channels_last=1),
        net.own("QLinearConcat", *out, *x, *y, axis=2),
        net.own("QLinearWhere", chosen, *x, *y, *out),
        net.own("QGemm", *rows, weights, 0.01, np.int8(0), None, *out),
    ]
    real = [
        net.own("MatMulIntegerToFloat", x[0], weights, 0.02, 0.01, x[2]),
        net.own("DynamicQuantizeMatMul", net.ranged("n", "t", 6), weights, 0.01),
    ]
    model = net.model(*whole, *real)
    luthier.compile(model, tmp_path / "ranged.so", dims=net.dims)
    with luthier.load(tmp_path / "ranged.so") as library:
        for sizes in net.some_sizes(3):
            inputs = net.inputs_at(**sizes)
            actual = library.run(inputs)
            for name, wanted in run_reference(model, inputs).items():
                assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
                assert np.abs(actual[name].astype(float) - wanted).max() <= (1 if name in whole else 1e-4), name


def test_float16_weights_stay_in_sixteen_bits():
    net = MicrosoftNet()
    tokens, image = net.ranged("n", "t", make=whole_numbers(0, 11)), net.ranged("n", 4, "t", 5)
    tables = net.normal(11, 8), net.normal(9, 8), None, net.normal(8), net.normal(8)
    x, _ = net.own("EmbedLayerNormalization", tokens, None, *tables, outputs=2)
    x = net.own("Attention", x, net.weights(8, 24), net.normal(24), None, None, net.normal(1, 2, 3, 3), num_heads=2)
    x = net.own("FusedMatMul", x, net.weights(12, 8), transB=1, alpha=0.5)
    x = net.own("FusedGemm", net.Flatten(x, axis=2), net.weights(12, 7), activation="Relu")
    y = net.own("FusedConv", image, net.weights(6, 4, 1, 1), activation="Relu")
    net.to_float16()
    graph = check_at(net, x, y, tolerance=3e-3, n=2, t=3)
    weights = [value for node in graph.nodes for value in node.inputs if value.constant is not None]
    assert {value.size for value in weights if value.dtype.name == "float16"} >= {88, 192, 96, 84, 24}
