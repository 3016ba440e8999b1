"""The product of the weights and the values, and the merging of parts of the keys that threads took apart."""

from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod
from operator import add

from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Expr, MultiplyAdd, Unary, maximum
from luthier.ir.extents import most
from luthier.ir.index import Index, IndexLike, Indices, flatten
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.attention import Attention
from luthier.schedules.cpu.attention.blocks import Keys, Rows
from luthier.schedules.cpu.attention.prefetching import Prefetcher
from luthier.schedules.cpu.attention.softmax import Softmax
from luthier.schedules.cpu.tiles import LINE, Emit, Step, Tile, TileShape
from luthier.schedules.splitting import ceil_divide, depth_steps, even_tiles, pieces, vector_loop


@dataclass(frozen=True)
class Mixer:
    attention: Attention
    softmax: Softmax
    tile: TileShape
    unroll: int
    streams: bool

    @cached_property
    def _stride(self) -> int:
        return ceil_divide(most(self.attention.width), LINE) * LINE

    @cached_property
    def _sums(self) -> Buffer:
        """[row][column], over the earlier blocks of keys."""
        return Buffer("sums", FLOAT32, self.softmax.stride * self._stride, "scratch")

    def mix(self, builder: Builder, rows: Rows, keys: Keys, emit: Emit) -> None:
        """Add a block of values to the rows' sums. After the last, call `emit(row, columns, sums)`."""
        count = rows.count if rows.count.terms else rows.count.constant
        for column, columns in pieces(builder, self.attention.width, self.tile.width):
            for _, start, size in even_tiles(builder, count, self.tile.rows):
                tile = Tile(builder, size, columns, self.tile.lanes, padded=False)
                self._multiply(builder, tile, rows.head, keys, start, column)
                corner = start * self._stride + column
                with builder.when(keys.number - 1):
                    for row, totals in enumerate(tile.totals):
                        decay = builder.let(Load(self.softmax.decays, start + row))
                        for total, part in zip(totals, tile.columns, strict=True):
                            earlier = Load(self._sums, corner + row * self._stride + part)
                            builder.assign(total, MultiplyAdd(earlier, decay, total))
                with builder.when(keys.later - 1):
                    tile.store(self._sums, corner, self._stride)
                with builder.when(-keys.later):
                    tile.finish(_shifted(emit, start, column), self.attention.epilogue.is_large, self.tile.by_lane)

    def _multiply(self, builder: Builder, tile: Tile, head: Indices, keys: Keys, start: Index, column: Index) -> None:
        attention, weights, stride = self.attention, self.softmax.scores, self.softmax.stride
        prefetcher = Prefetcher(builder, attention, head, keys, self.streams)
        for _, steps in depth_steps(builder, keys.count, self.unroll):
            prefetcher.while_mixing(steps[0], len(steps), column, sum(part.lanes for part in tile.columns))
            products: list[Step] = []
            for key in steps:
                lefts = [Load(weights, key * stride + start + row) for row in range(len(tile.totals))]
                rights = [attention.load_value((*head, keys.first + key, column + part)) for part in tile.columns]
                products.append((lefts, rights))
            tile.add_steps(self.tile, products)


def _shifted(emit: Emit, first_row: Index, first_column: Index) -> Emit:
    return lambda row, columns, total: emit(first_row + row, first_column + columns, total)


@dataclass(frozen=True)
class Parts:
    """For each part of the keys and each row: its sums, then its peak and its total."""

    attention: Attention
    count: int

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        attention = self.attention
        return *attention.heads, self.count, attention.rows, ceil_divide(most(attention.width) + 2, LINE) * LINE

    @cached_property
    def _buffer(self) -> Buffer:
        return Buffer("parts", FLOAT32, prod(self._shape))

    def _offset(self, head: Indices, part: IndexLike, row: Index, column: IndexLike) -> Index:
        return flatten((*head, part, row, column), self._shape)

    def keeping(self, builder: Builder, rows: Rows, part: Index) -> Emit:
        def keep(row: Index, columns: Index, total: Expr) -> None:
            builder.store(self._buffer, self._offset(rows.head, part, rows.first + row, columns), total)

        return keep

    def keep_totals(self, builder: Builder, rows: Rows, part: Index, softmax: Softmax) -> None:
        with builder.loop("row", rows.count) as row:
            for column, source in enumerate((softmax.peaks, softmax.totals)):
                self.keeping(builder, rows, part)(row, Index.of(self.attention.width + column), Load(source, row))

    def merge(self, lanes: int) -> Function:
        """Return the phase that stores the results. It is too little work to share."""
        attention, builder = self.attention, Builder("merge", 1)
        with builder.nest("head", attention.heads) as head, builder.loop("row", attention.rows) as row:

            def parts(column: IndexLike) -> list[Expr]:
                return [Load(self._buffer, self._offset(head, part, row, column)) for part in range(self.count)]

            def weighted(column: IndexLike) -> Expr:
                return reduce(add, (value * decay for value, decay in zip(parts(column), decays, strict=True)))

            place, peak = attention.place(head, row), builder.let(reduce(maximum, parts(attention.width)))
            # Only a peak of infinity gives a NaN here, and that part's total is NaN too.
            decays = [builder.let(maximum(Unary("exp", own - peak), ZERO)) for own in parts(attention.width)]
            factor = builder.let(attention.factor(place, peak, weighted(attention.width + 1)))
            for columns in vector_loop(builder, attention.width, lanes):
                attention.epilogue.store(builder, (*place, columns), weighted(columns) * factor)
        return builder.finish()
