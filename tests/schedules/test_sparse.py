"""Skipping zeros is offered only after a ReLU, and changes no result."""

from types import SimpleNamespace

import numpy as np
import pytest

from luthier.compiler.pipeline import read_model
from luthier.compiler.select.selection import Selection
from luthier.ir.evaluate import evaluate
from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES, spaces_for
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt, instantiate
from luthier.target import parse_target
from luthier.tuning.measure.checking import seeded_inputs
from luthier.tuning.search.alternatives import runners_up
from tests.schedules.harness import (
    TARGETS,
    Tracer,
    awkward_views,
    check_kernel,
    random_ranged_kernel,
    run_kernel,
    valid_sizes,
)
from tests.schedules.test_spaces import convolution, pick, pointwise, with_epilogue
from tests.sizes.harness import RangedNet


def layer(rectified=True):
    t = Tracer()
    x = t.input(1, 128, 7, 7)
    pointwise(t, t.rectified(x) if rectified else x, 96)
    return t.task()


def run(space, x, weights, target):
    instance = adapt(SPACES[space], layer(), target, {})
    return run_kernel(lower(instance, preferred_views(instance)), target, [x, weights], np.random.default_rng(0))


@pytest.fixture
def operands():
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal(operand.shape, np.float32) for operand in layer().inputs)
    return np.maximum(x, 0), weights


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_the_bits_are_those_of_plain_sums(operands, target):
    operands[0][0, :, 3] = 0
    assert run("sparse", *operands, target).tobytes() == run("direct", *operands, target).tobytes()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_what_is_not_finite_spreads_as_in_plain_sums(operands, side, value):
    operands[side][0, 77, 0, 0] = value  # zero times such a weight is NaN, so it must not be skipped
    with np.errstate(invalid="ignore"):
        expected = evaluate(layer().output, dict(zip(layer().tensors, operands, strict=False)))
    assert not np.isfinite(expected).all()
    np.testing.assert_allclose(run("sparse", *operands, TARGETS[-1]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("activate", "has_zeros"),
    [
        (lambda net, x: net.Relu(x), True),
        (lambda net, x: net.Clip(x, np.float32(0), np.float32(6)), True),
        (lambda net, x: net.Clip(x, np.float32(-1), np.float32(6)), False),
        (lambda net, x: net.Concat(net.Relu(x), net.Relu(net.Neg(x)), axis=2), True),
        (lambda net, x: net.Concat(net.Relu(x), x, axis=2), False),
        (lambda net, x: net.MaxPool(net.Relu(x), kernel_shape=[2, 2]), False),
        (lambda net, x: net.Sigmoid(x), False),
    ],
)
def test_it_is_offered_where_a_relu_has_left_zeros(activate, has_zeros):
    net = RangedNet()
    net.Conv(activate(net, net.input(1, 64, 8, 8)), net.normal(64, 64, 1, 1))
    (task,) = (task for task in read_model(net.case().model).tasks if task.steps[0].operator == "conv")
    assert (SPACES["sparse"] in spaces_for(task, TARGETS[0])) == has_zeros
    assert seeded_inputs(task)[0].rectified == has_zeros


def test_records_do_not_tell_a_rectified_task_from_its_twin():
    assert layer() != layer(rectified=False)
    assert layer().signature == layer(rectified=False).signature


@pytest.mark.parametrize(("name", "is_default"), [("x86-64-v3", True), ("x86-64-v4", False), ("aarch64-linux", False)])
def test_it_is_a_default_only_where_its_estimate_was_checked(name, is_default):
    defaults = default_schedules(layer(), parse_target(name, 1)).values()
    assert any(instance.candidate.space == "sparse" for instance in defaults) == is_default


@pytest.mark.parametrize(
    ("spaces", "is_tried"), [(("direct", "sparse"), True), (("sparse", "direct"), True), (("direct", "direct"), False)]
)
def test_the_whole_model_tries_a_slower_rival_if_its_data_may_turn_the_order(spaces, is_tried):
    best, rival = (
        adapt(SPACES[space], layer(), TARGETS[0], {"prefetch_results": fetches})
        for space, fetches in zip(spaces, (False, True), strict=True)
    )
    ranked = [
        SimpleNamespace(instance=best, score=SimpleNamespace(seconds=1)),
        SimpleNamespace(instance=rival, score=SimpleNamespace(seconds=1.5)),
    ]
    histories = {layer(): SimpleNamespace(in_layouts=lambda _: ranked)}
    plan = Selection(TARGETS[0], {"group": best})
    assert runners_up(plan, histories, 0, on_real_data=True).instances == {"group": rival if is_tried else best}
    ranked[1].score.seconds = 1.01  # on seeded data, even the closest is tried only if the zeros do not matter
    assert runners_up(plan, histories, 0, on_real_data=False).instances == {"group": best if is_tried else rival}


def chain(random, width):
    t, channels = Tracer(), pick(random, 40, 64, 96)
    x = pointwise(t, t.rectified(t.input(pick(random, 1, 2), pick(random, 32, 80), 5, width)), channels)
    x = t.relu(convolution(t, random, with_epilogue(t, x, random, 1), channels, channels, taps=(3,), dilations=(1,)))
    with_epilogue(t, pointwise(t, x, pick(random, 43, 64, 104)), random, 1)
    return t.task()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 18))])
def test_layers_of_a_band_skip_zeros_too(seed):
    random, target, found = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)], None
    task = chain(random, extent_of(Size(0, "w", 3, 19)) if seed % 2 else 11)
    if seed % 2:
        while not found:
            found = random_ranged_kernel(SPACES["bands"], task, target, random, skips_zeros)
        for sizes in valid_sizes(task, random, 3):
            check_kernel(task, found[1], target, random, 2e-5, sizes=sizes)
        return
    while not (found and skips_zeros(found)):
        found = instantiate(SPACES["bands"], task, target, {}, lambda _, options: pick(random, *options))
    check_kernel(task, lower(found, awkward_views(found, random)), target, random, 2e-5)


def skips_zeros(instance):
    return "sparse" in instance.schedule.algorithm
