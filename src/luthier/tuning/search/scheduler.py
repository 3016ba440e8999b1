"""Which task gets the next batch, and when a task has had enough."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, prod

from luthier.compiler.select.narrow import multiplies_bytes
from luthier.target.extensions import BYTES, peak_gain, uses_of
from luthier.tuning.search.history import TaskHistory

_RECENT_TRIALS = 32
_PATIENCE = 200  # trials without gain
_PATIENCE_AT_ROOFLINE = 40
_ROOFLINE = 0.93
_LEAST_HEADROOM, _MOST_HEADROOM = 0.1, 0.4  # far below the roofline, the cause is seldom the schedule
_WINOGRAD_SAVING = 5  # in multiplications
_CALLS_PER_TRIAL = 8
_REFERENCE_CALLS = 40  # take as long as the plain loops that a task's candidates are checked against
_FIRST_LOOK_BUILDS = 2  # the default, and those loops
_TRIALS_PER_LOOK = 10  # that share the cost of a task's first trial
_FAILURES_IF_NONE_WORKS = 6
_FAILURES_IN_A_ROW = 16


@dataclass(frozen=True)
class Roofline:
    flops: float  # a second
    weight_bytes: float  # a second; infinite where the weights stay in cache
    features: frozenset[str]  # of the target. With its extensions, a kernel may pass `flops`

    @staticmethod
    def of(
        peak: tuple[float, float] | None,
        cold: bool,
        histories: Iterable[TaskHistory],
        features: frozenset[str],
    ) -> "Roofline":
        """Return the roofline, raised to the fastest kernel's rate, since a peak from a busy machine is too low."""
        flops, bandwidth = peak or (inf, inf)
        reached = (
            _least_flops(history, features) / best.score.seconds for history in histories if (best := history.best())
        )
        return Roofline(max((flops, *reached)), bandwidth if cold else inf, features)

    def share(self, history: TaskHistory) -> float:
        """Return the share of the task's best time that no schedule could save."""
        best = history.best()
        if best is None:
            return 0.0
        weights = sum(prod(operand.shape) * operand.dtype.bytes for operand in history.task.inputs if operand.constant)
        if uses_of(self.features) - {BYTES} and not multiplies_bytes(history.task):
            weights //= 2
        # A look-up in a table reads little of it.
        streamed = min(weights, 2 * history.task.flops)
        return max(_least_flops(history, self.features) / self.flops, streamed / self.weight_bytes) / best.score.seconds


def _least_flops(history: TaskHistory, features: frozenset[str]) -> float:
    """Return the number of float32 operations that take as long as the task must."""
    uses = {BYTES} if multiplies_bytes(history.task) else uses_of(features) - {BYTES}
    gain = max((peak_gain(features, use) for use in uses), default=1)
    saving = _WINOGRAD_SAVING if any(space.rounds_more for space in history.spaces) else 1
    return history.task.flops / saving / gain


def trial_seconds(history: TaskHistory) -> float:
    """Return roughly how long one more trial takes."""
    best = history.best()
    return history.build_seconds + (_CALLS_PER_TRIAL * best.score.seconds if best else 0.0)


def first_look_seconds(history: TaskHistory) -> float:
    """Return roughly how long a task's first trial takes."""
    return _FIRST_LOOK_BUILDS * history.build_seconds + (_REFERENCE_CALLS + _CALLS_PER_TRIAL) * history.estimate


def priority(history: TaskHistory, seconds_in_model: float, roofline: Roofline, twins_trials: int) -> float:
    """Return the model's time that is likely to be saved by each second spent on this task."""
    headroom: float = min(_MOST_HEADROOM, max(_LEAST_HEADROOM, 1 - roofline.share(history)))
    # Returns diminish with every trial, and faster while none brings a gain.
    expected: float = (
        0.25 * headroom / (len(history.tried) + twins_trials + 5) * 0.5 ** (history.trials_without_gain / 100)
    )
    observed = history.recent_gain(_RECENT_TRIALS) / _RECENT_TRIALS
    seconds = trial_seconds(history)
    if not history.tried:
        seconds += _CALLS_PER_TRIAL * history.estimate + first_look_seconds(history) / _TRIALS_PER_LOOK
    return seconds_in_model * (expected + min(observed, expected)) / seconds


def keeps_failing(history: TaskHistory) -> bool:
    return history.failures_in_a_row >= (_FAILURES_IN_A_ROW if history.measured else _FAILURES_IF_NONE_WORKS)


def reason_to_stop(history: TaskHistory, early_stopping: int | None, roofline: Roofline) -> str | None:
    if keeps_failing(history):
        return "its candidates keep failing"
    idle = history.trials_without_gain
    if early_stopping is None and idle >= _PATIENCE_AT_ROOFLINE and roofline.share(history) >= _ROOFLINE:
        return "it runs at the device's peak"
    if 0 < (_PATIENCE if early_stopping is None else early_stopping) <= idle:
        return f"no gain in {idle} trials"
    return None
