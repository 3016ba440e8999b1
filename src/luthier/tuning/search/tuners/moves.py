"""Steps through a schedule space. All keep the layouts, and give None where the space rejects the answers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import inf, log
from random import Random

from luthier.schedules.catalogue import SPACES
from luthier.schedules.space import (
    Answer,
    Instance,
    Pick,
    Rejected,
    instantiate,
    is_layout_question,
    layout_answers,
    other_answers,
)
from luthier.target import Target


def _answered(start: Instance, target: Target, answers: Mapping[str, Answer], pick: Pick) -> Instance | None:
    """Return the schedule of `start`'s task and space with these answers, and those of `pick` for the other knobs."""
    try:
        return instantiate(SPACES[start.candidate.space], start.task, target, answers, pick)
    except Rejected:
        return None


def changed(instance: Instance, target: Target, changes: Mapping[str, Answer]) -> Instance | None:
    """Return the schedule with these answers, and the nearest legal ones to its own elsewhere."""
    answers = {**dict(instance.candidate.choices), **changes}

    def nearest(name: str, options: Sequence[Answer]) -> Answer:
        return min(options, key=lambda option: _difference(option, answers.get(name, "")))

    return _answered(instance, target, answers, nearest)


def _difference(option: Answer, wanted: Answer) -> float:
    """Return the distance between the numbers in two answers, so that "5x2" is near "6x2"."""
    ours, theirs = (re.findall(r"[0-9]{1,18}", str(answer)) for answer in (option, wanted))
    if len(ours) != len(theirs):
        return inf
    return sum(abs(log((int(a) + 0.5) / (int(b) + 0.5))) for a, b in zip(ours, theirs, strict=True))


def sample(start: Instance, target: Target, random: Random) -> Instance | None:
    return _answered(start, target, layout_answers(start.candidate.choices), lambda _, options: random.choice(options))


def knobs(instance: Instance) -> list[str]:
    return [name for name, options in instance.questions.items() if len(options) > 1 and not is_layout_question(name)]


def mutate(instance: Instance, target: Target, random: Random) -> Instance | None:
    """Change up to three answers, most often one, and most often to a near option."""
    names, answers = knobs(instance), dict(instance.candidate.choices)
    changes = {}
    for name in random.sample(names, min(len(names), random.choice((1, 1, 2, 2, 3)))):
        options = instance.questions[name]
        place = options.index(answers[name])
        weights = [0 if other == place else 1 / abs(other - place) for other in range(len(options))]
        (changes[name],) = random.choices(options, weights)
    return changed(instance, target, changes)


def cross(first: Instance, second: Instance, target: Target, random: Random) -> Instance | None:
    theirs = other_answers(second.candidate.choices)
    return changed(first, target, {name: answer for name, answer in theirs.items() if random.random() < 0.5})


def neighbours(instance: Instance, target: Target) -> Iterator[Instance | None]:
    """Yield every change of one answer, the smallest steps first."""
    answers, steps = dict(instance.candidate.choices), []
    for name in knobs(instance):
        options = instance.questions[name]
        place = options.index(answers[name])
        steps += [(abs(other - place), name, option) for other, option in enumerate(options) if other != place]
    for _, name, option in sorted(steps, key=lambda step: step[0]):
        yield changed(instance, target, {name: option})


def enumerate_all(start: Instance, target: Target) -> Iterator[Instance | None]:
    """Yield the whole space, with the last knob changing fastest."""
    places: list[int] = []
    sizes: list[int] = []

    def pick(_: str, options: Sequence[Answer]) -> Answer:
        if len(sizes) == len(places):
            places.append(0)
        sizes.append(len(options))
        return options[places[len(sizes) - 1]]

    while True:
        sizes.clear()
        yield _answered(start, target, layout_answers(start.candidate.choices), pick)
        del places[len(sizes) :]
        while places and places[-1] == sizes[len(places) - 1] - 1:
            places.pop()
        if not places:
            return
        places[-1] += 1
