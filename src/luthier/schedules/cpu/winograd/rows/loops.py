"""The loops of a 1-D Winograd convolution."""

from dataclasses import dataclass, replace

from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import holds
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, cast, guarded, maximum
from luthier.ir.index import Index, IndexLike, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32, INT32
from luthier.schedules.cook_toom import transform
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.streams import prefetch_share
from luthier.schedules.cpu.tiles import LINE, Step, Tile
from luthier.schedules.cpu.winograd.filters import Filters
from luthier.schedules.cpu.winograd.guard import NO_MAGNITUDE, is_safe, magnitude_of
from luthier.schedules.cpu.winograd.matrices import Matrices
from luthier.schedules.cpu.winograd.rows.tiling import RowTiling
from luthier.schedules.epilogue import Epilogue
from luthier.schedules.splitting import ceil_divide, depth_steps, piece_at, pieces, share, vector_loop
from luthier.schedules.stages import combine


@dataclass(frozen=True)
class _Band:
    """Some neighbouring tiles of one phase of the dilation. Its pixels are numbered from 0."""

    image: Index
    row: Index
    start: Index  # of its first result, in the row
    dilation: int

    def x(self, pixel: IndexLike) -> Index:
        return self.start + Index.of(pixel) * self.dilation

    def at(self, channel: Index, pixel: IndexLike, pad: int = 0) -> Indices:
        return self.image, channel, self.row, self.x(pixel) - pad


