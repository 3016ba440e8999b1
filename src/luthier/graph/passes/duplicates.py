"""Merges nodes that do the same to the same values. Learned constants are the same only if they are one object."""

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.rewriting import Rewriter, rewrite
from luthier.ir.types import INT64


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[object, Value] = {}
    # Each layer works out its positions and masks again. In other graphs those are constants, and weights files
    # that users have stored depend on the nodes that remain.
    has_positions = bool(graph.usual) or any(node.operator == "write_rows" for node in graph.nodes)

    def earlier(_: Rewriter, node: Node) -> Value | None:
        inputs = tuple(
            _identity(x) if node.output.formula or (has_positions and (x.size == 1 or x.dtype == INT64)) else x
            for x in node.inputs
        )
        key = (node.operator, inputs, node.bodies, tuple(sorted(node.attributes.items())))
        first = seen.setdefault(key, node.output)
        return None if first is node.output else first

    return rewrite(graph, earlier)


def _identity(source: Value) -> object:
    """Return a key to compare constants by. Integers and scalars are not learned, so they compare by content.

    That merges the masks that exporters write out again for each layer.
    """
    if source.constant is None or (source.dtype.is_float and source.size > 1):
        return source
    return source.shape, source.dtype, source.constant.tobytes()
