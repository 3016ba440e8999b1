"""Elementary functions in float32, as branch-free expressions. LLVM would call the C library once for each lane.

The bounds hold with and without a fused multiply-add, provided that sums are not reassociated. Coefficients are
minimax fits by Lawson's reweighted least squares on Chebyshev nodes, listed from the lowest power up.
In `minimum` and `maximum` the data always comes second, because only there does a NaN survive.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from luthier.errors import LuthierError
from luthier.ir.expressions import (
    Binary,
    Cast,
    Compare,
    Const,
    Expr,
    MultiplyAdd,
    Reinterpret,
    Select,
    Unary,
    maximum,
    minimum,
)
from luthier.ir.types import FLOAT32, FLOAT64, INT16, INT32, INT64

_FRACTION_BITS = 23
_EXPONENT_BIAS = 127
_SIGN_BIT = -(1 << 31)
_LEAST_NORMAL = 2.0**-126
_LN2 = math.log(2)
# Floats near this one are whole, so adding it rounds one below 2**22 to even, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**_FRACTION_BITS


def _float(value: float) -> Expr:
    return Const(value, FLOAT32)


def _integer(value: int) -> Expr:
    return Const(value, INT32)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = MultiplyAdd(total, x, coefficient)
    return total


def _times_sign(value: Expr, bits: Expr) -> Expr:
    """Return the value, negated where the int32 `bits` has its top bit set."""
    sign = Binary("and", bits, _integer(_SIGN_BIT))
    return Reinterpret(Binary("xor", Reinterpret(value, INT32), sign), FLOAT32)


def _nearest_power(x: Expr, factor: float, shift: int = 0) -> tuple[Expr, Expr]:
    """Return n, the integer nearest to x * factor, and 2^(n + shift), which is 0 for an exponent of -127."""
    rounder = ROUNDER + _EXPONENT_BIAS + shift
    rounded = MultiplyAdd(x, factor, rounder)
    power = Binary("shift_left", Reinterpret(rounded, INT32), _integer(_FRACTION_BITS))
    return rounded - rounder, Reinterpret(power, FLOAT32)


# 2 exp(r) for |r| <= ln(2) / 2, to a relative 9.2e-8.
_TWICE_EXP = (2.0, 1.9999994, 0.999983, 0.33335295, 0.08379571, 0.01657946)
# Short enough that its product with any exponent is exact.
_LN2_HEAD = 355 / 512


def _exp(x: Expr) -> Expr:
    """exp(x) within 3 ulp. Results below 1.7e-38, which is just above the denormals, are 0."""
    x = minimum(_float(89.0), maximum(_float(-87.25), x))
    # 2^(n - 1) is still finite at n = 128, and is 0 at the lower clamp, so neither end needs a test.
    n, half_power = _nearest_power(x, 1 / _LN2, shift=-1)
    rest = MultiplyAdd(n, _LN2_HEAD - _LN2, MultiplyAdd(n, -_LN2_HEAD, x))
    return _polynomial(rest, _TWICE_EXP) * half_power


def exp_of_negative(x: Expr) -> Expr:
    """exp(x) for x <= 0, to an absolute 2e-7. One constant is enough: where n is large, the result is small."""
    x = maximum(_float(-87.25), x)
    n, half_power = _nearest_power(x, 1 / _LN2, shift=-1)
    return _polynomial(MultiplyAdd(n, -_LN2, x), _TWICE_EXP) * half_power


# (log(1 + f) - f) / f^2 for 1 + f in [sqrt(1/2), sqrt(2)], giving the logarithm to a relative 3.1e-8.
_LOG_TAIL = (-0.4999999, 0.33333945, -0.25001773, 0.19962235, -0.16570395, 0.149165, -0.14307174, 0.08737681)
_ROOT_OF_HALF_BITS = 0x3F3504F3


def widen_float16(half: Expr) -> Expr:
    """Return a float16 as float32, exactly, where there is no instruction and LLVM would make a call for each lane."""
    bits = Cast(Reinterpret(half, INT16), INT32)
    moved = Binary("shift_left", Binary("and", bits, _integer(0x7FFF)), _integer(13))
    bias = Select(moved < 31 << _FRACTION_BITS, _integer(112 << _FRACTION_BITS), _integer(224 << _FRACTION_BITS))
    # A subnormal is given the least normal's leading one, which is then taken off. No float32 here is subnormal.
    subnormal = Reinterpret(moved + (113 << _FRACTION_BITS), FLOAT32) - 2.0**-14
    magnitude = Select(moved < 1 << _FRACTION_BITS, subnormal, Reinterpret(moved + bias, FLOAT32))
    return _times_sign(magnitude, bits)


def _exponent_and_mantissa(x: Expr) -> tuple[Expr, Expr]:
    """Return n and m, with x = 2^n m and m in [sqrt(1/2), sqrt(2)]. x is positive and normal."""
    bits = Reinterpret(x, INT32) - _ROOT_OF_HALF_BITS
    exponent = Cast(Binary("shift_right", bits, _integer(_FRACTION_BITS)), FLOAT32)
    fraction = Binary("and", bits, _integer((1 << _FRACTION_BITS) - 1))
    return exponent, Reinterpret(fraction + _ROOT_OF_HALF_BITS, FLOAT32)


def _log(x: Expr) -> Expr:
    """log(x) within 2 ulp. A positive denormal counts as 0."""
    exponent, mantissa = _exponent_and_mantissa(x)
    f = mantissa - 1.0
    ordinary = MultiplyAdd(exponent, _LN2, MultiplyAdd(f * f, _polynomial(f, _LOG_TAIL), f))
    too_low = Select(x < 0.0, _float(math.nan), _float(-math.inf))
    return Select(x < _LEAST_NORMAL, too_low, Select(x < math.inf, ordinary, x))


# ((exp(2r) - 1) / 2 - r) / r^2 for |r| <= ln(2) / 4, giving exp(2r) - 1 to a relative 1.4e-8.
_TANH_TAIL = (0.99999994, 0.66666186, 0.33333948, 0.1338601, 0.044386044)


def _tanh(x: Expr) -> Expr:
    """tanh(x) within 3 ulp, as h / (h + 1) with h = (exp(2|x|) - 1) / 2, a form in which nothing cancels near 0."""
    magnitude = minimum(_float(10.0), Unary("abs", x))
    n, power = _nearest_power(magnitude, 2 / _LN2)
    # One constant is enough: where n is large enough for its error to show, tanh is flat.
    rest = MultiplyAdd(n, -_LN2 / 2, magnitude)
    reduced = MultiplyAdd(rest * rest, _polynomial(rest, _TANH_TAIL), rest)
    h = MultiplyAdd(power, reduced, MultiplyAdd(power, 0.5, -0.5))
    return _times_sign(h / (h + 1.0), Reinterpret(x, INT32))


# erf(x) / x as a ratio of polynomials in x^2 for |x| <= 3.75, giving erf to 9e-9 before rounding.
_ERF_REACH = 3.75
_ERF_NUMERATOR = (1.1283791, 0.18576932, 0.05229004, 0.0036046598, 0.00028815496, 2.1812714e-06)
_ERF_DENOMINATOR = (1.0, 0.49796656, 0.11233219, 0.01464677, 0.0011359297, 3.9607403e-05)


def _erf(x: Expr) -> Expr:
    """erf(x) within an absolute 4e-7 and a relative 5e-7."""
    # Only the square is clamped. Past the fit the ratio then grows with x, and reaches 1 however it is rounded.
    square = minimum(_float(_ERF_REACH**2), x * x)
    ratio = x * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)
    return minimum(_float(1.0), maximum(_float(-1.0), ratio))


# The expansions of sin and cos hold up to this magnitude. Beyond it, the emitter calls the C library.
REACHES = {"sin": 12000.0, "cos": 12000.0}
# pi / 2 as a sum. All but the last part have 11 bits, so their products with a count below 2^13 are exact.
_HALF_PI_PARTS = (1608 * 2.0**-10, 2029 * 2.0**-22, 1297 * 2.0**-34, 2.563344151594519e-12)
# (sin(r) / r - 1) / r^2 and cos(r), in r^2, for |r| <= 0.79, giving each to a relative 4e-9.
_SIN_TAIL = (-0.16666654, 0.008332133, -0.00019511458)
_COS = (1.0, -0.5, 0.04166662, -0.0013886628, 2.43786e-05)


def _odd_series(x: Expr, square: Expr, tail: Sequence[float]) -> Expr:
    return MultiplyAdd(x * square, _polynomial(square, tail), x)


def _sine(magnitude: Expr, quarters: int) -> Expr:
    """sin(magnitude + quarters * pi / 2) within 3 ulp, and never beyond 1."""
    rounded = MultiplyAdd(magnitude, 2 / math.pi, ROUNDER + quarters)
    count, rest = rounded - (ROUNDER + quarters), magnitude
    for part in _HALF_PI_PARTS:
        rest = MultiplyAdd(count, -part, rest)
    square, quadrant = rest * rest, Reinterpret(rounded, INT32)
    is_even = Compare("==", Binary("and", quadrant, _integer(1)), _integer(0))
    value = Select(is_even, _odd_series(rest, square, _SIN_TAIL), _polynomial(square, _COS))
    return _times_sign(value, Binary("shift_left", quadrant, _integer(30)))


def _sin(x: Expr) -> Expr:
    return _times_sign(_sine(Unary("abs", x), 0), Reinterpret(x, INT32))


def _cos(x: Expr) -> Expr:
    return _sine(Unary("abs", x), 1)


# (atan(t) / t - 1) / t^2 in t^2 for |t| <= 1, giving atan to a relative 1.7e-8.
_ATAN_TAIL = (-0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.075522125, 0.043211836, -0.016367914, 0.0029206886)


def _atan(x: Expr) -> Expr:
    """atan(x) within 3 ulp."""
    magnitude = Unary("abs", x)
    is_steep = magnitude > 1.0
    slope = Select(is_steep, 1.0 / magnitude, magnitude)
    angle = _odd_series(slope, slope * slope, _ATAN_TAIL)
    return _times_sign(Select(is_steep, math.pi / 2 - angle, angle), Reinterpret(x, INT32))


# (asin(s) / s - 1) / s^2 in s^2 for |s| <= 1/2, giving asin to a relative 4.9e-9.
_ASIN_TAIL = (0.16666752, 0.074952975, 0.045470376, 0.024179516, 0.042166308)


def _small_arc(x: Expr) -> tuple[Expr, Expr]:
    """Return whether |x| is over 1/2, and then acos(|x|) / 2, or otherwise asin(|x|)."""
    magnitude = Unary("abs", x)
    is_large = magnitude > 0.5
    square = Select(is_large, MultiplyAdd(magnitude, -0.5, 0.5), x * x)
    return is_large, _odd_series(Select(is_large, Unary("sqrt", square), magnitude), square, _ASIN_TAIL)


def _asin(x: Expr) -> Expr:
    """asin(x) within 3 ulp."""
    is_large, arc = _small_arc(x)
    return _times_sign(Select(is_large, MultiplyAdd(arc, -2.0, math.pi / 2), arc), Reinterpret(x, INT32))


def _acos(x: Expr) -> Expr:
    """acos(x) within 2 ulp."""
    is_large, arc = _small_arc(x)
    signed = _times_sign(arc, Reinterpret(x, INT32))
    start = Select(x < 0.0, _float(math.pi), _float(0.0))
    return Select(is_large, MultiplyAdd(signed, 2.0, start), math.pi / 2 - signed)


# Taylor series: of log2(m) / s in s^2, where s = (m - 1) / (m + 1), and of 2^r.
_LOG2_SERIES = tuple(2 / _LN2 / (2 * k + 1) for k in range(7))
_EXP2_SERIES = tuple(_LN2**k / math.factorial(k) for k in range(9))


def _wide_log2(magnitude: Expr) -> Expr:
    """Return log2 of a float32 that is not negative, in float64, to a relative 2e-12."""
    is_denormal = magnitude < _LEAST_NORMAL
    exponent, mantissa = _exponent_and_mantissa(Select(is_denormal, magnitude * 2.0**24, magnitude))
    exponent = Select(is_denormal, exponent - 24.0, exponent)
    exponent = Select(magnitude <= 0.0, _float(-math.inf), Select(magnitude < math.inf, exponent, magnitude))
    wide = Cast(mantissa, FLOAT64)
    ratio = (wide - 1.0) / (wide + 1.0)
    return MultiplyAdd(ratio, _polynomial(ratio * ratio, _LOG2_SERIES), Cast(exponent, FLOAT64))


def _wide_exp2(x: Expr) -> Expr:
    """Return 2^x in float64, to a relative 3e-10 wherever float32 can hold it."""
    x = minimum(x.like(200.0), maximum(x.like(-200.0), x))
    rounder = 1.5 * 2**52 + 1023  # as in `_nearest_power`, for float64
    rounded = x + rounder
    power = Binary("shift_left", Reinterpret(rounded, INT64), Const(52, INT64))
    return _polynomial(x - (rounded - rounder), _EXP2_SERIES) * Reinterpret(power, FLOAT64)


def _power(x: Expr, y: Expr) -> Expr:
    """x^y within 0.51 ulp, with C's special cases. It works in float64, since y multiplies the logarithm's error."""
    magnitude = Unary("abs", x)
    size: Expr = Cast(_wide_exp2(Cast(y, FLOAT64) * _wide_log2(magnitude)), FLOAT32)
    is_one = Binary("or", Compare("==", magnitude, _float(1.0)), Compare("==", y, _float(0.0)))
    size = Select(is_one, _float(1.0), size)
    is_whole, is_even = (Compare("==", Unary("floor", part), part) for part in (y, y * 0.5))
    signed = Select(is_even, size, _times_sign(size, Reinterpret(x, INT32)))
    is_undefined = Binary("and", x < 0.0, x > -math.inf)
    return Select(is_whole, signed, Select(is_undefined, _float(math.nan), size))


_EXPANSIONS: Mapping[str, Callable[..., Expr]] = {
    "exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf, "sin": _sin, "cos": _cos,
    "asin": _asin, "acos": _acos, "atan": _atan, "power": _power,
}  # fmt: skip
ELEMENTARY = frozenset(_EXPANSIONS)


def expand_elementary(operation: str, *operands: Expr) -> Expr:
    """Return one of `ELEMENTARY` on float32 scalars or vectors, in operations that every instruction set has."""
    if operation not in ELEMENTARY or operands[0].dtype != FLOAT32:
        raise LuthierError(f"there is no expansion of {operation} on {operands[0].dtype}")
    return _EXPANSIONS[operation](*operands)
