"""Normalisations, softmax among them."""

from math import prod

from luthier.frontend.calls import NodeCall, checked_axes, checked_axis, converts
from luthier.frontend.operators.agreement import fitted, shaped
from luthier.frontend.operators.constants import positions
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.types import FLOAT32


def _misfit(parameter: Value, x: Value) -> str:
    return f"a parameter of shape {list(parameter.shape)} does not fit an input of {list(x.shape)}"


def _per_channel(call: NodeCall, parameter: Value, x: Value) -> Value:
    channels = x.shape[1:2] or (1,)
    parameter = shaped(call, parameter, channels, _misfit(parameter, x))
    return call.reshape(parameter, (*channels, *(1,) * (len(x.shape) - 2)))


def _root(call: NodeCall, variance: Value) -> Value:
    return call.apply("sqrt", call.plus(variance, call.attributes["epsilon"]))


def _mean_square(call: NodeCall, x: Value, axes: tuple[int, ...]) -> Value:
    return call.apply("reduce_mean", call.apply("multiply", x, x), axes=axes, keep=True)


@converts("BatchNormalization")
def batch_normalisation(call: NodeCall) -> list[Value]:
    is_training = bool(call.attributes.get("training_mode"))
    if call.outputs > 1 and not is_training:
        raise Unsupported("training mode before opset 14" if call.opset < 14 else "a running mean in inference")
    x, *parameters = call.inputs
    if call.attributes.get("spatial", 1):
        parameters = [_per_channel(call, parameter, x) for parameter in parameters]
    else:
        parameters = [shaped(call, parameter, x.shape[1:], _misfit(parameter, x)) for parameter in parameters]
    scale, bias, mean, variance = (call.cast(parameter, x.dtype) for parameter in parameters)
    running = []
    if is_training:  # the batch's own statistics are used, and blended into the given ones
        axes = tuple(axis for axis in range(len(x.shape)) if axis != 1)
        mean = call.apply("reduce_mean", x, axes=axes, keep=True)
        variance = _mean_square(call, call.apply("subtract", x, mean), axes)
        running = [_blended(call, old, new) for old, new in zip(call.inputs[3:], (mean, variance), strict=True)]
    factor = call.apply("divide", scale, _root(call, variance))
    offset = call.apply("subtract", bias, call.apply("multiply", mean, factor))
    return [call.apply("add", call.apply("multiply", x, factor), offset), *running]


def _blended(call: NodeCall, old: Value, new: Value) -> Value:
    new, momentum = call.cast(call.reshape(new, old.shape), old.dtype), call.attributes["momentum"]
    return call.apply("add", call.times(old, momentum), call.times(new, 1 - momentum))


@converts("InstanceNormalization")
def instance_normalisation(call: NodeCall) -> Value:
    x, *parameters = call.inputs
    if len(x.shape) < 3:
        raise ValueError(f"its input of shape {list(x.shape)} has no spatial axes")
    scale, bias = (_per_channel(call, parameter, x) for parameter in parameters)
    return call.apply("layer_norm", x, scale, bias, axis=2, epsilon=call.attributes["epsilon"])


@converts("GroupNormalization")
def group_normalisation(call: NodeCall) -> Value:
    (x, *parameters), groups = call.inputs, call.attributes["num_groups"]
    if len(x.shape) < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"an input of shape {list(x.shape)} does not have {groups} equal groups of channels")
    members = x.shape[1] // groups
    grouped = call.reshape(x, (x.shape[0], groups, members, prod(x.shape[2:])))
    # The scale and the bias were once one for each group, and are now one for each channel.
    scale, bias = (call.reshape(parameter, (groups, members if call.opset >= 21 else 1, 1)) for parameter in parameters)
    result = call.apply("layer_norm", grouped, scale, bias, axis=2, epsilon=call.attributes["epsilon"])
    return call.reshape(result, x.shape)


