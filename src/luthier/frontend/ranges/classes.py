"""Imports a model for ranges of sizes: a graph for each size class, and for each part of a range that needs one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from math import isqrt, log, prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from luthier.errors import ModelError
from luthier.frontend.importing import ParsedModel, import_model
from luthier.frontend.inputs import MOST_SHAPES
from luthier.frontend.ranges.dimensions import declared_axes, resolve_set
from luthier.frontend.refusals import OpenSize, Unbuildable
from luthier.frontend.sizes.sizing import SameSize, SizeTable
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim, Undecided, extent_of, varies
from luthier.ir.index import Index, Size

_MOST_EXACT = 16  # a range of so many sizes gets a graph for each, if an operator needs the number itself
_MOST_PARTS = 3  # that one question may cut a range into
_MOST_TRIED = 4096  # values on each side of a usual size at which the model is invalid
# Where the usual sizes lie on a logarithmic scale from the least to the most, for one to three classes.
_SPREADS = ((0.6,), (0.1, 0.7), (0.25, 0.5, 0.8))
_CLASS_RATIO = 12  # of the largest input that a class serves to the smallest


@dataclass(frozen=True)
class _Domain:
    """The sizes that one graph serves."""

    shapes: Mapping[str, tuple[int | str, ...]]  # a string names one of `dims`
    dims: Mapping[str, Dim]
    merges_broadcasts: bool = True

    @property
    def sizes(self) -> dict[str, Size]:
        names = [name for name, dim in self.dims.items() if dim.low < dim.high]
        return {name: Size(n, name, self.dims[name].low, self.dims[name].high) for n, name in enumerate(names)}

    def load(self, model: ParsedModel, consts: Mapping[str, ArrayLike] | None, given: Mapping[str, Dim]) -> Graph:
        sizes = self.sizes
        extents = {name: extent_of(sizes.get(name, dim.low)) for name, dim in self.dims.items()}
        shapes = {name: _renamed(shape, extents) for name, shape in self.shapes.items()}
        return import_model(model, shapes, consts, SizeTable(list(sizes.values()), self.merges_broadcasts, dims=given))

    def merged(self, first: Size, second: Size) -> "_Domain":
        kept, other = (size.name for size in sorted((first, second), key=lambda size: size.number))
        dim = Dim(
            max(first.low, second.low), min(first.high, second.high), self.dims[kept].usual or self.dims[other].usual
        )
        shapes = {name: _renamed(shape, {other: kept}) for name, shape in self.shapes.items()}
        dims = {name: dim if name == kept else given for name, given in self.dims.items() if name != other}
        return replace(self, shapes=shapes, dims=dims)

    def namesakes(self, model: ParsedModel, consts: Collection[str]) -> tuple[Size, Size] | None:
        """Return two sizes of different inputs that have one range, and one name in the file."""
        sizes = self.sizes
        axes = [
            (axis, sizes[extent])
            for name, declared in declared_axes(model, consts).items()
            for axis, extent in zip(declared or (), self.shapes.get(name, ()), strict=False)
            if isinstance(extent, str) and extent in sizes
        ]
        names = [(axis.input, axis.name) for axis, _ in axes]
        unique = [(axis.name, size) for axis, size in axes if names.count((axis.input, axis.name)) == 1]
        for (name, first), (other, second) in combinations(unique, 2):
            if first != second and (name, first.low, first.high) == (other, second.low, second.high):
                return first, second
        return None

    def split(self, undecided: Undecided) -> list["_Domain"]:
        """Return parts of the domain, in each of which the question has one answer, or none if there are too many."""
        sizes = (undecided.condition or undecided.extent).sizes
        for size in sorted((size for size in sizes if not size.from_data), key=lambda size: size.high - size.low):
            starts = list(range(size.low + 1, size.high + 1)) if size.high - size.low < _MOST_EXACT else []
            if undecided.condition and len(sizes) == 1:
                changes = np.flatnonzero(
                    np.diff(undecided.condition.at({size: np.arange(size.low, size.high + 1)}) >= 0)
                )
                starts = [size.low + 1 + int(n) for n in changes] if 0 < len(changes) < _MOST_PARTS else starts
            if starts:
                dim, ends = self.dims[size.name], pairwise([size.low, *starts, size.high + 1])
                return [replace(self, dims={**self.dims, size.name: replace(dim, low=a, high=b - 1)}) for a, b in ends]
        return []


def _renamed(shape: Any, names: Mapping[str, int | str]) -> Any:
    if not isinstance(shape, tuple | list) or not any(isinstance(x, str) and x in names for x in shape):
        return shape
    return tuple(names.get(x, x) if isinstance(x, str) else x for x in shape)


def import_ranges(
    model: ParsedModel,
    shapes: Mapping[str, Sequence[int | Dim | str]],
    consts: Mapping[str, ArrayLike] | None,
    dims: Mapping[str, Dim],
) -> list[Graph]:
    """Return the graphs that serve one set of shapes, in the order in which a run tries them."""
    given = resolve_set(model, shapes, consts or {}, dims)
    pending = [_Domain(given.shapes, given.dims)]
    graphs: list[Graph] = []
    errors: list[ModelError] = []
    while pending:
        domain = pending.pop(0)
        try:
            first = _load_or_merge(domain, model, consts, dims)
            usuals = list(_usual_sizes(first, {**dims, **domain.dims}, domain.merges_broadcasts))
            classes = [first, *(domain.load(model, consts, dims) for _ in usuals[1:])]
            graphs += map(_as_class, classes, usuals, [*usuals[1:], None])
        except SameSize as same:
            pending.insert(0, domain.merged(same.first, same.second))
            if same.may_broadcast and all(other.merges_broadcasts for other in pending):
                pending.append(replace(domain, merges_broadcasts=False))  # for the rare run in which one is 1
        except OpenSize as error:
            parts = domain.split(error.undecided)
            if domain.merges_broadcasts and (not parts or len(graphs) + len(pending) + len(parts) > MOST_SHAPES):
                raise
            pending[:0] = parts if domain.merges_broadcasts else []
        except Unbuildable as error:  # the model is invalid at these sizes, and may be valid at others
            errors.append(error)
    if not graphs:
        raise errors[0]
    return graphs


def _load_or_merge(
    domain: _Domain, model: ParsedModel, consts: Mapping[str, ArrayLike] | None, dims: Mapping[str, Dim]
) -> Graph:
    """Return the domain's graph. Sizes that the file names alike are merged if keeping them apart has a price."""
    pair = domain.namesakes(model, consts or {}) if domain.merges_broadcasts else None
    try:
        graph = domain.load(model, consts, dims)
    except OpenSize as error:
        if pair and len((error.undecided.condition or error.undecided.extent).sizes) > 1:
            raise SameSize(*pair, may_broadcast=False) from None
        raise
    if pair and any(node.operator == "stretch" for node in graph.nodes):  # it keeps attention from being recognised
        raise SameSize(*pair, may_broadcast=True)
    return graph


