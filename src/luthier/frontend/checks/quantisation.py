"""Checks the shapes of scales, zero points and biases. Their converters broadcast them, which would hide a misfit."""

from luthier.frontend.calls import NodeCall, checked_axis
from luthier.graph.nodes import Value


def check_parameters(call: NodeCall) -> None:
    if call.operator in ("QuantizeLinear", "DequantizeLinear"):
        x, scale = call.inputs[:2]
        if zero := call.optional(2):
            _require(call, "zero point", zero, scale, (zero.size, scale.size))
        if scale.size == 1:
            return
        axis = checked_axis(call.attributes.get("axis", 1), len(x.shape))
        if call.attributes.get("block_size"):
            pairs = enumerate(zip(scale.shape, x.shape, strict=False))
            _require(call, "scale", scale, x, *(pair for own, pair in pairs if own != axis))
        else:
            _require(call, "scale", scale, x, (scale.size, x.shape[axis]))
    elif call.operator == "QLinearConv":
        x, weight = call.inputs[0], call.inputs[3]
        for parameter in (call.inputs[position] for position in (1, 2, 6, 7)):
            _require(call, "scale or zero point", parameter, x, (parameter.size, 1))
        if (bias := call.optional(8)) and weight.shape:
            _require(call, "bias", bias, weight, (bias.size, weight.shape[0]))


def _require(call: NodeCall, role: str, parameter: Value, other: Value, *pairs: tuple[int, int]) -> None:
    message = f"its {role} of shape {list(parameter.shape)} does not fit a tensor of shape {list(other.shape)}"
    for first, second in pairs:
        call.require_equal(first, second, message)
