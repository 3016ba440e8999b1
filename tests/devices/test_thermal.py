"""Noticing throttling, on a made-up device."""

import pytest

from luthier.devices import Outcome
from luthier.devices.thermostat import Thermostat
from tests.devices.batches import batch
from tests.devices.thermal_service import report

ZONE = "/sys/class/thermal/thermal_zone7"


class Heated:
    """Each measurement takes the next of `times`. Each pause takes a degree off, and brings the next report."""

    def __init__(self, times, files=(), reports=("",)):
        self.times, self.files, self.said, self.pauses = list(times), dict(files), [], 0
        self.thermostat = Thermostat(
            lambda paths: [self.files.get(path, "") for path in paths],
            self.pause,
            self.said.append,
            report=lambda: reports[min(self.pauses, len(reports) - 1)],
        )

    def pause(self, seconds):
        self.pauses += 1
        if f"{ZONE}/temp" in self.files:
            self.files[f"{ZONE}/temp"] = str(int(self.files[f"{ZONE}/temp"]) - 1000)

    def batches(self, count):
        def measure(work):
            return [Outcome((self.times.pop(0),))] * len(work.jobs)

        return [self.thermostat.measure(batch("good", "good"), measure)[0].samples[0] for _ in range(count)]


def test_one_slow_batch_is_no_throttling():
    device = Heated([1, 2, 1, 2, 1.2, 1.2])
    assert (device.batches(6), device.said) == ([1, 2, 1, 2, 1.2, 1.2], [])


def test_a_slowed_incumbent_pauses_until_it_recovers_and_the_batch_is_timed_again():
    device = Heated([1, 1.5, 1.6, 1.5, 1.2, 1.05, 1.01])
    assert (device.batches(3), device.pauses) == ([1, 1.5, 1.01], 3)
    assert ["seems throttled" in text for text in device.said] == [True]


def test_a_pause_that_does_not_help_ends_and_is_not_repeated():
    device = Heated([1, *[2] * 42, 3, 3, 3])
    assert (device.batches(6), device.pauses) == ([1, 2, 2, 3, 3, 3], 40)
    assert "did not recover" in device.said[1]


@pytest.mark.parametrize(
    ("files", "pauses"),
    [
        ({"type": "cpu-thermal", "temp": "79000"}, 0),
        ({"type": "cpu-thermal", "temp": "82000"}, 7),
        ({"type": "BIG", "temp": "71000", "trip_point_1_type": "passive\n", "trip_point_1_temp": "70000\n"}, 6),
        ({"type": "cpu0-lowf", "temp": "45000", "trip_point_0_type": "passive", "trip_point_0_temp": "5000"}, 0),
        ({"type": "soc", "temp": "100"}, 0),  # the battery's charge
        ({"type": "cpu", "temp": "-273000"}, 0),
        ({"type": "cpu", "temp": "4294967295"}, 0),
    ],
)
def test_a_processor_s_zone_at_its_limit_pauses_until_it_is_well_below(files, pauses):
    device = Heated([1], {f"{ZONE}/{name}": text for name, text in files.items()})
    device.batches(1)
    assert (device.pauses, len(device.said)) == (pauses, bool(pauses))


@pytest.mark.parametrize(
    ("reports", "pauses", "words"),
    [
        ([report()], 0, None),
        ([report(status=1)], 0, None),
        ([report(status=3), report(status=2), report(status=1)], 2, "reports severe throttling"),
        ([report(status=2).replace("\n", "\r\n"), report()], 1, "reports moderate throttling"),
        (["Thermal Status: 4\nHAL Ready: false\n", report()], 1, "reports critical throttling"),
        ([report(cpu_status=3), report()], 1, "reports severe throttling"),
        ([report(cpu=84.5), report(cpu=77), report(cpu=74.9)], 2, "is at 84 "),
        ([report(cpu=90, limit=95.0)], 0, None),
        ([report(cpu=96, limit=95.0), report(cpu=89, limit=95.0, status=2), report()], 2, "is at 96 "),
        ([report(cpu="NaN")], 0, None),
        ([report(cpu="3.4028235E38")], 0, None),
        (["Can't find service: thermalservice\n"], 0, None),
    ],
)
def test_h7_android_s_thermal_service_is_heeded_where_the_zones_are_closed(reports, pauses, words):
    device = Heated([1], {f"{ZONE}/type": "BIG"}, reports)
    device.batches(1)
    assert (device.pauses, [words in text for text in device.said]) == (pauses, [True] * bool(pauses))


@pytest.mark.parametrize(("first", "pauses"), [(report(cpu=85), 0), (report(status=2), 1)])
def test_h7_beside_open_zones_the_service_tells_only_of_throttling(first, pauses):
    zone = {"type": "cpu", "temp": "85000", "trip_point_0_type": "passive", "trip_point_0_temp": "95000"}
    device = Heated([1], {f"{ZONE}/{name}": text for name, text in zone.items()}, [first, report()])
    device.batches(1)
    assert device.pauses == pauses
