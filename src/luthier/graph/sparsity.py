"""Finds the values that are zero in many places, because a ReLU made them."""

from luthier.graph.nodes import Graph, Value

# The share of such a value's elements that estimates and trials take to be other than zero. Trained layers mostly
# have 0.3 to 0.7.
DENSITY = 0.6
_KEEP_ZEROS = ("view", "concat")


def rectified_values(graph: Graph) -> set[Value]:
    """Return the results of Relu and of Clip at zero, their views and concatenations, and those lower limits."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.operator == "clip" and (low := node.inputs[1].constant) is not None and not low.any():
            found |= {node.inputs[1], node.output}
        elif node.operator == "relu" or (node.kind in _KEEP_ZEROS and found.issuperset(node.inputs)):
            found.add(node.output)
    return found
