"""Shares results between a model's tasks. Layers repeat with small changes, and so do their best schedules."""

from collections.abc import Iterator, Mapping, Sequence

from luthier.compiler.select.transfer import family, task_distance
from luthier.schedules.space import Candidate, Instance, other_answers
from luthier.tuning.search.history import TaskHistory

_NEAREST = 4
_TWIN_DISTANCE = 0.3  # they differ in fused element-wise work alone
_CLEARLY_SLOWER, _CLEARLY_AHEAD = 1.05, 1.02


class SimilarTasks:
    def __init__(self, histories: Sequence[TaskHistory]) -> None:
        self._nearest: dict[TaskHistory, Mapping[TaskHistory, float]] = {}
        for history in histories:
            others = [
                other for other in histories if other is not history and family(other.task) == family(history.task)
            ]
            distances = {other: task_distance(history.task, other.task) for other in others}
            self._nearest[history] = dict(sorted(distances.items(), key=lambda item: item[1])[:_NEAREST])

    def leaders(self, history: TaskHistory, twins_only: bool = False) -> Iterator[Instance]:
        """Yield the schedules that have beaten the defaults of the nearest tasks."""
        for other in self.twins(history) if twins_only else self._nearest.get(history, ()):
            if (leader := other.best()) and not leader.is_default:
                yield leader.instance

    def twins_ahead(self, history: TaskHistory) -> Iterator[Instance]:
        """Yield the best schedule of each twin that has gained clearly more over its default than this task has."""
        for twin in self.twins(history):
            if twin.speed_up > _CLEARLY_AHEAD * history.speed_up:
                yield twin.measured[0].instance

    def losers(self, history: TaskHistory) -> frozenset[Candidate]:
        """Return the candidates, without their layouts, that were clearly slow on an almost identical task."""
        return frozenset(
            without_layouts(entry.instance.candidate)
            for twin in self.twins(history)
            for entry in twin.measured
            if entry.score.seconds > _CLEARLY_SLOWER * twin.measured[0].score.seconds
        )

    def twins(self, history: TaskHistory) -> list[TaskHistory]:
        return [other for other, distance in self._nearest.get(history, {}).items() if distance < _TWIN_DISTANCE]


def without_layouts(candidate: Candidate) -> Candidate:
    return Candidate(candidate.space, tuple(other_answers(candidate.choices).items()))
