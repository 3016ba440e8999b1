"""Cases for sequences, optionals, early operators and ai.onnx.ml."""

import numpy as np
from onnx import TensorProto, helper

from tests.frontend.models import Fed, Net, single

LIST_CASES = {}
ML = "ai.onnx.ml"
TURN, FLAG, FLOATS = np.int64(0), np.bool_(True), [np.float32(0)]
_random = np.random.default_rng(17)


def _data(*shape):
    return Fed(_random.standard_normal(shape).astype(np.float32))


def _numbers(count):
    return _random.standard_normal(count).tolist()


def _add(name, *operands, **attributes):
    LIST_CASES[name] = single(name.split("-")[0], *operands, **attributes)


def _edited():
    net = Net()
    x = net.input(3, 7)
    parts = net.SequenceErase(net.SequenceInsert(net.SplitToSequence(x, 3, axis=1), net.Neg(x), 1), 0)
    pair = net.SequenceInsert(net.SequenceInsert(net.SequenceEmpty(), x), net.Relu(x))
    joined = net.ConcatFromSequence(parts, axis=1), net.ConcatFromSequence(pair, axis=-1, new_axis=1)
    return net.case(*joined, net.SequenceAt(parts, -1), net.SequenceLength(parts))


def mapped(net, build, *inputs):
    """A SequenceMap over matrices. ONNX Runtime needs its body's result to have a type."""
    body = net.graph(build, *[np.zeros((1, 1), "f")] * len(inputs), open_shapes=True)
    body.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    return net.SequenceMap(*inputs, body=body)


def _mapped():
    net = Net()
    x, y = net.input(2, 3), net.input(2, 3)
    return net.case(net.ConcatFromSequence(mapped(net, net.Mul, net.SequenceConstruct(x, y), y), axis=0))


def _optional():
    net = Net(18)
    present = net.Optional(net.input(2, 3))
    absent = net.Optional(type=helper.make_tensor_type_proto(TensorProto.FLOAT, [2]))
    content = net.Neg(net.OptionalGetElement(present))
    return net.case(content, net.OptionalHasElement(present), net.OptionalHasElement(absent))


LIST_CASES |= {"SplitToSequence": _edited(), "SequenceMap": _mapped(), "Optional": _optional()}
_add(
    "BatchNormalization-training",
    _data(3, 2, 4),
    *np.float32([[2, 1], [0, 3], [1, 2], [4, 1]]),
    training_mode=1,
    outputs=3,
)

_add("Scale", _data(2, 5), scale=1.5, opset=8)
_add("Affine", _data(2, 5), alpha=1.5, beta=-2.0, opset=8)
_add("ScaledTanh", _data(2, 5), alpha=1.5, beta=0.6, opset=8)
_add("ParametricSoftplus", _data(2, 5), alpha=1.5, beta=0.6, opset=8)
_add("ThresholdedRelu-early", _data(2, 5), alpha=0.3, opset=8)
_add("ImageScaler", _data(2, 3, 4, 5), scale=0.5, bias=_numbers(3), opset=8)
_add("Crop", _data(1, 2, 8, 9), border=[1, 2, 3, 0], opset=8)
_add("Crop-scale", _data(1, 2, 8, 9), border=[1, 2, 0, 0], scale=[3, 5], opset=8)
_add("DynamicSlice", _data(4, 6), [1], [-2], [1], opset=9)
_add("MeanVarianceNormalization-early", _data(2, 3, 4, 2), opset=8)
_add("MeanVarianceNormalization-centred", _data(2, 3, 4, 2), across_channels=1, normalize_variance=0, opset=8)

_add("Scaler", _data(3, 4), offset=_numbers(4), scale=_numbers(4), domain=ML)
_add("Scaler-integers", Fed(np.arange(6).reshape(2, 3)), offset=[0.5], scale=[3.0], domain=ML)
for _norm in ("MAX", "L1", "L2"):
    _add(
        f"Normalizer-{_norm}", Fed(np.float32([[1, -5, 2], [0, 0, 0], [-1, -2, -3], [0, -1, 0]])), norm=_norm, domain=ML
    )
_add("Binarizer", _data(3, 4), threshold=0.2, domain=ML)
_add("ArrayFeatureExtractor", _data(2, 3, 5), [4, 0], domain=ML)
_add("ArrayFeatureExtractor-labels", [7, 8, 9], Fed(np.array([[2], [0], [1], [2]])), domain=ML)
_add("LinearRegressor", _data(5, 4), coefficients=_numbers(8), intercepts=_numbers(2), targets=2, domain=ML)
_add("LinearRegressor-probit", Fed(np.float32([0.2, 0.1])), coefficients=[1.0, 0.5], post_transform="PROBIT", domain=ML)
for _transform, _count in (
    ("NONE", 1),
    ("LOGISTIC", 1),
    ("NONE", 3),
    ("LOGISTIC", 2),
    ("SOFTMAX", 3),
    ("SOFTMAX_ZERO", 3),
):
    _add(
        f"LinearClassifier-{_transform}-{_count}", _data(6, 4), outputs=2, domain=ML, post_transform=_transform,
        coefficients=_numbers(4) + [0.0] * 4 * (_count > 1) + _numbers(4) * (_count > 2),
        intercepts=[0.3, 0.0, -0.2][:_count], classlabels_ints=[7, -1, 4][: max(_count, 2)],
    )  # fmt: skip
