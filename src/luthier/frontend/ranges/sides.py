"""Finds the input that switches a model between two graphs, as in a merged decoder, so that each gets its own plans."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import onnx
from numpy.typing import ArrayLike

from luthier.frontend.importing import ParsedModel
from luthier.frontend.inputs import fed_inputs
from luthier.frontend.ordering import captured, needed_nodes, reads
from luthier.frontend.ranges.classes import import_ranges
from luthier.frontend.ranges.dimensions import ShapeSet, declared_axes
from luthier.frontend.refusals import Unbuildable
from luthier.graph.nodes import Graph, Side
from luthier.ir.extents import Dim

_REPEATING = ("Cast", "Gather", "Identity", "Not", "Reshape", "Squeeze", "Unsqueeze")


def import_sets(
    model: ParsedModel,
    sets: Sequence[ShapeSet],
    consts: Mapping[str, ArrayLike],
    dims: Mapping[str, Dim],
    inferred: Collection[str],
) -> list[list[Graph]]:
    """Return the graphs of each set, for one side and then for the other. The runtime needs a side's plans together."""

    def graphs_of(side: Side | None) -> list[list[Graph]]:
        own = replace(model, side=side)
        return [import_ranges(own, found.shapes, consts, {**dims, **found.dims}, inferred) for found in sets]

    if sides := find_sides(model, consts):
        try:
            return [graphs for side in sides for graphs in graphs_of(side)]
        except Unbuildable:  # as a plain If, a branch that cannot be built fails only the runs that take it
            if model.state:
                raise
    return graphs_of(None)


def find_sides(model: ParsedModel, consts: Collection[str]) -> list[Side]:
    """Return both sides of the first input that is an If's condition, if there is state or the sides' inputs differ."""
    declared, nodes = declared_axes(model, consts), needed_nodes(model.graph, model.name)
    open_inputs = [name for name, axes in declared.items() if any(not axis.extent for axis in axes or ())]
    for info in fed_inputs(model.graph, consts):
        axes = declared[info.name]
        if info.type.tensor_type.elem_type != onnx.TensorProto.BOOL or axes is None:
            continue
        if any(axis.extent != 1 for axis in axes):
            continue
        conditions = _conditions(nodes, info.name)
        reading = {value: _read_on(model.graph, nodes, conditions, value) for value in (True, False)}
        only = {value: reading[value] - reading[not value] for value in reading}
        ignored = {value: tuple(name for name in open_inputs if name in only[not value]) for value in reading}
        if any(ignored.values()) or (model.state and any(_is_switched(node, conditions) for node in nodes)):
            return [
                Side(info.name, value, ignored[value], tuple(name for name in declared if name in only[value]))
                for value in reading
            ]
    return []


def _conditions(nodes: Iterable[onnx.NodeProto], switch: str) -> dict[str, bool]:
    """Return the tensors that only repeat the switch, each with whether it is negated."""
    negated = {switch: False}
    for node in nodes:
        if node.op_type in _REPEATING and node.input and node.input[0] in negated:
            negated[node.output[0]] = negated[node.input[0]] != (node.op_type == "Not")
    return negated


def _is_switched(node: onnx.NodeProto, conditions: Collection[str]) -> bool:
    return node.op_type == "If" and len(node.input) == 1 and node.input[0] in conditions


def _read_on(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], conditions: Mapping[str, bool], value: bool
) -> set[str]:
    """Return the names that are read when the switch has this value."""
    names = {info.name for info in graph.output}
    for node in nodes:
        if _is_switched(node, conditions):
            taken = "then_branch" if value != conditions[node.input[0]] else "else_branch"
            names.update(name for branch in node.attribute if branch.name == taken for name in captured(branch.g))
        else:
            names.update(reads(node))
    return names
