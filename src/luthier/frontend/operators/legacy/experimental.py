"""Operators that ONNX had as experiments until opset 10, and that ONNX Runtime still runs."""

from collections.abc import Callable

import onnx

from luthier.frontend.calls import Converter, NodeCall, convert_standard, standard
from luthier.frontend.declarations import FLOAT, FLOATS, INTS, Declaration, Required, declares, signature
from luthier.graph.nodes import Value

SCALED_ACTIVATIONS = {"ScaledTanh": "tanh", "ParametricSoftplus": "softplus"}


def _experiment(operator: str, inputs: str = "X:F", /, **attributes: object) -> Callable[[Converter], Converter]:
    return declares("", operator, signature(inputs, "Y:F", **attributes))


def _image(call: NodeCall) -> Value:
    if len((x := call.inputs[0]).shape) != 4:
        raise ValueError(f"its input of shape {list(x.shape)} is no batch of images")
    return x


@_experiment("Scale", scale=1.0)
def scale(call: NodeCall) -> Value:
    return call.times(call.inputs[0], call.attributes["scale"])


@_experiment("Affine", alpha=1.0, beta=0.0)
def affine(call: NodeCall) -> Value:
    return call.plus(call.times(call.inputs[0], call.attributes["alpha"]), call.attributes["beta"])


@_experiment("ScaledTanh", alpha=Required(FLOAT), beta=Required(FLOAT))
@_experiment("ParametricSoftplus", alpha=Required(FLOAT), beta=Required(FLOAT))
def scaled_activation(call: NodeCall) -> Value:
    return scaled(call, call.operator, call.inputs[0], call.attributes["alpha"], call.attributes["beta"])


def scaled(call: NodeCall, activation: str, x: Value, alpha: float, beta: float) -> Value:
    return call.times(call.apply(SCALED_ACTIVATIONS[activation], call.times(x, beta)), alpha)


@_experiment("ImageScaler", scale=1.0, bias=Required(FLOATS))
def image_scaler(call: NodeCall) -> Value:
    x, bias = _image(call), call.attributes["bias"]
    message = f"it has {len(bias)} biases for {x.shape[1]} channels"
    call.require_equal(len(bias), x.shape[1], message)
    return call.apply("add", call.times(x, call.attributes["scale"]), call.along(call.constant(bias, x.dtype), 1, 4))


@_experiment("Crop", border=Required(INTS), scale=INTS)
def crop(call: NodeCall) -> Value:
    x, border, kept = _image(call), call.attributes["border"], call.attributes.get("scale", ())
    if len(border) != 4 or len(call.attributes.get("scale", (0, 0))) != 2:
        raise ValueError("its border must have four numbers, and its scale two")
    left, top, right, bottom = border
    height, width = kept or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    message = f"the border {list(border)} and a result of {[height, width]} do not fit the shape {list(x.shape)}"
    spare = x.shape[2] - top - height, x.shape[3] - left - width
    call.require(message, *border, height, width, *spare)
    return call.part(x, {2: (top, height, 1), 3: (left, width, 1)})


@declares("", "DynamicSlice", signature("data:A starts:L ends:L axes:L?", "Y:A"))
def dynamic_slice(call: NodeCall) -> Value:
    return standard(call, "Slice", *call.operands)


def _mean_variance_normalisation(call: NodeCall) -> Value:
    x, axes = _image(call), (0, 1, 2, 3) if call.attributes["across_channels"] else (0, 2, 3)
    if call.attributes["normalize_variance"]:
        return standard(call, "MeanVarianceNormalization", x, axes=axes)
    return call.apply("subtract", x, call.apply("reduce_mean", x, axes=axes, keep=True))


# These became standard, in the opset that is given.
_ADOPTED = {
    "ThresholdedRelu": (10, Declaration(signature("X:F", "Y:F", alpha=1.0), convert_standard)),
    "MeanVarianceNormalization": (
        9,
        Declaration(signature("X:F", "Y:F", across_channels=0, normalize_variance=1), _mean_variance_normalisation),
    ),
}


def early_form(node: onnx.NodeProto, opset: int) -> Declaration | None:
    adopted, declaration = _ADOPTED.get(node.op_type, (0, None))
    return declaration if opset < adopted else None
