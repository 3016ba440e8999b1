"""Finds a task's hints. They name a bare convolution or product, without what is fused with it here."""

import re
from collections.abc import Iterable, Iterator, Sequence

from luthier.graph.tasks import Task
from luthier.records import Hint, Setting
from luthier.records.signatures import known_task
from luthier.schedules.space import Answer, Instance, other_answers
from luthier.target import Target
from luthier.tuning.search.tuners.moves import changed


class Hints:
    def __init__(self, hints: Iterable[Hint]) -> None:
        self._settings: dict[object, list[Setting]] = {}
        for hint in hints:
            if task := known_task(hint.task):
                self._settings.setdefault(_core(task), []).append(hint.setting)

    def of(self, task: Task) -> list[Setting]:
        return self._settings.get(_core(task), []) if self._settings else []

    def schedules(self, defaults: Sequence[Instance], target: Target) -> Iterator[Instance]:
        """Yield the nearest legal schedule to each hint. `defaults` are those of a task's spaces, the best first."""
        by_space = {default.candidate.space.removeprefix("gpu-"): default for default in defaults}
        for hint in self.of(defaults[0].task):
            # A tile is worth trying even where its algorithm is not offered.
            start = by_space.get(hint.space.removeprefix("gpu-")) or by_space.get("direct") or defaults[0]
            attempts = (changed(start, target, _answers(wish, start)) for wish in _wishes(hint, target))
            if found := next(filter(None, attempts), None):
                yield found


def _wishes(hint: Setting, target: Target) -> list[dict[str, Answer]]:
    """Return the hint in this target's knobs, and then smaller forms, in case it is above the target's limits."""
    whole = dict(hint.choices)
    if not target.gpu:
        return [{name: answer for name, answer in whole.items() if name != "lanes"}]
    if tile := re.fullmatch("([0-9]{1,9})x([0-9]{1,9})", str(whole.get("tile"))):
        whole = {"tiled": True, "rows": int(tile[1]), "vectors": int(tile[2]), "lanes": 4} | whole
    one_thread = {name: answer for name, answer in whole.items() if not name.startswith("threads")}
    return [whole, one_thread, whole | {"vectors": 1}, one_thread | {"vectors": 1}]


def _answers(wish: dict[str, Answer], start: Instance) -> dict[str, Answer]:
    """Return the hint's answers to `start`'s knobs, which the auto-schedulers number by stage. Layouts stay."""
    plain = {question: re.sub("^stage[0-9]+_|[0-9]+$", "", question) for question in start.questions}
    answers = wish | {question: wish[name] for question, name in plain.items() if name in wish}
    return other_answers(answers.items())


def _core(task: Task) -> object:
    """Return the sizes of each anchor. Not shapes: TVM flattens a product's rows, and transposes its weights."""
    return tuple(
        (step.operator, *(task.tensors[number].size for number in (*step.inputs, len(task.inputs) + place)))
        for place, step in enumerate(task.steps)
        if step.kind == "anchor"
    )
