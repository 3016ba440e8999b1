"""Winograd's 3x3 convolution on a GPU: transform the input, a product for each position, and transform back.

A first launch measures the pixels for the guard. Tiles that it refuses get plain sums in the last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import prod

from luthier.graph.layouts import IMAGE
from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import holds
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Expr, MultiplyAdd, cast, guarded, maximum
from luthier.ir.index import Index, IndexLike, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32, INT32
from luthier.schedules.convolution import Convolution, accepted_convolution, sole_convolution
from luthier.schedules.cook_toom import Algorithm, Matrix, algorithm, transform
from luthier.schedules.cpu.tiles import TileShape
from luthier.schedules.cpu.winograd.filters import Filters
from luthier.schedules.cpu.winograd.guard import NO_MAGNITUDE, is_safe, magnitude_of
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.gpu import grids
from luthier.schedules.gpu.convolution import choose_layouts, padded_load
from luthier.schedules.gpu.tiles import GpuPanels, Sides, product_functions
from luthier.schedules.gpu.tiling_costs import product_grids
from luthier.schedules.gpu.tiling_starts import tiling_starts
from luthier.schedules.gpu.tilings import GpuExtents, choose_tiling
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Added, Answer, Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.stages import combine
from luthier.target.hardware import Target

_TAPS = 3
_INSTRUCTIONS_A_FETCH = 100
_LEAST_FILL = 0.5
_SIZES = (2, 4)
_FEWEST_CHANNELS = 8


@dataclass(frozen=True)
class _Geometry:
    conv: Convolution
    size: int  # of a tile of results, along each side

    @property
    def method(self) -> Algorithm:
        return algorithm(self.size, _TAPS)

    @property
    def side(self) -> int:
        return self.size + _TAPS - 1

    @property
    def tiles(self) -> tuple[int, int, int]:
        conv = self.conv
        return conv.images, ceil_divide(conv.rows.result, self.size), ceil_divide(conv.columns.result, self.size)

    @property
    def pixels(self) -> tuple[int, int, int]:
        return self.conv.images, self.conv.rows.source, self.conv.columns.source

    @property
    def products(self) -> GpuExtents:
        return GpuExtents(self.side**2, prod(self.tiles), self.conv.filters, self.conv.channels)

    def kept(self, tile: Sequence[Index]) -> tuple[Index, Index]:
        """Return how many of the tile's rows and columns lie inside the result."""
        rows, columns = self.conv.rows.result - tile[1] * self.size, self.conv.columns.result - tile[2] * self.size
        return least(rows, self.size), least(columns, self.size)

    def offset(self, position: IndexLike, tile: Index, channel: Index, channels: int) -> Index:
        return flatten((position, tile, channel), (self.side**2, prod(self.tiles), channels))


