"""Batches: chooses how to time each, has it measured, records it, and says what went wrong."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from queue import SimpleQueue
from typing import Literal

from luthier.compiler.select.recorded import model_coldness
from luthier.devices import Coldness, Timing
from luthier.devices.background import in_background
from luthier.graph.fusion import Partition
from luthier.records import Incumbent, Machine, Trial
from luthier.records.entries import now
from luthier.records.ranking import FATAL_FAILURES, typical
from luthier.schedules.space import Instance, Layouts
from luthier.target import Target
from luthier.tuning.measure.runner import KernelRunner, Result
from luthier.tuning.search.history import Measured, TaskHistory
from luthier.tuning.search.scheduler import keeps_failing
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


@dataclass(frozen=True)
class _PendingBatch:
    """A batch that is under way."""

    history: TaskHistory
    layouts: Layouts
    incumbent: Measured | None
    instances: Sequence[Instance]
    known: int  # how many of those, at the start, were measured before
    then: Callable[[], None]
    started: float = field(default_factory=time.monotonic)


class Batches:
    def __init__(
        self, partition: Partition, target: Target, device: str, runner: KernelRunner, session: Session
    ) -> None:
        self.runner, self.machine, self._session = runner, Machine.of(target, device), session
        cache = session.options.cache
        self.coldness: Coldness = model_coldness(partition, target) if cache == "auto" or target.gpu else cache
        if target.gpu and cache == "flush":
            session.note("--cache flush has no effect on a GPU, whose caches cannot be emptied")
        # A node's name for each of the model's own tasks. Any other task is a conversion.
        self._layers = {group.task: group.name for group in reversed(partition.all_groups)}
        self.deadline = inf  # on the session's clock. A GPU's batch leaves out what it has not started by then
        self._drift_is_noted = self._log_is_shown = False
        self._histories: set[TaskHistory] = set()
        self._pending: dict[Future[list[Result]], _PendingBatch] = {}
        self._finished: SimpleQueue[Future[list[Result]]] = SimpleQueue()

    @property
    def trials_under_way(self) -> int:
        unfinished = (pending for pending in self._pending.values() if pending.history.task in self._layers)
        return sum(len(pending.instances) - pending.known for pending in unfinished)

    def under_way(self, history: TaskHistory) -> int:
        return sum(pending.history is history for pending in self._pending.values())

    def start(
        self,
        history: TaskHistory,
        layouts: Layouts,
        new: Sequence[Instance],
        again: Sequence[Instance] = (),
        thorough: bool = False,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Time new candidates and earlier ones beside the incumbent. Without one, the first candidate stands in.

        Returns when there is room for another batch. `then` is called on this thread, once this one is recorded.
        """
        incumbent = history.incumbent(layouts) or history.best()
        known = {instance.candidate: instance for instance in (*([incumbent.instance] if incumbent else []), *again)}
        pending = _PendingBatch(history, layouts, incumbent, [*known.values(), *new], len(known), then)
        timing = self._timing(history, pending.instances[0], max(1, len(known)), thorough)
        if self.runner.capacity == 1 and not self._pending:
            self._record(pending, self.runner.measure(pending.instances, timing))
            return
        history.tried |= {instance.candidate for instance in new}
        future = in_background(lambda: self.runner.measure(pending.instances, timing))
        self._pending[future] = pending
        future.add_done_callback(self._finished.put)
        while len(self._pending) >= self.runner.capacity or not self._finished.empty():
            self._record_next()

    def record_all(self) -> None:
        while self._pending:
            self._record_next()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record every batch on leaving. After Ctrl-C or a lost device, those that finished are still recorded."""
        try:
            yield
            self.record_all()
        finally:
            self._abandon()

    def _record_next(self) -> None:
        future = self._finished.get()
        results = future.result()
        self._record(self._pending.pop(future), results)

    def _abandon(self) -> None:
        unfinished, self._pending, self._finished = self._pending, {}, SimpleQueue()
        for future, pending in unfinished.items():
            if future.done() and not future.exception():
                self._record(replace(pending, then=lambda: None), future.result())
            else:
                pending.history.tried -= {instance.candidate for instance in pending.instances[pending.known :]}

    def _record(self, pending: _PendingBatch, results: Sequence[Result]) -> None:
        history, instances, incumbent = pending.history, pending.instances, pending.incumbent
        if any(result.lacks_inputs for result in results):
            history.stopped = "no seeded inputs suit it"
            self._session.note(
                f"{self._layer(history)} keeps its default schedule, because no seeded inputs put its indices in range"
            )
            pending.then()
            return
        settings = [history.restorer.add(instance) for instance in instances]
        anchor = Incumbent(settings[0], results[0].samples) if results[0].samples else None
        kind: Literal["trial", "conversion"] = "trial" if history.task in self._layers else "conversion"
        batch, date, trials = secrets.token_hex(6), now(), []
        for number, (setting, result) in enumerate(zip(settings, results, strict=True)):
            retimed = number < pending.known
            if not (result.samples or result.failure):
                history.tried.discard(instances[number].candidate)
                continue
            # The incumbent's time is on the others' lines. A known schedule that ran out of time was disturbed.
            if retimed and result.failure not in FATAL_FAILURES and (number == 0 or result.failure):
                continue
            trials.append(
                Trial(
                    kind,
                    history.task.signature,
                    self.machine,
                    setting,
                    self.coldness,
                    batch,
                    date,
                    result.samples,
                    result.failure,
                    result.message,
                    incumbent=anchor if number else None,
                    retimed=retimed,
                    default=history.is_default(instances[number]),
                    units=history.target.gpu.units if history.target.gpu else 0,
                )
            )
        history.add(trials, pending.layouts)
        self._session.record(trials)
        if history.target.gpu:
            self._learn_pace(pending, results)
            self._show_log(results)
        if incumbent and anchor:
            self._note_drift(typical(anchor.samples) / incumbent.score.seconds)
        if kind == "trial":
            self._note_failures(history, results, is_first=history.trials == len(instances) and incumbent is None)
        pending.then()

    def _learn_pace(self, pending: _PendingBatch, results: Sequence[Result]) -> None:
        """Update all tasks' build time on a GPU. A task's first batch is left out: it also computes the reference."""
        self._histories.add(pending.history)
        built = sum(bool(result.samples or result.failure) for result in results[pending.known :])
        if pending.known and built:
            seconds = (time.monotonic() - pending.started) / self.runner.capacity
            untimed = max(0.0, seconds - sum(sum(result.samples) for result in results))
            pace = (pending.history.build_seconds + untimed / built) / 2
            for history in self._histories:
                history.build_seconds = pace

    def _show_log(self, results: Sequence[Result]) -> None:
        for result in results:
            if result.failure == "device_build_failed" and not self._log_is_shown:
                self._log_is_shown = True
                self._session.note(
                    "the GPU's driver could not build a candidate. The records keep every log; this one is:\n"
                    f"{result.message.strip()}"
                )

    def _timing(self, history: TaskHistory, first: Instance, keep: int, thorough: bool) -> Timing:
        options, best = self._session.options, history.best()
        seconds = best.score.seconds if best else max(first.schedule.seconds, 1e-9)
        if best:
            default = max((entry.score.seconds for entry in history.measured if entry.is_default), default=seconds)
            timeout = max(_LEAST_TIMEOUT, _TIMEOUT_FACTOR * default)
        else:
            timeout = max(_FIRST_TIMEOUT, 100 * _TIMEOUT_FACTOR * seconds)
        # Samples are cheap beside a build, unless the kernel is long.
        repeat = max(5 if seconds < 5e-2 else 3, min(_MOST_SAMPLES, int(_TIMING_SECONDS / seconds)))
        return Timing(
            self.machine.threads,
            coldness=self.coldness,
            number=options.number or 0,
            repeat=options.repeat or (3 * repeat if thorough else repeat),
            keep=keep,
            min_repeat_seconds=_SAMPLE_SECONDS if options.min_repeat_ms is None else options.min_repeat_ms / 1e3,
            timeout=options.timeout or timeout,
            drop_ratio=_DROP_RATIO,
            warm_up_seconds=_WARM_UP_SECONDS,
            build_timeout=options.build_timeout or Timing.build_timeout,
            patience=max(0.0, self.deadline - self._session.now()) if history.target.gpu else inf,
        )

    def _note_drift(self, ratio: float) -> None:
        if not self._drift_is_noted and not 1 / _NOTABLE_DRIFT < ratio < _NOTABLE_DRIFT:
            self._drift_is_noted = True
            self._session.note(
                f"the device's speed drifts: a schedule took {ratio:.1f} times its earlier time. "
                "Candidates are ranked against one timed beside them, so this cancels"
            )

    def _layer(self, history: TaskHistory) -> str:
        return f"layer {json.dumps(self._layers[history.task])} ({history.task.summary})"

    def _note_failures(self, history: TaskHistory, results: Sequence[Result], is_first: bool) -> None:
        layer, limit = self._layer(history), self._session.options.timeout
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
