"""`xgb`: evolves candidates against the cost model, measures the most promising, and ends with coordinate descent."""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import inf
from random import Random

from luthier.schedules.space import Candidate, Instance
from luthier.tuning.cost_model import CostModel
from luthier.tuning.history import TaskHistory
from luthier.tuning.relatives import without_layouts
from luthier.tuning.tuners.interface import Request, Tuner, untried
from luthier.tuning.tuners.moves import cross, mutate, neighbours, sample

_SAMPLES = 24
_CHILDREN = 64  # in each of two generations
_CROSSES = 24
_PARENTS = 8
_CLOSE = 1.15
# Noise on the logarithm of a prediction, so that near ties all get their chance. It shrinks as a task is measured.
_FIRST_DOUBT, _LEAST_DOUBT = 0.05, 0.015


class LearnedTuner(Tuner):
    def __init__(self, random: Random, histories: Sequence[TaskHistory]) -> None:
        super().__init__(random, histories)
        self._model = CostModel(histories, random.getrandbits(31))
        # Good candidates that there was no room for, so that evolution goes on from batch to batch.
        self._survivors: dict[tuple[object, ...], list[Instance]] = {}

    def suggest(self, request: Request) -> Iterator[Instance | None]:
        self._model.update()
        nearby = self._ranked(neighbours(self._centre(request), request.history.target), request, {})
        # A share always goes to single steps from the best: only they show the effect of a knob that the model ignores.
        steps = request.count if request.finishing else request.count // 4
        yield from self._ranked(iter(request.borrowed), request, {})[:1]
        yield from nearby[:steps]
        yield from self._evolve(request, nearby[steps:])

    def _centre(self, request: Request) -> Instance:
        """The best so far, or now and then that of a space that is close behind and may yet overtake it."""
        times = {each.instance: each.score.seconds for each in request.measured}
        limit = _CLOSE * times.get(request.starts[0], 0.0)
        close = [start for start in request.starts[1:] if times.get(start, inf) < limit]
        is_their_turn = close and not request.finishing and self.random.random() < 0.4
        return self.random.choice(close) if is_their_turn else request.starts[0]

    def _evolve(self, request: Request, nearby: Sequence[Instance]) -> list[Instance]:
        target, random = request.history.target, self.random
        key = (request.history.task, request.starts[0].schedule.layouts)
        elite = [*request.starts, *request.borrowed, *(each.instance for each in request.measured[:_PARENTS])]
        drawn = [sample(random.choice(request.starts), target, random) for _ in range(_SAMPLES)]
        children = [mutate(random.choice(elite), target, random) for _ in range(_CHILDREN)]
        children += self._crosses(elite, request)
        predictions: dict[Candidate, float] = {}
        first = self._ranked(
            chain(nearby, request.borrowed, self._survivors.get(key, ()), drawn, children), request, predictions
        )
        parents = first[: 2 * _PARENTS] or elite
        children = [mutate(random.choice(parents), target, random) for _ in range(_CHILDREN)]
        ranked = self._ranked(chain(first, children), request, predictions)
        self._survivors[key] = ranked[: 4 * _PARENTS]
        return ranked

    def _crosses(self, elite: Sequence[Instance], request: Request) -> Iterator[Instance | None]:
        """Changes that each did well alone mostly do well together."""
        for _ in range(_CROSSES):
            first, second = self.random.choice(elite[:4]), self.random.choice(elite)
            if first is not second and first.candidate.space == second.candidate.space:
                yield cross(first, second, request.history.target, self.random)

    def _ranked(
        self, instances: Iterator[Instance | None], request: Request, predictions: dict[Candidate, float]
    ) -> list[Instance]:
        pool = [
            each
            for each in untried(instances, request.history)
            if without_layouts(each.candidate) not in request.losers
        ]
        new = [instance for instance in pool if instance.candidate not in predictions]
        doubt = max(_LEAST_DOUBT, _FIRST_DOUBT / (1 + len(request.history.measured) / 16))
        for instance, predicted in zip(new, self._model.predict(request.history, new), strict=True):
            predictions[instance.candidate] = predicted + self.random.gauss(0, doubt)
        return sorted(pool, key=lambda instance: predictions[instance.candidate])