class _Guard:
    def __init__(self, geometry: _Geometry, source: Operand, lanes: int) -> None:
        self.geometry, self.source = geometry, source
        self.filters = Filters(geometry.conv, TileShape(1, 1, lanes))
        self.magnitudes = Buffer("magnitudes", INT32, prod(geometry.pixels))  # of each pixel
        self.marks = Buffer("safe", INT32, prod(geometry.tiles))  # whether each tile is safe

    def measure(self, lanes: int, threads: int, team: int) -> Function:
        """A team of threads shares each pixel's channels."""
        pixels, teams = self.geometry.pixels, threads // team
        builder = Builder("measure", ceil_divide(prod(pixels), teams), threads=threads)
        number, member = unflatten(builder.thread, (teams, team))
        own, top = builder.item[0] * teams + number, builder.variable(NO_MAGNITUDE, lanes)
        # Spare teams repeat the last pixel, because every thread must reach every exchange.
        image, y, x = unflatten(least(own, prod(pixels) - 1), pixels)
        for (vector,) in grids.shared_out(builder, (self.geometry.conv.channels // lanes,), team, member):
            channel = vector * lanes + lane(lanes)
            size = magnitude_of(self.source.load((image, channel, y, x)), self.filters.scale(channel))
            builder.assign(top, maximum(size, top))
        size = grids.across_team(builder, "max", combine("max", [top]), team)
        with builder.when(prod(pixels) - 1 - own, -member):
            builder.store(self.magnitudes, own, size)
        return builder.finish()

    def mark(self, builder: Builder, tile: Sequence[Index]) -> None:
        geometry = self.geometry

        def magnitude(down: Index, across: Index) -> Expr:
            y = geometry.conv.rows.at(tile[1] * geometry.size, down)
            x = geometry.conv.columns.at(tile[2] * geometry.size, across)
            value = Load(self.magnitudes, flatten((tile[0], y, x), geometry.pixels))
            return guarded(geometry.conv.inside(y, x), value, 0)

        verdict = is_safe(builder, self.filters, (geometry.size, geometry.size), geometry.kept(tile), magnitude)
        builder.store(self.marks, flatten(tile, geometry.tiles), cast(verdict, INT32))

    def plain_sums(self, builder: Builder, tile: Sequence[Index], first: Index, epilogue: Epilogue) -> None:
        geometry, conv, lanes = self.geometry, self.geometry.conv, self.filters.panels.shape.lanes
        rows, columns = geometry.kept(tile)
        with builder.loop("row", rows) as down, builder.loop("column", columns) as across:
            row, column = tile[1] * geometry.size + down, tile[2] * geometry.size + across
            total = builder.variable(ZERO, lanes)
            with builder.nest("term", (conv.channels, _TAPS, _TAPS)) as (channel, y, x):
                at = conv.rows.at(row, y), conv.columns.at(column, x)
                value = padded_load(builder, self.source, tile[0], channel, *at)
                builder.assign(total, MultiplyAdd(value, self.filters.load(first, channel, y, x), total))
            epilogue.store(builder, (tile[0], first + lane(lanes), row, column), total)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv, gpu = accepted_convolution(task), grids.gpu_of(target)
    layouts, family = choose_layouts(choose, gpu, task, conv), gpu.family
    size = choose("size", _SIZES)
    geometry = _Geometry(conv, size)
    positions, tiles = geometry.side**2, prod(geometry.tiles)
    # The larger transform would magnify the rounding of its weights too much.
    tiling = choose_tiling(choose, gpu, geometry.products, packs_right=True, may_round_right=size == 2)
    entering = grids.choose_lanes(choose, gpu, conv.channels, layouts[conv.source] == IMAGE, "input_lanes")
    leaving = grids.choose_lanes(choose, gpu, conv.filters, layouts[-1] == IMAGE, "output_lanes")
    threads = grids.choose_threads(choose, tiles * conv.channels // entering, "transform_threads", 128)
    team = choose("measure_team", Added(grids.powers_of_two(threads, conv.channels // entering)))

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = accepted_convolution(task)
        geometry = _Geometry(conv, size)
        tiles, panels = prod(geometry.tiles), GpuPanels(tiling.resized(geometry.products))
        inputs = Buffer("inputs", FLOAT32, positions * tiles * conv.channels)
        sums = Buffer("sums", FLOAT32, positions * tiles * conv.filters)

        def left(builder: Builder, position: Index, tile: Index, taps: Indices, channel: Index) -> Expr:
            return Load(inputs, geometry.offset(position, tile, channel, conv.channels))

        def store(builder: Builder, position: Index, tile: Index, column: Index, total: Expr) -> None:
            builder.store(sums, geometry.offset(position, tile, column, conv.filters), total)

        guard, weight = _Guard(geometry, operands[conv.source], leaving), operands[conv.weight]
        phases = (
            guard.measure(entering, threads, team),
            _transform_input(geometry, guard, inputs, entering, threads),
            *product_functions("multiply", panels.tiling, Sides(left, panels.load, store)),
            _transform_output(geometry, guard, sums, Epilogue.of(task, operands), leaving, threads),
        )
        return Kernel(operands, phases, (_pack(geometry, weight, panels), *guard.filters.prepare(weight)))

    def transforming(channels: int, lanes: int, instructions: int) -> grids.Grid:
        cycles = instructions * grids.arithmetic_cycles(family, lanes) + 4 * positions
        grid = grids.Grid.flat(tiles * channels // lanes, threads, cycles, positions * lanes + 12)
        # Neighbouring threads take neighbouring channels, so a wave's loads cost by their bytes.
        loads = 2 * positions * family.load_cycles * lanes / family.load_lanes
        # The code has no loop, so a thread also waits for its instructions.
        waits = 3 + cycles / _INSTRUCTIONS_A_FETCH
        return replace(grid, load_cycles=loads, waits=waits, cache_bytes=8 * positions * tiles * channels)

    method = geometry.method
    finish = (geometry.side + geometry.size) * method.output_instructions
    finish += geometry.size**2 * tail_of(task).instructions
    turns, exchanges = ceil_divide(conv.channels // entering, team), team.bit_length() - 1
    measuring = turns * 2 * (grids.load_cycles(family, entering) + entering)
    launches = [
        replace(
            grids.Grid.flat(prod(geometry.pixels) * team, threads, measuring + 4 * exchanges),
            barriers=2 * exchanges,
            cache_bytes=prod(geometry.pixels) * conv.channels * max(4, 32 / (team * entering)),
        ),
        transforming(conv.channels, entering, 2 * geometry.side * method.input_instructions),
        *product_grids(tiling, gpu, 0),
        transforming(conv.filters, leaving, finish),
    ]
    schedule = grids.gpu_schedule(f"winograd F({size}x{size},3x3)", task, gpu, layouts, launches, lower)
    # With too few tiles to fill a card, the time is all latency, and only a trial can show a gain over plain sums.
    fills = gpu.api != "cuda" or min(grid.fill(gpu) for grid in launches) >= _LEAST_FILL
    return replace(schedule, may_be_default=schedule.may_be_default and fills)


def _both_ways(builder: Builder, matrix: Matrix, values: Sequence[Sequence[Expr]]) -> list[list[Expr]]:
    """Emit matrix @ values @ matrix transposed."""
    rows = [[builder.let(value) for value in transform(builder, matrix, row)] for row in values]
    columns = [transform(builder, matrix, column) for column in zip(*rows, strict=True)]
    return [list(row) for row in zip(*columns, strict=True)]


def _transform_input(geometry: _Geometry, guard: _Guard, inputs: Buffer, lanes: int, threads: int) -> Function:
    conv, source, side = geometry.conv, guard.source, range(geometry.side)
    shape = (*geometry.tiles, conv.channels // lanes)
    with grids.each_position("enter", shape, threads) as (builder, (*tile, vector)):
        channel = vector * lanes + lane(lanes)
        top, left = conv.rows.at(tile[1] * geometry.size, 0), conv.columns.at(tile[2] * geometry.size, 0)
        values = [[padded_load(builder, source, tile[0], channel, top + y, left + x) for x in side] for y in side]
        for position, value in enumerate(chain(*_both_ways(builder, geometry.method.input, values))):
            builder.store(
                inputs, geometry.offset(position, flatten(tile, geometry.tiles), channel, conv.channels), value
            )
        with builder.when(-vector):
            guard.mark(builder, tile)
    return builder.finish()


def _transform_output(
    geometry: _Geometry, guard: _Guard, sums: Buffer, epilogue: Epilogue, lanes: int, threads: int
) -> Function:
    conv, side = geometry.conv, range(geometry.side)
    shape = (*geometry.tiles, conv.filters // lanes)
    with grids.each_position("leave", shape, threads) as (builder, (*tile, vector)):
        channel, number = vector * lanes + lane(lanes), flatten(tile, geometry.tiles)
        safe = holds(builder, Load(guard.marks, number))
        with builder.when(-1 - safe):
            guard.plain_sums(builder, tile, vector * lanes, epilogue)
        with builder.when(safe):
            offsets = [
                [geometry.offset(y * geometry.side + x, number, channel, conv.filters) for x in side] for y in side
            ]
            values = [[Load(sums, offset) for offset in row] for row in offsets]
            for y, totals in enumerate(_both_ways(builder, geometry.method.output, values)):
                for x, total in enumerate(totals):
                    row, column = tile[1] * geometry.size + y, tile[2] * geometry.size + x
                    with builder.when(conv.rows.result - 1 - row, conv.columns.result - 1 - column):
                        epilogue.store(builder, (tile[0], channel, row, column), builder.let(total))
    return builder.finish()


def _pack(geometry: _Geometry, weights: Operand, panels: GpuPanels) -> Function:
    lanes, taps = min(panels.tiling.lanes, 4), range(_TAPS)
    builder = Builder("pack", geometry.conv.filters // lanes)
    column = builder.item[0] * lanes + lane(lanes)
    with builder.loop("channel", geometry.conv.channels) as channel:
        values = [[weights.load((column, channel, y, x)) for x in taps] for y in taps]
        for position, value in enumerate(chain(*_both_ways(builder, geometry.method.weights, values))):
            panels.store(builder, panels.offset(Index.of(position), (), channel, column), value)
    return builder.finish()


def _starts(task: Task, target: Target) -> Iterator[dict[str, Answer]]:
    conv = accepted_convolution(task)
    gpu = grids.gpu_of(target)
    lanes = 1 if gpu.api == "cuda" else 4  # a card needs all the threads that it can get
    transforms = {"input_lanes": lanes, "output_lanes": lanes, "transform_threads": 32, "measure_team": 16}
    for size in _SIZES:
        yield from (start | transforms | {"size": size} for start in tiling_starts(gpu, _Geometry(conv, size).products))


def _applies(task: Task) -> bool:
    conv = sole_convolution(task)
    if conv is None or conv.groups > 1 or not task.inputs[conv.weight].constant:
        return False
    is_usual = all((axis.taps, axis.stride, axis.dilation) == (_TAPS, 1, 1) for axis in (conv.rows, conv.columns))
    return is_usual and min(conv.channels, conv.filters) >= _FEWEST_CHANNELS


SPACE = Space("gpu-winograd", 1, _applies, _make, rounds_more=True, starts=_starts)
