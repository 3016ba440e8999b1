"""The auto-scheduler's tiles, split sums and inlining, against the evaluator."""

import numpy as np
import pytest

from luthier.graph.layouts import PLAIN
from luthier.ir.loops import Assign, Store, statements
from luthier.schedules.automatic.space import SPACE
from luthier.schedules.defaults import default_schedules, space_defaults
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt, instantiate
from tests.emulation import CPUS
from tests.schedules.harness import TARGETS, Tracer, arm_target, awkward_views, check_kernel, check_random_schedule
from tests.schedules.test_spaces import attention, depthwise, direct, matmul, pick, with_epilogue

SEEDS = [*range(9), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 120))]


def several(random, count, *options):
    return tuple(pick(random, *options) for _ in range(count))


def transposed(t, random):
    spatial, groups = pick(random, 1, 2, 2, 3), pick(random, 1, 1, 2, 5)
    x = t.input(pick(random, 1, 2), groups * pick(random, 1, 3, 8), *several(random, spatial, 1, 2, 5, 7))
    window = several(random, spatial, 1, 2, 3, 4)
    strides, dilations = several(random, spatial, 1, 2, 2, 3), several(random, spatial, 1, 1, 1, 2)
    starts = several(random, spatial, 0, 1, 2)
    extents = tuple(max(1, n * step + pick(random, -1, 0, 0, 3)) for n, step in zip(x.shape[2:], strides, strict=True))
    weight = pick(random, t.constant, t.constant, t.input)(x.shape[1], pick(random, 1, 3, 19), *window)
    geometry = {"strides": strides, "starts": starts, "extents": extents, "dilations": dilations, "groups": groups}
    with_epilogue(t, t.conv_transpose(x, weight, **geometry), random, 1)


def volume(t, random):
    groups = pick(random, 1, 1, 3)
    x = t.input(1, groups * pick(random, 1, 2, 7), *several(random, 3, 3, 5, 11))
    weight = t.constant(groups * pick(random, 1, 6, 33), x.shape[1] // groups, *several(random, 3, 1, 2, 3))
    strides, pads = several(random, 3, 1, 1, 2), several(random, 6, 0, 1, 2)
    with_epilogue(t, t.conv(x, weight, strides=strides, pads=pads, dilations=(1, 1, 1), groups=groups), random, 1)


def einsum(t, random):
    extents = [pick(random, 1, 2, 5, 19) for _ in range(4)]
    labels = tuple(tuple(map(int, random.integers(4, size=pick(random, 2, 3)))) for _ in range(pick(random, 2, 2, 3)))
    used = random.permutation(sorted({label for own in labels for label in own}))
    makers = [t.input, *several(random, 2, t.input, t.constant)]
    operands = [make(*(extents[label] for label in own)) for make, own in zip(makers, labels, strict=False)]
    t.einsum(*operands, labels=labels, kept=tuple(map(int, used[1:])))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [transposed, volume, einsum, matmul, direct, depthwise, attention])
def test_random_choices_match_the_evaluator(make, seed):
    random, tracer = np.random.default_rng(seed), Tracer()
    make(tracer, random)
    check_random_schedule(SPACE, tracer.task(), TARGETS[seed % len(TARGETS)], random, 2e-5)


def is_tiled(instance):
    return any(name.startswith("tile") for name, _ in instance.candidate.choices)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
@pytest.mark.parametrize("make", [transposed, volume, einsum, direct])
def test_random_tiles_match_the_evaluator_under_emulation(make, seed):
    random, instance = np.random.default_rng(seed), None
    target = arm_target([*CPUS][seed % len(CPUS)])
    while not (instance and is_tiled(instance)):
        make(tracer := Tracer(), random)
        instance = instantiate(SPACE, tracer.task(), target, {}, lambda _, options: pick(random, *options))
    kernel = lower(instance, awkward_views(instance, random))
    check_kernel(instance.task, kernel, target, random, 2e-5, f"{instance.task.signature} {instance.candidate}")


