"""Lets attention read keys and values in the 16 bits that a cache holds them in."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.types import BFLOAT16, FLOAT16, FLOAT32


def read_halves(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "attention":
        return None
    query, key, value, *others = node.inputs
    inputs = (query, unwidened(graph, key) or key, unwidened(graph, value) or value, *others)
    return None if inputs == node.inputs else graph.reapply(node, *inputs)


def unwidened(graph: Rewriter, value: Value) -> Value | None:
    """Return the value as the 16-bit floats that it was widened from, if it was."""
    node = graph.producer(value, "cast", "expand", "reshape", "slice", "transpose")
    if node is None or value.dtype != FLOAT32:
        return None
    if node.operator == "cast":
        return node.inputs[0] if node.inputs[0].dtype in (FLOAT16, BFLOAT16) else None
    source = unwidened(graph, node.inputs[0])
    return source and graph.reapply(node, source)


def unrounded(graph: Rewriter, value: Value, values: Value) -> Value:
    """Undo a rounding to the 16 bits that attention's values are in. PyTorch writes such casts around softmax."""
    widening = graph.private_producer(value, "cast")
    rounding = widening and graph.private_producer(widening.inputs[0], "cast")
    if rounding is None or rounding.inputs[0].dtype != value.dtype:
        return value
    stored = unwidened(graph, values)
    return rounding.inputs[0] if stored and stored.dtype == rounding.output.dtype else value
