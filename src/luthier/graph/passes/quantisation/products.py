"""A product of dequantised tensors as a product of their bytes, and what the zero points add to it.

    sum((x - zx) * (w - zw)) = sum(x * w) - zw * sum(x) - zx * sum(w - zw)

Padding stands for zx, so the sums leave it out, and the last term differs along the borders of a convolution.
"""

from functools import partial
from itertools import product
from math import prod

import numpy as np

from luthier.graph.builder import constant
from luthier.graph.nodes import Node, Value
from luthier.graph.operators.quantised import Border, Borders
from luthier.graph.passes.quantisation.moving import with_sign
from luthier.graph.passes.quantisation.weights import varying_axes
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import fewest, most, varies
from luthier.ir.types import INT8, INT32, DType


def integer_product(activations: DType, graph: Rewriter, node: Node) -> Value | None:
    if node.operator not in ("conv", "matmul"):
        return None
    left, right = (graph.producer(value, "dequantise") for value in node.inputs)
    if not (left and right and _is_byte_by_byte(node, left, right)):
        return None
    apply = partial(graph.apply, name=node.name)
    x, x_zero = with_sign(graph, left.inputs[0], left.inputs[1], activations)
    weight, weight_zero = with_sign(graph, right.inputs[0], right.inputs[1], INT8)
    sums = graph.reapply(node, x, weight)
    # Whether weights are symmetric is a setting of the quantiser, and so part of the model's structure.
    if weight_zero.constant is None or weight_zero.constant.any():
        totals = _sums_of_left(graph, node, x)
        sums = apply("subtract", sums, apply("multiply", totals, _along_result(graph, node, weight_zero)))
    centred = apply("dequantise", weight, weight_zero)
    borders: Borders = ()
    if node.operator == "conv":
        weight_sums, borders = _sums_inside(graph, node, centred)
    else:
        depth = len(weight.shape) - (1 if node.attributes["transposed"] else 2)
        weight_sums = _along_result(graph, node, apply("reduce_sum", centred, axes=(depth,), keep=True))
    x_zero = apply("reshape", x_zero, shape=()) if x_zero.size == 1 else x_zero
    shift, scale = apply("multiply", weight_sums, apply("negate", x_zero)), constant(node.name, 1, INT32)
    if node.output.dtype.is_float:
        scale = apply("multiply", left.inputs[2], _along_result(graph, node, right.inputs[2]))
        along = apply("reshape", scale, shape=(scale.size,)) if borders else scale
        shift = apply("multiply", apply("cast", shift, to="float32"), along)
    return apply("scale_shift", sums, scale, shift, borders=borders)


def _is_byte_by_byte(node: Node, left: Node, right: Node) -> bool:
    """Whether both sides are bytes whose scales and zero points do not vary along the reduction."""
    if any(side.inputs[0].dtype.bytes != 1 or side.inputs[0].shape != side.output.shape for side in (left, right)):
        return False
    first, second = (varying_axes(side.inputs[1:], side.output) for side in (left, right))
    if node.operator == "conv":
        return not first and second <= {0}
    depth = len(right.output.shape) - (1 if node.attributes["transposed"] else 2)
    return len(left.output.shape) - 1 not in first and depth not in second


def _sums_of_left(graph: Rewriter, node: Node, x: Value) -> Value:
    """Return the sum of the left side's bytes that each result of the product reads."""
    if node.operator == "conv" and node.attributes["groups"] == 1 and varies(*x.shape[2:]):
        # A convolution would have code for every size of its last tiles, which takes long to build.
        geometry = {key: node.attributes[key] for key in ("strides", "pads", "dilations")}
        return graph.apply("window_sums", x, name=node.name, window=node.inputs[1].shape[2:], **geometry)
    ones = graph.apply("expand", constant(node.name, 1, INT8), name=node.name, shape=_shape_of_ones(node))
    return graph.reapply(node, x, ones)


def _shape_of_ones(node: Node) -> tuple[int, ...]:
    """Return the shape of the all-ones weights whose product with the left side gives its sums."""
    shape = node.inputs[1].shape
    if node.operator == "conv":
        return (1 if node.attributes["groups"] == 1 else shape[0], *shape[1:])
    return (1, shape[-1]) if node.attributes["transposed"] else (shape[-2], 1)


def _along_result(graph: Rewriter, node: Node, value: Value) -> Value:
    """Reshape a value for each filter or column of the weights, so that it broadcasts against the result."""
    if value.size == 1:
        return graph.apply("reshape", value, shape=())
    if node.operator == "conv":
        return graph.apply("reshape", value, shape=(value.size, *(1,) * (len(node.output.shape) - 2)))
    if node.attributes["transposed"]:
        return graph.apply("reshape", value, shape=(*value.shape[:-2], 1, value.shape[-2]))
    return value


def _sums_inside(graph: Rewriter, node: Node, weight: Value) -> tuple[Value, Borders]:
    """Return each filter's sum over the taps that fall inside the input, and the borders, for `scale_shift`."""
    filters, _, *window = weight.shape
    axes = [_kinds_of_position(node, axis) for axis in range(len(window))]
    borders = tuple(border for border, _ in axes)
    if not any(map(any, borders)) and all(kinds.all() for _, kinds in axes):
        whole = graph.apply("reduce_sum", weight, axes=tuple(range(1, len(weight.shape))), keep=True)
        return _along_result(graph, node, whole), ()
    by_tap = graph.apply(
        "reshape", graph.apply("reduce_sum", weight, axes=(1,), keep=True), shape=(filters, prod(window))
    )
    inside = [
        np.prod(np.meshgrid(*rows, indexing="ij"), axis=0).ravel() for rows in product(*(kinds for _, kinds in axes))
    ]
    table = graph.apply("matmul", constant(node.name, inside, INT32), by_tap, transposed=True)
    return graph.apply("reshape", table, shape=(*(len(kinds) for _, kinds in axes), filters)), borders


def _kinds_of_position(node: Node, axis: int) -> tuple[Border, np.ndarray]:
    """Return the axis's border, and which taps are inside for each kind of position."""
    source, taps, result = (value.shape[2 + axis] for value in (*node.inputs, node.output))
    stride, dilation = (node.attributes[key][axis] for key in ("strides", "dilations"))
    pad, end = node.attributes["pads"][axis :: len(node.output.shape) - 2]
    offsets = np.arange(taps) * dilation
    span = int(offsets[-1]) + 1
    if varies(pad, end) or (varies(source) and end and (stride > 1 or pad + end >= fewest(result))):
        overhangs = product(range(most(pad) + 1), range(most(end) + 1))
        inside = [(offsets >= first) & (offsets < span - last) for first, last in overhangs]
        return (stride, pad, source + pad - span, most(end) + 1), np.array(inside)
    source = most(source)  # every size has the same kinds
    result = (source + pad + end - span) // stride + 1
    places = np.arange(result)[:, None] * stride + offsets - pad
    before, after = int((places[:, 0] < 0).sum()), int((places[:, -1] >= source).sum())
    if before + after >= result:
        before, after = result - 1, 0
    kept = places[[*range(before + 1), *range(result - after, result)]]
    return (before, after), (kept >= 0) & (kept < source)
