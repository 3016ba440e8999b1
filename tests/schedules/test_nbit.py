"""Products with n-bit weights, with each kind of dot product and for rows that vary."""

import numpy as np
import pytest

from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.target.extensions import in_float32
from tests.emulation import CPUS
from tests.schedules.harness import (
    Tracer,
    arm_target,
    check_kernel,
    check_random_schedule,
    random_ranged_kernel,
    valid_sizes,
)
from tests.schedules.test_narrow_spaces import BYTE_TARGETS, HALF_TARGETS, seeds
from tests.schedules.test_spaces import nbit, pick, random_task

SPACE = SPACES["nbit"]


def rounded_task(random):
    while not (task := random_task("nbit", random)).steps[0].attributes["rounded"]:
        pass
    return task


@pytest.mark.parametrize("seed", seeds(4, 24))
def test_rounded_activations_match_the_evaluator(seed):
    random = np.random.default_rng(seed)
    check_random_schedule(SPACE, rounded_task(random), BYTE_TARGETS[seed % len(BYTE_TARGETS)], random)


@pytest.mark.parametrize("seed", seeds(0, 4))
@pytest.mark.parametrize("cpu", CPUS)
def test_rounded_activations_match_the_evaluator_under_emulation(cpu, seed):
    random = np.random.default_rng(seed)
    check_random_schedule(SPACE, rounded_task(random), in_float32(arm_target(cpu)), random)


@pytest.mark.parametrize("seed", seeds(0, 3))
def test_inputs_and_results_may_be_in_16_bits(seed):
    random = np.random.default_rng(seed)
    check_random_schedule(SPACE, random_task("nbit", random), HALF_TARGETS[-1], random, 1e-2)


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_rows_may_vary(seed):
    random, tracer, target = np.random.default_rng(seed), Tracer(), BYTE_TARGETS[seed % len(BYTE_TARGETS)]
    batch, length = extent_of(Size(0, "batch", 1, 3)), extent_of(Size(1, "length", 1, pick(random, 5, 20, 150)))
    nbit(tracer, random, pick(random, (length,), (batch, length)))
    ranged = tracer.task()
    instance, kernel = random_ranged_kernel(SPACE, ranged, target, random)
    assert not kernel.is_fallback
    for sizes in valid_sizes(ranged, random, 4):
        check_kernel(ranged, kernel, target, random, note=f"{ranged.signature} {instance.candidate}", sizes=sizes)
