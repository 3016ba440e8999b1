"""How errors are measured, and how engines take turns."""

from math import inf

import numpy as np
import pytest

from luthier.checking.comparing.differences import error_of
from luthier.checking.comparing.timing import time_in_turns, turns


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, -3.0], [1.0, -4.0], 0.25),
        ([np.nan, inf, 1.0], [np.nan, inf, 2.0], 0.5),
        ([np.nan, 1.0], [1.0, 1.0], inf),
        ([1.0, 1.0], [np.nan, 1.0], inf),
        ([inf], [-inf], inf),
        ([[1.0]], [1.0], inf),
        ([], [], 0),
        ([-1e9, 1.0], [-1e9, 2.0], 0.5),
        ([0.0, 2.0], [-1e9, 2.0], 1),
        ([2**62 + 1, 5], [2**62, 5], 0.5),
        ([True, True, True, False], [True] * 4, 0.25),
    ],
)
def test_errors(actual, expected, error):
    assert error_of(np.array(actual), np.array(expected)) == error


def test_quantised_bytes_are_numbers_and_do_not_wrap():
    actual, expected = np.uint8([0, 199]), np.uint8([1, 200])
    assert (error_of(actual, expected, True), error_of(actual, expected)) == (1 / 99.5, 1)


def test_each_round_starts_with_another_engine():
    assert "".join(turns("abc", 4)) == "abcbcacababc"
    calls = []
    samples = time_in_turns({name: (calls.append, [name]) for name in "ab"}, 0)
    assert "".join(calls) == "aaabbbbbbaaa"  # the first call of a turn is not timed
    assert list(map(len, samples.values())) == [4, 4]
