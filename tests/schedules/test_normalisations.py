"""Normalisations of images in every layout, on random choices, views and sizes, against the evaluator."""

import numpy as np
import pytest

from luthier.ir.evaluate import evaluate
from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import space_defaults
from luthier.schedules.lowering import lower, preferred_views
from tests.schedules.harness import TARGETS, Tracer, check_kernel, random_ranged_kernel, run_kernel, valid_sizes
from tests.schedules.test_own_terms import seeds
from tests.schedules.test_spaces import pick, with_epilogue


def groups(t, x, random):
    scale = t.constant(x.shape[1], *[1] * (len(x.shape) - 2))
    count = pick(random, *(count for count in (1, 2, 3, 8) if x.shape[1] % count == 0))
    return t.group_norm(x, scale, groups=count, epsilon=1e-3)


def over_channels(t, x, random):
    if kind := pick(random, None, None, t.softmax, t.log_softmax):
        return kind(x, axis=1)
    if random.integers(2):
        x = t.subtract(x, t.reduce_mean(x, axes=(1,), keep=True))
    return t.divide(x, t.sqrt(t.reduce_sum(t.multiply(x, x), axes=(1,), keep=True)))


@pytest.mark.parametrize("seed", seeds(1, 7))
@pytest.mark.parametrize(
    ("name", "make"), [("group_norm", groups), ("normalisation", groups), ("normalisation", over_channels)]
)
def test_random_choices_match_the_evaluator_at_any_size(name, make, seed):
    random, t, target = np.random.default_rng(seed), Tracer(), TARGETS[-1 - seed % len(TARGETS)]
    images, height, width = (extent_of(Size(n, f"size{n}", *ends)) for n, ends in enumerate([(1, 3), (2, 9), (4, 70)]))
    extents = pick(random, (width,), (1, width), (height, width), (3, height, 5), (7, 19))
    x = t.input(pick(random, 1, 2, images), pick(random, 9, 32, 48, 88), *extents)
    with_epilogue(t, make(t, x, random), random, 1)
    instance, kernel = random_ranged_kernel(SPACES[name], task := t.task(), target, random)
    assert not kernel.is_fallback
    for sizes in valid_sizes(task, random, 3):
        check_kernel(task, kernel, target, random, 2e-5, f"{task.signature} {instance.candidate}", sizes)


def test_a_large_mean_and_an_outlier_do_not_spoil_a_groups_variance():
    random, t = np.random.default_rng(0), Tracer()
    t.group_norm(t.input(1, 16, 30_001), groups=2, epsilon=1e-5)
    x = (1000 + random.standard_normal((1, 16, 30_001))).astype(np.float32)
    x[..., 0] = 900
    (instance,) = space_defaults(SPACES["group_norm"], task := t.task(), TARGETS[-1])
    actual = run_kernel(lower(instance, preferred_views(instance)), TARGETS[-1], [x], random)
    np.testing.assert_allclose(actual, evaluate(task.output, {task.tensors[0]: x}, precise=True), rtol=1e-4, atol=1e-3)


def test_the_mean_of_a_large_and_nearly_flat_image_is_within_a_few_roundings():
    random, t = np.random.default_rng(0), Tracer()
    t.group_norm(t.input(1, 8, 200_000), groups=8, epsilon=1e-5)
    x = (10.3 + 1e-3 * random.standard_normal((1, 8, 200_000))).astype(np.float32)
    (instance,) = space_defaults(SPACES["group_norm"], t.task(), TARGETS[-1])
    actual = run_kernel(lower(instance, preferred_views(instance)), TARGETS[-1], [x], random)
    assert np.abs(actual.mean(2, np.float64)).max() < 1e-3  # which is 3 ulp of the input's mean
