"""Which task gets the next batch, and when a task has had enough."""

from math import sqrt

from luthier.schedules import winograd
from luthier.tuning.history import TaskHistory

_RECENT_TRIALS = 32
_PATIENCE = 200  # trials without gain
_PATIENCE_AT_ROOFLINE = 40
_ROOFLINE = 0.93
_WINOGRAD_SAVING = 4  # in multiplications
_BUILD_SECONDS = 0.07
_CALLS_PER_TRIAL = 8
_FAILURES_IF_NONE_WORKS = 6
_FAILURES_IN_A_ROW = 16


def _share_of_peak(history: TaskHistory, peak_flops: float) -> float:
    best = history.best()
    if best is None or peak_flops <= 0:
        return 0.0
    least_work = history.task.flops / (_WINOGRAD_SAVING if winograd.SPACE in history.spaces else 1)
    return least_work / peak_flops / best.score.seconds


def trial_seconds(history: TaskHistory) -> float:
    """Roughly what one more trial takes."""
    best = history.best()
    return _BUILD_SECONDS + (_CALLS_PER_TRIAL * best.score.seconds if best else 0.0)


def priority(history: TaskHistory, seconds_in_model: float, peak_flops: float) -> float:
    """The model's time that is likely to be saved by each second spent on this task."""
    headroom = max(0.05, 1 - _share_of_peak(history, peak_flops))
    # Returns diminish with every trial, and faster while none brings a gain.
    expected = 0.15 * sqrt(headroom) / (len(history.tried) + 8) * 0.5 ** (history.trials_without_gain / 100)
    observed = history.recent_gain(_RECENT_TRIALS) / _RECENT_TRIALS
    return seconds_in_model * (expected + min(observed, 2 * expected)) / trial_seconds(history)


def keeps_failing(history: TaskHistory) -> bool:
    return history.failures_in_a_row >= (_FAILURES_IN_A_ROW if history.measured else _FAILURES_IF_NONE_WORKS)


def reason_to_stop(history: TaskHistory, early_stopping: int | None, peak_flops: float) -> str | None:
    if keeps_failing(history):
        return "its candidates keep failing"
    idle = history.trials_without_gain
    if early_stopping is None and idle >= _PATIENCE_AT_ROOFLINE and _share_of_peak(history, peak_flops) >= _ROOFLINE:
        return "it runs at the device's peak"
    if 0 < (_PATIENCE if early_stopping is None else early_stopping) <= idle:
        return f"no gain in {idle} trials"
    return None
