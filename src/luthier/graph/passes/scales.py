"""Folds constant factors and terms, one for each channel, into the weights and the bias of a product."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter, operand_orders


def fold_scales(graph: Rewriter, node: Node) -> Value | None:
    if node.operator not in ("add", "subtract", "multiply", "divide") or not node.output.dtype.is_float:
        return None
    for value, amount in operand_orders(node):
        product, bias = _biased_product(graph, value)
        if product is None or not _is_per_channel(amount, product):
            continue
        if node.operator in ("add", "subtract"):
            if bias is None and node.operator == "add":
                return None
            result = product.output
            bias = graph.apply("negate", amount, name=node.name) if bias is None else graph.again(node, bias, amount)
        else:
            data, weight = product.inputs
            if weight.constant is None or graph.uses[weight] > 1:  # shared weights are stored once
                return None
            result = graph.again(product, data, _scaled_weight(graph, node, product, amount))
            bias = bias and graph.again(node, bias, amount)
        return result if bias is None else graph.apply("add", result, bias, name=node.name)
    return None


def _biased_product(graph: Rewriter, value: Value) -> tuple[Node | None, Value | None]:
    if addition := graph.private_producer(value, "add"):
        for term, bias in operand_orders(addition):
            product = graph.private_producer(term, "conv", "matmul")
            if product is not None and _is_per_channel(bias, product):
                return product, bias
    return graph.private_producer(value, "conv", "matmul"), None


def _is_per_channel(amount: Value, product: Node) -> bool:
    shape = product.output.shape
    if amount.constant is None or len(amount.shape) > len(shape):
        return False
    axis = (1 if product.operator == "conv" else len(shape) - 1) - len(shape)
    return amount.size == 1 or (len(amount.shape) >= -axis and amount.size == amount.shape[axis] == shape[axis])


def _scaled_weight(graph: Rewriter, node: Node, product: Node, amount: Value) -> Value:
    weight = product.inputs[1]
    inner_axes = len(weight.shape) - 1 if product.operator == "conv" else int(product.attributes["transposed"])
    column = graph.apply("reshape", amount, shape=(amount.size, *(1,) * inner_axes))
    return graph.apply(node.operator, weight, column, name=weight.name)
