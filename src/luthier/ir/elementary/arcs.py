"""The inverses of sin, cos and tan."""

import math

from luthier.ir.elementary.floats import bits_of, times_sign
from luthier.ir.elementary.series import odd_series
from luthier.ir.expressions import Expr, MultiplyAdd, Select, Unary
from luthier.ir.types import FLOAT32, FLOAT64

# (atan(t) / t - 1) / t^2 in t^2 for |t| <= 1, giving atan in float32 to a relative 1.7e-8.
_ATAN_TAIL = {
    FLOAT32: (
        -0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.075522125, 0.043211836, -0.016367914, 0.0029206886,
    ),
    FLOAT64: (
        -0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799, -0.09090908969557403,
        0.07692305354678655, -0.06666636435777692, 0.05882074956371294, -0.05261265735709454, 0.04752086773576656,
        -0.04308119655330471, 0.03872640214042632, -0.033750132001619734, 0.027567942297344678, -0.020238706986393514,
        0.012756172907694298, -0.006575683344151699, 0.002622977891906089, -0.0007518472526973822,
        0.0001368724853148122, -1.1832505417555692e-05,
    ),
}  # fmt: skip


def atan(x: Expr) -> Expr:
    """atan(x) within 3 ulp."""
    magnitude = Unary("abs", x)
    is_steep = magnitude > 1.0
    slope = Select(is_steep, 1.0 / magnitude, magnitude)
    angle = odd_series(slope, slope * slope, _ATAN_TAIL[x.dtype])
    return times_sign(Select(is_steep, math.pi / 2 - angle, angle), bits_of(x))


# (asin(s) / s - 1) / s^2 in s^2 for |s| <= 1/2, giving asin in float32 to a relative 4.9e-9.
_ASIN_TAIL = {
    FLOAT32: (0.16666752, 0.074952975, 0.045470376, 0.024179516, 0.042166308),
    FLOAT64: (
        0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247, 0.02237217294214989,
        0.017352392720869973, 0.013971212973552933, 0.011479177415184906, 0.01032281435018578, 0.005457506718640358,
        0.01740087944269402, -0.014851887071247204, 0.028757851367421566,
    ),
}  # fmt: skip


def _small_arc(x: Expr) -> tuple[Expr, Expr]:
    """Return whether |x| is over 1/2, and then acos(|x|) / 2, or otherwise asin(|x|)."""
    magnitude = Unary("abs", x)
    is_large = magnitude > 0.5
    square = Select(is_large, MultiplyAdd(magnitude, -0.5, 0.5), x * x)
    return is_large, odd_series(Select(is_large, Unary("sqrt", square), magnitude), square, _ASIN_TAIL[x.dtype])


def asin(x: Expr) -> Expr:
    """asin(x) within 3 ulp."""
    is_large, arc = _small_arc(x)
    return times_sign(Select(is_large, MultiplyAdd(arc, -2.0, math.pi / 2), arc), bits_of(x))


def acos(x: Expr) -> Expr:
    """acos(x) within 2 ulp."""
    is_large, arc = _small_arc(x)
    signed = times_sign(arc, bits_of(x))
    start = Select(x < 0.0, x.like(math.pi), x.like(0.0))
    return Select(is_large, MultiplyAdd(signed, 2.0, start), math.pi / 2 - signed)
