"""sin and cos. An angle is first reduced to a count of quarter turns and a rest, which takes longer if it is large."""

import math
from fractions import Fraction

from luthier.ir.elementary.floats import ROUNDERS, bits_of, pieces, times_sign
from luthier.ir.elementary.rare import LibraryCall, Rarely
from luthier.ir.elementary.series import odd_series, polynomial
from luthier.ir.expressions import Binary, Cast, Compare, Expr, MultiplyAdd, Select, Unary, minimum
from luthier.ir.types import FLOAT32, FLOAT64, INT32

_PI = Fraction(0x3243F6A8885A308D313198A2E03707344A4093822299F31D0082EFA98EC4E6C89, 1 << 256)
# pi / 2 as a sum. Up to the reach, a count's product with each part but the last is exact.
_HALF_PI_PARTS = {
    FLOAT32: (1608 * 2.0**-10, 2029 * 2.0**-22, 1297 * 2.0**-34, 2.563344151594519e-12),
    FLOAT64: pieces(_PI / 2, 23, 4),
}
REACHES = {FLOAT32: 12000.0, FLOAT64: 1.6e9}
# 2 / pi as a sum. In float64, a float32's product with each part but the last is exact, with a bit to spare.
_INVERSE_PARTS = pieces(2 / _PI, 28, 5)
_WHOLE_TURNS = 2.0**54  # from here on, every float64 is a multiple of 4
# (sin(r) / r - 1) / r^2 and cos(r), in r^2, for |r| <= 0.79, giving each in float32 to a relative 4e-9.
_SIN_TAIL = {
    FLOAT32: (-0.16666654, 0.008332133, -0.00019511458),
    FLOAT64: tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(1, 9)),
}
_COS = {
    FLOAT32: (1.0, -0.5, 0.04166662, -0.0013886628, 2.43786e-05),
    FLOAT64: tuple((-1) ** term / math.factorial(2 * term) for term in range(9)),
}


def _reduce(angle: Expr, quarters: int) -> tuple[Expr, Expr]:
    """Cody and Waite's reduction. Returns the rest, and an integer whose last bits are the count plus `quarters`."""
    rounder = ROUNDERS[angle.dtype] + quarters
    rounded = MultiplyAdd(angle, 2 / math.pi, rounder)
    count, rest = rounded - rounder, angle
    for part in _HALF_PI_PARTS[angle.dtype]:
        rest = MultiplyAdd(count, -part, rest)
    return rest, bits_of(rounded)


def _reduce_any(angle: Expr, quarters: int) -> tuple[Expr, Expr]:
    """Payne and Hanek's reduction, of any float32 that is held in a float64. Returns what `_reduce` does."""
    fraction, quadrant = angle.like(0.0), bits_of(angle).like(quarters)
    for part in _INVERSE_PARTS:
        product = angle * part
        if part != _INVERSE_PARTS[-1]:  # which is small, or else infinite and must give NaN
            product = minimum(angle.like(_WHOLE_TURNS), product)
            product -= product + _WHOLE_TURNS - _WHOLE_TURNS
        fraction += product
        rounded = fraction + ROUNDERS[FLOAT64]
        fraction -= rounded - ROUNDERS[FLOAT64]
        quadrant += bits_of(rounded)
    return fraction * (math.pi / 2), quadrant


def _from_reduced(rest: Expr, quadrant: Expr) -> Expr:
    """sin(rest + quadrant * pi / 2), never beyond 1."""
    square, dtype = rest * rest, rest.dtype
    is_even = Compare("==", Binary("and", quadrant, quadrant.like(1)), quadrant.like(0))
    value = Select(is_even, odd_series(rest, square, _SIN_TAIL[dtype]), polynomial(square, _COS[dtype]))
    return times_sign(value, Binary("shift_left", quadrant, quadrant.like(8 * dtype.bytes - 2)))


def _sine(angle: Expr, quarters: int) -> Expr:
    """sin(angle + quarters * pi / 2) within 3 ulp, for an angle that is not negative."""
    far: Expr
    if angle.dtype == FLOAT64:
        far = LibraryCall("cos" if quarters else "sin", angle)  # its reduction needs a table of 1,200 bits
    else:
        wide = Cast(angle, FLOAT64)
        reductions = (_reduce(wide, quarters), _reduce_any(wide, quarters))
        large, vast = (_from_reduced(Cast(rest, FLOAT32), Cast(quadrant, INT32)) for rest, quadrant in reductions)
        far = Rarely(angle > REACHES[FLOAT64], vast, large)
    return Rarely(angle > REACHES[angle.dtype], far, _from_reduced(*_reduce(angle, quarters)))


def sin(x: Expr) -> Expr:
    return times_sign(_sine(Unary("abs", x), 0), bits_of(x))


def cos(x: Expr) -> Expr:
    return _sine(Unary("abs", x), 1)
