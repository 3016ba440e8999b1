"""Fast and slow cores together, with the real pool on a virtual clock."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from luthier.schedules.estimate import Work
from luthier.target import parse_target
from luthier.toolchain.sources import INCLUDE_FOLDER
from tests.deployment.programs import output_of
from tests.emulation import program

COUNTS = np.array([*range(1, 41), 47, 56, 64, 100, 112, 197, 256, 1000])
# The slowness of each fast core in percent, and how many slow cores there are.
MIXES = {
    "1+1": ([100], 1),
    "2+6": ([100] * 2, 6),
    "4+4": ([100] * 4, 4),
    "6+2": ([100] * 6, 2),
    "1+3+4": ([80, 100, 100, 100], 4),
}


@pytest.fixture(scope="module")
def times(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("uneven"), Path(__file__).with_name("uneven_cores.c")
    output_of([program("gcc"), "-O1", "-Wall", "-Werror", "-I", INCLUDE_FOLDER, source, "-o", "uneven"], folder)

    def of(fast, slow=(), calls=1, counts=COUNTS, item=100_000, is_told=True):
        """By count of items, the nanoseconds of each call."""
        masks = (1 << len(fast) + len(slow)) - 1, is_told * ((1 << len(slow)) - 1)
        command = [folder / "uneven", *map(str, (*masks, item, calls, *slow, *fast))]
        done = subprocess.run(command, input=" ".join(map(str, counts)), capture_output=True, text=True, check=True)
        return np.array([line.split() for line in done.stdout.splitlines()], float).reshape(len(counts), calls)

    return of


@pytest.mark.parametrize("mix", MIXES)
def test_cores_at_a_third_of_the_speed_never_slow_a_call_and_speed_up_long_ones(times, mix):
    fast, slow = MIXES[mix]
    alone, together = times(fast), times(fast, [300] * slow, calls=16)
    assert (together <= alone).all(), COUNTS[(together > alone).any(axis=1)]
    ideal = 1 + slow / 3 / sum(100 / slowness for slowness in fast)
    assert alone[-1, 0] / together[-1, -1] - 1 > 0.7 * (ideal - 1)
    # Stealing alone would not do.
    assert (times(fast, [300] * slow, is_told=False) / alone).max() > 2.9


@pytest.mark.parametrize("slowness", [100, 150, 450, 700, 1200])
@pytest.mark.parametrize("mix", ["1+1", "4+4"])
def test_the_pool_learns_another_speed_from_two_late_calls_at_most(times, mix, slowness):
    fast, slow = MIXES[mix]
    assert (times(fast, [slowness] * slow, calls=12) > times(fast)).sum(axis=1).max() <= 2


def test_slow_cores_of_two_speeds_go_by_the_slower(times):
    assert (times([100] * 2, [200, 700], calls=6)[:, 2:] <= times([100] * 2)).all()


def test_a_call_that_is_shorter_than_a_handover_is_left_to_the_fast_cores(times):
    assert (times([100], [300], calls=20, counts=[64], item=25)[:, 12:] == 64 * 25).all()


def test_trying_a_core_that_is_too_slow_again_costs_little(times):
    (calls,), ((alone,),) = times([100], [900], calls=3000, counts=[6]), times([100], counts=[6])
    assert (calls > alone).sum() > 1 and calls.mean() < 1.002 * alone


@pytest.mark.parametrize("mix", ["1+1", "2+6", "4+4"])
def test_the_estimate_shares_items_as_the_pool_does(times, mix):
    fast, slow = MIXES[mix]
    target = replace(parse_target("aarch64-linux", len(fast) + slow), fast_cores=len(fast))
    rounds = [Work(int(items)).imbalance(target) * items / target.threads for items in COUNTS]
    assert np.allclose(rounds, times(fast, [400] * slow, calls=4)[:, -1] / 100_000, rtol=0.02, atol=1.11)
