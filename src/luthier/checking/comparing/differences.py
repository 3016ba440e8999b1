"""How far one answer is from another."""

from collections.abc import Mapping
from math import inf, isnan
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FILL_RATIO = 1e3
_FEWEST_STEPS = 8  # that the error of quantised integers is a share of


def relative_error(actual: Array, expected: Array, order: float = inf, strict: bool = False) -> float:
    """Return the largest difference over the largest value, or with `order` 2 the ratio of their root mean squares.

    A wrong shape, NaN or infinity gives inf. If `strict`, so does any NaN or infinity, and zeros must be exact.
    """
    found, wanted = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(wanted)
    if found.shape != wanted.shape or not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return inf
    if strict and not finite.all():
        return inf
    if not finite.any():
        return 0.0
    with np.errstate(all="ignore"):
        gap, scale = (np.linalg.norm(x[finite], order) for x in (found - wanted, wanted))
        error = float(gap / (scale or (1e-30 if strict else 1)))
    return inf if isnan(error) else error


def difference(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """Return the worst output's `relative_error`."""
    return max((relative_error(actual[name], array) for name, array in expected.items()), default=0.0)


def is_counted(array: Array, is_quantised: bool) -> bool:
    """Whether an element is simply right or wrong, as an index or a truth value is and a quantised number is not."""
    return array.dtype.kind == "b" or (array.dtype.kind in "iu" and not (is_quantised and array.itemsize <= 2))


def error_of(actual: Array, expected: Array, is_quantised: bool = False) -> float:
    """Return the share of integers that differ, or the `relative_error` of other numbers.

    In a quantised model that is of root mean squares, since near ties alone throw single elements far off.
    """
    if actual.shape != expected.shape or not expected.size:
        return 0.0 if actual.shape == expected.shape else inf
    if is_counted(expected, is_quantised):
        return float(np.mean(actual != expected))
    found, wanted = actual.astype(np.float64), expected.astype(np.float64)
    order = 2 if is_quantised else inf
    if expected.dtype.kind in "iu":  # a zero point says nothing of the values' size
        return float(np.sqrt(np.mean((found - wanted) ** 2)) / max(wanted.std(), _FEWEST_STEPS))
    # Beside a mask's fill, such as -1e9, every other error would vanish.
    finite = np.isfinite(wanted)
    fill = wanted[finite].min(initial=0)
    masked = finite & (wanted <= fill / 2)
    if fill < -_FILL_RATIO * max(np.abs(wanted[finite & ~masked]).max(initial=0), 1):
        return max(relative_error(found[part], wanted[part], order=order) for part in (masked, ~masked))
    return relative_error(found, wanted, order=order)
