"""Element-wise arithmetic, comparison and logic. Operands broadcast, and share one type."""

from collections.abc import Callable
from functools import partial
from math import factorial, inf, log
from typing import get_args

from luthier.graph.operators.broadcasting import pointwise
from luthier.graph.operators.registry import operator
from luthier.ir import expressions as ex
from luthier.ir.elementary.series import polynomial
from luthier.ir.expressions import Binary, Compare, Expr, Select, Unary
from luthier.ir.tensors import Tensor, combined
from luthier.ir.types import BY_NAME, FLOAT64

ElementFunction = Callable[..., Expr]


def register(name: str, formula: ElementFunction) -> None:
    """Register an element-wise operator from its formula for one element. Keywords are its attributes."""

    @operator("elementwise", name)
    def define(*operands: Tensor, **attributes: object) -> Tensor:
        return pointwise(name, partial(formula, **attributes), *operands)


def elementwise(formula: ElementFunction) -> ElementFunction:
    register(formula.__name__, formula)
    return formula


for _unary in get_args(ex.UnaryOperation):
    register(_unary, partial(Unary, _unary))
for _binary in ("add", "subtract", "multiply", "divide", "remainder", "power", "and", "or", "xor"):
    register(_binary, partial(Binary, _binary))
register("less", partial(Compare, "<"))
register("less_or_equal", partial(Compare, "<="))
register("equal", partial(Compare, "=="))
register("maximum", partial(combined, "max"))  # NaN if either operand is
register("minimum", partial(combined, "min"))
register("where", Select)


@elementwise
def cast(x: Expr, *, to: str) -> Expr:
    return ex.cast(x, BY_NAME[to])


@elementwise
def reinterpret(x: Expr, *, to: str) -> Expr:
    return ex.Reinterpret(x, BY_NAME[to])


@elementwise
def is_nan(x: Expr) -> Expr:
    return Unary("not", Compare("==", x, x))


@elementwise
def is_infinite(x: Expr, *, negative: bool, positive: bool) -> Expr:
    if negative == positive:
        size = Unary("abs", x)
        return size >= inf if positive else size < 0
    return x >= inf if positive else x <= -inf


@elementwise
def modulo(x: Expr, divisor: Expr) -> Expr:
    """The remainder that has the divisor's sign."""
    rest = Binary("remainder", x, divisor)
    if x.dtype.kind == "uint":
        return rest
    return Select(Select(divisor < 0, rest > 0, rest < 0), rest + divisor, rest)


@elementwise
def shift(x: Expr, count: Expr, *, left: bool) -> Expr:
    """A bit shift. A count that is negative, or at least the type's width, shifts every bit out."""
    last = 8 * x.dtype.bytes - 1
    fits = Compare("==", Binary("and", count, x.like(last)), count)
    moved = Binary("shift_left" if left else "shift_right", x, Select(fits, count, x.like(last)))
    return moved if x.dtype.kind == "int" and not left else Select(fits, moved, x.like(0))


@elementwise
def sign(x: Expr) -> Expr:
    rest = x if x.dtype.kind == "uint" else Select(x < 0, x.like(-1), x)
    return Select(x > 0, x.like(1), rest)


@elementwise
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise
def tan(x: Expr) -> Expr:
    return Unary("sin", x) / Unary("cos", x)


@elementwise
def cosh(x: Expr) -> Expr:
    root = Unary("exp", Unary("abs", x) * 0.5)  # exp(x) itself overflows before the result does
    return root * 0.5 * root + 0.5 / root / root


@elementwise
def sinh(x: Expr) -> Expr:
    return Unary("tanh", x) * cosh(x)


@elementwise
def exp_minus_one(x: Expr) -> Expr:
    """exp(x) - 1. Near 0, where the difference would cancel, it is the Taylor series."""
    terms = [1 / factorial(power) for power in range(2, 16 if x.dtype == FLOAT64 else 9)]
    return Select(Unary("abs", x) < 0.5, (x * polynomial(x, terms) + 1) * x, Unary("exp", x) - 1)


@elementwise
def log_one_plus(x: Expr) -> Expr:
    """log(1 + x), accurate for small x too: the quotient undoes the rounding of the sum."""
    total = x + 1
    kept = total - 1
    return Select(Compare("==", kept, x.like(0)), x, Unary("log", total) * Select(x < 1, x / kept, x.like(1)))


# Beyond this, x * x + 1 is x * x in every floating type.
_LARGE = 1e9


@elementwise
def asinh(x: Expr) -> Expr:
    size = Unary("abs", x)
    usual = log_one_plus(size + size * size / (Unary("sqrt", size * size + 1) + 1))
    return sign(x) * Select(size > _LARGE, Unary("log", size) + log(2), usual)


@elementwise
def acosh(x: Expr) -> Expr:
    usual = log_one_plus(x - 1 + Unary("sqrt", x - 1) * Unary("sqrt", x + 1))
    return Select(x > _LARGE, Unary("log", x) + log(2), usual)


@elementwise
def atanh(x: Expr) -> Expr:
    return (log_one_plus(x) - log_one_plus(-x)) * 0.5
