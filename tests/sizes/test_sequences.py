"""Operators that run along a sequence or index into one, imported once for ranges and compared with ONNX Runtime."""

from itertools import product

import numpy as np
import pytest

import luthier
from luthier.frontend.importing import parse_model
from luthier.frontend.ranges.classes import import_ranges
from luthier.graph.passes import simplify
from luthier.graph.steering import steering_values
from luthier.ir.extents import Dim
from tests.frontend.models import assert_same, run_reference, shared_model
from tests.sizes.every_case import evaluate_ranges
from tests.sizes.harness import RangedNet, check_sizes

MODELS = {}


def model(opset=17, **dims):
    """Registers a function that adds nodes to a net, and returns the outputs."""

    def register(build):
        def make():
            net = RangedNet(opset, **dims)
            return net, build(net)

        MODELS[build.__name__] = make
        return make

    return register


def extent(net, x, axis):
    return net.Gather(net.Shape(x), axis)


def indices(low, high, dtype=np.int64):
    return lambda random, shape: random.integers(low, high, shape).astype(dtype)


def wrapped(net, x, axis, *shape):
    """Indices of this shape, for an axis whose extent varies."""
    return net.Mod(net.ranged(*shape, make=indices(0, 100)), extent(net, x, axis))


@model(n=(0, 12), m=(0, 9))
def masks(net):
    x = net.ranged("n", "m")
    n, m = extent(net, x, 0), extent(net, x, 1)
    earlier = net.LessOrEqual(net.Range(0, m, 1), net.Unsqueeze(net.Range(net.Sub(m, n), m, 1), [1]))
    return (
        net.Trilu(x, upper=0),
        net.Trilu(net.ConstantOfShape(net.Shape(x)), net.Sub(m, n)),
        net.Trilu(net.Expand(1.0, net.Shape(x)), net.Sub(m, n)),
        net.Where(earlier, x, -9.0),
        net.EyeLike(x, k=1),
        net.Range(1.0, net.Cast(n, to=1), 2.0),
        net.Range(n, 0, -3),
    )


@model(n=(0, 3), m=(0, 300), k=(0, 19))
def running_totals(net):
    x = net.ranged("n", "m", "k")
    return net.CumSum(x, 1), net.CumSum(x, 2, reverse=1, exclusive=1), net.CumSum(x, 0, reverse=1)


@model(n=(1, 3), m=(1, 5))
def determinants(net):
    return [net.Det(net.ranged("n", "m", "m"))]


@model(n=(1, 6), m=(1, 11), k=(0, 5))
def gathers(net):
    x, hot = net.ranged("n", "m"), net.ranged(3, make=indices(-4, 9))
    return (
        net.Gather(x, net.Sub(net.Neg(wrapped(net, x, 1, "k")), 1), axis=1),
        net.Gather(x, -1, axis=1),
        net.GatherElements(x, wrapped(net, x, 1, "n", "k"), axis=1),
        net.GatherND(x, wrapped(net, x, 1, "n", 2, 1), batch_dims=1),
        net.OneHot(hot, extent(net, x, 1), [0.0, 1.0]),
        net.ReverseSequence(x, net.Add(wrapped(net, x, 1, "n"), 1), batch_axis=0, time_axis=1),
    )


@model(n=(1, 6), m=(1, 19), k=(0, 5))
def scatters(net):
    x = net.ranged("n", "m")
    return (
        net.ScatterElements(x, wrapped(net, x, 1, "n", "k"), net.ranged("n", "k"), axis=1, reduction="add"),
        net.ScatterND(x, wrapped(net, x, 0, "k", 1), net.ranged("k", "m"), reduction="add"),
    )


@model(n=(1, 4), m=(1, 9), k=(1, 9))
def einsums(net):
    x, y = net.ranged("n", "m", 5), net.ranged("n", "k", 5)
    return (
        net.Einsum(x, y, equation="bid,bjd->bij"),
        net.Einsum(x, y, net.normal(5, 3), equation="bid,bjd,de->bje"),
        net.Einsum(net.ranged("m", "m"), equation="ii->i"),
    )


@model(n=(1, 3), m=(16, 90))
def transforms(net):
    signal = net.ranged("n", "m", 1)
    return net.STFT(signal, 5, net.normal(16)), net.DFT(net.ranged("m", 6, 2), axis=1)


@model(23, n=(1, 3), m=(1, 20), k=(1, 20))
def attention(net):
    query, key, value = net.ranged("n", 4, "m", 8), net.ranged("n", 2, "k", 8), net.ranged("n", 2, "k", 8)
    return net.Attention(query, key, value, is_causal=1), net.Attention(query, key, value, net.ranged("m", "k"))


