"""Depthwise convolution on a GPU. A thread takes a vector of channels along a few pixels of one row."""

from math import prod

from luthier.graph.layouts import IMAGE, View
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, MultiplyAdd, cast
from luthier.ir.index import Index, lane
from luthier.ir.loops import Buffer, Function
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT32, INT32
from luthier.schedules.convolution import Convolution, accepted_convolution
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.gpu import grids
from luthier.schedules.gpu.convolution import choose_layouts, flat_convolution, padded_load
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, pieces
from luthier.target.hardware import Target

_MOST_UNROLLED_TAPS = 25
_SPAN = 8  # taps of a long row that share their loads


def _positions(conv: Convolution, pixels: int, lanes: int) -> Shape:
    """Return the shape that has a position for each thread."""
    return conv.images, conv.rows.result, ceil_divide(conv.columns.result, pixels), conv.channels // lanes


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv, gpu = accepted_convolution(task), grids.gpu_of(target)
    layouts, across = choose_layouts(choose, gpu, task, conv), conv.columns
    lanes = grids.choose_lanes(choose, gpu, conv.channels, IMAGE in layouts)
    pixels = choose("pixels", [count for count in (1, 2, 3, 4, 7, 8) if count <= across.result])
    positions = prod(_positions(conv, pixels, lanes))
    threads = grids.choose_threads(choose, positions)
    is_unrolled = choose("unrolled", (False, True) if conv.taps <= _MOST_UNROLLED_TAPS else (False,))
    has_bytes = task.inputs[conv.source].dtype.bytes == 1
    dtype, span = INT32 if has_bytes else FLOAT32, _SPAN if across.is_long else across.taps

    def reached(taps: int) -> list[int]:
        return sorted({pixel * across.stride + tap * across.dilation for pixel in range(pixels) for tap in range(taps)})

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = accepted_convolution(task)
        across, shape = conv.columns, _positions(conv, pixels, lanes)
        weights, packing = operands[conv.weight], task.inputs[conv.weight].constant
        view = View.dense((conv.rows.taps, across.taps, conv.channels))
        packed = Operand(Buffer("taps", weights.dtype if has_bytes else FLOAT32, view.span), view)
        epilogue = Epilogue.of(task, operands)
        with grids.each_position("depthwise", shape, threads) as (builder, (image, row, run, vector)):
            channel, first = vector * lanes + lane(lanes), run * pixels
            totals = [builder.variable(Const(0, dtype), lanes) for _ in range(pixels)]

            def add_taps(down: Index, begin: Index, count: int) -> None:
                place, start = (operands[conv.source], image, channel, conv.rows.at(row, down)), across.at(first, begin)
                values = {
                    column: builder.let(cast(padded_load(builder, *place, start + column), dtype))
                    for column in reached(count)
                }
                for tap in range(count):
                    at = down, begin + tap
                    weight = packed.load((*at, channel)) if packing else weights.load((channel, 0, *at))
                    weight = builder.let(cast(weight, dtype))
                    for pixel, total in enumerate(totals):
                        value = values[pixel * across.stride + tap * across.dilation]
                        builder.assign(
                            total, total + value * weight if has_bytes else MultiplyAdd(value, weight, total)
                        )

            with builder.loop("tap", 1 if is_unrolled else conv.rows.taps) as looped:
                for down in range(conv.rows.taps if is_unrolled else 1):
                    for begin, count in pieces(builder, across.taps, span):
                        add_taps(looped + down, begin, count)
            for pixel, total in enumerate(totals):
                with builder.when(across.result - 1 - first - pixel):
                    epilogue.store(builder, (image, channel, row, first + pixel), total)
        return Kernel(operands, (builder.finish(),), (_pack(conv, weights, packed),) * packing)

    family = gpu.family
    loads = (
        len(reached(span)) * across.taps / span * (grids.load_cycles(family, lanes, layouts[conv.source] == IMAGE) + 3)
    )
    loads += across.taps * grids.load_cycles(family, lanes) + 4 * (not is_unrolled)
    sums = pixels * (conv.taps + tail_of(task).instructions + 2) * grids.arithmetic_cycles(family, lanes)
    registers = (pixels + len(reached(span)) + 1) * lanes + 12
    grid = grids.Grid.flat(positions, threads, conv.rows.taps * loads + sums, registers)
    return grids.gpu_schedule("depthwise" + " int8" * has_bytes, task, gpu, layouts, [grid], lower)


def _pack(conv: Convolution, weights: Operand, packed: Operand) -> Function:
    """Return the function that packs the weights with their channels innermost."""
    builder = Builder("pack", conv.rows.taps, conv.columns.taps)
    with builder.loop("channel", conv.channels) as channel:
        packed.store(builder, (*builder.item, channel), weights.load((channel, 0, *builder.item)))
    return builder.finish()


def _applies(task: Task) -> bool:
    conv = flat_convolution(task)
    return conv is not None and conv.is_depthwise


SPACE = Space("gpu-depthwise", 1, _applies, _make)
