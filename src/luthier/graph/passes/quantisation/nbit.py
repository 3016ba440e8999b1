"""Lets products and gathers read n-bit weights as they are packed."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.types import FLOAT32


def keep_packed(graph: Rewriter, node: Node) -> Value | None:
    if node.operator not in ("gather", "matmul"):
        return None
    table, other = node.inputs if node.operator == "gather" else node.inputs[::-1]
    if (found := _source(graph, table)) is None:
        return None
    source, order = found
    encoding = dict(source.attributes)
    axis = order.index(encoding.pop("axis"))
    if node.operator == "gather":
        if order != sorted(order) and len(order) > 2:
            return None
        picked = graph.apply(
            "nbit_gather", other, *source.inputs, name=node.name, along=node.attributes["axis"], axis=axis, **encoding
        )
        return picked if table.dtype == FLOAT32 else graph.apply("cast", picked, name=node.name, to=table.dtype.name)
    if len(order) != 2 or axis != node.attributes["transposed"] or other.dtype != FLOAT32:
        return None  # the blocks do not run along the sum
    return graph.apply("nbit_matmul", other, *source.inputs, name=node.name, rounded=False, **encoding)


def _source(graph: Rewriter, value: Value) -> tuple[Node, list[int]] | None:
    """Return the dequantisation behind transposes and casts between floats, with its axis for each of the value's."""
    order = list(range(len(value.shape)))
    while (node := graph.producer(value, "cast", "transpose")) and value.dtype.is_float:
        if node.operator == "transpose":
            order = [node.attributes["order"][axis] for axis in order]
        value = node.inputs[0]
    node = graph.producer(value, "nbit_dequantise")
    return (node, order) if node else None
