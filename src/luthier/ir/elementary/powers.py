"""x^y. Since y multiplies the logarithm's error, the work needs more bits than the result has."""

import math

from luthier.ir.elementary.extended import positive_power
from luthier.ir.elementary.floats import (
    FRACTION_BITS,
    LEAST_NORMAL,
    bits_of,
    exponent_and_mantissa,
    nearest_power,
    times_sign,
)
from luthier.ir.elementary.series import polynomial
from luthier.ir.expressions import Binary, Cast, Compare, Expr, MultiplyAdd, Select, Unary, maximum, minimum
from luthier.ir.types import FLOAT32, FLOAT64

_LN2 = math.log(2)
# Taylor series: of log2(m) / s in s^2, where s = (m - 1) / (m + 1), and of 2^r.
_LOG2_SERIES = tuple(2 / _LN2 / (2 * k + 1) for k in range(7))
_EXP2_SERIES = tuple(_LN2**k / math.factorial(k) for k in range(9))


def _wide_log2(magnitude: Expr) -> Expr:
    """Return log2 of a float32 that is not negative, in float64, to a relative 2e-12."""
    is_denormal = magnitude < LEAST_NORMAL[FLOAT32]
    exponent, mantissa = exponent_and_mantissa(Select(is_denormal, magnitude * 2.0**24, magnitude))
    exponent = Select(is_denormal, exponent - 24.0, exponent)
    exponent = Select(magnitude <= 0.0, exponent.like(-math.inf), Select(magnitude < math.inf, exponent, magnitude))
    wide = Cast(mantissa, FLOAT64)
    ratio = (wide - 1.0) / (wide + 1.0)
    return MultiplyAdd(ratio, polynomial(ratio * ratio, _LOG2_SERIES), Cast(exponent, FLOAT64))


def _wide_exp2(x: Expr) -> Expr:
    """Return 2^x in float64, to a relative 3e-10 wherever float32 can hold it."""
    x = minimum(x.like(200.0), maximum(x.like(-200.0), x))
    n, scale = nearest_power(x, 1.0)
    return polynomial(x - n, _EXP2_SERIES) * scale


def _is_whole(x: Expr) -> Expr:
    """Rounds by an addition, since ARMv7 has no instruction for it."""
    always_whole = 2.0 ** FRACTION_BITS[x.dtype]
    size = minimum(x.like(always_whole), Unary("abs", x))
    return Compare("==", size + always_whole - always_whole, size)


def power(x: Expr, y: Expr) -> Expr:
    """x^y with C's special cases: within 0.51 ulp in float32, and 2 in float64."""
    magnitude = Unary("abs", x)
    if x.dtype == FLOAT64:
        size = positive_power(magnitude, y)
    else:
        size = Cast(_wide_exp2(Cast(y, FLOAT64) * _wide_log2(magnitude)), FLOAT32)
    is_one = Binary("or", Compare("==", magnitude, x.like(1.0)), Compare("==", y, x.like(0.0)))
    size = Select(is_one, x.like(1.0), size)
    signed = Select(_is_whole(y * 0.5), size, times_sign(size, bits_of(x)))
    is_undefined = Binary("and", x < 0.0, x > -math.inf)
    return Select(_is_whole(y), signed, Select(is_undefined, x.like(math.nan), size))
