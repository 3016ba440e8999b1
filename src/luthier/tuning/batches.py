"""One batch: chooses how to time it, has it measured, records it, and says what went wrong."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from luthier.compiler.recorded import model_coldness
from luthier.devices import Coldness, Timing
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Task
from luthier.records import Incumbent, Machine, Trial
from luthier.records.entries import now
from luthier.records.ranking import FATAL_FAILURES, typical
from luthier.schedules.defaults import Layouts
from luthier.schedules.space import Instance
from luthier.target import Target
from luthier.tuning.history import TaskHistory
from luthier.tuning.runner import Result
from luthier.tuning.scheduler import keeps_failing
from luthier.tuning.session import Session

_SAMPLE_SECONDS = 3e-4
_TIMING_SECONDS = 0.015  # for each candidate that is not dropped
_MOST_SAMPLES = 11
_DROP_RATIO = 1.2
_WARM_UP_SECONDS = 0.005
_FIRST_TIMEOUT = 60.0
_LEAST_TIMEOUT = 1.0  # a busy machine can hold up a call for a good part of this
_TIMEOUT_FACTOR = 10
_NOTABLE_DRIFT = 1.5


class Measurer(Protocol):
    def prepare(self, instances: Sequence[Instance]) -> None: ...

    def measure(self, instances: Sequence[Instance], timing: Timing) -> list[Result]: ...

    def peak(self) -> tuple[float, float]: ...


class Batches:
    """`layers` names a node of each of the model's own tasks. Any other task is a conversion."""

    def __init__(
        self, runner: Measurer, session: Session, machine: Machine, coldness: Coldness, layers: Mapping[Task, str]
    ) -> None:
        self.runner, self.machine, self.coldness = runner, machine, coldness
        self._session, self._layers = session, layers
        self._drift_is_noted = False

    @staticmethod
    def of(partition: Partition, target: Target, device: str, runner: Measurer, session: Session) -> "Batches":
        cache = session.options.cache
        coldness = model_coldness(partition, target) if cache == "auto" else cache
        layers = {group.task: group.name for group in reversed(partition.all_groups)}
        return Batches(runner, session, Machine.of(target, device), coldness, layers)

    def run(
        self,
        history: TaskHistory,
        layouts: Layouts,
        new: Sequence[Instance],
        again: Sequence[Instance] = (),
        thorough: bool = False,
    ) -> None:
        """Times new candidates and earlier ones beside the incumbent. Without one, the first candidate stands in."""
        incumbent = history.incumbent(layouts) or history.best()
        known = {each.candidate: each for each in (*([incumbent.instance] if incumbent else []), *again)}
        instances = [*known.values(), *new]
        results = self.runner.measure(instances, self._timing(history, instances[0], max(1, len(known)), thorough))
        settings = [history.restorer.add(instance) for instance in instances]
        anchor = Incumbent(settings[0], results[0].samples) if results[0].samples else None
        kind: Literal["trial", "conversion"] = "trial" if history.task in self._layers else "conversion"
        batch, date, trials = secrets.token_hex(6), now(), []
        for number, (setting, result) in enumerate(zip(settings, results, strict=True)):
            retimed = number < len(known)
            # The incumbent's time is on the others' lines. A known schedule that ran out of time was disturbed.
            if retimed and result.failure not in FATAL_FAILURES and (number == 0 or result.failure):
                continue
            measured = (result.samples, result.failure, result.message, anchor if number else None, retimed)
            is_default = history.is_default(instances[number])
            trials.append(
                Trial(
                    kind,
                    history.task.signature,
                    self.machine,
                    setting,
                    self.coldness,
                    batch,
                    date,
                    *measured,
                    is_default,
                )
            )
        history.add(trials, layouts)
        self._session.record(trials)
        if incumbent and anchor:
            self._note_drift(typical(anchor.samples) / incumbent.score.seconds)
        if kind == "trial":
            self._note_failures(history, results, is_first=history.trials == len(new) and incumbent is None)

    def _timing(self, history: TaskHistory, first: Instance, keep: int, thorough: bool) -> Timing:
        options, best = self._session.options, history.best()
        seconds = best.score.seconds if best else max(first.schedule.seconds, 1e-9)
        if best:
            default = max((each.score.seconds for each in history.measured if each.is_default), default=seconds)
            timeout = max(_LEAST_TIMEOUT, _TIMEOUT_FACTOR * default)
        else:
            timeout = max(_FIRST_TIMEOUT, 100 * _TIMEOUT_FACTOR * seconds)
        # Samples are cheap beside a build, unless the kernel is long.
        repeat = max(5 if seconds < 5e-2 else 3, min(_MOST_SAMPLES, int(_TIMING_SECONDS / seconds)))
        return Timing(
            self.machine.threads,
            self.coldness,
            options.number or 0,
            options.repeat or (3 * repeat if thorough else repeat),
            _SAMPLE_SECONDS if options.min_repeat_ms is None else options.min_repeat_ms / 1e3,
            options.timeout or timeout,
            _DROP_RATIO,
            keep,
            _WARM_UP_SECONDS,
        )

    def _note_drift(self, ratio: float) -> None:
        if not self._drift_is_noted and not 1 / _NOTABLE_DRIFT < ratio < _NOTABLE_DRIFT:
            self._drift_is_noted = True
            self._session.note(
                f"the device's speed drifts: a schedule took {ratio:.1f} times its earlier time. "
                "Candidates are ranked against one timed beside them, so this cancels"
            )

    def _note_failures(self, history: TaskHistory, results: Sequence[Result], is_first: bool) -> None:
        layer = f"layer {json.dumps(self._layers[history.task])} ({history.task.summary})"
        limit = self._session.options.timeout
        if limit and any(result.failure == "timeout" for result in results) and not history.measured:
            self._session.note(f"{layer} takes longer than --timeout {limit:g}: raise it, or leave it out")
        elif is_first and results[0].failure:
            self._session.note(f"the default schedule of {layer} failed with {_cause(results[0])}")
        if keeps_failing(history):
            kept = "the best schedule so far" if history.measured else "its default schedule"
            self._session.note(
                f"stopped tuning {layer}, which keeps {kept}: {history.failures_in_a_row} candidates in a row failed, "
                f"the last with {_cause(results[-1])}"
            )


def _cause(result: Result) -> str:
    return f"{result.failure}: {result.message}"
