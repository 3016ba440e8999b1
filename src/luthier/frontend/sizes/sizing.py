"""Builds a graph whose shapes vary: it makes extents agree, and follows the arithmetic that models do on shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from luthier.errors import outside_range, quoted
from luthier.frontend.sizes.bounds import Bounds, Interval
from luthier.frontend.sizes.float_sizes import reals, truncated
from luthier.frontend.sizes.shape_arithmetic import LARGEST_SHAPE, compute_on_extents
from luthier.graph.builder import GraphBuilder, constant
from luthier.graph.nodes import Node, Value
from luthier.graph.pool import ArrayPool
from luthier.ir.evaluate import Array
from luthier.ir.extents import (
    Dim,
    Unequal,
    change_extents,
    extent_of,
    fewest,
    larger,
    most,
    require,
    sizes_in,
    smaller,
    varies,
)
from luthier.ir.index import Index, Size
from luthier.ir.tensors import Shape
from luthier.ir.types import DType


class SameSize(Exception):
    """Two of the inputs' sizes have to be equal, so importing starts again with one for both."""

    def __init__(self, first: Size, second: Size, may_broadcast: bool) -> None:
        self.first, self.second, self.may_broadcast = first, second, may_broadcast


@dataclass
class SizeTable:
    """What all the builders of one model know of its sizes."""

    sizes: list[Size] = field(default_factory=list)  # by number
    # Whether sizes of the inputs that meet in a broadcast are taken for equal, although one might be 1.
    merges_broadcasts: bool = False
    numbers: dict[Value, Array] = field(default_factory=dict)  # of values that follow from sizes, as extents
    dims: Mapping[str, Dim] = field(default_factory=dict)  # the user's ranges, which may name sizes that data decides
    names: dict[tuple[str, str], str] = field(default_factory=dict)  # their prefixes, by node and operator
    sources: dict[Size, Value] = field(default_factory=dict)  # the scalar that each is taken from
    counters: dict[Value, Interval] = field(default_factory=dict)  # of loops
    sums: Mapping[Size, int] = field(default_factory=dict)  # inputs' sizes that must equal a sum of others
    draws: Iterator[int] = field(default_factory=count)  # numbers the random nodes

    def add(self, name: str, low: int, high: int) -> Size:
        """Return a new size that data decides."""
        while any(size.name == name for size in self.sizes):
            name += "'"
        self.sizes.append(Size(len(self.sizes), name, low, high, from_data=True))
        return self.sizes[-1]


