"""Kernels that are scheduled for one row and run with a few, against the evaluator."""

import numpy as np
import pytest

from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.cpu.streams import mean_slowdown
from luthier.schedules.defaults import space_defaults
from luthier.schedules.lowering import lower
from luthier.target import parse_target
from tests.schedules.harness import Tracer, arm_target, check_kernel, ranged_views
from tests.schedules.test_narrow_spaces import BYTE_TARGETS, seeds
from tests.schedules.test_spaces import nbit

ROWS = Size(0, "rows", 1, 12)


def product(depth, columns=101):
    tracer = Tracer()
    tracer.relu(tracer.matmul(tracer.input(extent_of(ROWS), depth), tracer.constant(depth, columns), transposed=False))
    return tracer.task()


def check_rows(ranged, instance, tolerance=1e-5, counts=(1, 3, 10)):
    kernel, random = lower(instance, ranged_views(instance, ranged), ranged), np.random.default_rng(0)
    assert not kernel.is_fallback
    for rows in counts:
        check_kernel(ranged, kernel, instance.target, random, tolerance, str(instance.candidate), {ROWS: rows})


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_n_bit_weights(seed):
    nbit(tracer := Tracer(), np.random.default_rng(seed), (extent_of(ROWS),))
    ranged = tracer.task()
    (instance,) = space_defaults(SPACES["nbit"], ranged.at({ROWS: 1}), BYTE_TARGETS[seed % len(BYTE_TARGETS)])
    check_rows(ranged, instance)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "depth"), [("cortex-a76", 128), ("cortex-a76", 512), ("cortex-a7", 192)])
def test_floats_under_emulation(cpu, depth):
    ranged, target = product(depth), arm_target(cpu)
    *_, instance = space_defaults(SPACES["matmul"], ranged.at({ROWS: 1}), target)
    assert ("f16" in instance.schedule.algorithm) == (cpu == "cortex-a76")
    check_rows(ranged, instance, 1e-2 if target.half else 1e-5, (1, 7))


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", "aarch64-linux"])
def test_one_row_reads_several_streams_and_prefetches_them(name):
    (instance,) = space_defaults(SPACES["matmul"], product(576, 1536).at({ROWS: 1}), parse_target(name, 2))
    assert instance.schedule.features["tile_vectors"] >= 6 and dict(instance.candidate.choices)["prefetch_weights"]


def test_a_narrow_last_panel_counts_as_fewer_streams():
    assert mean_slowdown(12, 6) < mean_slowdown(13, 6) < mean_slowdown(13, 1)
