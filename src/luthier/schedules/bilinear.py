"""The loop nest that Winograd and Strassen share. Each supplies its transforms and its weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, IndexLike, flatten, greatest, least, unflatten, within
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.bilinear_plan import STAGED_CHANNELS, Cutting
from luthier.schedules.splitting import ceil_divide, depth_steps, even_sizes, even_tiles, piece_at, share
from luthier.schedules.tiles import LINE, Panels, Step, Tile, prefetch_share

# Weights are prefetched at least this many floats ahead, to cover the latency of memory.
_LEAST_PREFETCH_DISTANCE = 1024


def odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines spreads its runs over all sets of the caches."""
    return (ceil_divide(size, LINE) | 1) * LINE


@dataclass(frozen=True)
class Matrices:
    """A matrix of tiles by channels for each position."""

    buffer: Buffer
    stride: int
    row_stride: int

    @staticmethod
    def of(name: str, positions: int, tiles: int, channels: int, shared: bool = False) -> "Matrices":
        row_stride = channels if channels % (16 * LINE) else odd_lines(channels)
        stride = odd_lines(tiles * row_stride + LINE)  # room for a last, whole vector
        return Matrices(
            Buffer(name, FLOAT32, positions * stride, "global" if shared else "scratch"), stride, row_stride
        )

    def offset(self, position: IndexLike, tile: Index, channel: IndexLike) -> Index:
        return Index.of(position) * self.stride + tile * self.row_stride + channel

    def load(self, position: IndexLike, tile: Index, channel: IndexLike) -> Expr:
        return Load(self.buffer, self.offset(position, tile, channel))


class Transforms(Protocol):
    """Each works on one line of tiles, and on `count` channels from `first`."""

    @property
    def channels(self) -> int:
        """Of the input."""

    def enter(self, builder: Builder, line: Index, first: Index, count: int, inputs: Matrices, tile: Index) -> None: ...

    def leave(self, builder: Builder, line: Index, first: Index, count: int, sums: Matrices, tile: Index) -> None: ...

    def expect(self, builder: Builder, position: Index, tiles: Sequence[Index], columns: Sequence[Index]) -> None:
        """Prefetches results of these tiles. Over all positions, each result has its turn."""


@dataclass(frozen=True)
class Ahead:
    """Weights to fetch while a panel is multiplied."""

    buffer: Buffer
    start: Index
    size: int


@dataclass(frozen=True)
class Panel:
    """A block of the depth for a tile's width of columns, at one position."""

    position: Index
    number: Index  # within the chunk
    buffer: Buffer
    start: Index
    ahead: Ahead


class Weights(Protocol):
    def panels(self, builder: Builder, chunk: Index, block: Index) -> Iterator[Panel]:
        """Loops over the positions and the chunk's panels. Any but the first block may skip those that are zero."""


