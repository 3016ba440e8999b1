"""What LLVM makes of AArch64's default schedules for attention, one row, few filters and the auto-scheduler's tiles."""

import re
from dataclasses import replace

import numpy as np
import pytest

from luthier.codegen import assembly_text
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import space_defaults
from luthier.schedules.lowering import lower, preferred_views
from luthier.target import parse_target
from tests.schedules.harness import Tracer, check_kernel
from tests.schedules.test_machine_code import innermost_loops

BASELINE = parse_target("aarch64-linux", 1)
TARGET = replace(BASELINE, features=BASELINE.features | {"dotprod"})
BY_LANE, PRODUCT, STACK = r"\t(?:fmla|sdot)\t.*\[\d\]", r"\t(?:fmla|sdot)\t", r"\bsp\b"


def default_kernel(space, make):
    make(t := Tracer())
    best = min(space_defaults(SPACES[space], t.task(), TARGET), key=lambda instance: instance.schedule.seconds)
    return best.task, lower(best, preferred_views(best))


def loops_of(space, make):
    """The innermost loops of the default kernel."""
    return innermost_loops(assembly_text({"kernel": default_kernel(space, make)[1].phases[-1]}, TARGET))


def count(pattern, loop):
    return len(re.findall(pattern, loop))


def attention(t, queries):
    keys = (t.input(1, 4, 96, 64) for _ in range(2))
    t.attention(t.input(1, 4, queries, 64), *keys, t.input(1, 1, 1, 96), scale=0.125)


def upsampling(t):
    geometry = {"strides": (8,), "starts": (4,), "extents": (384,), "dilations": (1,), "groups": 1}
    t.conv_transpose(t.input(1, 64, 48), t.constant(64, 32, 16), **geometry)


def einsum(t):
    t.einsum(t.input(30, 64), t.input(32, 64), labels=((0, 1), (2, 1)), kept=(0, 2))


def nbit(t, rows, rounded, zeros=False):
    weights = t.constant(96, 256, dtype="uint8"), t.constant(96, 16), *[t.constant(96, 8, dtype="uint8")] * zeros
    t.nbit_matmul(t.input(rows, 512), *weights, rounded=rounded, bits=4, block=32, depth=512, zero=8)


def lstm(t):
    operands = t.input(2, 1, 64), t.constant(256, 64), t.input(9, 1, 256), t.constant(64), t.input(dtype="uint8")
    t.recurrent_step(*operands, backwards=False)


def bytes_with_zero_points(t):
    t.matmul(t.input(1, 64), t.constant(64, 64, dtype="uint8"), t.constant(64, dtype="uint8"), transposed=False)


# A space, a task, and in its loops the most loads for each product and the fewest sums.
PRODUCTS = {
    "upsampling": ("automatic", upsampling, 0.25, 16),
    "einsum": ("automatic", einsum, 0.25, 16),
    "prompt": ("attention", lambda t: attention(t, 32), 0.3, 16),
    "sole query": ("attention", lambda t: attention(t, 1), 1.05, 8),
    "one row": ("matmul", lambda t: t.matmul(t.input(1, 256), t.constant(256, 128), transposed=False), 1.05, 8),
    "8-bit weights": ("matmul", bytes_with_zero_points, 1.2, 8),
    "lstm": ("recurrent", lstm, 1.05, 8),
    "4-bit floats": ("nbit", lambda t: nbit(t, 1, False), 0.25, 4),
    "4-bit bytes": ("nbit", lambda t: nbit(t, 1, True), 0.8, 4),
    "4-bit floats with zero points": ("nbit", lambda t: nbit(t, 1, False, True), 0.25, 3),
    "4 rows of 4-bit bytes": ("nbit", lambda t: nbit(t, 4, True), 0.45, 8),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_load_by_lane_into_several_sums_and_never_spill(name):
    space, make, loads, sums = PRODUCTS[name]
    loops = [loop for loop in loops_of(space, make) if count(BY_LANE, loop) >= 16]
    assert loops
    for loop in loops:
        assert not count(STACK, loop)
        assert count(r"\tld", loop) <= loads * count(BY_LANE, loop)
        assert len(set(re.findall(PRODUCT + r"(v\d+).*\[\d\]", loop))) >= sums


@pytest.mark.parametrize("name", ["upsampling", "sole query", "8-bit weights", "4-bit floats", "4-bit bytes"])
def test_those_loops_match_the_evaluator_under_emulation(name):
    check_kernel(*default_kernel(*PRODUCTS[name][:2]), TARGET, np.random.default_rng(0), 2e-5)


@pytest.mark.parametrize(("rounded", "most"), [(False, 2.4), (True, 1.0)])
def test_4_bit_codes_take_few_instructions_to_unpack(rounded, most):
    main = max(loops_of("nbit", lambda t: nbit(t, 1, rounded)), key=lambda loop: count(BY_LANE, loop))
    assert count(r"\t(?:and|bic|orr|ushr|fsub)\tv", main) <= most * count(BY_LANE, main)


def test_a_mask_that_rows_share_is_compared_as_a_vector():
    loops = loops_of("attention", lambda t: attention(t, 32))
    assert any(count(r"\tld1r\t", loop) and count(r"\tfcmge\t", loop) for loop in loops)
    assert not any(count(r"\tfcmp\t", loop) for loop in loops)


@pytest.mark.parametrize("filters", [1, 3])
def test_few_filters_load_a_pixel_once_for_a_row_of_taps(filters):
    geometry = {"strides": (1, 1), "pads": (0,) * 4, "dilations": (1, 1), "groups": 1}

    def layer(t):
        t.conv(t.input(1, 32, 8, 38), t.constant(filters, 32, 3, 3), **geometry)

    check_kernel(*default_kernel("few_filters", layer), TARGET, np.random.default_rng(0), 2e-5)
    main = max(loops_of("few_filters", layer), key=lambda loop: count(PRODUCT, loop))
    assert count(r"\tld", main) + count(r"\tldp", main) < count(PRODUCT, main) / 2 and not count(STACK, main)


def test_the_polynomials_of_a_gelu_fit_in_the_registers():
    def layer(t):
        t.gelu(
            t.add(t.matmul(t.input(24, 64), t.constant(64, 64), transposed=False), t.constant(64)), approximate=False
        )

    loops = [loop for loop in loops_of("matmul", layer) if count(r"\tfdiv\t", loop)]
    assert loops and not any(count(STACK, loop) for loop in loops)
