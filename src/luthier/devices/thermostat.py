"""Notices when a device is throttled, and lets it cool."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from statistics import median

from luthier.devices.jobs import Batch, Outcome
from luthier.devices.sensors import Sensors
from luthier.target.processors import Read

Measure = Callable[[Batch], list[Outcome]]

_COOLING = 5.0  # degrees Celsius
_SLOW, _RECOVERED = 1.25, 1.1  # times the incumbent's earlier time
_SLOW_BATCHES = 2  # in a row, since one may have met another program
# Seconds.
_LOOK_EVERY, _STEP, _LONGEST_PAUSE, _AFTER_VAIN_PAUSE = 2.0, 3.0, 120.0, 600.0


class Thermostat:
    """Pauses measuring while a device is hot or throttled.

    `pause` sleeps, and `say` finishes a sentence that starts with the device's name.
    `between` is called between the steps of a pause. If it raises, the next use goes on with that pause.
    `report` asks Android's thermal service.
    """

    def __init__(
        self,
        read: Read,
        pause: Callable[[float], None],
        say: Callable[[str], None],
        between: Callable[[], object] = tuple,
        report: Callable[[], str] = str,
    ) -> None:
        self._sensors = Sensors(read, report)
        self._pause, self._say, self._between = pause, say, between
        self._has_recovered: Callable[[], bool] = bool
        self._steps_left = 0  # of the pause under way
        self._earlier: dict[Hashable, float] = {}  # each incumbent's first time
        self._slow_batches = 0
        self._next_look = self._next_pause = 0.0

    def measure(self, batch: Batch, measure: Measure) -> list[Outcome]:
        """Return the batch's outcomes, measured again after a pause if it ran throttled."""
        self.cool()
        outcomes = measure(batch)
        ratio = self._slowdown(batch, outcomes)
        self._slow_batches = self._slow_batches + 1 if ratio > _SLOW else 0
        if self._slow_batches < _SLOW_BATCHES or time.monotonic() < self._next_pause:
            return outcomes
        self._slow_batches = 0
        self._say("seems throttled, since known kernels have slowed down; pausing until they recover")
        alone = replace(batch, jobs=batch.jobs[:1])
        return measure(batch) if self._wait(lambda: self._slowdown(alone, measure(alone)) < _RECOVERED) else outcomes

    def cool(self) -> None:
        """Pause if a processor is at its limit, or Android says that it throttles."""
        if self._steps_left:
            self._rest()
        if time.monotonic() < max(self._next_look, self._next_pause):
            return
        self._next_look = time.monotonic() + _LOOK_EVERY
        heat = self._sensors.read()
        if heat.excess >= 0:
            self._say(f"is at {heat.degrees:.0f} \N{DEGREE SIGN}C, where it throttles; pausing until it cools")
            self._wait(lambda: (now := self._sensors.read()).excess <= -_COOLING and not now.throttling)
        elif heat.throttling:
            self._say(f"reports {heat.throttling} throttling; pausing until it cools")
            self._wait(lambda: not self._sensors.read().throttling)

    def _wait(self, has_recovered: Callable[[], bool]) -> bool:
        self._has_recovered, self._steps_left = has_recovered, int(_LONGEST_PAUSE / _STEP)
        return self._rest()

    def _rest(self) -> bool:
        while self._steps_left:
            self._pause(_STEP)
            if self._has_recovered():
                self._steps_left = 0
                return True
            self._steps_left -= 1
            if self._steps_left:
                self._between()
        self._say(
            f"did not recover in {_LONGEST_PAUSE:g} s; going on, with each candidate ranked against one beside it"
        )
        self._next_pause = time.monotonic() + _AFTER_VAIN_PAUSE
        self._earlier.clear()
        return False

    def _slowdown(self, batch: Batch, outcomes: Sequence[Outcome]) -> float:
        if not outcomes or not outcomes[0].samples:
            return 1.0
        seconds, timing = median(outcomes[0].samples), batch.timing
        key = (batch.problem.key, *(call.symbol for call in batch.jobs[0].timed), timing.threads, timing.coldness)
        return seconds / self._earlier.setdefault(key, seconds) if seconds else 1.0
