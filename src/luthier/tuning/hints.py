"""Finds a task's hints. They name a bare convolution or product, without what is fused with it here."""

from collections.abc import Iterable

from luthier.graph.tasks import Task
from luthier.records import Hint, Setting
from luthier.records.signatures import known_task


class Hints:
    def __init__(self, hints: Iterable[Hint]) -> None:
        self._settings: dict[object, list[Setting]] = {}
        for hint in hints:
            if task := known_task(hint.task):
                self._settings.setdefault(_core(task), []).append(hint.setting)

    def of(self, task: Task) -> list[Setting]:
        return self._settings.get(_core(task), []) if self._settings else []


def _core(task: Task) -> object:
    """The sizes of each heavy step. TVM flattens a product's rows, and always transposes its weights."""
    return tuple(
        (step.operator, *(task.tensors[number].size for number in (*step.inputs, len(task.inputs) + place)))
        for place, step in enumerate(task.steps)
        if step.kind == "anchor"
    )
