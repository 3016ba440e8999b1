"""Single quantised operators: the standard's against exact sums in NumPy, and ONNX Runtime's own against it."""

import platform

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper

import luthier
from luthier.compiler.pipeline import read_model
from luthier.devices import open_device
from luthier.errors import ModelError
from luthier.graph.evaluate import evaluate_graph
from tests.emulation import CPUS, emulator
from tests.frontend.models import Fed, Net, assert_same, run_reference

TYPES = (np.uint8, np.int8)


def whole(random, dtype, *shape):
    """Often at the type's ends, where sums of pairs overflow 16 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(random.integers(low - 60, high + 60, shape).clip(low, high), dtype)


def exact_conv(x, weight, strides, pads, dilations, group):
    spatial = tuple(range(2, x.ndim))
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[: len(spatial)], pads[len(spatial) :], strict=True)])
    spans = [(taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilations, strict=True)]
    windows = sliding_window_view(x, spans, spatial)[
        :, :, *(slice(None, None, step) for step in (*strides, *dilations))
    ]
    summed = [1, *range(x.ndim, windows.ndim)], [1, *spatial]
    parts = zip(np.split(windows, group, 1), np.split(weight, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(*pair, summed) for pair in parts], -1), -1, 1)


def add_product(net, is_conv, requantised):
    """A random product. Gives its output's name, and what the specification says that it holds."""
    random = net.random

    def pick(*options):
        return options[random.integers(len(options))]

    x_type, weight_type, attributes = pick(*TYPES), pick(*TYPES), {}
    if is_conv:
        spatial, (group, depth, width) = (
            pick(1, 2, 2, 2),
            pick((1, 3, 17), (1, 21, 35), (1, 32, 16), (19, 1, 1), (2, 5, 3)),
        )
        x = whole(random, x_type, pick(1, 2), group * depth, *random.integers(5, 12, spatial))
        weight = whole(random, weight_type, group * width, depth, *random.integers(1, 4, spatial))
        steps = {name: random.integers(1, 3, spatial).tolist() for name in ("strides", "dilations")}
        attributes = {**steps, "pads": random.integers(0, pick(1, 3, 4), 2 * spatial).tolist(), "group": group}
    else:
        x = whole(random, x_type, *pick((), (2,)), random.integers(1, 15), random.integers(1, 70))
        weight = whole(random, weight_type, x.shape[-1], random.integers(2, 40))
    filters = weight.shape[0 if is_conv else 1]
    channels, x_zero = pick((), (filters,)), whole(random, x_type)
    zero = pick(whole(random, weight_type, *channels), np.zeros(channels, weight_type))
    column = (-1, *(1,) * (x.ndim - 2)) if is_conv else (-1,)
    centred = x.astype(np.int64) - x_zero, weight.astype(np.int64) - (zero.reshape(*column, 1) if is_conv else zero)
    sums = exact_conv(*centred, **attributes) if is_conv else np.matmul(*centred)
    weight = pick(weight, weight, Fed(weight))
    if not requantised:
        name = net.node("ConvInteger" if is_conv else "MatMulInteger", Fed(x), weight, x_zero, zero, **attributes)
        return name, sums.astype(np.int32)
    scale, bias = np.asarray(random.uniform(0.01, 0.02, channels), np.float32), random.integers(-9999, 9999, filters)
    real = (sums + is_conv * bias.reshape(column)) * 0.25 * scale.reshape(column).astype(np.float64)
    y_scale, y_zero = np.float32(np.abs(real).max() / 150), whole(random, pick(*TYPES))
    operands = Fed(x), 0.25, x_zero, weight, scale, zero, y_scale, y_zero, *[bias.astype(np.int32)] * is_conv
    limits = np.iinfo(y_zero.dtype)
    expected = (np.rint(real / y_scale) + y_zero).clip(limits.min, limits.max).astype(y_zero.dtype)
    return net.node("QLinearConv" if is_conv else "QLinearMatMul", *operands, **attributes), expected


def products(seed, count):
    net = Net(seed=seed)
    expected = dict(add_product(net, number % 3 < 2, number % 2 == 0) for number in range(count))
    # Scenario I11.
    x, weight = Fed(np.full((1, 1, 1, 1), 130, np.uint8)), np.full((2, 1, 1, 1), 4, np.int8)
    rest = [0.25, 0.5], np.int8([0, 0]), 0.25, np.uint8(10), np.int32([8, 8])
    expected[net.QLinearConv(x, 0.5, np.uint8(128), weight, *rest)] = np.uint8([18, 26]).reshape(1, 2, 1, 1)
    largest = net.MatMulInteger(Fed(np.full((1, 64), 255, np.uint8)), np.full((64, 1), 127, np.int8))
    expected[largest] = np.int32([[2_072_640]])
    return net.case(*expected), expected


