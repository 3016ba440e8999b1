"""The one product that convolutions, Winograd, matmul and the auto-scheduler share on a GPU.

Each thread sums a tile in registers. A work-group's threads may first stage their operands in local memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from luthier.graph.operands import Operand, within_float16
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr, MultiplyAdd, cast, guarded
from luthier.ir.index import Index, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import TEXEL, Buffer, Function, Load, Pick
from luthier.ir.types import FLOAT16, FLOAT32, DType
from luthier.schedules.gpu.grids import shared_out
from luthier.schedules.gpu.tilings import IMAGE_WIDTH, GpuTiling
from luthier.schedules.kernel import Kernel
from luthier.schedules.splitting import ceil_divide, pieces
from luthier.schedules.weights import NarrowWeights


@dataclass(frozen=True)
class Sides:
    left: Callable[[Builder, Index, Index, Indices, Index], Expr]  # (builder, batch, row, taps, depth)
    right: Callable[[Index, Indices, Index, Index], Expr]  # (batch, taps, depth, column)
    store: Callable[[Builder, Index, Index, Index, Expr], None]  # (builder, batch, row, column, total)


def product_kernel(
    name: str, tiling: GpuTiling, sides: Sides, operands: tuple[Operand, ...], packs_right: bool
) -> Kernel:
    if not packs_right:
        return Kernel(operands, (GpuProduct(name, tiling, sides).function(),))
    narrow = next((operand.buffer.dtype for operand in operands if isinstance(operand, NarrowWeights)), None)
    panels = GpuPanels(tiling, narrow)
    product = GpuProduct(name, tiling, replace(sides, right=panels.load))
    return Kernel(operands, (product.function(),), (panels.pack(sides.right),))


class GpuProduct:
    """Emits the tiled product. A tile that crosses an edge repeats the last row or vector, and does not store it."""

    def __init__(self, name: str, tiling: GpuTiling, sides: Sides) -> None:
        self._tiling, self._sides, self._extents = tiling, sides, tiling.extents
        order = -1 if tiling.rows_first else 1
        threads = tiling.across * tiling.down
        self._builder = builder = Builder(name, tiling.extents.batches, *tiling.blocks[::order], threads=threads)
        self._batch, (row_block, column_block) = builder.item[0], builder.item[1:][::order]
        self._first_row, self._first_column = row_block * tiling.group_rows, column_block * tiling.group_columns
        down, across = unflatten(builder.thread, (tiling.down, tiling.across))
        # Within the group. Neighbouring threads take neighbouring vectors.
        self._rows = [down * tiling.rows + row for row in range(tiling.rows)]
        self._columns = [(across + number * tiling.across) * tiling.lanes for number in range(tiling.vectors)]
        zero = Const(0, FLOAT32)
        self._totals = [[builder.variable(zero, tiling.lanes) for _ in self._columns] for _ in self._rows]

    def function(self) -> Function:
        builder, extents = self._builder, self._extents
        with builder.nest("tap", extents.taps) as taps:
            (self._sum_staged if self._tiling.stage else self._sum)(taps)
        for row, totals in zip(self._rows, self._totals, strict=True):
            for column, total in zip(self._columns, totals, strict=True):
                row_at, column_at = self._first_row + row, self._first_column + column
                with builder.when(extents.rows - 1 - row_at, extents.columns - 1 - column_at):
                    self._sides.store(builder, self._batch, row_at, column_at + lane(self._tiling.lanes), total)
        return builder.finish()

    def _left(self, row: Index, taps: Indices, depth: Index) -> Expr:
        inside = least(self._first_row + row, self._extents.rows - 1)
        return self._builder.let(self._sides.left(self._builder, self._batch, inside, taps, depth))

    def _right(self, taps: Indices, depth: Index, column: Index) -> Expr:
        lanes = self._tiling.lanes
        inside = least((self._first_column + column) // lanes, self._extents.columns // lanes - 1) * lanes
        return self._builder.let(self._sides.right(self._batch, taps, depth, inside + lane(lanes)))

    def _sum(self, taps: Indices) -> None:
        for start, count in pieces(self._builder, self._extents.depth, self._tiling.unroll):
            width = min(self._tiling.left_lanes, count)
            for first in range(0, count, width):
                depth = start + first
                lefts = [self._left(row, taps, depth + lane(width)) for row in self._rows]
                for number in range(width):
                    rights = [self._right(taps, depth + number, column) for column in self._columns]
                    self._add([Pick(left, number) if left.lanes > 1 else left for left in lefts], rights)

    def _sum_staged(self, taps: Indices) -> None:
        builder, tiling, stage = self._builder, self._tiling, self._tiling.stage
        # An odd stride spreads a column over the banks.
        stride, width, lanes = tiling.group_rows + 1, tiling.group_columns, tiling.lanes
        lefts = Buffer("lefts", FLOAT32, stage * stride, "shared")
        rights = Buffer("rights", FLOAT32, stage * width, "shared")
        with builder.loop("stage", ceil_divide(self._extents.depth, stage)) as number:
            for row, step in shared_out(builder, (tiling.group_rows, stage), builder.threads, builder.thread):
                value = self._staged(number * stage + step, partial(self._left, row, taps))
                builder.store(lefts, step * stride + row, value)
            for step, vector in shared_out(builder, (stage, width // lanes), builder.threads, builder.thread):
                value = self._staged(number * stage + step, partial(self._right, taps, column=vector * lanes))
                builder.store(rights, step * width + vector * lanes + lane(lanes), value)
            builder.barrier()
            with builder.loop("step", stage // tiling.unroll) as turn:
                for step in (turn * tiling.unroll + offset for offset in range(tiling.unroll)):
                    self._add(
                        [builder.let(Load(lefts, step * stride + row)) for row in self._rows],
                        [builder.let(Load(rights, step * width + column + lane(lanes))) for column in self._columns],
                    )
            builder.barrier()

    def _staged(self, depth: Index, load: Callable[[Index], Expr]) -> Expr:
        """Return a side's value at this depth. Where the depth varies, zeros fill the last stage."""
        if self._extents.depth % self._tiling.stage == 0:
            return load(depth)
        last = self._extents.depth - 1
        return guarded([last - depth], load(least(depth, last)), 0)

    def _add(self, lefts: Sequence[Expr], rights: Sequence[Expr]) -> None:
        for left, totals in zip(lefts, self._totals, strict=True):
            for right, total in zip(rights, totals, strict=True):
                self._builder.assign(total, MultiplyAdd(left, right, total))


