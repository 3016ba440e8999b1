"""Weights of 2, 4 and 8 bits in blocks, against ONNX Runtime: they must be right, and stay packed."""

from itertools import product

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import luthier
from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.passes import simplify
from tests.emulation import opencl
from tests.frontend.microsoft.nets import MicrosoftNet, whole_numbers
from tests.frontend.models import Fed, assert_same, check, evaluated, operators, run_reference
from tests.sizes.harness import check_sizes

INT4, UINT4, BFLOAT16 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.bfloat16


def codes(net, *shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    return net.random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def layer(net, x, depth, columns, bits=4, block=32, zeros="", bias=False, groups=None, dtype=np.float32, **attributes):
    blocks = -(-depth // block)
    scales = net.normal(columns, blocks, dtype=dtype) / dtype(2**bits)
    points = {
        "": None,
        "packed": codes(net, columns, -(-blocks * bits // 8)),
        "flat": codes(net, columns * -(-blocks * bits // 8)),
        "float": net.normal(columns, blocks, dtype=dtype) + dtype(2 ** (bits - 1)),
    }[zeros]
    return net.own(
        "MatMulNBits",
        x,
        codes(net, columns, blocks, block * bits // 8),
        scales.ravel() if zeros == "flat" else scales,
        points,
        groups,
        net.normal(columns, dtype=dtype) if bias else None,
        **{"K": depth, "N": columns, "bits": bits, "block_size": block, **attributes},
    )


def stored_bytes(graph):
    return sum(value.bytes for value in {x for node in graph.nodes for x in node.inputs if x.constant is not None})


def check_halves(case):
    graph = simplify(import_model(case.model))
    assert_same(evaluate_graph(graph, case.inputs), run_reference(case.model, case.inputs), 3e-3)
    return graph


@pytest.mark.parametrize(("bits", "zeros"), [*product((2, 4, 8), ("", "packed", "flat")), (4, "float")])
@pytest.mark.parametrize(("shape", "block"), [((64,), 16), ((2, 3, 75), 32), ((5, 40), 128)])
def test_a_product_matches(bits, zeros, shape, block):
    net = MicrosoftNet()
    layer(net, net.input(*shape), shape[-1], 7, bits, block, zeros, bias=len(shape) == 3)
    assert operators(check(net.case()))[0] == "nbit_matmul"


@pytest.mark.parametrize("level", range(5))
def test_only_accuracy_level_4_rounds_the_activations(level):
    net = MicrosoftNet()
    layer(net, net.input(3, 96), 96, 16, zeros="packed", accuracy_level=level)
    assert check(net.case()).nodes[0].attributes["rounded"] == (level == 4)


@pytest.mark.parametrize("zeros", ["", "packed", "float"])
def test_float16_scales_stay_float16(zeros):
    net = MicrosoftNet()
    layer(net, net.input(3, 70, dtype=np.float16), 70, 9, zeros=zeros, bias=True, dtype=np.float16)
    (node,) = (node for node in check_halves(net.case()).nodes if node.operator == "nbit_matmul")
    assert node.inputs[2].constant.dtype == np.float16


@pytest.mark.parametrize("shuffled", [False, True])
def test_g_idx_chooses_the_scales(shuffled):
    """The zero points are floats, since ONNX Runtime ignores packed ones beside g_idx, against its own definition."""
    net = MicrosoftNet()
    groups = np.arange(96, dtype=np.int32) // 32
    layer(net, net.input(3, 96), 96, 5, zeros="float", groups=net.random.permutation(groups) if shuffled else groups)
    assert ("gather" in operators(check(net.case()))) == shuffled


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": np.zeros(64, np.int32)}, "g_idx whose groups"),
        ({"groups": Fed(np.arange(64, dtype=np.int32) // 32)}, "g_idx, unless"),
        ({"K": 128}, r"its weights have the shape \[5, 2, 16\], and need the size of \[5, 64\]"),
        ({"K": 60}, "does not fit weights of depth 60"),
        ({"block_size": 24}, "power of two"),
        ({"bits": 3}, "must be 2, 4 or 8"),
        ({"weight_prepacked": 1}, "weight_prepacked"),
    ],
)
def test_a_product_that_cannot_be_run_names_its_node(changes, message):
    net = MicrosoftNet()
    layer(net, net.input(3, 64), 64, 5, **changes)
    with pytest.raises(ModelError, match=f"MatMulNBits0.*{message}"):
        import_model(net.case().model)


@pytest.mark.parametrize("dtype", [INT4, UINT4])
@pytest.mark.parametrize(("along", "axis", "has_zeros"), [(0, 2, False), (0, 1, True), (1, 1, True), (-1, 0, False)])
def test_a_gather_of_4_bits_matches(dtype, along, axis, has_zeros):
    net, shape = MicrosoftNet(21), [5, 37, 33]
    blocks = [-(-extent // 16) if number == axis else extent for number, extent in enumerate(shape)]
    operands = codes(net, *shape, dtype=dtype), net.feed([[4, -1, 0]]), net.normal(*blocks)
    zeros = [codes(net, *blocks, dtype=dtype)] * has_zeros
    net.own("GatherBlockQuantized", *operands, *zeros, gather_axis=along, quantize_axis=axis, block_size=16)
    assert "nbit_gather" in operators(check(net.case()))


@pytest.mark.parametrize(("bits", "has_zeros", "depth"), [*product((2, 4, 8), (False, True), (96, 72))])
def test_a_gather_of_packed_bytes_matches(bits, has_zeros, depth):
    net = MicrosoftNet(21)
    operands = codes(net, 9, depth * bits // 8), net.feed(np.int32([8, -2])), net.normal(9, 3)
    zeros = [codes(net, 9, -(-3 * bits // 8))] * has_zeros
    net.own("GatherBlockQuantized", *operands, *zeros, block_size=32, bits=bits)
    assert "nbit_gather" in operators(check(net.case()))


def test_a_gather_out_of_range_gives_zeros():
    net = MicrosoftNet(21)
    net.own("GatherBlockQuantized", codes(net, 9, 16), net.feed([9, 3, -10, -9]), net.normal(9, 1), block_size=32)
    check(net.case())


def dequantised(net, shape, axis, block, dtype, has_zeros=True, scale_type=np.float32):
    blocks = (
        [-(-extent // block) if n == axis else extent for n, extent in enumerate(shape)] if block else [shape[axis]]
    )
    zeros = [codes(net, *blocks, dtype=dtype)] * has_zeros
    scales = net.normal(*blocks, dtype=scale_type)
    return net.DequantizeLinear(codes(net, *shape, dtype=dtype), scales, *zeros, axis=axis, block_size=block)


READERS = {
    "MatMul": (0, lambda net, weights: net.MatMul(net.input(2, 3, 201), weights)),
    "Gemm": (1, lambda net, weights: net.Gemm(net.input(3, 201), weights, net.normal(201), transB=1, alpha=0.5)),
    "Transpose": (1, lambda net, weights: net.MatMul(net.input(201), net.Transpose(weights))),
    "Gather": (1, lambda net, weights: net.Gather(weights, net.feed([[3, -1]]))),
    "Gather along blocks": (0, lambda net, weights: net.Gather(weights, net.feed([3, 200]))),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros"),
    [(INT4, 32, False), (UINT4, 20, True), (INT4, 0, True), (UINT4, 512, False), (np.int8, 64, True)],
)
def test_dequantised_weights_stay_packed(reader, dtype, block, has_zeros):
    net, (axis, read) = MicrosoftNet(21), READERS[reader]
    read(net, dequantised(net, (201, 201), axis if block else 1 - axis, block, dtype, has_zeros))
    assert stored_bytes(check(net.case())) < 201 * 201 * (ml_dtypes.iinfo(dtype).bits + 3.5) / 8


def test_dequantised_float16_weights_stay_packed():
    net = MicrosoftNet(21)
    net.MatMul(net.input(3, 64, dtype=np.float16), dequantised(net, (64, 8), 0, 32, INT4, False, np.float16))
    assert stored_bytes(check_halves(net.case())) == 64 * 8 // 2 + 2 * 8 * 2


@pytest.mark.parametrize(
    "read",
    [
        lambda net: net.Conv(net.input(1, 6, 5, 5), dequantised(net, (4, 6, 3, 3), 1, 2, INT4)),
        lambda net: net.Conv(net.input(1, 6, 5, 5), dequantised(net, (4, 6, 3, 3), 0, 0, INT4)),
        lambda net: net.MatMul(net.input(3, 9), dequantised(net, (9, 40), 1, 16, UINT4)),
        lambda net: net.MatMul(dequantised(net, (9, 40), 1, 16, UINT4), net.input(40, 3)),
        lambda net: net.Add(net.input(9, 40), dequantised(net, (9, 40), 1, 16, UINT4)),
        lambda net: net.DequantizeLinear(codes(net, 7, dtype=INT4), net.input()),
        lambda net: net.Add(net.input(7), net.Cast(codes(net, 7, dtype=INT4), to=onnx.TensorProto.FLOAT)),
    ],
)
def test_other_readers_get_the_numbers(read):
    net = MicrosoftNet(21)
    read(net)
    assert not any(name.startswith("nbit") for name in operators(check(net.case())))


@pytest.mark.parametrize(
    ("dtype", "block", "scale_type"),
    [(ml_dtypes.int2, 32, np.float32), (ml_dtypes.uint2, 0, np.float32), (INT4, 32, BFLOAT16), (np.int8, 0, BFLOAT16)],
)
def test_2_bits_and_bfloat16_scales_match_the_reference(tmp_path, dtype, block, scale_type):
    net = MicrosoftNet(25)
    weights = dequantised(net, (256, 40), int(not block), block, dtype, scale_type=scale_type)
    case = net.case(net.MatMul(net.input(3, 256, dtype=scale_type), weights), net.Gather(weights, net.feed([7, -1])))
    assert stored_bytes(simplify(import_model(case.model))) < 256 * 40 * (ml_dtypes.iinfo(dtype).bits + 2) / 8
    luthier.compile(case.model, tmp_path / "model.so")
    with luthier.load(tmp_path / "model.so") as library:
        results = library.run(case.inputs).values()
    for actual, expected in zip(results, ReferenceEvaluator(case.model).run(None, case.inputs), strict=True):
        assert actual.dtype == scale_type
        tolerance = 1e-2 if scale_type == BFLOAT16 else 2e-5
        assert_same({"y": actual.astype(np.float32)}, {"y": expected.astype(np.float32)}, tolerance)


def test_quantising_to_4_bits_is_refused():
    net = MicrosoftNet(21)
    net.QuantizeLinear(net.input(4), 0.5, codes(net, dtype=INT4))
    with pytest.raises(ModelError, match=r"QuantizeLinear0.*4 bits"):
        import_model(net.case().model)


def test_4_bit_tensors_may_be_external(tmp_path):
    net, path = MicrosoftNet(21), tmp_path / "model.onnx"
    net.MatMul(net.input(3, 33), dequantised(net, (33, 7), 0, 16, INT4))
    case = net.case()
    expected = evaluated(case)
    onnx.save(case.model, path, save_as_external_data=True, size_threshold=0)
    (actual,) = evaluate_graph(import_model(path), case.inputs).values()
    np.testing.assert_array_equal(actual, expected)


def small_model(level, seed=0):
    net = MicrosoftNet(21, seed, length=(1, 40))
    table = codes(net, 50, 256, dtype=INT4), net.ranged("length", make=whole_numbers(0, 50)), net.normal(50, 8)
    x = net.own("GatherBlockQuantized", *table, block_size=32)
    x = net.Tanh(
        net.MatMul(
            x, net.DequantizeLinear(codes(net, 256, 96, dtype=INT4), net.normal(8, 96) / 99, axis=0, block_size=32)
        )
    )
    return net, layer(net, x, 96, 200, zeros="packed", bias=True, accuracy_level=level)


@pytest.mark.parametrize("level", [pytest.param(0, marks=pytest.mark.slow), 4])
def test_a_library_for_a_range_matches(tmp_path, level):
    net, result = small_model(level)
    check_sizes(net, tmp_path, result, tolerance=3e-3 if level else 2e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1e-42, 1e30])
def test_an_extreme_row_of_rounded_activations_keeps_to_itself(tmp_path, value):
    net = MicrosoftNet()
    layer(net, net.input(2, 40), 40, 5, accuracy_level=4)
    case = net.case()
    x, usual = case.inputs["x0"], evaluated(case)
    x[0] = value if np.isfinite(value) else np.where(np.arange(40) == 3, value, x[0])
    luthier.compile(case.model, tmp_path / "model.so")
    with luthier.load(tmp_path / "model.so") as library:
        (actual,) = library.run(case.inputs).values()
    np.testing.assert_allclose(actual[1], usual[1], rtol=1e-4)
    assert (np.isfinite(actual[0]) == np.isfinite(value)).all()


@pytest.mark.slow
def test_a_library_takes_new_weights(tmp_path):
    (old, result), (new, _) = small_model(0), small_model(0, seed=1)
    luthier.compile(old.model(result), tmp_path / "model.so", dims=old.dims, weights="separate")
    luthier.weights(new.model(result), tmp_path / "model.so", tmp_path / "new.params")
    inputs = new.inputs_at(length=9)
    with luthier.load(tmp_path / "model.so", weights=tmp_path / "new.params") as library:
        assert_same(library.run(inputs), run_reference(new.model(result), inputs))


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 4])
def test_every_trial_passes_its_check(tmp_path, level):
    net, result = small_model(level)
    model, inputs = net.model(result), net.inputs_at(length=20)
    tuned = luthier.tune(model, tmp_path / "model.so", dims={"length": 20}, trials=16, threads=1, input=inputs)
    assert tuned.tuned_ms and not tuned.failures
    with luthier.load(tuned.library) as library:
        assert_same(library.run(inputs), run_reference(model, inputs), 3e-3 if level else 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 4])
def test_a_gpu_matches(tmp_path, level):
    opencl()
    net, result = small_model(level)
    description = check_sizes(net, tmp_path, result, sizes=1, tolerance=3e-3 if level else 2e-5, targets="opencl")
    assert "opencl" in description["variants"][0]["name"]