def _volume(sizes: Mapping[Size, int]) -> int:
    return prod(number for size, number in sizes.items() if not size.from_data)


def _as_class(graph: Graph, usual: Mapping[Size, int], following: Mapping[Size, int] | None) -> Graph:
    """Return the graph with its usual sizes. It serves inputs up to halfway, by ratio, to those of the next class."""
    if not usual:
        return graph
    nodes = (replace(node, bodies=tuple(_as_class(body, usual, None) for body in node.bodies)) for node in graph.nodes)
    limit = None
    if following:
        limit = Index.of(
            isqrt(_volume(usual) * _volume(following)) - _volume({size: extent_of(size) for size in usual})
        )
    return replace(graph, nodes=tuple(nodes), usual=usual, class_limit=limit)


def _usual_sizes(graph: Graph, dims: Mapping[str, Dim], has_classes: bool) -> Iterator[dict[Size, int]]:
    """Yield the sizes that each class is scheduled for, smallest first: those named, or some across the range."""
    sizes = list(graph.usual)
    named = {size: dims[size.name].usual for size in sizes if size.name in dims and dims[size.name].usual}
    ratio = prod(size.high / max(size.low, 1) for size in sizes if not size.from_data)
    count = max(map(len, named.values()), default=min(len(_SPREADS), int(log(ratio, _CLASS_RATIO)) + 1))
    count = count if has_classes else 1
    spread = _SPREADS[count - 1] if count <= len(_SPREADS) else np.linspace(0.2, 0.8, count)
    found: dict[int, dict[Size, int]] = {}
    for number, place in enumerate(spread):
        wanted = {size: _size_at(size, place) for size in sizes}
        # Nothing ties a size that the user bounds to the inputs. With one value, the classes share its kernels.
        wanted |= {size: _size_at(size, *_SPREADS[0]) for size in sizes if size.from_data and size.name in dims}
        wanted |= {size: usual[min(number, len(usual) - 1)] for size, usual in named.items()}
        wanted = {size: min(max(n, size.low), size.high) for size, n in wanted.items()}
        try:
            valid = _nearest_valid(graph, dict(wanted))
        except Unbuildable:  # counts that are tied together cannot move one at a time, but they agree at their bounds
            valid = _nearest_valid(graph, wanted | {size: size.high for size in sizes if size.from_data})
        found.setdefault(_volume(valid), valid)
    yield from (found[volume] for volume in sorted(found))


def _size_at(size: Size, place: float) -> int:
    return round(float(max(size.low, 1) ** (1 - place) * max(size.high, 1) ** place))


def _nearest_valid(whole: Graph, sizes: dict[Size, int]) -> dict[Size, int]:
    """Return sizes near these at which the model is valid and, if it can be, has no empty tensor."""
    if not sizes:
        return sizes
    graphs = [graph for graph, _ in whole.nested()]
    shapes = {value.shape for graph in graphs for value in (*graph.inputs, *(node.output for node in graph.nodes))}
    weights = {Index.of(extent) - 1: 1 for shape in shapes for extent in shape if varies(extent)}
    weights |= {requirement.condition: 1 << 20 for graph in graphs for requirement in graph.requirements}
    for size in sorted(sizes, key=lambda size: not size.from_data) * 2:  # a count gives way to the inputs' sizes
        tried = np.arange(max(size.low, sizes[size] - _MOST_TRIED), min(size.high, sizes[size] + _MOST_TRIED) + 1)
        tried = np.concatenate([tried, np.linspace(size.low, size.high, _MOST_TRIED).astype(np.int64)])
        own = [(condition, weight) for condition, weight in weights.items() if size in condition.sizes]
        faults = sum((weight * (condition.at(sizes | {size: tried}) < 0) for condition, weight in own), 0 * tried)
        sizes[size] = int(tried[np.lexsort((abs(tried - sizes[size]), faults))[0]])
    for requirement in whole.requirements:
        if requirement.condition.at(sizes) < 0:
            hint = "give ranges within which it is valid, and name a size at which it is, as in --dim NAME=1..512@128"
            raise Unbuildable(f"the model is invalid at the sizes tried: {requirement.message}", hint)
    return sizes
