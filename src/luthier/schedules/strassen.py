"""Strassen's seven products for eight, once or twice over, for matmul and for pointwise convolution.

Its rounding errors are relative to the largest of the rows and columns that it combines. So it combines only
neighbouring rows of one item of a batch, and it is never a default: tuning checks it on the whole model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

from luthier.graph.layouts import PLAIN
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, lane, least, unflatten
from luthier.ir.loops import Function
from luthier.ir.tensors import Shape
from luthier.schedules.bilinear import Matrices, StoredWeights, phases
from luthier.schedules.bilinear_plan import Overheads, Problem, choose_cutting, cutting_work, pass_cycles
from luthier.schedules.convolution import Convolution, choose_layouts, sole_convolution
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import features, total_seconds
from luthier.schedules.kernel import Kernel
from luthier.schedules.matmul import matmul_of
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, divisors, pieces
from luthier.schedules.tiles import LINE
from luthier.target.hardware import Target

# What must be left of the rows, the depth and the columns after halving, or the sums cost more than they save.
_FEWEST_ROWS, _LEAST_EXTENT = 16, 32

Rule = Callable[..., Sequence[Expr]]


def _lefts(a11: Expr, a12: Expr, a21: Expr, a22: Expr) -> Sequence[Expr]:
    return a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22


def _rights(b11: Expr, b12: Expr, b21: Expr, b22: Expr) -> Sequence[Expr]:
    return b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22


def _results(m1: Expr, m2: Expr, m3: Expr, m4: Expr, m5: Expr, m6: Expr, m7: Expr) -> Sequence[Expr]:
    return (m1 + m4) + (m7 - m5), m3 + m5, m2 + m4, (m1 - m2) + (m3 + m6)


def _corners(levels: int) -> list[tuple[int, int]]:
    """The (row, column) of each block, with the quarters of a quarter together."""
    corners = [(0, 0)]
    for _ in range(levels):
        corners = [(2 * y + down, 2 * x + across) for y, x in corners for down, across in product((0, 1), repeat=2)]
    return corners


def _spread(
    builder: Builder, rule: Rule, blocks: Sequence[Expr], emit: Callable[[int, Expr], None], at: int = 0
) -> None:
    """From blocks to the factors of the products. Depth first, so that few values are alive at once."""
    if len(blocks) == 1:
        emit(at, blocks[0])
        return
    size = len(blocks) // 4
    combined = [rule(*blocks[each::size]) for each in range(size)]
    for number, values in enumerate(zip(*combined, strict=True)):
        _spread(builder, rule, [builder.let(value) for value in values], emit, 7 * at + number)


def _gather(builder: Builder, products: Sequence[Expr]) -> list[Expr]:
    """From products to the blocks of the result, in the order of `_corners`."""
    if len(products) == 1:
        return [builder.let(products[0])]
    size = len(products) // 7
    parts = [_gather(builder, products[start : start + size]) for start in range(0, len(products), size)]
    combined = [_results(*values) for values in zip(*parts, strict=True)]
    return [builder.let(value) for quarter in zip(*combined, strict=True) for value in quarter]


@dataclass(frozen=True)
class _Product:
    """`items` matrices of `rows` by `depth`, each against the same constant."""

    left: int  # numbers of the task's inputs
    right: int
    item_shape: Shape
    rows: int
    depth: int
    columns: int
    conv: Convolution | None = None
    transposed: bool = False

    @property
    def levels(self) -> list[int]:
        return [
            level
            for level in (1, 2)
            if self.rows >> level >= _FEWEST_ROWS
            and all(
                each % (LINE << level) == 0 and each >> level >= _LEAST_EXTENT for each in (self.depth, self.columns)
            )
        ]

    def result_at(self, item: Index, row: Index, column: Index) -> Indices:
        if self.conv:
            return (item, column, *unflatten(row, self.conv.result_shape[2:]))
        return (*unflatten(item, self.item_shape), row, column)

    def left_at(self, item: Index, row: Index, depth: Index) -> Indices:
        at = self.result_at(item, row, depth)
        return (*at[:2], self.conv.rows.at(at[2], 0), self.conv.columns.at(at[3], 0)) if self.conv else at

    def right_at(self, depth: Index, column: Index) -> Indices:
        at = (column, depth) if self.transposed else (depth, column)
        return (*at, Index.of(0), Index.of(0)) if self.conv else at


@lru_cache(maxsize=1024)
def _product(task: Task) -> _Product | None:
    if (conv := sole_convolution(task)) and conv.taps == conv.groups == 1 and not conv.halo:
        sizes = (conv.rows.result * conv.columns.result, conv.channels, conv.filters)
        found = _Product(conv.source, conv.weight, (conv.images,), *sizes, conv, transposed=True)
    # The rows of a lone matrix are mostly a batch.
    elif (matmul := matmul_of(task)) and len(matmul.row_shape) > 1 and not matmul.right_batch_shape:
        sizes = (matmul.row_shape[-1], matmul.extents.depth, matmul.extents.columns)
        found = _Product(matmul.left, matmul.right, matmul.row_shape[:-1], *sizes, transposed=matmul.transposed)
    else:
        return None
    return found if task.inputs[found.right].constant and found.levels else None


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    whole = _product(task)
    assert whole
    conv = whole.conv
    layouts = choose_layouts(choose, task, target, conv, conv) if conv else (PLAIN,) * (len(task.inputs) + 1)
    levels = choose("levels", whole.levels)
    lines = prod(whole.item_shape) * ceil_divide(whole.rows, 1 << levels)
    problem = Problem(7**levels, lines, 1, whole.depth >> levels, whole.columns >> levels)
    blocks = [each for each in divisors(problem.depth) if each % LINE == 0 and min(128, problem.depth) <= each]
    cut = choose_cutting(choose, target, problem, blocks)

    tail, lanes, parts = tail_of(task), cut.tile.lanes, 4**levels
    sums = 4 * problem.positions // 3 - 4 * parts // 3
    elements = prod(whole.item_shape) * whole.rows
    overheads = Overheads(
        lines * problem.depth / lanes * pass_cycles(parts, 5 * sums // 4, 2 * problem.positions),
        lines * problem.columns / lanes * (pass_cycles(problem.positions, 2 * sums, parts) + parts * (tail.cycles + 1)),
        4 * elements * whole.depth,
        4 * elements * whole.columns * (1 + tail.streams),
        4 * problem.positions * problem.depth * cut.chunks * cut.chunk_width,
    )
    work = cutting_work(cut, target, overheads)

    def lower(operands: tuple[Operand, ...]) -> Kernel:
        weights = StoredWeights.of(cut)
        sums = _Sums(whole, levels, lanes, operands[whole.left], Epilogue.of(task, operands))
        return Kernel(operands, phases("strassen", cut, sums, weights), (sums.pack(operands[whole.right], weights),))

    name = "strassen" + " twice" * (levels == 2)
    return Schedule(name, layouts, total_seconds(target, *work), lower, features(target, *work))


@dataclass(frozen=True)
class _Sums:
    """A tile is a few neighbouring rows. The depth and the columns are cut into as many consecutive parts."""

    whole: _Product
    levels: int
    lanes: int
    left: Operand
    epilogue: Epilogue

    @property
    def channels(self) -> int:
        return self.whole.depth >> self.levels

    @property
    def columns(self) -> int:
        return self.whole.columns >> self.levels

    def _rows(self, line: Index) -> tuple[Index, list[Index]]:
        """The item and its rows. A short last tile repeats the last row."""
        side, rows = 1 << self.levels, self.whole.rows
        item, tile = unflatten(line, (prod(self.whole.item_shape), ceil_divide(rows, side)))
        return item, [least(tile * side + each, rows - 1) for each in range(side)]

    def enter(self, builder: Builder, line: Index, first: Index, count: int, inputs: Matrices, tile: Index) -> None:
        item, rows = self._rows(line)
        for start, width in pieces(builder, count, self.lanes):
            depth = first + start + lane(width)
            places = (self.whole.left_at(item, rows[y], depth + x * self.channels) for y, x in _corners(self.levels))

            def store(position: int, value: Expr, depth: Index = depth) -> None:
                builder.store(inputs.buffer, inputs.offset(position, tile, depth), value)

            _spread(builder, _lefts, [self.left.load(at) for at in places], store)

    def leave(self, builder: Builder, line: Index, first: Index, count: int, sums: Matrices, tile: Index) -> None:
        (item, rows), side = self._rows(line), 1 << self.levels
        # The results take the places of the first sums, so that the epilogue can be a loop.
        for start, width in pieces(builder, count, self.lanes):
            column = start + lane(width)
            results = _gather(builder, [sums.load(each, tile, column) for each in range(7**self.levels)])
            for (y, x), value in zip(_corners(self.levels), results, strict=True):
                if side > 2 or self.epilogue.is_large:
                    builder.store(sums.buffer, sums.offset(y * side + x, tile, column), value)
                else:
                    at = self.whole.result_at(item, rows[y], first + column + x * self.columns)
                    self.epilogue.store(builder, at, value)
        if side > 2 or self.epilogue.is_large:
            with builder.nest("block", (side, side)) as (down, across):
                row = least(rows[0] + down, self.whole.rows - 1)
                for start, width in pieces(builder, count, self.lanes):
                    at = self.whole.result_at(item, row, first + start + lane(width) + across * self.columns)
                    self.epilogue.store(builder, at, sums.load(down * side + across, tile, start + lane(width)))

    def expect(self, builder: Builder, position: Index, tiles: Sequence[Index], columns: Sequence[Index]) -> None:
        side = 1 << self.levels
        with builder.when(side * side - 1 - position):
            for item, rows in map(self._rows, tiles):
                for column in columns:
                    at = self.whole.result_at(item, rows[0] + position // side, column + position % side * self.columns)
                    self.epilogue.prefetch(builder, at)

    def pack(self, right: Operand, weights: StoredWeights) -> Function:
        builder = Builder("strassen_weights", self.columns // self.lanes)
        first = builder.item[0] * self.lanes
        with builder.loop("depth", self.channels) as depth:
            places = (
                self.whole.right_at(depth + y * self.channels, first + lane(self.lanes) + x * self.columns)
                for y, x in _corners(self.levels)
            )

            def store(position: int, value: Expr) -> None:
                builder.store(weights.packed.buffer, weights.offset(position, depth, first) + lane(self.lanes), value)

            _spread(builder, _rights, [builder.let(right.load(at)) for at in places], store)
        return builder.finish()


SPACE = Space("strassen", 1, lambda task: _product(task) is not None, _make, rounds_more=True, needs_tuning=True)
