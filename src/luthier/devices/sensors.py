"""How hot a device is, from the kernel's thermal zones and from Android's thermal service."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from luthier.target.processors import Read

_ZONES = tuple(f"/sys/class/thermal/thermal_zone{number}" for number in range(128))
# Phones also list batteries, modems and even voltages as zones.
_PROCESSOR_ZONE = re.compile("cpu|core|cluster|big|little|tsens|pkg|soc[-_]therm|bcm", re.IGNORECASE)
_TRIPS = range(4)
# Degrees Celsius.
_USUAL_LIMIT, _LOWEST_LIMIT, _IMPLAUSIBLE = 80.0, 50.0, 150.0

# Android's statuses. A phone on a charger may stay at 1, "light", for good.
_THROTTLING = {2: "moderate", 3: "severe", 4: "critical", 5: "emergency", 6: "shutdown"}
_CPU, _GPU = "0", "1"  # its types of sensor
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_STATUS = re.compile(r"^Thermal Status: ([0-9])", re.MULTILINE)
# The cached temperatures before these may be hours old.
_CURRENT = re.compile(r"^Current temperatures from HAL:\s*?\n((?:[ \t].*\n?)*)", re.MULTILINE)
_SENSOR = re.compile(rf"mValue=({_NUMBER}), mType=(-?[0-9]+), mName=(.*), mStatus=([0-9])")
_THRESHOLDS = re.compile(r"mName=(.*), mHotThrottlingThresholds=\[(.*?)\]")


@dataclass(frozen=True)
class Heat:
    excess: float  # of the processor that is furthest over its limit; negative if none is
    degrees: float  # of that one
    throttling: str | None  # Android's word for it, if it is more than light


class Sensors:
    """Reads a device's temperatures. `report` returns what `dumpsys thermalservice` prints, or nothing."""

    def __init__(self, read: Read, report: Callable[[], str]) -> None:
        self._read, self._report = read, report
        self._limits: dict[str, float] | None = None  # by zone

    def read(self) -> Heat:
        report = self._report()
        sensors = _SENSOR.findall("".join(_CURRENT.findall(report)))
        # Many phones keep the zones from the shell.
        readings = self._zones() or _service_readings(report, sensors)
        pairs = ((degrees - limit, degrees) for degrees, limit in readings)
        # The overall status follows the skin alone.
        statuses = [*_STATUS.findall(report), *(status for _, kind, _, status in sensors if kind in (_CPU, _GPU))]
        return Heat(*max(pairs, default=(-_USUAL_LIMIT, 0.0)), _THROTTLING.get(max(map(int, statuses), default=0)))

    def _zones(self) -> list[tuple[float, float]]:
        """Return the temperature and limit of each processor's zone that can be read."""
        if self._limits is None:
            kinds = self._read([f"{zone}/type" for zone in _ZONES])
            zones = [zone for zone, kind in zip(_ZONES, kinds, strict=True) if _PROCESSOR_ZONE.search(kind)]
            self._limits = {zone: self._limit(zone) for zone in zones}
        found = map(_degrees, self._read([f"{zone}/temp" for zone in self._limits]) if self._limits else ())
        return [(degrees, limit) for degrees, limit in zip(found, self._limits.values(), strict=True) if degrees]

    def _limit(self, zone: str) -> float:
        """Return the temperature at which the kernel starts to slow the cores."""
        texts = iter(self._read([f"{zone}/trip_point_{trip}_{part}" for trip in _TRIPS for part in ("type", "temp")]))
        return _lowest(_degrees(text) for kind, text in zip(texts, texts, strict=True) if kind.strip() == "passive")


def _service_readings(report: str, sensors: Iterable[tuple[str, ...]]) -> list[tuple[float, float]]:
    """Return the temperature and limit of each processor. A sensor's thresholds are listed by status, from 0."""
    limits = {
        name: _lowest(map(float, re.findall(_NUMBER, " ".join(listed.split(",")[min(_THROTTLING) :]))))
        for name, listed in _THRESHOLDS.findall(report)
    }
    return [
        (float(degrees), limits.get(name, _USUAL_LIMIT))
        for degrees, kind, name, _ in sensors
        if kind == _CPU and float(degrees) < _IMPLAUSIBLE
    ]


def _lowest(limits: Iterable[float]) -> float:
    return min((limit for limit in limits if limit >= _LOWEST_LIMIT), default=_USUAL_LIMIT)


def _degrees(text: str) -> float:
    """Return a zone's degrees, or 0 for nonsense. Most count thousandths, and older ones tenths or whole degrees."""
    value = int(text) if re.fullmatch(r"[0-9]{1,9}\s*", text) else 0
    degrees = value / 1000 if value >= 10_000 else value / 10 if value >= _IMPLAUSIBLE else value
    return degrees if degrees < _IMPLAUSIBLE else 0.0
