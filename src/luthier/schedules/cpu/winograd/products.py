"""Winograd's loop nest: bands of tiles against chunks of filters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from luthier.graph.operators.procedures import holds
from luthier.ir.builder import Builder
from luthier.ir.extents import varies
from luthier.ir.index import Index, Indices, greatest, least, unflatten, within
from luthier.ir.loops import Function
from luthier.schedules.cpu.streams import prefetch_share
from luthier.schedules.cpu.tiles import LINE, Step, Tile
from luthier.schedules.cpu.winograd.dilation import Separated
from luthier.schedules.cpu.winograd.fallback import Fallback
from luthier.schedules.cpu.winograd.filters import Filters
from luthier.schedules.cpu.winograd.matrices import Matrices
from luthier.schedules.cpu.winograd.tiling import STAGED_CHANNELS, WinogradTiling
from luthier.schedules.cpu.winograd.transforms import Transforms
from luthier.schedules.cpu.winograd.weights import Panel, Weights
from luthier.schedules.splitting import ceil_divide, depth_steps, even_sizes, even_tiles, piece_at, share, tile_sizes


def phases(tiling: WinogradTiling, images: Separated, filters: Filters, weights: Weights) -> tuple[Function, ...]:
    channels, per_line = tiling.conv.channels, tiling.across.tiles
    transforms, fallback = Transforms(tiling, images), Fallback(tiling, images, filters)
    inputs = Matrices("transformed", tiling.positions, tiling.kept_tiles, tiling.depth, tiling.staged)
    sums = Matrices("sums", tiling.positions, tiling.band_tiles, tiling.chunk_width)
    nest, first_phase = _Products(transforms, inputs, sums), []
    if tiling.staged:
        builder = Builder("winograd_input", tiling.lines, ceil_divide(channels, STAGED_CHANNELS))
        line, number = builder.item
        with builder.when(-number), builder.subroutine():
            fallback.mark(builder, line, line * per_line, Index.of(0))
        for first, count in piece_at(builder, number, channels, STAGED_CHANNELS):
            with builder.subroutine():
                transforms.transform_input(builder, line, first, count, inputs, line)
        first_phase.append(builder.finish())

    groups = tiling.chunks if tiling.by_chunks else tiling.column_groups
    # A band is in the scratch of a thread whose last item was of the same band.
    if tiling.by_chunks:
        builder = Builder("winograd", tiling.bands, groups)
        band, group = builder.item
        needed = builder.enters(band, groups) if groups > 1 else Index.of(0)
    else:
        builder = Builder("winograd", groups, tiling.bands)
        group, band = builder.item
        needed = -builder.done if tiling.bands == 1 else Index.of(0)
        if varies(tiling.bands):
            needed = greatest(-builder.done, tiling.bands - 2)
    begin, end = share(band, tiling.bands, tiling.lines)
    lines = least(end - begin, tiling.band_lines)
    suited = holds(builder, filters.suit_winograd)
    if not tiling.staged:
        with builder.when(needed), builder.loop("line", lines) as line:
            with builder.subroutine():
                fallback.mark(builder, begin + line, line * per_line, line)
            with builder.when(suited), builder.subroutine():
                transforms.transform_input(builder, begin + line, Index.of(0), channels, inputs, line)
    with builder.loop("chunk", tiling.chunks // groups) as number:
        chunk = group * (tiling.chunks // groups) + number
        with builder.when(suited), builder.loop("block", tiling.blocks) as block:
            for panel in weights.panels(builder, chunk, block):
                for tiles in _register_tiles(builder, tiling, panel, end - begin):
                    nest.multiply(builder, panel, chunk, begin * per_line, tiles)
        for first, count in piece_at(builder, chunk, tiling.conv.filters, tiling.chunk_width):
            with builder.loop("line", lines) as line, builder.loop("tile", per_line) as column:
                at = (*unflatten(begin + line, (tiling.conv.images, tiling.down.tiles)), column)
                tile = line * per_line + column
                is_safe = fallback.is_safe(builder, begin * per_line * tiling.staged + tile)
                with builder.when(is_safe), builder.subroutine():
                    transforms.transform_output(builder, at, first, count, sums, tiling.place(line, column))
                    fallback.compute_corners(builder, at, first, count)
                with builder.when(-1 - is_safe), builder.subroutine():
                    fallback.compute(builder, at, first, count)
    return (*first_phase, builder.finish())


@dataclass(frozen=True)
class _Rows:
    """One register tile's share of a band."""

    number: Index
    start: Index
    count: int
    # The register tiles of an average band, which set the pace of prefetching, and those of a small one, which set
    # how many lines a step takes.
    pace: tuple[int, int]


