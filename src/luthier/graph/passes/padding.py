"""Folds padding with zeros into the convolution that follows it."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter


def fold_padding(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "conv":
        return None
    data, *weights = node.inputs
    lifting = graph.producer(data, "reshape")  # a 1-D convolution reads its input as one row
    padding = graph.producer(lifting.inputs[0] if lifting else data, "pad")
    if padding is None or padding.attributes["mode"] != "constant" or len(padding.inputs) > 1:
        return None
    (source,), pads = padding.inputs, padding.attributes["pads"]
    before, after = pads[: len(source.shape)], pads[len(source.shape) :]
    if any(before[:2] + after[:2]):
        return None
    added = before[2:] + after[2:]
    if lifting:
        padded = padding.output.shape
        if len(padded) != 3 or data.shape != (*padded[:2], 1, padded[2]):
            return None
        source = graph.reapply(lifting, source, shape=(*source.shape[:2], 1, source.shape[2]))
        added = (0, before[2], 0, after[2])
    total = tuple(own + more for own, more in zip(node.attributes["pads"], added, strict=True))
    return graph.reapply(node, source, *weights, pads=total)
