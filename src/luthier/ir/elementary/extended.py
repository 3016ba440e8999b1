"""The exponential and the logarithm in float64. There is no wider type, so extra bits are kept in a second number.

Both round only once to speak of, so a power that a float64 can hold, such as 3^5, comes out exactly.
"""

import math
from fractions import Fraction

from luthier.ir.elementary.exponential import with_ends_of_log
from luthier.ir.elementary.floats import exponent_and_mantissa, head, nearest_power, pieces
from luthier.ir.elementary.series import polynomial
from luthier.ir.expressions import Expr, MultiplyAdd, Select, Unary, maximum, minimum

_LN2_HEAD, _LN2_TAIL = pieces(Fraction(0xB17217F7D1CF79ABC9E3B39803F2F6AF, 1 << 128), 32, 1)
_TWO_THIRDS_HEAD, _TWO_THIRDS_TAIL = pieces(Fraction(2, 3), 14, 1)
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2, and (2 atanh(s) - 2s - 2s^3 / 3) / s^5 in s^2 for |s| <= 0.172.
_EXP_TAIL = tuple(1 / math.factorial(power) for power in range(2, 15))
_ATANH_TAIL = tuple(2 / power for power in range(5, 27, 2))


def exp(x: Expr, low: Expr | float = 0.0) -> Expr:
    """exp(x + low) within 1 ulp, where `low` is small. Results below 3.2e-308, just above the denormals, are 0."""
    x = minimum(x.like(710.0), maximum(x.like(-708.3), x))
    n, half_power = nearest_power(x, 1 / math.log(2), shift=-1)
    exact, small = MultiplyAdd(n, -_LN2_HEAD, x), MultiplyAdd(n, -_LN2_TAIL, low)
    rest, first = exact + small, exact + 1.0
    lost = (1.0 - first) + exact + small
    return (first + MultiplyAdd(rest * rest, polynomial(rest, _EXP_TAIL), lost)) * 2.0 * half_power


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """Return the logarithm of a positive normal number as a head of 26 bits and a tail, to a relative 2e-19."""
    exponent, mantissa = exponent_and_mantissa(x)
    # log(m) is 2 atanh(s), where s = (m - 1) / (m + 1). The head of s is so short that its cube is exact.
    above, below = mantissa - 1.0, mantissa + 1.0
    inverse, below_head = 1.0 / below, head(below, 26)
    s_head = head(above * inverse, 13)
    s_tail = (above - s_head * below_head - s_head * (mantissa - (below_head - 1.0))) * inverse
    s = s_head + s_tail
    square, cube = s * s, s_head * s_head * s_head
    rest_of_cube = s_tail * MultiplyAdd(s_head, s + s_head, square)
    small = MultiplyAdd(rest_of_cube, 2 / 3, square * square * s * polynomial(square, _ATANH_TAIL))
    small = MultiplyAdd(exponent, _LN2_TAIL, MultiplyAdd(s_tail, 2.0, MultiplyAdd(cube, _TWO_THIRDS_TAIL, small)))
    first, second, third = exponent * _LN2_HEAD, s_head * 2.0, cube * _TWO_THIRDS_HEAD  # each is exact
    total = head(first + second + third + small, 26)
    return total, first - total + second + third + small


def log(x: Expr) -> Expr:
    """log(x) within 0.51 ulp."""
    high, low = _log_parts(x)
    return with_ends_of_log(x, high + low)


def positive_power(x: Expr, y: Expr) -> Expr:
    """x^y for x >= 0, within 2 ulp. 1^inf and 0^0 are NaN."""
    high, low = _log_parts(x)
    high, y_head = with_ends_of_log(x, high), head(y, 26)
    product = y * high
    is_in_range = Unary("abs", product) < 800.0
    small = MultiplyAdd(y - y_head, high, y * low)
    return exp(Select(is_in_range, y_head * high, product), Select(is_in_range, small, x.like(0.0)))
