"""Moves an average pool ahead of a pointwise convolution, which then has fewer pixels to compute.

Both are linear, one over pixels and the other over channels. A bias or a residual may lie between them.
"""

from math import prod

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter, operand_orders
from luthier.ir.types import FLOAT32

_MOST_SUMS = 2  # a bias and a residual


def pool_first(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "average_pool" or node.output.dtype != FLOAT32:
        return None
    if any(node.attributes["pads"]) or prod(node.attributes["strides"]) == 1:  # padding would dilute a bias
        return None
    return _pooled(graph, node, node.inputs[0], _MOST_SUMS)


def _pooled(graph: Rewriter, pool: Node, value: Value, sums: int) -> Value | None:
    """Return the pooled value, if a pointwise convolution is among its terms."""
    if (conv := graph.private_producer(value, "conv")) and _is_pointwise(conv):
        return graph.reapply(conv, graph.reapply(pool, conv.inputs[0]), *conv.inputs[1:])
    addition = graph.private_producer(value, "add") if sums else None
    if addition is None:
        return None
    for term, other in operand_orders(addition):
        is_bias = all(extent == 1 for extent in other.shape[2 - len(value.shape) :])
        if term.shape != value.shape or not (is_bias or other.shape == value.shape):
            continue
        if pooled := _pooled(graph, pool, term, sums - 1):
            return graph.reapply(addition, pooled, other if is_bias else graph.reapply(pool, other))
    return None


def _is_pointwise(conv: Node) -> bool:
    is_dense = all(extent == 1 for extent in (*conv.inputs[1].shape[2:], *conv.attributes["strides"]))
    return is_dense and not any(conv.attributes["pads"]) and conv.inputs[0].dtype == FLOAT32