class RowLoops:
    def __init__(self, tiling: RowTiling, source: Operand, epilogue: Epilogue, filters: Filters) -> None:
        self._tiling, self._source, self._epilogue, self._filters = tiling, source, epilogue, filters
        self._conv, self._shape, tiles = tiling.conv, tiling.tile, tiling.band * tiling.tile.rows
        # [panel][position][group][channel][filter of the panel], which is the order of use.
        depth = tiling.groups * self._conv.channels
        self._weights = Panels.of(tiling.panels * tiling.positions, depth, self._shape.width, self._shape)
        self._inputs = Matrices("transformed", tiling.positions, tiles + tiling.overlap, self._conv.channels)
        self._sums = Matrices("sums", tiling.positions, tiles, self._shape.width)
        # The guard checks whole vectors of tiles, so a magnitude lies next to that of the next tile's pixel.
        self._checked = tiles + tiling.overlap + self._shape.lanes
        self._magnitudes = Buffer("magnitudes", INT32, tiling.results * self._checked, "scratch")
        self._marks = Buffer("safe", INT32, self._checked, "scratch")

    def transform_weights(self, weight: Operand) -> Function:
        tiling, conv, shape = self._tiling, self._conv, self._shape
        builder = Builder("winograd_weights", ceil_divide(conv.filters, shape.lanes))
        panel, vector = unflatten(builder.item[0], (tiling.panels, shape.vectors))
        for first, width in piece_at(builder, builder.item[0], conv.filters, shape.lanes):
            with builder.nest("depth", (tiling.groups, conv.channels)) as (group, channel):
                taps = [group * tiling.taps + tap for tap in range(tiling.taps)]
                at = first + lane(width), channel, 0
                values = [guarded([conv.columns.taps - 1 - tap], weight.load((*at, tap)), 0) for tap in taps]
                for position, value in enumerate(transform(builder, tiling.algorithm.weights, values)):
                    start = self._weights.offset(
                        panel * tiling.positions + position, 0, group * conv.channels + channel
                    )
                    builder.store(self._weights.buffer, start + vector * shape.lanes + lane(width), value)
        return builder.finish()

    def convolve(self) -> Function:
        tiling, conv, shape, dilation = self._tiling, self._conv, self._shape, self._conv.columns.dilation
        builder = Builder("winograd", tiling.column_groups, conv.images, conv.rows.result, tiling.bands, dilation)
        columns, image, row, number, phase = builder.item
        begin, end = share(number, tiling.bands, tiling.turns)
        turn_span, panels = shape.rows * tiling.results * dilation, tiling.panels // tiling.column_groups
        with (
            builder.named("start", begin * turn_span + phase, conv.columns.result + dilation) as start,
            builder.named("turns", end - begin, tiling.band + 1) as turns,
        ):
            band, tiles = _Band(image, row, start, dilation), turns * shape.rows
            # The next item is the next phase, or else the first phase of the next band.
            is_last = (phase + 1) // dilation
            following = replace(
                band, start=start + 1 + least(is_last * tiling.band, turns) * turn_span - is_last * dilation
            )
            self._transform_input(builder, band, tiles)
            self._mark(builder, tiles)
            suited = holds(builder, self._filters.suit_winograd)
            with builder.loop("panel", panels) as own:
                panel = columns * panels + own
                with builder.when(suited):
                    self._multiply(builder, band, following, turns, panel, own)
                for first, count in piece_at(builder, panel, conv.filters, shape.width):
                    with builder.loop("tile", tiles) as tile:
                        self._finish(builder, band, tile, first, count)
        return builder.finish()

    def _load(self, band: _Band, channel: Index, pixel: Index, is_inside: bool = False) -> Expr:
        at = band.at(channel, pixel, self._conv.columns.pad)
        return guarded(() if is_inside else self._conv.columns.inside(at[3]), self._source.load(at), 0)

    def _transform_input(self, builder: Builder, band: _Band, tiles: Index) -> None:
        """Transform each tile, and take the magnitudes of the pixels that it starts with."""
        tiling, axis, lanes = self._tiling, self._conv.columns, self._shape.lanes
        with builder.loop("tile", tiles + tiling.overlap) as tile:
            pixels = [tile * tiling.results + position for position in range(tiling.positions)]
            clearance = least(band.x(pixels[0]) - axis.pad, axis.source - 1 + axis.pad - band.x(pixels[-1]))
            for is_inside in (True, False):
                with builder.when(clearance if is_inside else -1 - clearance):
                    places = [self._magnitude_at(tile, Index.of(x)) for x in range(tiling.results)]
                    widths = {lanes, self._conv.channels % lanes} - {0}
                    tops = {width: [builder.variable(NO_MAGNITUDE, width) for _ in places] for width in sorted(widths)}
                    for part in vector_loop(builder, self._conv.channels, lanes):
                        values = [builder.let(self._load(band, part, pixel, is_inside)) for pixel in pixels]
                        scale = builder.let(self._filters.scale(part))
                        for top, value in zip(tops[part.lanes], values, strict=False):
                            builder.assign(top, maximum(magnitude_of(value, scale), top))
                        for position, value in enumerate(transform(builder, tiling.algorithm.input, values)):
                            builder.store(self._inputs.buffer, self._inputs.offset(position, tile, part), value)
                    for place, *vectors in zip(places, *tops.values(), strict=True):
                        builder.store(self._magnitudes, place, combine("max", vectors))

    def _magnitude_at(self, tile: Index, x: Index) -> Index:
        return x % self._tiling.results * self._checked + x // self._tiling.results + tile

    def _mark(self, builder: Builder, tiles: Index) -> None:
        lanes, results = self._shape.lanes, (1, self._tiling.results)
        with builder.loop("vector", (tiles + lanes - 1) // lanes) as vector:
            numbers = vector * lanes + lane(lanes)

            def magnitude(_: Index, x: Index) -> Expr:
                return Load(self._magnitudes, self._magnitude_at(numbers, x))

            verdict = is_safe(builder, self._filters, results, results, magnitude, lanes)
            builder.store(self._marks, numbers, cast(verdict, INT32))

    def _multiply(
        self, builder: Builder, band: _Band, following: _Band, turns: Index, panel: Index, own: Index
    ) -> None:
        """Sum one panel at every position, while fetching the next weights, this panel's results and the next band."""
        tiling, shape, sums, channels = self._tiling, self._shape, self._sums, self._conv.channels
        blocks, iterations = channels // tiling.block, ceil_divide(tiling.block, tiling.unroll)
        slice_size, rounds = tiling.block * shape.width, (tiling.positions * tiling.groups - tiling.missing) * blocks
        pixels = shape.rows * tiling.results
        pace = ceil_divide(pixels, rounds * iterations)  # pixels to fetch in an iteration. Bursts would stall the sums
        with builder.loop("position", tiling.positions) as position:
            groups = tiling.groups - tiling.missing * (position // (tiling.positions - 1))
            with (
                builder.loop("group", groups) as group,
                builder.loop("block", blocks) as block,
                builder.loop("turn", turns) as turn,
            ):
                depth, top = group * channels + block * tiling.block, turn * shape.rows
                start = self._weights.offset(panel * tiling.positions + position, 0, depth)
                passed = flatten((position, group, block), (tiling.positions, tiling.groups, blocks))
                tile, corner = Tile(builder, shape.rows, shape.width, shape.lanes), sums.offset(position, top, 0)
                with builder.when(depth - 1):
                    tile.load(sums.buffer, corner, sums.row_stride)
                for iteration, steps in depth_steps(builder, tiling.block, tiling.unroll):
                    ahead = self._weights.buffer, start + slice_size, slice_size
                    prefetch_share(builder, *ahead, turn * iterations + iteration, tiling.band * iterations)
                    for number in range(pace):
                        pixel = (passed * iterations + iteration) * pace + number
                        with builder.when(pixels - 1 - pixel):
                            self._prefetch(builder, band, following, turn * pixels + pixel, panel, own)
                    products: list[Step] = []
                    for step in steps:
                        channel = block * tiling.block + step
                        lefts = [self._inputs.load(position, top + group + row, channel) for row in range(shape.rows)]
                        weights = shape.load(self._weights.buffer, start + step * shape.width, shape.vectors)
                        products.append((lefts, weights))
                    tile.add_steps(shape, products)
                tile.store(sums.buffer, corner, sums.row_stride)

    def _prefetch(
        self, builder: Builder, band: _Band, following: _Band, pixel: Index, panel: Index, own: Index
    ) -> None:
        conv, width = self._conv, self._shape.width
        for column in range(0, min(width, conv.filters), LINE):
            self._epilogue.prefetch(builder, band.at(panel * width + column, pixel))
        lines = ceil_divide(conv.channels, LINE * self._tiling.panels // self._tiling.column_groups)
        with builder.loop("line", lines) as line:
            at = following.at((own * lines + line) * LINE, pixel, conv.columns.pad)
            builder.prefetch(self._source.buffer, self._source.address(at))

    def _finish(self, builder: Builder, band: _Band, tile: Index, first: Index, count: int) -> None:
        """Store a tile's results for `count` filters from `first`. One that the row ends in counts as unsafe."""
        tiling, last = self._tiling, self._conv.columns.result - 1
        left = tile * tiling.results
        is_fast = least(holds(builder, Load(self._marks, tile)), last - band.x(left + tiling.results - 1))
        with builder.when(is_fast):
            for part in vector_loop(builder, count, self._shape.lanes):
                values = [self._sums.load(position, tile, part) for position in range(tiling.positions)]
                for x, value in enumerate(transform(builder, tiling.algorithm.output, values)):
                    self._epilogue.store(builder, band.at(first + part, left + x), value)
        with builder.when(-1 - is_fast, last - band.x(left)):
            self._sum_plainly(builder, band, left, first, count)

    def _sum_plainly(self, builder: Builder, band: _Band, left: Index, first: Index, count: int) -> None:
        conv, lanes, results = self._conv, self._shape.lanes, self._tiling.results
        span = results + conv.columns.taps - 1
        patch = Buffer("patch", FLOAT32, span * conv.channels, "scratch")
        with builder.loop("pixel", span) as x:
            for part in vector_loop(builder, conv.channels, lanes):
                builder.store(patch, x * conv.channels + part, self._load(band, part, left + x))
        for start, width in pieces(builder, count, 2 * lanes):
            tile = Tile(builder, results, width, lanes)
            with builder.nest("term", (conv.channels, conv.columns.taps)) as (channel, tap):
                lefts = [Load(patch, (tap + x) * conv.channels + channel) for x in range(results)]
                tile.add(lefts, self._filters.vectors(first + start, width, channel, 0, tap))

            def store(x: Index, filters: Index, total: Expr, start: Index = start) -> None:
                with builder.when(conv.columns.result - 1 - band.x(left + x)):
                    self._epilogue.store(builder, band.at(first + start + filters, left + x), total)

            tile.finish(store, as_loop=True)
