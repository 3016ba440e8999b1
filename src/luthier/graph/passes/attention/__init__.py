"""Recognises softmax(scale * query @ key + mask) @ value, with the scale on the scores or on their factors."""

from collections.abc import Iterator

from luthier.graph.builder import constant
from luthier.graph.nodes import Node, Value
from luthier.graph.operators.attention import HIDDEN
from luthier.graph.passes.attention.halves import unrounded
from luthier.graph.passes.rewriting import Rewriter, scalar, scaling
from luthier.ir.extents import fewest, varies
from luthier.ir.tensors import Shape


def recognise_attention(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "matmul" or node.inputs[1].dtype != node.output.dtype:
        return None
    weights = unrounded(graph, node.inputs[0], node.inputs[1])
    clearing = _clearing(graph, weights)
    if clearing is None:
        return _attention(graph, node, graph.private_producer(weights, "softmax"))
    weights = clearing.inputs[2]
    return _attention(graph, node, graph.producer(weights, "softmax") if graph.uses[weights] == 2 else None, "nan")


def _clearing(graph: Rewriter, value: Value) -> Node | None:
    """Match where(is_nan(x), 0, x), with which PyTorch zeroes the rows that a mask hides entirely."""
    choice = graph.private_producer(value, "where")
    test = choice and graph.private_producer(choice.inputs[0], "is_nan")
    return choice if choice and test and test.inputs == choice.inputs[2:] and scalar(choice.inputs[1]) == 0 else None


def _attention(graph: Rewriter, node: Node, softmax: Node | None, clears: str = "") -> Value | None:
    if softmax is None or softmax.attributes["axis"] != len(softmax.output.shape) - 1:
        return None
    logits = unrounded(graph, softmax.inputs[0], node.inputs[1])
    if fewest(logits.shape[-1]) == 0 and logits.shape[-1] != logits.shape[-2]:  # with no keys, the result is zero
        return None
    for scores, masking in _unmasked(graph, logits):
        (products, scale), softcap = _unscaled(graph, scores), 0.0
        if capping := graph.private_producer(products, "tanh"):
            softcap, (products, inner) = scale, _unscaled(graph, capping.inputs[0])
            scale *= inner
        product = graph.private_producer(products, "matmul")
        if product is None or scores.shape != logits.shape or product.inputs[1].dtype != logits.dtype:
            continue
        if not _are_heads(*(operand.shape[:-2] for operand in (*product.inputs, node.inputs[1]))):
            continue
        (query, query_scale), (key, key_scale) = (_unscaled(graph, operand) for operand in product.inputs)
        key = key if product.attributes["transposed"] else _swapped(graph, key, product.name)
        value = _swapped(graph, node.inputs[1], node.name) if node.attributes["transposed"] else node.inputs[1]
        scale *= query_scale * key_scale
        masks = [_mask(graph, masking)] if masking else []
        used = {name: setting for name, setting in (("softcap", softcap), ("clears", clears)) if setting}
        return graph.apply("attention", query, key, value, *masks, name=product.name, scale=scale, **used)
    return None


def _are_heads(query: Shape, key: Shape, value: Shape) -> bool:
    """Whether these leading axes are alike, or one head of keys and values serves all."""
    return key == value and (key == query or (key == (*query[:-1], 1) and len(query) > 0 and not varies(query[-1])))


# The nodes that mask scores, in order, each with the number of the input that they come in by.
_Masking = tuple[tuple[Node, int], ...]


def _unmasked(graph: Rewriter, logits: Value, later: _Masking = ()) -> Iterator[tuple[Value, _Masking]]:
    """Yield each way to read the logits as scores with one addition at most, and choices that hide some of them."""
    yield logits, later
    node = graph.private_producer(logits, "add", "where")
    if node is None:
        return
    if node.operator == "where":
        ways = [number for number in (1, 2) if _hides(node.inputs[3 - number])]
    else:
        ways = [] if any(other.operator == "add" for other, _ in later) else [0, 1]
    for number in ways:
        yield from _unmasked(graph, node.inputs[number], ((node, number), *later))


def _hides(value: Value) -> bool:
    return value.constant is not None and value.size == 1 and float(value.constant.item()) <= HIDDEN


def _mask(graph: Rewriter, masking: _Masking) -> Value:
    """Return what these nodes make of scores of zero."""
    first, _ = masking[0]
    mask = zero = constant(first.name, 0, first.output.dtype)
    for node, number in masking:
        if node.operator == "add" and mask is zero:
            mask = node.inputs[1 - number]
        else:
            mask = graph.reapply(node, *node.inputs[:number], mask, *node.inputs[number + 1 :])
    return mask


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
    # PyTorch's exporter swaps the keys' axes with their batch and heads merged.
    splitting = graph.producer(value, "reshape")
    swap = splitting and graph.producer(splitting.inputs[0], "transpose")
    if swap and swap.attributes["order"] == (0, 2, 1) and swap.output.shape[-2:] == value.shape[-2:]:
        return graph.apply("reshape", swap.inputs[0], name=name, shape=(*value.shape[:-2], *value.shape[:-3:-1]))
    rank = len(value.shape)
    return graph.apply("transpose", value, name=name, order=(*range(rank - 2), rank - 1, rank - 2))
