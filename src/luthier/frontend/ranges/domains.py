"""The sizes that one graph serves, and the ways to narrow, merge and cut them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from luthier.frontend.importing import ParsedModel, import_model
from luthier.frontend.ranges.dimensions import declared_axes
from luthier.frontend.ranges.state.decoding import Decoding
from luthier.frontend.sizes.sizing import SizeTable
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim, Undecided, extent_of
from luthier.ir.index import Size

_MOST_EXACT = 16  # a range of so many sizes gets a graph for each, if an operator needs the number itself
_MOST_PARTS = 3  # that one question may cut a range into


@dataclass(frozen=True)
class Domain:
    """The sizes that one graph serves."""

    shapes: Mapping[str, tuple[int | str, ...]]  # a string names one of `dims`
    dims: Mapping[str, Dim]
    merges_broadcasts: bool = True
    decoding: Decoding | None = None  # until a first import has shown it

    @property
    def sizes(self) -> dict[str, Size]:
        names = [name for name, dim in self.dims.items() if dim.low < dim.high]
        return {name: Size(n, name, self.dims[name].low, self.dims[name].high) for n, name in enumerate(names)}

    @property
    def extents(self) -> dict[str, int]:
        sizes = self.sizes
        return {name: extent_of(sizes.get(name, dim.low)) for name, dim in self.dims.items()}

    @property
    def sums(self) -> dict[Size, int]:
        """What the masks' lengths usually are."""
        sizes, extents, sums = self.sizes, self.extents, self.decoding.sums if self.decoding else {}
        return {sizes[name]: sum(_renamed(terms, extents)) for name, terms in sums.items() if name in sizes}

    def load(self, model: ParsedModel, consts: Mapping[str, ArrayLike] | None, given: Mapping[str, Dim]) -> Graph:
        extents, required = self.extents, self.decoding.required if self.decoding else ()
        shapes = {name: _renamed(shape, extents) for name, shape in self.shapes.items()}
        sums = {size: total for size, total in self.sums.items() if size.name in required}
        table = SizeTable(list(self.sizes.values()), self.merges_broadcasts, dims=given, sums=sums)
        return replace(import_model(model, shapes, consts, table), sums=sums)

    def replaced(self, names: Mapping[str, int | str]) -> "Domain":
        """Return the domain with numbers or other dimensions in place of these."""
        shapes = {name: _renamed(shape, names) for name, shape in self.shapes.items()}
        return replace(self, shapes=shapes, dims={name: dim for name, dim in self.dims.items() if name not in names})

    def from_zero(self, names: Collection[str]) -> "Domain":
        return replace(
            self, dims={name: replace(dim, low=0) if name in names else dim for name, dim in self.dims.items()}
        )

    def ignoring(self, model: ParsedModel, consts: Collection[str]) -> "Domain":
        """Return the domain in which the inputs that the model's side does not read are empty."""
        if not model.side:
            return self
        declared, shapes = declared_axes(model, consts), dict(self.shapes)
        read = {extent for name, shape in shapes.items() if name not in model.side.ignored for extent in shape}
        for name in model.side.ignored:
            axes = zip(declared[name] or (), shapes[name], strict=True)
            shapes[name] = tuple(x if isinstance(x, str) and x not in read else axis.extent or 0 for axis, x in axes)
        # A cache's length keeps its name, since the output grows from it.
        return replace(self, shapes=shapes, dims={x: dim if x in read else Dim(0, 0) for x, dim in self.dims.items()})

    def steps_apart(self, tokens: str) -> list["Domain"]:
        """Return the part for single tokens and the part for more, each with the usual sizes that go with it."""
        count = self.dims[tokens]
        parts = []
        for low, high in ((1, 1), (2, count.high)):
            places = [place for place, usual in enumerate(count.usual) if low <= usual <= high]
            dims = {
                name: replace(dim, usual=tuple(dim.usual[min(place, len(dim.usual) - 1)] for place in places))
                if dim.usual and places
                else dim
                for name, dim in self.dims.items()
            }
            parts.append(replace(self, dims=dims | {tokens: Dim(low, high, dims[tokens].usual if places else ())}))
        return parts

    def merged(self, first: Size, second: Size) -> "Domain":
        kept, other = (size.name for size in sorted((first, second), key=lambda size: size.number))
        dim = Dim(
            max(first.low, second.low), min(first.high, second.high), self.dims[kept].usual or self.dims[other].usual
        )
        domain = self.replaced({other: kept})
        return replace(domain, dims={**domain.dims, kept: dim}, decoding=None)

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

    def split(self, undecided: Undecided) -> list["Domain"]:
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
