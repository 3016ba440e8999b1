"""The uncertainty about each answer's effect on a task. Sampling it (Thompson sampling) gives a varied batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from luthier.schedules.space import Instance

# On the logarithm of a time: the unforeseen effect of one answer, the error of one trial, and what is left over.
_EFFECT, _NOISE, _REST = 0.025, 0.03, 0.008
_WORST_ERROR = 0.25  # beyond this, a trial says more about a cliff than about each of its answers


class Posterior:
    """A Bayesian linear model of the cost model's errors, with a term for each answer and for each space."""

    def __init__(self, measured: Sequence[Instance], errors: Sequence[float], seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._columns: dict[object, int] = {}
        known = self._indicators(measured)
        labels = np.clip(np.array(errors) - (np.median(errors) if errors else 0), -_WORST_ERROR, _WORST_ERROR)
        precision = known.T @ known / _NOISE**2 + np.eye(known.shape[1]) / _EFFECT**2
        self._mean = np.linalg.solve(precision, known.T @ labels / _NOISE**2)
        self._spread = np.linalg.inv(np.linalg.cholesky(precision)).T

    def draw(self, instances: Sequence[Instance], count: int) -> NDArray[np.float64]:
        """Return errors for these instances, with a column for each of `count` samples from the posterior."""
        indicators, known = self._indicators(instances), len(self._mean)
        effects = self._random.standard_normal((indicators.shape[1], count))
        effects[:known] = self._mean[:, None] + self._spread @ effects[:known]
        effects[known:] *= _EFFECT
        return indicators @ effects + self._random.normal(0, _REST, (len(instances), count))

    def _indicators(self, instances: Sequence[Instance]) -> NDArray[np.float64]:
        columns = self._columns
        rows = [
            [columns.setdefault((space, answer), len(columns)) for answer in (None, *instance.candidate.choices)]
            for instance in instances
            for space in (instance.candidate.space,)
        ]
        matrix = np.zeros((len(rows), len(columns)))
        for number, row in enumerate(rows):
            matrix[number, row] = 1
        return matrix