class GpuPanels:
    """A constant right side, packed by the host at open so that a work-group reads one run of memory."""

    def __init__(self, tiling: GpuTiling, narrow: DType | None = None) -> None:
        """Weights that came in a `narrow` type take 16 bits, unless they go in an image."""
        self.tiling, self._rounds = tiling, tiling.storage == "halves" and not narrow
        if tiling.storage == "image":
            self.buffer = Buffer("panels", FLOAT32, tiling.image_rows * IMAGE_WIDTH * TEXEL, "image", IMAGE_WIDTH)
        elif narrow:  # float16 holds any difference of bytes exactly, and is loaded in vectors
            self.buffer = Buffer("panels", FLOAT16 if narrow.bytes == 1 else narrow, tiling.packed_size)
        else:
            self.buffer = Buffer("panels", FLOAT16 if tiling.storage == "halves" else FLOAT32, tiling.packed_size)

    def offset(self, batch: Index, taps: Indices, depth: Index, column: Index) -> Index:
        extents, width = self.tiling.extents, self.tiling.group_columns
        shape = (extents.batches, self.tiling.blocks[1], *extents.taps, extents.depth, width)
        return flatten((batch, column // width, *taps, depth, column % width), shape)

    def load(self, batch: Index, taps: Indices, depth: Index, column: Index) -> Expr:
        return cast(Load(self.buffer, self.offset(batch, taps, depth, column)), FLOAT32)

    def store(self, builder: Builder, offset: Index, value: Expr) -> None:
        builder.store(self.buffer, offset, cast(within_float16(value) if self._rounds else value, self.buffer.dtype))

    def pack(self, element: Callable[[Index, Indices, Index, Index], Expr]) -> Function:
        extents, lanes = self.tiling.extents, min(self.tiling.lanes, 4)
        builder = Builder("pack", extents.batches, extents.columns // lanes)
        with builder.nest("term", (extents.depth, *extents.taps)) as (depth, *taps):
            at = (builder.item[0], tuple(taps), depth, builder.item[1] * lanes + lane(lanes))
            self.store(builder, self.offset(*at), element(*at))
        return builder.finish()
