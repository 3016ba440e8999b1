"""Finds the values whose rounding errors a later operator would turn into large ones."""

from collections.abc import Iterable

from luthier.graph.nodes import Graph, Node, Value

# These jump, or are unbounded or undefined near a value that sums often have exactly, such as 0.
_AMPLIFY_ANY_INPUT = {
    *("less", "less_or_equal", "equal", "position_of_extreme", "top_positions", "thresholded_relu", "shrink"),
    *("floor", "ceil", "round", "sign", "remainder", "modulo"),
    *("reciprocal", "sqrt", "log", "power", "asin", "acos", "acosh", "atanh"),
}
# A reduction or a product averages errors out, so a normalisation's variance does not count.
_PASS_ERRORS_ON = ("elementwise", "view", "movement", "concat", "control")


def sensitive_values(graph: Graph, outputs_are: bool = False, by_any_path: bool = False) -> set[Value]:
    """Return the values, in the graph and its bodies, that reach such an operator by element-wise work and moves.

    With `by_any_path`, sums may lie between them too.
    """
    found = set(graph.outputs.values()) if outputs_are else set()
    for node in reversed(graph.nodes):
        found.update(_amplified(node))
        is_sensitive = node.output in found
        for body in node.bodies:
            within = sensitive_values(body, is_sensitive, by_any_path)
            if any(value.dtype.is_float and value in within for value in body.inputs):
                found.update(node.inputs)
                if node.operator == "loop":  # whose results are its next inputs
                    within = sensitive_values(body, True, by_any_path)
            found |= within
        if is_sensitive and (by_any_path or (node.kind in _PASS_ERRORS_ON and not node.bodies)):
            found.update(node.inputs)
    return found


def _amplified(node: Node) -> Iterable[Value]:
    """Return the inputs whose rounding errors the node itself enlarges."""
    truncates = node.operator == "cast" and not node.output.dtype.is_float
    inputs = node.inputs if truncates or node.operator in _AMPLIFY_ANY_INPUT else ()
    return (value for value in (node.inputs[1:] if node.operator == "divide" else inputs) if value.dtype.is_float)
