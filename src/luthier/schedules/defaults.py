"""Finds the schedules with the lowest analytic estimate, without building or measuring anything."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby

from luthier.graph.tasks import Task
from luthier.schedules.catalogue import spaces_for
from luthier.schedules.space import (
    Answer,
    Candidate,
    Instance,
    Layouts,
    Rejected,
    Space,
    adapt,
    instantiate,
    is_layout_question,
    layout_answers,
)
from luthier.target.hardware import Target

_FOLLOWED_STARTS = 2


def default_schedules(task: Task, target: Target, allow_winograd: bool = True) -> dict[Layouts, Instance]:
    """Return the schedule with the lowest estimate for each combination of layouts."""
    spaces = spaces_for(task, target, allow_winograd)
    return best_by_layouts(found for space in spaces for found in space_defaults(space, task, target))


def best_by_layouts(instances: Iterable[Instance]) -> dict[Layouts, Instance]:
    best: dict[Layouts, Instance] = {}
    for found in instances:
        rival = best.get(found.schedule.layouts)
        if rival is None or _rank(found) < _rank(rival):
            best[found.schedule.layouts] = found
    return best


def space_defaults(space: Space, task: Task, target: Target) -> Iterator[Instance]:
    """Yield the space's best schedule for each combination of layouts. Each search starts from the last result."""
    previous: dict[str, Answer] = {}
    for layouts in _layout_answers(space, task, target, {}):
        found = descend(space, task, target, previous | layouts)
        if not previous:
            found = from_starts(space, found)
        previous = dict(found.candidate.choices)
        yield found


def _layout_answers(space: Space, task: Task, target: Target, given: dict[str, Answer]) -> Iterator[dict[str, Answer]]:
    # Every space accepts the first option of each question, whatever the layouts.
    questions = instantiate(space, task, target, given, lambda _, options: options[0]).questions
    name = next((name for name in questions if is_layout_question(name) and name not in given), None)
    if name is None:
        yield given
        return
    for option in questions[name]:
        yield from _layout_answers(space, task, target, given | {name: option})


def descend(space: Space, task: Task, target: Target, start: Mapping[str, Answer]) -> Instance:
    """Return a local minimum of the estimate, by coordinate descent from `start` with the layouts fixed."""
    try:
        best = adapt(space, task, target, start)
    except Rejected:
        best = adapt(space, task, target, layout_answers(start.items()))
    while True:
        before = best
        for name in [name for name in best.questions if not is_layout_question(name)]:
            answers = dict(best.candidate.choices)
            for option in best.questions.get(name, ()):
                with suppress(Rejected):
                    if option != answers[name]:
                        best = min(best, adapt(space, task, target, answers | {name: option}), key=_rank)
        if best is before:
            return best


def from_starts(space: Space, best: Instance) -> Instance:
    """Descend from the most promising of the space's starts too. A run of starts with the same knobs is one contest."""
    for _, starts in groupby(space.starts(best.task, best.target), set):
        tried: dict[Candidate, Instance] = {}
        for start in starts:
            with suppress(Rejected):
                instance = adapt(space, best.task, best.target, {**dict(best.candidate.choices), **start})
                tried[instance.candidate] = instance
        for instance in sorted(tried.values(), key=_rank)[:_FOLLOWED_STARTS]:
            best = min(best, descend(space, best.task, best.target, dict(instance.candidate.choices)), key=_rank)
    return best


def _rank(instance: Instance) -> tuple[bool, float]:
    return not instance.schedule.may_be_default, instance.schedule.seconds
