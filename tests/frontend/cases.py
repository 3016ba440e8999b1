"""Small models with inputs, for every operator. ONNX Runtime can run each of them.

`CASES` maps a name to a `Case`. `FAMILIES` maps a name to a function that makes a random case from a seed.
"""

from math import prod

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.frontend.models import Fed, Net, as_array, single

_random = np.random.default_rng(0)
CASES = {}


def weights(*shape, dtype=np.float32):
    return np.asarray(_random.standard_normal(shape), dtype)


def data(*shape, dtype=np.float32):
    return Fed(weights(*shape, dtype=dtype))


def between(low, high, *shape, dtype=np.float32):
    return Fed(np.asarray(_random.uniform(low, high, shape)).astype(dtype))


def fed(content, dtype=None):
    return Fed(as_array(content) if dtype is None else np.asarray(content, dtype))


def flags(*shape):
    return Fed(_random.random(shape) < 0.5)


def add(name, *operands, **attributes):
    """The name starts with the operator."""
    assert name not in CASES
    CASES[name] = single(name.split("-")[0], *operands, **attributes)


for _name in [
    "Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Exp", "Erf", "Sin", "Cos", "Sinh", "Cosh", "Tanh", "Asinh",
    "Relu", "LeakyRelu", "ThresholdedRelu", "Shrink", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish",
    "Softplus", "Softsign", "Mish", "Gelu", "Identity", "Dropout", "Shape", "Size", "Transpose", "Flatten",
]:  # fmt: skip
    add(_name, between(-5, 5, 3, 19), opset=20)
for _name in ("Reciprocal", "Sqrt", "Log", "Acosh"):
    add(_name, between(1, 9, 3, 19))
for _name in ("Tan", "Atanh"):
    add(_name, between(-0.95, 0.95, 3, 19))
