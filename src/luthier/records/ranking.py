"""Puts one task's trials on one time scale.

A machine's speed drifts, so only ratios within a batch mean anything. Each time is taken to be the schedule's own
time multiplied by its batch's drift. Schedules that ran in several batches, as incumbents do, tie the batches together.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import exp, log

import numpy as np

from luthier.records.entries import LEAST_MEASURE, MOST_MEASURE, Setting, Trial

# Relative errors: of a batch however many samples it has, and of a sample when there are too few to tell.
_BATCH_ERROR = 0.012
_LONE_SAMPLE_ERROR = 0.1
_LEAST_ERROR = 1e-5  # whatever a record claims: beside a greater weight, the belief below is lost in rounding
# A faint belief that there is no drift. It settles the scale of batches that nothing ties together.
_NO_DRIFT_WEIGHT = 1e-2
# A schedule that ever did one of these is never used. One that ran out of time may just have been disturbed.
FATAL_FAILURES = ("crashed", "wrong_result")
# A default that did one of these is not used either, though it has no time to lose.
BARRING_FAILURES = (*FATAL_FAILURES, "invalid", "device_build_failed")

# For each schedule in a batch, the logarithm of its time and the weight of that observation.
_Batch = Mapping[Setting, tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Score:
    seconds: float
    error: float  # relative
    batches: int

    @property
    def cautious_seconds(self) -> float:
        """The time that it can be trusted to reach. Among many schedules, some are fastest by luck alone."""
        return self.seconds * (1 + 1.5 * self.error)

    def trusted_seconds(self, is_default: bool) -> float:
        """Return the time to rank by. It favours a default, which is kept unless it is beaten beyond noise."""
        return self.seconds if is_default else self.cautious_seconds


def typical(samples: Sequence[float]) -> float:
    """Return the mean of the faster half. A disturbance only ever adds time, and the very fastest is partly luck."""
    faster = sorted(samples)[: (len(samples) + 1) // 2]
    return sum(faster) / len(faster)


def _observe(samples: Sequence[float], beside: Sequence[float] = ()) -> tuple[float, float]:
    """Return the logarithm of the time, and its weight. `beside` are the incumbent's samples of the same rounds."""
    count, seconds = len(samples), typical(samples)
    if count < len(beside):
        # It was dropped early, and so missed any disturbance that came later.
        seconds = max(seconds, typical(beside) * min(samples) / min(beside[:count]))
    spread = log(sorted(samples)[count // 2] / min(samples)) if count > 3 else _LONE_SAMPLE_ERROR
    return log(seconds), 1 / (_BATCH_ERROR**2 + min(spread, 1.0) ** 2 / count)


def rank(trials: Iterable[Trial]) -> dict[Setting, Score]:
    """Return the schedules that work, fastest first. The order of the trials does not matter."""
    by_name: dict[str, dict[Setting, tuple[float, float]]] = {}
    condemned = set()
    for trial in trials:
        if trial.failure in FATAL_FAILURES:
            condemned.add(trial.setting)
        if trial.samples:
            batch = by_name.setdefault(trial.batch, {})
            if trial.incumbent and trial.incumbent.setting not in batch:
                batch[trial.incumbent.setting] = _observe(trial.incumbent.samples)
            value, weight = _observe(trial.samples, trial.incumbent.samples if trial.incumbent else ())
            batch[trial.setting] = (value, max(trial.error, _LEAST_ERROR) ** -2 if trial.error else weight)
    if not by_name:
        return {}
    batches = [dict(sorted(by_name[name].items(), key=lambda item: item[1])) for name in sorted(by_name)]
    drifts = _drifts(batches)
    quiet = sorted(drifts)[len(drifts) // 4]  # times are given for a machine that is not being disturbed
    sums: dict[Setting, tuple[float, float, int]] = {}
    for batch, drift in zip(batches, drifts, strict=True):
        for setting, (value, weight) in batch.items():
            total, weights, count = sums.get(setting, (0.0, 0.0, 0))
            sums[setting] = (total + weight * (value - drift + quiet), weights + weight, count + 1)
    scores = [
        (setting, Score(_seconds(total / weights), weights**-0.5, count))
        for setting, (total, weights, count) in sums.items()
        if setting not in condemned
    ]
    return dict(sorted(scores, key=lambda item: item[1].seconds))


def _seconds(logarithm: float) -> float:
    """Return the time, within what a record can hold even after a chain of wild ratios."""
    return min(max(exp(min(logarithm, log(MOST_MEASURE))), LEAST_MEASURE), MOST_MEASURE)


def _drifts(batches: Sequence[_Batch]) -> list[float]:
    """Return each batch's drift, by weighted least squares over the schedules that recur."""
    seen: set[Setting] = set()
    numbers: dict[Setting, int] = {}
    for batch in batches:
        for setting in batch:
            if setting in seen:
                numbers.setdefault(setting, len(numbers))
        seen.update(batch)
    ties = [[(numbers[setting], *batch[setting]) for setting in batch if setting in numbers] for batch in batches]
    totals = [_NO_DRIFT_WEIGHT + sum(weight for _, _, weight in tie) for tie in ties]
    matrix, right = np.zeros((len(numbers), len(numbers))), np.zeros(len(numbers))
    for tie, total in zip(ties, totals, strict=True):
        mean = sum(value * weight for _, value, weight in tie) / total
        for row, value, weight in tie:
            right[row] += weight * (value - mean)
            matrix[row, row] += weight
            for column, _, other in tie:
                matrix[row, column] -= weight * other / total
    own = np.linalg.solve(matrix, right).tolist() if numbers else []
    return [
        sum(weight * (value - own[row]) for row, value, weight in tie) / total
        for tie, total in zip(ties, totals, strict=True)
    ]
