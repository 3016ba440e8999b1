"""Pooling, over windows and over whole images."""

from math import prod
from typing import Any

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.elementwise import raised
from luthier.frontend.operators.spatial.windows import Window
from luthier.graph.nodes import Value
from luthier.ir.extents import larger
from luthier.ir.tensors import Shape


def _pool(call: NodeCall, operator: str, x: Value, **more: Any) -> Value:
    window = Window.of(call, x, call.attributes["kernel_shape"])
    pads, ceil = list(window.padding(x)), bool(call.attributes.get("ceil_mode")) and not window.keeps_size
    if more.get("count_pads") and not ceil and call.opset < 19:
        # Until then, ONNX Runtime counts all of a window that overhangs the padded input.
        for axis, (extent, span, stride) in enumerate(zip(x.shape[2:], window.spans, window.strides, strict=True)):
            overhang = span - extent - sum(pads[axis :: len(window.spans)])
            pads[len(window.spans) + axis] += larger(overhang, 0) % stride  # a whole stride leaves no window
    return call.apply(
        operator,
        x,
        window=window.extents,
        strides=window.strides,
        pads=tuple(pads),
        dilations=window.dilations,
        ceil=ceil,
        **more,
    )


def _whole(call: NodeCall, operator: str, x: Value) -> Value:
    if len(x.shape) < 3:
        raise ValueError(f"its input of shape {list(x.shape)} has no spatial axes")
    return call.apply(operator, x, axes=tuple(range(2, len(x.shape))), keep=True)


@converts("MaxPool")
def max_pool(call: NodeCall) -> list[Value]:
    (x,) = call.inputs
    if call.outputs == 1:
        return [_pool(call, "max_pool", x)]
    places = _pool(call, "max_pool_positions", x)
    places = _by_column(call, places, x.shape[2:]) if call.attributes.get("storage_order") else places
    return [_pool(call, "max_pool_picks", x), places]


def _by_column(call: NodeCall, places: Value, image: Shape) -> Value:
    """Return the same places, counted with the image's axes in reverse."""

    def by(operator: str, value: Value, extents: Shape) -> Value:
        return call.apply(operator, value, call.constant(larger(prod(extents), 1), places.dtype))

    result = call.apply("subtract", places, by("modulo", places, image))
    for axis in range(len(image)):
        index = by("divide", by("modulo", places, image[axis:]), image[axis + 1 :])
        result = call.apply("add", result, by("multiply", index, image[:axis]))
    return result


@converts("AveragePool")
def average_pool(call: NodeCall) -> Value:
    return _pool(call, "average_pool", call.inputs[0], count_pads=bool(call.attributes["count_include_pad"]))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: NodeCall) -> Value:
    return _whole(call, "reduce_max" if call.operator == "GlobalMaxPool" else "reduce_mean", call.inputs[0])


@converts("LpPool", "GlobalLpPool")
def norm_pool(call: NodeCall) -> Value:
    if (order := call.attributes["p"]) < 1:
        raise ValueError(f"p is {order}, and must be positive")
    powers = raised(call, call.apply("abs", call.inputs[0]), order)
    total = _pool(call, "sum_pool", powers) if call.operator == "LpPool" else _whole(call, "reduce_sum", powers)
    return raised(call, total, 1 / order)
