"""Each output of a Winograd kernel stays within a bound from its own terms, whatever lies beside its window."""

import numpy as np
import pytest

from luthier.ir.evaluate import evaluate
from luthier.schedules.catalogue import SPACES
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import Rejected, adapt, instantiate
from luthier.target import parse_target
from tests.schedules.gpus import gpu_target
from tests.schedules.harness import TARGETS, Tracer, run_kernel
from tests.schedules.test_spaces import convolution, pick

# Of the sum of the terms' magnitudes. Large tiles round most, and the guard lets a neighbour be 16 times larger.
BOUND = 5e-5


def region(x, random):
    """A random box of pixels in one image, with all of its channels."""
    starts = [random.integers(extent) for extent in x.shape[2:]]
    return (random.integers(len(x)), slice(None), *(slice(at, at + random.integers(1, 9)) for at in starts))


def spot(x, random):
    return tuple(random.integers(extent) for extent in x.shape)


def normal(x, w, random):
    pass


def holes(x, w, random):
    for _ in range(3):
        x[region(x, random)] = 0


def sparse(x, w, random):
    x *= random.random(x.shape) < pick(random, 0.02, 0.1, 0.5)


def islands(x, w, random):
    kept, box = x.copy(), region(x, random)
    x[:] = 0
    x[box] = kept[box]


def outliers(x, w, random):
    for _ in range(3):
        x[pick(random, spot, region)(x, random)] *= 10.0 ** random.uniform(-8, 8)


def not_finite(x, w, random):
    for value in (np.nan, np.inf, -np.inf):
        x[spot(x, random)] = value


def near_overflow(x, w, random):
    x[:], w[:] = np.sign(x) * 3e38, w * 1e-5


def whole_numbers(x, w, random):
    x[:], w[:] = np.round(3 * x), np.round(3 * w)


def channels_in_other_units(x, w, random):
    """The largest channel is not the one that counts, and must not hide its outlier."""
    x[:, 0] *= 1e6
    w[:, 0] /= 1e6
    x[(0, -1, *spot(x, random)[2:])] = 1e5


def ignored_channel(x, w, random):
    islands(x, w, random)
    x[:, 0], w[-1, 0] = 1, 0


def ignored_taps(x, w, random):
    """As in a masked convolution. Only every other row has values, so that no window is empty."""
    w[-1, :, 1:], x[:, :, ::2] = 0, 0


def filters_of_all_sizes(x, w, random):
    w *= 10.0 ** random.uniform(-4, 4, (len(w), *[1] * (w.ndim - 1)))
    outliers(x, w, random)


KINDS = (
    *(normal, holes, sparse, islands, outliers, not_finite, near_overflow, whole_numbers),
    *(channels_in_other_units, ignored_channel, ignored_taps, filters_of_all_sizes),
)


def random_instance(space, target, random):
    while True:
        t, channels = Tracer(), pick(random, 8, 16, 19, 32, *[] if target.gpu else [2, 3, 80])
        x = t.input(pick(random, 1, 2), channels, pick(random, 1, 9, 14, 23), pick(random, 7, 16, 21, 83))
        taps = (3,) if target.gpu else (1, 2, 3, 3, 3, 3, 5)
        convolution(t, random, x, pick(random, 8, 17, 48), taps=taps, dilations=pick(random, (1,), (1,), (1, 2)))
        if space.applies(task := t.task()) and task.flops < 1e7:
            try:
                return instantiate(space, task, target, {}, lambda _, options: pick(random, *options))
            except Rejected:
                continue


def exact(task, x, w):
    with np.errstate(all="ignore"):
        return evaluate(task.output, dict(zip(task.tensors, (x, w), strict=False)), precise=True)


def check(name, target, seed):
    random = np.random.default_rng(seed)
    check_instance(random_instance(SPACES[name], target, random), target, random)


def check_instance(instance, target, random):
    task, kernel = instance.task, lower(instance, preferred_views(instance))
    for kind in KINDS:
        x, w = (random.standard_normal(each.shape).astype(np.float32) for each in task.inputs)
        kind(x, w, random)
        actual, expected = run_kernel(kernel, target, [x, w], random), exact(task, x, w)
        note, finite = f"{kind.__name__} {task.signature} {instance.candidate}", np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], note)
        allowed = 0 if kind is whole_numbers else BOUND * exact(task, np.abs(x), np.abs(w))[finite]
        assert (np.abs(actual[finite] - expected[finite]) <= allowed).all(), note


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(9, 60))
def test_on_this_processor(seed):
    check("winograd", TARGETS[seed % len(TARGETS)], seed)


