"""The auto-scheduler's tiles, split sums and directions for sizes that vary."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.graph.layouts import PLAIN
from luthier.ir.expressions import walk
from luthier.ir.extents import at_sizes, extent_of, sizes_in
from luthier.ir.index import Size
from luthier.ir.loops import parts_of, statements
from luthier.schedules.automatic.space import SPACE
from luthier.schedules.defaults import default_schedules, space_defaults
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt
from tests.emulation import CPUS
from tests.schedules.harness import (
    TARGETS,
    Tracer,
    arm_target,
    check_kernel,
    random_ranged_kernel,
    ranged_views,
    valid_sizes,
)
from tests.schedules.test_automatic import default_of, is_tiled, several
from tests.schedules.test_own_terms import seeds
from tests.schedules.test_spaces import pick, with_epilogue


def extents(random, *highs):
    """Extents up to these, most of which vary."""
    sizes = (Size(number, f"size{number}", pick(random, 0, 1, 1, 2), high) for number, high in enumerate(highs))
    return [extent_of(size) if random.integers(4) else size.high for size in sizes]


def transposed(t, random):
    spatial, groups = pick(random, (75,), (75,), (7, 21), (3, 4, 5)), pick(random, 1, 1, 2, 5)
    batch, *shape = extents(random, 3, *spatial)
    x, rank = t.input(batch, groups * pick(random, 1, 3, 8), *shape), len(shape)
    strides, dilations = several(random, rank, 1, 2, 2, 3), several(random, rank, 1, 1, 1, 2)
    result = tuple(extent * stride + pick(random, 0, 0, 1, 3) for extent, stride in zip(shape, strides, strict=True))
    weight = pick(random, t.constant, t.constant, t.input)(
        x.shape[1], pick(random, 1, 3, 19), *several(random, rank, 1, 2, 3, 4)
    )
    geometry = {"strides": strides, "starts": several(random, rank, 0, 1, 2), "dilations": dilations}
    with_epilogue(t, t.conv_transpose(x, weight, extents=result, groups=groups, **geometry), random, 1)


def volume(t, random):
    groups, (batch, *shape) = pick(random, 1, 1, 3), extents(random, 2, 4, 5, 21)
    x = t.input(batch, groups * pick(random, 1, 2, 7), *shape)
    weight = t.constant(groups * pick(random, 1, 6, 33), x.shape[1] // groups, *several(random, 3, 1, 2, 3))
    strides, pads = several(random, 3, 1, 1, 2), several(random, 6, 0, 1, 2)
    with_epilogue(t, t.conv(x, weight, strides=strides, pads=pads, dilations=(1, 1, 1), groups=groups), random, 1)


def einsum(t, random):
    lengths = extents(random, 3, 9, 19, 70)
    labels = tuple(tuple(map(int, random.permutation(4)[: pick(random, 2, 3)])) for _ in range(2))
    used = random.permutation(sorted({label for own in labels for label in own}))
    shapes = [tuple(lengths[label] for label in own) for own in labels]
    second = t.input if sizes_in(shapes[1]) else t.constant
    t.einsum(t.input(*shapes[0]), second(*shapes[1]), labels=labels, kept=tuple(map(int, used[1:])))


def part_of_a_constant(t, random):
    rows, depth, columns = extents(random, 20, 9, 70)
    weight = t.slice(t.constant(9, 70), starts=(0, 0), steps=(1, 1), shape=(depth, columns))
    t.add(t.einsum(t.input(rows, depth), weight, labels=((0, 1), (1, 2)), kept=(0, 2)), t.input(columns))


def check_random_tiles(make, target, seed, runs):
    random, found = np.random.default_rng(seed), None
    while not found:
        make(tracer := Tracer(), random)
        if sizes_in(tuple(operand.shape for operand in tracer.task().inputs)):
            found = random_ranged_kernel(SPACE, tracer.task(), target, random, is_tiled)
    task, (instance, kernel) = tracer.task(), found
    assert "tiled" in [function.name for function in kernel.phases]
    for sizes in valid_sizes(task, random, runs):
        check_kernel(task, kernel, target, random, 2e-5, f"{task.signature} {instance.candidate}", sizes)


@pytest.mark.parametrize("seed", seeds(1, 8))
@pytest.mark.parametrize("make", [transposed, volume, einsum, part_of_a_constant])
def test_random_tiles_match_the_evaluator(make, seed):
    check_random_tiles(make, TARGETS[seed % len(TARGETS)], seed, 6)


@pytest.mark.parametrize("seed", seeds(0, 3))
@pytest.mark.parametrize("make", [transposed, einsum, part_of_a_constant])
def test_random_tiles_match_the_evaluator_under_emulation(make, seed):
    check_random_tiles(make, arm_target([*CPUS][seed]), seed, 3)


LENGTH = Size(0, "length", 1, 150000)
ROWS = Size(0, "rows", 1, 40)
LONG_SUMS = {
    "one sum": lambda t, length: t.reduce_mean(t.input(length), axes=(0,), keep=False),
    "several axes": lambda t, length: t.relu(t.reduce_max(t.input(2, 3, length), axes=(0, 2), keep=True)),
    "read by later phases": lambda t, length: t.softmax(t.input(1, length), axis=1),
    "tiled": lambda t, length: t.einsum(t.input(length, 3), t.input(length, 4), labels=((0, 1), (0, 2)), kept=(1, 2)),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_split_sum_matches_the_evaluator(name):
    LONG_SUMS[name](tracer := Tracer(), extent_of(LENGTH))
    ranged, usual, target = tracer.task(), {LENGTH: 1 << 17}, replace(TARGETS[-1], threads=2)
    instance = adapt(SPACE, ranged.at(usual), target, {"parts": 8, "items": 8})
    kernel = lower(instance, ranged_views(instance, ranged), ranged)
    assert at_sizes(kernel.phases[0].items, usual) >= 8
    for length in (1, 7, 8, 4099, 140001):
        check_kernel(ranged, kernel, target, np.random.default_rng(0), 1e-4, sizes={LENGTH: length})


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_that_reads_its_right_side_in_place_for_one_row_is_right_for_several(is_transposed):
    t, keys, random = Tracer(), Size(1, "keys", 1, 90), np.random.default_rng(0)
    left = t.input(2, extent_of(ROWS), 37 if is_transposed else extent_of(keys))
    t.matmul(left, t.input(2, extent_of(keys), 37), transposed=is_transposed)
    ranged, target = t.task(), TARGETS[-1]
    instance = default_schedules(ranged.at({ROWS: 1, keys: 64}), target)[(PLAIN,) * 3]
    assert instance.candidate.space == "automatic"
    kernel = lower(instance, ranged_views(instance, ranged), ranged)
    for sizes in valid_sizes(ranged, random, 4):
        check_kernel(ranged, kernel, target, random, sizes=sizes)


def test_a_global_pool_that_threads_split_by_rows_matches_the_evaluator():
    t = Tracer()
    t.reduce_max(t.input(1, 96, extent_of(ROWS), 28), axes=(2, 3), keep=True)
    ranged, target = t.task(), replace(TARGETS[-1], threads=2)
    instance = adapt(SPACE, ranged.at({ROWS: 28}), target, {"input_layout": "channels-last"})
    kernel = lower(instance, ranged_views(instance, ranged), ranged)
    assert len(kernel.phases) > 1
    for length in (1, 2, 29):
        check_kernel(ranged, kernel, target, np.random.default_rng(0), 1e-5, sizes={ROWS: length})


def test_by_default_a_vocoder_s_upsampling_is_tiled_against_weights_packed_at_open():
    t, batch, length = Tracer(), Size(0, "batch", 1, 4), Size(1, "length", 1, 1000)
    geometry = {"strides": (8,), "starts": (4,), "extents": (8 * extent_of(length),), "dilations": (1,), "groups": 1}
    t.conv_transpose(t.input(extent_of(batch), 64, extent_of(length)), t.constant(64, 32, 16), **geometry)
    instance = default_of(t.task().at({batch: 1, length: 100}), TARGETS[-1])
    kernel = lower(instance, ranged_views(instance, t.task()), t.task())
    assert [buffer.size for buffer in kernel.packed] == [64 * 32 * 16]
    assert [function.name for function in kernel.phases] == ["tiled"]
    check_kernel(t.task(), kernel, TARGETS[-1], np.random.default_rng(0), sizes={batch: 3, length: 37})


WINDOW = {"window": (3, 3), "strides": (2, 2), "pads": (1,) * 4, "dilations": (1, 1), "ceil": False}
MAPS = {
    "conversion": lambda t, x: t.copy(x),
    "bias": lambda t, x: t.relu(t.add(x, t.constant(32, 1, 1))),
    "mask": lambda t, x: t.multiply(x, t.input(x.shape[0], 1, *x.shape[2:])),
    "max pool": lambda t, x: t.max_pool(x, **WINDOW),
    "mean": lambda t, x: t.reduce_mean(x, axes=(2, 3), keep=True),
}


def worst_access(kernel):
    """0 if all vectors are runs in memory, 1 if some have lanes a stride apart, and 2 if lanes need a division."""
    indices = []
    for statement in statements(kernel.phases[-1].body):
        values, own = parts_of(statement)
        indices += [*own, *(index for part in walk(*values) for index in part.indices)]
    slopes = [index.slope(index.lane) for index in indices if index.lane]
    assert slopes, "nothing is vectorised"
    return max(2 if slope is None else int(slope.high > 1) for slope in slopes)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "bias" else pytest.mark.slow) for name in MAPS]
)
def test_vectors_are_loaded_as_plainly_as_at_a_fixed_shape(name):
    t, sizes = Tracer(), (Size(0, "batch", 1, 4), Size(1, "height", 1, 1000), Size(2, "width", 1, 1000))
    MAPS[name](t, t.input(extent_of(sizes[0]), 32, *map(extent_of, sizes[1:])))
    for usual in ((1, 7, 7), (2, 40, 56)):
        for instance in space_defaults(SPACE, t.task().at(dict(zip(sizes, usual, strict=True))), TARGETS[-1]):
            fixed = lower(instance, preferred_views(instance))
            ranged = lower(instance, ranged_views(instance, t.task()), t.task())
            assert worst_access(ranged) <= worst_access(fixed), instance.candidate
