"""Activations. Each keeps a NaN, and gives its limit at an infinity."""

from collections.abc import Sequence
from math import pi, sqrt

import numpy as np

from luthier.graph.operators.arithmetic import elementwise, exp_minus_one, log_one_plus
from luthier.ir.elementary.series import polynomial
from luthier.ir.expressions import Expr, MultiplyAdd, Select, Unary, maximum, minimum
from luthier.ir.types import FLOAT32

GELU_CUBIC = 0.044715
# Below this, both forms of GELU are zero in every floating type.
_GELU_FLOOR = -10.0
# For b from -reach to 0, the root of GELU's gate is (b + reach) P(b) / Q(b), giving the gate to 1.2e-7. These are
# minimax fits of P and Q, for the form with erf and for that with tanh.
_GELU_REACH = 5.75
_GELU_FITS = (
    ((0.12297509, 0.050965514, 0.0065113376, 0.00021023824),
     (1.0, 0.18941183, 0.12907837, 0.009420316, 0.0030764728, -0.0005494642)),
    ((0.12297509, 0.0675123, 0.012547909, 0.0007866666),
     (1.0, 0.32396552, 0.14788744, 0.026194612, 0.0034328534, -0.00011557431)),
)  # fmt: skip


def _finite_below(x: Expr) -> Expr:
    """Replace minus infinity by the lowest finite number, so that multiplying it by zero gives no NaN."""
    return maximum(x.like(float(np.finfo(x.dtype.numpy).min)), x)


@elementwise
def relu(x: Expr) -> Expr:
    return maximum(x.like(0), x)


@elementwise
def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    return minimum(high, maximum(low, x))


@elementwise
def prelu(x: Expr, slope: Expr) -> Expr:
    return Select(x < 0, x * slope, x)


@elementwise
def leaky_relu(x: Expr, *, alpha: float) -> Expr:
    return prelu(x, x.like(alpha))


@elementwise
def add_leaky(y: Expr, x: Expr, *, alpha: float) -> Expr:
    """y + leaky_relu(x), as one step so that the epilogue that makes y can take it."""
    return y + leaky_relu(x, alpha=alpha)


@elementwise
def thresholded_relu(x: Expr, *, alpha: float) -> Expr:
    return Select(x <= alpha, x.like(0), x)


@elementwise
def shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    return Select(x < -lambd, x + bias, Select(x <= lambd, x.like(0), x - bias))


@elementwise
def elu(x: Expr, *, alpha: float) -> Expr:
    return Select(x < 0, exp_minus_one(x) * alpha, x)


@elementwise
def selu(x: Expr, *, alpha: float, gamma: float) -> Expr:
    return elu(x, alpha=alpha) * gamma


@elementwise
def celu(x: Expr, *, alpha: float) -> Expr:
    return Select(x < 0, exp_minus_one(x / alpha) * alpha, x)


@elementwise
def sigmoid(x: Expr) -> Expr:
    return 1 / (Unary("exp", -x) + 1)


@elementwise
def hard_sigmoid(x: Expr, *, alpha: float, beta: float) -> Expr:
    return clip(x * alpha + beta, x.like(0), x.like(1))


@elementwise
def swish(x: Expr, *, alpha: float) -> Expr:
    return _finite_below(x) / (Unary("exp", x * -alpha) + 1)


@elementwise
def hard_swish(x: Expr) -> Expr:
    raised = maximum(x.like(-3), x)
    return raised * (minimum(x.like(6), raised + 3) * (1 / 6))


@elementwise
def softplus(x: Expr) -> Expr:
    return relu(x) + log_one_plus(Unary("exp", -Unary("abs", x)))


@elementwise
def softsign(x: Expr) -> Expr:
    finite = -_finite_below(-_finite_below(x))
    return finite / (Unary("abs", finite) + 1)


@elementwise
def mish(x: Expr) -> Expr:
    # tanh(softplus(x)) is a quotient of polynomials in exp(x), and is 1 from 20 on.
    power = Unary("exp", minimum(x.like(20), x))
    grown = power * (power + 2)
    return maximum(x.like(-750), x) * (grown / (grown + 2))


def _rational_gelu(x: Expr, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """The gate at x is 1 less that at -x. On the negative side it is small, and ends at exactly 0."""
    size = minimum(x.like(_GELU_REACH), Unary("abs", x))
    root = (_GELU_REACH - size) * polynomial(-size, numerator) / polynomial(-size, denominator)
    return maximum(size, x) * MultiplyAdd(-root, root, Select(x > 0, x.like(1), x.like(0)))


@elementwise
def gelu(x: Expr, *, approximate: bool) -> Expr:
    if x.dtype == FLOAT32:
        return _rational_gelu(x, *_GELU_FITS[approximate])
    x = maximum(x.like(_GELU_FLOOR), x)
    if approximate:
        gate = Unary("tanh", x * (x * x * (GELU_CUBIC * sqrt(2 / pi)) + sqrt(2 / pi)))
    else:
        gate = Unary("erf", x * sqrt(0.5))
    return x * (gate * 0.5 + 0.5)


@elementwise
def affine(x: Expr, *, alpha: float, beta: float) -> Expr:
    return x * alpha + beta


@elementwise
def scaled_tanh(x: Expr, *, alpha: float, beta: float) -> Expr:
    return Unary("tanh", x * beta) * alpha
