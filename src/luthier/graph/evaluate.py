"""Runs a graph through the NumPy evaluator. It is a reference, and far too slow to serve a model.

It draws the random numbers of a first run with the seed 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from luthier.graph.nodes import STREAM, Graph, Node, Value
from luthier.graph.operators import OPERATORS
from luthier.graph.operators.procedures import PROCEDURES
from luthier.ir.evaluate import Array, evaluate
from luthier.ir.extents import at_sizes, sizes_in
from luthier.ir.index import Size
from luthier.ir.tensors import Tensor, placeholder


def define(operator: str, values: Sequence[Value], attributes: Mapping[str, Any]) -> tuple[Tensor, list[Tensor]]:
    """Return the operator's tensor expression for these values, and the placeholders that stand for them."""
    operands = [placeholder(f"input{number}", value.shape, value.dtype) for number, value in enumerate(values)]
    return OPERATORS[operator].define(*operands, **attributes), operands


def evaluate_graph(graph: Graph, inputs: Mapping[str, ArrayLike], precise: bool = False) -> dict[str, Array]:
    """Return the outputs by name, computed in float64 if `precise`. An index out of range raises IndexError."""
    arrays = {value: np.asarray(inputs[value.name], value.dtype.numpy) for value in graph.inputs}
    sizes = {
        size: extent
        for value, given in arrays.items()
        for declared, extent in zip(value.shape, given.shape, strict=False)
        for size in sizes_in(declared)
    }
    for value, given in arrays.items():
        if given.shape != at_sizes(value.shape, sizes):
            raise ValueError(f"input {value.name!r} has the shape {list(given.shape)}, not {list(value.shape)}")
    return dict(zip(graph.outputs, _run(graph, list(arrays.values()), precise, sizes), strict=True))


def _run(graph: Graph, inputs: Sequence[Array], precise: bool, sizes: dict[Size, int]) -> list[Array]:
    arrays: dict[Value, Array] = {STREAM: np.zeros(2, np.uint64), **dict(zip(graph.inputs, inputs, strict=True))}
    tokens: dict[Value, list[Array]] = {}

    def array(value: Value) -> Array:
        return arrays[value] if value.constant is None else value.constant.reshape(at_sizes(value.shape, sizes))

    def check() -> None:
        for requirement in graph.requirements:
            if requirement.condition.sizes <= sizes.keys() - pending and requirement.condition.at(sizes) < 0:
                raise IndexError(requirement.message)

    by_number = {size.number: size for size in graph.usual}
    pending = {by_number[node.attributes["number"]] for node in graph.nodes if node.operator == "set_size"}
    check()
    for node in graph.nodes:
        if node.operator == "result":
            arrays[node.output] = tokens[node.inputs[0]][node.attributes["number"]]
            continue
        given = list(map(array, node.inputs))
        if node.bodies:  # which may set sizes too
            node = replace(node, bodies=tuple(replace(body, usual=graph.usual) for body in node.bodies))
        if node.operator == "branch":
            tokens[node.output] = _run(node.bodies[not given[0]], given[1:], precise, sizes)
        elif node.operator == "loop":
            tokens[node.output] = _repeat(node, given, precise, sizes)
        else:
            arrays[node.output] = _compute(_at(node, sizes), given, precise)
        if node.operator == "set_size":
            sizes[size := by_number[node.attributes["number"]]] = int(arrays[node.output])
            pending.remove(size)
            check()
    return list(map(array, graph.outputs.values()))


def _at(node: Node, sizes: Mapping[Size, int]) -> Node:
    inputs = tuple(replace(value, shape=at_sizes(value.shape, sizes)) for value in node.inputs)
    return replace(node, inputs=inputs, attributes=at_sizes(node.attributes, sizes)) if sizes else node


def _compute(node: Node, given: Sequence[Array], precise: bool) -> Array:
    result, operands = define(node.operator, node.inputs, node.attributes)
    if node.kind == "procedure":
        exact = [np.asarray(array, operand.dtype.numpy) for array, operand in zip(given, operands, strict=True)]
        found = PROCEDURES[node.operator](*operands, **node.attributes)
        return found.fold(*exact) if node.output.formula and found.fold else found.run(exact)
    return evaluate(result, dict(zip(operands, given, strict=True)), precise)


def _repeat(loop: Node, given: Sequence[Array], precise: bool, sizes: dict[Size, int]) -> list[Array]:
    (body,), carried, counter = loop.bodies, loop.attributes["carried"], 0
    state, captured = list(given[1 : 1 + carried]), given[1 + carried :]
    pieces = list(body.outputs.values())[carried:]
    stacks = [np.zeros(at_sizes((loop.attributes["most"], *piece.shape), sizes), piece.dtype.numpy) for piece in pieces]
    while counter < given[0] and (not loop.attributes["conditional"] or state[0]):
        results = _run(body, [np.asarray(counter), *state, *captured], precise, sizes)
        for stack, piece in zip(stacks, results[carried:], strict=True):
            stack[counter] = piece
        state, counter = results[:carried], counter + 1
    return [np.asarray(counter), *state, *stacks]
