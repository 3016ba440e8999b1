"""Convolution with too few filters to fill a vector. Lanes hold input channels, and are added up at the end."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import gcd, prod

from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, MultiplyAdd
from luthier.ir.index import Index, Indices, flatten, lane, least
from luthier.ir.loops import Across, Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import (
    Axis,
    Convolution,
    Needed,
    accepted_convolution,
    choose_layouts,
    sole_convolution,
    traffic_bytes,
)
from luthier.schedules.cpu.direct import load_at_edge, window_taps
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.tiles import Tile, TileShape
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import Work, cpu_schedule, crowding
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, divisors, pieces, tile_sizes, vectors_of
from luthier.target.hardware import Target

_FEW = 8  # there are fewer filters than this, and more channels
_MOST_FILTERS, _MOST_PIXELS = 4, 12  # of a tile
_TILES_PER_ITEM = 32  # so that threads can share a long row


def _vector_width(target: Target, channels: int) -> int:
    """Return a width that divides the channels. Lanes with zeros for weights would turn an infinity into NaN."""
    if target.has_lane_masks:
        return max(width for width in divisors(channels) if width <= target.lanes(4))
    return gcd(channels, target.lanes(4))


def _shares_loads(target: Target, axis: Axis, pixels: int, filters: int) -> bool:
    """Whether to hold a row of taps in registers, and load each pixel once. On x86, a product loads for free."""
    fits = not axis.is_long and (pixels + axis.taps) * filters + 4 <= target.registers
    return fits and target.has_lane_products and target.address_bits == 64  # for ARMv7, LLVM loads ahead and spills


def _row_cycles(target: Target, conv: Convolution, pixels: int, filters: int, width: int, finish: float) -> float:
    """Estimate the cycles for one row of the result, for so many of its filters."""
    axis, cycles = conv.columns, 0.0
    taps = axis.taps if _shares_loads(target, axis, pixels, filters) else 1
    for size, count in tile_sizes(axis.result, pixels):
        products = size * filters * (1 if target.has_fma else 2)
        loads = min(size, ((size - 1) * axis.stride + axis.span) / taps) + filters
        step = max(products / 2, loads / 1.5, (products + loads + 3) / 3.5, 5)
        step += loads / 4.5 * target.has_lane_products  # loads are instructions of their own
        sums = size * filters * width.bit_length() + filters * ceil_divide(size, target.lanes(4)) * finish
        cycles += count * (conv.taps * (conv.channels // width * step + 3) + sums + 20)
    return cycles


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv = accepted_convolution(task)
    layouts = choose_layouts(choose, task, target, conv, conv, writes_plain=True)
    even = {ceil_divide(conv.filters, passes) for passes in range(1, conv.filters + 1)}
    filters = choose("filters", sorted(count for count in even if count <= _MOST_FILTERS))
    room = min(_MOST_PIXELS, (target.registers - filters - 2) // filters, conv.columns.result)
    pixels = choose("pixels", range(ceil_divide(room, 2), room + 1))
    width, tail = _vector_width(target, conv.channels), tail_of(task)

    rows, passes = prod(conv.lines), ceil_divide(conv.filters, filters)
    work = Work(rows * ceil_divide(conv.columns.result, pixels * _TILES_PER_ITEM))
    for count in (min(filters, conv.filters - first) for first in range(0, conv.filters, filters)):
        work.cycles += rows * _row_cycles(target, conv, pixels, count, width, tail.cycles)
    work.cycles *= crowding(pixels, 4 * conv.channels * conv.columns.stride)
    traffic = traffic_bytes(task, layouts, conv, conv, tail)
    work.read(target, traffic, traffic / target.threads)
    row_bytes, window_rows = 4 * conv.channels * conv.columns.source, conv.taps // conv.columns.taps
    work.read(target, rows * row_bytes * window_rows * passes, row_bytes * window_rows)
    work.weight_bytes = 4 * conv.filters * conv.channels * conv.taps
    work.notes = {"tile_rows": pixels, "accumulators": pixels * filters}

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = accepted_convolution(task)
        panels, pack = _pack(conv, operands[conv.weight], width)
        shares = _shares_loads(target, conv.columns, pixels, filters)
        tiles = _Tiles(conv, operands[conv.source], panels, Epilogue.of(task, operands), target.lanes(4), shares)
        builder = Builder("few_filters", *conv.lines, ceil_divide(conv.columns.result, pixels * _TILES_PER_ITEM))
        *line, block = builder.item
        numbers = block * _TILES_PER_ITEM, (block + 1) * _TILES_PER_ITEM
        for _, start, needed in conv.columns.tiles(builder, pixels, tiles.padded, *numbers):
            for first, count in pieces(builder, conv.filters, filters):
                tiles.compute(builder, (line[0], first, *line[1:], start), count, needed)
        return Kernel.packing(operands, pack, builder.finish(), task.inputs[conv.weight].constant)

    return cpu_schedule("few filters", target, layouts, [work], lower)


def _pack(conv: Convolution, weight: Operand, width: int) -> tuple[Panels, Function]:
    """Pack the weights as [vector of channels][tap][filter][lane]."""
    panels = Panels.of(1, conv.taps * conv.filters, conv.channels, TileShape(1, 1, width))

    def element(_: Index, at: Indices, channels: Index) -> Expr:
        return weight.load((at[-1], channels, *at[:-1]))

    return panels, panels.pack((*conv.window, conv.filters), element)


@dataclass(frozen=True)
class _Tiles:
    conv: Convolution
    source: Operand
    panels: Panels
    epilogue: Epilogue
    lanes: int  # of the epilogue
    shares_loads: bool

    @property
    def padded(self) -> bool:
        return self.conv.is_padded_in(self.source.view)

    def compute(self, builder: Builder, at: Indices, filters: int, needed: Needed) -> None:
        """Emit the tile whose first result is `at`."""
        axis, (image, first, *row, start) = self.conv.columns, at
        pixels, width = len(needed[0]), self.panels.shape.lanes
        tile = Tile(builder, pixels, filters * width, width)
        room = Index.of(0 if self.shares_loads else -1)
        if self.shares_loads and axis.varies and not self.padded:  # `needed` does not know where the borders are
            room = least(axis.at(start, 0), axis.source - 1 - axis.at(start + pixels - 1, axis.taps - 1))
        with builder.when(room):
            self._add_rows(builder, tile, at, needed)
        with builder.when(-1 - room):
            self._add_taps(builder, tile, at, needed)

        # The sums meet in scratch, so that the epilogue has vectors of pixels.
        sums = Buffer("sums", FLOAT32, filters * pixels, "scratch")
        for pixel, totals in enumerate(tile.totals):
            for number, total in enumerate(totals):
                builder.store(sums, Index.of(number * pixels + pixel), Across("add", total))
        with builder.loop("filter", filters) as own:
            for along in vectors_of(pixels, self.lanes):
                self.epilogue.store(
                    builder, (image, first + own, *row, start + along), Load(sums, own * pixels + along)
                )

    def _pixel(self, at: Indices, vector: Index, down: Indices, x: Index) -> Expr:
        (image, _, *row, _), width = at, self.panels.shape.lanes
        return self.source.load((image, vector * width + lane(width), *self.conv.source_row(row, down), x))

    def _weights(self, tile: Tile, at: Indices, vector: Index, tap: Indices) -> list[Expr]:
        panels, position = self.panels, flatten(tap, self.conv.window) * self.conv.filters + at[1]
        return panels.shape.load(panels.buffer, panels.offset(0, vector, position), len(tile.columns))

    def _add_taps(self, builder: Builder, tile: Tile, at: Indices, needed: Needed) -> None:
        """Sum the window a tap at a time."""
        conv, (*row, start), pixels = self.conv, at[2:], len(needed[0])

        def rows() -> Iterator[Indices]:
            with conv.window_rows(builder, row, self.padded) as down:
                yield down

        for down, across, wanted, is_edge in window_taps(builder, conv.columns, self.padded, rows, start, needed):
            with builder.loop("vector", conv.channels // self.panels.shape.lanes) as vector:
                lefts: list[Expr | None] = [None] * pixels
                for pixel in (pixel for pixel in range(pixels) if wanted[pixel]):
                    left, x = partial(self._pixel, at, vector, down), conv.columns.at(start + pixel, across)
                    lefts[pixel] = load_at_edge(conv.columns, left, x, pixel, pixels) if is_edge else left(x)
                tile.add(lefts, self._weights(tile, at, vector, (*down, across)))

    def _add_rows(self, builder: Builder, tile: Tile, at: Indices, needed: Needed) -> None:
        """Sum the window a row at a time. A pixel is loaded once, for all the taps that meet it."""
        conv, axis, (*row, start) = self.conv, self.conv.columns, at[2:]
        uses = axis.uses(needed)
        with (
            conv.window_rows(builder, row, self.padded) as down,
            builder.loop("vector", conv.channels // self.panels.shape.lanes) as vector,
        ):
            taps = (self._weights(tile, at, vector, (*down, Index.of(tap))) for tap in range(axis.taps))
            held = [[*map(builder.let, weights)] for weights in taps]
            for distance in sorted(uses):
                value = builder.let(self._pixel(at, vector, down, axis.at(start, 0) + distance))
                for pixel, tap in uses[distance]:
                    for weights, total in zip(held[tap], tile.totals[pixel], strict=True):
                        builder.assign(total, MultiplyAdd(value, weights, total))


def _applies(task: Task) -> bool:
    conv = sole_convolution(task, general=True)
    if conv is None or task.tensors[conv.source].dtype != FLOAT32:
        return False
    return conv.groups == 1 and conv.filters < _FEW < conv.channels


SPACE = Space("few_filters", 1, _applies, _make)
