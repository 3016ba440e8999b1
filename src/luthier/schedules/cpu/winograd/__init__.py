"""Winograd convolution: transform tiles of the input, multiply matrices at each position, and transform back."""

from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import accepted_convolution, choose_layouts, sole_convolution
from luthier.schedules.cook_toom import MOST_PRODUCTS
from luthier.schedules.cpu.tiles import LINE
from luthier.schedules.cpu.winograd.dilation import Separated, StackedWeights, can_separate, separated
from luthier.schedules.cpu.winograd.estimate import tiling_work
from luthier.schedules.cpu.winograd.filters import Filters, folded_taps
from luthier.schedules.cpu.winograd.products import phases
from luthier.schedules.cpu.winograd.tiling import choose_tiling
from luthier.schedules.cpu.winograd.weights import LateWeights, StoredWeights
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.hardware import Target


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv = accepted_convolution(task)
    layouts = choose_layouts(choose, task, target, conv, conv)
    usual = choose_tiling(choose, target, separated(conv))
    work = tiling_work(usual, target, tail_of(task))

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = sole_convolution(task, general=True)
        assert conv
        tiling = usual.resized(separated(conv), target)
        images = Separated(conv, operands[conv.source], Epilogue.of(task, operands))
        filters, weight = Filters(tiling.conv, tiling.tile), operands[conv.weight]
        if conv.planes:
            weight = StackedWeights(weight.buffer, weight.view, weight)
        if tiling.late_rows:
            late = LateWeights(tiling, filters.panels)
            return Kernel(operands, phases(tiling, images, filters, late), filters.prepare(weight))
        stored = StoredWeights(tiling)
        prepare = (*filters.prepare(weight), stored.prepare(weight))
        return Kernel(operands, phases(tiling, images, filters, stored), prepare)

    return cpu_schedule(usual.name, target, layouts, work, lower)


def _applies(task: Task) -> bool:
    conv = sole_convolution(task, general=True)
    if conv is None or conv.groups > 1 or not task.inputs[conv.weight].constant:
        return False
    if task.tensors[conv.source].dtype != FLOAT32:
        return False
    if conv.planes and conv.planes.taps > 1 and conv.channels % LINE:  # a vector of channels must lie in one plane
        return False
    axes = (conv.rows, conv.columns)
    if conv.planes and any(axis.stride > 1 for axis in axes):  # it measures slower than `direct`
        return False
    if any(not can_separate(axis) or axis.stride > axis.taps or folded_taps(axis) >= MOST_PRODUCTS for axis in axes):
        return False
    return any(folded_taps(axis) > 1 and axis.result > axis.dilation for axis in axes)


SPACE = Space("winograd", 1, _applies, _make, rounds_more=True)
