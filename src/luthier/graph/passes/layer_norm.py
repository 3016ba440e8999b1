"""Recognises a layer normalisation or an RMS normalisation that was exported as means and arithmetic."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter, operand_orders, scalar


def recognise_layer_norm(graph: Rewriter, node: Node) -> Value | None:
    if node.operator not in ("add", "multiply", "divide"):
        return None
    for first, second in operand_orders(node):
        if node.operator == "divide":
            return _normalisation(graph, node, first, second) or _scaled_first(graph, node, first, second)
        divisor = _inverted(graph, second) if node.operator == "multiply" else None
        if divisor and (found := _normalisation(graph, node, first, divisor)):
            return found
        norm = graph.private_producer(first, "layer_norm")
        # The scale comes first, and then the bias.
        if norm and second.constant is not None and len(norm.inputs) == (1 if node.operator == "multiply" else 2):
            return graph.reapply(norm, *norm.inputs, second) if first.shape == node.output.shape else None
    return None


def drop_expansions(graph: Rewriter, node: Node) -> Value | None:
    """Divide by each pixel's norm itself. PyTorch first expands it over the channels, which would store it so."""
    expansion = graph.producer(node.inputs[1], "expand") if node.operator == "divide" else None
    shape = node.inputs[0].shape
    if expansion is None or len(shape) < 3 or expansion.inputs[0].shape != (shape[0], 1, *shape[2:]):
        return None
    return graph.reapply(node, node.inputs[0], expansion.inputs[0])


def _scaled_first(graph: Rewriter, node: Node, scaled: Value, deviation: Value) -> Value | None:
    """Match scale * y / deviation, where the product comes first."""
    product = graph.private_producer(scaled, "multiply")
    for y, scale in operand_orders(product) if product else ():
        is_scale = scale.constant is not None and y.shape == scaled.shape
        if is_scale and (found := _normalisation(graph, node, y, deviation)):
            return graph.reapply(graph.producers[found], *graph.producers[found].inputs, scale)
    return None


def _mean(graph: Rewriter, value: Value) -> tuple[Value, tuple[int, ...]]:
    """Return what the value is the mean of, and over which axes. It may have been taken an axis at a time."""
    axes: set[int] = set()
    while (node := graph.producer(value, "reduce_mean")) and node.attributes["keep"]:
        value, axes = node.inputs[0], axes | set(node.attributes["axes"])
    return value, tuple(sorted(axes))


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
        (squares, axes), epsilon = _mean(graph, term), scalar(small)
        if not axes or epsilon is None:
            continue
        square, axis = graph.producer(squares, "multiply"), len(y.shape) - len(axes)
        if square is None or square.inputs != (y, y) or axes != tuple(range(axis, len(y.shape))):
            continue
        difference = graph.producer(y, "subtract")
        if difference and _mean(graph, difference.inputs[1]) == (difference.inputs[0], axes):
            return graph.apply("layer_norm", difference.inputs[0], name=node.name, axis=axis, epsilon=epsilon)
        return graph.apply("layer_norm", y, name=node.name, axis=axis, epsilon=epsilon, centres=False)
    return None
