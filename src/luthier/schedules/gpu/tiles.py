"""The one product that convolutions, Winograd, matmul and the auto-scheduler share on a GPU.

Each thread sums a tile in registers. A work-group's threads may first stage their operands in local memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr, MultiplyAdd, cast
from luthier.ir.index import Index, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import TEXEL, Buffer, Function, Load, Pick, Register
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT16, FLOAT32
from luthier.schedules.gpu.grids import Grid, arithmetic_cycles, choose_lanes, choose_threads, load_cycles
from luthier.schedules.gpu.halves import may_halve
from luthier.schedules.space import Choose, Rejected
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Gpu

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14)
_MOST_VECTORS = 4
_MOST_PRODUCTS = 1024  # instructions in an unrolled step: drivers are slow to build more
_IMAGE_WIDTH = 1024  # texels
_HALF_LOAD = 0.55  # of the cost of loading floats


@dataclass(frozen=True)
class Extents:
    """result[batch, row, column] sums left[batch, row, taps, depth] * right[batch, taps, depth, column]."""

    batches: int
    rows: int
    columns: int
    depth: int
    taps: Shape = ()
    run: int = 0  # of columns that a vector must stay within, if not all

    @property
    def terms(self) -> int:
        return prod(self.taps) * self.depth


@dataclass(frozen=True)
class Sides:
    left: Callable[[Builder, Index, Index, Indices, Index], Expr]  # (builder, batch, row, taps, depth)
    right: Callable[[Index, Indices, Index, Index], Expr]  # (batch, taps, depth, column)
    store: Callable[[Builder, Index, Index, Index, Expr], None]  # (builder, batch, row, column, total)


@dataclass(frozen=True)
class Tiling:
    extents: Extents
    lanes: int
    vectors: int  # of a thread's tile
    rows: int
    across: int  # threads of a group, along the columns
    down: int
    unroll: int
    left_lanes: int  # steps of the depth that one load takes
    stage: int  # steps of the depth in local memory; 0 without staging
    rows_first: bool  # neighbouring groups share columns
    right_is_image: bool = False
    right_is_half: bool = False

    @property
    def group_rows(self) -> int:
        return self.rows * self.down

    @property
    def group_columns(self) -> int:
        return self.lanes * self.vectors * self.across

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_divide(self.extents.rows, self.group_rows), ceil_divide(self.extents.columns, self.group_columns)

    def grid(self, gpu: Gpu, finish: float, left_is_image: bool = False) -> Grid:
        """`finish` is the instructions for each vector of results."""
        family, extents, threads = gpu.family, self.extents, self.across * self.down
        rows, vectors, lanes = self.rows, self.vectors, self.lanes
        left, right = load_cycles(family, 1, left_is_image), load_cycles(family, lanes, self.right_is_image)
        right *= _HALF_LOAD if self.right_is_half else 1
        loads = rows * left / self.left_lanes + vectors * right
        if self.stage:
            assert family.shared_cycles
            filling = (self.group_rows * (left + 8) + vectors * self.across * (right + 4)) / threads
            loads = (rows + vectors * ceil_divide(lanes, family.load_lanes)) * family.shared_cycles + filling
        # What misses the nearest cache is fetched once for the group.
        fetching = 2 * (self.group_rows + self.group_columns) / family.load_lanes / threads / family.simd
        products = max(rows * vectors * arithmetic_cycles(family, lanes), 8 / family.wave)
        step = products + loads * (0.3 if family.wave == 1 else 1) + fetching
        # Longer code is slower to fetch, and much slower for a driver to build.
        step += 2 / self.unroll + 0.012 * products * self.unroll
        cycles = extents.terms * step + prod(extents.taps) * 4 * rows
        cycles += rows * vectors * (finish * arithmetic_cycles(family, lanes) + load_cycles(family, lanes)) + 8 * rows
        held = max(lanes, family.simd)
        registers = (rows + 1) * vectors * held + rows * (self.left_lanes + 1) + 8
        shared = 4 * self.stage * (self.group_rows + 1 + self.group_columns)
        barriers = 2 * extents.terms // self.stage if self.stage else 0
        return Grid(extents.batches * prod(self.blocks), threads, cycles, registers, shared, barriers)


def choose_tiling(
    choose: Choose,
    gpu: Gpu,
    extents: Extents,
    result_is_image: bool = False,
    left_runs_deep: bool = True,
    packs_right: bool = False,
    prefix: str = "",
    may_round_right: bool = True,
) -> Tiling:
    """`left_runs_deep` says that the left side's depth is contiguous."""
    family, depth = gpu.family, extents.depth
    texels = extents.batches * extents.terms * (extents.columns + 512) // TEXEL
    may_be_image = packs_right and extents.columns % TEXEL == 0 and gpu.image_extent >= _IMAGE_WIDTH
    storages = ["image", "buffer"] if may_be_image and texels <= _IMAGE_WIDTH * gpu.image_extent else ["buffer"]
    if packs_right and may_round_right and may_halve(gpu, extents.batches * extents.terms * extents.columns):
        storages.insert(0, "halves")
    storage = choose(f"{prefix}weights", storages)
    right_is_image, right_is_half = storage == "image", storage == "halves"
    is_image = result_is_image or right_is_image
    lanes = choose_lanes(choose, gpu, extents.run or extents.columns, is_image, f"{prefix}lanes")
    vectors = choose(f"{prefix}vectors", range(1, min(_MOST_VECTORS, extents.columns // lanes) + 1))
    rows = choose(f"{prefix}rows", [count for count in _ROWS if count <= extents.rows])
    across = choose_threads(choose, ceil_divide(extents.columns, lanes * vectors), f"{prefix}threads_across", 64)
    down = choose_threads(choose, ceil_divide(extents.rows, rows), f"{prefix}threads_down", 64)
    may_stage = family.shared_cycles is not None and across * down > 1
    stages = [steps for steps in (3, 4, 8, 16, 32) if depth % steps == 0 and may_stage]
    stage = choose(f"{prefix}stage", [0, *stages])
    unrolls = [count for count in (1, 2, 3, 4, 8) if (stage or depth) % count == 0]
    unroll = choose(f"{prefix}unroll", unrolls)
    rows_first = choose(f"{prefix}rows_first", (True, False))
    if rows * vectors * max(lanes, family.simd) > 2 * family.registers:
        raise Rejected(f"a tile of {rows}x{vectors * lanes} sums is far above the registers of a thread")
    if rows * vectors * arithmetic_cycles(family, lanes) * unroll > _MOST_PRODUCTS:
        raise Rejected(f"an unrolled step has more than {_MOST_PRODUCTS} multiplications")
    # A processor multiplies by a value straight from memory, and gains nothing from loading four.
    left_lanes = 4 if left_runs_deep and unroll % 4 == 0 and family.wave > 1 and not stage else 1
    return Tiling(
        extents,
        lanes,
        vectors,
        rows,
        across,
        down,
        unroll,
        left_lanes,
        stage,
        rows_first,
        right_is_image,
        right_is_half,
    )


def product(name: str, tiling: Tiling, sides: Sides) -> Function:
    return _Product(name, tiling, sides).function()


class _Product:
    """A tile that passes an edge computes the last row or vector again, and does not store it."""

    def __init__(self, name: str, tiling: Tiling, sides: Sides) -> None:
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
        tiling, width = self._tiling, self._tiling.left_lanes
        with self._builder.loop("step", self._extents.depth // tiling.unroll) as step:
            for first in range(0, tiling.unroll, width):
                depth = step * tiling.unroll + first
                lefts = [self._left(row, taps, depth + lane(width)) for row in self._rows]
                for number in range(width):
                    rights = [self._right(taps, depth + number, column) for column in self._columns]
                    self._add([Pick(each, number) if each.lanes > 1 else each for each in lefts], rights)

    def _sum_staged(self, taps: Indices) -> None:
        builder, tiling, stage = self._builder, self._tiling, self._tiling.stage
        # An odd stride spreads a column over the banks.
        stride, width, lanes = tiling.group_rows + 1, tiling.group_columns, tiling.lanes
        lefts = Buffer("lefts", FLOAT32, stage * stride, "shared")
        rights = Buffer("rights", FLOAT32, stage * width, "shared")
        with builder.loop("stage", self._extents.depth // stage) as number:
            for row, step in self._shared_out((tiling.group_rows, stage)):
                builder.store(lefts, step * stride + row, self._left(row, taps, number * stage + step))
            for step, vector in self._shared_out((stage, width // lanes)):
                value = self._right(taps, number * stage + step, vector * lanes)
                builder.store(rights, step * width + vector * lanes + lane(lanes), value)
            builder.barrier()
            with builder.loop("step", stage // tiling.unroll) as turn:
                for step in (turn * tiling.unroll + each for each in range(tiling.unroll)):
                    self._add(
                        [builder.let(Load(lefts, step * stride + row)) for row in self._rows],
                        [builder.let(Load(rights, step * width + each + lane(lanes))) for each in self._columns],
                    )
            builder.barrier()

    def _shared_out(self, shape: Shape) -> Iterator[Indices]:
        """This thread's share of the positions in `shape`."""
        builder = self._builder
        with builder.loop("turn", ceil_divide(prod(shape), builder.threads)) as turn:
            position = turn * builder.threads + builder.thread
            with builder.when(prod(shape) - 1 - position):
                yield unflatten(position, shape)

    def _add(self, lefts: Sequence[Expr], rights: Sequence[Expr]) -> None:
        total: Register
        for left, totals in zip(lefts, self._totals, strict=True):
            for right, total in zip(rights, totals, strict=True):
                self._builder.assign(total, MultiplyAdd(left, right, total))


@dataclass(frozen=True)
class Panels:
    """A constant right side, packed by the host at open so that a work-group reads one run of memory."""

    tiling: Tiling
    buffer: Buffer

    @staticmethod
    def of(tiling: Tiling) -> "Panels":
        size = tiling.extents.batches * tiling.blocks[1] * tiling.extents.terms * tiling.group_columns
        if not tiling.right_is_image:
            return Panels(tiling, Buffer("panels", FLOAT16 if tiling.right_is_half else FLOAT32, size))
        row = _IMAGE_WIDTH * TEXEL
        return Panels(tiling, Buffer("panels", FLOAT32, ceil_divide(size, row) * row, "image", _IMAGE_WIDTH))

    def offset(self, batch: Index, taps: Indices, depth: Index, column: Index) -> Index:
        extents, width = self.tiling.extents, self.tiling.group_columns
        shape = (extents.batches, self.tiling.blocks[1], *extents.taps, extents.depth, width)
        return flatten((batch, column // width, *taps, depth, column % width), shape)

    def load(self, batch: Index, taps: Indices, depth: Index, column: Index) -> Expr:
        return cast(Load(self.buffer, self.offset(batch, taps, depth, column)), FLOAT32)

    def pack(self, element: Callable[[Index, Indices, Index, Index], Expr]) -> Function:
        extents, lanes = self.tiling.extents, min(self.tiling.lanes, 4)
        builder = Builder("pack", extents.batches, extents.columns // lanes)
        with builder.nest("term", (extents.depth, *extents.taps)) as (depth, *taps):
            at = (builder.item[0], tuple(taps), depth, builder.item[1] * lanes + lane(lanes))
            builder.store(self.buffer, self.offset(*at), cast(element(*at), self.buffer.dtype))
        return builder.finish()
