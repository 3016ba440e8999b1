"""Winograd's 1-D kernels on random answers, for lengths that vary, and on data that its guard must catch."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.lowering import lower
from luthier.schedules.space import adapt, instantiate
from tests.schedules.harness import TARGETS, Tracer, check_kernel, preferred_views, ranged_views, run_kernel
from tests.schedules.test_own_terms import BOUND, KINDS, exact, seeds, whole_numbers
from tests.schedules.test_spaces import pick, row_convolution, with_epilogue

SPACE = SPACES["winograd_rows"]


def random_kernel(seed, epilogue):
    random, t = np.random.default_rng(seed), Tracer()
    target = replace(TARGETS[seed % len(TARGETS)], threads=1 + seed % 3)
    sizes = Size(0, "batch", 0, 2), Size(1, "height", 1, 2), Size(2, "length", 34, 700)
    value = row_convolution(t, random, *map(extent_of, sizes))
    if epilogue:
        with_epilogue(t, value, random, 1)
    usual = t.task().at(dict(zip(sizes, (1, 1, 300), strict=True)))
    instance = instantiate(SPACE, usual, target, {}, lambda _, options: pick(random, *options))
    kernel = lower(instance, ranged_views(instance, t.task()), t.task())
    assert not kernel.is_fallback

    def draw():
        return {size: int(random.integers(1, 3) if size.high == 2 else random.integers(34, 700)) for size in sizes}

    return t.task(), kernel, target, random, draw


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_random_answers_match_the_evaluator_at_any_length(seed):
    task, kernel, target, random, draw = random_kernel(seed, epilogue=True)
    for _ in range(3):
        check_kernel(task, kernel, target, random, 1e-4, task.signature, draw())


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=pytest.mark.slow) for seed in (11, 12, 14, 15)])
def test_each_output_depends_on_its_own_window_alone(seed):
    ranged, kernel, target, random, draw = random_kernel(seed, epilogue=False)
    for kind in KINDS:
        task = ranged.at(sizes := draw())
        x, w = (random.standard_normal(operand.shape).astype(np.float32) for operand in task.inputs)
        kind(x, w, random)
        actual, expected = run_kernel(kernel, target, [x, w], random, sizes), exact(task, x, w)
        note, finite = f"{kind.__name__} {task.signature}", np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], note)
        allowed = 0 if kind is whole_numbers else BOUND * exact(task, np.abs(x), np.abs(w))[finite]
        assert (np.abs(actual[finite] - expected[finite]) <= allowed).all(), note


def test_only_the_tiles_that_an_infinity_reaches_take_plain_sums():
    """Plain sums of eighths are exact, so an inexact output came from Winograd."""
    t, random, target = Tracer(), np.random.default_rng(0), TARGETS[-1]
    t.conv(
        t.input(1, 32, 1, 200), t.constant(32, 32, 1, 7), strides=(1, 1), pads=(0, 3, 0, 3), dilations=(1, 1), groups=1
    )
    instance = adapt(SPACE, t.task(), target, {"algorithm": "4,4"})
    x, w = (np.round(8 * random.standard_normal(operand.shape, np.float32)) / 8 for operand in t.task().inputs)
    x[0, 5, 0, 103], w[:, 5] = np.inf, 0.875
    actual = run_kernel(lower(instance, preferred_views(instance)), target, [x, w], random)
    is_inexact = (actual != exact(t.task(), x, w)).sum((0, 1, 2)).reshape(-1, 4).any(1)
    assert np.flatnonzero(~is_inexact[1:-1]).tolist() == [24, 25]
    assert np.flatnonzero(~np.isfinite(actual).all((0, 1, 2))).tolist() == list(range(100, 107))
