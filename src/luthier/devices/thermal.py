"""Notices when a device is throttled, and lets it cool."""

import re
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from statistics import median

from luthier.devices.jobs import Batch, Outcome
from luthier.target.processors import Read

Measure = Callable[[Batch], list[Outcome]]

_ZONES = tuple(f"/sys/class/thermal/thermal_zone{number}" for number in range(128))
# Phones also list batteries, modems and even voltages as zones.
_PROCESSOR_ZONE = re.compile("cpu|core|cluster|big|little|tsens|pkg|soc[-_]therm|bcm", re.IGNORECASE)
_TRIPS = range(4)
# Degrees Celsius.
_USUAL_LIMIT, _LOWEST_LIMIT, _IMPLAUSIBLE, _COOLING = 80.0, 50.0, 150.0, 5.0
_SLOW, _RECOVERED = 1.25, 1.1  # times the incumbent's earlier time
_SLOW_BATCHES = 2  # in a row, since one may have met another program
# Seconds.
_LOOK_EVERY, _STEP, _LONGEST_PAUSE, _AFTER_VAIN_PAUSE = 2.0, 3.0, 120.0, 600.0


class Thermostat:
    """`pause` sleeps, and `say` finishes a sentence that starts with the device's name.

    `between` is called between the steps of a pause. If it raises, the next use goes on with that pause.
    """

    def __init__(
        self,
        read: Read,
        pause: Callable[[float], None],
        say: Callable[[str], None],
        between: Callable[[], object] = tuple,
    ) -> None:
        self._read, self._pause, self._say, self._between = read, pause, say, between
        self._has_recovered: Callable[[], bool] = bool
        self._steps_left = 0  # of the pause under way
        self._limits: dict[str, float] | None = None  # by zone
        self._earlier: dict[Hashable, float] = {}  # each incumbent's first time
        self._slow_batches = 0
        self._next_look = self._next_pause = 0.0

    def measure(self, batch: Batch, measure: Measure) -> list[Outcome]:
        """A batch that ran throttled is measured again after the pause."""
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
        """Pauses if a thermal zone is at its limit."""
        if self._steps_left:
            self._rest()
        if time.monotonic() < max(self._next_look, self._next_pause):
            return
        self._next_look = time.monotonic() + _LOOK_EVERY
        excess, degrees = self._hottest()
        if excess >= 0:
            self._say(f"is at {degrees:.0f} \N{DEGREE SIGN}C, where it throttles; pausing until it cools")
            self._wait(lambda: self._hottest()[0] <= -_COOLING)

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

    def _hottest(self) -> tuple[float, float]:
        """By how much a zone is over its limit, and its temperature."""
        if self._limits is None:
            kinds = self._read([f"{zone}/type" for zone in _ZONES])
            zones = [zone for zone, kind in zip(_ZONES, kinds, strict=True) if _PROCESSOR_ZONE.search(kind)]
            self._limits = {zone: self._limit(zone) for zone in zones}
        found = map(_degrees, self._read([f"{zone}/temp" for zone in self._limits]) if self._limits else ())
        pairs = ((degrees - limit, degrees) for degrees, limit in zip(found, self._limits.values(), strict=True))
        return max(pairs, default=(-_USUAL_LIMIT, 0.0))

    def _limit(self, zone: str) -> float:
        """Where the kernel starts to slow the cores."""
        texts = iter(self._read([f"{zone}/trip_point_{trip}_{part}" for trip in _TRIPS for part in ("type", "temp")]))
        trips = (_degrees(degrees) for kind, degrees in zip(texts, texts, strict=True) if kind.strip() == "passive")
        return min((each for each in trips if each >= _LOWEST_LIMIT), default=_USUAL_LIMIT)


def _degrees(text: str) -> float:
    """Most zones count thousandths, and some older ones tenths or whole degrees. 0 for what is no temperature."""
    value = int(text) if re.fullmatch(r"[0-9]{1,9}\s*", text) else 0
    degrees = value / 1000 if value >= 10_000 else value / 10 if value >= _IMPLAUSIBLE else value
    return degrees if degrees < _IMPLAUSIBLE else 0.0
