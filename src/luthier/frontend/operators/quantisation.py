"""Quantised operators, as products between dequantised tensors. A pass turns those into products of bytes."""

from luthier.frontend.calls import NodeCall, checked_axis, converts, standard
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.nbit import dequantised_blocks
from luthier.graph.nodes import Value
from luthier.ir.types import FLOAT32, INT32, INT64, UINT8, DType


def _along(call: NodeCall, parameter: Value, axis: int, rank: int) -> Value:
    """Reshape a per-tensor or per-axis scale or zero point, so that it broadcasts against a tensor of this rank."""
    if parameter.size == 1:
        return call.reshape(parameter, ())
    if len(parameter.shape) > 1:
        return parameter
    return call.along(parameter, checked_axis(axis, rank), rank)


def _spread(call: NodeCall, parameter: Value, x: Value) -> Value:
    """Like `_along`, but also expand a parameter that has one value for each block of the axis."""
    axis, block = call.attributes.get("axis", 1), call.attributes.get("block_size", 0)
    if block > 0 and parameter.size != 1:
        axis = checked_axis(axis, len(x.shape))
        message = f"blocks of shape {list(parameter.shape)} do not fit an input of shape {list(x.shape)}"
        if len(parameter.shape) != len(x.shape):
            raise ValueError(message)
        spare = parameter.shape[axis] * block - x.shape[axis]
        call.require(f"{message}, with a block_size of {block}", spare, block - 1 - spare)
        blocks = call.apply("divide", positions(call, x.shape[axis]), call.constant(block, INT64))
        return call.apply("gather", parameter, call.builder.stored(blocks), axis=axis)
    return _along(call, parameter, axis, len(x.shape))


def _wanted_type(call: NodeCall, default: DType) -> DType:
    number = call.attributes.get("output_dtype")
    return call.result_type(number) if number else default


def _zero(call: NodeCall, zero: Value | None) -> Value:
    """Return the zero point as int32. It is cached, so that equal quantisations of a tensor can be merged."""
    known = call.builder.zero_points
    if zero not in known:
        known[zero] = call.cast(zero, INT32) if zero else call.constant(0, INT32)
    return known[zero]


def quantised(call: NodeCall, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return call.apply("quantise", call.cast(x, FLOAT32), _zero(call, zero), call.cast(scale, FLOAT32), to=dtype.name)


def dequantised(call: NodeCall, whole: Value, scale: Value | None, zero: Value | None) -> Value:
    """Dequantise, leaving 8-bit weights unfolded for the product that reads them. Without a scale, gives int32."""
    operands = (whole, _zero(call, zero), *([call.cast(scale, FLOAT32)] if scale else []))
    if whole.dtype.bytes == 1 and len(whole.shape) > 1:
        return call.builder.deferred("dequantise", *operands, name=call.name)
    return call.apply("dequantise", *operands)


def dequantised_along(call: NodeCall, whole: Value, scale: Value | None, zero: Value | None, axis: int = -1) -> Value:
    """Dequantise by a scale and a zero point that each have one value, or one for each position of the axis."""
    rank = len(whole.shape)
    return dequantised(call, whole, scale and _along(call, scale, axis, rank), zero and _along(call, zero, axis, rank))


def dynamically_quantised(call: NodeCall, x: Value) -> Value:
    """Round to the 256 levels that span the tensor and zero, and dequantise again, for an integer product to read."""
    zero, one, steps = (call.constant(number, FLOAT32) for number in (0, 1, 255))
    every = {"axes": tuple(range(len(x.shape))), "keep": False}
    low = call.apply("minimum", call.apply("reduce_min", x, **every), zero)
    high = call.apply("maximum", call.apply("reduce_max", x, **every), zero)
    scale = call.apply("divide", call.apply("subtract", high, low), steps)
    scale = call.apply("where", call.apply("equal", scale, zero), one, scale)
    point = quantised(call, call.apply("negate", low), scale, None, UINT8)
    return dequantised(call, quantised(call, x, scale, point, UINT8), scale, point)


@converts("QuantizeLinear")
def quantise(call: NodeCall) -> Value:
    (x, scale), zero = call.inputs[:2], call.optional(2)
    dtype = zero.dtype if zero else _wanted_type(call, UINT8)
    return quantised(call, x, _spread(call, scale, x), zero and _spread(call, zero, x), dtype)


@converts("DequantizeLinear")
def dequantise(call: NodeCall) -> Value:
    (x, scale), zero = call.inputs[:2], call.optional(2)
    result = dequantised_blocks(call) or dequantised(call, x, _spread(call, scale, x), zero and _spread(call, zero, x))
    return call.cast(result, _wanted_type(call, scale.dtype))


def _product(call: NodeCall, *sides: tuple[Value, Value | None, Value | None], bias: Value | None = None) -> Value:
    """Convolve or multiply two dequantised sides. Each is a tensor, its scale and its zero point."""
    is_conv = "Conv" in call.operator
    operands = [
        dequantised_along(call, whole, scale, zero, axis)
        for (whole, scale, zero), axis in zip(sides, (-2, 0 if is_conv else -1), strict=True)
    ]
    return standard(call, "Conv" if is_conv else "MatMul", *operands, bias, **call.attributes)


@converts("ConvInteger", "MatMulInteger")
def integer_product(call: NodeCall) -> Value:
    return _product(call, (call.inputs[0], None, call.optional(2)), (call.inputs[1], None, call.optional(3)))


@converts("QLinearConv", "QLinearMatMul")
def quantised_product(call: NodeCall) -> Value:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *biases = call.inputs
    unit = call.apply("multiply", call.cast(x_scale, FLOAT32), call.cast(weight_scale, FLOAT32)) if biases else scale
    bias = dequantised(call, biases[0], call.reshape(unit, (unit.size,)), None) if biases else None
    result = _product(call, (x, x_scale, x_zero), (weight, weight_scale, weight_zero), bias=bias)
    scale, zero = (_along(call, parameter, -2, len(result.shape)) for parameter in (scale, zero))
    return quantised(call, result, scale, zero, zero.dtype)
