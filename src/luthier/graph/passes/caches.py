"""Recognises PyTorch's `index_copy` into state: a scatter of rows, between a transpose and its inverse."""

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.rewriting import Rewriter, rewrite


def recognise_row_writes(graph: Graph) -> Graph:
    olds = {new: old for old, new in graph.state_values}

    def written(rewriter: Rewriter, node: Node) -> Value | None:
        if node.operator != "transpose" or node.output not in olds:
            return None
        chain = [node]
        for operator in ("reshape", "scatter", "reshape", "transpose"):
            if (earlier := rewriter.private_producer(chain[-1].inputs[0], operator)) is None:
                return None
            chain.append(earlier)
        scatter, first = chain[2], chain[-1]
        (cache,), (matrix, places, updates), shape = first.inputs, scatter.inputs, first.output.shape
        order, back = first.attributes["order"], node.attributes["order"]
        is_undone = node.inputs[0].shape == shape and [order[axis] for axis in back] == sorted(order)
        if cache is not olds[node.output] or scatter.attributes["reducer"] or not is_undone:
            return None
        if matrix.shape[0] != shape[0]:  # the indices pick parts of rows
            return None
        message = "an index is out of range"
        places = rewriter.apply("checked", places, name=scatter.name, extent=shape[0], message=message)
        rows = rewriter.reapply(node, rewriter.reapply(chain[1], updates, shape=(places.size, *shape[1:])))
        attributes = {"axis": order[0], "length": shape[0], "mode": "listed"}
        return rewriter.apply("write_rows", cache, rows, places, name=scatter.name, **attributes)

    return rewrite(graph, written) if olds else graph
