"""Convolution on a GPU as a product of pixels and filters, which reads its windows in place."""

from luthier.graph.layouts import IMAGE, PLAIN, arrangement_of
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, unflatten
from luthier.schedules.convolution import Convolution, sole_convolution
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.gpu.convolution import choose_layouts, padded_load
from luthier.schedules.gpu.grids import gpu_of, gpu_schedule
from luthier.schedules.gpu.tiles import Sides, product_kernel
from luthier.schedules.gpu.tiling_costs import product_grids
from luthier.schedules.gpu.tilings import GpuExtents, choose_tiling
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.hardware import Target


def _extents(conv: Convolution) -> GpuExtents:
    pixels, taps = conv.images * conv.rows.result * conv.columns.result, (conv.rows.taps, conv.columns.taps)
    return GpuExtents(conv.groups, pixels, conv.filters // conv.groups, conv.channels // conv.groups, taps)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv, gpu = sole_convolution(task), gpu_of(target)
    assert conv
    layouts, constant = choose_layouts(choose, gpu, task, conv), task.inputs[conv.weight].constant
    source_layout = layouts[conv.source]
    runs_deep = arrangement_of(source_layout) != PLAIN or conv.rows.source * conv.columns.source == 1
    tiling = choose_tiling(choose, gpu, _extents(conv), layouts[-1] == IMAGE, runs_deep, constant)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = sole_convolution(task)
        assert conv
        epilogue, extents = Epilogue.of(task, operands), _extents(conv)
        pixels, filters, depth = (conv.images, conv.rows.result, conv.columns.result), extents.columns, extents.depth

        def left(builder: Builder, group: Index, pixel: Index, taps: Indices, channel: Index) -> Expr:
            image, row, column = unflatten(pixel, pixels)
            at = conv.rows.at(row, taps[0]), conv.columns.at(column, taps[1])
            return padded_load(builder, operands[conv.source], image, group * depth + channel, *at)

        def right(group: Index, taps: Indices, channel: Index, column: Index) -> Expr:
            return operands[conv.weight].load((group * filters + column, channel, *taps))

        def store(builder: Builder, group: Index, pixel: Index, column: Index, total: Expr) -> None:
            image, *place = unflatten(pixel, pixels)
            epilogue.store(builder, (image, group * filters + column, *place), total)

        return product_kernel("convolve", tiling.resized(extents), Sides(left, right, store), operands, constant)

    finish = tail_of(task).instructions + (-1 if layouts[-1] == IMAGE else 0)
    return gpu_schedule("direct", task, gpu, layouts, product_grids(tiling, gpu, finish, source_layout == IMAGE), lower)


def _applies(task: Task) -> bool:
    conv = sole_convolution(task)
    return conv is not None and not conv.is_depthwise


SPACE = Space("gpu-direct", 1, _applies, _make)
