"""Finds the values that are zero in many places, because a ReLU made them."""

from luthier.graph.nodes import Graph, Node, Value
from luthier.ir.extents import most

# The share of such a value's elements that estimates and trials take to be other than zero. Trained layers mostly
# have 0.3 to 0.7.
DENSITY = 0.6
FEWEST_TERMS, FEWEST_COLUMNS = 32, 40  # for which skipping zeros can pay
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


def where_zeros_count(node: Node) -> Value | None:
    """Return the input whose zeros may change a schedule. Those of others should not tell tasks apart."""
    if node.operator == "clip":
        return node.inputs[1]
    if node.operator != "matmul" and not (node.operator == "conv" and node.attributes["groups"] == 1):
        return None
    axis = 1 if node.operator == "conv" else -1
    is_wide = most(node.inputs[0].shape[axis]) >= FEWEST_TERMS and most(node.output.shape[axis]) >= FEWEST_COLUMNS
    return node.inputs[0] if is_wide else None
