"""Winograd convolution: transform a band of the input, multiply at each position of a tile, transform back."""

from dataclasses import dataclass

from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, guarded
from luthier.ir.index import Index, IndexLike, flatten, lane, least, unflatten, within
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import choose_layouts, sole_convolution
from luthier.schedules.cook_toom import MOST_PRODUCTS, transform
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import features, total_seconds
from luthier.schedules.kernel import Kernel, Operand
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import (
    ceil_divide,
    depth_steps,
    even_sizes,
    even_tiles,
    piece_at,
    pieces,
    share,
    vector_widths,
)
from luthier.schedules.tiles import LINE, ZERO, Panels, Tile, prefetch_share
from luthier.schedules.winograd_plan import Plan, choose_plan, folded_taps, plan_work
from luthier.target.hardware import Target

# Weights are prefetched at least this many floats ahead, to cover the latency of memory.
_LEAST_PREFETCH_DISTANCE = 1024


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv = sole_convolution(task)
    assert conv
    layouts = choose_layouts(choose, task, conv, conv)
    plan = choose_plan(choose, target, conv)
    phases = plan_work(plan, target, tail_of(task))

    def lower(operands: tuple[Operand, ...]) -> Kernel:
        # Weights lie in the order of their use: [chunk][position][panel of the chunk].
        weights = Panels.of(plan.chunks * plan.positions, plan.depth, plan.chunk_width, plan.tile)
        functions = _Winograd(plan, operands[conv.source], weights, Epilogue.of(task, operands)).phases()
        return Kernel(operands, functions, (_transform_weights(plan, operands[conv.weight], weights),))

    return Schedule(plan.name, layouts, total_seconds(target, *phases), lower, features(target, *phases))


def _odd_lines(size: int) -> int:
    """A stride of an odd number of cache lines spreads a tile's positions over all sets of the caches."""
    return (ceil_divide(size, LINE) | 1) * LINE


@dataclass(frozen=True)
class _Matrices:
    """A matrix of tiles by channels for each position."""

    buffer: Buffer
    stride: int
    channels: int

    @staticmethod
    def of(name: str, positions: int, tiles: int, channels: int, shared: bool = False) -> "_Matrices":
        stride = _odd_lines(tiles * channels + LINE)  # room for a last, whole vector
        return _Matrices(Buffer(name, FLOAT32, positions * stride, "global" if shared else "scratch"), stride, channels)

    def offset(self, position: IndexLike, tile: Index, channel: IndexLike) -> Index:
        return Index.of(position) * self.stride + tile * self.channels + channel

    def load(self, position: IndexLike, tile: Index, channel: IndexLike) -> Expr:
        return Load(self.buffer, self.offset(position, tile, channel))


