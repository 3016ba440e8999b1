"""Recognises softmax(scale * query @ key + mask) @ value, with the scale on the scores or on their factors."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter, operand_orders, scalar, scaling
from luthier.ir.extents import fewest


def recognise_attention(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "matmul" or node.inputs[1].dtype != node.output.dtype:
        return None
    clearing = _clearing(graph, node.inputs[0])
    if clearing is None:
        return _attention(graph, node, graph.private_producer(node.inputs[0], "softmax"))
    _, zero, weights = clearing.inputs
    result = _attention(graph, node, graph.producer(weights, "softmax") if graph.uses[weights] == 2 else None)
    if result is None:
        return None
    # A row of weights that is NaN makes a row of the result NaN, so it can be replaced there instead, by what weights
    # of zero give. That is NaN in a column of values that are not all finite, which is the only other cause of one.
    value, name = graph.producers[result].inputs[2], clearing.name
    terms = graph.apply("multiply", value, zero, name=name)
    cleared = graph.apply("reduce_sum", terms, name=name, axes=(len(value.shape) - 2,), keep=True)
    return graph.reapply(clearing, graph.apply("is_nan", result, name=name), cleared, result)


def _clearing(graph: Rewriter, value: Value) -> Node | None:
    """Match where(is_nan(x), 0, x), with which PyTorch zeroes the rows that a mask hides entirely."""
    choice = graph.private_producer(value, "where")
    test = choice and graph.private_producer(choice.inputs[0], "is_nan")
    return choice if choice and test and test.inputs == choice.inputs[2:] and scalar(choice.inputs[1]) == 0 else None


def _attention(graph: Rewriter, node: Node, softmax: Node | None) -> Value | None:
    if softmax is None or softmax.attributes["axis"] != len(softmax.output.shape) - 1:
        return None
    logits = softmax.inputs[0]
    addition = graph.private_producer(logits, "add")
    for scores, *mask in operand_orders(addition) if addition else [(logits,)]:
        products, scale = _unscaled(graph, scores)
        product = graph.private_producer(products, "matmul")
        if product is None or scores.shape != logits.shape or product.inputs[1].dtype != logits.dtype:
            continue
        if len({operand.shape[:-2] for operand in (*product.inputs, node.inputs[1])}) > 1:
            continue
        if fewest(logits.shape[-1]) == 0 and logits.shape[-1] != logits.shape[-2]:  # with no keys, the result is zero
            continue
        (query, query_scale), (key, key_scale) = (_unscaled(graph, operand) for operand in product.inputs)
        key = key if product.attributes["transposed"] else _swapped(graph, key, product.name)
        value = _swapped(graph, node.inputs[1], node.name) if node.attributes["transposed"] else node.inputs[1]
        scale *= query_scale * key_scale
        return graph.apply("attention", query, key, value, *mask, name=product.name, scale=scale)
    return None


def _unscaled(graph: Rewriter, value: Value) -> tuple[Value, float]:
    """Strip the scalar factors from a value, looking through views. Return the bare value and their product."""
    node = graph.private_producer(value, "multiply", "divide", "transpose", "reshape")
    if scaled := scaling(node):
        inner, scale = _unscaled(graph, scaled[0])
        return inner, scale * scaled[1]
    if node is not None and node.kind == "view":
        inner, scale = _unscaled(graph, node.inputs[0])
        if inner is not node.inputs[0]:
            return graph.reapply(node, inner), scale
    return value, 1.0


def _swapped(graph: Rewriter, value: Value, name: str) -> Value:
    rank = len(value.shape)
    return graph.apply("transpose", value, name=name, order=(*range(rank - 2), rank - 1, rank - 2))
