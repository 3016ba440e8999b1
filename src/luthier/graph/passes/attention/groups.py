"""Finds grouped heads that a model spells out, by repeating its keys and values."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import varies


def share_keys(graph: Rewriter, node: Node) -> Value | None:
    """Let attention read the keys and values that a model repeats for each head of a group."""
    if node.operator != "attention":
        return None
    query, key, value, *others = node.inputs
    key, value = _unrepeated(graph, key), _unrepeated(graph, value)
    if key is node.inputs[1] or key.shape[:-1] != value.shape[:-1]:
        return None
    return graph.reapply(node, query, key, value, *others)


def _unrepeated(graph: Rewriter, x: Value) -> Value:
    """Undo a repetition of each head, which is an expansion of the axis before the tokens, and return `x` if none."""
    merging = graph.producer(x, "reshape")
    expansion = graph.producer(merging.inputs[0] if merging else x, "expand")
    if expansion is None or min(len(x.shape), len(expansion.output.shape)) < 3:
        return x
    source, (*outer, repeats, tokens, depth), heads = expansion.inputs[0], expansion.output.shape, x.shape[-3]
    aligned = (1,) * (len(outer) + 3 - len(source.shape)) + source.shape
    if aligned != (*outer, 1, tokens, depth) or x.shape[-2:] != (tokens, depth):
        return x
    if varies(heads, repeats) or heads % repeats:
        return x
    return graph.apply("reshape", source, name=expansion.name, shape=(*x.shape[:-3], heads // repeats, tokens, depth))