@model(23, n=(1, 3), m=(1, 6), k=(1, 9))
def attention_with_a_cache(net):
    new, past = ([net.ranged("n", 2, length, 8) for _ in range(count)] for length, count in (("m", 3), ("k", 2)))
    return net.Attention(*new, None, *past, is_causal=1, outputs=3)


@model(23, n=(1, 3), m=(1, 9))
def function_bodies(net):
    x, places = net.ranged("n", 2, "m", 8), net.ranged("n", "m", make=indices(0, 12))
    scores, labels = net.ranged("n", 5, "m"), net.ranged("n", "m", make=indices(0, 5))
    return (
        net.RotaryEmbedding(x, net.normal(12, 4), net.normal(12, 4), places),
        net.SoftmaxCrossEntropyLoss(scores, labels, reduction="none"),
        net.NegativeLogLikelihoodLoss(scores, labels, net.Abs(net.normal(5))),
        net.CenterCropPad(scores, [4], axes=[2]),
        net.HannWindow(net.Add(extent(net, x, 2), 2)),
    )


def _layer(net, operator, gates, *rest, ways=1, **attributes):
    weights = (net.normal(ways, gates * 5, 3), net.normal(ways, gates * 5, 5) / 3, net.normal(ways, gates * 10))
    outputs = 3 if operator == "LSTM" else 2
    return net.node(operator, *rest[:1], *weights, *rest[1:], hidden_size=5, outputs=outputs, **attributes)


@model(n=(1, 5), m=(1, 20))
def lstm(net):
    x, state = net.ranged("m", "n", 3), [net.ranged(2, "n", 5) for _ in range(2)]
    return _layer(net, "LSTM", 4, x, None, *state, ways=2, direction="bidirectional")


@model(n=(1, 5), m=(1, 20))
def gru_with_lengths(net):
    x = net.ranged("m", "n", 3)
    lengths = net.Cast(net.Add(wrapped(net, x, 0, "n"), 1), to=6)
    return _layer(net, "GRU", 3, x, lengths, direction="reverse", linear_before_reset=1)


@model(n=(1, 4), m=(1, 30))
def loops(net):
    x, start = net.ranged("m", "n"), net.ranged("n")

    def turn(number, goes_on, total):
        return goes_on, net.Add(total, net.Gather(x, number)), net.Neg(total)

    def step(total, row):
        return net.Add(total, row), net.Mul(total, row)

    line = np.zeros(1, np.float32)
    body = net.graph(turn, np.int64(0), np.True_, line, open_shapes=True)
    scanned = {"body": net.graph(step, line, line, open_shapes=True), "num_scan_inputs": 1, "outputs": 2}
    return (
        *net.Loop(extent(net, x, 0), True, start, body=body, outputs=2),
        *net.Scan(start, x, scan_input_directions=[1], scan_output_axes=[1], **scanned),
    )


@model(n=(0, 40), m=(1, 40))
def branches(net):
    x = net.ranged("n", "m")

    def choice(condition, then, otherwise):
        return net.If(condition, then_branch=net.graph(then), else_branch=net.graph(otherwise))

    is_wide = net.Less(extent(net, x, 0), extent(net, x, 1))
    return (
        choice(net.Equal(extent(net, x, 1), 1), lambda: net.Squeeze(x, [1]), lambda: x),
        choice(is_wide, lambda: net.Neg(x), lambda: net.Abs(x)),
        choice(is_wide, lambda: net.Transpose(x), lambda: x),
    )


def graphs_of(net, outputs):
    dims = {name: Dim(*ends) for name, ends in net.dims.items()}
    return [simplify(graph) for graph in import_ranges(parse_model(net.model(*outputs)), {}, None, dims)]


@pytest.mark.parametrize("name", MODELS)
def test_evaluated(name):
    net, outputs = MODELS[name]()
    graphs, whole = graphs_of(net, outputs), net.model(*outputs)
    corners = product(*((low, min(high, 7 + low)) for low, high in net.dims.values()))
    for sizes in corners:
        inputs = net.inputs_at(**dict(zip(net.dims, sizes, strict=True)))
        assert_same(evaluate_ranges(graphs, inputs), run_reference(whole, inputs), 1e-4)


@pytest.mark.parametrize("name", [x if x == "lstm" else pytest.param(x, marks=pytest.mark.slow) for x in MODELS])
def test_compiled(name, tmp_path):
    net, outputs = MODELS[name]()
    check_sizes(net, tmp_path, *outputs, sizes=10, tolerance=1e-4)


