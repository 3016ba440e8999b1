"""Cases for the operators that loop, sort, scatter or sample, and for quantised and float16 ones."""

import numpy as np
from onnx import TensorProto

from tests.frontend.cases import CASES, add, between, data, fed, flags, weights
from tests.frontend.models import Fed, Net, single


def _picker(seed):
    random = np.random.default_rng(seed)
    return random, lambda *options: options[random.integers(len(options))]


def _normal(random, *shape, scale=1.0):
    return (scale * random.standard_normal(shape)).astype(np.float32)


def recurrent(seed):
    random, pick = _picker(seed)
    operator, gates, states = (("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2))[seed % 3]
    direction, steps, batch, width, size = pick("forward", "reverse", "bidirectional"), pick(1, 2, 5), pick(1, 3), 4, 5
    ways = 1 + (direction == "bidirectional")
    optional = [
        _normal(random, ways, 2 * gates * size),
        Fed(random.integers(steps + 1, size=batch).astype(np.int32)),
        *(Fed(_normal(random, ways, batch, size)) for _ in range(states)),
        *[_normal(random, ways, 3 * size)] * (operator == "LSTM"),
    ]
    attributes = {"RNN": {}, "GRU": {"linear_before_reset": pick(0, 1)}, "LSTM": {"input_forget": pick(0, 1)}}[operator]
    if pick(0, 1):
        attributes["clip"] = 1.5
    if pick(0, 1):
        attributes["activations"] = ["HardSigmoid", "Softsign", "Relu"][: {1: 1, 3: 2, 4: 3}[gates]] * ways
        attributes |= {"activation_alpha": [0.3, 0.1][:ways], "activation_beta": [0.4, 0.6][:ways]}
    return single(
        operator,
        Fed(_normal(random, steps, batch, width)),
        _normal(random, ways, gates * size, width, scale=0.5),
        _normal(random, ways, gates * size, size, scale=0.5),
        *(pick(None, each) for each in optional),
        hidden_size=size,
        direction=direction,
        outputs=1 + states,
        **attributes,
    )


def top_k(seed):
    random, pick = _picker(seed)
    shape, axis = (pick(1, 3), pick(1, 2, 7, 13), 2), pick(0, 1, 1, -1)
    ties = random.integers(5, size=shape).astype(pick(np.float32, np.int64))
    return single("TopK", Fed(ties), [random.integers(shape[axis]) + 1], axis=axis, largest=pick(0, 1), outputs=2)


def suppression(seed):
    random, pick = _picker(seed)
    images, classes, count = pick(1, 2), pick(1, 3), pick(1, 2, 7, 12)
    boxes, scores = random.uniform(0, 2, (images, count, 4)), random.integers(9, size=(images, classes, count)) / 9
    limits = [pick(1, 3, 99)], [pick(0.0, 0.1, 0.4)], pick(None, [0.5])
    return single("NonMaxSuppression", fed(boxes, "f"), fed(scores, "f"), *limits, center_point_box=pick(0, 1))


def scatter(seed):
    random, pick = _picker(seed)
    x, reduction = Fed(_normal(random, 4, 3, pick(1, 11))), pick("none", "add", "mul", "min", "max")
    rows = random.permutation(4)[:3] - 4 * pick(0, 1) if reduction == "none" else random.integers(-4, 4, 3)
    if pick(0, 1):
        updates = Fed(_normal(random, 3, *x.array.shape[1:]))
        return single("ScatterND", x, Fed(rows[:, None]), updates, reduction=reduction, opset=18)
    places = Fed(np.tile(rows[:, None, None], (1, 2, 1)))
    return single("ScatterElements", x, places, Fed(_normal(random, 3, 2, 1)), reduction=reduction, opset=18)


def running_total(seed):
    random, pick = _picker(seed)
    x = (5 * _normal(random, pick(1, 2), pick(1, 5), pick(1, 3, 19))).astype(pick(np.float32, np.int32))
    return single("CumSum", Fed(x), pick(0, 1, -1), exclusive=pick(0, 1), reverse=pick(0, 1))


def grid_sample(seed):
    random, pick = _picker(seed)
    mode = pick("nearest", "linear", "cubic")
    spatial = 2 if mode == "cubic" else pick(2, 3)
    x, grid = _normal(random, 2, pick(1, 9), *(3, 4, 5)[:spatial]), _normal(random, 2, *(2, 3, 4)[:spatial], spatial)
    options = {"padding_mode": pick("zeros", "border", "reflection"), "align_corners": pick(0, 1)}
    return single("GridSample", Fed(x), Fed(grid), mode=mode, opset=20, **options)


def roi_align(seed):
    random, pick = _picker(seed)
    starts = random.uniform(-2, 6, (2, 2))
    regions = fed(np.hstack([starts, starts + random.uniform(0, 5, (2, 2))]), "f")
    options = {"mode": pick("avg", "max"), "sampling_ratio": pick(0, 2), "spatial_scale": pick(1.0, 0.5)}
    options |= {"coordinate_transformation_mode": pick("half_pixel", "output_half_pixel"), "output_height": 2}
    return single("RoiAlign", Fed(_normal(random, 2, 2, 6, 7)), regions, fed([1, 0]), **options)


SEQUENTIAL_FAMILIES = {
    each.__name__: each for each in (recurrent, top_k, suppression, scatter, running_total, grid_sample, roi_align)
}
for _name, _family in SEQUENTIAL_FAMILIES.items():
    CASES |= {f"{_name}-{seed}": _family(seed) for seed in range(100, 106)}


def _control(operator):
    net = Net()
    x = net.input(4, 3)
    if operator == "If":
        net.If(net.feed(False), then_branch=net.graph(lambda: net.Neg(x)), else_branch=net.graph(lambda: net.Relu(x)))
    elif operator == "Loop":
        body = net.graph(lambda _, go, y: (go, net.Add(y, y), y), np.int64(0), np.True_, net.inputs[x])
        net.Loop(3, None, x, body=body, outputs=2)
    else:
        body = net.graph(lambda total, column: (net.Add(total, column), total), *[np.zeros(4, np.float32)] * 2)
        order = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
        net.Scan(net.input(4), x, body=body, num_scan_inputs=1, scan_output_directions=[1], outputs=2, **order)
    return net.case()


CASES |= {operator: _control(operator) for operator in ("If", "Loop", "Scan")}

for _name in ("Asin", "Acos", "Atan"):
    add(_name, between(-1, 1, 3, 11))
add("BitCast", data(3, 11), to=TensorProto.INT32, opset=26)
add("CumProd", data(3, 11), 1, exclusive=1, opset=26)
add("NonZero", flags(3, 4, 5))
add("Compress", data(3, 11), flags(9), axis=1)
add("Compress-flat", data(3, 4), flags(9))
add("Scatter", data(3, 4), fed([[2, 0]]), data(1, 2), opset=10)
add("TensorScatter", data(2, 2, 5, 3), data(2, 2, 2, 3), fed([0, 4]), mode="circular", opset=24)
add("ReverseSequence", data(4, 3, 2), fed([4, 1, 3]))
add("Col2Im", data(2, 12, 9), [5, 5], [2, 3], strides=[2, 1], pads=[1, 0, 0, 0], opset=18)
add("MaxPool-positions", data(2, 3, 5, 6), kernel_shape=[2, 3], pads=[1, 0, 0, 1], strides=[2, 2], outputs=2)
add("MaxPool-positions-by-column", data(2, 3, 5, 6), kernel_shape=[2, 3], storage_order=1, outputs=2)
add("MaxUnpool", data(1, 1, 2, 2), fed([[[[5, 7], [13, 15]]]]), kernel_shape=[2, 2], strides=[2, 2])
add("DFT", data(2, 6, 3, 2), 8, axis=1, inverse=1)
add("DFT-real", data(2, 7, 1), onesided=1)
add("STFT", data(2, 20, 1), 3, weights(8))
add("Conv-float16", data(1, 3, 6, 6, dtype=np.float16), np.ones((4, 3, 1, 1), np.float16) / 4)
add("Cast-float16", data(3, 11, dtype=np.float64), to=TensorProto.FLOAT16)


def _bytes(*shape, dtype=np.uint8):
    return between(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


add("QuantizeLinear", data(2, 3, 5), [0.01, 0.02, 0.1], np.int8([0, 5, -9]))
add("DequantizeLinear", _bytes(2, 5), np.abs(weights(2, 3)), _bytes(2, 3).array, block_size=2, opset=21)
add("MatMulInteger", _bytes(3, 9), _bytes(9, 4).array, np.uint8(7), np.uint8([1, 2, 3, 4]))
add("ConvInteger", _bytes(1, 2, 5, 5), _bytes(3, 2, 3, 3).array, np.uint8(128), np.uint8(3), pads=[1] * 4)
add("QLinearMatMul", _bytes(3, 9), 0.5, np.uint8(128), _bytes(9, 4).array, 0.25, np.uint8(120), 64.0, np.uint8(99))
add(
    "QLinearConv",
    fed([[[[130]]]], np.uint8), 0.5, np.uint8(128), np.full((2, 1, 1, 1), 4, np.uint8), [0.25, 0.5], np.uint8([0, 0]),
    0.25, np.uint8(10), np.int32([8, 8]),
)  # fmt: skip
add("Det", data(2, 3, 4, 4))
add("Det-singular", fed([[0.0, 1.0], [0.0, 2.0]]))
_DEFORMED = {"group": 2, "offset_group": 2, "pads": [1, 0, 0, 0], "opset": 22}
add("DeformConv", data(1, 4, 5, 5), weights(6, 2, 2, 2), data(1, 16, 5, 4), weights(6), data(1, 8, 5, 4), **_DEFORMED)
for _order in (0, 1):
    add(f"Unique-{_order}", between(0, 6, 3, 4, dtype=np.int64), sorted=_order, outputs=4)
    add(f"Unique-{_order}-slices", between(0, 2, 2, 9, dtype=np.int64), axis=1, sorted=_order, outputs=4)
add("Unique-one", data(1), outputs=4)
add("MelWeightMatrix", 12, 64, 8000, 100.0, 3900.0)
_REGIONS = fed([[1, 0, 1, 9, 7], [0, -3, 4, 2, 4], [0, 30, 30, 40, 40]], "f")
add("MaxRoiPool", data(2, 2, 5, 6), _REGIONS, pooled_shape=[2, 3], spatial_scale=0.5)
