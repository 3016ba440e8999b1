"""Quantised operators, as their plain definitions: products are exact in int32, and scaling is in floating point."""

from dataclasses import replace

import numpy as np

from luthier.frontend.calls import CONVERTERS, Call, checked_axis, converts
from luthier.frontend.tensors import element_type
from luthier.frontend.wording import quoted
from luthier.graph.nodes import Value
from luthier.ir.types import BY_NAME, FLOAT16, FLOAT32, INT64, UINT8, DType

_INT32 = BY_NAME["int32"]


def _along(call: Call, parameter: Value, axis: int, rank: int) -> Value:
    """One for the tensor, or one for each position of an axis."""
    if parameter.size == 1:
        return call.reshape(parameter, ())
    if len(parameter.shape) > 1:
        return parameter
    return call.reshape(parameter, (parameter.size, *(1,) * (rank - checked_axis(axis, rank) - 1)))


def _spread(call: Call, parameter: Value, x: Value) -> Value:
    """The same, or one for each block along the axis."""
    axis, block = call.attributes.get("axis", 1), call.attributes.get("block_size", 0)
    if block > 0 and parameter.size > 1:
        axis = checked_axis(axis, len(x.shape))
        if len(parameter.shape) != len(x.shape):
            raise ValueError(f"blocks of shape {list(parameter.shape)} do not fit an input of shape {list(x.shape)}")
        return call.apply("gather", parameter, call.constant(np.arange(x.shape[axis]) // block, INT64), axis=axis)
    return _along(call, parameter, axis, len(x.shape))


def _wanted_type(call: Call, default: DType) -> DType:
    number = call.attributes.get("output_dtype")
    return element_type(number, f"the result of node {quoted(call.name)}") if number else default


def _rounded(call: Call, x: Value, zero: Value | None, dtype: DType) -> Value:
    whole = call.apply("round", x)
    if zero:
        whole = call.apply("add", whole, call.cast(zero, x.dtype))
    return call.cast(call.apply("clip", whole, *(call.constant(limit, x.dtype) for limit in dtype.limits)), dtype)


def _centred(call: Call, x: Value, zero: Value | None) -> Value:
    wide = call.cast(x, _INT32)
    return call.apply("subtract", wide, call.cast(zero, _INT32)) if zero else wide


@converts("QuantizeLinear")
def quantise(call: Call) -> Value:
    (x, scale), zero = call.inputs[:2], call.optional(2)
    ratio = call.apply("divide", call.cast(x, FLOAT32), call.cast(_spread(call, scale, x), FLOAT32))
    return _rounded(call, ratio, zero and _spread(call, zero, x), zero.dtype if zero else _wanted_type(call, UINT8))


@converts("DequantizeLinear")
def dequantise(call: Call) -> Value:
    (x, scale), zero = call.inputs[:2], call.optional(2)
    whole = call.cast(_centred(call, x, zero and _spread(call, zero, x)), FLOAT32)
    result = call.apply("multiply", whole, call.cast(_spread(call, scale, x), FLOAT32))
    return call.cast(result, _wanted_type(call, FLOAT16 if scale.dtype == FLOAT16 else FLOAT32))


def _sums(call: Call, x: Value, weight: Value, x_zero: Value | None, weight_zero: Value | None, *bias: Value) -> Value:
    is_conv = "Conv" in call.operator
    operands = (
        _centred(call, x, x_zero and _along(call, x_zero, -2, len(x.shape))),
        _centred(call, weight, weight_zero and _along(call, weight_zero, 0 if is_conv else -1, len(weight.shape))),
    )
    result = CONVERTERS["Conv" if is_conv else "MatMul"](replace(call, operands=(*operands, *bias)))
    assert isinstance(result, Value)
    return result


@converts("ConvInteger", "MatMulInteger")
def integer_product(call: Call) -> Value:
    return _sums(call, call.inputs[0], call.inputs[1], call.optional(2), call.optional(3))


@converts("QLinearConv", "QLinearMatMul")
def quantised_product(call: Call) -> Value:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = call.inputs
    sums = _sums(call, x, weight, x_zero, weight_zero, *bias)
    rank, columns = len(sums.shape), 1 if "Conv" in call.operator else -1
    factor = call.apply("multiply", _along(call, x_scale, -2, rank), _along(call, weight_scale, columns, rank))
    factor = call.apply("divide", factor, _along(call, scale, -2, rank))
    scaled = call.apply("multiply", call.cast(sums, factor.dtype), factor)
    return _rounded(call, scaled, _along(call, zero, -2, rank), zero.dtype)
