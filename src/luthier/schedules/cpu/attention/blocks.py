"""The blocks of queries and of keys that the kernel takes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from luthier.ir.builder import Builder
from luthier.ir.index import Index, IndexLike, Indices, lane, least
from luthier.schedules.attention import Attention


@dataclass(frozen=True)
class Rows:
    """A block of one head's rows. In scratch they lie across the lanes, and the last fills its vector."""

    head: Indices
    first: Index
    count: Index
    lanes: int

    @property
    def vectors(self) -> Index:
        return (self.count + self.lanes - 1) // self.lanes

    def vector_loop(self, builder: Builder) -> Iterator[Index]:
        with builder.loop("vector", self.vectors) as vector:
            yield vector * self.lanes + lane(self.lanes)

    def place(self, attention: Attention, row: IndexLike) -> Indices:
        """Return the place of a row of the block, or of the last if it lies beyond."""
        return attention.place(self.head, self.first + least(row, self.count - 1))


@dataclass(frozen=True)
class Keys:
    """One of the blocks of keys that a block of rows goes through. Only a sole block may be empty."""

    number: Index
    first: Index
    count: Index
    later: Index  # how many keys follow