@converts("LayerNormalization")
def layer_normalisation(call: NodeCall) -> list[Value]:
    x = call.inputs[0]
    axis = checked_axis(call.attributes["axis"], len(x.shape))
    parameters = (fitted(call, parameter, x.shape, _misfit(parameter, x)) for parameter in call.inputs[1:])
    result = call.apply("layer_norm", x, *parameters, axis=axis, epsilon=call.attributes["epsilon"])
    if call.outputs == 1:
        return [result]
    axes = tuple(range(axis, len(x.shape)))
    mean = call.apply("reduce_mean", x, axes=axes, keep=True)
    deviation = _root(call, _mean_square(call, call.apply("subtract", x, mean), axes))
    return [result, call.cast(mean, FLOAT32), call.cast(call.apply("reciprocal", deviation), FLOAT32)]


@converts("RMSNormalization")
def root_mean_square_normalisation(call: NodeCall) -> Value:
    x, scale = call.inputs
    return root_mean_square(call, x, scale, checked_axis(call.attributes["axis"], len(x.shape)))[0]


def root_mean_square(call: NodeCall, x: Value, scale: Value, axis: int) -> tuple[Value, Value]:
    """Normalise over the axes from `axis` on. Return the result and the divisor."""
    root = _root(call, _mean_square(call, x, tuple(range(axis, len(x.shape)))))
    normalised = call.cast(call.apply("divide", x, root), scale.dtype)
    return call.apply("multiply", normalised, fitted(call, scale, x.shape, _misfit(scale, x))), root


@converts("MeanVarianceNormalization")
def mean_variance_normalisation(call: NodeCall) -> Value:
    (x,) = call.inputs
    axes = tuple(sorted(checked_axes(call.attributes["axes"] or range(len(x.shape)), len(x.shape))))
    centred = call.apply("subtract", x, call.apply("reduce_mean", x, axes=axes, keep=True))
    deviation = call.apply("sqrt", _mean_square(call, centred, axes))
    epsilon = call.constant(call.attributes.get("epsilon", 1e-9), x.dtype)
    return call.apply("divide", centred, call.apply("add", deviation, epsilon))


@converts("LpNormalization")
def norm_normalisation(call: NodeCall) -> Value:
    (x,), order = call.inputs, call.attributes["p"]
    if order not in (1, 2):
        raise ValueError(f"p is {order}, and must be 1 or 2")
    terms = call.apply("abs", x) if order == 1 else call.apply("multiply", x, x)
    total = call.apply("reduce_sum", terms, axes=(checked_axis(call.attributes["axis"], len(x.shape)),), keep=True)
    quotient = call.apply("divide", x, total if order == 1 else call.apply("sqrt", total))
    zero = call.constant(0, x.dtype)
    return call.apply("where", call.apply("equal", total, zero), zero, quotient)


@converts("LRN")
def local_response_normalisation(call: NodeCall) -> Value:
    return call.apply("local_response_norm", *call.inputs, **call.attributes)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: NodeCall) -> Value:
    (x,) = call.inputs
    axis = checked_axis(call.attributes["axis"], len(x.shape))
    rows = x
    if call.opset < 13 and prod(x.shape[axis + 1 :]) != 1:  # until then, the axes from `axis` on count as one
        rows = call.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    if call.operator != "Hardmax":
        operator = "softmax" if call.operator == "Softmax" else "log_softmax"
        return call.reshape(call.apply(operator, rows, axis=axis), x.shape)
    best = call.apply("position_of_extreme", rows, axis=axis, keep=True, largest=True, last=False)
    every = call.along(positions(call, rows.shape[axis]), axis, len(rows.shape))
    marked = call.cast(call.apply("equal", every, best), x.dtype)
    # As in ONNX Runtime, a row that a NaN wins is all zeros.
    return call.reshape(call.apply("where", call.apply("is_nan", rows), call.constant(0, x.dtype), marked), x.shape)
