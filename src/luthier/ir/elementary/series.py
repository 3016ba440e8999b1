"""Polynomials by Horner's rule, with coefficients from the lowest power up."""

from collections.abc import Sequence

from luthier.ir.expressions import Expr, MultiplyAdd


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = MultiplyAdd(total, x, coefficient)
    return total


def odd_series(x: Expr, square: Expr, tail: Sequence[float]) -> Expr:
    """Return x + x^3 tail(x^2)."""
    return MultiplyAdd(x * square, polynomial(square, tail), x)
