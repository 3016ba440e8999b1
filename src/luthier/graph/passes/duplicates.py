"""Merges nodes that do the same to the same values. Constants are the same only if they are one object."""

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.rewriting import Rewriter, rewrite


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[object, Value] = {}

    def earlier(_: Rewriter, node: Node) -> Value | None:
        key = (node.operator, node.inputs, node.bodies, tuple(sorted(node.attributes.items())))
        first = seen.setdefault(key, node.output)
        return None if first is node.output else first

    return rewrite(graph, earlier)