@dataclass(frozen=True)
class _Winograd:
    plan: Plan
    source: Operand
    weights: Panels
    epilogue: Epilogue

    def phases(self) -> tuple[Function, ...]:
        plan, channels, per_line = self.plan, self.plan.conv.channels, self.plan.across.tiles
        tiles = plan.lines * per_line if plan.staged else plan.band_tiles
        inputs = _Matrices.of("transformed", plan.positions, tiles, plan.depth, plan.staged)
        sums = _Matrices.of("sums", plan.positions, plan.band_tiles, plan.chunk_width)
        first_phase = []
        if plan.staged:
            builder = Builder("winograd_input", ceil_divide(channels, 4 * plan.slab), plan.lines)
            for first, count in piece_at(builder, builder.item[0], channels, 4 * plan.slab):
                self._transform_input(builder, builder.item[1], first, count, inputs, builder.item[1] * per_line)
            first_phase.append(builder.finish())

        builder = Builder("winograd", plan.column_groups, plan.bands)
        group, band = builder.item
        begin, end = share(band, plan.bands, plan.lines)
        most = ceil_divide(plan.lines, plan.bands)
        if not plan.staged:
            with builder.loop("line", least(end - begin, most)) as line:
                self._transform_input(builder, begin + line, Index.of(0), channels, inputs, line * per_line)
        with builder.loop("chunk", plan.chunks // plan.column_groups) as number:
            chunk = group * (plan.chunks // plan.column_groups) + number
            for lines, _ in even_sizes(plan.lines, plan.bands):
                with builder.when(*(within(end - begin, lines, lines + 1) if plan.lines % plan.bands else ())):
                    self._multiply(builder, chunk, inputs, begin * per_line * plan.staged, lines * per_line, sums)
            for first, count in piece_at(builder, chunk, plan.conv.filters, plan.chunk_width):
                with builder.loop("line", least(end - begin, most)) as line:
                    self._transform_output(builder, begin + line, first, count, sums, line * per_line)
        return (*first_phase, builder.finish())

    def _transform_input(
        self, builder: Builder, line: Index, first: Index, count: int, inputs: _Matrices, first_tile: Index
    ) -> None:
        """Down whole columns first, which neighbouring tiles share, and then across each tile."""
        plan, down, across, lanes = self.plan, self.plan.down, self.plan.across, self.plan.tile.lanes
        image, row = unflatten(line, (plan.conv.images, down.tiles))
        stride = _odd_lines(across.reach * plan.slab + lanes)
        half = Buffer("columns", FLOAT32, down.products * stride, "scratch")
        for start, slab in pieces(builder, count, plan.slab):
            with builder.loop("phase", down.axis.stride) as phase:
                top = down.axis.at(row * down.results, phase)
                self._transform_columns(builder, (image, first + start, top), slab, half, stride)
                # A pixel's phases are next to each other. With all channels in one slab they form one run.
                merged = slab == plan.conv.channels
                runs, run = (1, slab * across.axis.stride) if merged else (across.axis.stride, slab)
                with builder.nest("tile", (down.products, across.tiles, runs)) as (position, tile, step):
                    for number, width in enumerate(vector_widths(run, lanes)):
                        part = lane(width) + number * lanes
                        pixels = (
                            (tile * across.results + each) * across.axis.stride + step
                            for each in range(across.products)
                        )
                        values = [Load(half, position * stride + pixel * slab + part) for pixel in pixels]
                        channel = (phase * across.axis.stride + step) * plan.conv.channels + first + start + part
                        for each, value in enumerate(transform(builder, across.algorithm.input, values)):
                            offset = inputs.offset(position * across.products + each, first_tile + tile, channel)
                            builder.store(inputs.buffer, offset, value)

    def _transform_columns(self, builder: Builder, at: tuple[Index, ...], slab: int, half: Buffer, stride: int) -> None:
        (image, first, top), down, across = at, self.plan.down, self.plan.across
        vectors = [
            lane(width) + n * self.plan.tile.lanes for n, width in enumerate(vector_widths(slab, self.plan.tile.lanes))
        ]
        left = min(across.axis.pad, across.reach)
        right = min(left + across.axis.source, across.reach)
        for begin, end in ((0, left), (right, across.reach)):
            with builder.loop("position", down.products) as position, builder.loop("padding", end, begin) as x:
                for part in vectors:
                    builder.store(half, position * stride + x * slab + part, ZERO)
        ys = [top + each * down.axis.stride for each in range(down.products)]
        # Rows above or below the source count as zeros. Only the first and last lines of tiles have any.
        clearance = least(ys[0], down.axis.source - 1 - ys[-1])
        for inside in (True, False):
            with builder.when(clearance if inside else -1 - clearance), builder.loop("x", right - left) as x:
                for part in vectors:
                    values = [self.source.load((image, first + part, y, x)) for y in ys]
                    if not inside:
                        values = [
                            guarded(within(y, 0, down.axis.source), v, 0) for y, v in zip(ys, values, strict=True)
                        ]
                    for each, value in enumerate(transform(builder, down.algorithm.input, values)):
                        builder.store(half, (x + left) * slab + part + each * stride, value)

    def _multiply(
        self, builder: Builder, chunk: Index, inputs: _Matrices, first_tile: Index, tiles: int, sums: _Matrices
    ) -> None:
        plan, weights, shape = self.plan, self.weights, self.plan.tile
        ahead = ceil_divide(_LEAST_PREFETCH_DISTANCE, weights.panel_size)
        with builder.nest("position", (plan.positions, plan.chunk)) as (position, panel):
            batch = chunk * plan.positions + position
            for number, start, rows in even_tiles(builder, tiles, shape.rows):
                tile = Tile(builder, rows, shape.width, shape.lanes)
                for iteration, steps in depth_steps(builder, plan.depth, plan.unroll):
                    if plan.prefetch:
                        progress = (
                            number,
                            ceil_divide(tiles, shape.rows),
                            iteration,
                            ceil_divide(plan.depth, plan.unroll),
                        )
                        following = weights.offset(batch, panel + ahead, 0)
                        prefetch_share(builder, weights.buffer, following, weights.panel_size, *progress)
                    for step in steps:
                        lefts = [inputs.load(position, first_tile + start + row, step) for row in range(rows)]
                        tile.add(lefts, weights.vectors(batch, panel, step, shape.vectors))
                corner = sums.offset(position, start, panel * shape.width)
                tile.store(sums.buffer, corner, sums.channels)

    def _transform_output(
        self, builder: Builder, line: Index, first: Index, count: int, sums: _Matrices, first_tile: Index
    ) -> None:
        plan, down, across, lanes = self.plan, self.plan.down, self.plan.across, self.plan.tile.lanes
        image, row = unflatten(line, (plan.conv.images, down.tiles))
        shape = (down.results, across.products, LINE)
        half = Buffer("rows", FLOAT32, down.results * across.products * LINE, "scratch")
        for tile_start, pixels in pieces(builder, across.axis.result, across.results):
            tile = first_tile + tile_start // across.results
            for start, slab in pieces(builder, count, LINE):
                vectors = [lane(width) + number * lanes for number, width in enumerate(vector_widths(slab, lanes))]
                with builder.loop("column", across.products) as column:
                    for part in vectors:
                        values = [
                            sums.load(each * across.products + column, tile, start + part)
                            for each in range(down.products)
                        ]
                        for each, value in enumerate(transform(builder, down.algorithm.output, values)):
                            builder.store(half, flatten((each, column, part), shape), value)
                with builder.loop("row", least(down.results, down.axis.result - row * down.results)) as y:
                    for offset, width in (
                        pieces(builder, slab, lanes) if self.epilogue.is_large else _unrolled(slab, lanes)
                    ):
                        part = offset + lane(width)
                        values = [Load(half, flatten((y, each, part), shape)) for each in range(across.products)]
                        for x, value in enumerate(transform(builder, across.algorithm.output, values)[:pixels]):
                            at = (image, first + start + part, row * down.results + y, tile_start + x)
                            self.epilogue.store(builder, at, value)


def _unrolled(count: int, lanes: int) -> list[tuple[Index, int]]:
    return [(Index.of(number * lanes), width) for number, width in enumerate(vector_widths(count, lanes))]


def _transform_weights(plan: Plan, weight: Operand, packed: Panels) -> Function:
    conv, down, across, lanes = plan.conv, plan.down, plan.across, plan.tile.lanes
    taps = (folded_taps(conv.rows), folded_taps(conv.columns))
    phases = (conv.rows.stride, conv.columns.stride)
    half = Buffer("half", FLOAT32, down.products * taps[1] * lanes, "scratch")
    builder = Builder("winograd_weights", ceil_divide(conv.filters, lanes))
    for first, width in piece_at(builder, builder.item[0], conv.filters, lanes):
        chunk, panel, vector = unflatten(first // lanes, (plan.chunks, plan.chunk, plan.tile.vectors))
        with builder.nest("depth", (*phases, conv.channels)) as depth:
            with builder.loop("tap", taps[1]) as tap:
                x = tap * phases[1] + depth[1]
                ys = [depth[0] + each * phases[0] for each in range(taps[0])]
                values = [
                    guarded(
                        (conv.rows.taps - 1 - y, conv.columns.taps - 1 - x),
                        weight.load((first + lane(width), depth[2], y, x)),
                        0,
                    )
                    for y in ys
                ]
                for each, value in enumerate(transform(builder, down.algorithm.weights, values)):
                    builder.store(half, (tap + each * taps[1]) * lanes + lane(width), value)
            with builder.loop("row", down.products) as row:
                values = [Load(half, (row * taps[1] + each) * lanes + lane(width)) for each in range(taps[1])]
                for each, value in enumerate(transform(builder, across.algorithm.weights, values)):
                    batch = chunk * plan.positions + row * across.products + each
                    offset = packed.offset(batch, panel, flatten(depth, (*phases, conv.channels)))
                    builder.store(packed.buffer, offset + vector * lanes + lane(width), value)
    return builder.finish()


def _applies(task: Task) -> bool:
    conv = sole_convolution(task)
    if conv is None or conv.groups > 1 or not task.inputs[conv.weight].constant:
        return False
    axes = (conv.rows, conv.columns)
    if any(axis.dilation > 1 or axis.stride > axis.taps or folded_taps(axis) >= MOST_PRODUCTS for axis in axes):
        return False
    return any(folded_taps(axis) > 1 and axis.result > 1 for axis in axes)


SPACE = Space("winograd", 1, _applies, _make)
