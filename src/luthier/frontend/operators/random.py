"""Random tensors, Bernoulli, Multinomial and Dropout."""

import numpy as np

from luthier.frontend.calls import NodeCall, converts
from luthier.graph.nodes import STREAM, Value
from luthier.ir.tensors import Shape
from luthier.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType


def _draw(call: NodeCall, operator: str, shape: Shape, dtype: DType) -> Value:
    """Return new numbers for each run, each node and each turn of the loops around it. Halves get float32 ones."""
    own_seed = int(np.float32(call.attributes.get("seed", 0)).view(np.uint32))
    label = call.constant(own_seed << 32 | next(call.builder.table.draws), UINT64)
    key = call.apply("random_key", STREAM, label, *call.builder.counters())
    return call.apply(operator, key, shape=shape, dtype=(FLOAT64 if dtype == FLOAT64 else FLOAT32).name)


def _result_type(call: NodeCall) -> DType:
    return call.result_type(call.attributes["dtype"]) if "dtype" in call.attributes else call.inputs[0].dtype


def _form(call: NodeCall) -> tuple[Shape, DType]:
    if not (dtype := _result_type(call)).is_float:
        raise ValueError(f"it draws floats, and not {dtype}")
    return call.inputs[0].shape if call.inputs else tuple(call.attributes["shape"]), dtype


def _scaled(call: NodeCall, x: Value, scale: float, shift: float) -> Value:
    x = x if scale == 1 else call.times(x, scale)
    return x if shift == 0 else call.plus(x, shift)


@converts("RandomNormal", "RandomNormalLike")
def random_normal(call: NodeCall) -> Value:
    shape, dtype = _form(call)
    drawn = _draw(call, "random_normal", shape, dtype)
    return call.cast(_scaled(call, drawn, call.attributes["scale"], call.attributes["mean"]), dtype)


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(call: NodeCall) -> Value:
    (shape, dtype), low, high = _form(call), call.attributes["low"], call.attributes["high"]
    if not 0 <= high - low <= float(np.finfo(np.float32).max):
        raise ValueError(f"it cannot draw from {low:g} to {high:g}")
    drawn = _scaled(call, _draw(call, "random_uniform", shape, dtype), high - low, low)
    with np.errstate(over="ignore"):
        last = np.nextafter(*np.array([high, low], dtype.numpy))  # rounding must not reach `high`
    return call.cast(call.apply("minimum", drawn, call.constant(last, drawn.dtype)), dtype)


@converts("Bernoulli")
def bernoulli(call: NodeCall) -> Value:
    (chances,) = call.inputs
    drawn = _draw(call, "random_uniform", chances.shape, chances.dtype)
    return call.cast(call.apply("less", drawn, call.cast(chances, drawn.dtype)), _result_type(call))


@converts("Multinomial")
def multinomial(call: NodeCall) -> Value:
    (logits,), dtype, samples = call.inputs, _result_type(call), call.attributes["sample_size"]
    if len(logits.shape) != 2:
        raise ValueError(f"its input has the shape {list(logits.shape)}, and not [batch, classes]")
    if dtype not in (INT32, INT64) or samples < 1:
        raise ValueError(f"it draws one or more samples of int32 or int64, and not {samples} of {dtype}")
    call.require("it has no class to draw", logits.shape[1] - 1)
    chances = call.reshape(call.apply("softmax", logits, axis=1), (*logits.shape, 1))
    totals = call.reshape(call.apply("cumulate", chances, reducer="add", exclusive=False), logits.shape)
    fractions = _draw(call, "random_uniform", (logits.shape[0], samples), logits.dtype)
    return call.cast(call.apply("pick_class", totals, fractions), dtype)


@converts("Dropout")
def dropout(call: NodeCall) -> list[Value]:
    x, ratio, training = call.inputs[0], call.optional(1) or call.constant(0.5, FLOAT32), call.optional(2)
    if training is None or any(value.constant is not None and not value.constant.any() for value in (ratio, training)):
        return [x] if call.outputs == 1 else [x, call.filled(x.shape, 1, BOOL if call.opset >= 10 else x.dtype)]
    if ratio.constant is not None and not ((ratio.constant >= 0) & (ratio.constant < 1)).all():
        raise ValueError(f"its ratio is {ratio.constant}, and must be at least 0 and below 1")
    zero, one = call.constant(0, x.dtype), call.constant(1, x.dtype)
    ratio = call.apply("where", call.reshape(training, ()), call.cast(call.reshape(ratio, ()), x.dtype), zero)
    is_kept = call.apply("less_or_equal", ratio, _draw(call, "random_uniform", x.shape, x.dtype))
    scale = call.apply("divide", one, call.apply("subtract", one, ratio))
    return [call.apply("multiply", x, call.apply("where", is_kept, scale, zero)), is_kept]
