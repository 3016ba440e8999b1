"""The shapes of a matrix product, which all of its templates start from."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from luthier.graph.tasks import Task
from luthier.ir.index import Index, Indices
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT64
from luthier.schedules.dots import is_tiled


@dataclass(frozen=True)
class Matmul:
    left: int  # numbers of the task's inputs
    right: int
    transposed: bool
    batch_shape: Shape  # empty if one right side serves all: then the leading axes only add rows
    row_shape: Shape
    right_batch_shape: Shape
    depth: int
    columns: int

    @property
    def rows(self) -> int:
        return prod(self.row_shape)

    def in_right(self, term: Index, column: Index) -> Indices:
        """Return the last two indices of the right side."""
        return (column, term) if self.transposed else (term, column)


@lru_cache(maxsize=1024)
def matmul_of(task: Task, any_dot: bool = False) -> Matmul | None:
    """Return the task's product, if it is of float32 or, with `any_dot`, of bytes or float64."""
    step, result = task.steps[0], task.tensors[len(task.inputs)]
    if step.operator != "matmul" or 0 in result.shape + result.reduction_shape:
        return None
    if not (is_tiled(task, step, any_dot) or (any_dot and result.dtype == FLOAT64)):
        return None
    left, right = step.inputs[:2]
    right_batch = task.inputs[right].shape[:-2]
    split = 0 if prod(right_batch) == 1 else result.rank - 2
    batch, rows = result.shape[:split], result.shape[split:-1]
    (depth,) = result.reduction_shape
    return Matmul(left, right, step.attributes["transposed"], batch, rows, right_batch, depth, result.shape[-1])


def accepted_matmul(task: Task) -> Matmul:
    matmul = matmul_of(task, any_dot=True)
    assert matmul
    return matmul
