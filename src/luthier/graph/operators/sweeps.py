"""Visits every element of a shape, so that the same loops can be written for a processor and for a GPU."""

from collections.abc import Iterator
from math import prod

from luthier.graph.operators.procedures import vectors
from luthier.ir.builder import Builder
from luthier.ir.extents import larger, smaller
from luthier.ir.index import Indices, least, unflatten
from luthier.ir.tensors import Shape

_ITEM_ELEMENTS = 1 << 13  # fewer are not worth waking another thread for


class Sweep:
    """The first `depth` axes number the lines, and the others a line's elements.

    On a processor, a work item has whole lines and moves vectors. On a GPU, with `threads`, a thread has one element.
    """

    def __init__(self, name: str, shape: Shape, depth: int, threads: int) -> None:
        self._shape, self._depth = shape, depth
        self._items = larger(1, smaller(prod(shape[: depth - 1]), prod(shape) // _ITEM_ELEMENTS))
        self.builder = Builder(
            name, (prod(shape) + threads - 1) // threads if threads else self._items, threads=threads
        )
        self._position = self.builder.item[0] * threads + self.builder.thread

    def lines(self) -> Iterator[Indices]:
        builder, outer = self.builder, self._shape[: self._depth - 1]
        if builder.threads:
            with builder.when(prod(self._shape) - 1 - self._position):
                yield unflatten(self._position, self._shape)[: self._depth]
            return
        begin, end = (least((builder.item[0] + side) * prod(outer) // self._items, prod(outer)) for side in (0, 1))
        with builder.loop("group", end, begin) as group, builder.loop("line", self._shape[self._depth - 1]) as line:
            yield *unflatten(group, outer), line

    def rest(self) -> Iterator[Indices]:
        """Yield the other indices of the current line's elements."""
        inner = self._shape[self._depth :]
        if self.builder.threads or not inner:
            yield unflatten(self._position, self._shape)[self._depth :] if inner else ()
            return
        with self.builder.nest("axis", inner[:-1]) as middle:
            yield from ((*middle, columns) for columns in vectors(self.builder, inner[-1]))
