"""`xgb`: evolves candidates against the cost model, measures the most promising, and ends with coordinate descent."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from math import inf, log
from random import Random

import numpy as np

from luthier.schedules.space import Candidate, Instance
from luthier.tuning.search.cost_model import CostModel
from luthier.tuning.search.history import TaskHistory
from luthier.tuning.search.similar_tasks import without_layouts
from luthier.tuning.search.tuners.interface import Query, Tuner
from luthier.tuning.search.tuners.moves import cross, mutate, neighbours, sample
from luthier.tuning.search.tuners.posterior import Posterior
from luthier.tuning.search.tuners.restarts import restart

_SAMPLES = 16
_CHILDREN = 56  # in each of two generations
_CROSSES = 16
_PARENTS = 8
_CLOSE = 1.15
_GUESSES = 12
_TRIALS_BEFORE_RESTARTS, _RESTARTS = 16, 3  # of which a batch takes the first that is new
_MOST_WEIGHED = 200  # of a task's fastest trials


class LearnedTuner(Tuner):
    def __init__(self, random: Random, histories: Sequence[TaskHistory]) -> None:
        super().__init__(random, histories)
        self._model = CostModel(histories, random.getrandbits(31))
        # Good candidates that there was no room for, so that evolution goes on from batch to batch.
        self._survivors: dict[tuple[object, ...], list[Instance]] = {}

    def suggest(self, query: Query) -> Iterator[Instance | None]:
        self._model.update()
        ranker = _Ranker(self._model, self._posterior(query.history), query)
        nearby = ranker.ranked(neighbours(self._centre(query), query.history.target))
        # A share always goes to single steps from the best: only they show the effect of a knob that the model ignores.
        steps = query.count if query.finishing else query.count // 5
        yield from ranker.ranked(query.borrowed)[:1]
        if len(query.measured) >= _TRIALS_BEFORE_RESTARTS and not query.finishing:
            restarts = (restart(query.starts[0], self.random) for _ in range(_RESTARTS))
            yield from islice(query.history.untried(restarts), 1)
        yield from nearby[:steps]
        yield from self._evolve(query, ranker, nearby[steps:])

    def _centre(self, query: Query) -> Instance:
        """Return the best so far, or now and then that of a space that is close behind and may yet overtake it."""
        times = {entry.instance: entry.score.seconds for entry in query.measured}
        limit = _CLOSE * times.get(query.starts[0], 0.0)
        close = [start for start in query.starts[1:] if times.get(start, inf) < limit]
        is_their_turn = close and not query.finishing and self.random.random() < 0.4
        return self.random.choice(close) if is_their_turn else query.starts[0]

    def _evolve(self, query: Query, ranker: "_Ranker", nearby: Sequence[Instance]) -> list[Instance]:
        target, random = query.history.target, self.random
        key = (query.history.task, query.starts[0].schedule.layouts)
        elite = [*query.starts, *query.borrowed, *(entry.instance for entry in query.measured[:_PARENTS])]
        drawn = [sample(random.choice(query.starts), target, random) for _ in range(_SAMPLES)]
        children = [mutate(random.choice(elite), target, random) for _ in range(_CHILDREN)]
        children += self._crosses(elite, query)
        first = ranker.ranked(chain(nearby, query.borrowed, self._survivors.get(key, ()), drawn, children))
        parents = first[: 2 * _PARENTS] or elite
        children = [mutate(random.choice(parents), target, random) for _ in range(_CHILDREN)]
        ranked = ranker.ranked(chain(first, children))
        self._survivors[key] = ranked[: 4 * _PARENTS]
        return ranked

    def _crosses(self, elite: Sequence[Instance], query: Query) -> Iterator[Instance | None]:
        """Yield crossovers of good schedules: changes that each did well alone mostly do well together."""
        for _ in range(_CROSSES):
            first, second = self.random.choice(elite[:4]), self.random.choice(elite)
            if first is not second and first.candidate.space == second.candidate.space:
                yield cross(first, second, query.history.target, self.random)

    def _posterior(self, history: TaskHistory) -> Posterior:
        measured = history.measured[:_MOST_WEIGHED]
        instances = [entry.instance for entry in measured]
        predictions = self._model.predict(history, instances)
        errors = [log(entry.score.seconds) - predicted for entry, predicted in zip(measured, predictions, strict=True)]
        return Posterior(instances, errors, self.random.getrandbits(31))


class _Ranker:
    """Ranks the candidates of one query."""

    def __init__(self, model: CostModel, posterior: Posterior, query: Query) -> None:
        self._model, self._posterior, self._query = model, posterior, query
        self._predictions: dict[Candidate, float] = {}

    def ranked(self, instances: Iterable[Instance | None]) -> list[Instance]:
        """Return the best under each of several sampled errors, then the second best under each, and so on."""
        history, losers, predictions = self._query.history, self._query.losers, self._predictions
        pool = [
            instance for instance in history.untried(instances) if without_layouts(instance.candidate) not in losers
        ]
        new = [instance for instance in pool if instance.candidate not in predictions]
        predictions.update(
            zip((instance.candidate for instance in new), self._model.predict(history, new), strict=True)
        )
        expected = np.array([predictions[instance.candidate] for instance in pool])
        places = (expected[:, None] + self._posterior.draw(pool, _GUESSES)).argsort(axis=0)
        return [pool[place] for place in dict.fromkeys(places.ravel().tolist())]
