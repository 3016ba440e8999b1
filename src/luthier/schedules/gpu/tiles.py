"""The one product that convolutions, Winograd, matmul and the auto-scheduler share on a GPU.

Each thread sums a tile in registers. A work-group's threads may first stage their operands in local memory.
Where results are few, the terms are split among slices of a group's threads, and among groups.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod

from luthier.graph.operands import Operand, within_float16
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, cast, guarded
from luthier.ir.extents import most
from luthier.ir.index import Index, IndexLike, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import TEXEL, Buffer, Function, Load, Pick, Register, Word
from luthier.ir.types import FLOAT16, FLOAT32, DType
from luthier.schedules.dots import FLOATS, HALVES, LONGEST_RUN, Dot
from luthier.schedules.gpu.grids import common_divisor, each_position, shared_out
from luthier.schedules.gpu.tilings import IMAGE_WIDTH, MOST_ADDING_THREADS, GpuExtents, GpuTiling
from luthier.schedules.kernel import Kernel
from luthier.schedules.splitting import ceil_divide, remainders
from luthier.schedules.stages import is_guarded
from luthier.schedules.weights import NarrowWeights

_Store = Callable[[Builder, Index, Index, Index, Expr], None]  # (builder, batch, row, column, total)
# Yields a thread's positions in a shape, each with a condition that is negative if it lies outside.
_Share = Callable[[Builder, Sequence[int]], Iterator[tuple[Index, Indices]]]


@dataclass(frozen=True)
class Sides:
    left: Callable[[Builder, Index, Index, Indices, Index], Expr]  # (builder, batch, row, taps, depth)
    right: Callable[[Index, Indices, Index, Index], Expr]  # (batch, taps, depth, column)
    store: _Store


@dataclass(frozen=True)
class _Copy:
    """A value that one thread takes to local memory in each stage."""

    exists: Index  # negative for a thread that has none
    step: Index  # within the stage
    load: Callable[[Indices, Index], Expr]  # (taps, depth)
    held: Register
    buffer: Buffer
    offset: Index


def product_kernel(
    name: str, usual: GpuTiling, extents: GpuExtents, sides: Sides, operands: tuple[Operand, ...], packs_right: bool
) -> Kernel:
    """Return the kernel for these extents, which may vary."""
    tiling, sides = usual.resized(extents), _as_factors(sides, usual.dot, extents.depth)
    if not packs_right:
        return Kernel(operands, product_functions(name, tiling, sides))
    narrow = next((operand.buffer.dtype for operand in operands if isinstance(operand, NarrowWeights)), None)
    panels = GpuPanels(tiling, narrow)
    phases = product_functions(name, tiling, replace(sides, right=panels.load))
    return Kernel(operands, phases, (panels.pack(sides.right),))


def _as_factors(sides: Sides, dot: Dot, depth: int) -> Sides:
    """Return sides that give what the instruction multiplies. A last word repeats a byte, against zeros."""

    def left(builder: Builder, batch: Index, row: Index, taps: Indices, step: Index) -> Expr:
        if dot.group == 1:
            return dot.factor(sides.left(builder, batch, row, taps, step))
        terms = (step.run_start or step) * dot.group + lane(dot.group * step.lanes)
        return Word(sides.left(builder, batch, row, taps, least(terms, depth - 1) if depth % dot.group else terms))

    def right(batch: Index, taps: Indices, step: Index, column: Index) -> Expr:
        if dot.group == 1:
            return dot.factor(sides.right(batch, taps, step, column))
        terms = [step * dot.group + number for number in range(dot.group)]
        values = (guarded([depth - 1 - term], sides.right(batch, taps, term, column), 0) for term in terms)
        return reduce(partial(Binary, "or"), map(dot.placed, values, range(dot.group)))

    return Sides(left, right, sides.store)


def product_functions(name: str, tiling: GpuTiling, sides: Sides) -> tuple[Function, ...]:
    parts = SplitSums(tiling.extents, tiling.splits, tiling.dot.total, sides.store)
    product = GpuProduct(name, tiling, sides, parts).function()
    return product, *parts.adding(tiling.sum_lanes, tiling.threads)


class SplitSums:
    """Where groups leave their totals. If they split the sums, a second launch adds them, always in the same order."""

    def __init__(self, extents: GpuExtents, splits: int, dtype: DType, store: _Store) -> None:
        self._shape, self._store = (splits, extents.batches, extents.rows, extents.columns), store
        self._buffer = Buffer("parts", dtype, prod(self._shape)) if splits > 1 else None

    def store(self, split: Index, builder: Builder, batch: Index, row: Index, column: Index, total: Expr) -> None:
        if self._buffer:
            builder.store(self._buffer, flatten((split, batch, row, column), self._shape), total)
        else:
            self._store(builder, batch, row, column, total)

    def adding(self, lanes: int, threads: int) -> tuple[Function, ...]:
        if not self._buffer:
            return ()
        (_, batches, rows, columns), threads = self._shape, min(threads, MOST_ADDING_THREADS)
        with each_position("add_parts", (batches, rows, columns // lanes), threads) as (builder, (batch, row, vector)):
            at = (batch, row, vector * lanes + lane(lanes))
            self._store(builder, *at, _sum_of_parts(builder, self._buffer, self._shape, at))
        return (builder.finish(),)


def _sum_of_parts(builder: Builder, parts: Buffer, shape: Sequence[int], at: Indices) -> Expr:
    total = builder.variable(Const(0, parts.dtype), at[-1].lanes)
    with builder.loop("part", shape[0]) as part:
        builder.assign(total, total + Load(parts, flatten((part, *at), shape)))
    return total


class GpuProduct:
    """Emits the tiled product. A tile that crosses an edge repeats the last row or vector, and does not store it."""

    def __init__(self, name: str, tiling: GpuTiling, sides: Sides, parts: SplitSums) -> None:
        self._tiling, self._sides, self._extents, self._parts = tiling, sides, tiling.extents, parts
        order = -1 if tiling.rows_first else 1
        work = (tiling.splits, tiling.extents.batches, *tiling.blocks[::order])
        self._builder = builder = Builder(name, *work, threads=tiling.threads)
        (self._split, self._batch), (row_block, column_block) = builder.item[:2], builder.item[2:][::order]
        self._first_row, self._first_column = row_block * tiling.group_rows, column_block * tiling.group_columns
        # Four neighbours form a square. Pairs then share each load from local memory, which halves its time on NVIDIA.
        side = 2 if tiling.buffers > 1 and min(tiling.down, tiling.across) > 1 else 1
        places = unflatten(builder.thread, (tiling.slices, tiling.down // side, tiling.across // side, side, side))
        self._slice, down, across = places[0], places[1] * side + places[3], places[2] * side + places[4]
        # Within the group. Neighbouring threads take neighbouring rows and vectors, which lie in different banks.
        self._rows = [down + row * tiling.down for row in range(tiling.rows)]
        self._columns = [(across + number * tiling.across) * tiling.lanes for number in range(tiling.vectors)]
        self._totals = self._zeros(tiling.dot.total)
        # What products are added to. In float16 that is a run's own tile, and None between runs.
        self._running = None if tiling.dot == HALVES else self._totals

    def _zeros(self, dtype: DType) -> list[list[Register]]:
        zero, lanes = Const(0, dtype), self._tiling.lanes
        return [[self._builder.variable(zero, lanes) for _ in self._columns] for _ in self._rows]

    @contextmanager
    def _run(self) -> Iterator[None]:
        """Sum the block's products in float16, if that is the arithmetic, and add them to the float32 totals."""
        if self._running:
            yield
            return
        self._running = run = self._zeros(FLOAT16)
        yield
        self._running = None
        for totals, sums in zip(self._totals, run, strict=True):
            for total, own in zip(totals, sums, strict=True):
                # Clamped, since two infinities of opposite signs would add up to NaN.
                self._builder.assign(total, total + within_float16(cast(own, FLOAT32)))

    @contextmanager
    def _turns(self, name: str, count: IndexLike, terms: int) -> Iterator[Index]:
        """Loop over turns that each add up to so many terms. The outermost loop whose turns fit is cut into runs."""
        builder, each = self._builder, LONGEST_RUN // max(terms, 1)
        if self._running or not each:
            with builder.loop(name, count) as turn:
                yield turn
            return
        with (
            builder.loop("run", (Index.of(count) + (each - 1)) // each) as run,
            self._run(),
            builder.loop(name, least(count, (run + 1) * each), run * each) as turn,
        ):
            yield turn

    def function(self) -> Function:
        builder, tiling, extents = self._builder, self._tiling, self._extents
        (self._sum_staged if self._tiling.stage else self._sum)()
        for row, column, total in self._joined_slices() if self._tiling.slices > 1 else self._results():
            row_at, column_at = self._first_row + row, self._first_column + column
            with builder.when(extents.rows - 1 - row_at, extents.columns - 1 - column_at):
                self._parts.store(self._split, builder, self._batch, row_at, column_at + lane(tiling.lanes), total)
        return builder.finish()

    def _results(self) -> Iterator[tuple[Index, Index, Expr]]:
        for row, totals in zip(self._rows, self._totals, strict=True):
            for column, total in zip(self._columns, totals, strict=True):
                yield row, column, total

    def _joined_slices(self) -> Iterator[tuple[Index, Index, Expr]]:
        """Add the slices' totals through local memory, and loop over this thread's share of the group's results."""
        builder, tiling, lanes = self._builder, self._tiling, self._tiling.lanes
        shape = (tiling.slices, tiling.group_rows, tiling.group_columns)
        parts = Buffer("slices", tiling.dot.total, prod(shape), "shared")
        for row, column, total in self._results():
            builder.store(parts, flatten((self._slice, row, column + lane(lanes)), shape), total)
        builder.barrier()
        for row, vector in shared_out(builder, (shape[1], shape[2] // lanes), builder.threads, builder.thread):
            yield row, vector * lanes, _sum_of_parts(builder, parts, shape, (row, vector * lanes + lane(lanes)))

    def _left(self, row: Index, taps: Indices, depth: Index) -> Expr:
        inside = least(self._first_row + row, self._extents.rows - 1)
        return self._sides.left(self._builder, self._batch, inside, taps, depth)

    def _right(self, column: Index, taps: Indices, depth: Index) -> Expr:
        lanes = self._tiling.lanes
        inside = least((self._first_column + column) // lanes, self._extents.columns // lanes - 1) * lanes
        return self._sides.right(self._batch, taps, depth, inside + lane(lanes))

    def _sum(self) -> None:
        builder, tiling, depth = self._builder, self._tiling, self._extents.depth
        part, parts = self._split * tiling.slices + self._slice, tiling.splits * tiling.slices
        first, count = share_of(part, parts, depth // tiling.unroll)
        window, terms = self._extents.taps, count.high * tiling.unroll + most(depth % tiling.unroll)
        with ExitStack() as loops:
            turns = (self._turns("tap", own, terms * most(prod(window[n + 1 :]))) for n, own in enumerate(window))
            taps = tuple(map(loops.enter_context, turns))
            sides = (lambda row, at: self._left(row, taps, at), lambda column, at: self._right(column, taps, at))
            with self._turns("piece", count, tiling.unroll) as piece:
                self._steps((first + piece) * tiling.unroll, tiling.unroll, *sides)
            with builder.when(-part):
                for start, rest in remainders(builder, depth, tiling.unroll):
                    with self._run():
                        self._steps(start, rest, *sides)

    def _sum_staged(self) -> None:
        """Stages run over taps and depth alike, and zeros fill the last."""
        builder, tiling, stage = self._builder, self._tiling, self._tiling.stage
        lefts = Buffer("lefts", tiling.dot.packed, tiling.buffers * tiling.staged_lefts, "shared")
        rights = Buffer("rights", tiling.dot.packed, tiling.buffers * stage * tiling.group_columns, "shared")
        first, count = share_of(self._split, tiling.splits, ceil_divide(self._extents.terms, stage))
        # With two buffers, a thread holds its share of the next stage in registers during this one's products.
        copies = list(self._copies(lefts, rights, unrolled_share)) if tiling.buffers > 1 else []
        with builder.when(count - 1):
            self._fetch(copies, first)
        with self._turns("stage", count, stage // tiling.slices) as turn:
            start = {buffer: turn % tiling.buffers * (buffer.size // tiling.buffers) for buffer in (lefts, rights)}
            for copy in copies or self._copies(lefts, rights, _looped_share):
                self._fetch([] if copies else [copy], first + turn)
                with builder.when(copy.exists):
                    builder.store(copy.buffer, start[copy.buffer] + copy.offset, copy.held)
            builder.barrier()
            with builder.when(count - 2 - turn):
                self._fetch(copies, first + turn + 1)
            with builder.loop("step", stage // tiling.slices // tiling.unroll) as piece:
                self._steps(
                    self._slice * (stage // tiling.slices) + piece * tiling.unroll,
                    tiling.unroll,
                    lambda row, step: Load(lefts, start[lefts] + tiling.staged_left(row, step)),
                    lambda column, step: Load(rights, start[rights] + self._staged_right(column, step)),
                )
            if tiling.buffers == 1:
                builder.barrier()

    def _staged_right(self, column: Index, step: Index) -> Index:
        return step * self._tiling.group_columns + column + lane(self._tiling.lanes)

    def _copies(self, lefts: Buffer, rights: Buffer, share: _Share) -> Iterator[_Copy]:
        """Yield this thread's share of a stage."""
        builder, tiling, lanes = self._builder, self._tiling, self._tiling.lanes
        width, zero = common_divisor(tiling.fetch_lanes, self._extents.depth), Const(0, tiling.dot.packed)

        def left(row: Index, taps: Indices, depth: Index) -> Expr:
            return self._left(row, taps, depth + lane(width))

        for exists, (row, run) in share(builder, (tiling.group_rows, tiling.stage // width)):
            offset, held = tiling.staged_left(row, run * width + lane(width)), builder.variable(zero, width)
            yield _Copy(exists, run * width, partial(left, row), held, lefts, offset)
        for exists, (step, vector) in share(builder, (tiling.stage, tiling.group_columns // lanes)):
            offset, held = self._staged_right(vector * lanes, step), builder.variable(zero, lanes)
            yield _Copy(exists, step, partial(self._right, vector * lanes), held, rights, offset)

    def _fetch(self, copies: Sequence[_Copy], number: Index) -> None:
        """Nothing here may use what it loads, not even to choose it or zero: the thread would wait for the load."""
        builder, extents, stage = self._builder, self._extents, self._tiling.stage
        for copy in copies:
            term = number * stage + copy.step
            *taps, depth = unflatten(term, (*extents.taps, extents.depth))
            with builder.captured() as loads:
                value = copy.load(tuple(taps), depth)
            inside = [extents.terms - 1 - term] if extents.terms % stage else []
            if is_guarded(value, 0) and not any(index.lane for index in value.indices):  # padding, in all lanes alike
                inside, value = [*inside, *value.indices], value.operands[0]
            if inside:
                builder.assign(copy.held, copy.held.like(0))
            with builder.when(copy.exists, *inside):
                builder.extend(loads)
                builder.assign(copy.held, value)

    def _steps(
        self, start: Index, count: int, left: Callable[[Index, Index], Expr], right: Callable[[Index, Index], Expr]
    ) -> None:
        """Add `count` terms. The sides take a row or a column within the group, and a step."""
        let, width = self._builder.let, min(self._tiling.left_lanes, count)
        for first in range(0, count, width):
            lefts = [let(left(row, start + first + lane(width))) for row in self._rows]
            for number in range(width):
                rights = [let(right(column, start + first + number)) for column in self._columns]
                self._add([Pick(value, number) if value.lanes > 1 else value for value in lefts], rights)

    def _add(self, lefts: Sequence[Expr], rights: Sequence[Expr]) -> None:
        assert self._running
        for left, totals in zip(lefts, self._running, strict=True):
            for right, total in zip(rights, totals, strict=True):
                self._builder.assign(total, self._tiling.dot.add(left, right, total))


def _looped_share(builder: Builder, shape: Sequence[int]) -> Iterator[tuple[Index, Indices]]:
    return ((Index.of(0), at) for at in shared_out(builder, shape, builder.threads, builder.thread))


def unrolled_share(builder: Builder, shape: Sequence[int]) -> Iterator[tuple[Index, Indices]]:
    for first in range(0, prod(shape), builder.threads):
        position = builder.thread + first
        yield prod(shape) - 1 - position, unflatten(least(position, prod(shape) - 1), shape)


def share_of(part: Index, parts: int, count: int) -> tuple[Index, Index]:
    """Return the first number and the length of one of so many parts of a count. The last may be short or empty."""
    each = ceil_divide(count, parts)
    return part * each, Index.of(each) if each * parts == count else least(each, count - part * each)


class GpuPanels:
    """A constant right side, packed by the host at open so that a work-group reads one run of memory."""

    def __init__(self, tiling: GpuTiling, narrow: DType | None = None) -> None:
        """Weights that came in a `narrow` type take 16 bits, unless they go in an image."""
        self.tiling, self._rounds = tiling, tiling.storage == "halves" and not narrow and tiling.dot == FLOATS
        if tiling.dot != FLOATS:
            self.buffer = Buffer("panels", tiling.dot.packed, tiling.packed_size)
        elif tiling.storage == "image":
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
        return cast(Load(self.buffer, self.offset(batch, taps, depth, column)), self.tiling.dot.packed)

    def store(self, builder: Builder, offset: Index, value: Expr) -> None:
        builder.store(self.buffer, offset, cast(within_float16(value) if self._rounds else value, self.buffer.dtype))

    def pack(self, element: Callable[[Index, Indices, Index, Index], Expr]) -> Function:
        extents, lanes = self.tiling.extents, min(self.tiling.lanes, 4)
        builder = Builder("pack", extents.batches, extents.columns // lanes)
        with builder.nest("term", (extents.depth, *extents.taps)) as (depth, *taps):
            at = (builder.item[0], tuple(taps), depth, builder.item[1] * lanes + lane(lanes))
            self.store(builder, self.offset(*at), element(*at))
        return builder.finish()
