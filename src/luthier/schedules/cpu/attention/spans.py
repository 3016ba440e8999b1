"""Finds the keys that a mask lets a block of rows see. The others are never read.

A phase of its own reads each row of the mask once, for all heads. Most rows are regular: zeros for one run of keys,
which hides the others. Two numbers then stand for the row, and the mask is not read again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf, prod

from luthier.graph.operands import Operand
from luthier.graph.operators.attention import HIDDEN
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.ir.builder import Builder
from luthier.ir.expressions import (
    ZERO,
    Binary,
    Compare,
    Const,
    Expr,
    IndexValue,
    Select,
    cast,
    data_index,
    maximum,
    minimum,
)
from luthier.ir.extents import most
from luthier.ir.index import Index, IndexLike, flatten, lane, least, unflatten
from luthier.ir.loops import Across, Buffer, Function, Load
from luthier.ir.types import INT32
from luthier.schedules.attention import Attention
from luthier.schedules.cpu.attention.blocks import Rows
from luthier.schedules.splitting import ceil_divide

_ROWS_PER_ITEM = 32
# With fewer keys than these, what a mask may hide would not pay for the search. A mask for each head is a bias.
_FEWEST_KEYS = 32
_FEWEST_BIASED_KEYS = 256
_FIELDS = 3  # of a row: its first key, the end of its keys, and whether it is irregular


def integer(index: IndexLike) -> Expr:
    return cast(IndexValue(index), INT32)


@contextmanager
def as_index(builder: Builder, name: str, value: Expr, highest: int) -> Iterator[Index]:
    """Yield a variable that holds a value from 0 to `highest`."""
    with builder.named(name, data_index(builder.let(value), highest + 1, ""), highest + 1) as index:
        yield index


@dataclass(frozen=True)
class Span:
    """What the rows of a block see. Where they see nothing, an end comes before its begin."""

    begin: Expr
    end: Expr
    common_begin: Expr  # of the keys that all of them see
    common_end: Expr
    irregular: Expr  # 1 if any row is
    bounds: Buffer | None  # each row's begin and then each row's end, unless all rows are alike


@dataclass(frozen=True)
class Spans:
    attention: Attention
    mask: Operand
    table: Buffer

    @staticmethod
    def of(attention: Attention) -> "Spans | None":
        """Return None if there is no mask to search."""
        mask = attention.mask
        if mask is None or mask.view.shape[-1:] != (attention.keys,):
            return None
        is_bias = len(attention.heads) > 1 and mask.view.shape[-3:-2] not in ((), (1,))
        if most(attention.keys) < (_FEWEST_BIASED_KEYS if is_bias else _FEWEST_KEYS) and attention.clears != "hidden":
            return None
        return Spans(attention, mask, Buffer("spans", INT32, prod(mask.view.shape[:-1]) * _FIELDS))

    def search(self, lanes: int) -> Function:
        """Return the phase that fills the table."""
        shape = self.mask.view.shape[:-1]
        builder = Builder("spans", ceil_divide(prod(shape), _ROWS_PER_ITEM))
        first = builder.item[0] * _ROWS_PER_ITEM
        with builder.loop("row", least(first + _ROWS_PER_ITEM, prod(shape)), first) as row:
            end = self._search_row(builder, row, HIDDEN, lanes)
            # A row with nothing else to see gives its weight to the keys that are hidden by a finite number.
            with as_index(builder, "end", end, self.attention.keys) as found, builder.when(-found):
                self._search_row(builder, row, -inf, lanes)
        return builder.finish()

    def _search_row(self, builder: Builder, row: Index, hidden: float, lanes: int) -> Expr:
        """Store the span of the keys whose mask is above `hidden`, and return its end."""
        keys, at = self.attention.keys, unflatten(row, self.mask.view.shape[:-1])
        begin, end, zeros = builder.let(integer(keys)), integer(0), integer(0)
        whole = keys // lanes
        for width, first, last in ((lanes, 0, whole), (1, whole * lanes, keys)):
            begins, ends, counts = (builder.variable(start, width) for start in (begin, end, integer(0)))
            positions = builder.variable(integer(lane(width)) + integer(first), width)
            if Index.of(last - first).high > 0:
                with builder.loop("key", last, first) as step:
                    entry = builder.let(self.mask.load((*at, step * width + lane(width))))
                    is_hidden = builder.let(entry <= hidden)
                    builder.assign(begins, Select(is_hidden, begins, minimum(begins, positions)))
                    builder.assign(positions, positions + width)
                    builder.assign(ends, Select(is_hidden, ends, positions + (1 - width)))
                    builder.assign(counts, counts + cast(Compare("==", entry, ZERO), INT32))
            begin, end = builder.let(Across("min", begins)), builder.let(Across("max", ends))
            zeros = builder.let(zeros + Across("add", counts))
        for field, value in enumerate((begin, end, cast(zeros < end - begin, INT32))):
            builder.store(self.table, row * _FIELDS + field, value)
        return end

    def span(self, builder: Builder, rows: Rows, stride: int) -> Span:
        """Combine the spans of a block's rows, of which there are at most `stride`."""
        attention, shape = self.attention, self.mask.view.shape[:-1]

        def fields(row: IndexLike) -> list[Expr]:
            number = flatten(broadcast_indices(shape, rows.place(attention, row)), shape)
            return [builder.let(Load(self.table, number * _FIELDS + field)) for field in range(_FIELDS)]

        begin, end, irregular = fields(0)
        if prod(shape[-1:] if attention.members == 1 else shape[-2:]) == 1:
            return Span(begin, end, begin, end, irregular, None)
        bounds = Buffer("bounds", INT32, 2 * stride, "scratch")
        totals = [builder.variable(value, 1) for value in (begin, end, begin, end, irregular)]
        with builder.loop("row", rows.vectors * rows.lanes) as row:
            begin, end, irregular = fields(row)
            builder.store(bounds, row, begin)
            builder.store(bounds, row + stride, end)
            combiners = (minimum, maximum, maximum, minimum, maximum)
            for total, combine, value in zip(totals, combiners, (begin, end, begin, end, irregular), strict=True):
                builder.assign(total, combine(total, value))
        begin, end, common_begin, common_end, irregular = map(builder.let, totals)
        return Span(begin, end, common_begin, common_end, irregular, bounds)


@contextmanager
def keys_to_read(
    builder: Builder, keys: int, span: Span | None, part: Index, parts: int
) -> Iterator[tuple[Index, Index]]:
    """Yield the first and the count of one part of the keys in the span."""
    if span is None and parts == 1:
        yield Index.of(0), Index.of(keys)
        return
    begin, end = (span.begin, span.end) if span else (integer(0), integer(keys))
    count = maximum(end - begin, Const(0, INT32))
    if parts > 1:
        size = Binary("divide", count + (parts - 1), Const(parts, INT32))
        skipped = minimum(size * integer(part), count)
        begin, count = begin + skipped, minimum(size, count - skipped)
    with as_index(builder, "begin", begin, keys) as first, as_index(builder, "length", count, keys) as length:
        yield first, length