def test_no_steps_leave_the_state(tmp_path):
    net = RangedNet(n=(0, 2), m=(0, 3))
    x, state = net.ranged("m", "n", 3), net.ranged(1, "n", 5)
    steps, last = _layer(net, "RNN", 1, x, None, state, direction="reverse")
    luthier.compile(net.model(steps, last), tmp_path / "rnn.so", dims=net.dims)
    with luthier.load(tmp_path / "rnn.so") as library:
        for n, m in ((2, 0), (0, 3), (0, 0)):
            inputs = net.inputs_at(n=n, m=m)
            assert_same(library.run(inputs), {steps: np.zeros((m, 1, n, 5), np.float32), last: inputs[state]})


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_into_an_empty_axis_is_an_error(operator, tmp_path):
    net = RangedNet(n=(0, 3), k=(0, 3))
    x, places = net.ranged("n"), net.ranged("k", *[1] * operator.endswith("ND"), make=indices(0, 1))
    output = net.node(operator, x, places, *([net.ranged("k")] if operator.startswith("Scatter") else []))
    luthier.compile(net.model(output), tmp_path / "empty.so", dims=net.dims)
    with luthier.load(tmp_path / "empty.so") as library:
        assert library.run(net.inputs_at(n=0, k=0))[output].shape == (0,)
        with pytest.raises(luthier.LuthierError, match="is empty"):
            library.run(net.inputs_at(n=0, k=2))


def test_a_state_of_another_batch_is_an_error(tmp_path):
    net = RangedNet(n=(1, 4), k=(1, 4))
    outputs = _layer(net, "RNN", 1, net.ranged(2, "n", 3), None, net.ranged(1, "k", 5))
    check_sizes(net, tmp_path, *outputs, sizes=[{"n": 3, "k": 3}, {"n": 1, "k": 1}])
    with luthier.load(tmp_path / "ranged.so") as library, pytest.raises(luthier.LuthierError, match='input "x1"'):
        library.run(net.inputs_at(n=3, k=1))


def test_steering_avoids_a_branch_that_fails():
    net = RangedNet(n=(2, 9))
    x, rate = net.ranged("n", 2), net.feed(8)
    good, bad = net.graph(lambda: net.Neg(x)), net.graph(lambda: net.MatMul(x, net.normal(3, 2)))
    fits = net.And(net.Equal(rate, 16), net.Less(1, extent(net, x, 0)))
    is_small = net.Less(net.Cast(extent(net, x, 0), to=1), net.Cast(rate, to=1))
    (graph,) = graphs_of(net, [net.If(net.And(fits, is_small), then_branch=good, else_branch=bad)])
    assert steering_values(graph) == {rate: 16}


@pytest.mark.slow
def test_silero_vad(tmp_path):
    path, random = shared_model("silero-vad/silero_vad_16k_op15.onnx"), np.random.default_rng(0)
    luthier.compile(path, tmp_path / "vad.so", dims={"batch": (1, 8), "sequence": (256, 1600)})
    with luthier.load(tmp_path / "vad.so") as library:
        for batch, samples in ((8, 576), (1, 576), (3, 512), (2, 288), (5, 703)):
            shapes = {"input": (batch, samples), "state": (2, batch, 128)}
            inputs = {name: random.standard_normal(shape, np.float32) / 5 for name, shape in shapes.items()}
            inputs["sr"] = np.array(16000)
            assert_same(library.run(inputs), run_reference(path, inputs), 1e-4)


def test_sizes_of_one_name_are_merged_where_that_lets_the_model_build():
    net = RangedNet(n=(1, 99))
    x, mask = net.ranged("n", 6), net.ranged("n")
    rows = net.Reshape(x, net.Concat(net.Shape(mask), [-1, 2], axis=0))
    whole, span = net.model(net.DFT(rows, axis=1)), Dim(1, 99)
    graphs = import_ranges(parse_model(whole), {x: (span, 6), mask: (span,)}, None, {})
    for n in (1, 40):
        inputs = net.inputs_at(n=n)
        assert_same(evaluate_ranges(graphs, inputs), run_reference(whole, inputs), 1e-4)


def test_sizes_of_one_name_may_still_differ():
    net = RangedNet(n=(1, 99))
    x, y = net.ranged("n"), net.ranged("n")
    whole, span = net.model(net.Add(net.Slice(x, [1], [999]), y)), Dim(1, 99)
    graphs = import_ranges(parse_model(whole), {x: (span,), y: (span,)}, None, {})
    for first, second in ((2, 2), (8, 7), (5, 1)):
        inputs = {x: net.normal(first), y: net.normal(second)}
        assert_same(evaluate_ranges(graphs, inputs), run_reference(whole, inputs))