def default_of(task, target):
    return min(space_defaults(SPACE, task, target), key=lambda instance: instance.schedule.seconds)


LONG_SUMS = {
    "prime length": lambda t: t.reduce_mean(t.input(131101), axes=(0,), keep=False),
    "several axes": lambda t: t.relu(t.reduce_max(t.input(37, 3, 1301), axes=(0, 2), keep=True)),
    "read by later phases": lambda t: t.softmax(t.input(1, 140001), axis=1),
    "tiled": lambda t: t.einsum(t.input(4099, 7), t.input(4099, 16), labels=((0, 1), (0, 2)), kept=(1, 2)),
}


@pytest.mark.parametrize("parts", [2, 8])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_split_sum_matches_the_evaluator(name, parts):
    LONG_SUMS[name](tracer := Tracer())
    instance = adapt(SPACE, tracer.task(), TARGETS[-1], {"parts": parts, "items": 8})
    kernel = lower(instance, preferred_views(instance))
    assert kernel.phases[0].items >= parts
    check_kernel(instance.task, kernel, TARGETS[-1], np.random.default_rng(0), 1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("target", [TARGETS[-1], arm_target("cortex-a53")], ids=lambda target: target.name)
def test_by_default_one_row_reads_a_right_side_that_is_no_constant_in_place(target, is_transposed):
    t = Tracer()
    t.matmul(t.input(3, 1, 203), t.input(3, 203, 203), transposed=is_transposed)
    instance = default_schedules(t.task(), target)[(PLAIN,) * 3]
    kernel = lower(instance, preferred_views(instance))
    assert not kernel.workspace
    assert dict(instance.candidate.choices)["lanes0"].startswith("reduction") == is_transposed
    check_kernel(instance.task, kernel, target, np.random.default_rng(0))


def test_one_long_sum_is_shared_among_threads_by_default():
    tracer = Tracer()
    tracer.reduce_mean(tracer.input(1 << 22), axes=(0,), keep=False)
    assert dict(default_of(tracer.task(), TARGETS[-1]).candidate.choices)["parts"] > 1


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_by_default_a_transposed_convolution_fills_the_registers_from_packed_weights(target):
    t = Tracer()
    geometry = {"strides": (2, 2), "starts": (1, 1), "extents": (56, 56), "dilations": (1, 1), "groups": 1}
    t.conv_transpose(t.input(1, 64, 28, 28), t.constant(64, 64, 4, 4), **geometry)
    instance = default_of(task := t.task(), target)
    assert task.flops == 2 * 28 * 28 * 64 * 64 * 4 * 4, "each input meets each tap once, and no inserted zero"
    kernel = lower(instance, preferred_views(instance))
    assert [buffer.size for buffer in kernel.packed] == [64 * 64 * 4 * 4]
    assigned = {each.register for each in statements(kernel.phases[-1].body) if isinstance(each, Assign)}
    assert sum(register.mutable for register in assigned) >= target.registers // 2


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_transposed_convolution_counts_only_the_taps_that_it_has(dilation):
    t, geometry = Tracer(), {"strides": (2,), "starts": (0,), "extents": (19 + 2 * dilation,), "groups": 2}
    t.conv_transpose(t.input(1, 6, 10), t.constant(6, 5, 3), dilations=(dilation,), **geometry)
    assert t.task().flops == 2 * 6 * 10 * 5 * 3


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("shape", [(64, 4000), (4000, 64), (256, 3136)])
def test_by_default_a_transposition_stores_whole_vectors(shape, target):
    t = Tracer()
    t.relu(t.transpose(t.input(*shape), order=(1, 0)))
    instance = default_of(t.task(), target)
    (phase,) = lower(instance, preferred_views(instance)).phases
    offsets = [each.offset for each in statements(phase.body) if isinstance(each, Store)]
    assert {offset.stride(offset.lane) for offset in offsets} == {1}
