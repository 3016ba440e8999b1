"""tanh and erf, which rise from -1 to 1."""

import math

from luthier.ir.elementary.extended import exp
from luthier.ir.elementary.floats import bits_of, nearest_power, times_sign
from luthier.ir.elementary.series import polynomial
from luthier.ir.expressions import Expr, MultiplyAdd, Select, Unary, maximum, minimum
from luthier.ir.types import FLOAT32, FLOAT64

_LN2 = math.log(2)
# ((exp(2r) - 1) / 2 - r) / r^2 for |r| <= ln(2) / 4, giving exp(2r) - 1 in float32 to a relative 1.4e-8.
_TANH_TAIL = {
    FLOAT32: (0.99999994, 0.66666186, 0.33333948, 0.1338601, 0.044386044),
    FLOAT64: tuple(2 ** (power - 1) / math.factorial(power) for power in range(2, 14)),
}
_TANH_REACH = {FLOAT32: 10.0, FLOAT64: 20.0}


def tanh(x: Expr) -> Expr:
    """tanh(x) within 3 ulp, as h / (h + 1) with h = (exp(2|x|) - 1) / 2, a form in which nothing cancels near 0."""
    magnitude = minimum(x.like(_TANH_REACH[x.dtype]), Unary("abs", x))
    n, power = nearest_power(magnitude, 2 / _LN2)
    # One constant is enough: where n is large enough for its error to show, tanh is flat.
    rest = MultiplyAdd(n, -_LN2 / 2, magnitude)
    reduced = MultiplyAdd(rest * rest, polynomial(rest, _TANH_TAIL[x.dtype]), rest)
    h = MultiplyAdd(power, reduced, MultiplyAdd(power, 0.5, -0.5))
    return times_sign(h / (h + 1.0), bits_of(x))


# erf(x) / x as a ratio of polynomials in x^2 for |x| <= 3.75, giving erf to 9e-9 before rounding.
_ERF_REACH = 3.75
_ERF_NUMERATOR = (1.1283791, 0.18576932, 0.05229004, 0.0036046598, 0.00028815496, 2.1812714e-06)
_ERF_DENOMINATOR = (1.0, 0.49796656, 0.11233219, 0.01464677, 0.0011359297, 3.9607403e-05)


def erf(x: Expr) -> Expr:
    """erf(x) in float32, within an absolute 4e-7 and a relative 5e-7."""
    # Only the square is clamped. Past the fit the ratio then grows with x, and reaches 1 however it is rounded.
    square = minimum(x.like(_ERF_REACH**2), x * x)
    ratio = x * polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR)
    return minimum(x.like(1.0), maximum(x.like(-1.0), ratio))


# erf(x) / x - 1 in x^2 for |x| <= 1, and exp(x^2) (1 - erf(x)) in (x - 2.5) / (x + 2.5) for 1 <= x <= 6.
_ERF_NEAR = (
    0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
    -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
    -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)  # fmt: skip
_ERF_FAR = (
    0.2108063640611436, -0.37173673394897294, 0.2517131932174488, -0.12503305237891782, 0.03992253907546523,
    -0.003993701160123029, -0.0026423659518134547, 0.0008759152875774328, 0.0002283799633257643,
    -0.00012887483134837842, -3.4175718896856294e-05, 1.8596747731144528e-05, 7.499735050763299e-06,
    -2.2328516517555215e-06, -1.587633893127344e-06,
)  # fmt: skip


def wide_erf(x: Expr) -> Expr:
    """erf(x) in float64, within 2 ulp."""
    size = minimum(x.like(6.0), Unary("abs", x))
    square = size * size
    near = MultiplyAdd(size, polynomial(square, _ERF_NEAR), size)
    far = MultiplyAdd(-exp(-square), polynomial((size - 2.5) / (size + 2.5), _ERF_FAR), 1.0)
    return times_sign(Select(size < 1.0, near, far), bits_of(x))
