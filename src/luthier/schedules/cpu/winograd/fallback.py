"""On a CPU, marks the tiles that the guard finds unsafe, and computes them by plain sums."""

from itertools import product

from luthier.graph.operators.procedures import holds
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, cast, guarded, maximum
from luthier.ir.extents import larger, most, smaller, varies
from luthier.ir.index import Index, IndexLike, Indices, flatten, lane, least, unflatten, within
from luthier.ir.loops import Buffer, Load
from luthier.ir.types import FLOAT32, INT32
from luthier.schedules.cpu.tiles import Tile
from luthier.schedules.cpu.winograd.dilation import Separated
from luthier.schedules.cpu.winograd.filters import Filters
from luthier.schedules.cpu.winograd.guard import NO_MAGNITUDE, is_safe, magnitude_of, pixel_magnitude
from luthier.schedules.cpu.winograd.tiling import WinogradTiling
from luthier.schedules.splitting import ceil_divide, divisors, pieces, vector_loop


class Fallback:
    def __init__(self, tiling: WinogradTiling, images: Separated, filters: Filters) -> None:
        self.tiling, self.images, self.filters = tiling, images, filters
        # Whether each tile is safe. A flag lives as long as its tile's transformed input.
        self._marks = Buffer("safe", INT32, tiling.kept_tiles, "global" if tiling.staged else "scratch")
        self._patch = Buffer("patch", FLOAT32, tiling.down.span * tiling.across.span * tiling.conv.channels, "scratch")

    def is_safe(self, builder: Builder, tile: Index) -> Index:
        """Return a condition that is negative for a tile that needs `compute`."""
        return holds(builder, Load(self._marks, tile))

    def mark(self, builder: Builder, line: Index, first_tile: Index, lines_before: Index) -> None:
        """Check a line of tiles. If it follows others in the same loop, it reuses the rows that they share."""
        down, across, lanes = self.tiling.down, self.tiling.across, self.tiling.tile.lanes
        image, row = unflatten(line, (self.tiling.conv.images, down.tiles))
        # A ring of rows. In each, neighbouring tiles are neighbours, so that a vector checks several.
        length = ceil_divide(across.reach, across.step)
        # Where it varies, it goes in whole vectors, and what the lanes past its end find is dropped.
        length, slack = (ceil_divide(length, lanes) * lanes, lanes) if varies(length) else (length, 0)
        shape = (down.span, across.step, most(length) + slack)
        magnitudes = Buffer("magnitudes", INT32, shape[0] * shape[1] * shape[2], "scratch")
        known = least(least(lines_before, row), 1) * (down.span - down.step)
        with builder.loop("y", down.span, known) as y:
            pixels = self._measure_row(builder, image, down.axis.at(row * down.results, y), length * across.step)
            with builder.loop("x", across.step) as x:
                for tiles in vector_loop(builder, length, lanes):
                    at = (row * down.step + y) % down.span, x, tiles
                    builder.store(magnitudes, flatten(at, shape), Load(pixels, at[2] * across.step + x))

        def place(y: int, x: int) -> Index:
            return flatten((y % down.span, x % across.step, x // across.step), shape)

        # A corner's output is not Winograd's, so its one pixel may count twice: again for the padding opposite.
        for below, right in product(*self.tiling.corners):
            bottom, side = below * down.axis.result, right * across.axis.result
            with builder.when(row - down.tiles + 1 if below else -row):
                pixel = Load(magnitudes, place(bottom + 1 - 2 * below, side + 1 - 2 * right))
                builder.store(magnitudes, place(bottom, side), pixel)

        def check(first: Index, count: int, columns: int) -> Expr:
            def magnitude(y: Index, x: Index) -> Expr:
                at = (row * down.step + y) % down.span, x % across.step, first + lane(count) + x // across.step
                return Load(magnitudes, flatten(at, shape))

            results, kept = (down.results, across.results), (down.kept(row), columns)
            return cast(is_safe(builder, self.filters, results, kept, magnitude, count), INT32)

        whole, rest = divmod(across.axis.result, across.results)
        if varies(whole):
            verdicts = Buffer("verdicts", INT32, lanes, "scratch")
            with builder.loop("vector", ceil_divide(whole, lanes)) as vector:
                builder.store(verdicts, lane(lanes), check(vector * lanes, lanes, across.results))
                with builder.loop("tile", least(lanes, whole - vector * lanes)) as tile:
                    builder.store(self._marks, first_tile + vector * lanes + tile, Load(verdicts, tile))
        else:
            for first, count in pieces(builder, whole, lanes):
                builder.store(self._marks, first_tile + first + lane(count), check(first, count, across.results))
        if rest:
            with builder.when(rest - 1):
                builder.store(self._marks, first_tile + whole, check(Index.of(whole), 1, rest))

    def _measure_row(self, builder: Builder, image: Index, y: Index, length: int) -> Buffer:
        """Return a buffer with the magnitudes of the first `length` pixels of one row of the padded source."""
        conv, lanes = self.tiling.conv, self.tiling.tile.lanes
        pixels, pad = Buffer("pixels", INT32, length, "scratch"), conv.columns.pad
        for x in vector_loop(builder, length, lanes):
            builder.store(pixels, x, NO_MAGNITUDE)
        inside = larger(0, smaller(conv.columns.source, length - pad))
        with builder.when(*within(y, 0, conv.rows.source)):
            if not self.images.has_dense_rows:
                with builder.loop("x", inside) as x:
                    size = pixel_magnitude(builder, self.filters, lanes, lambda c: self.images.load((image, c, y, x)))
                    builder.store(pixels, x + pad, size)
                return pixels
            with builder.loop("channel", conv.channels) as channel:
                for x in vector_loop(builder, inside, lanes):
                    size = magnitude_of(self.images.load((image, channel, y, x)), self.filters.scale(channel))
                    builder.store(pixels, x + pad, maximum(size, Load(pixels, x + pad)))
        return pixels

    def compute(self, builder: Builder, at: Indices, first: Index, count: int) -> None:
        """Emit plain sums for `count` filters from `first`, for the tile at (image, row, column)."""
        conv, down, across, shape = self.tiling.conv, self.tiling.down, self.tiling.across, self.tiling.tile
        image, top, left = at[0], at[1] * down.results, at[2] * across.results
        patch = (down.span, across.span, conv.channels)
        with builder.nest("pixel", patch[:2]) as (y, x):
            row, column = down.axis.at(top, y), across.axis.at(left, x)
            for part in vector_loop(builder, conv.channels, shape.lanes):
                value = guarded(conv.inside(row, column), self.images.load((image, part, row, column)), 0)
                builder.store(self._patch, flatten((y, x, part), patch), value)
        rows, vectors = self._register_tile()
        for start, width in pieces(builder, count, vectors * shape.lanes):
            with builder.loop("rows", (down.kept(at[1]) + rows - 1) // rows) as turn:

                def result(number: IndexLike) -> Indices:
                    return unflatten(turn * rows * across.results + number, (down.results, across.results))

                tile = Tile(builder, rows * across.results, width, shape.lanes)
                with builder.nest("term", (conv.channels, conv.rows.taps, conv.columns.taps)) as (channel, y, x):
                    corners = map(result, range(rows * across.results))
                    pixels = [(a * conv.rows.stride + y, b * conv.columns.stride + x, channel) for a, b in corners]
                    lefts = [Load(self._patch, flatten(pixel, patch)) for pixel in pixels]
                    tile.add(lefts, self.filters.vectors(first + start, width, channel, y, x))

                def store(number: Index, filters: Index, total: Expr, start: Index = start) -> None:
                    y, x = result(number)
                    with builder.when(down.axis.result - 1 - top - y, across.axis.result - 1 - left - x):
                        self.images.store(builder, (image, first + start + filters, top + y, left + x), total)

                tile.finish(store, as_loop=True)

    def compute_corners(self, builder: Builder, at: Indices, first: Index, count: int) -> None:
        """Like `compute`, for those of the tiling's `corners` that lie in the tile."""
        conv, down, across, shape = self.tiling.conv, self.tiling.down, self.tiling.across, self.tiling.tile
        rows, columns = self.tiling.corners
        if not rows:
            return
        with (
            builder.loop("below", rows.stop, rows.start) as below,
            builder.loop("right", columns.stop, columns.start) as right,
            builder.when(*within(at[1] - below * (down.tiles - 1), 0, 1)),
            builder.when(*within(at[2] - right * (across.tiles - 1), 0, 1)),
        ):
            pixel = below * (down.axis.source - 1), right * (across.axis.source - 1)
            result = below * (down.axis.result - 1), right * (across.axis.result - 1)
            for start, width in pieces(builder, count, shape.width):
                tile = Tile(builder, 1, width, shape.lanes)
                with builder.loop("channel", conv.channels) as channel:
                    weights = self.filters.vectors(first + start, width, channel, 1 - below, 1 - right)
                    tile.add([self.images.load((at[0], channel, *pixel))], weights)

                def store(_: Index, filters: Index, total: Expr, start: Index = start) -> None:
                    self.images.store(builder, (at[0], first + start + filters, *result), total)

                tile.finish(store, as_loop=True)

    def _register_tile(self) -> tuple[int, int]:
        """Return the (rows, vectors) that need the fewest loads. Loads of weights count more, as they come from L2."""
        tiling, columns = self.tiling, self.tiling.across.results
        shapes = product(divisors(tiling.down.results), divisors(tiling.tile.vectors))
        fitting = [(rows, vectors) for rows, vectors in shapes if (rows * columns + 1) * vectors < tiling.registers]
        return min(fitting, key=lambda shape: 1 / shape[1] + 3 / (shape[0] * columns))
