"""ARM's smmla and bfmmla in each template that has them, under qemu and against the evaluator."""

import re
from dataclasses import replace

import numpy as np
import pytest

from luthier.codegen import assembly_text
from luthier.ir.evaluate import evaluate
from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt
from luthier.schedules.splitting import tile_sizes
from tests.schedules.harness import Tracer, arm_target, check_kernel, random_ranged_kernel, run_kernel, valid_sizes
from tests.schedules.test_machine_code import innermost_loops
from tests.schedules.test_narrow_spaces import HALF_SPACES, ByteTracer, check_bytes, random_instance, seeds
from tests.schedules.test_spaces import nbit, pick

BF16 = arm_target("max")
I8MM = replace(BF16, features=BF16.features - {"bf16"})
PRODUCTS = ("direct", "bands", "matmul")


def has_matrices(instance):
    return "mmla" in instance.schedule.algorithm


@pytest.mark.parametrize("seed", seeds(1, 7))
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_bytes_are_exact(name, seed):
    check_bytes(name, I8MM, np.random.default_rng(seed), has_matrices)


@pytest.mark.parametrize("seed", seeds(1, 6))
@pytest.mark.parametrize("name", PRODUCTS)
def test_bfloat16_is_within_its_rounding(name, seed):
    random = np.random.default_rng(seed)
    instance, kernel = random_instance(name, Tracer, BF16, random, has_matrices)
    check_kernel(instance.task, kernel, BF16, random, 2e-2, f"{instance.task.signature} {instance.candidate}")


@pytest.mark.parametrize("seed", seeds(0, 1))
@pytest.mark.parametrize("name", HALF_SPACES)
def test_bfloat16_needs_no_matrices(name, seed):
    def is_wanted(instance):
        return any("bf16" in layout for layout in instance.schedule.layouts) and not has_matrices(instance)

    random = np.random.default_rng(seed)
    instance, kernel = random_instance(name, Tracer, BF16, random, is_wanted)
    check_kernel(instance.task, kernel, BF16, random, 2e-2, f"{instance.task.signature} {instance.candidate}")


@pytest.mark.parametrize("seed", seeds(2, 8))
def test_weights_in_blocks_match_the_evaluator(seed):
    random = np.random.default_rng(seed)
    instance, kernel = random_instance("nbit", Tracer, I8MM, random, has_matrices)
    check_kernel(instance.task, kernel, I8MM, random, note=f"{instance.task.signature} {instance.candidate}")


def ranged_task(name, tracer, random):
    first, second = extent_of(Size(0, "first", 1, 5)), extent_of(Size(1, "second", 1, pick(random, 5, 30)))
    depth, columns = pick(random, 3, 8, 21, 64), pick(random, 3, 16, 37)
    if name == "nbit":
        nbit(tracer, random, (second,))
    elif name == "matmul":
        tracer.matmul(tracer.input(first, second, depth), tracer.constant(depth, columns), transposed=False)
    else:
        geometry = {"strides": (1, pick(random, 1, 2)), "pads": (1,) * 4, "dilations": (1, 1), "groups": 1}
        tracer.conv(tracer.input(1, depth, first, second), tracer.constant(columns, depth, 3, 3), **geometry)
    return tracer.task()


@pytest.mark.parametrize("seed", seeds(0, 2))
@pytest.mark.parametrize("name", ["direct", "matmul", "nbit"])
def test_sizes_may_vary(name, seed):
    random, found, is_half = np.random.default_rng(seed), None, name != "nbit" and seed % 2
    target = BF16 if is_half else I8MM
    while not found:
        ranged = ranged_task(name, Tracer() if is_half or name == "nbit" else ByteTracer("int8"), random)
        found = random_ranged_kernel(SPACES[name], ranged, target, random, has_matrices)
    instance, kernel = found
    assert not kernel.is_fallback
    for sizes in valid_sizes(ranged, random, 4):
        note = f"{ranged.signature} {instance.candidate}"
        check_kernel(ranged, kernel, target, random, 2e-2 if is_half else 1e-5, note, sizes)


@pytest.mark.parametrize("in_matrices", [True, False])
def test_sums_of_bfloat16_keep_float32s_precision(in_matrices):
    """Rounding to odd errs by under one unit in the last place at each addition, and leaves exact sums alone."""
    t, random, depth = Tracer(), np.random.default_rng(0), 1001
    t.matmul(t.input(3, depth), t.constant(depth, 5), transposed=False)
    answers = {"input_layout": "plain:bf16", "output_layout": "plain", "matrix_instruction": in_matrices}
    instance = adapt(SPACES["matmul"], task := t.task(), BF16, answers)
    kernel = lower(instance, preferred_views(instance))
    assert ("bfmmla" if in_matrices else "bfdot") in assembly_text({"kernel": kernel.phases[-1]}, BF16)
    left, right = (random.integers(1, 128, operand.shape).astype(np.float32) for operand in task.inputs)
    left[1] *= 2.0 ** random.integers(-12, 12, depth)
    left[2, 500] = np.nan
    exact = evaluate(task.output, dict(zip(task.tensors, (left, right), strict=False)), precise=True)
    result = run_kernel(kernel, BF16, [left, right], random)
    np.testing.assert_array_equal(result[0], exact[0])
    np.testing.assert_allclose(result[1:], exact[1:], rtol=1e-5)


