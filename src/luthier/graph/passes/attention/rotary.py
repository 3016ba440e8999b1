"""Rewrites the exchange of halves in a rotary embedding as a view, so that the whole rotation fuses into one kernel."""

import numpy as np

from luthier.graph.builder import constant
from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import varies


def exchange_halves(graph: Rewriter, node: Node) -> Value | None:
    """Match concat(-x[..., half:], x[..., :half])."""
    *outer, depth = shape = node.output.shape or (0,)
    if node.operator != "concat" or len(node.inputs) != 2 or varies(depth) or not node.output.dtype.is_float:
        return None
    negation, half = graph.private_producer(node.inputs[0], "negate"), depth // 2
    upper = _sliced_from(graph, negation.inputs[0], half, half) if negation else None
    if upper is None or upper.shape != shape or upper is not _sliced_from(graph, node.inputs[1], 0, half):
        return None
    name, zeros, ones, halves = node.name, (0,) * len(outer), (1,) * len(outer), (*outer, 2, half)
    x = graph.apply("reshape", upper, name=name, shape=halves)
    x = graph.apply("slice", x, name=name, starts=(*zeros, 1, 0), steps=(*ones, -1, 1), shape=halves)
    signs = constant(name, np.repeat([-1, 1], half), node.output.dtype)
    return graph.apply("multiply", graph.apply("reshape", x, name=name, shape=shape), signs, name=name)


def _sliced_from(graph: Rewriter, value: Value, start: int, count: int) -> Value | None:
    """Return x if the value is x[..., start : start + count]."""
    node = graph.producer(value, "slice")
    if node is None or set(node.attributes["steps"]) != {1} or value.shape != (*node.inputs[0].shape[:-1], count):
        return None
    return node.inputs[0] if node.attributes["starts"][-1] == start else None