def _register_tiles(builder: Builder, tiling: WinogradTiling, panel: Panel, lines: Index) -> Iterator[_Rows]:
    """Loop over those tiles of a band of so many lines that need the panel's position."""
    most = tiling.tile.rows
    if tiling.usual:
        average, small = ceil_divide(tiling.tiles, tiling.bands), ceil_divide(tiling.usual.band_tiles, 2)
        for tile in even_tiles(builder, least(lines * tiling.across.tiles, tiling.band_tiles), most):
            yield _Rows(*tile, (ceil_divide(average, most), ceil_divide(small, most)))
    elif any(tiling.ragged):
        yield from _ragged_tiles(builder, tiling, panel)
    else:
        for count, _ in even_sizes(tiling.lines, tiling.bands):
            turns = ceil_divide(count * tiling.across.tiles, most)
            with builder.when(*within(lines, count, count + 1) if tiling.lines % tiling.bands else ()):
                for tile in even_tiles(builder, count * tiling.across.tiles, most):
                    yield _Rows(*tile, (turns, turns))


def _ragged_tiles(builder: Builder, tiling: WinogradTiling, panel: Panel) -> Iterator[_Rows]:
    """Loop over the position's `span`. The four kinds of position share the code for each size of register tile."""
    spans = [tiling.span(*kind) for kind in product((False, True), repeat=2)]
    counts = [dict(tile_sizes(len(span), tiling.tile.rows)) for span in spans]
    down, across = tiling.down.is_last(panel.row), tiling.across.is_last(panel.column)

    def pick(values: Sequence[int]) -> Index:
        neither, right, below, both = values
        mixed = (both - right - below + neither) * least(down, across)
        return greatest(least(neither + (right - neither) * across + (below - neither) * down + mixed, max(values)), 0)

    starts, done, turns = [span.start for span in spans], [0] * len(spans), sum(counts[0].values())
    for size in sorted({size for sizes in counts for size in sizes}, reverse=True):
        here = [sizes.get(size, 0) for sizes in counts]
        with (
            builder.loop("tile", pick(here)) as number,
            builder.named("start", pick(starts) + number * size, tiling.tiles - size + 1) as start,
        ):
            yield _Rows(pick(done) + number, start, size, (turns, turns))
        starts = [start + count * size for start, count in zip(starts, here, strict=True)]
        done = [before + count for before, count in zip(done, here, strict=True)]


@dataclass(frozen=True)
class _Products:
    transforms: Transforms
    inputs: Matrices
    sums: Matrices

    def multiply(self, builder: Builder, panel: Panel, chunk: Index, first: Index, rows: _Rows) -> None:
        """Multiply some tiles of the band that starts at tile `first` by one panel of weights."""
        tiling, shape, sums = self.transforms.tiling, self.transforms.tiling.tile, self.sums
        position = panel.row * tiling.across.products + panel.column
        with builder.when(panel.block - tiling.blocks + 1 if tiling.prefetch_results else -1):
            left = (chunk * tiling.chunk + panel.number) * shape.width
            columns = [left + column for column in range(0, shape.width, LINE)]
            tiles = [first + rows.start + row for row in range(rows.count)]
            self.transforms.prefetch_results(builder, panel.row, panel.column, tiles, columns)
        tile = Tile(builder, rows.count, shape.width, shape.lanes)
        corner = sums.offset(position, rows.start, panel.number * shape.width)
        with builder.when(panel.block - 1):
            tile.load(sums.buffer, corner, sums.row_stride)
        iterations, top = ceil_divide(tiling.run, tiling.unroll), first * tiling.staged + rows.start
        for run, phase in _runs(builder, tiling, panel):
            depth = run * tiling.conv.channels + panel.block * tiling.run
            for iteration, steps in depth_steps(builder, tiling.run, tiling.unroll):
                turn = (rows.number * tiling.runs + run) * iterations + iteration
                for ahead in panel.ahead if tiling.prefetch else ():
                    prefetch_share(builder, *ahead, turn, *(count * tiling.runs * iterations for count in rows.pace))
                products: list[Step] = []
                for step in steps:
                    lefts = [self.inputs.load(position, top + row, depth + step) for row in range(rows.count)]
                    products.append((lefts, panel.load(phase, step)))
                tile.add_steps(shape, products)
        tile.store(sums.buffer, corner, sums.row_stride)


def _runs(builder: Builder, tiling: WinogradTiling, panel: Panel) -> Iterator[tuple[Index, Indices]]:
    """Loop over the stride phases in a block whose weights are not zero, yielding each one's number and place."""
    counts = (1, 1) if tiling.runs == 1 else (tiling.down.phases_at(panel.row), tiling.across.phases_at(panel.column))
    with builder.loop("phase", counts[0]) as y, builder.loop("phase", counts[1]) as x:
        yield y * tiling.across.axis.stride + x, (y, x)
