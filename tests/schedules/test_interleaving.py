"""Interleaving the steps of an epilogue changes no bit of its results."""

import numpy as np
import pytest

from luthier.graph.layouts import View
from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import Unary, guarded
from luthier.ir.index import lane
from luthier.ir.loops import Assign, statements
from luthier.ir.types import FLOAT32
from luthier.schedules.cpu.interleaving import interleaved_loop
from luthier.schedules.kernel import Kernel
from tests.schedules.harness import TARGETS, run_kernel

ROWS, LANES = 12, 4
X, Y = (Operand.of(name, FLOAT32, View.dense((ROWS, LANES))) for name in "xy")


def at(row):
    return row, lane(LANES)


# Each row's value, and whether rows may go together.
VALUES = {
    "swish": (lambda row: (x := X.load(at(row))) / (Unary("exp", -x) + 1), True),
    "rare arguments": (lambda row: Unary("tanh", Unary("sin", X.load(at(row)) * 2e4)), True),
    "guarded": (lambda row: Unary("erf", guarded([row - 5], Unary("exp", X.load(at(row - 5))), 0.5)), True),
    "recurrence": (lambda row: Unary("tanh", X.load(at(row)) + guarded([row - 1], Y.load(at(row - 1)), 0)), False),
}


@pytest.mark.parametrize("is_neon", [False, True])
@pytest.mark.parametrize("name", VALUES)
def test_results_are_those_of_a_plain_loop(name, is_neon):
    (value, is_free), random = VALUES[name], np.random.default_rng(0)
    plain, woven = Builder("plain", 1), Builder("woven", 1)
    with plain.loop("row", ROWS) as row:
        Y.store(plain, at(row), value(row))
    interleaved_loop(woven, "row", ROWS, lambda row: Y.store(woven, at(row), value(row)), is_neon)
    assert any(isinstance(statement, Assign) for statement in statements(woven.finish().body)) == is_free
    inputs = [random.standard_normal((ROWS, LANES), np.float32)]
    expected, found = (run_kernel(Kernel((X, Y), (b.finish(),)), TARGETS[0], inputs, random) for b in (plain, woven))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found, expected)
