"""Imports a model at all the shapes and ranges that a user gives, or says which flags are wrong or missing."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import NoReturn

from numpy.typing import ArrayLike

from luthier.errors import ModelError, OpenDimensions, flag_name
from luthier.frontend.importing import ParsedModel
from luthier.frontend.inputs import Shapes, fed_inputs, open_causes
from luthier.frontend.ranges.dimensions import ShapeSet, declared_axes, resolve_shapes
from luthier.frontend.ranges.sides import import_sets
from luthier.frontend.ranges.state.axes import NamedShapes, inferable, lone_size, with_common_states
from luthier.frontend.ranges.suggestions import suggest_ranges
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim, GivenSizes

_IMAGE = (1, 3, 224, 224)
_LONGEST = 512  # that is suggested for a sequence
_MOST_CAUSES = 8


def import_shapes(
    model: ParsedModel, shapes: Shapes, consts: Mapping[str, ArrayLike], dims: Mapping[str, Dim]
) -> tuple[list[Graph], tuple[GivenSizes, ...]]:
    """Return the graphs, and the sizes that they were imported for, unless those are just their inputs' shapes."""
    dims = {flag_name(name): dim for name, dim in dims.items()}
    sets, declared = resolve_shapes(model, shapes, consts, dims), declared_axes(model, consts)
    missing = list(dict.fromkeys(axis for found in sets for axis in found.missing))
    inferred = inferable(model, consts, missing, max((dim.high for dim in dims.values()), default=_LONGEST))
    if any(axis.name not in inferred for axis in missing) or any(
        axes is None and x not in sets[0].shapes for x, axes in declared.items()
    ):
        _refuse_open(model, shapes, consts, dims, sets, inferred)
    whole = resolve_shapes(model, shapes, consts, dims | inferred) if inferred else sets
    of_inputs = {axis.among(dims) for axes in declared.values() for axis in axes or ()}
    others = {name: dim for name, dim in dims.items() if name not in of_inputs}
    by_set = import_sets(model, whole, consts, others, inferred)
    graphs = with_common_states([graph for own in by_set for graph in own])
    if _unsettled(inferred, graphs):
        _refuse_open(model, shapes, consts, dims, sets, inferred)
    _refuse_unknown(model, consts, dims, graphs)
    if not dims and not any(found.dims for found in whole) and not graphs[0].side:
        return graphs, ()
    fixed = {name: tuple(axis.extent or 0 for axis in axes or ()) for name, axes in declared.items()}
    given = (
        _given(fixed | found.shapes, found.dims | others, inferred, own[-1])
        for found, own in zip(whole, by_set, strict=False)
    )
    return graphs, tuple(given)


def _unsettled(inferred: Collection[str], graphs: Sequence[Graph]) -> set[str]:
    """Return those of the inferred dimensions that still need a range of their own."""
    return {size.name for graph in graphs for size in graph.usual if size.name in inferred and size not in graph.sums}


def _given(shapes: NamedShapes, dims: Mapping[str, Dim], inferred: Collection[str], graph: Graph) -> GivenSizes:
    """Return the sizes in the order of the graph's inputs, with the inferred ones as they turned out."""
    found = {
        name: size.name if (size := lone_size(extent)) else extent
        for value in graph.inputs
        for name, extent in zip(shapes[value.name], value.shape, strict=True)
        if name in inferred
    }
    ordered = tuple(tuple(found.get(extent, extent) for extent in shapes[value.name]) for value in graph.inputs)
    dims = {**dims, **{size.name: Dim(size.low, size.high) for size in graph.sums if size.name in inferred}}
    return GivenSizes(ordered, {name: dim for name, dim in dims.items() if found.get(name, name) == name})


def _refuse_unknown(
    model: ParsedModel, consts: Mapping[str, ArrayLike], dims: Mapping[str, Dim], graphs: Sequence[Graph]
) -> None:
    axes = [axis for axes in declared_axes(model, consts).values() for axis in axes or ()]
    sizes = [size.name.rstrip("'") for graph in graphs for size in graph.usual]
    used = {*sizes, *(name for axis in axes for name in dims if axis.among([name]))}
    if unknown := [name for name in dims if name not in used]:
        known = list(dict.fromkeys([*(axis.name for axis in axes if not axis.extent), *sizes]))
        close = [f"did you mean {name}? " for name in get_close_matches(unknown[0], known, 1)]
        raise ModelError(
            f"--dim names {unknown[0]}, which is no dimension of {model.name}",
            f"{''.join(close)}its dimensions are {', '.join(known[:20])}"
            if known
            else "it names none: give an input's ranges by axis, as in --shape NAME=1..8,3,224,224",
        )


def _refuse_open(
    model: ParsedModel,
    shapes: Shapes,
    consts: Mapping[str, ArrayLike],
    dims: Mapping[str, Dim],
    sets: Sequence[ShapeSet],
    inferred: Mapping[str, Dim],
) -> NoReturn:
    missing = list(dict.fromkeys(axis for found in sets for axis in found.missing))
    shapeless = [x for x, axes in declared_axes(model, consts).items() if axes is None and x not in sets[0].shapes]

    def load(guess: Mapping[str, Dim]) -> list[Graph]:
        every = {**dims, **inferred, **guess}
        last = resolve_shapes(model, {**shapes, **dict.fromkeys(shapeless, _IMAGE)}, consts, every)[-1]
        return [
            graph for own in import_sets(model, [last], consts, every, inferred.keys() - guess.keys()) for graph in own
        ]

    ranges, graphs = suggest_ranges([axis for axis in missing if axis.name not in inferred], load)
    if unsettled := _unsettled(inferred, graphs) if graphs else inferred.keys():
        ranges, graphs = suggest_ranges([x for x in missing if x.name not in inferred or x.name in unsettled], load)
    if graphs:
        _refuse_unknown(model, consts, dims, graphs)
    flags = [("--shape", f"{flag_name(name)}={','.join(map(str, _IMAGE))}") for name in shapeless]
    flags += [("--dim", f"{name}={dim}") for name, dim in ranges.items()]
    causes = []
    for info in fed_inputs(model.graph, consts):
        numbers = [axis.number for axis in missing if axis.input == info.name and axis.name in ranges]
        causes += open_causes(info, model.name, numbers) if numbers or info.name in shapeless else []
    if len(causes) > _MOST_CAUSES:
        causes[_MOST_CAUSES:] = [f"nor do {len(causes) - _MOST_CAUSES} more inputs"]
    raise OpenDimensions("\n".join(causes), [word for flag in flags for word in flag])
