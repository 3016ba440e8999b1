"""NEON's clamps, float16 epilogues, joined stores of bytes and zipped depthwise rows, under qemu."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.mca.assembly import blocks_of, loops_of, uses_stack
from luthier.codegen import assembly_text
from luthier.graph.layouts import storage_of
from luthier.ir.evaluate import evaluate
from luthier.ir.printer import format_function
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt, instantiate
from tests.emulation import CPUS
from tests.schedules.harness import Tracer, arm_target, awkward_views, run_kernel
from tests.schedules.test_narrow_spaces import seeds
from tests.sizes import test_convolutions as ranged

HALVES = {"input_layout": "channels-last:f16", "output_layout": "channels-last:f16"}


def convolve(t, channels, size, filters, window, stride=1, groups=1, dtype="float32", pads=None, dilation=1):
    x, weight = t.input(1, channels, *size, dtype=dtype), t.constant(filters, channels // groups, *window, dtype=dtype)
    pads = pads or tuple(taps // 2 for taps in window) * 2
    return t.conv(x, weight, strides=(stride,) * len(size), pads=pads, dilations=(dilation,) * len(size), groups=groups)


def requantised(t, sums):
    scale, shift = (t.constant(sums.shape[1], *(1,) * (len(sums.shape) - 2)) for _ in range(2))
    return t.saturate(t.scale_shift(sums, scale, shift, borders=()), to="int8")


def run(instance, inputs, random, views=None):
    """The kernel's result and the definition's."""
    task, kernel = instance.task, lower(instance, views or preferred_views(instance))
    with np.errstate(all="ignore"):
        expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)))
    return run_kernel(kernel, instance.target, inputs, random), expected


def check_bytes(space, task, cpu, random):
    """Scales are powers of two and shifts are quarters, so that no rounding can excuse a difference."""
    instance = instantiate(SPACES[space], task, arm_target(cpu), {}, lambda _, each: each[random.integers(len(each))])
    inputs = [random.integers(-128, 128, operand.shape).astype(operand.dtype.numpy) for operand in task.inputs]
    for number in (number for number, operand in enumerate(task.inputs) if operand.dtype.is_float):
        is_scale = number == 2 or not task.inputs[number].shape
        exponents = random.integers(-9, -6, inputs[number].shape) if number == 2 else -1
        inputs[number] = np.array(2.0**exponents if is_scale else inputs[number] / 4, np.float32)
    actual, expected = run(instance, inputs, random, awkward_views(instance, random) if random.integers(2) else None)
    np.testing.assert_array_equal(actual, expected, err_msg=f"{task.signature} {instance.candidate}")
    assert len(np.unique(expected)) > 4


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_depthwise_bytes_are_exact_for_any_window(seed):
    random, t = np.random.default_rng(seed), Tracer()
    window = (*[2] * (seed % 5 == 4), (3, 5, 2, 9, 4, 7)[seed % 6], int(random.integers(1, 5)))
    channels, stride, dilation = int(random.integers(5, 30)), *map(int, random.integers(1, 3, 2))
    size = tuple(dilation * taps + int(random.integers(8)) for taps in window)
    pads = tuple(int(random.integers(taps + 1)) for taps in window * 2)
    requantised(t, convolve(t, channels, size, channels, window, stride, channels, "int8", pads, dilation))
    check_bytes("depthwise", t.task(), "cortex-a76", random)


@pytest.mark.parametrize("seed", seeds(3, 12))
def test_requantised_products_and_residuals_are_exact(seed):
    random, t = np.random.default_rng(seed), Tracer()
    y = requantised(t, convolve(t, 12, (3, 9), int(random.integers(16, 45)), (1, 1), dtype="int8"))
    if seed % 2:
        t.scaled_sum(y, t.constant(), t.input(*y.shape, dtype="int8"), t.constant(), t.constant())
        t.saturate(next(reversed(t.builder.producers)), to="int8")
    check_bytes("direct", t.task(), [*CPUS][seed % len(CPUS)], random)


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_the_taps_of_a_first_layer_share_their_pixels(seed):
    random, t, cpu = np.random.default_rng(seed), Tracer(), [*CPUS][(seed + 1) % len(CPUS)]
    dtype, taps = ("float32", "int8")[seed % 2], (3, 7, 2, 5)[seed % 4]
    convolve(t, 3, (5, 27), 19, (3, taps), 1 + seed // 2 % 2, dtype=dtype)
    layout = "plain:f16" if seed % 12 == 0 else "plain"
    given = {"input_layout": layout, "halo": True} if seed % 2 else {"input_layout": layout}
    instance = instantiate(
        SPACES["direct"], t.task(), arm_target(cpu), given, lambda _, each: each[random.integers(len(each))]
    )
    inputs = [random.integers(-3, 4, operand.shape).astype(dtype) for operand in instance.task.inputs]
    assert instance.schedule.layouts[0] == layout and "channel" in format_function(
        lower(instance, preferred_views(instance)).phases[0]
    )
    np.testing.assert_array_equal(*run(instance, inputs, random), err_msg=str(instance.candidate))


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_depthwise_bytes_are_exact_at_sizes_that_vary(seed):
    target = arm_target("cortex-a76")
    target = replace(target, features=target.features - {"fullfp16"})  # which would round the results
    ranged.check_bytes(("depthwise", "depthwise-3d", "bands")[seed % 3], target, np.random.default_rng(seed), 3)


@pytest.mark.parametrize(("channels", "answers"), [(8, {}), (8, HALVES), (136, HALVES)])
def test_clamps_keep_nans_and_ignore_bounds_that_are_nan(channels, answers):
    t, random = Tracer(), np.random.default_rng(0)
    sums = t.add(convolve(t, channels, (4, 16), 16, (1, 1)), t.constant(16, 1, 1))
    t.clip(t.add(sums, t.input(*sums.shape)), t.constant(), t.constant())
    instance = adapt(SPACES["direct"], t.task(), arm_target("cortex-a76"), answers)
    assert answers.items() <= dict(instance.candidate.choices).items()
    inputs = [random.integers(-2, 3, operand.shape).astype(np.float32) for operand in instance.task.inputs]
    inputs[0][0, 0, 0, 0], inputs[2][:2, 0, 0] = np.nan, (1e9, -1e9)
    inputs[3][0, :2], inputs[1][:2] = 0, 0
    largest = 65504 if answers else np.inf
    for bounds in ((0, 6), (np.nan, 3), (-np.inf, np.nan), (2, -2), (1e9, np.inf)):
        actual, expected = run(instance, [*inputs[:4], *map(np.float32, bounds)], random)
        np.testing.assert_array_equal(actual, np.clip(expected, -largest, largest), err_msg=str(bounds))
        assert np.isnan(actual[0, :, 0, 0]).all()


# Channels, size, filters, taps, stride and groups, from MobileNetV2.
LAYERS = {
    "depthwise": (96, 112, 96, 3, 2, 96),
    "short-sum": (24, 56, 144, 1, 1, 1),
    "wide-depthwise": (144, 56, 144, 3, 1, 144),
    "first": (3, 224, 32, 3, 2, 1),
    "few-pixels": (160, 7, 960, 1, 1, 1),
}
EXTENSIONS = {"f32": (), "f16": ("fullfp16",), "int8": ("dotprod",), "i8mm": ("dotprod", "i8mm")}


@pytest.mark.parametrize("kind", EXTENSIONS)
@pytest.mark.parametrize(
    "layer", [pytest.param(name, marks=[pytest.mark.slow] * (n > 1)) for n, name in enumerate(LAYERS)]
)
def test_default_loops_never_spill_with_their_epilogues(kind, layer):
    t, target, dtype = Tracer(), arm_target("cortex-a76"), "float32" if kind[0] == "f" else "int8"
    channels, size, filters, taps, stride, groups = LAYERS[layer]
    sums = convolve(t, channels, (size, size), filters, (taps, taps), stride, groups, dtype)
    if dtype == "int8":
        requantised(t, sums)
    else:
        t.clip(t.add(sums, t.constant(filters, 1, 1)), t.constant(), t.constant())
    target = replace(target, features=target.features - {"dotprod", "fullfp16"} | {*EXTENSIONS[kind]})
    best = min(default_schedules(t.task(), target, False).values(), key=lambda instance: instance.schedule.seconds)
    assert bool(storage_of(best.schedule.layouts[0])) == (kind == "f16")
    blocks = blocks_of(assembly_text({"kernel": lower(best, preferred_views(best)).phases[-1]}, target))
    products = ("sdot", "smmla") if dtype == "int8" else "fmla"
    loops = [[line for block in loop for line in block.instructions] for loop in loops_of(blocks)]
    hot = [line for loop in loops if any(line.startswith(products) for line in loop) for line in loop]
    assert sum(line.startswith(products) for line in hot) >= 24
    assert not [*filter(uses_stack, hot)], best.candidate
