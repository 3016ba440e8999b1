"""C's `fmodf`, exactly, as a long division in float64."""

from collections.abc import Iterable

from luthier.ir.elementary.floats import ROUNDERS, bits_of, times_sign
from luthier.ir.elementary.rare import Rarely
from luthier.ir.expressions import Cast, Expr, MultiplyAdd, Select, Unary
from luthier.ir.types import FLOAT32, FLOAT64

_BASE = 2.0**28  # a digit's product with a float32 is exact
_MOST_DIGITS = 10  # of a quotient of two float32s


def _without_digits(rest: Expr, divisor: Expr, places: Iterable[int]) -> Expr:
    """Subtract the nearest multiple of the divisor at each place of the quotient, from the highest down."""
    inverse = 1.0 / divisor
    for place in places:
        digit = MultiplyAdd(rest, inverse * _BASE**-place, ROUNDERS[FLOAT64]) - ROUNDERS[FLOAT64]
        rest = MultiplyAdd(digit, divisor * -(_BASE**place), rest)
    return Cast(Select(rest < 0.0, rest + divisor, rest), FLOAT32)


def remainder(x: Expr, y: Expr) -> Expr:
    """The remainder that has the sign of x."""
    size, step = Unary("abs", x), Unary("abs", y)
    wide = Cast(size, FLOAT64), Cast(step, FLOAT64)
    long, short = (_without_digits(*wide, reversed(range(digits))) for digits in (_MOST_DIGITS, 1))
    return times_sign(Select(size < step, size, Rarely(size > step * _BASE, long, short)), bits_of(x))
