"""Stores one tensor where a residual block needs two: x, and the LeakyRelu of x that its convolution reads.

A LeakyRelu can be undone, to within a rounding. So the sum recovers x, and x's own kernel applies the LeakyRelu.
"""

from collections.abc import Mapping
from dataclasses import replace

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.rewriting import MOST_SCALE


def recover_residuals(graph: Graph) -> Graph:
    producers, changed = {node.output: node for node in graph.nodes}, dict[Node, Node]()
    for x, users in graph.consumers().items():
        if x not in producers or x in graph.outputs.values() or not users or users[0].operator != "leaky_relu":
            continue
        (leaky, *sums), alpha = users, users[0].attributes["alpha"]
        terms = [_convolved_term(node, x, producers) for node in sums]
        if 1 / MOST_SCALE <= alpha <= 1 and all(terms) and changed.keys().isdisjoint(sums):
            for node, term in zip(sums, filter(None, terms), strict=True):
                inputs = (term, leaky.output)
                changed[node] = replace(node, operator="add_leaky", inputs=inputs, attributes={"alpha": 1 / alpha})
    return replace(graph, nodes=tuple(changed.get(node, node) for node in graph.nodes))


def _convolved_term(node: Node, x: Value, producers: Mapping[Value, Node]) -> Value | None:
    """Return what the node adds to x, if that is a convolution's result, which is rounded in any case."""
    terms = [value for value in node.inputs if value is not x]
    if node.operator != "add" or len(terms) != 1:
        return None
    source = producers.get(terms[0])
    if source and source.operator == "add" and source.inputs[1].is_fixed:  # a bias
        source = producers.get(source.inputs[0])
    return terms[0] if source and source.operator == "conv" else None
