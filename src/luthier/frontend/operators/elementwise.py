"""Arithmetic, comparison, logic, casts and activations."""

from functools import reduce

import numpy as np

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, converts
from luthier.graph.nodes import Value
from luthier.ir.types import BOOL, FLOAT64

# These keep their inputs and their attributes as they are.
_DIRECT = {
    "Abs": "abs", "Neg": "negate", "Sign": "sign", "Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide",
    "Not": "not", "And": "and", "Or": "or", "Xor": "xor",
    "BitwiseNot": "not", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_or_equal", "IsNaN": "is_nan", "Where": "where",
    "Relu": "relu", "PRelu": "prelu",
}  # fmt: skip
# So do these, which compute in floating point even where ONNX gives them integers.
_FLOATING = {
    "Reciprocal": "reciprocal", "Sqrt": "sqrt", "Floor": "floor", "Ceil": "ceil", "Round": "round",
    "Exp": "exp", "Expm1": "exp_minus_one", "Log": "log", "Log1p": "log_one_plus",
    "Erf": "erf", "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "LeakyRelu": "leaky_relu", "ThresholdedRelu": "thresholded_relu", "Shrink": "shrink",
    "Elu": "elu", "Selu": "selu", "Celu": "celu", "Sigmoid": "sigmoid", "HardSigmoid": "hard_sigmoid",
    "Swish": "swish", "HardSwish": "hard_swish", "Softplus": "softplus", "Softsign": "softsign", "Mish": "mish",
}  # fmt: skip


def floating(call: NodeCall, value: Value) -> Value:
    return value if value.dtype.is_float else call.cast(value, FLOAT64)


@converts(*_DIRECT)
def direct(call: NodeCall) -> Value:
    return call.apply(_DIRECT[call.operator], *call.inputs, **call.attributes)


@converts(*_FLOATING)
def in_floating_point(call: NodeCall) -> Value:
    (x,) = call.inputs
    return call.cast(call.apply(_FLOATING[call.operator], floating(call, x), **call.attributes), x.dtype)


@converts("Greater", "GreaterOrEqual")
def greater(call: NodeCall) -> Value:
    return call.apply("less" if call.operator == "Greater" else "less_or_equal", *reversed(call.inputs))


@converts("Sum", "Mean", "Max", "Min")
def variadic(call: NodeCall) -> Value:
    operator = {"Max": "maximum", "Min": "minimum"}.get(call.operator, "add")
    result = reduce(lambda first, second: call.apply(operator, first, second), call.inputs)
    if call.operator == "Mean":
        return call.apply("divide", result, call.constant(len(call.inputs), result.dtype))
    return result


@converts("Mod")
def mod(call: NodeCall) -> Value:
    return call.apply("remainder" if call.attributes["fmod"] else "modulo", *call.inputs)


@converts("BitShift")
def bit_shift(call: NodeCall) -> Value:
    if (direction := call.attributes["direction"]) not in ("LEFT", "RIGHT"):
        raise ValueError(f"the direction {quoted(direction)} is neither LEFT nor RIGHT")
    return call.apply("shift", *call.inputs, left=direction == "LEFT")


def raised(call: NodeCall, x: Value, exponent: float) -> Value:
    if exponent in (1, 2, 3, 4):
        return x if exponent == 1 else call.apply("multiply", raised(call, x, exponent - 1), x)
    base = floating(call, x)
    if exponent == 0.5:
        result = call.apply("sqrt", base)
    elif exponent in (-0.5, -1, -2):
        result = call.apply("reciprocal", raised(call, base, -exponent))
    else:
        result = call.apply("power", base, call.constant(exponent, base.dtype))
    return call.cast(result, x.dtype)


@converts("Pow")
def power(call: NodeCall) -> Value:
    x, exponent = call.inputs
    if exponent.constant is not None and exponent.size == 1 and len(exponent.shape) <= len(x.shape):
        return raised(call, x, exponent.constant.item())
    base = floating(call, x)
    return call.cast(call.apply("power", base, call.cast(exponent, base.dtype)), x.dtype)


@converts("IsInf")
def is_infinite(call: NodeCall) -> Value:
    negative, positive = (bool(call.attributes[f"detect_{side}"]) for side in ("negative", "positive"))
    return call.apply("is_infinite", *call.inputs, negative=negative, positive=positive)


@converts("Cast")
def cast(call: NodeCall) -> Value:
    return call.cast(call.inputs[0], call.result_type(call.attributes["to"]))


@converts("BitCast")
def bit_cast(call: NodeCall) -> Value:
    (x,), dtype = call.inputs, call.result_type(call.attributes["to"])
    if dtype.bytes != x.dtype.bytes:
        raise ValueError(f"{x.dtype} and {dtype} differ in size")
    return call.cast(x, dtype) if BOOL in (x.dtype, dtype) else call.apply("reinterpret", x, to=dtype.name)


@converts("CastLike")
def cast_like(call: NodeCall) -> Value:
    return call.cast(call.inputs[0], call.inputs[1].dtype)


@converts("Clip")
def clip(call: NodeCall) -> Value:
    x = call.inputs[0]
    limits = (np.finfo(x.dtype.numpy).min, np.finfo(x.dtype.numpy).max) if x.dtype.is_float else x.dtype.limits
    low, high = (
        call.reshape(call.optional(position) or call.constant(call.attributes.get(name, limit), x.dtype), ())
        for position, name, limit in zip((1, 2), ("min", "max"), limits, strict=True)
    )
    return call.apply("clip", x, low, high)


@converts("Gelu")
def gelu(call: NodeCall) -> Value:
    if (form := call.attributes["approximate"]) not in ("none", "tanh"):
        raise ValueError(f"the approximation {quoted(form)} is neither none nor tanh")
    return call.apply("gelu", *call.inputs, approximate=form == "tanh")


@converts("Identity")
def identity(call: NodeCall) -> Value:
    return call.inputs[0]
