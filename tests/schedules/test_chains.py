"""Chains of convolutions and pools in bands: their kernels, and the choice between a chain and its blocks."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.costs import Costs, Option
from luthier.compiler.select.mixing import Profile, mix
from luthier.compiler.select.plans import restore_plan, schedules_of
from luthier.compiler.select.selection import select
from luthier.graph.layouts import CHANNELS_LAST
from luthier.schedules.catalogue import SPACES
from luthier.target import parse_target
from tests.frontend.models import Net
from tests.schedules import test_spaces as fixed
from tests.schedules.harness import (
    TARGETS,
    Tracer,
    check_kernel,
    check_random_schedule,
    random_ranged_kernel,
    valid_sizes,
)
from tests.schedules.test_narrow_spaces import HALF_TARGETS
from tests.schedules.test_spaces import pick, pointwise, with_epilogue
from tests.sizes import test_convolutions as ranged
from tests.tuning.replay import MadeUp, Tuned


def seeds(quick, slow):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(slow)]


def pool(t, random, x):
    window, strides = (tuple(pick(random, 1, 2, 2, 3) for _ in range(2)) for _ in range(2))
    # Every window keeps an element of the source, however small that is.
    pads = (*(taps // 2 for taps in window), *((taps - 1) // 2 for taps in window))
    geometry = {"window": window, "strides": strides, "pads": pads, "dilations": (1, 1)}
    geometry["ceil"] = pick(random, False, True)
    if random.integers(2):
        return t.max_pool(x, **geometry)
    return t.average_pool(x, **geometry, count_pads=pick(random, False, True))


def random_chain(random, makers):
    while True:
        with suppress(ValueError):  # a window is larger than what is left of the image
            return traced_chain(Tracer(), random, makers)


def traced_chain(t, random, makers):
    x = makers.image(t, random, pick(random, 3, 16, 19))
    for _ in range(pick(random, 2, 3, 4)):
        kind, filters = random.integers(5), pick(random, 2, 8, 19)
        if kind < 2:
            x = pool(t, random, x)
        elif kind == 2:
            x = makers.convolution(t, random, x, x.shape[1], x.shape[1])
        else:
            x = makers.convolution(t, random, x, filters) if kind == 3 else pointwise(t, x, filters)
        x = with_epilogue(t, x, random, 1)
    return t.task()


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_a_random_chain_matches_the_evaluator(seed):
    random = np.random.default_rng(seed)
    # With so small a cache, the rows are prefetched.
    target = replace(TARGETS[seed % len(TARGETS)], l2_bytes=pick(random, 64, 1 << 20))
    check_random_schedule(SPACES["bands"], random_chain(random, fixed), target, random, 2e-5)


@pytest.mark.parametrize("seed", seeds(0, 6))
def test_a_random_chain_matches_the_evaluator_on_arm_and_in_16_bits(seed):
    random = np.random.default_rng(seed)
    target = (parse_target("aarch64-linux"), parse_target("armv7-linux"), HALF_TARGETS[0])[seed % 3]
    check_random_schedule(SPACES["bands"], random_chain(random, fixed), target, random, 3e-2 if target.half else 2e-5)


@pytest.mark.parametrize("seed", seeds(2, 24))
def test_a_random_chain_matches_the_evaluator_at_sizes_that_vary(seed):
    random, target = np.random.default_rng(seed), replace(TARGETS[seed % len(TARGETS)], l2_bytes=64)
    task = random_chain(random, ranged)
    _, kernel = random_ranged_kernel(SPACES["bands"], task, target, random)
    assert not kernel.is_fallback
    for sizes in valid_sizes(task, random, 4):
        check_kernel(task, kernel, target, random, 2e-5, task.signature, sizes)


def stem_and_pool_model(size):
    net = Net()
    x = net.Relu(net.Conv(net.input(1, 3, size, size), net.normal(16, 3, 3, 3), pads=[1] * 4))
    x = net.Conv(x, net.normal(16, 1, 3, 3), group=16, pads=[1] * 4)
    net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    return net.case().model


def stem_and_pool(size):
    return read_model(stem_and_pool_model(size))


def test_only_large_tensors_are_chained():
    assert [len(block.parts) for block in stem_and_pool(96).blocks] == [2, 3]
    assert [len(block.parts) for block in stem_and_pool(32).blocks] == [2]


def measured(model, block_seconds, chain_seconds):
    """Costs in which each single layer takes a second, and channels last are fastest."""
    costs, (block, chain) = Costs(TARGETS[0]), model.blocks
    seconds = dict.fromkeys(model.tasks, 1.0) | {block.whole.task: block_seconds, chain.whole.task: chain_seconds}

    def option(instance):
        is_usual = instance.schedule.layouts[0] == instance.schedule.layouts[-1] == CHANNELS_LAST
        return Option(instance, seconds[instance.task] + (0.0 if is_usual else 1.0))

    return costs.derived({task: [*map(option, costs.defaults(task).values())] for task in seconds})


@pytest.mark.parametrize(("block", "chain", "kernels"), [(1, 1.5, 1), (1, 2.5, 2), (2.5, 2.5, 1), (2.5, 3.5, 3)])
def test_a_chain_runs_only_if_it_beats_the_blocks_within_it(block, chain, kernels):
    model = stem_and_pool(96)
    assert len(select(model, measured(model, block, chain)).instances) == kernels


@pytest.mark.slow
@pytest.mark.parametrize(("block", "chain", "kernels"), [(1, 1.5, 1), (1, 2.5, 2), (2.5, 3.5, 3)])
def test_a_search_measures_a_chain_its_blocks_and_their_parts(tmp_path, block, chain, kernels):
    model = stem_and_pool_model(96)
    seconds = {each.whole.task: time for each, time in zip(read_model(model).blocks, (block, chain), strict=True)}
    device = MadeUp(lambda instance: 1e-7 if instance.task.is_conversion else 1e-3 * seconds.get(instance.task, 1))
    assert len(Tuned(model, tmp_path / "records.jsonl", 20, device).chosen()) == kernels


def test_mixing_can_trade_a_chain_for_its_blocks():
    model = stem_and_pool(96)
    whole, apart = (select(model, measured(model, 1, seconds)) for seconds in (1.5, 2.5))
    for seconds, winner in ((1.5, whole), (2.5, apart)):
        profiles = [Profile(plan, dict.fromkeys(plan.instances, time)) for plan, time in ((whole, seconds), (apart, 1))]
        assert mix(model, profiles[0], profiles[1:]).instances == winner.instances


def test_a_plan_that_names_no_chains_still_fits():
    model = stem_and_pool(96)
    released, costs = replace(model, blocks=model.blocks[:1]), Costs(TARGETS[0])
    choice = choose(released, costs)
    assert released.signature == model.signature
    assert list(restore_plan(schedules_of(released, choice), model, costs).selection.instances) == list(
        choice.selection.instances
    )