def test_results_are_rounded_to_the_nearest_bfloat16():
    t = Tracer()
    t.matmul(t.input(2, 2), t.constant(2, 5), transposed=False)
    instance = adapt(SPACES["matmul"], t.task(), BF16, {"input_layout": "plain:bf16", "output_layout": "plain:bf16"})
    kernel = lower(instance, preferred_views(instance))
    assert "bfcvtn" in assembly_text({"kernel": kernel.phases[-1]}, BF16)
    left, right = np.float32([[256, 1], [-256, -1]]), np.float32([[1] * 5, [0.5, 1, 1.5, 3, np.inf]])
    nearest = np.float32([256, 256, 258, 260, np.inf])
    np.testing.assert_array_equal(
        run_kernel(kernel, BF16, [left, right], np.random.default_rng(0)), [nearest, -nearest]
    )


@pytest.mark.parametrize(
    ("taps", "in_matrices"),
    [
        (3, True),
        (3, False),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, True), (7, True), (21, False)]),
    ],
)
def test_a_nan_reaches_only_the_windows_that_hold_it(taps, in_matrices):
    t, random = Tracer(), np.random.default_rng(0)
    geometry = {"strides": (1, 1), "pads": (1,) * 4, "dilations": (1, 1), "groups": 1}
    t.conv(t.input(1, 3, 3, taps + 12), t.constant(4, 3, 2, taps), **geometry)
    answers = {"input_layout": "plain:bf16", "output_layout": "plain", "matrix_instruction": in_matrices}
    instance = adapt(SPACES["direct"], task := t.task(), BF16, answers)
    assert has_matrices(instance) == in_matrices and instance.schedule.layouts[0] == "plain:bf16"
    pixels, weights = (random.integers(1, 9, operand.shape).astype(np.float32) for operand in task.inputs)
    pixels[0, 1, 0, taps + 5] = np.nan
    exact = evaluate(task.output, dict(zip(task.tensors, (pixels, weights), strict=False)), precise=True)
    result = run_kernel(lower(instance, preferred_views(instance)), BF16, [pixels, weights], random)
    np.testing.assert_array_equal(result, exact)


def default_of(layer, is_half):
    channels, size, filters, taps = layer
    t, target = (Tracer(), BF16) if is_half else (ByteTracer("int8"), I8MM)
    if taps:
        geometry = {"strides": (1, 1), "pads": (taps // 2,) * 4, "dilations": (1, 1), "groups": 1}
        t.conv(t.input(1, channels, size, size), t.constant(filters, channels, taps, taps), **geometry)
    else:
        t.matmul(t.input(1, size, channels), t.constant(channels, filters), transposed=False)
    return min(default_schedules(t.task(), target, False).values(), key=lambda found: found.schedule.seconds)


@pytest.mark.parametrize("layer", [(384, 128, 1536, 0), pytest.param((64, 56, 64, 3), marks=pytest.mark.slow)])
@pytest.mark.parametrize("instruction", ["smmla", "bfmmla"])
def test_default_loops_are_matrix_products_and_never_spill(instruction, layer):
    best = default_of(layer, instruction == "bfmmla")
    assembly = assembly_text({"kernel": lower(best, preferred_views(best)).phases[-1]}, best.target)
    loops = [body for body in innermost_loops(assembly) if instruction in body]
    assert loops
    for body in loops:
        arithmetic = re.findall(r"^\t(\w+)\tv\d", body, re.MULTILINE)
        assert arithmetic.count(instruction) >= 0.8 * len(arithmetic) and not re.search(r"\bsp\b", body)


@pytest.mark.parametrize("is_half", [False, True])
def test_one_row_is_multiplied_by_lane(is_half):
    assert not has_matrices(default_of((1024, 1, 1000, 0), is_half))


def test_only_the_last_tile_splits_a_band():
    for extent in range(1, 40):
        for most in (2, 4, 6):
            sizes = [size for size, count in tile_sizes(extent, most, band=2) for _ in range(count)]
            assert (sum(sizes), len(sizes)) == (extent, -(-extent // most))
            assert 0 < min(sizes) <= max(sizes) <= most and not any(size % 2 for size in sizes[:-1])
