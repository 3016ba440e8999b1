"""ONNX Runtime's own quantised operators, each as a standard one between dequantising and quantising."""

from collections.abc import Sequence
from math import prod

from luthier.frontend.calls import NodeCall, standard, standard_outputs
from luthier.frontend.declarations import FLOAT, FLOATS, INT, INTS, STRINGS, Required, microsoft
from luthier.frontend.operators.quantisation import dequantised, dequantised_along, dynamically_quantised, quantised
from luthier.graph.nodes import Value
from luthier.ir.types import FLOAT32, DType

_UNARY = "X:Q X_scale:S X_zero_point:Q? Y_scale:S Y_zero_point:Q?"
_BINARY = "A:Q A_scale:S A_zero_point:Q? B:Q B_scale:S B_zero_point:Q? C_scale:S C_zero_point:Q?"
_WINDOW = {"kernel_shape": Required(INTS), "strides": INTS, "pads": INTS, "dilations": INTS, "auto_pad": "NOTSET"}


def _scalar(call: NodeCall, position: int) -> Value | None:
    value = call.optional(position)
    if value is not None and value.size != 1:
        raise ValueError(f"its input {position} is a scale or a zero point, and has {value.size} elements, not one")
    return value and call.reshape(value, ())


def _real(call: NodeCall, position: int) -> Value:
    """Dequantise the input at this position, by the scale and zero point that follow it."""
    whole = call.operands[position]
    assert whole is not None
    return dequantised(call, whole, _scalar(call, position + 1), _scalar(call, position + 2))


def _rounded(call: NodeCall, result: Value, position: int, dtype: DType) -> Value:
    """Quantise the result by the scale at this position and the zero point that follows it."""
    scale = _scalar(call, position)
    assert scale is not None
    return quantised(call, result, scale, _scalar(call, position + 1), dtype)


@microsoft("QLinearSigmoid", _UNARY, "Y:Q")
@microsoft("QLinearLeakyRelu", _UNARY, "Y:Q", alpha=0.01)
@microsoft("QLinearSoftmax", _UNARY, "Y:Q", axis=-1, opset=Required(INT))
@microsoft("QLinearGlobalAveragePool", _UNARY, "Y:Q", channels_last=0)
@microsoft("QLinearAveragePool", _UNARY, "Y:Q", **_WINDOW, ceil_mode=0, channels_last=0, count_include_pad=0)
def _unary(call: NodeCall) -> Value:
    x, attributes = _real(call, 0), dict(call.attributes)
    rank = len(x.shape)
    is_last = attributes.pop("channels_last", 0) and rank > 2
    x = call.transpose(x, (0, rank - 1, *range(1, rank - 1))) if is_last else x
    result = _rounded(
        call, standard(call, call.operator.removeprefix("QLinear"), x, **attributes), 3, call.inputs[0].dtype
    )
    return call.transpose(result, (0, *range(2, rank), 1)) if is_last else result


@microsoft("QLinearAdd", _BINARY, "C:Q")
@microsoft("QLinearMul", _BINARY, "C:Q")
def _binary(call: NodeCall) -> Value:
    result = standard(call, call.operator.removeprefix("QLinear"), _real(call, 0), _real(call, 3))
    return _rounded(call, result, 6, call.inputs[0].dtype)


@microsoft(
    "QLinearWhere",
    "condition:B X:Q x_scale:S x_zero_point:Q Y:Q y_scale:S y_zero_point:Q z_scale:S z_zero_point:Q",
    "Z:Q",
)
def _where(call: NodeCall) -> Value:
    result = standard(call, "Where", call.inputs[0], _real(call, 1), _real(call, 4))
    return _rounded(call, result, 7, call.inputs[1].dtype)


