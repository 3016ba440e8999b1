"""Keeps weights in the 8 or 16 bits that they came in, for the products and look-ups that read them.

The importer leaves the node that widens such a weight unfolded. What these rules do not take is folded afterwards.
"""

from collections.abc import Sequence

from luthier.graph.nodes import Node, Value
from luthier.graph.operators.products import PRODUCTS
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.types import FLOAT32


def widens_weights(node: Node) -> bool:
    """Whether the node turns a stored tensor of 8 or 16 bits into float32."""
    if node.operator not in ("cast", "dequantise") or any(value.constant is None for value in node.inputs):
        return False
    stored = node.inputs[0]
    is_narrow = stored.dtype.bytes == (2 if node.operator == "cast" else 1)
    return is_narrow and (node.output.dtype, node.output.shape) == (FLOAT32, stored.shape)


def _widening(graph: Rewriter, value: Value) -> Node | None:
    node = graph.producers.get(value)
    return node if node and widens_weights(node) else None


def share_transposed(graph: Rewriter, node: Node) -> Value | None:
    """Let a product read a shared matrix in place of its transpose, so that tied embeddings are stored once."""
    transpose = graph.producer(node.inputs[1], "transpose") if node.operator == "matmul" else None
    if transpose is None or transpose.attributes["order"] != (1, 0):
        return None
    (matrix,) = transpose.inputs
    if graph.uses[matrix] < 2 or not _widening(graph, matrix):
        return None
    return graph.reapply(node, node.inputs[0], matrix, transposed=not node.attributes["transposed"])


def widen_late(graph: Rewriter, node: Node) -> Value | None:
    """Move the widening of a weight past views, pads, concatenations and look-ups, and into products."""
    if node.operator == "matmul" or (node.operator == "conv" and len(node.output.shape) == 4):
        widening = _widening(graph, node.inputs[1])
        return _narrow_product(graph, node, widening) if widening else None
    if node.operator in PRODUCTS:  # the others keep only 16-bit weights small
        return _halves_product(graph, node)
    if node.kind == "view" or node.operator == "gather":
        widening = _widening(graph, node.inputs[0])
        return _narrow_pick(graph, node, widening) if widening else None
    return _narrow_join(graph, node) if node.operator in ("concat", "pad") else None


def _halves_product(graph: Rewriter, node: Node) -> Value | None:
    """Return the product with its 16-bit weights as they are stored. A convolution's image stays float32."""
    first = int(node.operator != "einsum")
    inputs = (*node.inputs[:first], *(_stored_halves(graph, value) or value for value in node.inputs[first:]))
    is_mixed = inputs != node.inputs and any(value.dtype == FLOAT32 for value in inputs)
    return graph.reapply(node, *inputs) if is_mixed else None


def _stored_halves(graph: Rewriter, value: Value) -> Value | None:
    widening = _widening(graph, value)
    return widening.inputs[0] if widening and widening.operator == "cast" else None


def _narrow_join(graph: Rewriter, node: Node) -> Value | None:
    """Return the widening of the joined or padded weights, if all are 16-bit floats of one type."""
    stored = [halves for value in node.inputs if (halves := _stored_halves(graph, value))]
    if len(stored) < len(node.inputs) or len({value.dtype for value in stored}) > 1:
        return None
    return graph.unfolded("cast", graph.reapply(node, *stored), name=node.name, to=FLOAT32.name)


def _narrow_product(graph: Rewriter, node: Node, widening: Node) -> Value | None:
    """Return the product with the stored weights. It subtracts their zero points, and its result takes their scales."""
    data, (stored, *parameters) = node.inputs[0], widening.inputs
    if not parameters:
        return graph.reapply(node, data, stored)
    is_conv = node.operator == "conv"
    axis = 0 if is_conv else len(stored.shape) - 1 - node.attributes["transposed"]
    if varying_axes(parameters, stored) - {axis}:
        return None
    zero, scale = (graph.apply("reshape", value, name=value.name, shape=(value.size,)) for value in parameters)
    zeros = []
    # Whether weights are symmetric is a setting of the quantiser, and so part of the model's structure.
    if zero.constant is not None and zero.constant.any():
        zero = graph.apply("cast", zero, name=zero.name, to=stored.dtype.name)
        zeros = [graph.apply("expand", zero, name=zero.name, shape=(stored.shape[axis],))]
    scale = graph.apply("reshape", scale, name=scale.name, shape=(scale.size, *(1, 1) * is_conv))
    return graph.apply("multiply", graph.reapply(node, data, stored, *zeros), scale, name=node.name)


def _narrow_pick(graph: Rewriter, node: Node, widening: Node) -> Value | None:
    """Return the widening of the elements that a view or a look-up picks from the stored weights."""
    stored, *parameters = widening.inputs
    varying = varying_axes(parameters, stored)
    if varying and (node.operator != "gather" or len(varying) > 1):
        return None

    def picked(parameter: Value) -> Value:
        if parameter.size == 1:
            return graph.apply("reshape", parameter, name=parameter.name, shape=())
        (own,), axis = varying, node.attributes["axis"]
        after = len(stored.shape) - 1 - own + (own < axis) * (len(node.inputs[1].shape) - 1)
        line = graph.apply("reshape", parameter, name=parameter.name, shape=(parameter.size, *(1,) * after))
        return graph.reapply(node, line, node.inputs[1], axis=0) if own == axis else line

    inputs = (graph.reapply(node, stored, *node.inputs[1:]), *map(picked, parameters))
    return graph.unfolded(widening.operator, *inputs, name=widening.name, **widening.attributes)


def varying_axes(parameters: Sequence[Value], whole: Value) -> set[int]:
    """Return the axes of a quantised tensor along which its scale or its zero point varies."""
    rank = len(whole.shape)
    return {axis for x in parameters for axis, extent in enumerate(x.shape, rank - len(x.shape)) if extent != 1}
