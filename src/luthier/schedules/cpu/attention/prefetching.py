"""Prefetches keys and values a few lines in each turn of a loop. All at once, they would stall it."""

from dataclasses import dataclass

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.extents import most
from luthier.ir.index import Index, IndexLike, Indices, least
from luthier.schedules.attention import Attention
from luthier.schedules.cpu.attention.blocks import Keys
from luthier.schedules.estimate import LINE_BYTES
from luthier.schedules.splitting import ceil_divide

_MOST_LINES = 16  # of one operand in a turn. The processor's own prefetcher must find the rest


def _line(operand: Operand) -> int:
    """Return how many of the operand's elements fill a cache line."""
    return LINE_BYTES // operand.buffer.dtype.bytes


def prefetch_row(builder: Builder, operand: Operand, at: Indices, first: IndexLike, count: int, level: int) -> None:
    """Prefetch `count` elements along the last axis."""
    for start in range(0, most(count), _line(operand))[:_MOST_LINES]:
        builder.prefetch(operand.buffer, operand.address((*at, first + start)), level)


@dataclass(frozen=True)
class Prefetcher:
    """With few rows, time goes on reading memory, which must never idle. So the next block `streams` into L1: half of
    it while this one is scored, and half while it is mixed. With many rows, there is ample time while scoring.
    """

    builder: Builder
    attention: Attention
    head: Indices
    keys: Keys
    streams: bool

    def while_scoring(self, start: Index, count: int, turn: IndexLike, turns: int) -> None:
        """Call this in each of the turns that score `count` keys of the block."""
        attention, first = self.attention, self.keys.first + start
        if self.streams:
            self._share(attention.key, self._next + start // 2, ceil_divide(count, 2), turn, turns)
            self._share(attention.value, self._next + start // 2, ceil_divide(count, 2), turn, turns)
        else:
            self._share(attention.key, first + 2 * count, count, turn, turns)
            self._share(attention.value, first, count, turn, turns)

    def while_mixing(self, start: Index, count: int, column: Index, columns: int) -> None:
        """Call this before mixing these columns of `count` values of the block."""
        for number in range(count // 2 * self.streams):
            at = (*self.head, self._next + self.keys.count // 2 + start // 2 + number)
            for operand in (self.attention.key, self.attention.value):
                prefetch_row(self.builder, operand, at, column, columns, level=1)

    @property
    def _next(self) -> Index:
        """The first key of the next block, or an earlier one, so that nothing is fetched in vain."""
        return self.keys.first + least(self.keys.later, self.keys.count)

    def _share(self, operand: Operand, first: Index, count: int, turn: IndexLike, turns: int) -> None:
        lines = ceil_divide(most(operand.view.shape[-1]), _line(operand))
        share = ceil_divide(count * lines, turns)
        for line in (turn * share + number for number in range(min(share, _MOST_LINES))):
            offset = operand.address((*self.head, first + line // lines, line % lines * _line(operand)))
            self.builder.prefetch(operand.buffer, offset, level=1 if self.streams else 2)
