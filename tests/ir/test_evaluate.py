"""The evaluator against plain NumPy and Python."""

from itertools import permutations

import numpy as np
import pytest

from luthier.ir import evaluate as evaluation
from luthier.ir import expressions as ex
from luthier.ir.evaluate import evaluate
from luthier.ir.tensors import compute, expand, placeholder, reduce
from luthier.ir.types import BOOL, BY_NAME, FLOAT32, INT32
from tests.ir import examples


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def elementwise(operation, *arrays):
    inputs = {placeholder("x", array.shape, BY_NAME[array.dtype.name]): array for array in arrays}
    return evaluate(compute("y", arrays[0].shape, lambda at: operation(*(x[at] for x in inputs))), inputs)


@pytest.mark.parametrize("terms_at_once", [1, 40, 1 << 22])
@pytest.mark.parametrize("precise", [False, True])
def test_a_padded_convolution(monkeypatch, terms_at_once, precise):
    monkeypatch.setattr(evaluation, "_MOST_TERMS_AT_ONCE", terms_at_once)
    y, x, w = examples.padded_convolution()
    arrays = {x: normal(2, 7), w: normal(3, 2, 3)}
    padded = np.pad(arrays[x].astype(np.float64), ((0, 0), (1, 1)))
    total = np.einsum("cok,fck->fo", np.lib.stride_tricks.sliding_window_view(padded, 3, 1)[:, ::2], arrays[w]).ravel()
    actual = evaluate(y, arrays, precise)
    assert actual.dtype == (np.float64 if precise else np.float32)
    np.testing.assert_allclose(actual, total / (1 + np.exp(-total)), atol=1e-13 if precise else 2e-6, rtol=0)


def test_indices_from_data_are_checked_and_survive_inlining():
    picked, table, rows = examples.gather()
    bindings = {table: table.__getitem__, rows: rows.__getitem__}
    transposed = compute("t", (3, 4), lambda at: expand(picked, at[::-1], bindings))
    arrays = {table: normal(5, 3), rows: np.array([4, -1, 0, -5], np.int32)}
    expected = arrays[table][arrays[rows]][:, [0, 0, 1]] - (np.arange(3, dtype=np.float32) - 0.5)
    np.testing.assert_array_equal(evaluate(picked, arrays), expected)
    np.testing.assert_array_equal(evaluate(transposed, arrays), expected.T)
    for bad in (5, -6):
        with pytest.raises(IndexError, match="no such row"):
            evaluate(transposed, arrays | {rows: np.array([0, 0, bad, 0], np.int32)})


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 1, 4), (1, 1, 1), (2, 0, 3)])
def test_every_transpose(shape):
    x, array = placeholder("x", shape, FLOAT32), normal(*shape)
    for order in permutations(range(3)):
        y = compute("y", [shape[axis] for axis in order], lambda at, o=order: x[[at[o.index(n)] for n in range(3)]])
        np.testing.assert_array_equal(evaluate(y, {x: array}), array.transpose(order), strict=True)


def test_diagonals_reversals_and_scalars():
    x, array = placeholder("x", (3, 3), FLOAT32), normal(3, 3)
    for y, expected in [
        (compute("y", (3,), lambda at: x[at[0], at[0]]), array.diagonal()),
        (compute("y", (3, 3), lambda at: x[2 - at[0], at[1]]), array[::-1]),
        (compute("y", (), lambda _: x[1, 2]), array[1, 2]),
    ]:
        np.testing.assert_array_equal(evaluate(y, {x: array}), expected, strict=True)


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_read_out_of_bounds(shift):
    x = placeholder("x", (3,), FLOAT32)
    with pytest.raises(IndexError, match="out of bounds"):
        evaluate(compute("y", (3,), lambda at: x[at[0] + shift]), {x: normal(3)})


@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize(
    ("reducer", "reference", "initial"),
    [("add", np.sum, 0), ("multiply", np.prod, 1), ("min", np.min, np.inf), ("max", np.max, -np.inf)],
)
def test_reductions(length, reducer, reference, initial):
    x, array = placeholder("x", (length, 3), FLOAT32), normal(length, 3)
    y = reduce("y", reducer, (3,), (length,), lambda at, over: x[over[0], at[0]])
    np.testing.assert_allclose(evaluate(y, {x: array}), reference(array, 0, initial=initial), rtol=1e-5)


def test_integer_division_rounds_towards_zero():
    a, b = np.array([[7, -7, 7, -7, 7], [2, 2, -2, -2, 0]], np.int32)
    assert elementwise(lambda x, y: x / y, a, b).tolist() == [3, -3, -3, 3, 0]
    assert elementwise(lambda x, y: ex.Binary("remainder", x, y), a, b).tolist() == [1, -1, 1, -1, 0]


@pytest.mark.parametrize("operation", [ex.minimum, ex.maximum])
def test_nan_survives_as_the_second_operand(operation):
    a, b = np.array([[np.nan, 1], [1, np.nan]], np.float32)
    np.testing.assert_array_equal(elementwise(operation, a, b), [1, np.nan])


def test_conversions():
    values = np.array([-2.5, -0.0, 0.5, 1.5], np.float32)
    assert elementwise(lambda x: ex.Cast(x, INT32), values).tolist() == [-2, 0, 0, 1]
    assert elementwise(lambda x: ex.Cast(x, BOOL), values).tolist() == [True, False, True, True]
    assert elementwise(lambda x: ex.Unary("round", x), values).tolist() == [-2, 0, 0, 2]
    assert elementwise(lambda x: ex.Reinterpret(x, INT32), values)[1:3].tolist() == [-(1 << 31), 0x3F000000]


def test_multiply_add_rounds_once():
    values = np.array([1 + 2**-13], np.float32)
    assert elementwise(lambda x: ex.MultiplyAdd(x, x, -1.0), values)[0] == 2**-12 + 2**-26
    assert elementwise(lambda x: x * x - 1.0, values)[0] == 2**-12