class SizingBuilder(GraphBuilder):
    def __init__(
        self, outer: Self | None = None, pool: ArrayPool | None = None, table: SizeTable | None = None
    ) -> None:
        super().__init__(outer.pool if outer else pool)
        self._outer = outer
        self.table: SizeTable = outer.table if outer else table or SizeTable()
        self.bounds = Bounds(self.producer, self.numbers, self.table.counters)
        self.sizes_by_source: dict[object, int] = {}  # a size that a body sets means nothing outside it

    def input(self, name: str, shape: Shape, dtype: DType) -> Value:
        """Return an input, in whose shape each size that must equal a sum is written as that sum."""
        value = super().input(name, shape, dtype)
        summed = {extent_of(size): total for size, total in self.table.sums.items()} if self._outer is None else {}
        if summed.keys().isdisjoint(shape):
            return value
        for axis, extent in enumerate(shape):
            if (total := summed.get(extent)) is not None:
                message = f"axis {axis} of input {quoted(name)} must cover the cached tokens and the new ones ({total})"
                self.requirements |= dict.fromkeys(require(message, total - extent, extent - total))
        return self.crop(value, tuple(summed.get(extent, extent) for extent in shape), name=name)

    def producer(self, value: Value) -> Node | None:
        """Return the node that computes a value, here or in an enclosing graph."""
        return self.producers.get(value) or (self._outer.producer(value) if self._outer else None)

    def sized(self, source: object) -> int | None:
        """Return the extent that was already taken from this source, here or in an enclosing graph."""
        return self.sizes_by_source.get(source, self._outer.sized(source) if self._outer else None)

    def counters(self) -> list[Value]:
        """Return the counters of the loops around this graph, the outermost first."""
        return [*self._outer.counters(), *filter(self.table.counters.__contains__, self.inputs)] if self._outer else []

    def inputs_behind(self, *values: Value) -> list[Value]:
        """Return the model's inputs whose elements these values are computed from."""
        seen, pending = set(values), list(values)
        while pending:
            if node := self.producer(pending.pop()):
                counted = (self.table.sources.get(size) for size in sizes_in(node.attributes))
                found = {*node.inputs, *filter(None, counted)} - seen
                pending += found
                seen |= found
        return self._outer.inputs_behind(*seen) if self._outer else [x for x in self.inputs if x in seen]

    def numbers(self, value: Value) -> Array | None:
        """Return the elements of a constant, or of a value that follows from sizes. None for any other value."""
        return self.stored(value).constant if value.is_fixed else self.table.numbers.get(value)

    def of_numbers(self, name: str, numbers: ArrayLike, dtype: DType) -> Value:
        """Return a value with these elements, of which some may be extents that vary."""
        array = np.asarray(numbers)
        if array.dtype != object or not varies(*array.flat):
            return constant(name, numbers, dtype)
        fixed = constant(name, np.reshape([0 if varies(x) else x for x in array.flat], array.shape), dtype)
        extents = tuple(x if varies(x) else 0 for x in array.flat)
        value = GraphBuilder.apply(self, "plus_extents", fixed, name=name, extents=extents)
        self.table.numbers[value] = array
        return value

    def size_from(self, scalar: Value, name: str, low: int, high: int, node: str, room: int | None = None) -> int:
        """Return an integer's value as an extent. A run in which it is not from `low` to `high` fails at `node`.

        A count gives the `room` that it cannot exceed, so that the usual sizes keep within that too.
        """
        extent = self.set_size(self.table.add(name, low, high), scalar, node)
        if room is not None:
            self.note(node, require(f"the size {name} is more than {room}", room - extent))
        return extent

    def set_size(self, size: Size, scalar: Value, node: str) -> int:
        name = size.name.rstrip("'")
        message = f"{outside_range(name)} {size.low}..{size.high}"
        self.unfolded("set_size", scalar, name=node, number=size.number, low=size.low, high=size.high, message=message)
        self.table.sources[size] = scalar
        return extent_of(size)

    def apply(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        name = name or operator
        while True:
            try:
                result = super().apply(operator, *values, name=name, **attributes)
                break
            except Unequal as unequal:
                values, attributes = self._reconciled(unequal, name, values, attributes)
        follows = (
            self.table.sizes and not result.is_fixed and not varies(*result.shape) and result.size <= LARGEST_SHAPE
        )
        if follows and all(value.is_fixed or value in self.table.numbers for value in values):
            given = [np.asarray(self.numbers(value)) for value in values]
            if (numbers := compute_on_extents(operator, values, given, attributes, result.dtype)) is not None:
                return self.of_numbers(name, numbers, result.dtype)
        if follows and operator == "cast" and values[0].dtype.is_float and result.dtype.kind in ("int", "uint"):
            floats = reals(values[0], self.producer, self.numbers)
            if floats is not None and (numbers := truncated(floats, result.dtype)) is not None:
                return self.of_numbers(name, numbers, result.dtype)
        return result

    def require_equal(self, name: str, first: int, second: int, message: str) -> None:
        if first != second:
            self._merge((first, second), may_broadcast=False)
            self.note(name, require(message, first - second, second - first))

    def _merge(self, pair: tuple[int, int], may_broadcast: bool) -> None:
        """Start again with one size for both, if they are sizes of the inputs."""
        first, second = (Index.of(extent).lone_atom() for extent in pair)
        if isinstance(first, Size) and isinstance(second, Size) and not (first.from_data or second.from_data):
            overlap = max(first.low, second.low) <= min(first.high, second.high)
            if overlap and self._outer is None and (self.table.merges_broadcasts or not may_broadcast):
                raise SameSize(first, second, may_broadcast)

    def _reconciled(
        self, unequal: Unequal, name: str, values: Sequence[Value], attributes: Mapping[str, Any]
    ) -> tuple[tuple[Value, ...], dict[str, Any]]:
        """Return the inputs and attributes with the two extents written alike, and have runs check that they may be."""
        kept, other = sorted((unequal.first, unequal.second), key=lambda extent: (varies(extent), len(repr(extent))))
        may_broadcast = unequal.axis is not None and (_may_be_one_alone(kept, other) or _may_be_one_alone(other, kept))
        self._merge((kept, other), may_broadcast)
        if unequal.axis is not None and may_broadcast:
            return self._stretched(unequal, unequal.axis, name, values, attributes)
        self.require_equal(name, kept, other, str(unequal))

        def alike(extents: Any) -> Any:
            return change_extents(extents, lambda extent: kept if extent == other else extent)

        def viewed(value: Value) -> Value:
            return self.crop(value, alike(value.shape), name=name) if other in value.shape else value

        if not any(other in value.shape for value in values) and alike(attributes) == attributes:
            raise unequal
        return tuple(map(viewed, values)), alike(attributes)

    def _stretched(
        self, unequal: Unequal, axis: int, name: str, values: Sequence[Value], attributes: Mapping[str, Any]
    ) -> tuple[tuple[Value, ...], dict[str, Any]]:
        """Broadcast along an axis on which the run decides which side, if either, is 1."""
        pair = unequal.first, unequal.second
        extent = next((x for x in pair if not fewest(x) <= 1 <= most(x)), larger(*pair) * smaller(1, smaller(*pair)))
        self.note(name, require(str(unequal), *(-smaller(abs(x - 1), abs(x - extent)) for x in pair)))

        def differs(shape: Sequence[int]) -> bool:
            return len(shape) >= -axis and shape[axis] in pair and shape[axis] != extent

        def stretched(value: Value) -> Value:
            own = {"axis": len(value.shape) + axis, "extent": extent}
            return self.apply("stretch", value, name=name, **own) if differs(value.shape) else value

        shape = list(attributes.get("shape", ()))
        if differs(shape):
            shape[axis] = extent
            attributes = {**attributes, "shape": tuple(shape)}
        elif not any(differs(value.shape) for value in values):
            raise unequal
        return tuple(map(stretched, values)), dict(attributes)


def _may_be_one_alone(extent: int, other: int) -> bool:
    """Whether there may be sizes at which the extent is 1 and the other is not."""
    return varies(extent) and fewest(abs(extent - 1) + 1 - smaller(abs(other - 1), 1)) == 0
