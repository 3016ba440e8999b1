"""Convolution on a GPU as a product of pixels and filters, which reads its windows in place."""

from luthier.graph.layouts import IMAGE, PLAIN, Layout, arrangement_of
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, guarded
from luthier.ir.index import Index, Indices, greatest, least, unflatten, within
from luthier.ir.loops import TEXEL
from luthier.ir.types import DType
from luthier.schedules.convolution import Convolution, sole_convolution
from luthier.schedules.epilogue import Epilogue, layouts_like_result, tail_of
from luthier.schedules.gpu.grids import fits_image, gpu_of, gpu_schedule, offered_layouts
from luthier.schedules.gpu.tiles import Extents, Panels, Sides, choose_tiling, product
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.gpus import Gpu
from luthier.target.hardware import Target

_MOST_PLAIN_CHANNELS = 8


def choose_layouts(choose: Choose, gpu: Gpu, task: Task, conv: Convolution) -> tuple[Layout, ...]:
    def offered(shape: tuple[int, ...], plain: bool, dtype: DType) -> list[Layout]:
        whole = conv.is_depthwise or shape[1] // conv.groups % TEXEL == 0
        return [each for each in offered_layouts(gpu, shape, dtype, plain) if whole or each != IMAGE]

    is_narrow = conv.channels <= _MOST_PLAIN_CHANNELS and not conv.is_depthwise
    source = choose("input_layout", offered(conv.source_shape, is_narrow, task.tensors[conv.source].dtype))
    result = choose("output_layout", offered(conv.result_shape, False, task.output.dtype))
    return without_odd_images(gpu, task, layouts_like_result(task, result, {conv.weight: PLAIN, conv.source: source}))


def without_odd_images(gpu: Gpu, task: Task, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """An input that lies as the result does may yet be of a type that images cannot hold."""
    inputs = zip(layouts, task.inputs, strict=False)
    kept = (each if each != IMAGE or fits_image(gpu, own.shape, own.dtype) else PLAIN for each, own in inputs)
    return (*kept, layouts[-1])


def padded_load(builder: Builder, source: Operand, image: Index, channel: Index, row: Index, column: Index) -> Expr:
    """Zero outside the tensor. It loads from the nearest place inside, so that the choice needs no branch."""
    height, width = source.view.shape[2:]
    nearest = (least(greatest(row, 0), height - 1), least(greatest(column, 0), width - 1))
    value = builder.let(source.load((image, channel, *nearest)))
    return guarded((*within(row, 0, height), *within(column, 0, width)), value, 0)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv, gpu = sole_convolution(task), gpu_of(target)
    assert conv
    layouts, constant = choose_layouts(choose, gpu, task, conv), task.inputs[conv.weight].constant
    pixels = (conv.images, conv.rows.result, conv.columns.result)
    filters, depth = conv.filters // conv.groups, conv.channels // conv.groups
    extents = Extents(
        conv.groups, pixels[0] * pixels[1] * pixels[2], filters, depth, (conv.rows.taps, conv.columns.taps)
    )
    source_layout = layouts[conv.source]
    runs_deep = arrangement_of(source_layout) != PLAIN or conv.rows.source * conv.columns.source == 1
    tiling = choose_tiling(choose, gpu, extents, layouts[-1] == IMAGE, runs_deep, constant)

    def lower(operands: tuple[Operand, ...]) -> Kernel:
        epilogue = Epilogue.of(task, operands)

        def left(builder: Builder, group: Index, pixel: Index, taps: Indices, channel: Index) -> Expr:
            image, row, column = unflatten(pixel, pixels)
            at = conv.rows.at(row, taps[0]), conv.columns.at(column, taps[1])
            return padded_load(builder, operands[conv.source], image, group * depth + channel, *at)

        def right(group: Index, taps: Indices, channel: Index, column: Index) -> Expr:
            return operands[conv.weight].load((group * filters + column, channel, *taps))

        def store(builder: Builder, group: Index, pixel: Index, column: Index, total: Expr) -> None:
            image, *place = unflatten(pixel, pixels)
            epilogue.store(builder, (image, group * filters + column, *place), total)

        if not constant:
            return Kernel(operands, (product("convolve", tiling, Sides(left, right, store)),))
        panels = Panels.of(tiling)
        return Kernel(operands, (product("convolve", tiling, Sides(left, panels.load, store)),), (panels.pack(right),))

    finish = tail_of(task).instructions + (-1 if layouts[-1] == IMAGE else 0)
    return gpu_schedule("direct", task, gpu, layouts, [tiling.grid(gpu, finish, source_layout == IMAGE)], lower)


def _applies(task: Task) -> bool:
    conv = sole_convolution(task)
    return conv is not None and not conv.is_depthwise


SPACE = Space("gpu-direct", 1, _applies, _make)
