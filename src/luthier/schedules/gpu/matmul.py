"""Matrix products on a GPU, batched or not."""

from math import prod

from luthier.graph.operands import Operand
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, unflatten
from luthier.schedules.cpu.matmul import Matmul, matmul_of
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.gpu.grids import gpu_of, gpu_schedule
from luthier.schedules.gpu.layouts import choose_storage
from luthier.schedules.gpu.tiles import Sides, product_kernel
from luthier.schedules.gpu.tiling_costs import product_grids
from luthier.schedules.gpu.tilings import GpuExtents, choose_tiling
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.hardware import Target


def _extents(matmul: Matmul) -> GpuExtents:
    return GpuExtents(prod(matmul.batch_shape), prod(matmul.row_shape), matmul.extents.columns, matmul.extents.depth)


def _packs_right(task: Task, matmul: Matmul) -> bool:
    return task.inputs[matmul.right].constant and prod(matmul.right_batch_shape) == prod(matmul.batch_shape)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    matmul, gpu = matmul_of(task), gpu_of(target)
    assert matmul
    layouts = choose_storage(choose, gpu, task, {"input_layout": matmul.left, "right_layout": matmul.right})
    tiling = choose_tiling(choose, gpu, _extents(matmul), packs_right=_packs_right(task, matmul))

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        matmul = matmul_of(task)
        assert matmul
        epilogue, source = Epilogue.of(task, operands), operands[matmul.left]

        def place(batch: Index, row: Index) -> Indices:
            return (*unflatten(batch, matmul.batch_shape), *unflatten(row, matmul.row_shape))

        def left(builder: Builder, batch: Index, row: Index, taps: Indices, depth: Index) -> Expr:
            return source.load((*broadcast_indices(source.view.shape[:-1], place(batch, row)), depth))

        def right(batch: Index, taps: Indices, depth: Index, column: Index) -> Expr:
            leading = broadcast_indices(matmul.right_batch_shape, place(batch, Index.of(0))[:-1])
            return operands[matmul.right].load((*leading, *((column, depth) if matmul.transposed else (depth, column))))

        def store(builder: Builder, batch: Index, row: Index, column: Index, total: Expr) -> None:
            epilogue.store(builder, (*place(batch, row), column), total)

        sides = Sides(left, right, store)
        return product_kernel("matmul", tiling.resized(_extents(matmul)), sides, operands, _packs_right(task, matmul))

    return gpu_schedule("matmul", task, gpu, layouts, product_grids(tiling, gpu, tail_of(task).instructions), lower)


SPACE = Space("gpu-matmul", 1, lambda task: matmul_of(task) is not None, _make)
