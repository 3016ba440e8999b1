"""Keeps element-wise work next to a 1-D convolution, which runs as a 2-D one over a single row."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter


def keep_rows(graph: Rewriter, node: Node) -> Value | None:
    """Move the reshape from [N, C, 1, W] to [N, C, W] to after the node."""
    shape = node.output.shape
    if not (node.kind == "elementwise" or node.sums_channels) or len(shape) != 3:
        return None
    reshapes = [graph.producer(value, "reshape") for value in node.inputs]
    whole = node.inputs[0].shape if node.sums_channels else shape
    if not any(reshape and reshape.inputs[0].shape == (*whole[:2], 1, whole[2]) for reshape in reshapes):
        return None
    # Work that waits for the convolution's own mean cannot join it, and must stay recognisable as a normalisation.
    if any((mean := graph.producer(value, "reduce_mean")) and mean.inputs[0] in node.inputs for value in node.inputs):
        return None

    def as_row(value: Value) -> Value:
        if value.size == 1:
            return value
        return graph.apply("reshape", value, name=node.name, shape=(*value.shape[:-1], 1, value.shape[-1]))

    return graph.apply("reshape", graph.reapply(node, *map(as_row, node.inputs)), name=node.name, shape=shape)
