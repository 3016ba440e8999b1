"""Softmax, layer normalisation and their kin in one pass over memory: every stage of a row, then the next row."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from math import prod

from luthier.graph.layouts import PLAIN, common_layouts
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Expr
from luthier.ir.extents import Undecided, most, varies
from luthier.ir.index import Index, Indices, flatten, unflatten
from luthier.ir.loops import Buffer, Load
from luthier.ir.tensors import Shape, Tensor, expand
from luthier.schedules.epilogue import input_bindings
from luthier.schedules.estimate import Work, cpu_schedule, is_worth_sharing
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import choose_like_layouts, choose_plain_layouts
from luthier.schedules.normalisation import Rows, always, in_pixel, rows_of
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import counts_up_to, pieces, share, vectors_of
from luthier.schedules.stages import combine, lane_totals
from luthier.target.hardware import Target


def _rows(task: Task) -> Rows | None:
    """Return the task's rows. Pixels serve as rows where a layout can keep each one's channels together."""
    has_pixels = task.output.dtype.is_float and common_layouts(task.output.shape) != [PLAIN]
    return rows_of(task) or (rows_of(task, of_channels=True) if has_pixels else None)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    rows = _rows(task)
    assert rows
    lanes, of_channels = target.lanes(task.output.dtype.bytes), rows.of_channels
    if of_channels:
        offered = [layout for layout in common_layouts(task.output.shape) if layout != PLAIN]
        layouts = choose_like_layouts(choose, task, target, offered)
    else:
        layouts = choose_plain_layouts(choose, task, target)
    unroll = choose("unroll", [count for count in (1, 2, 4, 8) if count == 1 or count * lanes <= rows.length])
    counts = [count for count in counts_up_to(rows.count) if count <= 16 * target.threads]
    items = choose("items", counts[-1:] if target.threads == 1 and is_worth_sharing(task) else counts)
    vectors = rows.length / lanes + 1
    work = Work(items, rows.count * (vectors * (rows.instructions / 2.5 + 8 / unroll) + 60 + 4 * unroll))
    work.read(target, 8 * task.output.size, 8 * task.output.size / target.threads)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        if (rows := rows_of(task, of_channels)) is None:  # it stays in its rows at the usual sizes only
            raise Undecided(Index.of(task.output.size))
        builder = Builder("normalise", items)
        begin, end = share(builder.item[0], items, rows.count)
        with builder.loop("row", end, begin) as row:
            _normalise(builder, task, rows, operands, row, lanes, unroll)
        return Kernel(operands, (builder.finish(),))

    return cpu_schedule("normalisation", target, layouts, [work], lower)


def _normalise(
    builder: Builder, task: Task, rows: Rows, operands: tuple[Operand, ...], row: Index, lanes: int, unroll: int
) -> None:
    bindings: dict[Tensor, Callable[[Indices], Expr]] = dict(input_bindings(task, operands))

    # Lanes cannot divide cheaply by an extent that varies, so vectors stay within the runs that such axes make up.
    axes = next(stage for stage in rows.stages if stage.reducer).reduction_shape
    runs = prod(takewhile(lambda extent: not varies(extent), axes)) if varies(rows.length) else 1
    if task.steps[0].operator == "group_norm" and most(prod(axes[1:])) >= lanes:
        runs = axes[0]  # a vector then has one channel's scale and bias
    length = rows.length // runs

    def columns() -> Iterator[tuple[Index, Index, Index]]:
        """Loop along the row, yielding each vector's position in the unrolled step, its run, and its position there."""
        with builder.loop("run", runs) as run:
            for start, size in pieces(builder, length, lanes * unroll):
                yield from ((part, run, start + part) for part in vectors_of(size, lanes))

    def within(shape: Shape, run: Index, column: Index) -> Indices:
        for axis in range(len(shape)):
            if varies(length) and prod(shape[axis:]) == length:
                return unflatten(run, shape[:axis]) + unflatten(column, shape[axis:])
        return unflatten(run * length + column, shape)

    def element(shape: Shape, run: Index, column: Index) -> Indices:
        return in_pixel(shape, row, column) if rows.of_channels else within(shape, row * runs + run, column)

    for stage in rows.stages:
        if stage.reducer:
            totals = lane_totals(builder, stage, length, lanes, unroll)
            for part, run, column in columns():
                term = expand(stage, unflatten(row, stage.shape), bindings, within(stage.reduction_shape, run, column))
                builder.assign(totals[part], Binary(stage.reducer, totals[part], term))
            bindings[stage] = always(builder.let(combine(stage.reducer, list(totals.values()))))
        elif stage.size == rows.count:
            bindings[stage] = always(builder.let(expand(stage, unflatten(row, stage.shape), bindings)))
        elif stage is task.output:
            for _, run, column in columns():
                at = element(stage.shape, run, column)
                operands[-1].store(builder, at, expand(stage, at, bindings))
        elif stage in rows.kept:
            kept = Buffer(stage.name, stage.dtype, rows.length, "scratch")
            for _, run, column in columns():
                at = element(stage.shape, run, column)
                builder.store(kept, run * length + column, expand(stage, at, bindings))
            bindings[stage] = _from_row(kept, stage, rows, row)


def _from_row(kept: Buffer, stage: Tensor, rows: Rows, row: Index) -> Callable[[Indices], Expr]:
    return lambda at: Load(kept, at[1] if rows.of_channels else flatten(at, stage.shape) - row * rows.length)


SPACE = Space("normalisation", 1, lambda task: _rows(task) is not None, _make)
