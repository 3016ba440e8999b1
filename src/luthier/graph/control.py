"""Branches and loops. Their bodies are graphs of their own, which read outer values as inputs.

A node has one result, so a control node gives a token, and a "result" node picks each value out of that.

    branch  (condition, *captured)        both bodies: (*captured) -> results
    loop    (limit, *state, *captured)    the body: (counter, *state, *captured) -> (*state, *pieces)

A loop's results are its count of iterations, its state, and each piece stacked over `most` iterations. If it is
`conditional`, it also ends once the first of its state is false.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from luthier.errors import quoted
from luthier.graph.builder import GraphBuilder, check_size, empty
from luthier.graph.nodes import Graph, Node, Value
from luthier.ir.index import Size
from luthier.ir.types import BOOL


@dataclass(frozen=True)
class Body:
    builder: GraphBuilder
    results: Sequence[Value]
    usual: Mapping[Size, int] = field(default_factory=dict)  # if the model's are settled already

    @property
    def captured(self) -> list[Value]:
        """The values of the enclosing graph that the body reads."""
        read = [value for node in self.builder.needed_by(self._named) for value in node.inputs]
        own = {*self.builder.inputs, *self.builder.producers}
        return [value for value in dict.fromkeys((*read, *self.results)) if value.constant is None and value not in own]

    def enclosed(self, captured: Sequence[Value]) -> Graph:
        inner = {value: replace(value) for value in captured}
        nodes = (
            replace(node, inputs=tuple(inner.get(value, value) for value in node.inputs))
            for node in self.builder.needed_by(self._named)
        )
        outputs = {name: inner.get(value, value) for name, value in self._named.items()}
        return Graph(
            (*self.builder.inputs, *inner.values()),
            outputs,
            tuple(nodes),
            requirements=tuple(self.builder.requirements),
            pool=self.builder.pool,
            usual=self.usual,
        )

    @property
    def _named(self) -> dict[str, Value]:
        return {str(number): value for number, value in enumerate(self.results)}


def branch(builder: GraphBuilder, name: str, condition: Value, then: Body, otherwise: Body) -> list[Value]:
    """Add a branch and return its results. The two bodies' results must agree in shape and type."""
    return _add(builder, name, "branch", (condition,), (then, otherwise), {})


def loop(
    builder: GraphBuilder, name: str, limit: Value, state: Sequence[Value], body: Body, conditional: bool, most: int
) -> list[Value]:
    attributes = {"carried": len(state), "conditional": conditional, "most": most}
    return _add(builder, name, "loop", (limit, *state), (body,), attributes)


def result_values(node: Node) -> list[Value]:
    """Return new values with the shapes and types of a control node's results."""
    outputs = list(node.bodies[0].outputs.values())
    forms = [(value.shape, value.dtype) for value in outputs]
    if node.operator == "loop":
        carried, most = node.attributes["carried"], node.attributes["most"]
        stacked = [((most, *shape), dtype) for shape, dtype in forms[carried:]]
        forms = [((), node.inputs[0].dtype), *forms[:carried], *stacked]
    return [Value(node.name, shape, dtype) for shape, dtype in forms]


def _add(
    builder: GraphBuilder,
    name: str,
    operator: str,
    inputs: Sequence[Value],
    bodies: Sequence[Body],
    attributes: Mapping[str, Any],
) -> list[Value]:
    captured = list(dict.fromkeys(value for body in bodies for value in body.captured))
    graphs = tuple(body.enclosed(captured) for body in bodies)
    node = Node(name, operator, (*inputs, *captured), attributes, Value(name, (), BOOL), graphs)
    token, results = builder.add(node), []
    for number, value in enumerate(result_values(node)):
        check_size(value.shape)
        picked = Node(name, "result", (token,), {"number": number}, value)
        results.append(builder.add(picked) if value.size else empty(name, value.shape, value.dtype))
    return results


def failure_notes(graphs: Sequence[Graph]) -> tuple[str, ...]:
    """Return a note for each branch that fails when it is taken."""
    notes = []
    for whole in graphs:
        shapes = ", ".join(f"{quoted(value.name)} {list(value.shape)}" for value in whole.inputs)
        where = f"with the inputs {shapes}, " if len(graphs) > 1 else ""
        failures = (node for graph, _ in whole.nested() for node in graph.nodes if node.operator == "fail")
        notes += [f"{where}node {quoted(node.name)}: {node.attributes['message']}" for node in failures]
    return tuple(dict.fromkeys(notes))
