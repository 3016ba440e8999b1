"""The exponential and the logarithm in float32."""

import math

from luthier.ir.elementary.floats import LEAST_NORMAL, exponent_and_mantissa, nearest_power
from luthier.ir.elementary.series import polynomial
from luthier.ir.expressions import Expr, MultiplyAdd, Select, maximum, minimum

_LN2 = math.log(2)
# 2 exp(r) for |r| <= ln(2) / 2, to a relative 9.2e-8.
_TWICE_EXP = (2.0, 1.9999994, 0.999983, 0.33335295, 0.08379571, 0.01657946)
# Short enough that its product with any exponent is exact.
_LN2_HEAD = 355 / 512


def exp(x: Expr) -> Expr:
    """exp(x) within 3 ulp. Results below 1.7e-38, which is just above the denormals, are 0."""
    x = minimum(x.like(89.0), maximum(x.like(-87.25), x))
    # 2^(n - 1) is still finite at n = 128, and is 0 at the lower clamp, so neither end needs a test.
    n, half_power = nearest_power(x, 1 / _LN2, shift=-1)
    rest = MultiplyAdd(n, _LN2_HEAD - _LN2, MultiplyAdd(n, -_LN2_HEAD, x))
    return polynomial(rest, _TWICE_EXP) * half_power


def exp_of_negative(x: Expr) -> Expr:
    """exp(x) for x <= 0, to an absolute 2e-7. One constant is enough: where n is large, the result is small."""
    x = maximum(x.like(-87.25), x)
    n, half_power = nearest_power(x, 1 / _LN2, shift=-1)
    return polynomial(MultiplyAdd(n, -_LN2, x), _TWICE_EXP) * half_power


# (log(1 + f) - f) / f^2 for 1 + f in [sqrt(1/2), sqrt(2)], giving the logarithm to a relative 3.1e-8.
_LOG_TAIL = (-0.4999999, 0.33333945, -0.25001773, 0.19962235, -0.16570395, 0.149165, -0.14307174, 0.08737681)


def log(x: Expr) -> Expr:
    """log(x) within 2 ulp."""
    exponent, mantissa = exponent_and_mantissa(x)
    f = mantissa - 1.0
    return with_ends_of_log(x, MultiplyAdd(exponent, _LN2, MultiplyAdd(f * f, polynomial(f, _LOG_TAIL), f)))


def with_ends_of_log(x: Expr, ordinary: Expr) -> Expr:
    """Return `ordinary` where x is positive, normal and finite, and elsewhere log(x). A denormal counts as 0."""
    too_low = Select(x < 0.0, x.like(math.nan), x.like(-math.inf))
    return Select(x < LEAST_NORMAL[x.dtype], too_low, Select(x < math.inf, ordinary, x))
