"""Models whose weights have 8 or 16 bits: they stay that small, and give what their float32 twins give."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import luthier
from luthier.api.arrays import read_inputs, write_arrays
from luthier.compiler.pipeline import read_model
from luthier.graph.evaluate import evaluate_graph
from tests.emulation import opencl
from tests.frontend.models import Net, assert_same, run_reference
from tests.sizes.harness import RangedNet

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
FORMS = (*HALVES, "int8", "int8-per-tensor", "uint8-zero", "int8-zero-per-tensor")


def weight(net, form, is_twin, *shape, axis):
    """A weight in this form, widened by a node. The twin has the same numbers as a float32 constant."""
    if form in HALVES:
        stored = (net.normal(*shape) / 8).astype(HALVES[form])
        return net.constant(stored.astype(np.float32)) if is_twin else net.Cast(stored, to=TensorProto.FLOAT)
    dtype, each = np.dtype(form.split("-")[0]), () if "per-tensor" in form else (shape[axis],)
    stored, zero = (net.random.integers(0, 256, size, np.uint8).view(dtype) for size in (shape, each or 1))
    zero, scale = (zero * ("zero" in form)).reshape(each), np.asarray(net.random.uniform(1e-3, 2e-3, each), np.float32)
    if not is_twin:
        return net.DequantizeLinear(stored, scale, zero, axis=axis)
    along = [-1 if number == axis else 1 for number in range(len(shape))]
    return net.constant((stored.astype(np.float32) - zero.reshape(along)) * scale.reshape(along))


def language(form, is_twin=False, seed=0):
    """Tied embeddings, a transposed weight with a scale after it, and a Gemm."""
    net = RangedNet(seed=seed, n=(1, 40))
    tokens = net.ranged("n", make=lambda random, shape: random.integers(-300, 300, shape))
    table = weight(net, form, is_twin, 300, 48, axis=0)
    x = net.MatMul(net.Abs(net.Gather(table, tokens)), net.Transpose(weight(net, form, is_twin, 70, 48, axis=0)))
    x = net.Relu(net.Add(net.Mul(x, net.normal(70)), net.normal(70)))
    x = net.Gemm(x, weight(net, form, is_twin, 70, 48, axis=1), net.normal(48), alpha=0.3)
    net.MatMul(net.Add(x, net.Gather(weight(net, form, is_twin, 300, 48, axis=1), tokens)), net.Transpose(table))
    return net


def vision(form, is_twin=False, seed=0):
    """Padding and a normalisation to fold, a depthwise block, and a 1-D convolution."""
    net = RangedNet(seed=seed, n=(3, 12))
    x = net.Pad(net.ranged(1, 16, 6, "n"), [0, 0, 1, 1, 0, 0, 1, 1])
    x = net.Conv(x, weight(net, form, is_twin, 40, 16, 3, 3, axis=0))
    x = net.Relu(net.BatchNormalization(x, *(net.normal(40) for _ in range(3)), np.abs(net.normal(40)) + 1))
    x = net.Conv(x, weight(net, form, is_twin, 40, 1, 3, 3, axis=0), net.normal(40), group=40, pads=[1] * 4)
    x = net.Conv(x, weight(net, form, is_twin, 64, 40, 1, 1, axis=0))
    net.Conv(net.Reshape(x, [1, 64, -1]), weight(net, form, is_twin, 24, 32, 3, axis=0), group=2)
    return net


def speech(form, is_twin=False, seed=0):
    """Each recurrent layer, with weights that are cut, padded and joined as exporters do."""
    net = RangedNet(seed=seed, n=(1, 9))

    def matrices(*shape):
        return weight(net, form, is_twin, *shape, axis=1)

    outer, inner = matrices(2, 128, 32), matrices(2, 128, 32)
    if form in HALVES:
        outer = net.Concat(net.Slice(outer, [64], [128], [1]), net.Slice(outer, [0], [64], [1]), axis=1)
        inner = net.Pad(net.Slice(inner, [0], [31], [2]), [0, 0, 0, 0, 0, 1])
    x = net.LSTM(net.ranged("n", 1, 32), outer, inner, matrices(2, 256), hidden_size=32, direction="bidirectional")
    x = net.GRU(net.Reshape(x, [-1, 1, 64]), matrices(1, 144, 64), matrices(1, 144, 48), hidden_size=48)
    x = net.RNN(net.Reshape(x, [-1, 1, 48]), matrices(1, 64, 48), matrices(1, 64, 64), hidden_size=64)
    net.Relu(x)
    return net


def volumes(form, is_twin=False, seed=0):
    """Products that widen bytes early: a 3-D Conv, a ConvTranspose in groups with uneven phases, and an Einsum."""
    net = RangedNet(seed=seed, n=(1, 9))
    x = net.Conv(net.ranged(1, 8, 2, 3, "n"), weight(net, form, is_twin, 24, 8, 3, 3, 3, axis=0), pads=[1] * 6)
    filters = weight(net, form, is_twin, 24, 20, 3, 3, axis=1)
    x = net.ConvTranspose(net.Reshape(x, [1, 24, 6, -1]), filters, strides=[2, 2], group=2)
    net.Einsum(weight(net, form, is_twin, 90, 40, axis=0), x, equation="oi,biyx->boyx")
    return net


def stored_bytes(graph):
    nodes = (node for part, _ in graph.nested() for node in part.nodes)
    return sum(value.bytes for value in {x for node in nodes for x in node.inputs if x.constant is not None})


@pytest.mark.parametrize(
    ("make", "form"),
    [*product((language, vision), FORMS), *product((speech, volumes), HALVES), (speech, "int8-zero-per-tensor")],
)
def test_passes_keep_weights_small_and_exact(make, form):
    net, twin = make(form), make(form, is_twin=True)
    inputs, model = net.inputs_at(n=5), net.model()
    net.inputs, net.declared = inputs, {}
    (graph,) = read_model(net.model()).graphs
    assert stored_bytes(graph) < 1.25 * model.ByteSize()
    read = (x for part, _ in graph.nested() for node in part.nodes for x in node.inputs if x.constant is not None)
    assert all(x.dtype.bytes < 4 for x in read if x.size > 1000)
    assert not graph.unfused
    actual, expected = evaluate_graph(graph, inputs), run_reference(twin.model(), inputs)
    assert_same(dict(zip(expected, actual.values(), strict=True)), expected)


def assert_like_twin(library, twin, sizes):
    for size in sizes:
        inputs = twin.inputs_at(n=size)
        expected = run_reference(twin.model(), inputs)
        assert_same(dict(zip(expected, library.run(inputs).values(), strict=True)), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "form"),
    [
        *product([language], ("float16", "uint8-zero")),
        *product([vision], ("bfloat16", "uint8-zero")),
        (speech, "float16"),
        *product([volumes], HALVES),
    ],
)
def test_a_library_with_ranges_takes_other_weights(tmp_path, make, form):
    net = make(form)
    luthier.compile(net.model(), tmp_path / "m.so", dims=net.dims, weights="separate")
    with luthier.load(tmp_path / "m.so") as library:
        assert_like_twin(library, make(form, is_twin=True), (*net.dims["n"], 7))
    luthier.weights(make(form, seed=1).model(), tmp_path / "m.so", tmp_path / "new.params")
    with luthier.load(tmp_path / "m.so", weights=tmp_path / "new.params") as library:
        assert_like_twin(library, make(form, is_twin=True, seed=1), [9])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float16", "bfloat16", "uint8-zero"])
def test_a_gpu_runs_every_layer(tmp_path, form):
    opencl()
    result = luthier.compile(language(form).model(), tmp_path / "m.so", dims={"n": 6}, targets="opencl")
    assert not any("host" in note for note in result.notes)
    with luthier.load(tmp_path / "m.so") as library:
        assert "opencl" in library.variant
        assert_like_twin(library, language(form, is_twin=True), [6])


@pytest.mark.parametrize("name", HALVES)
def test_a_model_in_16_bits_keeps_its_weights_in_branches_too(name):
    net, dtype = Net(), HALVES[name]
    first, second = (net.normal(64, 64).astype(dtype) for _ in range(2))
    x = net.Cast(net.input(3, 64), to=getattr(TensorProto, name.upper()))
    turned = net.Transpose(first)
    branches = net.graph(lambda: net.Relu(net.MatMul(x, turned))), net.graph(lambda: net.MatMul(x, second))
    net.Cast(net.If(net.feed(True), then_branch=branches[0], else_branch=branches[1]), to=TensorProto.FLOAT)
    (graph,) = read_model(net.case().model).graphs
    assert stored_bytes(graph) < 1.1 * (first.nbytes + second.nbytes)
    exact = np.maximum(net.inputs["x0"].astype(dtype).astype(np.float64) @ first.astype(np.float64).T, 0)
    (actual,) = evaluate_graph(graph, net.inputs).values()
    np.testing.assert_allclose(actual, exact, rtol=ml_dtypes.finfo(dtype).eps.astype(float), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(24, 24), (600,)])
def test_winograd_judges_bytes_by_the_numbers_that_they_stand_for(tmp_path, shape):
    def convolution(scale):
        net = Net()
        x = net.feed(net.random.integers(1, 9, (1, 64, *shape)).astype(np.float32))
        stored = net.random.integers(0, 256, (56, 64, *(3,) * len(shape)), np.uint8)
        net.Conv(x, net.DequantizeLinear(stored, np.full(56, scale, np.float32), np.full(56, 120, np.uint8), axis=0))
        return net.case().model, net.inputs

    def run(scale):
        model, inputs = convolution(scale)
        luthier.weights(model, tmp_path / "m.so", tmp_path / "new.params")
        with luthier.load(tmp_path / "m.so", weights=tmp_path / "new.params") as library:
            return next(iter(library.run(inputs).values())) / scale

    luthier.compile(convolution(1)[0], tmp_path / "m.so", weights="separate")
    (exact,) = run_reference(*convolution(1)).values()
    np.testing.assert_array_equal(run(1), exact)
    # Plain sums would be exact at this scale too, so rounding shows that Winograd ran.
    assert 0 < np.abs(run(2.0**-10) - exact).max() < 1e-4 * np.abs(exact).max()


def test_a_kernel_rounds_to_bfloat16_as_numpy_does(tmp_path):
    net = Net()
    bits = net.random.integers(0, 1 << 32, 4000, np.uint32)
    bits[:1000] = bits[:1000] & 0xFFFF0000 | 0x8000  # ties
    bits[-4:] = 0x7F800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF
    net.Cast(net.Cast(net.feed(bits.view(np.float32)), to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    luthier.compile(net.case().model, tmp_path / "m.so")
    (actual,) = luthier.load(tmp_path / "m.so").run(net.inputs).values()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual, bits.view(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32))


def test_bfloat16_goes_in_and_out_of_a_library_and_its_files(tmp_path):
    net = Net()
    x, weights = (net.normal(*shape).astype(ml_dtypes.bfloat16) for shape in ((3, 20), (20, 9)))
    net.MatMul(net.feed(x), weights)
    luthier.compile(net.case().model, tmp_path / "m.so")
    np.save(tmp_path / "x.npy", x)
    outputs = luthier.load(tmp_path / "m.so").run(read_inputs(tmp_path / "x.npy", ["x0"]))
    assert [array.dtype for array in outputs.values()] == [x.dtype]
    write_arrays(tmp_path / "y.npy", outputs)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), x.astype(float) @ weights.astype(float), rtol=2**-7)


def test_gelu_is_recognised_with_its_constants_in_float16():
    net = Net()
    x = net.input(3, 5, dtype=np.float16)
    net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, np.float16(2**0.5))), np.float16(1))), np.float16(0.5))
    (graph,) = read_model(net.case().model).graphs
    assert [node.operator for node in graph.nodes] == ["cast", "gelu", "cast"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bfloat16", "uint8-zero"])
def test_tuning_accepts_every_candidate(tmp_path, form):
    result = luthier.tune(language(form).model(), tmp_path / "m.so", dims={"n": 24}, trials=12, threads=1)
    assert result.trials and not result.failures
    with luthier.load(tmp_path / "m.so") as library:
        assert_like_twin(library, language(form, is_twin=True), [24])
