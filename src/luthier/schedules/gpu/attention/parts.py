"""Merges the parts of the keys that work-groups took apart, in a second launch."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Expr, MultiplyAdd, Unary, maximum
from luthier.ir.extents import extent_of, most
from luthier.ir.index import Index, IndexLike, Indices, flatten, greatest, lane, least
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.attention import LEAST_PEAK, Attention
from luthier.schedules.gpu.grids import each_position
from luthier.schedules.splitting import ceil_divide

MERGING_THREADS = 32


@dataclass(frozen=True)
class Parts:
    """For each part and each row: its sums, then its peak and its total."""

    attention: Attention
    most_parts: int
    most_rows: int  # that are split. More rows fill the device anyway, and their parts would take much memory

    @property
    def count(self) -> int:
        is_split = least(greatest(self.most_rows + 1 - Index.of(self.attention.rows), 0), 1)
        return extent_of(1 + is_split * (self.most_parts - 1))

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        slots = max(self.most_parts * self.most_rows, most(self.attention.rows))
        return *self.attention.heads, slots, ceil_divide(most(self.attention.width) + 2, 4) * 4

    @cached_property
    def _buffer(self) -> Buffer:
        return Buffer("parts", FLOAT32, prod(self._shape))

    def _offset(self, head: Indices, part: Index, row: Index, column: IndexLike) -> Index:
        return flatten((*head, part * self.most_rows + row, column), self._shape)

    def keep(self, builder: Builder, head: Indices, part: Index, row: Index, column: IndexLike, value: Expr) -> None:
        builder.store(self._buffer, self._offset(head, part, row, column), value)

    def merge(self, lanes: int) -> Function:
        attention, width = self.attention, self.attention.width
        shape = (*attention.heads, attention.rows, width // lanes)
        with each_position("merge", shape, MERGING_THREADS) as (builder, at):
            head, row, columns = at[:-2], at[-2], at[-1] * lanes + lane(lanes)

            def kept(column: IndexLike) -> Expr:
                return Load(self._buffer, self._offset(head, part, row, column))

            peak, total, sums = (builder.variable(*start) for start in ((LEAST_PEAK, 1), (ZERO, 1), (ZERO, lanes)))
            with builder.loop("part", self.count) as part:
                builder.assign(peak, maximum(kept(width), peak))
            with builder.loop("part", self.count) as part:
                # Only a peak of infinity gives a NaN here, and that part's total is NaN too.
                decay = builder.let(maximum(Unary("exp", kept(width) - peak), ZERO))
                builder.assign(total, MultiplyAdd(kept(width + 1), decay, total))
                builder.assign(sums, MultiplyAdd(kept(columns), decay, sums))
            place = attention.place(head, row)
            attention.epilogue.store(builder, (*place, columns), sums * attention.factor(place, peak, total))
        return builder.finish()
