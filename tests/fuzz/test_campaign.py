"""The harness must see each kind of fault."""

import os
import signal

import pytest

from luthier.errors import LuthierError, UsageError
from tests.fuzz.campaign import SPARE_BYTES, run_campaign


def fail(error):
    raise error


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("act", "kind"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: fail(LuthierError("ours")), "LuthierError"),
        (lambda: bytearray(2 * SPARE_BYTES), "MemoryError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "the process ended with status -9"),
        (spin, "Overrun"),
    ],
)
def test_a_fault_is_found_and_costs_only_its_case(act, kind):
    findings = run_campaign(lambda random: random.random(), lambda case: case < 0.5 and act(), 0, 6, cpu_seconds=0.1)
    assert findings.outcomes.keys() == {"accepted", "fault"}
    assert findings.outcomes.total() == 6
    assert all(each.startswith(kind) for each in findings.faults)


def test_a_refusal_is_no_fault():
    assert run_campaign(lambda random: 0, lambda case: fail(UsageError("no")), 0, 3).outcomes == {"refused": 3}
