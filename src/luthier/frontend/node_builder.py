"""Adds Luthier's own operators to a graph, under the name of the ONNX node that they stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from luthier.frontend.builder import ImportBuilder
from luthier.graph.nodes import Value
from luthier.ir.extents import larger, most, require, smaller
from luthier.ir.types import DType


@dataclass(frozen=True)
class NodeBuilder:
    builder: ImportBuilder
    name: str
    operator: str

    def size_name(self, role: str, position: int | None = None) -> str:
        """Return what users call a size that data decides here: "range_limit", and "range2_limit" at the next Range."""
        names, kind = self.builder.table.names, self.operator.lower()
        earlier = sum(other == kind for _, other in names)
        node = names.setdefault((self.name, kind), f"{kind}{earlier + 1}" if earlier else kind)
        return f"{node}_{role.replace(' ', '_')}{'' if position is None else position}"

    def apply(self, operator: str, *values: Value, **attributes: Any) -> Value:
        return self.builder.apply(operator, *values, name=self.name, **attributes)

    def require(self, message: str, *conditions: int) -> None:
        """Refuse the node, or else fail each run, where one of the conditions is negative."""
        self.builder.note(self.name, require(message, *conditions))

    def require_equal(self, first: int, second: int, message: str) -> None:
        self.builder.require_equal(self.name, first, second, message)

    def constant(self, content: ArrayLike, dtype: DType) -> Value:
        return self.builder.growth.made(self.builder.of_numbers(self.name, content, dtype))

    def filled(self, shape: Sequence[int], fill: float, dtype: DType) -> Value:
        """Return a constant tensor of one value. A large one is generated at open instead of being stored."""
        return self.apply("expand", self.constant(fill, dtype), shape=tuple(shape))

    def times(self, value: Value, factor: ArrayLike) -> Value:
        return self.apply("multiply", value, self.constant(factor, value.dtype))

    def plus(self, value: Value, term: ArrayLike) -> Value:
        return self.apply("add", value, self.constant(term, value.dtype))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.apply("cast", value, to=dtype.name)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return value if value.shape == tuple(shape) else self.apply("reshape", value, shape=tuple(shape))

    def along(self, value: Value, axis: int, rank: int) -> Value:
        """Reshape the value's elements into a line, so that they broadcast along this axis of so many."""
        return self.reshape(value, (value.size, *(1,) * (rank - axis - 1)))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return self.apply("transpose", value, order=tuple(order))

    def slice(self, value: Value, ranges: Mapping[int, range]) -> Value:
        """Slice the axes in `ranges`, and keep the others whole."""
        return self.part(value, {axis: (span.start, len(span), span.step) for axis, span in ranges.items()})

    def part(self, value: Value, spans: Mapping[int, tuple[int, int, int]]) -> Value:
        """The same, given (start, count, step) for each axis. The start and the count may vary."""
        whole = [(0, extent, 1) for extent in value.shape]
        every = [spans.get(axis, span) for axis, span in enumerate(whole)]
        every = [(start if count else 0, count, 1 if count in (0, 1) else step) for start, count, step in every]
        if every == whole:
            return value
        starts, shape, steps = zip(*every, strict=True)
        return self.apply("slice", value, starts=starts, steps=steps, shape=shape)

    def pad(self, value: Value, pads: Sequence[int], *fill: Value, mode: str = "constant") -> Value:
        """Pad the value. A negative amount crops it."""
        rank = len(value.shape)
        starts = [larger(-pads[a], 0) for a in range(rank)]
        counts = [extent + smaller(pads[rank + a], 0) - starts[a] for a, extent in enumerate(value.shape)]
        cropped = f"the pads {list(pads)} crop more than all of the shape {list(value.shape)}"
        if any(most(count) < 0 for count in counts):
            shape = tuple(pads[a] + extent + pads[rank + a] for a, extent in enumerate(value.shape))
            if mode == "constant" and min(map(most, shape)) >= 0:  # nothing but padding is left
                return self.apply("expand", *(fill or [self.constant(0, value.dtype)]), shape=shape)
            raise ValueError(cropped)
        self.require(cropped, *counts)
        value = self.part(value, {axis: (starts[axis], counts[axis], 1) for axis in range(rank)})
        added = tuple(larger(amount, 0) for amount in pads)
        return self.apply("pad", value, *fill, pads=added, mode=mode) if any(added) else value
