"""Loop functions run by the interpreter, against NumPy."""

import numpy as np
import pytest

from luthier.errors import LuthierError
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, data_index, guarded
from luthier.ir.index import Index, lane
from luthier.ir.interpreter import interpret
from luthier.ir.loops import Buffer, Load, Narrow
from luthier.ir.types import FLOAT32, INT32
from luthier.ir.verifier import verify_function
from tests.ir import examples

X, Y = Buffer("x", FLOAT32, 4), Buffer("y", FLOAT32, 4)
ONE = Const(1.0, FLOAT32)


def run(builder, others=()):
    """What y holds afterwards. Both arrays are longer than their buffers, which must not excuse an overrun."""
    arrays = {X: np.arange(1, 9, dtype=np.float32), Y: np.zeros(8, np.float32), **dict(others)}
    interpret(builder.finish(), arrays)
    return arrays[Y][:4].tolist()


def test_accumulators_and_masked_loads():
    function, x, y = examples.row_norms()
    arrays = {x: np.random.default_rng(0).normal(size=(3, 10)).astype(np.float32), y: np.zeros(3, np.float32)}
    interpret(function, arrays)
    np.testing.assert_allclose(arrays[y], np.linalg.norm(arrays[x], axis=1), rtol=1e-6)


def test_scratch_conditions_and_varying_bounds():
    function, x, y, heads = examples.reversed_tiles()
    arrays = {x: np.arange(10, dtype=np.float32), y: np.zeros(10, np.float32), heads: np.zeros(4, np.int32)}
    interpret(function, arrays)
    assert arrays[y].tolist() == [3, 2, 1, 0, 7, 6, 5, 4, 9, 8]
    assert arrays[heads].view(np.float32).tolist() == [0, 1, 4, 5]


def test_scratch_does_not_outlast_a_work_item():
    builder, scratch = Builder("f", 4), Buffer("scratch", FLOAT32, 1, "scratch")
    with builder.when(-builder.item[0]):
        builder.store(scratch, Index.of(0), ONE)
    builder.store(Y, builder.item[0], Load(scratch, Index.of(0)))
    np.testing.assert_array_equal(run(builder), [1, np.nan, np.nan, np.nan])


def test_a_register_keeps_its_value_and_a_load_is_made_again():
    builder, load = Builder("f"), Load(X, lane(4))
    before = builder.let(load)
    builder.store(X, lane(4), ONE)
    builder.store(Y, lane(4), before * 10.0 + load)
    assert run(builder) == [11, 21, 31, 41]


def test_a_narrowed_vector_under_a_guard():
    builder = Builder("f")
    builder.store(Y, lane(3), guarded([lane(3) - 1], Narrow(Load(X, lane(4)), 3), 9.0))
    assert run(builder) == [9, 2, 3, 0]


@pytest.mark.parametrize("shift", [-1, 1])
def test_one_lane_out_of_bounds(shift):
    reader, writer = Builder("f"), Builder("f")
    reader.store(Y, lane(4), Load(X, lane(4) + shift))
    writer.store(Y, lane(4) + shift, ONE)
    with pytest.raises(IndexError, match="'x' of 4 elements is read"):
        run(reader)
    with pytest.raises(IndexError, match="'y' of 4 elements is written"):
        run(writer)


def test_a_loop_may_not_leave_its_range():
    builder = Builder("f")
    with builder.loop("i", 3, begin=-1) as i:
        builder.store(Y, i + 1, ONE)
    with pytest.raises(IndexError, match="outside"):
        run(builder)


def test_a_bound_from_data():
    builder, count = Builder("f"), Buffer("count", INT32, 1)
    with builder.loop("i", data_index(Load(count, Index.of(0)), 5, "too many")) as i:
        builder.store(Y, i, ONE)
    verify_function(builder.finish())
    assert run(builder, {count: np.array([3], np.int32)}) == [1, 1, 1, 0]
    with pytest.raises(IndexError, match="too many"):
        run(builder, {count: np.array([5], np.int32)})


@pytest.mark.parametrize("array", [None, np.zeros(4), np.zeros(3, np.float32), np.zeros(8, np.float32)[::2]])
def test_unfit_arrays_are_refused(array):
    builder = Builder("f")
    builder.store(Y, lane(4), ONE)
    with pytest.raises(LuthierError, match="'y' needs a contiguous array of at least 4 float32"):
        run(builder, {Y: array})
