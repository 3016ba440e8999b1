"""Blocked matrix products, for matmul, direct convolution and the auto-scheduler: knobs, loops and estimate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from luthier.ir.builder import Builder
from luthier.ir.extents import larger, most, smaller, varies
from luthier.ir.index import Index
from luthier.ir.loops import Buffer
from luthier.schedules.cpu.panel_tiles import Item, PanelTiles, Part
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.streams import mean_slowdown
from luthier.schedules.cpu.tiles import LINE, TileShape, choose_tile, with_spare_rows
from luthier.schedules.dots import FLOATS, HALVES, LONGEST_RUN, Dot
from luthier.schedules.epilogue import Epilogue, Tail
from luthier.schedules.estimate import LINE_BYTES, Work, crowding, product_cycles
from luthier.schedules.long_sums import LONGEST_SUM
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide, counts_up_to, divisors, even_tiles, piece_at, share
from luthier.target.hardware import Target

_SHORTEST_PART = 256  # of the depth: a shorter one spends too long on its partial sums
_STREAMED_PART = 64  # so that a wide tile's part stays in L1
_WIDENED_STORE_CYCLES = 3  # for a vector, since no arithmetic overlaps it
_MOST_STREAMED = 4  # multiply-adds for a cache line of weights
_MOST_FREE_ROWS = 9  # of a matrix. Each is a stream from L2, and 13 measure 6% slower than 8
_ROWS_OF_FEW = 192  # that a block may grow to, if it is there for a thread and not for a cache


@dataclass(frozen=True)
class Extents:
    """`batches` products, each of `lines` by `length` rows against `depth` by `columns` weights.

    A tile stays within a line. The depth is `taps` runs of consecutive values.
    """

    batches: int
    lines: int
    length: int
    columns: int
    depth: int
    taps: int = 1
    row_stride: int = 1  # elements between the values that neighbouring rows read
    dot: Dot = FLOATS  # the depth and the stride count its words
    result_size: int = 4  # bytes of an element
    in_strips: bool = False  # how the weights are packed: see `Panels`

    @property
    def row_bytes(self) -> int:
        """About the bytes of one row of the left side."""
        return max(self.dot.total.bytes, self.dot.packed.bytes) * self.depth


@dataclass(frozen=True)
class Product:
    """The blocking of a matrix product. Work items are ordered by column group, then block of rows, then panel."""

    extents: Extents
    tile: TileShape
    unroll: int
    parts: int  # of the depth. Each meets all of a block's rows before the next, so that its weights stay in cache
    blocks: int  # a block's rows should stay in cache while the panels pass
    column_groups: int  # more than one gives threads different weights instead of different rows
    prefetch_weights: bool
    prefetch_results: bool
    threads: int
    widens_panels: bool = False  # narrow weights are widened into scratch once for a block, and not by each tile
    cached_rows: int = 0  # that a block of a matrix may grow to and still stay in L2
    usual: "Product | None" = None  # that this was resized from

    def resized(self, extents: Extents) -> "Product":
        """Return the same blocking for extents that vary. Blocks keep about their size, so their number varies."""
        if extents == self.extents:
            return self
        resized = replace(self, extents=extents, usual=self, parts=1 if varies(extents.depth) else self.parts)
        if varies(extents.columns, extents.depth):
            resized = replace(resized, column_groups=1, prefetch_weights=False)
        group = gcd(self.blocks, self.threads)
        blocks = group * ceil_divide(resized.units, group * resized.most_units)
        if self._has_spare_cache:
            # Each block reads all of the weights, so past the usual size blocks grow before they multiply.
            blocks = group * ceil_divide(resized.units, group * self.most_units)
            blocks = smaller(blocks, self.blocks * ceil_divide(resized.units, self.blocks * resized.most_units))
        return replace(resized, blocks=blocks)

    @property
    def _has_spare_cache(self) -> bool:
        """Whether there are a few more blocks than threads, and the cache is not the reason."""
        is_small = self.most_units * self.tile.rows < self.cached_rows
        return is_small and self.threads < self.blocks <= 2 * self.threads

    @property
    def most_units(self) -> int:
        """The most units in a block."""
        if (usual := self.usual) is None:
            return ceil_divide(self.units, self.blocks)
        rows = ceil_divide(usual.extents.lines * usual.extents.length, usual.blocks)
        rows = max(rows * 3 // 2, _ROWS_OF_FEW) if usual.blocks <= self.threads else rows
        rows = usual.cached_rows if usual._has_spare_cache else rows
        return ceil_divide(rows, usual.extents.length if self.extents.lines != 1 else self.tile.rows)

    @property
    def panels(self) -> int:
        return ceil_divide(self.extents.columns, self.tile.width)

    @property
    def tiles_per_line(self) -> int:
        return ceil_divide(self.extents.length, self.tile.rows)

    @property
    def units(self) -> int:
        """The number of units that blocks divide: lines, or tiles if there is only one line."""
        return self.extents.lines if self.extents.lines != 1 else self.tiles_per_line

    @property
    def tiles_per_block(self) -> int:
        return larger(1, self.units // self.blocks) * (self.tiles_per_line if self.extents.lines != 1 else 1)

    @property
    def streams_weights(self) -> bool:
        """Whether weights are used as fast as they arrive, so that no arithmetic is left to hide a prefetch behind."""
        vectors_per_line = LINE_BYTES // (self.tile.dot.stored.bytes * self.tile.lanes)
        return self.extents.lines * self.extents.length * vectors_per_line <= _MOST_STREAMED

    @property
    def is_one_tile(self) -> bool:
        """Whether a single tile reads each strip of weights, straight from memory."""
        return self.extents.in_strips and self.units == 1 and not self.widens_panels

    def for_more_rows(self, target: Target) -> "Product":
        """Return a blocking of one tile that also suits a few: each has more rows, and they share short parts."""
        # A float16 tile keeps partial sums only if its sum is longer than a run.
        parts = max(_part_counts(self.extents, LONGEST_RUN if self.tile.dot == HALVES else _STREAMED_PART))
        return replace(self, tile=with_spare_rows(self.tile, target), parts=parts)

    def builder(self, name: str) -> Builder:
        return Builder(name, self.extents.batches, self.column_groups, self.blocks, self.panels // self.column_groups)

    def item(self, builder: Builder) -> Iterator[Item]:
        """Yield the current work item, in one branch for whole panels and in another for a narrower last panel."""
        batch, group, block, within = builder.item
        panel = group * (self.panels // self.column_groups) + within
        for first, columns in piece_at(builder, panel, self.extents.columns, self.tile.width):
            yield Item(batch, panel, first, columns, *share(block, self.blocks, self.units))

    def row_tiles(self, builder: Builder, item: Item) -> Iterator[tuple[Index, Index, int]]:
        """Loop over the tiles of an item of one line, yielding (number, first row, rows)."""
        return even_tiles(builder, self.extents.length, self.tile.rows, item.begin, item.end, self.tile.dot.band)

    def tiles(self, panels: Panels, epilogue: Epilogue) -> PanelTiles:
        # Where there are many blocks, they keep their usual size.
        sized = self.usual if self.usual and self.usual.blocks > 2 * self.threads else self
        turns = sized.tiles_per_block * self.prefetch_weights
        usual = max(3, ceil_divide(self.usual.tiles_per_block, 4)) if self.usual and varies(turns) else 0
        streams = self.prefetch_weights and (self.usual or self).is_one_tile
        tiles = PanelTiles(panels, epilogue, self.unroll, turns, self.prefetch_results, usual, self.widens_panels)
        return replace(tiles, streams=streams, may_straddle=self.extents.in_strips)

    def depth_parts(self, builder: Builder) -> Iterator[Part]:
        tiles = self.most_units * (self.tiles_per_line if self.extents.lines != 1 else 1)
        partial = Buffer("partial", self.tile.dot.total, tiles * self.tile.rows * self.tile.width, "scratch")
        with builder.loop("part", self.parts) as number:
            yield Part(number, self.parts, partial, most(self.extents.depth) > LONGEST_SUM)

    def work(self, target: Target, tail: Tail, source_bytes: int, cold_weights: bool = True) -> Work:
        extents, tile = self.extents, self.tile
        prefetched = self.prefetch_weights and (self.is_one_tile or not self.streams_weights)
        work = Work(extents.batches * self.blocks * self.panels, prefetched=prefetched, notes=tile.notes)
        finish = (tail.cycles + 2 * (self.parts - 1)) * tile.lanes / target.lanes(tile.dot.total.bytes)
        loops = (3 * extents.taps + 12) * self.parts - 12
        depth = extents.depth * tile.cost(extents.depth)
        whole, rest = divmod(extents.columns, tile.width)
        for count, vectors in ((whole, tile.vectors), (rest > 0, ceil_divide(rest, tile.lanes))):
            sizes = extents.length, tile.rows, vectors
            line = product_cycles(target, *sizes, depth, self.unroll, finish, tile.dot.matrix)
            work.cycles += extents.batches * extents.lines * count * (line + loops * self.tiles_per_line)
        work.cycles *= crowding(tile.rows, tile.dot.size * tile.dot.group * extents.row_stride)
        if extents.in_strips:
            work.cycles *= 1 + 0.015 * max(0, tile.rows - _MOST_FREE_ROWS)
            if target.address_bits == 32 and tile.vectors > 2:  # too few registers for each strip's address
                work.cycles *= 1.1
        tiles = extents.batches * extents.lines * self.tiles_per_line * self.panels
        work.cycles += tiles * (0.3 * extents.depth / self.unroll * self.prefetch_weights + 6 * self.prefetch_results)
        rows = extents.lines * extents.length
        stored_bytes = tile.dot.stored.bytes * extents.depth * tile.width
        panel_bytes = tile.dot.packed.bytes * extents.depth * tile.width if self.widens_panels else stored_bytes
        widenings = extents.batches * self.blocks * self.panels if self.widens_panels else tiles
        widening = tile.dot.widening_cost(target) / 2 + _WIDENED_STORE_CYCLES * self.widens_panels
        work.cycles += widenings * extents.depth * tile.vectors * widening
        result_bytes = extents.result_size * extents.batches * rows * extents.columns
        stored = ceil_divide(extents.columns, tile.lanes) / tile.vectors if extents.in_strips else self.panels
        weight_bytes = extents.batches * stored * stored_bytes
        block_bytes = source_bytes / extents.batches / self.blocks
        passing = extents.result_size * rows / self.blocks * tile.width * (1 + tail.streams)
        # While one part of a panel is used, the next is arriving.
        part_bytes = panel_bytes / self.parts
        work.read(target, tiles * panel_bytes, 2 * part_bytes + tile.rows * extents.row_bytes / self.parts)
        work.read(target, source_bytes * (self.panels - 1), block_bytes + 2 * panel_bytes + passing)
        work.l2_bytes += 2 * source_bytes * self.panels * self.widens_panels  # writing a panel evicts the rows
        group_bytes = weight_bytes / extents.batches / self.column_groups
        again = weight_bytes * (self.blocks - 1) * (0.5 if self.prefetch_weights else 1.5)
        work.read(target, again, group_bytes + block_bytes + passing * self.panels)
        # Results are written a panel at a time. Short, scattered runs defeat the hardware's prefetcher.
        stalls = (0.6 if self.prefetch_results else 1.0) * (1 + min(0.5, passing / target.l1_bytes))
        flowing = source_bytes * self.column_groups + result_bytes * (1 + tail.streams) * stalls
        work.read(target, flowing, (source_bytes + result_bytes) / target.threads + weight_bytes)
        if extents.batches == 1 and (self.blocks < target.threads or self.column_groups > 1):
            work.split_by_columns(target, source_bytes, result_bytes * (1 + tail.streams))
        if cold_weights:
            # Threads that share their weights each wait for all of them.
            shared = self.blocks > 1 and self.column_groups == 1 and extents.batches == 1 and target.threads > 1
            work.weight_bytes = weight_bytes * (1.5 if shared else 1)
            if extents.in_strips:
                work.weight_bytes *= mean_slowdown(ceil_divide(extents.columns, tile.lanes), tile.vectors)
            work.cycles += weight_bytes / 8 * max(0.0, 1 - self.tiles_per_block * tile.rows / 16) * (self.blocks > 1)
        if self.blocks <= target.threads * 4 and self.blocks > 1:
            work.evenness = (ceil_divide(self.units, self.blocks) * self.blocks / self.units) ** 0.25
        work.notes |= {"block_in_l2": block_bytes / target.l2_bytes, "panel_in_l1": part_bytes / target.l1_bytes}
        work.notes |= {"tiles_per_block": self.tiles_per_block, "depth": extents.depth // self.parts}
        return work


def choose_unroll(choose: Choose, target: Target, run: int, dot: Dot = FLOATS) -> int:
    if run <= 4:
        return choose("unroll", [run])
    if dot.matrix:  # a vector of left values lasts two steps
        return choose("unroll", [2, 4])
    if not target.has_lane_products:
        return choose("unroll", [2, 4, *([8] if run >= 64 else [])])
    if dot.packed.bytes == 2:
        return choose("unroll", [8 if run >= 8 else 4])
    # A vector of left values lasts four steps. With few registers, LLVM spills a second one.
    return choose("unroll", [4, *([8] if run >= 64 and target.registers > 16 else [])])


def _part_counts(extents: Extents, shortest: int) -> list[int]:
    run = extents.depth // extents.taps
    fitting = (count for count in divisors(run) if run // count % LINE == 0 and extents.depth // count >= shortest)
    return sorted({1, *fitting})


def choose_product(choose: Choose, target: Target, extents: Extents, in_parts: bool = False) -> Product:
    tile = choose_tile(choose, target, extents.length, extents.columns, dot=extents.dot)
    run = extents.depth // extents.taps
    several_tiles = extents.lines * extents.length > tile.rows
    parts = choose("depth_parts", _part_counts(extents, _SHORTEST_PART) if several_tiles else [1]) if in_parts else 1
    unroll = choose_unroll(choose, target, run // parts, extents.dot)
    units = extents.lines if extents.lines > 1 else ceil_divide(extents.length, tile.rows)
    blocks = choose("blocks", counts_up_to(units))
    panels = ceil_divide(extents.columns, tile.width)
    groups = [count for count in divisors(panels) if count <= max(4, target.threads) and (count == 1 or blocks > 1)]
    column_groups = choose("column_groups", groups)
    weights, results = choose("prefetch_weights", (False, True)), choose("prefetch_results", (False, True))
    # The search for a default starts from the first answer, and the best tile depends on it.
    widens = bool(extents.dot.narrow) and choose("widen_panels", (several_tiles, not several_tiles))
    product = Product(extents, tile, unroll, parts, blocks, column_groups, weights, results, target.threads, widens)
    if not extents.in_strips or extents.lines != 1:
        return product
    return replace(product, cached_rows=min(_ROWS_OF_FEW, target.l2_bytes // 2 // extents.row_bytes))
