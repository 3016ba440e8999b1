"""What all parts of one tuning run share: its clock, its counts, its records and its observer."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from luthier.devices import Device
from luthier.errors import UsageError
from luthier.options.tuning import DEFAULT_SECONDS, TuneOptions
from luthier.records import Entry, Trial, append_records, read_records
from luthier.records.entries import now
from luthier.tuning.progress import Observer, Phase, Progress, TaskProgress


class Session:
    """Trials go to the first of `paths`, which is created if need be. The others must exist."""

    def __init__(
        self,
        options: TuneOptions,
        paths: Sequence[Path],
        observer: Observer,
        started: float,
        inputs: Sequence[Mapping[str, Any]] = (),
        real_inputs: int = 0,
    ) -> None:
        if not paths:
            raise UsageError("tuning needs a file for its records", "name one with --records")
        self.options, self.paths = options, paths
        self.earlier = read_records(path for path in paths if path != paths[0] or os.path.exists(path))
        append_records(paths[0], [])
        self.inputs = inputs  # for runs of the whole model, at each of its shapes
        self.real_inputs = real_inputs  # how many of those are the user's. The others are seeded
        self.started, self.deadline = started, started + (options.time or DEFAULT_SECONDS)
        self.trials = 0
        self.search_seconds = 0.0
        self.failures: Counter[str] = Counter()
        self.notes: list[str] = []
        self.place = ""  # follows the target's name in progress, where there are several devices
        self.waited: Callable[[], float] = float  # seconds that the budget does not count
        self.run_limit = 0.0  # seconds for one inference; 0 leaves the agent's own
        self.runs_whole = True  # until the model turns out not to, on its inputs
        self._observer = observer
        self._noting = threading.Lock()

    @property
    def has_real_inputs(self) -> bool:
        return 0 < self.real_inputs == len(self.inputs)

    def now(self) -> float:
        """Return the budget's clock, which stands still during waits for a queue, for cooling or for a lost device."""
        return time.monotonic() - self.waited()

    @property
    def seconds(self) -> float:
        """The whole budget."""
        return self.deadline - self.started

    def latest_date(self) -> datetime:
        """Return a date after every earlier record, even those from a machine whose clock is ahead."""
        latest = max((entry.date for entry in self.earlier.entries), default=now())
        return max(now(), latest + timedelta(microseconds=1))

    def listen_to(self, *devices: Device) -> None:
        before = sum(device.link.waited for device in devices)
        self.waited = lambda: sum(device.link.waited for device in devices) - before
        for device in devices:
            device.link.note = self.event
            if device.hardware.emulated:
                self.note("the device is emulated: answers are checked, but its times say nothing about real hardware")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.event(text)

    def event(self, text: str) -> None:
        """Give a note even if it was given before. Any thread may call this."""
        with self._noting:
            self.notes += [text] * (text not in self.notes)
            self._observer.note(text)

    def record(self, entries: Sequence[Entry]) -> None:
        append_records(self.paths[0], entries)
        new = [entry for entry in entries if isinstance(entry, Trial) and entry.kind == "trial" and not entry.retimed]
        self.trials += len(new)
        self.failures.update(trial.failure for trial in new if trial.failure)
        for trial in new:
            self._observer.trial(trial)

    def report(self, phase: Phase, target: str, tasks: Sequence[TaskProgress] = (), current: int | None = None) -> None:
        left = max(0.0, self.deadline - self.now())
        self._observer.progress(
            Progress(phase, target + self.place, left, self.trials, dict(self.failures), tuple(tasks), current)
        )
