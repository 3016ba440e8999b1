"""Recognises a layer normalisation or an RMS normalisation that was exported as means and arithmetic."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter, operand_orders, scalar


def recognise_layer_norm(graph: Rewriter, node: Node) -> Value | None:
    if node.operator not in ("add", "multiply", "divide"):
        return None
    for first, second in operand_orders(node):
        if node.operator == "divide":
            return _normalisation(graph, node, first, second)
        divisor = _inverted(graph, second) if node.operator == "multiply" else None
        if divisor and (found := _normalisation(graph, node, first, divisor)):
            return found
        norm = graph.private_producer(first, "layer_norm")
        # The scale comes first, and then the bias.
        if norm and second.constant is not None and len(norm.inputs) == (1 if node.operator == "multiply" else 2):
            return graph.reapply(norm, *norm.inputs, second) if first.shape == node.output.shape else None
    return None


def _inverted(graph: Rewriter, value: Value) -> Value | None:
    """Return x, if the value is 1 / x."""
    node = graph.producer(value, "reciprocal", "divide")
    return node.inputs[-1] if node and (node.operator == "reciprocal" or scalar(node.inputs[0]) == 1) else None


def _normalisation(graph: Rewriter, node: Node, y: Value, deviation: Value) -> Value | None:
    """Match y / sqrt(mean(y ** 2) + epsilon) over the last axes, where y may be x - mean(x)."""
    root = graph.producer(deviation, "sqrt")
    if root is None or (addition := graph.producer(root.inputs[0], "add")) is None:
        return None
    for term, small in operand_orders(addition):
        variance, epsilon = graph.producer(term, "reduce_mean"), scalar(small)
        if variance is None or epsilon is None or not variance.attributes["keep"]:
            continue
        square, axis = graph.producer(variance.inputs[0], "multiply"), len(y.shape) - len(variance.attributes["axes"])
        if square is None or square.inputs != (y, y) or variance.attributes["axes"] != tuple(range(axis, len(y.shape))):
            continue
        difference = graph.producer(y, "subtract")
        mean = graph.producer(difference.inputs[1], "reduce_mean") if difference else None
        if difference and mean and mean.inputs == difference.inputs[:1] and mean.attributes == variance.attributes:
            return graph.apply("layer_norm", mean.inputs[0], name=node.name, axis=axis, epsilon=epsilon)
        return graph.apply("layer_norm", y, name=node.name, axis=axis, epsilon=epsilon, centres=False)
    return None