@dataclass(frozen=True)
class StoredWeights:
    """Transformed at open, and kept in the order of their use: [chunk][block][position][panel of the chunk]."""

    cut: Cutting
    packed: Panels

    @staticmethod
    def of(cut: Cutting) -> "StoredWeights":
        batches = cut.chunks * cut.blocks * cut.problem.positions
        return StoredWeights(cut, Panels.of(batches, cut.block, cut.chunk_width, cut.tile))

    def _batch(self, chunk: Index, block: Index, position: IndexLike) -> Index:
        return flatten((chunk, block, position), (self.cut.chunks, self.cut.blocks, self.cut.problem.positions))

    def offset(self, position: IndexLike, depth: Index, column: Index) -> Index:
        """Of a vector's first column."""
        cut, lanes = self.cut, self.cut.tile.lanes
        chunk, panel, vector = unflatten(column // lanes, (cut.chunks, cut.chunk, cut.tile.vectors))
        block, step = unflatten(depth, (cut.blocks, cut.block))
        return self.packed.offset(self._batch(chunk, block, position), panel, step) + vector * lanes

    def panels(self, builder: Builder, chunk: Index, block: Index) -> Iterator[Panel]:
        buffer, size = self.packed.buffer, self.packed.panel_size
        distance = ceil_divide(_LEAST_PREFETCH_DISTANCE, size) * size
        with builder.nest("position", (self.cut.problem.positions, self.cut.chunk)) as (position, panel):
            start = self.packed.offset(self._batch(chunk, block, position), panel, 0)
            yield Panel(position, panel, buffer, start, Ahead(buffer, start + distance, size))


def phases(name: str, cut: Cutting, transforms: Transforms, weights: Weights) -> tuple[Function, ...]:
    problem, channels, per_line = cut.problem, transforms.channels, cut.problem.per_line
    tiles = problem.tiles if cut.staged else cut.band_tiles
    inputs = Matrices.of("transformed", problem.positions, tiles, problem.depth, cut.staged)
    sums = Matrices.of("sums", problem.positions, cut.band_tiles, cut.chunk_width)
    nest, first_phase = _Products(cut, transforms, inputs, sums), []
    if cut.staged:
        builder = Builder(f"{name}_input", problem.lines, ceil_divide(channels, STAGED_CHANNELS))
        line, number = builder.item
        for first, count in piece_at(builder, number, channels, STAGED_CHANNELS):
            transforms.enter(builder, line, first, count, inputs, line * per_line)
        first_phase.append(builder.finish())

    groups = cut.chunks if cut.by_chunks else cut.column_groups
    # A band is in the scratch of a thread whose last item was of the same band.
    if cut.by_chunks:
        builder = Builder(name, cut.bands, groups)
        band, group = builder.item
        before, after = band * groups - builder.done, builder.done - (band + 1) * groups - 1
        needed = greatest(before, after) if groups > 1 else Index.of(0)
    else:
        builder = Builder(name, groups, cut.bands)
        group, band = builder.item
        needed = -builder.done if cut.bands == 1 else Index.of(0)
    begin, end = share(band, cut.bands, problem.lines)
    most = ceil_divide(problem.lines, cut.bands)
    if not cut.staged:
        with builder.when(needed), builder.loop("line", least(end - begin, most)) as line:
            transforms.enter(builder, begin + line, Index.of(0), channels, inputs, line * per_line)
    with builder.loop("chunk", cut.chunks // groups) as number:
        chunk = group * (cut.chunks // groups) + number
        with builder.loop("block", cut.blocks) as block:
            for panel in weights.panels(builder, chunk, block):
                for lines, _ in even_sizes(problem.lines, cut.bands):
                    with builder.when(*(within(end - begin, lines, lines + 1) if problem.lines % cut.bands else ())):
                        nest.multiply(builder, panel, chunk, block, begin * per_line, lines * per_line)
        for first, count in piece_at(builder, chunk, problem.columns, cut.chunk_width):
            with builder.loop("line", least(end - begin, most)) as line:
                transforms.leave(builder, begin + line, first, count, sums, line * per_line)
    return (*first_phase, builder.finish())


@dataclass(frozen=True)
class _Products:
    cut: Cutting
    transforms: Transforms
    inputs: Matrices
    sums: Matrices

    def multiply(self, builder: Builder, panel: Panel, chunk: Index, block: Index, first: Index, tiles: int) -> None:
        """A band's tiles, from `first`, against one panel."""
        cut, shape, ahead, sums = self.cut, self.cut.tile, panel.ahead, self.sums
        turns, iterations = ceil_divide(tiles, shape.rows), ceil_divide(cut.block, cut.unroll)
        for number, start, rows in even_tiles(builder, tiles, shape.rows):
            with builder.when(block - cut.blocks + 1 if cut.prefetch_results else -1):
                left = (chunk * cut.chunk + panel.number) * shape.width
                columns = [left + column for column in range(0, shape.width, LINE)]
                self.transforms.expect(builder, panel.position, [first + start + row for row in range(rows)], columns)
            tile = Tile(builder, rows, shape.width, shape.lanes)
            corner = sums.offset(panel.position, start, panel.number * shape.width)
            with builder.when(block - 1):
                tile.load(sums.buffer, corner, sums.row_stride)
            for iteration, steps in depth_steps(builder, cut.block, cut.unroll):
                if cut.prefetch:
                    prefetch_share(builder, ahead.buffer, ahead.start, ahead.size, number, turns, iteration, iterations)
                products: list[Step] = []
                for step in steps:
                    top, depth = first * cut.staged + start, block * cut.block + step
                    lefts = [self.inputs.load(panel.position, top + row, depth) for row in range(rows)]
                    products.append((lefts, shape.load(panel.buffer, panel.start + step * shape.width)))
                tile.add_steps(shape, products)
            tile.store(sums.buffer, corner, sums.row_stride)
