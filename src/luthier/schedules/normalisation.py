"""Finds the rows of a softmax, a layer normalisation or their kin, for the templates of processors and GPUs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from luthier.graph.tasks import Task
from luthier.ir.expressions import Expr
from luthier.ir.extents import most
from luthier.ir.index import Index, Indices, Var, flatten, unflatten
from luthier.ir.tensors import Shape, Tensor, reads, stages
from luthier.schedules.epilogue import instruction_count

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


def in_pixel(shape: Shape, pixel: Index, channel: Index) -> Indices:
    image, *position = unflatten(pixel, (shape[0], *shape[2:]))
    return (image, channel, *position)


def _stays_in_row(stage: Tensor, count: int, length: int, of_channels: bool) -> bool:
    """Whether the stage reads other stages only within its own row, and full-width ones only at its own element."""
    row, column = Var("row", count).index, Var("column", length).index
    if stage.size == count and prod(stage.reduction_shape) == (length if stage.reducer else 1):
        at = unflatten(row, stage.shape) + unflatten(column, stage.reduction_shape)
    elif stage.size == count * length and not stage.reducer:
        at = in_pixel(stage.shape, row, column) if of_channels else unflatten(row * length + column, stage.shape)
    else:
        return False

    def is_own(tensor: Tensor, indices: Indices) -> bool:
        if tensor.size == count:
            return flatten(indices, tensor.shape) == row
        if of_channels:
            return indices == in_pixel(tensor.shape, row, column)
        return flatten(indices, tensor.shape) == row * length + column

    values = dict(zip(stage.axes + stage.reduction_axes, at, strict=True))
    return all(
        is_own(read.tensor, tuple(index.substitute(values) for index in read.indices))
        for read in reads(stage)
        if read.tensor.body is not None
    )


def always(value: Expr) -> Callable[[Indices], Expr]:
    return lambda _: value
