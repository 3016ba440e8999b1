"""Finds rotary embeddings: x * cosines + turned(x) * sines, where a quarter turn takes each pair (a, b) to (-b, a)."""

from dataclasses import dataclass, replace

import numpy as np

from luthier.graph.builder import constant
from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter, operand_orders
from luthier.ir.extents import varies
from luthier.ir.tensors import Shape


@dataclass(frozen=True)
class _Rotation:
    source: Value
    tables: tuple[Value, ...]  # the cosines and the sines
    form: str


def rotate_queries(graph: Rewriter, node: Node) -> Value | None:
    """Let attention rotate its own queries."""
    if node.operator != "attention" or "rotary" in node.attributes:
        return None
    if (rotation := _rotation(graph, node.inputs[0])) is None:
        return None
    return graph.reapply(node, rotation.source, *node.inputs[1:], *rotation.tables, rotary=rotation.form)


def turn_by_view(graph: Rewriter, node: Node) -> Value | None:
    """Rewrite a quarter turn as a view and signs, so that the whole rotation fuses into one kernel."""
    if (turn := _quarter_turn(graph, node)) is None:
        return None
    (x, form), name, (*outer, depth) = turn, node.name, node.output.shape
    pairs, starts, steps = (
        ((depth // 2, 2), (0, 1), (1, -1)) if form == "interleaved" else ((2, depth // 2), (1, 0), (-1, 1))
    )
    signs = np.tile([-1, 1], depth // 2) if form == "interleaved" else np.repeat([-1, 1], depth // 2)
    x = graph.apply("reshape", x, name=name, shape=(*outer, *pairs))
    x = graph.apply(
        "slice", x, name=name, starts=(0,) * len(outer) + starts, steps=(1,) * len(outer) + steps, shape=x.shape
    )
    x = graph.apply("reshape", x, name=name, shape=node.output.shape)
    return graph.apply("multiply", x, constant(name, signs, x.dtype), name=name)


def _rotation(graph: Rewriter, value: Value) -> _Rotation | None:
    node = graph.private_producer(value, "add", "concat", "reshape", "transpose")
    if node is None or varies(value.shape[-1]):
        return None
    if node.operator == "add":
        return _whole_rotation(graph, node)
    inner = _rotation(graph, node.inputs[0]) if node.inputs[0].shape else None
    if inner is None:
        return None
    if node.operator != "concat":
        return _reordered(graph, inner, node)
    depth, width = value.shape[-1], inner.source.shape[-1]  # only the leading elements are rotated
    whole = _sliced_from(graph, inner.source, 0, 1)
    if len(node.inputs) != 2 or whole is None or whole.shape != value.shape or width == depth:
        return None
    return replace(inner, source=whole) if _sliced_from(graph, node.inputs[1], width, 1) is whole else None


def _whole_rotation(graph: Rewriter, addition: Node) -> _Rotation | None:
    shape = addition.output.shape
    for terms in operand_orders(addition):
        straight, crossed = (graph.private_producer(term, "multiply") for term in terms)
        if straight is None or crossed is None:
            return None
        for turned, sines in operand_orders(crossed):
            turn = _quarter_turn(graph, graph.producers.get(turned))
            for x, cosines in operand_orders(straight):
                is_aligned = x.shape == shape and cosines.shape[-1:] == sines.shape[-1:] == shape[-1:]
                if turn and turn[0] is x and is_aligned:
                    return _Rotation(x, (cosines, sines), turn[1])
    return None


def _reordered(graph: Rewriter, rotation: _Rotation, view: Node) -> _Rotation | None:
    """Move a transpose of the leading axes, such as that of tokens and heads, before the rotation."""
    rank = len(view.inputs[0].shape)
    order = view.attributes.get("order") or _order_of(view.inputs[0].shape, view.output.shape)
    if order is None or order[-1] != rank - 1:
        return None
    source = graph.reapply(view, rotation.source)
    return _Rotation(source, tuple(graph.transposed(table, order) for table in rotation.tables), rotation.form)


def _order_of(source: Shape, result: Shape) -> Shape | None:
    """Return the transpose that a reshape amounts to, if it moves only axes of 1."""
    old, new = (
        sorted(range(len(shape)), key=[extent == 1 for extent in shape].__getitem__) for shape in (source, result)
    )
    if [source[axis] for axis in old] != [result[axis] for axis in new]:
        return None
    return tuple(old[new.index(axis)] for axis in range(len(result)))


def _quarter_turn(graph: Rewriter, node: Node | None) -> tuple[Value, str] | None:
    """Return x and the form, for concat(-x[half:], x[:half]) or flatten(stack(-x[1::2], x[::2])) on the last axis."""
    if node is None or not node.output.shape or varies(node.output.shape[-1]) or not node.output.dtype.is_float:
        return None
    *outer, depth = node.output.shape
    parts: list[Value] = list(node.inputs) if node.operator == "concat" else []
    form, start, step = "halves", depth // 2, 1
    if node.operator == "reshape" and (stack := graph.private_producer(node.inputs[0], "concat")):
        columns = (graph.producer(part, "reshape") for part in stack.inputs if part.shape == (*outer, depth // 2, 1))
        parts = [column.inputs[0] for column in columns if column and stack.output.shape == (*outer, depth // 2, 2)]
        form, start, step = "interleaved", 1, 2
    if [part.shape for part in parts] != [(*outer, depth // 2)] * 2 or depth % 2:
        return None
    negation = graph.private_producer(parts[0], "negate")
    x = negation and _sliced_from(graph, negation.inputs[0], start, step)
    return (x, form) if x and x.shape == node.output.shape and x is _sliced_from(graph, parts[1], 0, step) else None


def _sliced_from(graph: Rewriter, value: Value, start: int, step: int) -> Value | None:
    """Return x if the value is the beginning of x[..., start::step]."""
    node = graph.producer(value, "slice")
    if node is None or value.shape[:-1] != node.inputs[0].shape[:-1]:
        return None
    *steps, own = node.attributes["steps"]
    fits = set(steps) <= {1} and (own == step or value.shape[-1] == 1) and node.attributes["starts"][-1] == start
    return node.inputs[0] if fits else None
