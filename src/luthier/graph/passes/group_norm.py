"""Rids normalisations between convolutions of the views around them, so that they run in any layout."""

from math import prod

from luthier.graph.nodes import Node, Value
from luthier.graph.operators.views import differ_by_unit_axes
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import varies


def recognise_group_norm(graph: Rewriter, node: Node) -> Value | None:
    """Match a reshape to [images, groups, ...], a normalisation of each group, and the reshape back."""
    norm = graph.private_producer(node.inputs[0], "layer_norm") if node.operator == "reshape" else None
    if norm is None or norm.attributes["axis"] != 2 or not norm.attributes.get("centres", True):
        return None
    shape, grouped, grouping = node.output.shape, norm.output.shape, graph.producer(norm.inputs[0], "reshape")
    if grouping is None or len(shape) < 3 or grouping.inputs[0].shape[:2] != shape[:2] or grouped[0] != shape[0]:
        return None
    (x,), channels, groups = grouping.inputs, shape[1], grouped[1]
    if len(grouped) < 3 or varies(channels, groups) or channels % groups:
        return None
    if groups == channels and differ_by_unit_axes(grouped, shape):  # an instance normalisation of a single row
        return None
    members, parameters = channels // groups, []
    for value in norm.inputs[1:]:
        own = (1,) * (len(grouped) - len(value.shape)) + value.shape
        if own[0] != 1 or prod(own[3:]) != 1 or own[2] not in (1, members):
            return None
        table = graph.apply("reshape", value, name=value.name, shape=own[1:3])
        table = graph.apply("expand", table, name=value.name, shape=(groups, members))
        parameters.append(graph.apply("reshape", table, name=value.name, shape=(channels, *(1,) * (len(shape) - 2))))
    x = x if x.shape == shape else graph.reapply(grouping, x, shape=shape)
    return graph.apply("group_norm", x, *parameters, name=norm.name, groups=groups, epsilon=norm.attributes["epsilon"])


def transpose_last(graph: Rewriter, node: Node) -> Value | None:
    """Move element-wise work before a transpose that parts it from a normalisation, which then takes it."""
    if node.kind != "elementwise" or not node.output.dtype.is_float or node.operator == "dequantise":
        return None
    data = [value for value in node.inputs if value.constant is None]
    transposes = {value: found for value in data if (found := graph.producer(value, "transpose"))}
    orders = {transpose.attributes["order"] for transpose in transposes.values()}
    if len(orders) != 1 or not all(value in transposes and value.shape == node.output.shape for value in data):
        return None
    if not all(_is_normalised(graph, transpose.inputs[0]) for transpose in transposes.values()):
        return None
    (order,) = orders

    def moved(value: Value) -> Value:
        if value in transposes:
            return transposes[value].inputs[0]
        return graph.transposed(value, tuple(map(order.index, range(len(order))))) if value.shape else value

    return graph.apply("transpose", graph.reapply(node, *map(moved, node.inputs)), name=node.name, order=order)


def _is_normalised(graph: Rewriter, value: Value) -> bool:
    """Whether the value is a normalisation's result, or follows from one by element-wise work."""
    node = graph.producers.get(value)
    while node and node.kind == "elementwise":
        node = graph.producers.get(next((x for x in node.inputs if x.constant is None), node.inputs[0]))
    return node is not None and node.operator in ("layer_norm", "group_norm")
