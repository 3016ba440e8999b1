"""Tasks that cost nothing if their layouts are right: views and concatenation. Only the layouts are a choice."""

from functools import lru_cache

from luthier.graph.aliasing import free_layouts
from luthier.graph.layouts import PLAIN, Layout, block_width, canonical, common_layouts, stored_as
from luthier.graph.tasks import Task
from luthier.schedules.lowering import kernel_for_views
from luthier.schedules.space import Choose, Schedule, Space
from luthier.target.hardware import Target


@lru_cache(maxsize=1024)
def _options(task: Task) -> dict[str, tuple[Layout, ...]]:
    if task.steps[0].kind == "concat":
        return _concat_options(task)
    # A conversion is the one view that exists to move data.
    if all(step.kind == "view" for step in task.steps) and task.steps[0].operator != "copy":
        return {" to ".join(pair): pair for pair in free_layouts(task)}
    return {}


def _concat_options(task: Task) -> dict[str, tuple[Layout, ...]]:
    options = {}
    for layout in common_layouts(task.output.shape):
        if not any(operand.shape[1] % block_width(layout) for operand in task.inputs if block_width(layout)):
            parts = (PLAIN if operand.constant else canonical(layout, operand.shape) for operand in task.inputs)
            options[layout] = (*parts, layout)
    return options


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    options = dict(_options(task))
    storage = target.storage(task.output.dtype.name)
    if storage and not any(operand.constant for operand in task.inputs):
        unblocked = {name: layouts for name, layouts in options.items() if not any(map(block_width, layouts))}
        options |= {
            f"{name}:{storage}": tuple(stored_as(layout, storage) for layout in layouts)
            for name, layouts in unblocked.items()
        }
    layouts = options[choose("layout", list(options))]
    # The kernel runs only where the memory plan cannot place the data after all.
    return Schedule("copy", layouts, 0.0, lambda task, operands: kernel_for_views(task, target, operands))


SPACE = Space("placing", 1, lambda task: bool(_options(task)), _make)
