"""Folds constant factors and terms, one for each channel, into the weights and the bias of a product.

A division is never folded: the sign of the whole sum decides what a divisor of zero gives, and new weights may bring
one. A factor is folded unless it is huge or not finite, or would make a weight overflow or underflow.
"""

import numpy as np

from luthier.graph.nodes import Node, Value
from luthier.graph.operators.broadcasting import is_along_axis
from luthier.graph.passes.rewriting import MOST_SCALE, Rewriter, operand_orders


def fold_scales(graph: Rewriter, node: Node) -> Value | None:
    if node.operator not in ("add", "subtract", "multiply") or not node.output.dtype.is_float:
        return None
    for value, amount in operand_orders(node):
        product, bias = _biased_product(graph, value)
        if product is None or not _is_per_channel(amount, product):
            continue
        if node.operator in ("add", "subtract"):
            if bias is None and node.operator == "add":
                return None
            result = product.output
            bias = graph.apply("negate", amount, name=node.name) if bias is None else graph.reapply(node, bias, amount)
        else:
            data, weight = product.inputs[:2]
            if weight.constant is None or graph.uses[weight] > 1:  # shared weights are stored once
                return None
            if weight.dtype != amount.dtype:  # narrow weights would be widened, or rounded again
                return None
            column = _as_column(graph, product, amount)
            if not _stays_in_range(weight, column) or (bias and not _stays_in_range(bias, amount)):
                return None
            result = graph.reapply(product, data, graph.apply("multiply", weight, column, name=weight.name))
            bias = bias and graph.reapply(node, bias, amount)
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
    return is_along_axis(amount.shape, axis) and amount.size in (1, shape[axis])


def _as_column(graph: Rewriter, product: Node, amount: Value) -> Value:
    weight = product.inputs[1]
    inner_axes = len(weight.shape) - 1 if product.operator == "conv" else int(product.attributes["transposed"])
    return graph.apply("reshape", amount, shape=(amount.size, *(1,) * inner_axes))


def _stays_in_range(weight: Value, factor: Value) -> bool:
    """Whether sums of the scaled weights overflow and underflow only about where the scaled sums would."""
    assert weight.constant is not None and factor.constant is not None
    size = np.abs(factor.constant)
    with np.errstate(all="ignore"):
        scaled = np.abs(weight.constant) * size
    if not (size <= MOST_SCALE).all() or not np.isfinite(scaled).all():
        return False
    # Dead channels have tiny weights in any case, and only an extreme factor makes that much worse.
    shrinks = (size > 0) & (size < 1 / MOST_SCALE)
    return not (shrinks.any() and (shrinks & (scaled < np.finfo(scaled.dtype).tiny) & (weight.constant != 0)).any())