def assert_to_one_step(actual, expected):
    """Sums are exact. Rounding may differ where a result is all but halfway between two steps."""
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        errors = np.abs(actual[name].astype(np.int64) - wanted)
        assert errors.max() <= (wanted.itemsize == 1), name
        assert np.count_nonzero(errors) <= -(-(wanted.size - 2) // 100), name


@pytest.mark.parametrize("signed", [False, True])
def test_products_keep_their_meaning_as_bytes(signed):
    case, expected = products(int(signed), 40)
    (graph,) = read_model(case.model, signed=signed).graphs
    assert graph.unfused == ()
    assert_to_one_step(evaluate_graph(graph, case.inputs), expected)


@pytest.mark.parametrize(("seed", "count"), [(2, 2), pytest.param(3, 8, marks=pytest.mark.slow)])
def test_products_and_scenario_i11_on_every_variant_that_runs_here(tmp_path, seed, count):
    case, expected = products(seed, count)
    is_x86 = platform.machine() == "x86_64"
    luthier.compile(case.model, tmp_path / "m.so", targets=["x86-64" if is_x86 else "host"], threads=2)
    ran = 0
    for variant in luthier.load(tmp_path / "m.so").description["variants"]:
        try:
            model = luthier.load(tmp_path / "m.so", variant=variant["name"])
        except luthier.LuthierError as error:
            assert "lacks" in str(error)
            continue
        assert_to_one_step(model.run(case.inputs), expected)
        ran += 1
    assert ran


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS)
def test_products_and_scenario_i11_on_arm(tmp_path, cpu):
    emulator(cpu)
    case, expected = products(4 + list(CPUS).index(cpu), 8)
    luthier.compile(case.model, tmp_path / "m.so", targets=[CPUS[cpu]], threads=2)
    with open_device(f"qemu:{cpu}") as device:
        assert_to_one_step(device.run_model(tmp_path / "m.so", case.inputs), expected)


def microsoft(operator, *operands, **attributes):
    net = Net()
    net.node(operator, *operands, domain="com.microsoft", **attributes)
    case = net.case()
    case.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return case


def microsoft_cases(dtype):
    random = np.random.default_rng(0)
    zero, out = dtype(100 if dtype == np.uint8 else -20), (0.0413, dtype(90))

    def given(*shape):
        return Fed(whole(random, dtype, *shape)), float(random.uniform(0.01, 0.03)), zero

    # Within seven bits, so that ONNX Runtime does not saturate.
    weight, scales = random.integers(-63, 64, (9, 6), np.int8), random.uniform(0.001, 0.002, 6).astype(np.float32)
    zeros, bias, real = (
        np.zeros(6, np.int8),
        random.integers(-999, 999, 6, np.int32),
        Fed(np.float32(random.normal(size=(4, 9)))),
    )
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
    x, x_scale, _ = given(2, 4, 9)
    yield microsoft("QLinearAdd", *given(2, 5), *given(5), *out)
    yield microsoft("QLinearMul", *given(2, 5), *given(2, 1), out[0])
    yield microsoft("QLinearSigmoid", *given(40), 1 / 256, dtype(0))
    yield microsoft("QLinearLeakyRelu", *given(40), *out, alpha=0.3)
    for opset in (11, 13):
        yield microsoft("QLinearSoftmax", *given(2, 3, 4), 1 / 256, dtype(np.iinfo(dtype).min), axis=1, opset=opset)
    for last in (0, 1):
        yield microsoft("QLinearGlobalAveragePool", *given(2, 3, 4, 5), *out, channels_last=last)
        for counted in (0, 1):
            yield microsoft(
                "QLinearAveragePool", *given(1, 5, 4, 6), *out, **window, channels_last=last, count_include_pad=counted
            )
    yield microsoft("QLinearConcat", *out, *given(2, 3), *given(2, 5), axis=-1)
    yield microsoft("QLinearWhere", Fed(random.random((2, 5)) < 0.5), *given(2, 5), *given(5), *out)
    yield microsoft("QGemm", *given(4, 9), weight.T, scales, zeros, bias, 0.0071, zero, transB=1, alpha=0.5)
    yield microsoft("QGemm", *given(9, 4), weight, 0.01, np.int8(3), bias, transA=1)
    yield microsoft("MatMulIntegerToFloat", x, weight, x_scale, scales, zero, zeros, scales * 99)
    yield microsoft("DynamicQuantizeMatMul", real, weight, scales, None, scales * 99)
    yield microsoft("DynamicQuantizeMatMul", Fed(np.zeros((2, 9), np.float32)), weight, scales, None, scales)
    yield microsoft("QuantizeLinear", real, *out)
    yield microsoft("DequantizeLinear", *given(7))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{case.model.graph.node[0].op_type}-{dtype.__name__}")
        for dtype in TYPES
        for case in microsoft_cases(dtype)
    ],
)
def test_onnx_runtime_s_own_operators(case):
    (graph,) = read_model(case.model).graphs
    actual, expected = evaluate_graph(graph, case.inputs), run_reference(case.model, case.inputs)
    assert graph.unfused == ()
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            assert_same(actual, expected)
        else:
            assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
            assert np.abs(actual[name].astype(int) - wanted).max() <= 1


BYTES = Fed(np.zeros((1, 2), np.uint8)), 0.5, np.uint8(0)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (microsoft("QLinearAdd", *BYTES), "takes at least"),
        (microsoft("QLinearSigmoid", Fed(np.zeros(2, np.float32)), *BYTES[1:], 0.5), "cannot be float32"),
        (microsoft("QLinearSigmoid", *BYTES, [0.5, 0.5]), "has 2 elements"),
        (microsoft("QLinearConcat", *BYTES[1:], *BYTES[:2], axis=0), "each of its parts"),
        (microsoft("QLinearConcat", *BYTES[1:], *BYTES), "axis is missing"),
        (microsoft("QMoE", *BYTES), "com.microsoft.QMoE: 1 node"),
    ],
)
def test_a_malformed_node_of_onnx_runtime_s_is_explained(case, words):
    with pytest.raises(ModelError, match=words):
        read_model(case.model)