@pytest.mark.parametrize("seed", seeds(0, 2))
def test_over_three_axes(seed):
    random, t, target = np.random.default_rng(seed), Tracer(), TARGETS[-1 - seed % len(TARGETS)]
    geometry = {"strides": (1, 1, 1), "pads": (1,) * 6, "dilations": (1, 1, 1), "groups": 1}
    t.conv(t.input(1, 16, 3, 9, 14), t.constant(17, 16, 3, 3, 3), **geometry)
    instance = instantiate(SPACES["winograd"], t.task(), target, {}, lambda _, options: pick(random, *options))
    check_instance(instance, target, random)


@pytest.mark.parametrize(
    ("size", "taps", "stride", "tile"),
    [(7, 3, 1, (2, 4)), (28, 3, 2, (7, 5)), (8, 2, 1, (3, 5)), (21, 7, 2, (5, 4)), (20, 4, 3, (3, 4))],
)
def test_where_products_are_skipped(size, taps, stride, tile):
    """Tiles at a ragged edge and short stride phases have no last product, and a corner may hold one pixel."""
    t, target = Tracer(), TARGETS[-1]
    geometry = {"strides": (stride,) * 2, "pads": (taps // 2,) * 4, "dilations": (1, 1), "groups": 1}
    t.conv(t.input(1, 16, size, size), t.constant(17, 16, taps, taps), **geometry)
    instance = adapt(SPACES["winograd"], t.task(), target, {"height": tile[0], "width": tile[1], "bands": 1})
    check_instance(instance, target, np.random.default_rng(size))


@pytest.mark.parametrize("seed", seeds(1, 5))
@pytest.mark.parametrize("platform", ["aarch64-linux", "armv7-linux"])
def test_under_emulation(platform, seed):
    check("winograd", parse_target(platform, 2), 100 + seed)


@pytest.mark.parametrize("seed", seeds(2, 10))
def test_on_opencl(seed):
    check("gpu-winograd", gpu_target(seed), seed)


@pytest.mark.parametrize("name", ["winograd", "gpu-winograd"])
def test_ordinary_data_stays_on_the_fast_path(name):
    """Plain sums of eighths are exact, so an inexact output came from Winograd."""
    t, random, target = Tracer(), np.random.default_rng(0), gpu_target(0) if "gpu" in name else TARGETS[0]
    t.conv(t.input(2, 32, 14, 18), t.constant(16, 32, 3, 3), strides=(1, 1), pads=(1,) * 4, dilations=(1, 1), groups=1)
    instance = adapt(SPACES[name], t.task(), target, {"height": 4, "width": 4, "size": 4})
    x, w = (np.round(8 * random.standard_normal(each.shape, np.float32)) / 8 for each in instance.task.inputs)
    x[1, 5, 0, 0] = 1e3
    is_inexact = run_kernel(lower(instance, preferred_views(instance)), target, [x, w], random) != exact(t.task(), x, w)
    by_tile = np.add.reduceat(np.add.reduceat(is_inexact.sum(1), range(0, 14, 4), 1), range(0, 18, 4), 2)
    assert np.argwhere(by_tile == 0).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 1, 1, 0)])
def test_a_corner_with_one_pixel_gets_a_plain_sum_and_its_tile_does_not(pads):
    t, random, target = Tracer(), np.random.default_rng(0), TARGETS[0]
    t.conv(t.input(2, 32, 9, 10), t.constant(48, 32, 2, 2), strides=(1, 1), pads=pads, dilations=(1, 1), groups=1)
    instance = adapt(SPACES["winograd"], t.task(), target, {"height": 5, "width": 5})
    x, w = (np.round(8 * random.standard_normal(each.shape, np.float32)) / 8 for each in instance.task.inputs)
    is_inexact = run_kernel(lower(instance, preferred_views(instance)), target, [x, w], random) != exact(t.task(), x, w)
    has_one_pixel = exact(t.task(), np.ones_like(x), np.ones_like(w))[0, 0] == 32
    assert has_one_pixel.any()
    np.testing.assert_array_equal(~is_inexact.any((0, 1)), has_one_pixel)
