"""Winograd's transform of the weights: once at open, or in the kernel just before each use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, IndexLike, Indices, flatten, greatest, lane, least, unflatten, within
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.cook_toom import transform
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.tiles import LINE
from luthier.schedules.cpu.winograd.filters import depth_shape, folded_weight
from luthier.schedules.cpu.winograd.matrices import odd_lines
from luthier.schedules.cpu.winograd.tiling import WinogradTiling
from luthier.schedules.estimate import WAY_BYTES
from luthier.schedules.splitting import ceil_divide, piece_at, vectors_of

# Weights are prefetched at least this many floats ahead in each stream, to cover the latency of memory.
_LEAST_PREFETCH_DISTANCE = 1024


@dataclass(frozen=True)
class Panel:
    """A block of the depth for a tile's width of columns, at one position."""

    row: Index  # of the position
    column: Index
    block: Index
    number: Index  # within the chunk
    load: Callable[[Indices, Index], list[Expr]]  # the vectors for a stride phase and a step of its run
    ahead: Sequence[tuple[Buffer, Index, int]]  # the buffer, start and size of weights to prefetch meanwhile


class StoredWeights:
    """Weights transformed at open, and stored in order of use: [chunk][block][slot down][slot across][panel].

    The steps of a run are dealt round the tiling's streams.
    """

    def __init__(self, tiling: WinogradTiling) -> None:
        self.tiling = tiling
        self._shape = (tiling.chunks, tiling.blocks, tiling.down.slots, tiling.across.slots, tiling.chunk)
        self._size = tiling.run // tiling.streams * tiling.tile.width  # of a panel, in each stream
        length, way = prod(self._shape) * self._size, WAY_BYTES // FLOAT32.bytes
        self._stride = ceil_divide(length, way) * way + way // tiling.streams + LINE  # into other sets of the cache
        self._packed = Buffer("packed", FLOAT32, (tiling.streams - 1) * self._stride + length)

    def _offset(self, at: Sequence[IndexLike], phase: Indices, step: Index) -> Index:
        """Return where a step of a phase's run starts, at (chunk, block, row, column, panel)."""
        tiling, (chunk, block, row, column, panel) = self.tiling, at
        slots = tiling.down.slot(phase[0], row), tiling.across.slot(phase[1], column)
        start = flatten((chunk, block, *slots, panel), self._shape) * self._size
        return step % tiling.streams * self._stride + start + step // tiling.streams * tiling.tile.width

    def panels(self, builder: Builder, chunk: Index, block: Index) -> Iterator[Panel]:
        """Loop over the positions and the chunk's panels."""
        tiling, down, across, packed = self.tiling, self.tiling.down, self.tiling.across, self._packed
        shape = (down.products, across.products, tiling.chunk)
        # A position reads a slot for each of its phases, and the prefetching must be past the last of them.
        lead = ((down.axis.stride - 1) * across.slots + across.axis.stride - 1) * tiling.chunk
        lead += ceil_divide(_LEAST_PREFETCH_DISTANCE * min(tiling.streams, 2), self._size)
        part = ceil_divide(prod(self._shape[2:]) * self._size, prod(shape))
        with builder.nest("position", shape) as at:

            def load(phase: Indices, step: Index) -> list[Expr]:
                return tiling.tile.load(packed, self._offset((chunk, block, *at), phase, step), tiling.tile.vectors)

            start = (flatten((chunk, block, 0, 0, 0), self._shape) + lead) * self._size + flatten(at, shape) * part
            ahead = [(packed, start + stream * self._stride, part) for stream in range(tiling.streams)]
            yield Panel(at[0], at[1], block, at[2], load, ahead)

    def prepare(self, weight: Operand) -> Function:
        tiling = self.tiling
        conv, down, across, lanes = tiling.conv, tiling.down, tiling.across, tiling.tile.lanes
        half = Buffer("half", FLOAT32, down.products * across.taps * lanes, "scratch")
        builder = Builder("winograd_weights", ceil_divide(conv.filters, lanes))
        for first, width in piece_at(builder, builder.item[0], conv.filters, lanes):
            chunk, panel, vector = unflatten(first // lanes, (tiling.chunks, tiling.chunk, tiling.tile.vectors))
            with builder.nest("depth", depth_shape(conv)) as depth:
                block, step = unflatten(depth[2], (tiling.blocks, tiling.run))
                with builder.loop("tap", across.taps) as tap:
                    values = [folded_weight(conv, weight, first + lane(width), depth, y, tap) for y in range(down.taps)]
                    for y, value in enumerate(transform(builder, down.algorithm.weights, values)):
                        builder.store(half, (tap + y * across.taps) * lanes + lane(width), value)
                # Backwards, so that a shared slot ends with its tap, and not with the last product's zero.
                with builder.loop("row", down.products) as turn:
                    row = down.products - 1 - turn
                    values = [Load(half, (row * across.taps + x) * lanes + lane(width)) for x in range(across.taps)]
                    for x, value in reversed(list(enumerate(transform(builder, across.algorithm.weights, values)))):
                        offset = self._offset((chunk, block, row, x, panel), depth, step)
                        builder.store(self._packed, offset + vector * lanes + lane(width), value)
        return builder.finish()


@dataclass(frozen=True)
class LateWeights:
    """Weights transformed inside the kernel, a few rows of positions at a time."""

    tiling: WinogradTiling
    packed: Panels  # [panel][depth][tap][filter of the panel]

    def panels(self, builder: Builder, chunk: Index, block: Index) -> Iterator[Panel]:
        """Loop over the positions. Any but the first block may skip those that are zero."""
        tiling, down, across = self.tiling, self.tiling.down, self.tiling.across
        size = tiling.block * down.taps * across.taps * tiling.tile.width
        start = self.packed.offset(0, chunk, 0) + block * size
        stride = odd_lines(tiling.block * tiling.tile.width)
        ready = Buffer("weights", FLOAT32, tiling.late_rows * across.products * stride, "scratch")
        phase = unflatten(block, (*depth_shape(tiling.conv)[:2], tiling.conv.channels // tiling.block))
        rows, columns = down.products_in(phase[0]), across.products_in(phase[1])
        # The point 0 has the first row to itself, so that opposite points stay together and share their work.
        shift = (down.products + 1) % 2 * (tiling.late_rows - 1)
        groups = ceil_divide(down.products + shift, tiling.late_rows)
        with builder.loop("group", (rows + (shift + tiling.late_rows - 1)) // tiling.late_rows) as group:
            for number in range(groups):
                with builder.when(*within(group, number, number + 1)):
                    self._transform(builder, start, number * tiling.late_rows - shift, ready, stride)
            top = group * tiling.late_rows - shift
            with (
                builder.loop("row", least(tiling.late_rows, rows - top), greatest(-top, 0)) as row,
                builder.loop("column", columns) as column,
            ):
                # What is skipped must not leave gaps in the prefetching, so each position fetches a little more.
                fewest = [side.products_in(side.axis.stride - 1).constant for side in (down, across)]
                part = ceil_divide(size, fewest[0] * fewest[1])
                ahead = (self.packed.buffer, start + size + ((top + row) * fewest[1] + column) * part, part)

                def load(_: Indices, step: Index) -> list[Expr]:
                    first = (row * across.products + column) * stride + step * tiling.tile.width
                    return tiling.tile.load(ready, first, tiling.tile.vectors)

                yield Panel(top + row, column, block, Index.of(0), load, [ahead])

    def _transform(self, builder: Builder, start: Index, top: int, ready: Buffer, stride: int) -> None:
        tiling, down, across = self.tiling, self.tiling.down, self.tiling.across
        rows = range(max(top, 0), min(top + self.tiling.late_rows, down.products))
        matrix = tuple(down.algorithm.weights[row] for row in rows)
        shape = (tiling.block, down.taps, across.taps, tiling.tile.width)
        with builder.loop("depth", tiling.block) as step:
            for part in vectors_of(tiling.tile.width, tiling.tile.lanes):
                halves = []
                for x in range(across.taps):
                    offsets = (start + flatten((step, y, x, part), shape) for y in range(down.taps))
                    halves.append(transform(builder, matrix, [Load(self.packed.buffer, offset) for offset in offsets]))
                for row, values in zip(rows, zip(*halves, strict=True), strict=True):
                    for column, value in enumerate(transform(builder, across.algorithm.weights, values)):
                        position = (row - top) * across.products + column
                        builder.store(ready, step * tiling.tile.width + part + position * stride, value)


Weights = StoredWeights | LateWeights
