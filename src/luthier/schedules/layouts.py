"""Chooses the layouts of a task's operands, most of which follow that of the result."""

from collections.abc import Sequence

from luthier.graph.layouts import FEWEST_HALVED, PLAIN, Layout, arrangement_of, canonical, with_halves
from luthier.graph.tasks import Task, TaskInput
from luthier.schedules.space import Choose
from luthier.target.hardware import Target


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
    half = target.half * (task.output.size >= FEWEST_HALVED)
    source = choose("input_layout", with_halves(offered, half, task.output.dtype))
    result = choose("output_layout", with_halves([arrangement_of(source)], half, task.output.dtype))
    return (*layouts_like_result(task, source, {})[:-1], result)


def choose_plain_layouts(choose: Choose, task: Task, target: Target) -> tuple[Layout, ...]:
    """Choose plain layouts. If the target allows, the first step's input and the result may each be in 16 bits."""
    source = task.steps[0].inputs[0]
    if not target.half or task.inputs[source].constant:
        return (PLAIN,) * (len(task.inputs) + 1)
    given = {source: choose("input_layout", with_halves([PLAIN], target.half, task.inputs[source].dtype))}
    return layouts_like_result(
        task, choose("output_layout", with_halves([PLAIN], target.half, task.output.dtype)), given
    )
