"""Moves transposes to channels-last downstream, until they meet the ones that undo them.

Exports from TensorFlow put a pair around every convolution, which would keep its bias and activation from fusing.
"""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter
from luthier.graph.passes.views import merge_views


def cancel_transposes(graph: Rewriter, node: Node) -> Value | None:
    rank = len(node.output.shape)
    if rank < 4 or not (node.kind in ("elementwise", "concat") or node.operator == "pad"):
        return merge_views(graph, node)
    order, back = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))

    def is_moved(value: Value) -> bool:
        transpose = graph.producer(value, "transpose")
        return transpose is not None and transpose.attributes["order"] == order

    def is_free_to_move(value: Value) -> bool:
        return value.constant is not None or sum(extent != 1 for extent in value.shape) <= 1

    others = [value for value in node.inputs if not is_moved(value)]
    if len(others) == len(node.inputs) or not all(map(is_free_to_move, others)):
        return None

    def channels_first(value: Value) -> Value:
        if is_moved(value):
            return graph.producers[value].inputs[0]
        return graph.transposed(value, back) if value.shape else value

    changes: dict[str, object] = {}
    if node.kind == "concat":
        changes["axis"] = order[node.attributes["axis"]]
    elif node.operator == "pad":
        changes["pads"] = tuple(node.attributes["pads"][side + axis] for side in (0, rank) for axis in back)
    result = graph.reapply(node, *map(channels_first, node.inputs), **changes)
    return graph.apply("transpose", result, name=node.name, order=order)