for _name in ("LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "HardSigmoid", "Swish"):
    add(f"{_name}-alpha", data(2, 17), alpha=0.7, opset=24)
add("Gelu-tanh", between(-5, 5, 3, 19), approximate="tanh", opset=20)
add("Shrink-bias", data(33), bias=0.3, lambd=0.8)
add("PRelu", data(2, 5, 3, 3), weights(5, 1, 1))
add("Clip-attributes", data(3, 7), min=-0.5, max=0.7, opset=9)
add("Clip", data(3, 7), -0.5, 0.7)
add("Clip-upper", data(3, 7), None, fed(0.2))
add("Clip-crossed", data(3, 7), 0.5, -0.5)
add("Clip-int32", between(-9, 9, 21, dtype=np.int32), np.int32(-2))
add("Dropout-mask", data(3, 4), 0.5, outputs=2)
for _type in (np.float32, np.float64, np.int32, np.int64):
    for _name in (
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Max",
        "Min",
        "Equal",
        "Less",
        "LessOrEqual",
        "Greater",
        "GreaterOrEqual",
    ):
        add(f"{_name}-{_type.__name__}", between(-9, 9, 2, 1, 6, dtype=_type), fed([[-3], [2], [5]], _type))
    add(f"Mod-fmod-{_type.__name__}", between(-20, 20, 3, 11, dtype=_type), fed([[-3], [2], [5]], _type), fmod=1)
for _type in (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64):
    _low = -100 if np.issubdtype(_type, np.signedinteger) else 0
    add(f"Mod-{_type.__name__}", between(_low, 100, 2, 19, dtype=_type), fed([[7], [-5 if _low else 5]], _type))
    add(f"Cast-from-{_type.__name__}", between(_low, 100, 19, dtype=_type), to=TensorProto.FLOAT)
    add(f"Sign-{_type.__name__}", fed([0, 3, _low], _type))
for _name in ("BOOL", "INT8", "INT32", "INT64", "DOUBLE"):
    add(f"Cast-to-{_name.lower()}", fed([0.0, -0.6, 0.6, 7.9, -100.2]), to=getattr(TensorProto, _name))
add("Cast-from-bool", flags(19), to=TensorProto.FLOAT)
add("CastLike", data(5), np.int32([0]))
for _name in ("And", "Or", "Xor"):
    add(_name, flags(3, 9), flags(9))
    add(f"Bitwise{_name}", between(-99, 99, 3, 9, dtype=np.int32), between(-99, 99, 9, dtype=np.int32), opset=18)
add("Not", flags(3, 9))
add("Equal-bool", flags(3, 9), flags(9))
add("BitwiseNot", between(0, 255, 19, dtype=np.uint8), opset=18)
for _name in ("LEFT", "RIGHT"):
    add(f"BitShift-{_name}", between(0, 999, 9, dtype=np.uint32), between(0, 31, 9, dtype=np.uint32), direction=_name)
for _name in ("Sum", "Mean", "Max", "Min"):
    add(f"{_name}-three", data(3, 4), data(4), data(3, 1))
_special = [0.0, 1.0, np.inf, -np.inf, np.nan]
add("Max-nan", fed(_special), fed(_special[::-1]))
add("Min-nan", fed(_special), fed(_special[::-1]))
add("IsNaN", fed(_special))
add("IsInf", fed(_special))
add("IsInf-negative", fed(_special), detect_positive=0)
add("IsInf-positive", fed(_special), detect_negative=0)
add("Where", flags(3, 1, 5), data(4, 5), 2.0)
for _exponent in (1.0, 2.0, 3.0, 0.5, -0.5, -1.0, 1.7, 0.0):
    add(f"Pow-{_exponent}", between(0.1, 4, 3, 7), _exponent)
add("Pow", between(0.1, 4, 3, 7), data(7))
add("Pow-negative-base", between(-4, -1, 7), between(-3, 4, 7, dtype=np.int64))
add("Pow-integers", between(-4, 5, 7, dtype=np.int64), between(0, 5, 7, dtype=np.int64))
add("Add-scalars", data(), data())

add("Constant", value=numpy_helper.from_array(weights(2, 3)))
add("Constant-ints", value_ints=[1, 2])
add("Constant-float", value_float=1.5)
add("ConstantOfShape", [2, 3], value=numpy_helper.from_array(np.int32([7])))
add("ConstantOfShape-empty", [2, 0])
add("Range", 10, 1, -4)
add("Range-float", 0.5, 3.0, 0.75)
add("EyeLike", data(3, 5), k=1)
add("Shape-part", data(2, 3, 4), start=-2, end=9)

add("Reshape", data(2, 3, 4), [0, -1, 2])
add("Flatten-last", data(2, 3, 4), axis=3)
add("Squeeze", data(1, 3, 1, 2))
add("Squeeze-attribute", data(1, 3, 1, 2), axes=[-2], opset=11)
add("Unsqueeze", data(3, 2), [-1, 0])
add("Transpose-order", data(2, 3, 4, 5), perm=[0, 2, 3, 1])
add("Concat", data(2, 3, 4), weights(2, 1, 4), data(2, 5, 4), axis=-2)
add("Concat-empty", data(2, 3), weights(2, 0), data(2, 2), axis=1)
add("Split", data(2, 6), axis=1, outputs=3)
add("Split-sizes", data(7, 2), [2, 5], outputs=2)
add("Split-attribute", data(7, 2), split=[2, 5], outputs=2, opset=11)
add("Split-uneven", data(7, 2), num_outputs=3, outputs=3, opset=18)
add("Slice-attributes", data(5, 6), starts=[1], ends=[-1], axes=[1], opset=9)
add("Slice-backwards", data(5, 6), [-1], [-(2**63)], [1], [-1])
add("Expand", data(3, 1), [2, 1, 4])
add("Tile", data(2, 3), [3, 2])
add("DepthToSpace", data(2, 8, 3, 2), blocksize=2)
add("DepthToSpace-CRD", data(2, 8, 3, 2), blocksize=2, mode="CRD")
add("SpaceToDepth", data(2, 3, 4, 6), blocksize=2)
add("Pad-attributes", data(2, 3), pads=[1, 0, 2, 1], value=1.5, opset=9)
add("Pad-axes", data(2, 3), [1, 2], fed(3.0), [-1], opset=18)
add("Pad-crop", data(4, 5), [-1, 2, 1, -2])
add("Trilu", data(2, 4, 5), fed(1))
add("Trilu-lower", data(4, 5), upper=0)
add("Gather", data(5, 4, 3), fed([[0, -1], [3, -4]]), axis=1)
add("Gather-embedding", weights(11, 19), between(0, 11, 2, 5, dtype=np.int32))
add("Gather-scalar", data(5, 4, 3), -2, axis=1)
add("Gather-constant", data(5, 4), [3, 0, -1], axis=-1)
add("GatherElements", data(3, 4), between(-4, 4, 2, 6, dtype=np.int64), axis=1)
add("GatherND", data(3, 4, 5), fed([[0, -1], [2, 1]]))
add("GatherND-batch", data(2, 4, 5), fed([[1], [3]]), batch_dims=1)
add("OneHot", fed([[0, -1], [2, 9]]), 4, [0.5, 2.0], axis=1)

add("Gemm", data(3, 5), weights(7, 5), weights(7), transB=1)
add("Gemm-scaled", data(5, 3), weights(5, 7), data(3, 1), transA=1, alpha=0.5, beta=2.0)
add("MatMul-vector-left", data(5), weights(2, 5, 3))
add("MatMul-vector-right", data(2, 3, 5), data(5))
add("MatMul-vectors", data(5), data(5))
add("MatMul-broadcast", data(2, 1, 3, 5), data(4, 5, 2))
add("MatMul-int32", between(-9, 9, 3, 5, dtype=np.int32), between(-9, 9, 5, 2, dtype=np.int32))
add("MatMul-float64", data(3, 5, dtype=np.float64), weights(5, 2, dtype=np.float64))
add("Attention", data(2, 4, 3, 8), data(2, 2, 5, 8), data(2, 2, 5, 6), data(3, 5), opset=23)
add("Attention-causal", *(data(1, 5, 12) for _ in "qkv"), q_num_heads=3, kv_num_heads=3, is_causal=1, opset=23)
add("RotaryEmbedding", data(2, 3, 5, 8), data(2, 5, 4), data(2, 5, 4), opset=23)

_statistics = [weights(5), weights(5), weights(5), np.abs(weights(5))]
add("BatchNormalization", data(2, 5, 3, 4), *_statistics, epsilon=0.01)
add("BatchNormalization-matrix", data(2, 5), *_statistics, opset=9)
add("BatchNormalization-per-element", data(2, 5, 3), *(np.abs(weights(5, 3)) for _ in range(4)), spatial=0, opset=7)
add("InstanceNormalization", data(2, 5, 3, 4), weights(5), weights(5))
add("GroupNormalization", data(2, 6, 3, 4), weights(6), weights(6), num_groups=2, opset=21)
add("LayerNormalization", data(2, 3, 19), weights(19), weights(19))
add("LayerNormalization-statistics", data(2, 3, 5), weights(3, 5), axis=1, outputs=3)
add("RMSNormalization", data(2, 3, 19), weights(19), opset=23)
add("MeanVarianceNormalization", data(2, 3, 4, 5))
add("LpNormalization", fed([[0.0, 0.0], [3.0, -4.0]]))
add("LpNormalization-1", data(3, 4), p=1, axis=0)
add("LRN", data(2, 7, 3, 3), size=3, alpha=0.3)
for _name in ("Softmax", "LogSoftmax", "Hardmax"):
    add(_name, between(-200, 200, 2, 3, 19))
    add(f"{_name}-inner", data(2, 3, 5), axis=1)
    add(f"{_name}-flattened", data(2, 3, 5), opset=11)
for _name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
    add(_name, data(2, 5, 3, 7))
add("LpPool", data(1, 3, 6, 7), kernel_shape=[2, 3], strides=[2, 1], p=3)
add("MaxPool-uint8", between(0, 255, 1, 2, 5, 5, dtype=np.uint8), kernel_shape=[3, 3], pads=[1, 1, 1, 1])
add("ReduceSum-nothing", data(3, 4), noop_with_empty_axes=1)
add("ReduceMax-bool", flags(3, 4), [0], opset=20)
add("ReduceMean-int32", between(-50, 50, 3, 7, dtype=np.int32), axes=[1])
add("ReduceLogSumExp-large", between(500, 600, 3, 7), axes=[1])
for _name in ("ArgMax", "ArgMin"):
    add(_name, data(3, 19, 2), axis=1)
    add(f"{_name}-first", between(0, 3, 4, 19, dtype=np.int32), axis=-1, keepdims=0)
    add(f"{_name}-last", between(0, 3, 4, 19, dtype=np.int32), axis=-1, select_last_index=1)

add("ConvTranspose-shape", data(1, 2, 3, 4), weights(2, 3, 3, 3), strides=[2, 2], output_shape=[6, 8])
add("ConvTranspose-longer", data(1, 2, 3, 3), weights(2, 3, 3, 3), strides=[3, 2], output_shape=[10, 8])
add("Einsum-batched", data(2, 3, 4), weights(2, 4, 5), equation="bij, bjk -> bik")
add("Einsum-implicit", data(3, 4), data(4, 5), equation="kj,jb")
add("Einsum-ellipsis", data(2, 1, 3, 4), data(1, 6, 4, 5), equation="...ij,...jk->...ik")
add("Einsum-implicit-ellipsis", data(3, 2, 4), data(4), equation="i...j,j")
add("Einsum-diagonal", data(2, 4, 4), equation="...ii->...i")
add("Einsum-trace", data(4, 4), equation="ii")
add("Einsum-transpose", data(2, 3, 4), equation="abc->cab")
add("Einsum-outer", data(3), data(4), equation="i,j->ij")
add("Einsum-scalar", data(), data(3, 4), equation=",ij->j")
add("Einsum-chain", data(2, 3), weights(3, 4), data(4, 5), data(5, 6), equation="ab,bc,cd,de->a")
add("Einsum-integers", fed([[1, 2], [3, 4]]), fed([5, 6]), equation="ij,j->i")
add("Upsample", data(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 3.0], opset=7)
add("Upsample-linear", data(1, 2, 3, 4), [1.0, 1.0, 2.0, 1.5], mode="linear", opset=9)
add("Resize-opset-10", data(1, 2, 7, 4), [1.0, 1.0, 0.6, 1.7], opset=10)
add("Resize-empty-inputs", data(1, 2, 3, 4), weights(0), weights(0), [1, 2, 6, 8], opset=11)
add("Resize-table", data(1, 1, 37, 5), None, [1.0, 1.0, 1.37, 1.0],
    coordinate_transformation_mode="half_pixel_symmetric",
    opset=19)  # fmt: skip
add("Resize-aspect", data(1, 2, 4, 7), None, None, [9, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger", opset=18)
for _name in ("linear", "cubic"):
    add(f"Resize-antialias-{_name}", data(1, 2, 11, 9), None, None, [1, 2, 4, 5], mode=_name, antialias=1, opset=18)
add("Resize-crop", data(1, 2, 5, 6), [0, 0, 0.2, 0.3, 1, 1, 1.3, 0.8], None, [1, 2, 4, 4], mode="linear",
    coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0)  # fmt: skip


class Dice:
    def __init__(self, seed, opset=19):
        self.net = Net(opset, seed)

    def pick(self, *options):
        return options[self.net.random.integers(len(options))]

    def numbers(self, low, high, count):
        return self.net.random.integers(low, high + 1, count).tolist()


def _window(dice, spatial):
    """A window, its attributes, and extents that hold it."""
    window, strides = dice.numbers(1, 3, spatial), dice.numbers(1, 3, spatial)
    attributes = {"strides": strides, "auto_pad": dice.pick("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
    dilations = [1] * spatial
    if attributes["auto_pad"] == "NOTSET":
        attributes["dilations"] = dilations = dice.numbers(1, 2, spatial)
        attributes["pads"] = [dice.pick(*range(extent)) for extent in window * 2]
    elif attributes["auto_pad"] != "VALID":  # ONNX Runtime's padding goes negative where a stride skips elements
        attributes["strides"] = list(map(min, strides, window))
    room = dice.numbers(1, 5, spatial)
    return (
        window,
        attributes,
        [extent * step + more for extent, step, more in zip(window, dilations, room, strict=True)],
    )


def convolution(seed):
    dice = Dice(seed)
    net, groups, (depth, filters) = dice.net, dice.pick(1, 1, 2, 3), dice.numbers(1, 4, 2)
    window, attributes, extents = _window(dice, dice.pick(1, 2, 2, 3))
    x, bias = net.input(dice.pick(1, 2), groups * depth, *extents), dice.pick(None, net.normal(groups * filters))
    net.Conv(x, net.normal(groups * filters, depth, *window), bias, group=groups, **attributes)
    return net.case()


def transposed_convolution(seed):
    dice = Dice(seed)
    net, groups, (depth, filters) = dice.net, dice.pick(1, 1, 2, 3), dice.numbers(1, 4, 2)
    window, attributes, extents = _window(dice, dice.pick(1, 2, 2))
    if "pads" in attributes:
        attributes["output_padding"] = [dice.pick(*range(stride)) for stride in attributes["strides"]]
    x, bias = net.input(dice.pick(1, 2), groups * depth, *extents), dice.pick(None, net.normal(groups * filters))
    net.ConvTranspose(x, net.normal(groups * depth, filters, *window), bias, group=groups, **attributes)
    return net.case()


def pooling(seed):
    dice = Dice(seed)
    window, attributes, extents = _window(dice, dice.pick(1, 2, 2, 3))
    operator = dice.pick("MaxPool", "AveragePool")
    if operator == "AveragePool":
        attributes["count_include_pad"] = dice.pick(0, 1)
    if "pads" in attributes:
        attributes["ceil_mode"] = dice.pick(0, 1)
    dice.net.node(operator, dice.net.input(2, 3, *extents), kernel_shape=window, **attributes)
    return dice.net.case()


REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


def reduction(seed):
    dice = Dice(seed, opset=(11, 18)[seed // len(REDUCTIONS) % 2])
    net, shape = dice.net, dice.numbers(1, 4, dice.pick(1, 2, 3, 4))
    axes = [axis - dice.pick(0, len(shape)) for axis in range(len(shape)) if dice.pick(True, False)]
    operands, attributes = [net.feed(np.abs(net.normal(*shape)) + 0.1)], {"keepdims": dice.pick(0, 1)}
    if axes and net.opset >= 18:
        operands.append(axes)
    elif axes:
        attributes["axes"] = axes
    net.node("Reduce" + REDUCTIONS[seed % len(REDUCTIONS)], *operands, **attributes)
    return net.case()


def padding(seed):
    dice = Dice(seed)
    shape, mode = dice.numbers(1, 6, dice.pick(1, 2, 4)), ("constant", "edge", "reflect", "wrap")[seed % 4]
    pads = [dice.pick(*range(extent)) for extent in shape * 2]
    dice.net.Pad(dice.net.input(*shape), pads, dice.pick(None, 2.5), mode=mode)
    return dice.net.case()


def slicing(seed):
    dice = Dice(seed)
    shape = dice.numbers(3, 7, 3)
    steps = [dice.pick(1, 1, 2, 3, -1, -2) for _ in range(2)]
    ends = [[dice.pick(-9, 0, 1), dice.pick(-1, 2, 5, 99)][:: 1 if step > 0 else -1] for step in steps]
    dice.net.Slice(dice.net.input(*shape), *zip(*ends, strict=True), dice.pick([0, 1], [2, -3], [-1, 1]), steps)
    return dice.net.case()


def rearranging(seed):
    dice = Dice(seed)
    net, shape = dice.net, dice.numbers(1, 4, 4)
    x = net.input(*shape)
    for _ in range(5):
        order = net.random.permutation(len(shape)).tolist()
        shape = [shape[axis] for axis in order]
        if dice.pick(True, False):
            x = net.Transpose(x, perm=order)
        else:
            shape = dice.pick(shape, [prod(shape[:2]), *shape[2:], 1])
            x = net.Reshape(x, shape)
    return net.case()


def resizing(seed):
    dice = Dice(seed)
    # With more elements ONNX Runtime's float32 misses ties, as from 14 to 4. tests/values has the exact answers.
    net, extents, mode = dice.net, dice.numbers(2, 13, 2), ("nearest", "linear", "nearest", "cubic")[seed % 4]
    mappings = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": dice.pick(*mappings)}
    if mode == "nearest":
        attributes["nearest_mode"] = dice.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if mode == "cubic":
        attributes |= {"exclude_outside": dice.pick(0, 1), "cubic_coeff_a": dice.pick(-0.5, -0.75)}
    scales = [1.0, 1.0, *(dice.pick(0.5, 0.6, 1.0, 1.5, 1.7, 2.0, 2.5, 3.0) for _ in extents)]
    wanted = dice.pick([scales], [None, [1, 2, *dice.numbers(1, 25, 2)]])
    net.Resize(net.input(1, 2, *extents), None, *wanted, **attributes)
    return net.case()


FAMILIES = {
    family.__name__: family
    for family in (convolution, transposed_convolution, pooling, reduction, padding, slicing, rearranging, resizing)
}
CASES |= {f"{name}-{seed}": family(seed) for name, family in FAMILIES.items() for seed in range(10)}
