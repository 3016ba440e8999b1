"""Winograd's transforms of the input and of the output."""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Expr, guarded
from luthier.ir.extents import fewest, most, smaller, varies
from luthier.ir.index import Index, Indices, flatten, least, unflatten, within
from luthier.ir.loops import Buffer, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.cook_toom import transform
from luthier.schedules.cpu.tiles import LINE
from luthier.schedules.cpu.winograd.dilation import Separated
from luthier.schedules.cpu.winograd.matrices import Matrices, odd_lines
from luthier.schedules.cpu.winograd.tiling import WinogradTiling
from luthier.schedules.splitting import pieces, vector_loop, vectors_of


@dataclass(frozen=True)
class Transforms:
    """Emits the input and output transforms. Both work on `count` channels from `first`."""

    tiling: WinogradTiling
    images: Separated

    def transform_input(
        self, builder: Builder, line: Index, first: Index, count: int, inputs: Matrices, place: Index
    ) -> None:
        """Transform the input of a line of tiles: first down the columns, which tiles share, then across each tile.

        `place` is the line's number among those in `inputs`.
        """
        tiling, down, across, lanes = self.tiling, self.tiling.down, self.tiling.across, self.tiling.tile.lanes
        image, row = unflatten(line, (tiling.conv.images, down.tiles))
        stride = odd_lines(most(across.reach) * tiling.slab + lanes)
        half = Buffer("columns", FLOAT32, down.products * stride, "scratch")
        for start, slab in pieces(builder, count, tiling.slab):
            with builder.loop("phase", down.axis.stride) as phase:
                top = down.axis.at(row * down.results, phase)
                self._transform_columns(builder, (image, first + start, top), slab, half, stride)
                # A pixel's phases are next to each other. With all channels in one slab they form one run.
                merged = slab == tiling.conv.channels
                runs, run = (1, slab * across.axis.stride) if merged else (across.axis.stride, slab)
                with (
                    builder.loop("position", down.products_in(phase)) as position,
                    builder.nest("tile", (across.tiles, runs)) as (tile, step),
                ):
                    own = tiling.place(place, tile)
                    for part in vectors_of(run, lanes):
                        pixels = (
                            (tile * across.results + column) * across.axis.stride + step
                            for column in range(across.products)
                        )
                        values = [Load(half, position * stride + pixel * slab + part) for pixel in pixels]
                        channel = (phase * across.axis.stride + step) * tiling.conv.channels + first + start + part
                        for column, value in enumerate(transform(builder, across.algorithm.input, values)):
                            offset = inputs.offset(position * across.products + column, own, channel)
                            builder.store(inputs.buffer, offset, value)

    def _transform_columns(self, builder: Builder, at: tuple[Index, ...], slab: int, half: Buffer, stride: int) -> None:
        (image, first, top), down, across = at, self.tiling.down, self.tiling.across
        lanes = self.tiling.tile.lanes
        vectors = vectors_of(slab, lanes)
        left = smaller(across.axis.pad, across.reach)
        right = smaller(left + across.axis.source, across.reach)
        for begin, end in ((0, left), (right, across.reach)):
            with builder.loop("position", down.products) as position, builder.loop("padding", end, begin) as x:
                for part in vectors:
                    builder.store(half, position * stride + x * slab + part, ZERO)
        ys = [top + row * down.axis.stride for row in range(down.products)]
        # Rows above or below the source count as zeros. Only the first and last lines of tiles have any.
        clearance = least(ys[0], down.axis.source - 1 - ys[-1])
        for inside in (True, False):
            with builder.when(clearance if inside else -1 - clearance), builder.loop("x", right - left) as x:
                # The edges are few, and their guards slow to compile, so they get one copy of the code.
                for part in vectors if inside else vector_loop(builder, slab, lanes):
                    values = [self.images.load((image, first + part, y, x)) for y in ys]
                    if not inside:
                        values = [
                            guarded(within(y, 0, down.axis.source), v, 0) for y, v in zip(ys, values, strict=True)
                        ]
                    for row, value in enumerate(transform(builder, down.algorithm.input, values)):
                        builder.store(half, (x + left) * slab + part + row * stride, value)

    def transform_output(
        self, builder: Builder, at: Indices, first: Index, count: int, sums: Matrices, tile: Index
    ) -> None:
        """Transform the sums of the tile at (image, row, column) into results, and store them."""
        down, across, lanes = self.tiling.down, self.tiling.across, self.tiling.tile.lanes
        image, row, number = at
        shape = (down.results, across.products, LINE)
        half = Buffer("rows", FLOAT32, down.results * across.products * LINE, "scratch")
        output = across.algorithm.output
        in_last_tile = across.axis.result - (across.tiles - 1) * across.results
        always = max(fewest(in_last_tile), 1)
        left = number * across.results
        for start, slab in pieces(builder, count, LINE):
            vectors = vectors_of(slab, lanes)
            with builder.loop("column", across.products) as column:
                for part in vectors:
                    values = [
                        sums.load(step * across.products + column, tile, start + part) for step in range(down.products)
                    ]
                    for step, value in enumerate(transform(builder, down.algorithm.output, values)):
                        builder.store(half, flatten((step, column, part), shape), value)
            with builder.loop("row", down.kept(row)) as y:
                for part in vector_loop(builder, slab, lanes) if self.images.epilogue.is_large else vectors:
                    values = [Load(half, flatten((y, x, part), shape)) for x in range(across.products)]
                    results = [(left + x, value) for x, value in enumerate(transform(builder, output, values))]
                    place = (image, first + start + part, row * down.results + y)
                    self._store(builder, place, results[:always])
                    if varies(in_last_tile):
                        for x, value in results[always:]:
                            with builder.when(across.axis.result - 1 - x):
                                self.images.store(builder, (*place, x), value)
                    else:
                        with builder.when(across.tiles - 2 - number):
                            self._store(builder, place, results[always:])

    def _store(self, builder: Builder, at: tuple[Index, ...], results: Sequence[tuple[Index, Expr]]) -> None:
        for x, value in results:
            with builder.when(self.tiling.off_corners(at[2], x)):
                self.images.store(builder, (*at, x), value)

    def prefetch_results(
        self, builder: Builder, y: Index, x: Index, tiles: Sequence[Index], columns: Sequence[Index]
    ) -> None:
        """Prefetch one result of each of these tiles. Calls for all positions together cover every result."""
        down, across = self.tiling.down, self.tiling.across
        with builder.when(down.results - 1 - y, across.results - 1 - x):
            for image, row, tile in (
                unflatten(number, (self.tiling.conv.images, down.tiles, across.tiles)) for number in tiles
            ):
                for column in columns:
                    self.images.prefetch(builder, (image, column, row * down.results + y, tile * across.results + x))
