"""Chooses the layouts of a task's operands, most of which follow that of the result."""

from collections.abc import Sequence

from luthier.graph.layouts import FEWEST_HALVED, PLAIN, Layout, arrangement_of, canonical, with_storage
from luthier.graph.tasks import Task, TaskInput
from luthier.ir.types import DType
from luthier.schedules.space import Added, Choose
from luthier.target.hardware import Target


def storage_for(target: Target, dtype: DType, size: int) -> str:
    """Return the 16-bit form that a tensor of so many elements may have, if any. A small one is never rounded."""
    return target.storage(dtype.name) * (size >= FEWEST_HALVED or not dtype.is_float)


def layouts_like_result(task: Task, result: Layout, given: dict[int, Layout]) -> tuple[Layout, ...]:
    """Return the task's layouts. Inputs that are not in `given` take the result's layout, and constants are plain."""

    def like_result(operand: TaskInput) -> Layout:
        layout = canonical(result, operand.shape) if len(operand.shape) == task.output.rank else PLAIN
        is_alike = (operand.dtype, operand.shape) == (task.output.dtype, task.output.shape)
        return layout if is_alike else arrangement_of(layout)

    inputs = (
        PLAIN if operand.constant else given.get(number, like_result(operand))
        for number, operand in enumerate(task.inputs)
    )
    return (*inputs, result)


def choose_like_layouts(choose: Choose, task: Task, target: Target, offered: Sequence[Layout]) -> tuple[Layout, ...]:
    """Choose one of these layouts for all operands. Those as large as the result may be in 16 bits, as it may."""
    storage = storage_for(target, task.output.dtype, task.output.size)
    source = choose("input_layout", with_storage(offered, storage))
    result = choose("output_layout", with_storage([arrangement_of(source)], storage))
    return (*layouts_like_result(task, source, {})[:-1], result)


def choose_plain_layouts(choose: Choose, task: Task, target: Target) -> tuple[Layout, ...]:
    """Choose plain layouts. If the target allows, the first step's input and the result may each be in 16 bits."""
    source = task.steps[0].inputs[0]
    entering, leaving = (target.storage(tensor.dtype.name) for tensor in (task.tensors[source], task.output))
    if not (target.half or entering) or task.inputs[source].constant:
        return (PLAIN,) * (len(task.inputs) + 1)
    given = {source: choose("input_layout", Added(with_storage([PLAIN], entering)))}
    return layouts_like_result(task, choose("output_layout", Added(with_storage([PLAIN], leaving))), given)
