"""Softmax, layer normalisation and their kin in one pass over memory: every stage of a row, then the next row."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from math import prod

from luthier.graph.layouts import PLAIN, common_layouts
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Expr
from luthier.ir.extents import Undecided, most, varies
from luthier.ir.index import Index, Indices, Var, flatten, unflatten
from luthier.ir.loops import Buffer, Load
from luthier.ir.tensors import Shape, Tensor, expand, reads, stages
from luthier.schedules.epilogue import choose_like_layouts, choose_plain_layouts, input_bindings, instruction_count
from luthier.schedules.estimate import Work, cpu_schedule, is_worth_sharing
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import counts_up_to, pieces, share, vectors_of
from luthier.schedules.stages import combine, lane_totals
from luthier.target.hardware import Target

# Shorter rows are better served by lanes that run across rows, as the auto-scheduler's do.
_SHORTEST_ROW = 8
# A stage that several others read is kept in scratch if it takes more instructions than this.
_MOST_RECOMPUTED = 4


@dataclass(frozen=True)
class Rows:
    count: int
    length: int
    stages: tuple[Tensor, ...]  # each has one value for a row, or one for each element
    kept: frozenset[Tensor]
    instructions: int
    of_channels: bool  # a row is the channels of a pixel, and otherwise a run of elements in the model's order


@lru_cache(maxsize=1024)
def rows_of(task: Task, of_channels: bool = False) -> Rows | None:
    every = stages(task.output)
    reductions = [stage for stage in every if stage.reducer]
    is_norm = of_channels or len(reductions) > 1 or any(step.operator == "layer_norm" for step in task.steps)
    if not (is_norm and reductions) or task.output.reducer or any(step.kind == "anchor" for step in task.steps):
        return None
    count, length = reductions[0].size, prod(reductions[0].reduction_shape)
    if most(length) < _SHORTEST_ROW or task.output.size != count * length or not count:
        return None
    if of_channels and any(stage.size != count and stage.shape != task.output.shape for stage in every):
        return None
    if of_channels and task.output.shape[1:2] != (length,):
        return None
    if not all(_stays_in_row(stage, count, length, of_channels) for stage in every):
        return None
    readers = Counter(tensor for stage in every for tensor in {read.tensor for read in reads(stage)})
    costs = {stage: instruction_count(stage.body) + 1 for stage in every if stage.body is not None}
    wide = [stage for stage in every if stage.size != count]
    kept = frozenset(stage for stage in wide if readers[stage] > 1 and costs[stage] > _MOST_RECOMPUTED)
    return Rows(count, length, tuple(every), kept, sum(costs[stage] for stage in (*wide, *reductions)), of_channels)


def _rows(task: Task) -> Rows | None:
    """Return the task's rows. Pixels serve as rows where a layout can keep each one's channels together."""
    has_pixels = task.output.dtype.is_float and common_layouts(task.output.shape) != [PLAIN]
    return rows_of(task) or (rows_of(task, of_channels=True) if has_pixels else None)


def is_over_pixels(task: Task) -> bool:
    """Whether rows may be channels, as in an instance normalisation. Between convolutions, lanes can cross them."""
    rows, shape = rows_of(task), task.output.shape
    if rows is None or len(shape) < 3 or rows.length != prod(shape[2:]):
        return False
    if any(operand.shape == (shape[1], *(1,) * (len(shape) - 2)) for operand in task.inputs):
        return True
    # A transformer's rows are tokens, which share a scale for each column.
    by_column = any(
        prod(operand.shape) == rows.length == prod(operand.shape[2 - len(shape) :]) for operand in task.inputs
    )
    return not by_column and any(step.operator == "layer_norm" for step in task.steps)


def _in_pixel(shape: Shape, pixel: Index, channel: Index) -> Indices:
    image, *position = unflatten(pixel, (shape[0], *shape[2:]))
    return (image, channel, *position)


def _stays_in_row(stage: Tensor, count: int, length: int, of_channels: bool) -> bool:
    """Whether the stage reads other stages only within its own row, and full-width ones only at its own element."""
    row, column = Var("row", count).index, Var("column", length).index
    if stage.size == count and prod(stage.reduction_shape) == (length if stage.reducer else 1):
        at = unflatten(row, stage.shape) + unflatten(column, stage.reduction_shape)
    elif stage.size == count * length and not stage.reducer:
        at = _in_pixel(stage.shape, row, column) if of_channels else unflatten(row * length + column, stage.shape)
    else:
        return False

    def is_own(tensor: Tensor, indices: Indices) -> bool:
        if tensor.size == count:
            return flatten(indices, tensor.shape) == row
        if of_channels:
            return indices == _in_pixel(tensor.shape, row, column)
        return flatten(indices, tensor.shape) == row * length + column

    values = dict(zip(stage.axes + stage.reduction_axes, at, strict=True))
    return all(
        is_own(read.tensor, tuple(index.substitute(values) for index in read.indices))
        for read in reads(stage)
        if read.tensor.body is not None
    )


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
        return _in_pixel(shape, row, column) if rows.of_channels else within(shape, row * runs + run, column)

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


def always(value: Expr) -> Callable[[Indices], Expr]:
    return lambda _: value


def _from_row(kept: Buffer, stage: Tensor, rows: Rows, row: Index) -> Callable[[Indices], Expr]:
    return lambda at: Load(kept, at[1] if rows.of_channels else flatten(at, stage.shape) - row * rows.length)


SPACE = Space("normalisation", 1, lambda task: _rows(task) is not None, _make)
