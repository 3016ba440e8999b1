"""What the passes share: one walk that offers each node to a rule, and the questions that rules ask."""

from collections.abc import Callable
from dataclasses import replace
from math import isfinite

from luthier.graph.builder import GraphBuilder
from luthier.graph.nodes import Graph, Node, Value
from luthier.ir.extents import Undecided, Unequal

# A larger factor, or its inverse, may overflow or underflow if it is applied elsewhere than the model says.
MOST_SCALE = 2.0**16


class Rewriter(GraphBuilder):
    """Builds the rewritten graph, and answers a rule's questions about the nodes so far."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.pool)
        self.uses = graph.uses()

    def producer(self, value: Value, *operators: str) -> Node | None:
        """Return the node that computes the value, if it is one of these operators."""
        node = self.producers.get(value)
        return node if node is not None and node.operator in operators else None

    def private_producer(self, value: Value, *operators: str) -> Node | None:
        """Like `producer`, but only if the value has a single use, so that absorbing the node repeats no work."""
        return self.producer(value, *operators) if self.uses[value] <= 1 else None

    def reapply(self, node: Node, *inputs: Value, **changes: object) -> Value:
        """Apply the node's operator to other inputs, with some attributes changed."""
        return self.apply(node.operator, *inputs, name=node.name, **{**node.attributes, **changes})

    def transposed(self, value: Value, order: tuple[int, ...]) -> Value:
        """Transpose an operand that broadcasts, and so may have fewer axes than the order."""
        shape = (1,) * (len(order) - len(value.shape)) + value.shape
        whole = self.apply("reshape", value, name=value.name, shape=shape)
        return self.apply("transpose", whole, name=value.name, order=order)


# Gives a value equal to the node's output, or None to keep the node. Whatever it builds in vain is dropped.
Rule = Callable[[Rewriter, Node], Value | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    rewriter = Rewriter(graph)
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        if not replaced.keys().isdisjoint(node.inputs):
            node = replace(node, inputs=tuple(replaced.get(value, value) for value in node.inputs))
        try:
            result = rule(rewriter, node)
        except (Undecided, Unequal):  # the rule holds at some sizes only
            result = None
        if result is None or result.shape != node.output.shape:  # a consumed scalar may have raised the rank
            rewriter.add(node)
        else:
            replaced[node.output] = result
            rewriter.uses[result] += rewriter.uses[node.output]
    outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
    return replace(graph, outputs=outputs, nodes=rewriter.needed_by(outputs))


def scalar(value: Value) -> float | None:
    """Return the value of a finite float scalar constant, or None. Only a rule that absorbs the constant may ask."""
    if value.constant is None or value.size != 1 or not value.dtype.is_float:
        return None
    number = float(value.constant.item())
    return number if isfinite(number) else None


def operand_orders(node: Node) -> list[tuple[Value, Value]]:
    """Return the node's two operands, in both orders if it is commutative."""
    first, second = node.inputs
    return [(first, second), (second, first)] if node.operator in ("add", "multiply") else [(first, second)]


def scaling(node: Node | None) -> tuple[Value, float] | None:
    """Return (value, factor) if the node multiplies or divides a value by a scalar that is safe to move."""
    if node is not None and node.operator in ("multiply", "divide"):
        for value, other in operand_orders(node):
            number = scalar(other)
            if number and 1 / MOST_SCALE <= abs(number) <= MOST_SCALE and value.shape == node.output.shape:
                return value, number if node.operator == "multiply" else 1 / number
    return None
