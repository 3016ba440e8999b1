"""Integers must be equal, unless a problem allows whole steps."""

from dataclasses import replace

import pytest

from luthier.devices import Problem
from tests.devices.batches import ROWS, batch, failures, job, problem

UINT8 = 2


@pytest.mark.parametrize(("tolerance", "one_off"), [(1e-4, "wrong_result"), (1.0, None)])
def test_bytes_may_be_off_by_the_steps_that_are_allowed(device, tolerance, one_off):
    jobs = [replace(job(name), sizes=(ROWS,)) for name in ("bytes", "bytes_one_off", "bytes_two_off")]
    task = Problem("bytes", problem().inputs, jobs[0], UINT8, ROWS, tolerance)
    assert failures(device.measure(batch(*jobs, task=task))) == [None, one_off, "wrong_result"]
