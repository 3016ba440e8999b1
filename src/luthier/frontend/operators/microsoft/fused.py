"""Activations, and products with the element-wise work that ONNX Runtime's optimiser attaches to them."""

from collections.abc import Sequence

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, standard
from luthier.frontend.declarations import FLOAT, FLOATS, INT, INTS, STRING, Required, microsoft
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.legacy.experimental import SCALED_ACTIVATIONS, scaled
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value

_WINDOW = {"kernel_shape": INTS, "strides": INTS, "pads": INTS, "dilations": INTS, "auto_pad": "NOTSET", "group": 1}
_GEMM_PARAMETERS = dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), FLOAT)
# Each with the names of its parameters, in the order in which FusedConv lists them.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", *SCALED_ACTIVATIONS), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def biased(call: NodeCall, x: Value, bias: Value | None) -> Value:
    """Add a bias, if there is one, that broadcasts to the value."""
    if bias is None:
        return x
    message = f"a term of shape {list(bias.shape)} cannot be added to a result of shape {list(x.shape)}"
    result = call.apply("add", x, bias)
    return shaped(call, result, x.shape, message)


@microsoft("Gelu", "X:F", "Y:F")
@microsoft("BiasGelu", "A:F B:F", "C:F")
@microsoft("FastGelu", "X:F bias:F?", "Y:F")
def gelu(call: NodeCall) -> Value:
    return call.apply("gelu", biased(call, call.inputs[0], call.optional(1)), approximate=call.operator == "FastGelu")


@microsoft("QuickGelu", "X:F", "Y:F", alpha=1.702)
def quick_gelu(call: NodeCall) -> Value:
    return call.apply("swish", *call.inputs, **call.attributes)


@microsoft("BiasSplitGelu", "X:F bias:F", "Y:F")
def split_gelu(call: NodeCall) -> Value:
    x = biased(call, *call.inputs)
    if not x.shape or x.shape[-1] % 2:
        raise ValueError(f"the last axis of its input of shape {list(x.shape)} cannot be halved")
    half = x.shape[-1] // 2
    values, gates = (call.part(x, {len(x.shape) - 1: (start, half, 1)}) for start in (0, half))
    return call.apply("multiply", values, call.apply("gelu", gates, approximate=False))


@microsoft("BiasAdd", "X:F bias:F skip:F", "Y:F")
def bias_add(call: NodeCall) -> Value:
    x, bias, skip = call.inputs
    return biased(call, biased(call, x, bias), skip)


@microsoft("BiasSoftmax", "data:F bias:F", "output:F", axis=1, is_inner_broadcast=Required(INT))
def bias_softmax(call: NodeCall) -> Value:
    return standard(call, "Softmax", biased(call, *call.inputs), opset=11, axis=call.attributes["axis"])


@microsoft("GemmFastGelu", "X:F W:F bias:F?", "Y:F")
def gemm_gelu(call: NodeCall) -> Value:
    product = standard(call, "MatMul", *call.inputs[:2])
    return call.apply("gelu", biased(call, product, call.optional(2)), approximate=True)


@microsoft("TransposeMatMul", "A:F B:F", "Y:F", alpha=1.0, transA=0, transB=0)
@microsoft("FusedMatMul", "A:F B:F", "Y:F", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(call: NodeCall) -> Value:
    def arranged(x: Value, side: str) -> Value:
        order = list(range(len(x.shape)))
        if call.attributes.get(f"transBatch{side}") and len(order) > 2:
            order = [*order[1:-1], 0, order[-1]]
        if call.attributes[f"trans{side}"]:
            order[-2:] = reversed(order[-2:])
        return x if order == sorted(order) else call.transpose(x, order)

    product, alpha = standard(call, "MatMul", *map(arranged, call.inputs, "AB")), call.attributes["alpha"]
    return product if alpha == 1 else call.times(product, alpha)


@microsoft(
    "FusedGemm", "A:F B:F C:F?", "Y:F", alpha=1.0, beta=1.0, transA=0, transB=0, activation=STRING, **_GEMM_PARAMETERS
)
def fused_gemm(call: NodeCall) -> Value:
    keys = (f"activation_{name}" for name in _ACTIVATIONS.get(call.attributes.get("activation", ""), ()))
    parameters = [call.attributes[key] for key in keys if key in call.attributes]
    return _activated(call, standard(call, "Gemm", *call.operands, **call.attributes), parameters)


@microsoft("FusedConv", "X:F W:F B:F? Z:F?", "Y:F", **_WINDOW, activation=STRING, activation_params=FLOATS)
def fused_conv(call: NodeCall) -> Value:
    result = biased(call, standard(call, "Conv", *call.operands[:3], **call.attributes), call.optional(3))
    return _activated(call, result, call.attributes.get("activation_params", ()))


@microsoft("NhwcConv", "X:F W:F B:F?", "Y:F", **_WINDOW)
def channels_last_conv(call: NodeCall) -> Value:
    rank = len(call.inputs[0].shape)
    x, weight = (call.transpose(value, (0, rank - 1, *range(1, rank - 1))) for value in call.inputs[:2])
    result = standard(call, "Conv", x, weight, call.optional(2), **call.attributes)
    return call.transpose(result, (0, *range(2, rank), 1))


def _activated(call: NodeCall, x: Value, parameters: Sequence[float]) -> Value:
    if not (activation := call.attributes.get("activation")):
        return x
    if (names := _ACTIVATIONS.get(activation)) is None:
        raise Unsupported(f"the activation {quoted(activation)}")
    if len(parameters) < len(names):
        raise ValueError(f"its activation {activation} needs {' and '.join(names)}")
    if activation in SCALED_ACTIVATIONS:
        return scaled(call, activation, x, *parameters[:2])
    return standard(call, activation, x, **dict(zip(names, parameters, strict=False)))
