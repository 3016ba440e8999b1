"""Matrix products on a GPU, batched or not."""

from math import prod

from luthier.graph.operands import Operand
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, unflatten
from luthier.ir.types import FLOAT64
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.gpu.grids import gpu_of, gpu_schedule
from luthier.schedules.gpu.layouts import choose_storage
from luthier.schedules.gpu.tiles import Sides, product_kernel
from luthier.schedules.gpu.tiling_costs import product_grids
from luthier.schedules.gpu.tiling_starts import tiling_starts
from luthier.schedules.gpu.tilings import GpuExtents, choose_tiling, narrowest_dot
from luthier.schedules.kernel import Kernel
from luthier.schedules.matmul import accepted_matmul, matmul_of
from luthier.schedules.space import Choose, Layouts, Schedule, Space
from luthier.target.gpus import Gpu
from luthier.target.hardware import Target


def extents_of(task: Task) -> GpuExtents:
    matmul = accepted_matmul(task)
    return GpuExtents(prod(matmul.batch_shape), matmul.rows, matmul.columns, matmul.depth)


def packs_right(task: Task) -> bool:
    matmul = accepted_matmul(task)
    return task.inputs[matmul.right].constant and prod(matmul.right_batch_shape) == prod(matmul.batch_shape)


def layouts_of(task: Task, gpu: Gpu, choose: Choose) -> Layouts:
    matmul = accepted_matmul(task)
    return choose_storage(choose, gpu, task, {"input_layout": matmul.left, "right_layout": matmul.right})


def sides_of(task: Task, operands: tuple[Operand, ...]) -> Sides:
    matmul = accepted_matmul(task)
    epilogue, source = Epilogue.of(task, operands), operands[matmul.left]

    def place(batch: Index, row: Index) -> Indices:
        return (*unflatten(batch, matmul.batch_shape), *unflatten(row, matmul.row_shape))

    def left(builder: Builder, batch: Index, row: Index, taps: Indices, depth: Index) -> Expr:
        return source.load((*broadcast_indices(source.view.shape[:-1], place(batch, row)), depth))

    def right(batch: Index, taps: Indices, depth: Index, column: Index) -> Expr:
        leading = broadcast_indices(matmul.right_batch_shape, place(batch, Index.of(0))[:-1])
        return operands[matmul.right].load((*leading, *matmul.in_right(depth, column)))

    def store(builder: Builder, batch: Index, row: Index, column: Index, total: Expr) -> None:
        epilogue.store(builder, (*place(batch, row), column), total)

    return Sides(left, right, store)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    gpu = gpu_of(target)
    layouts = layouts_of(task, gpu, choose)
    dot = narrowest_dot(task, gpu, layouts)
    tiling = choose_tiling(choose, gpu, extents_of(task), packs_right=packs_right(task), dot=dot)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        return product_kernel("matmul", tiling, extents_of(task), sides_of(task, operands), operands, packs_right(task))

    grids = product_grids(tiling, gpu, tail_of(task).instructions)
    return gpu_schedule(f"matmul{tiling.dot.suffix}", task, gpu, layouts, grids, lower)


def _applies(task: Task) -> bool:
    matmul = matmul_of(task, any_dot=True)
    return matmul is not None and task.inputs[matmul.left].dtype != FLOAT64


SPACE = Space(
    "gpu-matmul", 1, _applies, _make, starts=lambda task, target: tiling_starts(gpu_of(target), extents_of(task))
)
