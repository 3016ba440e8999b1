"""Emits a blocked product's register tiles against its packed panels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.extents import most, varies
from luthier.ir.index import Index, IndexLike, Indices
from luthier.ir.loops import Buffer
from luthier.ir.types import FLOAT32
from luthier.schedules.cpu.half_tiles import tile_for
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.streams import AHEAD_BYTES, Progress, Streams, prefetch_share
from luthier.schedules.cpu.tiles import Step, Tile, TileShape
from luthier.schedules.epilogue import Epilogue
from luthier.schedules.estimate import LINE_BYTES
from luthier.schedules.splitting import ceil_divide, vectors_of

Place = Callable[[Index, Index], Indices]  # the result's indices, from a tile's row and the product's columns
Lefts = Callable[[Index], Sequence[Expr | None]]  # each row's left value, at a step within a tap
Tap = tuple[IndexLike, int]  # its number, and how many there are
_LONGEST_BIASED = 160  # terms. A longer sum gains little, and a large bias would round each of its terms


def start_from_bias(builder: Builder, tile: Tile, epilogue: Epilogue, terms: int, place: Place) -> Epilogue:
    """Start a new float32 tile of a short sum from its bias, which saves an addition. Return what is left to do."""
    tail = epilogue.tail
    # On Zen 3, it is slower to store sums straight from the multipliers than to add the bias on the way.
    if not tail.bias or tail.bias[1] is tail.result or terms > _LONGEST_BIASED:
        return epilogue
    for row, totals in enumerate(tile.totals):
        for total, columns in zip(totals, tile.columns, strict=True):
            builder.assign(total, epilogue.bias(place(Index.of(row), columns)))
    return epilogue.after_bias()


@dataclass(frozen=True)
class Item:
    batch: Index
    panel: Index
    first_column: Index
    columns: int
    begin: Index  # units
    end: Index


@dataclass(frozen=True)
class Part:
    """A slice of the reduction. Between slices, each tile of the block keeps its partial sums in scratch."""

    number: Index
    count: int
    partial: Buffer
    from_zero: bool = False  # each part sums from zero and adds the earlier ones last, or a deep sum would drift

    @staticmethod
    def whole(shape: TileShape) -> "Part":
        return Part(Index.of(0), 1, Buffer("partial", shape.dot.total, 0, "scratch"))


@dataclass(frozen=True)
class PanelTiles:
    """Emits register tiles against packed panels, with their prefetches, partial sums and epilogue."""

    panels: Panels
    epilogue: Epilogue
    unroll: int
    prefetch_turns: int = 0  # how many tiles share the fetching of the next weights, if any do
    prefetch_results: bool = False
    fewest_turns: int = 0  # if their number varies: with so many, they still fetch all of the weights
    widens_panels: bool = False
    streams: bool = False  # there is usually one tile, which reads its strips straight from memory
    may_straddle: bool = False  # the results' rows need not start at a cache line
    wide: Buffer | None = None  # the current part of the current panel, as float32

    def for_part(self, builder: Builder, item: Item, part: Part) -> "PanelTiles":
        """Return the tiles for one part of the item's panel, after widening that part if they share the work."""
        if not self.widens_panels:
            return self
        panels, shape, depth = self.panels, self.panels.shape, self.panels.depth // part.count
        wide, columns = Buffer("wide", shape.dot.packed, depth * shape.width, "scratch"), most(item.columns)
        with builder.loop("step", depth) as step:
            weights = panels.vectors(
                item.batch, item.panel, part.number * depth + step, ceil_divide(columns, shape.lanes)
            )
            for within, vector in zip(vectors_of(shape.width, shape.lanes), weights, strict=False):
                builder.store(wide, step * shape.width + within, vector)
        return replace(self, wide=wide)

    @contextmanager
    def tile(self, builder: Builder, item: Item, part: Part, turn: Index, rows: int, place: Place) -> Iterator[Tile]:
        """Yield the block's tile number `turn` for the caller to sum into, and then store it."""
        shape, is_last = self.panels.shape, part.number - part.count + 1
        with builder.when(is_last if self.prefetch_results else -1):
            last = [most(item.columns) - 1] if self.may_straddle and not varies(item.columns) else []
            lines = range(0, most(item.columns), LINE_BYTES // shape.dot.total.bytes)
            for row, column in product(range(rows), [*lines, *last]):
                self.epilogue.prefetch(builder, place(Index.of(row), item.first_column + column))
        tile = tile_for(
            builder, rows, shape.width if varies(item.columns) else item.columns, shape, most(self.panels.depth)
        )
        epilogue, is_whole = self.epilogue, not varies(item.columns) and item.columns % shape.lanes == 0
        if is_whole and part.count == 1 and shape.dot.running == FLOAT32:
            epilogue = start_from_bias(
                builder, tile, epilogue, most(self.panels.depth), lambda row, at: place(row, item.first_column + at)
            )
        partial = part.partial, turn * shape.rows * shape.width, shape.width
        with builder.when(-1 if part.from_zero else part.number - 1):
            tile.load(*partial)
        with tile.summing():
            yield tile
        with builder.when(part.number - 1 if part.from_zero else -1):
            tile.add_stored(*partial)
        with builder.when(-1 - is_last):
            tile.store(*partial)

        def store(row: Index, columns: Index, total: Expr) -> None:
            epilogue.store(builder, place(row, item.first_column + columns), total)

        with builder.when(is_last):
            if varies(item.columns):
                tile.finish_part(store, item.columns)
            else:
                tile.finish(store, self.epilogue.is_large, shape.by_lane)

    def add(
        self, builder: Builder, tile: Tile, item: Item, part: Part, turn: Index, lefts: Lefts, tap: Tap, block: int = 0
    ) -> None:
        """Add the part's steps for one tap. `block` is the width of the left side's layout blocks, if it has any."""
        panels, (number, taps), depth = self.panels, tap, self.panels.depth // part.count
        run, iterations = depth // taps, ceil_divide(depth // taps, self.unroll)
        for iteration, steps in tile.steps(run, self.unroll, block):
            if self.streams:
                self._stream(builder, item, part, turn, iteration)
            elif self.prefetch_turns:
                progress = (turn * taps + number) * iterations + iteration
                self._prefetch_following(builder, item, part, progress, taps * iterations)
            products: list[Step] = []
            for step in steps:
                position, count = number * run + step, len(tile.columns)
                if self.wide:
                    rights = panels.shape.load(self.wide, position * panels.shape.width, count)
                else:
                    rights = panels.vectors(item.batch, item.panel, part.number * depth + position, count)
                products.append((lefts(part.number * run + step), rights))
            tile.add_steps(panels.shape, products)

    def _stream(self, builder: Builder, item: Item, part: Part, turn: Index, iteration: Index) -> None:
        panels, lanes = self.panels, self.panels.shape.lanes
        start, size, length = panels.offset(item.batch, item.panel, 0), self.unroll * lanes, panels.depth * lanes
        ahead = ceil_divide(min(length, AHEAD_BYTES // panels.buffer.dtype.bytes), size)
        streams = Streams(panels.buffer, start, ceil_divide(item.columns, lanes), panels.stride, length, part.count)
        streams.prefetch(builder, Progress(part.number, turn, self.prefetch_turns, iteration), size, ahead)

    def _prefetch_following(self, builder: Builder, item: Item, part: Part, progress: Index, iterations: int) -> None:
        """Prefetch one iteration's share of the next part, which after the last is the next panel's first."""
        panels, depth = self.panels, self.panels.depth // part.count
        following = panels.offset(item.batch, item.panel, (part.number + 1) * depth)
        counts = [turns * iterations for turns in (self.prefetch_turns, self.fewest_turns)]
        if panels.in_strips:
            size = panels.offset(0, 1, 0).constant
            following += (part.number + 1) // part.count * (size - panels.offset(0, 0, panels.depth))
            if part.count == 1 and size * panels.buffer.dtype.bytes <= LINE_BYTES * (counts[1] or counts[0]):
                prefetch_share(builder, panels.buffer, following, size, progress, *counts)  # one stream is enough
                return
        for column in range(0, panels.shape.width, panels.stored_width):
            start = following + panels.place(0, 0, column)
            prefetch_share(builder, panels.buffer, start, depth * panels.stored_width, progress, *counts)
