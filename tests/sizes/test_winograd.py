"""Winograd kernels for a batch, height and width that vary, on random answers to the knobs."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.ir.extents import at_sizes, extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.lowering import lower
from luthier.schedules.space import adapt
from luthier.target import parse_target
from tests.schedules.harness import (
    TARGETS,
    Tracer,
    check_kernel,
    random_ranged_kernel,
    ranged_views,
    run_kernel,
    valid_sizes,
)
from tests.schedules.test_own_terms import BOUND, KINDS, exact, seeds, whole_numbers
from tests.schedules.test_spaces import pick, with_epilogue
from tests.sizes.test_convolutions import convolution, volume

SPACE = SPACES["winograd"]


def random_kernel(target, random, epilogue, knob=None):
    """With `knob`, only answers in which it is on will do."""

    def wanted(instance):
        return knob is None or dict(instance.candidate.choices).get(knob)

    sizes = Size(0, "batch", pick(random, 0, 1), 4), Size(1, "height", 1, 23), Size(2, "width", 1, pick(random, 14, 83))
    while True:
        t, channels = Tracer(), pick(random, 3, 16, 19, 32, 80)
        batch, height, width = (pick(random, extent_of(size), extent_of(size), size.high // 2) for size in sizes)
        window = [pick(random, 1, 2, 3, 3, 3, 5) for _ in range(2)]
        geometry = {
            "strides": tuple(pick(random, 1, 1, 2) for _ in window),
            "pads": tuple(pick(random, 0, taps // 2, taps // 2, taps) for taps in window * 2),
            "dilations": (1, 1),
        }
        if not random.integers(4):
            dilations = pick(random, 1, 2, 3), pick(random, 2, 3)
            window, geometry = (3, 3), {"strides": (1, 1), "pads": dilations * 2, "dilations": dilations}
        weight = t.constant(pick(random, 5, 17, 64), channels, *window)
        value = t.conv(t.input(batch, channels, height, width), weight, groups=1, **geometry)
        if epilogue:
            with_epilogue(t, value, random, 1)
        task = t.task()
        if task.at({size: size.high for size in sizes}) != task and (
            found := random_ranged_kernel(SPACE, task, target, random, wanted)
        ):
            assert not found[1].is_fallback
            return task, *found


def check_random_answers(target, seed, knob=None):
    random = np.random.default_rng(seed)
    task, instance, kernel = random_kernel(target, random, epilogue=True, knob=knob)
    for sizes in valid_sizes(task, random, 6):
        check_kernel(task, kernel, target, random, 1e-4, f"{task.signature} {instance.candidate}", sizes)


@pytest.mark.parametrize("seed", seeds(1, 10))
def test_random_answers_match_the_evaluator(seed):
    check_random_answers(replace(TARGETS[seed % len(TARGETS)], threads=(2, 1, 3)[seed // 2 % 3]), seed)


@pytest.mark.parametrize("seed", seeds(0, 3))
def test_three_axes_match_the_evaluator(seed):
    random, target, found = (
        np.random.default_rng(seed),
        replace(TARGETS[seed % len(TARGETS)], threads=1 + seed % 2),
        None,
    )
    while not found:
        t = Tracer()
        value = convolution(t, random, volume(t, random, pick(random, 3, 16, 32, 80)), pick(random, 5, 32))
        with_epilogue(t, value, random, 1)
        found = random_ranged_kernel(SPACE, task := t.task(), target, random)
    instance, kernel = found
    assert not kernel.is_fallback
    for sizes in valid_sizes(task, random, 3):
        check_kernel(task, kernel, target, random, 1e-4, f"{task.signature} {instance.candidate}", sizes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("knob", ["staged", "late_weights"])
def test_rare_answers_match_the_evaluator(knob, seed):
    check_random_answers(replace(TARGETS[seed % len(TARGETS)], threads=2), seed, knob)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["aarch64-linux", "armv7-linux"])
def test_under_emulation(platform):
    check_random_answers(parse_target(platform, 2), 100)


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_each_output_depends_on_its_own_window_alone(seed):
    random, target = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)]
    ranged, instance, kernel = random_kernel(target, random, epilogue=False)
    for kind, sizes in zip(KINDS, valid_sizes(ranged, random, len(KINDS) + 2)[2:], strict=True):
        task = ranged.at(sizes)
        x, w = (random.standard_normal(operand.shape).astype(np.float32) for operand in task.inputs)
        if x.size:
            kind(x, w, random)
        actual, expected = run_kernel(kernel, target, [x, w], random, sizes), exact(task, x, w)
        note, finite = f"{kind.__name__} {task.signature} {instance.candidate}", np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], note)
        allowed = 0 if kind is whole_numbers else BOUND * exact(task, np.abs(x), np.abs(w))[finite]
        assert (np.abs(actual[finite] - expected[finite]) <= allowed).all(), note


def test_bands_vary_in_number_and_only_an_unsafe_tile_takes_plain_sums():
    """Plain sums of eighths are exact, so an inexact output came from Winograd."""
    t, random, target = Tracer(), np.random.default_rng(0), replace(TARGETS[-1], threads=2)
    names = Size(0, "batch", 1, 5), Size(1, "height", 5, 32), Size(2, "width", 18, 75)
    x = t.input(extent_of(names[0]), 32, *map(extent_of, names[1:]))
    t.conv(x, t.constant(16, 32, 3, 3), strides=(1, 1), pads=(1,) * 4, dilations=(1, 1), groups=1)
    ranged, usual = t.task(), dict(zip(names, (2, 32, 32), strict=True))
    instance = adapt(SPACE, ranged.at(usual), target, {"height": 4, "width": 4, "bands": 4, "column_groups": 1})
    kernel = lower(instance, ranged_views(instance, ranged), ranged)
    assert [at_sizes(kernel.phases[0].items, usual | {names[0]: batch}) for batch in (1, 2, 5)] == [2, 4, 8]
    for shape in ((2, 14, 18), (3, 5, 75), (2, 8, 64)):
        sizes = dict(zip(names, shape, strict=True))
        task = ranged.at(sizes)
        x, w = (np.round(8 * random.standard_normal(operand.shape, np.float32)) / 8 for operand in task.inputs)
        x[1, 5, 0, -1] = 1e3
        is_inexact = (run_kernel(kernel, target, [x, w], random, sizes) != exact(task, x, w)).sum(1)
        by_tile = np.add.reduceat(np.add.reduceat(is_inexact, range(0, shape[1], 4), 1), range(0, shape[2], 4), 2)
        assert np.argwhere(by_tile == 0).tolist() == [[1, 0, by_tile.shape[2] - 1]]
