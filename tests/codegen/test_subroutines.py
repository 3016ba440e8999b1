"""Subroutines, compiled apart from their callers, against NumPy."""

import ctypes

import numpy as np
import pytest

from luthier.codegen import UNNAMED, compile_apart, define
from luthier.ir.builder import Builder
from luthier.ir.expressions import data_index, guarded
from luthier.ir.index import lane
from luthier.ir.loops import Buffer, Load
from luthier.ir.types import FLOAT32, INT32
from luthier.ir.verifier import verify_function
from luthier.target import host_target
from luthier.toolchain import link_objects

ROWS, WIDTH, LANES = 12, 5, 4
SOURCE, RESULT = (Buffer(name, FLOAT32, ROWS * WIDTH * LANES) for name in ("source", "result"))
PICKS = Buffer("picks", INT32, ROWS)


def adding(bands):
    """Adds to each row the row above, and a rotation of the row that `picks` names."""
    builder = Builder("add", bands)
    with builder.loop("row", ROWS // bands) as step, builder.subroutine(), builder.loop("column", WIDTH) as column:
        row = builder.item[0] * (ROWS // bands) + step

        def place(y, x):
            return (y * WIDTH + x) * LANES + lane(LANES)

        above = guarded([row - 1], Load(SOURCE, place(row - 1, column)), 0)
        builder.store(RESULT, place(row, column), Load(SOURCE, place(row, column)) + above)
        with builder.subroutine():
            picked = Load(SOURCE, place(data_index(Load(PICKS, row), ROWS, "no such row"), (column + row) % WIDTH))
            builder.store(RESULT, place(row, column), Load(RESULT, place(row, column)) + picked)
    return builder.finish()


def compiled(function):
    verify_function(function)
    symbols, objects = compile_apart({function: define(UNNAMED, function, host_target())}, host_target())
    return symbols[function], objects


@pytest.mark.parametrize("bands", [1, 3, ROWS])
def test_subroutines_get_their_callers_variables_and_report_errors(bands, tmp_path):
    function, random, path = adding(bands), np.random.default_rng(bands), tmp_path / "add.so"
    symbol, objects = compiled(function)
    path.write_bytes(link_objects(objects, host_target().platform))
    source, picks = random.random((ROWS, WIDTH, LANES), np.float32), random.integers(ROWS, size=ROWS, dtype=np.int32)
    arrays = {SOURCE: source, PICKS: picks, RESULT: np.zeros_like(source)}

    def run():
        pointers = (ctypes.c_void_p * 3)(*(arrays[buffer].ctypes.data for buffer in function.parameters))
        return ctypes.CDLL(str(path))[symbol](pointers, ctypes.c_int64(0), ctypes.c_int64(bands), None)

    assert run() == 0
    rotated = [np.roll(source[pick], -row, axis=0) for row, pick in enumerate(picks)]
    np.testing.assert_array_equal(arrays[RESULT], source + np.pad(source, ((1, 0), (0, 0), (0, 0)))[:-1] + rotated)
    picks[4] = ROWS
    assert run() == 1


def test_callers_with_other_loops_share_a_subroutines_object():
    first, second = (compiled(adding(bands))[1] for bands in (2, 3))
    assert first[:-1] == second[:-1] != []
    assert first[-1] != second[-1]
