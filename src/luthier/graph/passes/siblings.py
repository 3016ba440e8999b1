"""Merges convolutions that share an input and have too few filters to fill a vector, as a detector's heads do.

Wider convolutions and matrix products run no faster together than apart.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.rewriting import Rewriter, rewrite
from luthier.ir.types import FLOAT32

_MOST_FILTERS = 15
_FEWEST_TERMS = 32  # of a sum, so that it costs more than the copy that may part the results again

Stage = tuple[Node, ...]  # the same step of each sibling


def merge_siblings(graph: Graph) -> Graph:
    families: dict[object, list[Node]] = defaultdict(list)
    for node in filter(_is_narrow, graph.nodes):
        families[node.inputs[0], _form(node)].append(node)
    consumers, results = graph.consumers(), set(graph.outputs.values())
    chains = {nodes[0].output: _chain(tuple(nodes), consumers, results) for nodes in families.values() if nodes[1:]}
    parts: dict[Value, tuple[Value, int]] = {}  # the merged result that holds a sibling's, and its first channel

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        if chain := chains.get(node.output):
            merged, start = node.inputs[0], 0
            for stage in chain:
                merged = _merged(rewriter, stage, merged)
            for last in chain[-1]:
                parts[last.output], start = (merged, start), start + last.output.shape[1]
        if node.output not in parts:
            return None
        merged, start = parts[node.output]
        return rewriter.crop(merged, node.output.shape, (0, start), name=node.name)

    return rewrite(graph, rule) if chains else graph


def _has_float_weights(node: Node) -> bool:
    return all(value.constant is not None and value.dtype == FLOAT32 for value in node.inputs[1:])


def _is_narrow(node: Node) -> bool:
    if node.operator != "conv" or node.attributes["groups"] != 1 or not _has_float_weights(node):
        return False
    weight = node.inputs[1]
    return weight.shape[0] <= _MOST_FILTERS and weight.size >= _FEWEST_TERMS * weight.shape[0]


def _form(node: Node) -> object:
    """Return what siblings must agree on: all but their numbers of channels."""
    attributes = sorted((name, value) for name, value in node.attributes.items() if name != "groups")
    return node.operator, repr(attributes), *(x.shape[1:] for x in node.inputs[1:] if node.operator == "conv")


def _keeps_channels_apart(node: Node) -> bool:
    """Whether the node is a depthwise convolution, or element-wise with at most a constant for each channel."""
    source, *others = node.inputs
    if node.output.shape[:2] != source.shape[:2] or not _has_float_weights(node):
        return False
    if node.operator == "conv":
        return bool(node.attributes["groups"] == source.shape[1])
    by_channel = (source.shape[1], *(1 for _ in source.shape[2:]))
    return node.kind == "elementwise" and all(x.shape in (by_channel, (1, *by_channel)) for x in others)


def _chain(first: Stage, consumers: Mapping[Value, Sequence[Node]], results: set[Value]) -> list[Stage]:
    """Return the convolutions, and the steps after them for as long as all siblings take the same."""
    chain = [first]
    while all(len(consumers[node.output]) == 1 and node.output not in results for node in chain[-1]):
        stage = tuple(consumers[node.output][0] for node in chain[-1])
        if not all(map(_keeps_channels_apart, stage)) or len(set(map(_form, stage))) > 1:
            break
        chain.append(stage)
    return chain


def _merged(graph: Rewriter, stage: Stage, source: Value) -> Value:
    first, constants = stage[0], []
    for parts in zip(*(node.inputs[1:] for node in stage), strict=True):
        if first.operator != "conv":
            ones = (1,) * (len(source.shape) - 2)
            parts = tuple(graph.apply("reshape", x, name=x.name, shape=(x.size, *ones)) for x in parts)
        constants.append(graph.apply("concat", *parts, name=parts[0].name, axis=0))
    groups = {"groups": source.shape[1] // constants[0].shape[1]} if first.operator == "conv" else {}
    return graph.reapply(first, source, *constants, **groups)
