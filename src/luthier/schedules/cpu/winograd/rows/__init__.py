"""Winograd for 1-D convolutions: a long row goes through the cache a band at a time, and a long filter in groups."""

from dataclasses import replace

from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.extents import Undecided
from luthier.ir.index import Index
from luthier.schedules.convolution import accepted_convolution, choose_layouts, sole_convolution
from luthier.schedules.cpu.winograd.filters import Filters
from luthier.schedules.cpu.winograd.rows.loops import RowLoops
from luthier.schedules.cpu.winograd.rows.tiling import algorithms_for, choose_tiling
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.hardware import Target

_SHORTEST_ROW = 24  # results for each phase of the dilation
_MOST_TAPS = 24


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv = accepted_convolution(task)
    layouts = choose_layouts(choose, task, target, conv, conv)
    usual = choose_tiling(choose, target, conv)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        conv = accepted_convolution(task)
        if conv.rows.result != conv.rows.source:  # padding that is there at other sizes
            raise Undecided(Index.of(conv.rows.result))
        filters, weight = Filters(conv, usual.tile), operands[conv.weight]
        loops = RowLoops(replace(usual, conv=conv), operands[conv.source], Epilogue.of(task, operands), filters)
        return Kernel(operands, (loops.convolve(),), (*filters.prepare(weight), loops.transform_weights(weight)))

    return cpu_schedule(usual.name, target, layouts, [usual.work(target, tail_of(task))], lower)


def _applies(task: Task) -> bool:
    conv = sole_convolution(task)
    if conv is None or conv.groups > 1 or conv.may_read_plain:
        return False
    weight, rows, axis = task.inputs[conv.weight], conv.rows, conv.columns
    is_row = rows.source == rows.result == rows.taps == rows.stride == axis.stride == 1
    is_long = axis.result >= _SHORTEST_ROW * axis.dilation
    has_algorithm = axis.taps <= _MOST_TAPS and bool(algorithms_for(axis.taps))
    return weight.constant and is_row and is_long and has_algorithm


SPACE = Space("winograd_rows", 1, _applies, _make, rounds_more=True)
