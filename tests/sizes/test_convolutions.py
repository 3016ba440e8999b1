"""Direct and depthwise convolutions, and bands of them, whose batch, depth, height and width vary."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from luthier.graph.layouts import storage_of
from luthier.ir.evaluate import evaluate
from luthier.ir.extents import extent_of, larger
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.space import adapt
from tests.emulation import CPUS
from tests.schedules.harness import (
    TARGETS,
    Tracer,
    arm_target,
    check_kernel,
    random_ranged_kernel,
    run_kernel,
    valid_sizes,
)
from tests.schedules.test_narrow_spaces import BYTE_TARGETS, HALF_TARGETS, ByteTracer
from tests.schedules.test_spaces import pick, pointwise, with_epilogue
from tests.sizes.harness import RangedNet, check_sizes
from tests.sizes.test_products import algorithms


def image(t, random, channels):
    batch, height, width = (extent_of(Size(*size)) for size in [(0, "n", 1, 2), (1, "h", 1, 7), (2, "w", 1, 37)])
    forms = (batch, height, width), (1, height, width), (batch, 5, 11), (batch, 1, width), (1, 1, (width + 1) // 2 * 3)
    images, *plane = pick(random, *forms)
    return t.input(images, channels, *plane)


def volume(t, random, channels):
    batch, depth, width = (extent_of(Size(*size)) for size in [(0, "n", 1, 2), (1, "d", 1, 5), (2, "w", 1, 19)])
    forms = (batch, depth, 5, width), (1, depth, depth + 1, 7), (2, 5, 6, 11), (1, 5, 1, 17), (1, 1, depth, width)
    images, *extents = pick(random, *forms)
    return t.input(images, channels, *extents)


def anything(t, random, channels):
    shape = pick(random, (2, channels, 5, 23), (1, channels, 1, 419))
    return t.input(*shape) if random.integers(4) == 0 else pick(random, image, volume)(t, random, channels)


def convolution(t, random, x, filters, groups=1):
    window, strides, dilations, pads = [], [], [], []
    for extent in x.shape[2:]:
        taps = 1 if extent == 1 else pick(random, 1, 2, 3, 3, 3, 5, *[35] * (set(x.shape[2:-1]) == {1}))
        stride, dilation = pick(random, 1, 1, 2, 2, 3), pick(random, 1, 1, 1, 2)
        reach = (taps - 1) * dilation + 1
        same = larger(reach - 1 - (extent - 1) % stride, 0)  # as auto_pad has it, which varies with a stride
        ends = (reach // 2,) * 2, (same // 2, same - same // 2), (0, reach // 2), (reach, 1)
        pads.append((0, 0) if extent == 1 or (taps < 3 and random.integers(2)) else pick(random, *ends))
        window, strides, dilations = [*window, taps], (*strides, stride), (*dilations, dilation)
    weight = t.constant(filters, x.shape[1] // groups, *window)
    pads = tuple(pad for side in zip(*pads, strict=True) for pad in side)
    return t.conv(x, weight, strides=strides, pads=pads, dilations=dilations, groups=groups)


def direct(t, random):
    groups = pick(random, 1, 1, 1, 2)
    x, filters = image(t, random, groups * pick(random, 1, 3, 7, 32, 128)), groups * pick(random, 5, 17, 32)
    value = convolution(t, random, x, filters, groups) if random.integers(4) else pointwise(t, x, filters)
    with_epilogue(t, value, random, 1)


def depthwise(t, random, source=image):
    channels = pick(random, 2, 16, 19, 48)
    with_epilogue(t, convolution(t, random, source(t, random, channels), channels, channels), random, 1)


def direct_in_3d(t, random):
    groups = pick(random, 1, 1, 1, 2)
    x = volume(t, random, groups * pick(random, 1, 3, 7, 32))
    with_epilogue(t, convolution(t, random, x, groups * pick(random, 5, 17, 32), groups), random, 1)


def small_groups(t, random):
    groups = pick(random, 2, 3, 5, 9)
    channels = groups * pick(random, 2, 4, 8)
    with_epilogue(t, convolution(t, random, anything(t, random, channels), channels, groups), random, 1)


def few_filters(t, random):
    x = anything(t, random, pick(random, 9, 16, 24, 32))
    with_epilogue(t, convolution(t, random, x, pick(random, 1, 3, 5)), random, 1)


def sparse(t, random):
    channels, columns = pick(random, 32, 80), pick(random, 43, 64, 104)
    x = t.rectified(anything(t, random, channels))
    if random.integers(3):
        with_epilogue(t, convolution(t, random, x, columns), random, 1)
    else:
        t.matmul(t.rectified(t.input(*x.shape[2:], channels)), t.constant(channels, columns), transposed=False)


def bands(t, random):
    expand, project = pick(random, (True, True), (True, False), (False, True))
    channels = pick(random, 5, 16, 19)
    value = image(t, random, pick(random, 3, 16) if expand else channels)
    if expand:
        first = convolution(t, random, value, channels) if value.shape[1] == 3 else pointwise(t, value, channels)
        value = with_epilogue(t, first, random, 1)
    value = with_epilogue(t, convolution(t, random, value, channels, channels), random, 1)
    if project:
        with_epilogue(t, pointwise(t, value, pick(random, 7, 32)), random, 1)


# The space and the maker of each kind of task.
KINDS = {
    "direct": ("direct", direct),
    "depthwise": ("depthwise", depthwise),
    "bands": ("bands", bands),
    "direct-3d": ("direct", direct_in_3d),
    "depthwise-3d": ("depthwise", partial(depthwise, source=volume)),
    "small-groups": ("depthwise", small_groups),
    "few-filters": ("few_filters", few_filters),
    "sparse": ("sparse", sparse),
}
COMMON, RARE, FLOATS_ONLY = [*KINDS][:3], [*KINDS][3:], ("small-groups", "few-filters", "sparse")


def cases(names, quick, slow):
    return [pytest.param(name, n, marks=[pytest.mark.slow] * (n >= quick)) for name in names for n in range(slow)]


def random_kernel(name, make_tracer, target, random, wanted=lambda instance: True):
    """A ranged task, its kernel and a note that describes them."""
    space, make = KINDS[name]
    while True:
        make(tracer := make_tracer(), random)
        if found := random_ranged_kernel(SPACES[space], ranged := tracer.task(), target, random, wanted):
            instance, kernel = found
            assert not kernel.is_fallback
            return ranged, kernel, f"{ranged.signature} {instance.candidate} {[x.view for x in kernel.operands]}"


def check_floats(name, target, random, tolerance, count=6, wanted=lambda instance: True):
    ranged, kernel, note = random_kernel(name, Tracer, target, random, wanted)
    for sizes in valid_sizes(ranged, random, count):
        check_kernel(ranged, kernel, target, random, tolerance, note, sizes)


def check_bytes(name, target, random, count=6):
    activations = "int8" if target.has_lane_products else "uint8"
    ranged, kernel, note = random_kernel(name, lambda: ByteTracer(activations), target, random)

    def draw(operand):
        if operand.dtype.is_float:
            return (random.standard_normal(operand.shape) * (1 if operand.shape else 1e-3)).astype(np.float32)
        return random.integers(*operand.dtype.limits, operand.shape, operand.dtype.numpy, endpoint=True)

    for sizes in valid_sizes(ranged, random, count):
        task = ranged.at(sizes)
        inputs = [draw(operand) for operand in task.inputs]
        expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)))
        # Between the layers of a block, a tie may round the other way.
        error = (2e-2 if name == "bands" else 1e-5) * np.abs(expected).max()
        actual = run_kernel(kernel, target, inputs, random, sizes)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error, err_msg=f"{note} {sizes}")


def reads_halves(instance):
    return any(map(storage_of, instance.schedule.layouts[:-1]))


@pytest.mark.parametrize(("name", "seed"), [*cases(COMMON, 4, 24), *cases(RARE, 1, 8)])
def test_random_choices_match_the_evaluator(name, seed):
    target = replace(TARGETS[seed % len(TARGETS)], threads=1 + seed % 2)
    check_floats(name, target, np.random.default_rng(seed), 2e-5)


@pytest.mark.parametrize(("name", "seed"), [*cases(COMMON, 1, 10), *cases(RARE[:2], 0, 2)])
def test_products_of_bytes_are_exact(name, seed):
    check_bytes(name, BYTE_TARGETS[seed % len(BYTE_TARGETS)], np.random.default_rng(100 + seed))


@pytest.mark.parametrize(("name", "seed"), [*cases(COMMON, 1, 5), *cases(RARE, 0, 1)])
def test_bfloat16_is_within_its_rounding(name, seed):
    target = HALF_TARGETS[seed % len(HALF_TARGETS)]
    check_floats(name, target, np.random.default_rng(200 + seed), 2e-2, wanted=reads_halves)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cpu"), [(name, cpu) for name in KINDS for cpu in CPUS if name in COMMON or cpu == "cortex-a76"]
)
def test_each_precision_on_emulated_arm(name, cpu):
    random, target = np.random.default_rng([[*KINDS].index(name), [*CPUS].index(cpu)]), arm_target(cpu)
    exact = replace(target, features=target.features - {"fullfp16"})
    check_floats(name, exact, random, 2e-5, 3)
    if name not in FLOATS_ONLY:
        check_bytes(name, exact, random, 3)
    if target.half:
        check_floats(name, target, random, 6e-3, 3, reads_halves)


@pytest.mark.parametrize("most", [40, 1_000_000])
@pytest.mark.parametrize(("pads", "usual", "margin"), [((1, 1), 20, (1, 1)), ((0, 1), 21, (0, 1)), ((0, 0), 20, None)])
def test_a_halo_is_what_any_size_needs_and_no_more(pads, usual, margin, most):
    size, t = Size(0, "w", 3, most), Tracer()
    geometry = {"strides": (1, 2), "pads": (0, pads[0], 0, pads[1]), "dilations": (1, 1), "groups": 1}
    t.conv(t.input(1, 16, 1, extent_of(size)), t.constant(16, 16, 1, 3), **geometry)
    schedule = adapt(SPACES["direct"], t.task().at({size: usual}), TARGETS[0], {"halo": True}).schedule
    assert schedule.halos_for(t.task()) == ({0: ((0, 0),) * 3 + (margin,)} if margin else {})


@pytest.mark.slow
def test_a_mobile_network_at_every_width_from_0(tmp_path):
    net = RangedNet(height=(1, 9), width=(0, 34))
    x = net.Relu(net.Conv(net.ranged(1, 3, "height", "width"), net.normal(16, 3, 3, 3), strides=[2, 1], pads=[2] * 4))
    x = net.Relu(net.Conv(x, net.normal(16, 1, 3, 3), group=16, strides=[2, 2], auto_pad="SAME_UPPER"))
    net.Conv(net.Conv(x, net.normal(24, 16, 1, 1)), net.normal(8, 24, 3, 3), strides=[2, 2], pads=[1] * 4)
    sizes = [{"height": 1 + width % 9, "width": width} for width in range(34, -1, -1)]
    used = algorithms(check_sizes(net, tmp_path, sizes=sizes, no_winograd=True))
    assert "direct" in used and "fallback" not in used


@pytest.mark.slow
def test_strided_convolutions_over_samples(tmp_path):
    net = RangedNet(batch=(1, 3), samples=(40, 3000))
    x = net.Relu(net.Conv(net.ranged("batch", 1, "samples"), net.normal(32, 1, 10), strides=[5]))
    x = net.Relu(net.Conv(x, net.normal(32, 32, 3), strides=[2]))
    net.Conv(x, net.normal(32, 16, 40), group=2, pads=[20, 20])
    used = algorithms(check_sizes(net, tmp_path, sizes=10, no_winograd=True))
    assert "direct" in used and "fallback" not in used


@pytest.mark.slow
def test_a_video_network_runs_on_templates(tmp_path):
    net, same = RangedNet(frames=(2, 7), width=(2, 21)), {"pads": [1] * 6}
    x = net.Relu(net.Conv(net.ranged(1, 3, "frames", 6, "width"), net.normal(32, 3, 3, 3, 3), **same))
    x = net.MaxPool(x, kernel_shape=[2, 2, 2], strides=[2, 2, 2])
    x = net.Conv(
        net.Conv(x, net.normal(32, 1, 3, 3, 3), group=32, **same), net.normal(32, 2, 1, 3, 3), group=16, **same
    )
    x = net.Relu(net.ConvTranspose(x, net.normal(32, 16, 2, 4, 4), net.normal(16), strides=[1, 2, 2], **same))
    net.Conv(x, net.normal(2, 16, 3, 3, 3), **same)
    description = check_sizes(net, tmp_path, sizes=4, no_winograd=True)
    assert {"direct", "depthwise", "small groups", "few filters"} <= set(algorithms(description))
    assert "fallback" not in algorithms(description) and "conv_transpose" not in str(description)


@pytest.mark.slow
def test_a_window_that_varies_runs_as_plain_loops(tmp_path):
    net = RangedNet(taps=(1, 5))
    net.Conv(net.input(1, 4, 1, 20), net.ranged(8, 4, 1, "taps"))
    assert "fallback" in algorithms(check_sizes(net, tmp_path, sizes=2))
