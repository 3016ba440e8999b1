"""Finds inputs that keep a seeded run out of the branches that fail when taken."""

from collections.abc import Iterator, Mapping
from itertools import islice, product

import numpy as np

from luthier.graph.builder import constant
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.nodes import Graph, Node, Value
from luthier.ir.extents import at_sizes, sizes_in, varies

_MOST_NODES = 64  # behind a condition
_MOST_TRIALS = 256


def steering_values(graph: Graph) -> dict[str, float]:
    """Return a fill value for some inputs, chosen by a short search so that a run avoids the branches that fail.

    A mask over a cache is all ones, so that a run attends to all of it.
    """
    chosen: dict[str, float] = {value.name: 1 for value in graph.inputs if sizes_in(value.shape) & graph.sums.keys()}
    for test, wanted in _tests(graph):
        read = {*test.outputs.values(), *(value for node in test.nodes for value in node.inputs)}
        free = [value.name for value in test.inputs if value in read and value.name not in chosen]
        for numbers in islice(product(_candidates(test), repeat=len(free)), _MOST_TRIALS):
            trial = chosen | dict(zip(free, numbers, strict=True))
            if _outcome(test, trial) == wanted:
                chosen = trial
                break
    return chosen


def _tests(whole: Graph) -> Iterator[tuple[Graph, bool]]:
    """For each branch with a failing side, yield the graph of its condition and the value that avoids that side."""
    nodes = [node for graph, _ in whole.nested() for node in graph.nodes]
    branches = [node for node in nodes if node.operator == "branch" and any(map(_fails, node.bodies))]
    producers = {node.output: node for node in nodes}
    for node in nodes:
        for body in node.bodies:
            # A loop's body is seen in its first turn.
            first = [constant(node.name, np.int64(0))] * (node.operator == "loop")
            for inner, outer in zip(body.inputs, (*first, *node.inputs[1:]), strict=True):
                producers[inner] = Node(node.name, "copy", (outer,), {}, inner)
    for branch in branches:
        if test := _condition_graph(branch.inputs[0], producers, whole):
            yield test, _fails(branch.bodies[1])


def _fails(body: Graph) -> bool:
    return any(node.operator == "fail" for node in body.nodes)


def _condition_graph(condition: Value, producers: Mapping[Value, Node], whole: Graph) -> Graph | None:
    """Return the graph that computes the condition, or None if it is large or costly, or data decides its sizes."""
    seen, ordered = set[Value](), list[Node]()

    def visit(value: Value) -> None:
        if value not in seen and len(seen) <= _MOST_NODES:
            seen.add(value)
            if node := producers.get(value):
                for operand in node.inputs:
                    visit(operand)
                ordered.append(node)

    visit(condition)
    if len(seen) > _MOST_NODES or any(node.kind in ("anchor", "procedure", "control") for node in ordered):
        return None
    if any(size.from_data for node in ordered for size in sizes_in((node.output.shape, node.attributes))):
        return None
    inputs = tuple(value for value in whole.inputs if value in seen or varies(*value.shape))  # those give the sizes
    return Graph(inputs, {"condition": condition}, tuple(ordered), usual=whole.usual)


def _candidates(test: Graph) -> list[float]:
    """Return the fill values to try: 1 and 0, then the condition's constants, then their neighbours."""
    scalars = (value.constant for node in test.nodes for value in node.inputs if value.size == 1)
    mentioned = [scalar.item() + 0 for scalar in scalars if scalar is not None and np.isfinite(scalar).all()]
    numbers = [1, 0, *(number + step for step in (0, 1, -1) for number in mentioned)]
    return [number for number in dict.fromkeys(numbers) if abs(number) < 2**53]


def _outcome(test: Graph, numbers: Mapping[str, float]) -> bool | None:
    arrays = {
        value.name: np.full(at_sizes(value.shape, test.usual), numbers.get(value.name, 0)).astype(value.dtype.numpy)
        for value in test.inputs
    }
    try:
        return bool(evaluate_graph(test, arrays)["condition"])
    except IndexError:
        return None
