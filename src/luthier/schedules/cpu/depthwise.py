"""Depthwise convolution: a vector of channels along a row of pixels, each source vector loaded once per window row.

Small groups run the same way, several to a vector. Each lane keeps its input channel, and a group's sums move round
by one lane after each pass over the window. So every sum meets every channel of its group, and no lane is idle.

With `sdot`, bytes from up to four rows are zipped into a word for each channel, which serves every tap of those rows.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from math import prod

from luthier.graph.layouts import Layout, block_width, storage_of
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Expr, IndexValue, cast, guarded
from luthier.ir.index import Index, Indices, flatten, greatest, lane, least
from luthier.ir.loops import Function, Load, Rotate, Shuffle, Word
from luthier.ir.types import FLOAT32, INT8, INT32, UINT32, DType
from luthier.schedules.convolution import (
    Convolution,
    Needed,
    accepted_convolution,
    choose_layouts,
    sole_convolution,
    traffic_bytes,
)
from luthier.schedules.cpu.half_tiles import tile_for
from luthier.schedules.cpu.panel_tiles import start_from_bias
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.tiles import TileShape
from luthier.schedules.dots import FLOATS, HALVES, LONGEST_RUN, Dot, dot_for, widening
from luthier.schedules.epilogue import Epilogue, Tail, tail_of
from luthier.schedules.estimate import Work, cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, piece_at, pieces, tile_sizes, vectors_of
from luthier.target.hardware import Target

_SPAN = 4  # taps of a long row that share their loads
_MOST_UNROLLED_TAPS = 9  # in a plane of the window
_ZIP_REGISTERS = 10  # for the rows of a column, their words, and the epilogue's constants
_AHEAD = 3  # columns that AArch64 loads before their turn, for cores that run in order
_SMALL_GROUPS = (2, 4, 8)  # channels


def window_shape(target: Target, conv: Convolution, dtype: DType, layout: Layout) -> TileShape:
    """Return the vector width and multiply instruction for a source of this type and layout.

    Bytes take a lane each. With no instruction for them they become floats, in which such short sums are exact.
    """
    if not conv.is_depthwise:
        return TileShape(1, 1, max(target.lanes(4), conv.group_channels))
    ahead = _AHEAD * (target.has_lane_products and target.registers > 16)
    if dtype == INT8 and target.has_lane_products and target.has_byte_products and conv.rows.taps > 1:
        return TileShape(1, 2, target.lanes(4), ahead=1, dot=Dot(dtype.name, 4, INT32, packed=UINT32))
    if dtype.bytes == 1 and target.has_lane_products:
        return TileShape(1, 1, target.lanes(2), ahead=ahead, dot=widening(dtype))
    is_half = storage_of(layout) == "f16" and conv.taps <= LONGEST_RUN
    dot = dot_for(target, dtype, layout) if is_half or (dtype.bytes == 1 and target.has_byte_products) else FLOATS
    return TileShape(1, 1, dot.lanes(target), ahead=ahead, dot=dot)


def _registers_per_sum(target: Target, shape: TileShape) -> int:
    return shape.width // shape.dot.lanes(target)


def _zipped_rows(shape: TileShape) -> int:
    """Return how many rows of the window one product takes."""
    return shape.dot.group if shape.vectors > 1 else 1


def _zipped(builder: Builder, rows: Sequence[Expr], lanes: int) -> list[Expr]:
    """Return vectors of words, with a byte from each of these rows. Weights of 0 meet those that are repeated."""
    width, rows = rows[0].lanes, [builder.let(row) for row in rows]
    picks = [(side, channel) for channel in range(width) for side in (0, 1)]
    pairs = [builder.let(Shuffle(rows[first], rows[: first + 2][-1], picks)) for first in range(0, len(rows), 2)]
    channels = ([min(first + number, width - 1) for number in range(lanes)] for first in range(0, width, lanes))
    slots = ([(side, 2 * channel + half) for channel in own for side in (0, 1) for half in (0, 1)] for own in channels)
    return [builder.let(Word(Shuffle(pairs[0], pairs[-1], own))) for own in slots]


def _factor(dot: Dot, value: Expr) -> Expr:
    if value.dtype == dot.packed:
        return value
    return dot.factor(value) if dot.group == 1 else dot.placed(value, 0)


def choose_pixels(choose: Choose, target: Target, conv: Convolution, shape: TileShape) -> int:
    """Choose the number of pixels in a tile, leaving registers for one window row of weights."""
    # A long row holds only a span of them. Records from before that may name the smaller sizes.
    held = (conv.columns.taps, _SPAN) if conv.columns.is_long else (conv.columns.taps,)
    sizes = (size for weights in held for size in _pixel_counts(target, conv, shape, weights))
    return choose("pixels", sorted(set(sizes)))


def _pixel_counts(target: Target, conv: Convolution, shape: TileShape, weights: int) -> list[int]:
    free = target.registers - weights - (1 if target.has_fma else 2)
    if _registers_per_sum(target, shape) > 1:
        free = (free - 4) // _registers_per_sum(target, shape)  # LLVM loads and widens a few vectors early
    room = max(4, min(16, free))
    width = conv.columns.result
    sizes = {ceil_divide(width, ceil_divide(width, most)) for most in range(min(4, room), room + 1)}
    return sorted(sizes)[-5:]


def row_cycles(target: Target, conv: Convolution, pixels: int, tail: Tail, shape: TileShape) -> float:
    """Estimate the cycles for one row of the result, over all channels."""
    axis, cycles, zipped = conv.columns, 0.0, _zipped_rows(shape)
    for size, count in tile_sizes(axis.result, pixels):
        loads = axis.taps + min(size * axis.taps, (size - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1)
        products = size * axis.taps * (1 if target.has_fma else 2) * _registers_per_sum(target, shape)
        loads += (loads - axis.taps) * (min(conv.rows.taps, zipped) + 3) * (zipped > 1)
        window_row = max(products / 2, (loads + products) / 3.5, 3 * axis.taps) + 2
        if (
            zipped > 1
            and shape.vectors * (size + (_SPAN if axis.is_long else axis.taps)) + _ZIP_REGISTERS > target.registers
        ):
            window_row *= 1.5
        window = conv.taps // axis.taps // conv.rows.taps * ceil_divide(conv.rows.taps, zipped) * window_row
        if not conv.is_depthwise:
            window = conv.group_channels * (window + size * _registers_per_sum(target, shape) + 6)
        cycles += count * (window + size * tail.cycles * (shape.width // target.lanes(4)) + 5)
    return cycles * ceil_divide(conv.channels, shape.width)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv = accepted_convolution(task)
    layouts = choose_layouts(choose, task, target, conv, conv)
    shape = window_shape(target, conv, task.tensors[conv.source].dtype, layouts[conv.source])
    pixels = choose_pixels(choose, target, conv, shape)
    # How many channels one work item takes. All of them keeps a row on the core that the next layer wants it on.
    slab = choose("slab", [*(size for size in (16, 32, 64, 128, 256) if size < conv.channels), conv.channels])
    slabs, tail = ceil_divide(conv.channels, slab), tail_of(task)

    rows = prod(conv.lines)
    # Too few rows to share, as in a 1-D convolution, are cut into blocks of whole tiles.
    row_tiles = ceil_divide(conv.columns.result, pixels)
    block_tiles = ceil_divide(row_tiles, ceil_divide(4 * target.threads, rows))
    items = rows * slabs * ceil_divide(row_tiles, block_tiles)
    work = Work(items, rows * row_cycles(target, conv, pixels, tail, shape), notes={"tile_rows": pixels})
    traffic = traffic_bytes(task, layouts, conv, conv, tail)
    runs = [width / slab if width else slab / conv.channels for width in map(block_width, (layouts[0], layouts[-1]))]
    work.read(target, 2 * traffic * (1.5 - 0.25 * sum(min(run, 1) for run in runs)), traffic / target.threads)
    work.read(target, conv.source_bytes * (conv.rows.taps / conv.rows.stride - 1), 16 * slab * conv.columns.source)
    if not conv.is_depthwise:
        work.weight_bytes = 4 * conv.channels * conv.group_channels * conv.taps
        work.read(
            target, work.weight_bytes * rows * ceil_divide(conv.columns.result, pixels), work.weight_bytes / slabs
        )
    order = 1  # of the planes and the rows
    if planes := conv.planes:
        # A row waits in cache for the outer axis's next step. If the planes are few, it waits less with them inside.
        waiting = planes.taps * conv.rows.source, conv.rows.taps * planes.source
        order = -1 if planes.taps > 1 and waiting[1] < waiting[0] else 1
        kept = 4 * slab * waiting[order < 0] * conv.columns.source
        work.read(target, conv.source_bytes * max(0, planes.taps / planes.stride - 1), kept)
    if slabs > 1:
        work.split_by_columns(target, conv.source_bytes / target.threads, conv.result_bytes)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = accepted_convolution(task)
        source = operands[conv.source]
        panels, pack = pack_windows(conv, operands[conv.weight], shape)
        tiles = DepthwiseRow(conv, source.load, panels, pixels, Epilogue.of(task, operands))
        is_cut = block_tiles < row_tiles
        blocks = ceil_divide(conv.columns.result, pixels * block_tiles) if is_cut else 1
        builder = Builder("depthwise", conv.images, slabs, *conv.lines[1:][::order], blocks)
        image, number, *row, block = builder.item
        numbers = (block * block_tiles, (block + 1) * block_tiles) if is_cut else ()
        for first, count in piece_at(builder, number, conv.channels, slab):
            tiles.compute(builder, (image, *row[::order]), first, count, conv.is_padded_in(source.view), *numbers)
        function = replace(builder.finish(), places_loads=bool(shape.ahead))
        return Kernel.packing(operands, pack, function, task.inputs[conv.weight].constant)

    return cpu_schedule("depthwise" if conv.is_depthwise else "small groups", target, layouts, [work], lower)


def _packed_window(conv: Convolution, shape: TileShape) -> tuple[int, ...]:
    return *conv.window[:-2], ceil_divide(conv.rows.taps, _zipped_rows(shape)), conv.columns.taps


def pack_windows(conv: Convolution, weight: Operand, shape: TileShape) -> tuple[Panels, Function]:
    group, zipped, window = conv.group_channels, _zipped_rows(shape), _packed_window(conv, shape)
    panels = Panels.of(1, group * prod(window), conv.channels, shape)

    def word(_: Index, at: Indices, channels: Index) -> Expr:
        _turn, *plane, number, tap = at
        rows = (number * zipped + slot for slot in range(min(zipped, conv.rows.taps)))
        terms = (guarded((conv.rows.taps - 1 - y,), weight.load((channels, 0, *plane, y, tap)), 0) for y in rows)
        return reduce(partial(Binary, "or"), (shape.dot.placed(term, slot) for slot, term in enumerate(terms)))

    def element(_: Index, at: Indices, channels: Index) -> Expr:
        turn, *tap = at
        filters = channels // group * group + (channels + turn) % group  # whose sums are in these lanes at this turn
        return _factor(shape.dot, weight.load((filters, channels % group, *tap)))

    return panels, panels.pack((group, *window), word if zipped > 1 else element)


@dataclass(frozen=True)
class _Rows:
    """The rows of a window that one product takes."""

    position: Indices  # in the packed window
    places: Sequence[Indices]  # in the source
    mask: Expr | None = None  # the bytes of a word of weights whose rows lie in the source

    def masked(self, weights: Expr) -> Expr:
        return weights if self.mask is None else Binary("and", weights, self.mask)


@dataclass(frozen=True)
class DepthwiseRow:
    conv: Convolution
    load: Callable[[Indices], Expr]
    panels: Panels
    pixels: int
    epilogue: Epilogue

    def compute(
        self, builder: Builder, line: Indices, first: Index, count: int, padded: bool = False, *numbers: Index
    ) -> None:
        """Emit one row of the result for `count` channels from `first`, which must be a multiple of the lanes.

        `numbers` are those at which the tiles begin and end, if not all are wanted.
        """
        begin, end = numbers or (Index.of(0), None)
        for _, start, needed in self.conv.columns.tiles(builder, self.pixels, padded, begin, end):
            for offset, width in pieces(builder, count, self.panels.shape.width):
                self._tile(builder, (line[0], first + offset, *line[1:], start), width, needed, padded)

    def _tile(self, builder: Builder, at: Indices, width: int, needed: Needed, padded: bool) -> None:
        conv, (image, channel, *row, start), across = self.conv, at, self.conv.columns
        shape, dtype, window = (
            self.panels.shape,
            self.epilogue.tail.anchor.dtype,
            _packed_window(conv, self.panels.shape),
        )
        dot, lanes = shape.dot, shape.lanes if shape.vectors > 1 else width
        tile = tile_for(builder, len(needed[0]), width, replace(shape, lanes=lanes), conv.taps)
        panel, epilogue = channel // shape.width, self.epilogue

        def place(pixel: Index, lanes: Index) -> Indices:
            return image, channel + lanes, *row, start + pixel

        if dot.running == FLOAT32:
            epilogue = start_from_bias(builder, tile, epilogue, conv.taps * conv.group_channels, place)

        def add(turn: Index, rows: _Rows, first: Index, wanted: Needed, is_edge: bool = False) -> None:
            """Accumulate the taps of a window row from `first` on, for the pixels that use them."""
            uses = across.uses(wanted)
            position = flatten((turn, *rows.position, first), (conv.group_channels, *window))
            offsets = (self.panels.offset(0, panel, position + tap) for tap in range(len(wanted)))
            parts = vectors_of(len(tile.columns) * lanes, lanes)
            weights = [
                [builder.let(rows.masked(Load(self.panels.buffer, at + part))) for part in parts] for at in offsets
            ]
            columns, left = sorted(uses), across.at(start, first)
            waiting = ([self.load((image, channel + lane(width), *y, left + x)) for y in rows.places] for x in columns)
            loaded = deque[list[Expr]]()
            for column in columns:
                with builder.when(*across.guards(left + column, column, columns[-1] - column) if is_edge else ()):
                    for own in islice(waiting, 1 + shape.ahead * (not is_edge) - len(loaded)):
                        loaded.append(
                            [builder.let(_factor(dot, load) if dot == HALVES else load) for load in own]
                            if shape.ahead
                            else own
                        )
                    loads = loaded.popleft()
                    is_zipped = _zipped_rows(shape) > 1
                    values = _zipped(builder, loads, lanes) if is_zipped else [builder.let(_factor(dot, loads[0]))]
                    for pixel, tap in uses[column]:
                        for value, weight, total in zip(values, weights[tap], tile.totals[pixel], strict=True):
                            builder.assign(total, dot.add(value, weight, total))

        with builder.loop("turn", conv.group_channels) as turn:
            for rows in self._rows(builder, row, padded):
                if across.is_long:
                    for first, count, is_edge in across.tap_loops(builder, start, len(needed[0]), padded, _SPAN):
                        add(turn, rows, first, needed[:count], is_edge)
                else:
                    add(turn, rows, Index.of(0), needed, across.varies and not padded)
            for (total,) in () if conv.is_depthwise else tile.totals:
                builder.assign(total, Rotate(total, conv.group_channels))
        tile.finish(
            lambda pixel, lanes, total: epilogue.store(builder, place(pixel, lanes), cast(total, dtype)),
            epilogue.is_large,
        )

    def _rows(self, builder: Builder, row: Sequence[Index], padded: bool) -> Iterator[_Rows]:
        conv, down, zipped = self.conv, self.conv.rows, _zipped_rows(self.panels.shape)
        if zipped == 1:
            yield from (_Rows(taps, [conv.source_row(row, taps)]) for taps in self._window_rows(builder, row, padded))
            return
        is_inside = padded or not any(down.margin)
        with self._planes(builder, row, padded) as plane, builder.when(0 if is_inside else down.source - 1):
            outer = conv.source_row(row, (*plane, Index.of(0)))[:-1]
            for first, count in pieces(builder, down.taps, zipped):
                lines, mask = [down.at(row[-1], first + tap) for tap in range(count)], None
                if not is_inside:  # a row outside the source is read from its edge, and meets weights of 0
                    held = (1 + greatest(reduce(least, down.inside(y), Index.of(0)), -1) for y in lines)
                    bits = sum((flag * (0xFF << 8 * slot) for slot, flag in enumerate(held)), Index.of(0))
                    mask = builder.let(cast(IndexValue(bits), UINT32))
                    lines = [greatest(least(y, down.source - 1), 0) for y in lines]
                yield _Rows((*plane, first // zipped), [(*outer, y) for y in lines], mask)

    @contextmanager
    def _planes(self, builder: Builder, row: Sequence[Index], padded: bool) -> Iterator[Indices]:
        planes = self.conv.planes
        begin, end = (0, 1) if not planes else (0, planes.taps) if padded else planes.taps_inside(row[0])
        with builder.loop("plane", end, begin) as plane:
            yield (plane,) if planes else ()

    def _window_rows(self, builder: Builder, row: Sequence[Index], padded: bool) -> Iterator[Indices]:
        """Go through the window's rows that lie in the source. Those of a small window are too short for a loop."""
        conv, down = self.conv, self.conv.rows
        if down.taps * conv.columns.taps > _MOST_UNROLLED_TAPS or conv.columns.varies:
            with conv.window_rows(builder, row, padded) as taps:
                yield taps
            return
        with self._planes(builder, row, padded) as plane:
            for tap in range(down.taps):
                with builder.when(*() if padded else down.inside(down.at(row[-1], tap))):
                    yield *plane, Index.of(tap)


def is_exact_in_floats(task: Task, conv: Convolution) -> bool:
    return task.tensors[conv.source].dtype == FLOAT32 or conv.taps * 255 * 128 < 1 << 24


def _applies(task: Task) -> bool:
    conv = sole_convolution(task, general=True)
    if conv is None or conv.groups == 1 or conv.channels != conv.filters:
        return False
    if conv.is_depthwise:
        return is_exact_in_floats(task, conv)
    return conv.group_channels in _SMALL_GROUPS and task.tensors[conv.source].dtype == FLOAT32


SPACE = Space("depthwise", 1, _applies, _make)
