"""Convolution on a GPU as a product of pixels and filters, which reads its windows in place."""

from luthier.graph.layouts import IMAGE, PLAIN, arrangement_of
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, unflatten
from luthier.schedules.convolution import Convolution
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.gpu.convolution import choose_layouts, flat_convolution, padded_load
from luthier.schedules.gpu.grids import gpu_of, gpu_schedule
from luthier.schedules.gpu.tiles import Sides, product_kernel
from luthier.schedules.gpu.tiling_costs import product_grids
from luthier.schedules.gpu.tiling_starts import tiling_starts
from luthier.schedules.gpu.tilings import GpuExtents, choose_tiling, narrowest_dot
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Layouts, Schedule, Space
from luthier.target.gpus import Gpu
from luthier.target.hardware import Target


def _convolution(task: Task) -> Convolution:
    conv = flat_convolution(task)
    assert conv
    return conv


def extents_of(task: Task) -> GpuExtents:
    conv = _convolution(task)
    pixels, taps = conv.images * conv.rows.result * conv.columns.result, (conv.rows.taps, conv.columns.taps)
    return GpuExtents(conv.groups, pixels, conv.filters // conv.groups, conv.channels // conv.groups, taps)


def packs_right(task: Task) -> bool:
    return task.inputs[_convolution(task).weight].constant


def layouts_of(task: Task, gpu: Gpu, choose: Choose) -> Layouts:
    return choose_layouts(choose, gpu, task, _convolution(task))


def sides_of(task: Task, operands: tuple[Operand, ...], prefetches: bool) -> Sides:
    conv, epilogue, extents = _convolution(task), Epilogue.of(task, operands), extents_of(task)
    pixels, filters, depth = (conv.images, conv.rows.result, conv.columns.result), extents.columns, extents.depth

    def left(builder: Builder, group: Index, pixel: Index, taps: Indices, channel: Index) -> Expr:
        image, row, column = unflatten(pixel, pixels)
        at = conv.rows.at(row, taps[0]), conv.columns.at(column, taps[1])
        return padded_load(builder, operands[conv.source], image, group * depth + channel, *at, is_prefetch=prefetches)

    def right(group: Index, taps: Indices, channel: Index, column: Index) -> Expr:
        return operands[conv.weight].load((group * filters + column, channel, *taps))

    def store(builder: Builder, group: Index, pixel: Index, column: Index, total: Expr) -> None:
        image, *place = unflatten(pixel, pixels)
        epilogue.store(builder, (image, group * filters + column, *place), total)

    return Sides(left, right, store)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv, gpu, constant = _convolution(task), gpu_of(target), packs_right(task)
    layouts = layouts_of(task, gpu, choose)
    source_layout, dot = layouts[conv.source], narrowest_dot(task, gpu, layouts)
    runs_deep = arrangement_of(source_layout) != PLAIN or conv.rows.source * conv.columns.source == 1
    tiling = choose_tiling(choose, gpu, extents_of(task), layouts[-1] == IMAGE, runs_deep, constant, dot=dot)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        sides = sides_of(task, operands, prefetches=tiling.buffers > 1)
        return product_kernel("convolve", tiling, extents_of(task), sides, operands, constant)

    finish = tail_of(task).instructions + (-1 if layouts[-1] == IMAGE else 0)
    grids = product_grids(tiling, gpu, finish, source_layout == IMAGE)
    return gpu_schedule(f"direct{tiling.dot.suffix}", task, gpu, layouts, grids, lower)


def _applies(task: Task) -> bool:
    conv = flat_convolution(task)
    return conv is not None and not conv.is_depthwise


SPACE = Space(
    "gpu-direct", 1, _applies, _make, starts=lambda task, target: tiling_starts(gpu_of(target), extents_of(task))
)
