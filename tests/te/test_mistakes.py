"""Each common mistake is refused, in words that name it."""

import math

import numpy as np
import pytest

from luthier import LuthierError, te

x, whole = te.placeholder((4, 6), name="x"), te.placeholder(4, "int32", name="whole")
k = te.reduce_axis((1, 7), name="k")
y = te.compute(4, lambda i: x[i, 0], name="y")


def over(formula):
    return lambda: te.compute((4, 6), formula, name="y")


MISTAKES = {
    '"y" reads axis 1 of "x", which has 6 elements, at 6 when j = 5': over(lambda i, j: x[i, j + 1]),
    'axis 0 of "x", which has 4 elements, at -1\n': over(lambda i, j: x[-1, j]),
    "at 6 when k = 6": over(lambda i, j: te.sum(x[i, k], axis=k)),
    "at -1 when j = 1": over(lambda i, j: te.if_then_else(j >= 1, x[i, j - 2], 0)),
    "at 4 when i = 3": over(lambda i, j: te.if_then_else(i < 2, 0, x[i + 1, j])),
    "at -1 when i = 0": over(lambda i, j: te.if_then_else(x[i, j] > 0, x[i - 1, j], 0)),
    'axis 0 of "whole", which has 4 elements, at 4': over(lambda i, j: x[whole[j], j]),
    '"x" has the shape [4, 6], and is read with 1 index': over(lambda i, j: x[i][j]),
    '"x" is sliced': over(lambda i, j: x[i, :]),
    "an index of type float32": over(lambda i, j: x[i * 0.5, j]),
    "its function does not take as many indices": over(lambda i: x[i, 0]),
    "Python's if": over(lambda i, j: x[i, j] if i > 0 else 0),
    "a < b < c": over(lambda i, j: te.if_then_else(0 < i < 3, 1, 0)),
    "te.min and te.max": over(lambda i, j: max(x[i, j], 0)),
    "cannot go to math": over(lambda i, j: math.exp(x[i, j])),
    "te.constant for a table": over(lambda i, j: np.arange(4)[i]),
    'the tensor "x" is used whole': lambda: x + 1,
    'got <te.Tensor "x" float32 [4, 6]>': over(lambda i, j: x[i, j] * x),
    "expected an expression or a number, got None": over(lambda i, j: None),
    'the reduction axis "k" outside a reduction': over(lambda i, j: x[i, k - 1]),
    'the index "i" of another tensor': over(lambda i, j: te.compute(6, lambda m: x[i, m])[j]),
    "give an axis from te.reduce_axis": over(lambda i, j: te.sum(x[i, j], axis=1)),
    "either two values, or one value and an axis": over(lambda i, j: te.max(x[i, j])),
    "cannot combine float32 with int32": over(lambda i, j: x[i, j] + whole[i]),
    "cannot combine int32 with float32": over(lambda i, j: whole[i] * 0.5),
    "does not fit int32": over(lambda i, j: whole[i] + 2**40),
    "/ between integers": over(lambda i, j: x[i / 2, j]),
    "a chain of more than 250": over(lambda i, j: sum(x[i, j] * step for step in range(1000))),
    "divided by zero": over(lambda i, j: x[i // 0, j]),
    "te.exp takes a float": over(lambda i, j: te.exp(whole[i])),
    "put each comparison in brackets": over(lambda i, j: i >= 1 & i < 3),
    "the type 'float16' is not supported": lambda: te.placeholder(3, "float16"),
    "the type 'A' is not supported": lambda: te.placeholder(3, "A"),
    "give whole numbers above 0": lambda: te.placeholder((None, 3)),
    "too large": lambda: te.placeholder((1 << 20, 1 << 20)),
    "has the range (3, 3)": lambda: te.reduce_axis((3, 3)),
    'the placeholder "x" is needed': lambda: te.build([whole], y),
    'the input "y" is not a placeholder': lambda: te.build([x, y], y),
    "the inputs must be tensors": lambda: te.build([np.zeros((4, 6))], y),
    'expected 1 array(s), for "x", got 2': lambda: te.build(x, y)(np.zeros((4, 6), "f"), np.zeros(4, "f")),
    "expected shape [4, 6], got [6, 4]": lambda: te.build(x, y)(np.zeros((6, 4), "f")),
    "expected dtype float32, got float64": lambda: te.build(x, y)(np.zeros((4, 6))),
    "Relu is built in": lambda: te.register("Relu", domain="ai.onnx")(lambda value: value),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    with pytest.raises(LuthierError) as caught:
        MISTAKES[words]()
    assert words in str(caught.value)
    assert caught.value.exit_status == 2


def test_an_index_from_data_is_checked_when_the_operator_runs():
    gather = te.build([x, whole], te.compute((4, 6), lambda i, j: x[whole[i], j]))
    table = np.arange(24, dtype=np.float32).reshape(4, 6)
    np.testing.assert_array_equal(gather(table, np.int32([3, 0, 0, 2])), table[[3, 0, 0, 2]])
    for wrong in (4, -1):
        with pytest.raises(LuthierError, match="out of range for an axis of 4"):
            gather(table, np.int32([0, 1, wrong, 2]))


@pytest.mark.parametrize("seed", range(150))
def test_a_guarded_read_is_refused_exactly_if_it_can_leave_its_tensor(seed):
    a, b, c, d, e, f = map(int, np.random.default_rng(seed).integers(-2, 4, 6))

    def index(i, j):
        return (a * i + j + b) // 2

    def holds(i, j):
        return ((i + j >= c + 2) & (j % 2 != d)) | (e * i == j + f)

    taken = bool(seed % 2)
    leaves = any(holds(i, j) == taken and not 0 <= index(i, j) < 4 for i in range(4) for j in range(6))
    define = over(lambda i, j: te.if_then_else(holds(i, j), *(y[index(i, j)], 0)[:: 1 if taken else -1]))
    if leaves:
        with pytest.raises(LuthierError, match="reads axis 0"):
            define()
    else:
        assert define().shape == (4, 6)
