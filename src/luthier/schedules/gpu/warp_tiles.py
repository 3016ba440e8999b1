"""A product on tensor cores. Each warp sums a tile of fragments, from stages that its block keeps in shared memory.

The instruction's left fragment takes the product's right side. That is usually weights, which can be packed in the very
order in which threads hold them. A step is one instruction's depth, and a chunk is what one thread copies at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr, Reinterpret, guarded
from luthier.ir.fragments import MatrixAdd, MatrixInstruction
from luthier.ir.index import Index, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import Buffer, Function, Load, Pick, Word
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT16, UINT32
from luthier.schedules.dots import HALVES
from luthier.schedules.gpu.grids import common_divisor, shared_out
from luthier.schedules.gpu.tiles import Sides, SplitSums, share_of, unrolled_share
from luthier.schedules.gpu.tilings import GpuExtents
from luthier.schedules.splitting import ceil_divide

CHUNK = 4  # words
_BANKS = 32


@dataclass(frozen=True)
class WarpTiling:
    instruction: MatrixInstruction
    extents: GpuExtents
    rows: int  # fragments of a warp's tile
    columns: int
    down: int  # warps of a block, along the rows
    across: int
    slices: int  # along the sum
    steps: int  # of each slice, in a stage
    splits: int  # blocks that split the terms of the same results
    rows_first: bool

    @property
    def threads(self) -> int:
        return self.slices * self.down * self.across * self.instruction.threads

    @property
    def group_rows(self) -> int:
        return self.rows * self.down * self.instruction.columns

    @property
    def group_columns(self) -> int:
        return self.columns * self.across * self.instruction.rows

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_divide(self.extents.rows, self.group_rows), ceil_divide(self.extents.columns, self.group_columns)

    @property
    def chunk_terms(self) -> int:
        return CHUNK * self.instruction.group

    @property
    def chunks(self) -> Shape:
        """The shape of a whole sum's chunks. Each lies within one tap, and a stage may span several taps."""
        return *self.extents.taps, ceil_divide(self.extents.depth, self.chunk_terms)

    @property
    def stage_steps(self) -> int:
        return self.steps * self.slices

    @property
    def stage_chunks(self) -> int:
        return self.stage_steps * self.instruction.depth // CHUNK

    @property
    def stages(self) -> int:
        return ceil_divide(prod(self.chunks), self.stage_chunks)

    @property
    def step_words(self) -> int:
        """The left side's words for a step. Padding puts the steps that eight threads store in different banks."""
        words = self.group_rows * self.instruction.depth
        return words + max(_BANKS // self.stage_steps, self.instruction.depth) % _BANKS

    @property
    def right_words(self) -> int:
        return self.stage_chunks * self.group_columns * CHUNK

    @property
    def stage_words(self) -> int:
        return self.right_words + self.stage_steps * self.step_words

    @property
    def totals_shape(self) -> Shape:
        """Of the block's totals in shared memory. Padding puts a fragment's rows in different banks."""
        return self.slices, self.group_rows, self.group_columns + CHUNK

    @property
    def shared_words(self) -> int:
        """There are two stages, which the totals replace at the end."""
        return max(2 * self.stage_words, prod(self.totals_shape))

    @property
    def panels_shape(self) -> Shape:
        """Of the packed right side: each stage's chunks, and their terms."""
        return self.extents.batches, self.blocks[1], self.stages, self.right_words // CHUNK, self.chunk_terms

    @property
    def lanes(self) -> int:
        """Of the results that a thread stores."""
        return common_divisor(CHUNK, self.extents.columns)


def _in_memory(word: Index) -> Index:
    """Return which word of a step a fragment's word stands for. Any order sums alike, and in this a thread's adjoin."""
    return word % CHUNK * 2 + word // CHUNK


def _factor(tiling: WarpTiling, value: Expr) -> Expr:
    return HALVES.factor(value) if tiling.instruction.element == FLOAT16 else value


def _right_chunk(tiling: WarpTiling, sides: Sides, batch: Index, block: Index, stage: Index, number: Index) -> Expr:
    """Return a chunk of a stage's right side, which is one thread's fragment. Zeros fill what the sum does not."""
    instruction, extents, group = tiling.instruction, tiling.extents, tiling.instruction.group
    shape = (tiling.stage_steps, tiling.columns * tiling.across, instruction.threads)
    step, fragment, thread = unflatten(number, shape)

    def term(line: Index, position: Index) -> Expr:
        word = (stage * tiling.stage_steps + step) * instruction.depth + _in_memory(position // group)
        *taps, chunk = unflatten(word // CHUNK, tiling.chunks)
        depth = (chunk * CHUNK + word % CHUNK) * group + position % group
        column = least(block * tiling.group_columns + fragment * instruction.rows + line, extents.columns - 1)
        exists = (prod(tiling.chunks) - 1 - word // CHUNK, extents.depth - 1 - depth)
        return guarded(exists, _factor(tiling, sides.right(batch, tuple(taps), depth, column)), 0)

    return instruction.left.load_terms(term, thread)


def pack_fragments(tiling: WarpTiling, sides: Sides, panels: Buffer) -> Function:
    shape = tiling.panels_shape
    builder = Builder("pack", *shape[:3])
    with builder.loop("chunk", shape[3]) as number:
        at = (*builder.item, number)
        (terms,) = _right_chunk(tiling, sides, *at).operands
        builder.store(panels, flatten((*at, lane(shape[4])), shape), terms)
    return builder.finish()


class WarpProduct:
    """Emits the product. Its right side comes from `panels`, if that is packed."""

    def __init__(self, tiling: WarpTiling, sides: Sides, panels: Buffer | None) -> None:
        self._tiling, self._sides, self._panels = tiling, sides, panels
        order, instruction = -1 if tiling.rows_first else 1, tiling.instruction
        work = (tiling.splits, tiling.extents.batches, *tiling.blocks[::order])
        self._builder = builder = Builder("mma", *work, threads=tiling.threads)
        (self._split, self._batch), self._block = builder.item[:2], builder.item[2:][::order]
        warps = (tiling.slices, tiling.down, tiling.across, instruction.threads)
        self._slice, down, across, self._member = unflatten(builder.thread, warps)
        self._rows = [down * tiling.rows + row for row in range(tiling.rows)]
        self._columns = [across * tiling.columns + column for column in range(tiling.columns)]
        zero, lanes = Const(0, instruction.total), instruction.totals.lanes
        self._totals = [[builder.variable(zero, lanes) for _ in self._columns] for _ in self._rows]
        self._shared = Buffer("stages", UINT32, tiling.shared_words, "shared")

    def functions(self) -> tuple[Function, ...]:
        tiling, builder, extents = self._tiling, self._builder, self._tiling.extents
        parts = SplitSums(extents, tiling.splits, tiling.instruction.total, self._sides.store)
        self._sum()
        for row, column, total in self._results():
            row += self._block[0] * tiling.group_rows
            column += self._block[1] * tiling.group_columns
            with builder.when(extents.rows - 1 - row, extents.columns - 1 - column):
                parts.store(self._split, builder, self._batch, row, column + lane(tiling.lanes), total)
        return builder.finish(), *parts.adding(tiling.lanes, tiling.threads)

    def _sum(self) -> None:
        """A thread loads its share of the next stage during this one's products, so one barrier a stage is enough."""
        builder, tiling = self._builder, self._tiling
        first, count = share_of(self._split, tiling.splits, tiling.stages)
        lefts = list(unrolled_share(builder, (tiling.group_rows, tiling.stage_chunks)))
        rights = list(unrolled_share(builder, (tiling.right_words // CHUNK,)))
        places = [(exists, self._left_word(row, chunk * CHUNK)) for exists, (row, chunk) in lefts]
        places += [(exists, number * CHUNK) for exists, (number,) in rights]
        held = [builder.variable(Const(0, UINT32), CHUNK) for _ in places]

        def fetch(number: Index) -> None:
            stage = least(number, tiling.stages - 1)  # as it is. Told so, the algebra gives all threads the same tap
            chunks = [self._left_chunk(stage, *at) for _, at in lefts]
            chunks += [self._right_chunk(stage, *at) for _, at in rights]
            for register, chunk in zip(held, chunks, strict=True):
                builder.assign(register, chunk)

        with builder.when(count - 1):
            fetch(first)
        with builder.loop("stage", count) as turn:
            start = turn % 2 * tiling.stage_words
            for (exists, place), register in zip(places, held, strict=True):
                with builder.when(exists):
                    builder.store(self._shared, start + place + lane(CHUNK), register)
            builder.barrier()
            with builder.when(count - 2 - turn):
                fetch(first + turn + 1)
            for step in range(tiling.steps):
                self._add(start, self._slice * tiling.steps + step)

    def _left_word(self, row: Index, word: Index) -> Index:
        """Return where a word of the left side lies in a stage."""
        tiling, depth = self._tiling, self._tiling.instruction.depth
        return tiling.right_words + word // depth * tiling.step_words + row * depth + word % depth

    def _left_chunk(self, stage: Index, row: Index, number: Index) -> Expr:
        """Past the end of the sum it repeats terms, which meet the right side's zeros."""
        tiling, extents, terms = self._tiling, self._tiling.extents, self._tiling.chunk_terms
        *taps, chunk = unflatten(least(stage * tiling.stage_chunks + number, prod(tiling.chunks) - 1), tiling.chunks)
        row = least(self._block[0] * tiling.group_rows + row, extents.rows - 1)
        depth = chunk * terms + lane(terms)
        depth = depth if extents.depth % terms == 0 else least(depth, extents.depth - 1)
        return Word(_factor(tiling, self._sides.left(self._builder, self._batch, row, tuple(taps), depth)))

    def _right_chunk(self, stage: Index, number: Index) -> Expr:
        tiling, at = self._tiling, (self._batch, self._block[1], stage, number)
        if self._panels:
            return Word(Load(self._panels, flatten((*at, lane(tiling.chunk_terms)), tiling.panels_shape)))
        return _right_chunk(tiling, self._sides, *at)

    def _add(self, start: Index, step: Index) -> None:
        builder, tiling, instruction = self._builder, self._tiling, self._tiling.instruction

        def left(fragment: Index) -> Expr:
            def word(line: Index, number: Index) -> Expr:
                at = (fragment * instruction.columns + line, step * instruction.depth + _in_memory(number))
                return Load(self._shared, start + self._left_word(*at))

            return builder.let(instruction.right.load(word, self._member))

        def right(fragment: Index) -> Expr:
            shape = (tiling.stage_steps, tiling.columns * tiling.across, instruction.threads, CHUNK)
            return builder.let(Load(self._shared, start + flatten((step, fragment, self._member, lane(CHUNK)), shape)))

        rights = [right(column) for column in self._columns]
        for words, totals in zip(map(left, self._rows), self._totals, strict=True):
            for weights, total in zip(rights, totals, strict=True):
                builder.assign(total, MatrixAdd(instruction, weights, words, total))

    def _results(self) -> Iterator[tuple[Index, Index, Expr]]:
        """Pass the totals through shared memory, which joins the slices and gives each thread vectors of a row."""
        builder, tiling, lanes = self._builder, self._tiling, self._tiling.lanes
        shape = tiling.totals_shape
        builder.barrier()
        for at, total in self._each_total():
            builder.store(self._shared, flatten(at, shape), Reinterpret(total, UINT32))
        builder.barrier()
        vectors = (tiling.group_rows, tiling.group_columns // lanes)
        for row, vector in shared_out(builder, vectors, builder.threads, builder.thread):
            offsets = (flatten((part, row, vector * lanes + lane(lanes)), shape) for part in range(tiling.slices))
            first, *others = (Reinterpret(Load(self._shared, offset), tiling.instruction.total) for offset in offsets)
            yield row, vector * lanes, sum(others, first)

    def _each_total(self) -> Iterator[tuple[Indices, Expr]]:
        instruction = self._tiling.instruction
        for row, totals in zip(self._rows, self._totals, strict=True):
            for column, total in zip(self._columns, totals, strict=True):
                for number, (across, down) in enumerate(instruction.totals.places(self._member)):
                    at = (self._slice, row * instruction.columns + down, column * instruction.rows + across)
                    yield at, Pick(total, number)