@microsoft("QLinearConcat", "Y_scale:S Y_zero_point:Q inputs:A*", "Y:Q", axis=Required(INT))
def _concat(call: NodeCall) -> Value:
    dtype, given = call.inputs[1].dtype, call.inputs[2:]
    if [value.dtype for value in given] != [dtype, FLOAT32, dtype] * (len(given) // 3):
        raise ValueError(f"each of its parts must be a tensor of {dtype}, a scale and a zero point")
    parts = (_real(call, position) for position in range(2, len(call.inputs), 3))
    return _rounded(call, standard(call, "Concat", *parts, **call.attributes), 0, dtype)


@microsoft(
    "QGemm",
    "A:Q a_scale:S a_zero_point:Q B:Q2 b_scale:S b_zero_point:Q2 C:I? y_scale:S? y_zero_point:Q3?",
    "Y:A",
    alpha=1.0,
    transA=0,
    transB=0,
)
def _gemm(call: NodeCall) -> Value:
    x, x_scale, _, weight, weight_scale, weight_zero = call.inputs[:6]
    x_scale = call.apply("multiply", _scalar(call, 1) or x_scale, call.constant(call.attributes["alpha"], FLOAT32))
    left = dequantised(call, x, x_scale, _scalar(call, 2))
    right = dequantised_along(call, weight, weight_scale, weight_zero, 0 if call.attributes["transB"] else -1)
    bias, unit = call.optional(6), call.apply("multiply", x_scale, call.reshape(weight_scale, (weight_scale.size,)))
    attributes = {**call.attributes, "alpha": 1.0, "beta": 1.0}
    result = standard(call, "Gemm", left, right, bias and dequantised(call, bias, unit, None), **attributes)
    return _rounded(call, result, 7, (call.optional(8) or x).dtype) if call.optional(7) else result


def _biased_product(call: NodeCall, left: Value, right: Value, bias: Value | None) -> Value:
    product = standard(call, "MatMul", left, right)
    return call.apply("add", product, bias) if bias else product


@microsoft("MatMulIntegerToFloat", "A:Q B:Q2 a_scale:F b_scale:F a_zero_point:Q? b_zero_point:Q2? bias:F?", "Y:F")
def _product_to_float(call: NodeCall) -> Value:
    x, weight, x_scale, weight_scale = call.inputs[:4]
    left = dequantised_along(call, x, x_scale, call.optional(4), -2)
    return _biased_product(
        call, left, dequantised_along(call, weight, weight_scale, call.optional(5)), call.optional(6)
    )


@microsoft("DynamicQuantizeMatMul", "A:S B:Q b_scale:S b_zero_point:Q? bias:S?", "Y:S")
def _dynamic_product(call: NodeCall) -> Value:
    x, weight, weight_scale = call.inputs[:3]
    left = dynamically_quantised(call, x)
    return _biased_product(
        call, left, dequantised_along(call, weight, weight_scale, call.optional(3)), call.optional(4)
    )


@microsoft(
    "DynamicQuantizeLSTM",
    "X:S W:Q R:Q B:S? sequence_lens:I? initial_h:S? initial_c:S? P:S? "
    "W_scale:S W_zero_point:Q R_scale:S R_zero_point:Q",
    "Y:S? Y_h:S? Y_c:S?",
    direction="forward",
    hidden_size=INT,
    input_forget=0,
    clip=FLOAT,
    activations=STRINGS,
    activation_alpha=FLOATS,
    activation_beta=FLOATS,
)
def _dynamic_lstm(call: NodeCall) -> Sequence[Value]:
    def weights(whole: Value, parameters: Sequence[Value]) -> Value:
        """The file has [direction, depth, gates], with a scale for each direction or for each of its columns."""
        if len(whole.shape) != 3 or any(x.shape not in (whole.shape[:1], whole.shape[::2]) for x in parameters):
            raise ValueError(f"its weights of shape {list(whole.shape)} do not fit their scales and zero points")
        scale, zero = (call.reshape(x, (x.shape[0], prod(x.shape[1:]), 1)) for x in parameters)
        return dequantised(call, call.transpose(whole, (0, 2, 1)), scale, zero)

    x, outer, inner = call.inputs[:3]
    operands = (x, weights(outer, call.inputs[-4:-2]), weights(inner, call.inputs[-2:]), *call.operands[3:8])
    return standard_outputs(call, "LSTM", *operands, **call.attributes, quantises=True)
