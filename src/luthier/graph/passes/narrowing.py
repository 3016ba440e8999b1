"""Computes only the part of a tensor that is used. A classifier reads one token, so its last layer needs no others."""

from dataclasses import dataclass, replace

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.operators.views import same_axis, with_entry
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import fewest, larger, most, sizes_in, smaller


@dataclass(frozen=True)
class _Span:
    axis: int
    begin: int
    end: int


def narrow(graph: Graph) -> Graph:
    wanted: dict[Value, _Span | None] = dict.fromkeys(graph.outputs.values())  # None for the whole
    made: dict[Value, _Span] = {}
    for node in reversed(graph.nodes):
        span = wanted.get(node.output)  # nothing reads a node that sets a size
        if span and _is_worthwhile(span, node.output) and _input_spans(node, span):
            made[node.output] = span
        for value, need in zip(node.inputs, _needs(node, made.get(node.output)), strict=True):
            wanted[value] = _hull(wanted[value], need) if value in wanted else need
    if not made:
        return graph

    rewriter = Rewriter(graph)
    replaced: dict[Value, Value] = {}

    def part(value: Value, need: _Span | None) -> Value:
        source = replaced.get(value, value)
        if need is None or need == made.get(value):
            return source
        starts = (*(0,) * need.axis, need.begin - (made[value].begin if value in made else 0))
        shape = with_entry(value.shape, need.axis, need.end - need.begin)
        return rewriter.crop(source, shape, starts, name=value.name)

    for node in graph.nodes:
        source = node.inputs[0]
        if span := made.get(node.output):
            inputs = [part(value, need) for value, need in zip(node.inputs, _needs(node, span), strict=True)]
            shape = with_entry(node.output.shape, span.axis, span.end - span.begin)
            changes = {"shape": shape} if node.operator == "reshape" else {}
            replaced[node.output] = rewriter.reapply(node, *inputs, **changes)
        elif node.operator == "slice" and source in made:
            starts, axis = node.attributes["starts"], made[source].axis
            starts = with_entry(starts, axis, starts[axis] - made[source].begin)
            replaced[node.output] = rewriter.reapply(node, replaced[source], starts=starts)
        else:
            rewriter.add(replace(node, inputs=tuple(replaced.get(value, value) for value in node.inputs)))
    outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
    return replace(graph, outputs=outputs, nodes=rewriter.needed_by(outputs))


def _is_worthwhile(span: _Span, value: Value) -> bool:
    """Whether the span is at most half of its axis. Less saving does not pay for a task that no longer repeats."""
    return 2 * most(span.end - span.begin) <= most(value.shape[span.axis])


def _hull(first: _Span | None, second: _Span | None) -> _Span | None:
    if first is None or second is None or first.axis != second.axis:
        return None
    return _Span(first.axis, smaller(first.begin, second.begin), larger(first.end, second.end))


def _needs(node: Node, span: _Span | None) -> list[_Span | None]:
    """Return the span that the node reads of each input to compute this span. None stands for the whole."""
    if node.operator == "slice":
        source, shape = node.inputs[0].shape, node.output.shape
        axis = min(range(len(shape)), key=lambda axis: most(shape[axis]) / most(source[axis]))
        first = node.attributes["starts"][axis]
        last = first + (shape[axis] - 1) * node.attributes["steps"][axis]
        begin, end = smaller(first, last), larger(first, last) + 1
        is_inside = min(map(fewest, (begin, source[axis] - end, shape[axis] - 1))) >= 0
        # A size that data decides is not yet known where the earlier nodes run.
        is_known = not any(size.from_data for size in sizes_in((begin, end)))
        return [_Span(axis, begin, end) if is_inside and is_known else None]
    return (span and _input_spans(node, span)) or [None] * len(node.inputs)


def _input_spans(node: Node, span: _Span) -> list[_Span | None] | None:
    """Return the inputs' spans, or None if a position along the span's axis depends on other positions."""
    shape, axis = node.output.shape, span.axis

    def aligned(value: Value) -> _Span | None:
        own = axis - len(shape) + len(value.shape)
        return replace(span, axis=own) if own >= 0 and value.shape[own] != 1 else None

    match node.operator:
        case _ if node.kind == "elementwise" and not node.attributes.get("borders"):
            return list(map(aligned, node.inputs))
        case "layer_norm" | "softmax" | "log_softmax" if axis < node.attributes["axis"]:
            return list(map(aligned, node.inputs))
        case "matmul" | "nbit_matmul" if axis == len(shape) - 2:
            return [aligned(node.inputs[0]), *(None for _ in node.inputs[1:])]
        case "attention" if axis == len(shape) - 2:
            return [span, None, None, *map(aligned, node.inputs[3:])]
        case "transpose":
            return [replace(span, axis=node.attributes["order"][axis])]
        case "reshape" if (own := same_axis(shape, axis, node.inputs[0].shape)) is not None:
            return [replace(span, axis=own)]
    return None
