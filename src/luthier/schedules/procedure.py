"""Tasks that are written as loops already, and so have one schedule."""

from math import prod

from luthier.graph.layouts import CHANNELS_LAST, PLAIN, canonical, head_layouts
from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import PROCEDURES, Procedure
from luthier.graph.tasks import Task
from luthier.ir.types import BY_NAME, FLOAT32
from luthier.schedules.estimate import Work
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.hardware import Target

_CYCLES_PER_ELEMENT = 4
_THREADS = 64  # in a GPU's work-group


def _as_bits(operand: Operand) -> Operand:
    """Return an operand of floats that a GPU may lack as one of integers, which are as good to move."""
    dtype = operand.buffer.dtype
    if not dtype.is_float or dtype == FLOAT32:
        return operand
    return Operand.of(operand.buffer.name, BY_NAME[f"uint{8 * dtype.bytes}"], operand.view)


def _procedure_of(task: Task) -> Procedure:
    (step,) = task.steps
    return PROCEDURES[step.operator](*(task.tensors[number] for number in step.inputs), **step.attributes)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        (step,), found = task.steps, _procedure_of(task)
        if target.gpu and found.write_on_gpu:
            operands = tuple(map(_as_bits, operands))
            inputs = [operands[number] for number in step.inputs]
            phases = found.write_on_gpu(inputs, operands[-1], min(_THREADS, target.gpu.most_threads))
        else:
            phases = found.write([operands[number] for number in step.inputs], operands[-1])
        return Kernel(operands, phases, has_undo=found.has_undo)

    work = Work(1, _CYCLES_PER_ELEMENT * sum(prod(operand.shape) for operand in task.inputs))
    layouts, (step,) = [PLAIN] * (len(task.inputs) + 1), task.steps
    if step.operator == "write_rows" and not task.inputs[rows := step.inputs[1]].constant and rows != step.inputs[0]:
        layouts[rows] = choose("rows_layout", head_layouts(task.inputs[rows].shape))
    if _procedure_of(task).is_by_pixel and not target.gpu and not task.inputs[image := step.inputs[0]].constant:
        layouts[image], layouts[-1] = (canonical(CHANNELS_LAST, task.tensors[number].shape) for number in (image, -1))
    return Schedule("loops", tuple(layouts), work.seconds(target), lower)


SPACE = Space("procedure", 1, lambda task: task.steps[0].kind == "procedure", _make)
