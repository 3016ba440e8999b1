"""What a user's formula is made of: positions, values and conditions, all behind Python's operators.

Arithmetic on positions stays quasi-affine for as long as it can, so that reads are checked and scheduled exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NoReturn, SupportsFloat

import numpy as np
from numpy.typing import DTypeLike

from luthier.errors import UsageError
from luthier.ir import expressions as ex
from luthier.ir.index import Index, Indices, greatest, least
from luthier.ir.types import BFLOAT16, BOOL, BY_NAME, FLOAT16, FLOAT32, INT64, DType

_MOST_MULTIPLIED_POWER = 8


@dataclass(frozen=True, eq=False)
class Condition:
    """A condition that holds where no index of `guards` is negative and `data`, if there is any, is true."""

    guards: Indices
    data: ex.Expr | None = None

    @property
    def value(self) -> ex.Expr:
        return ex.guarded(self.guards, ex.Const(True, BOOL) if self.data is None else self.data, False)

    def both(self, other: Condition) -> Condition:
        data = [value for value in (self.data, other.data) if value is not None]
        return Condition(self.guards + other.guards, ex.Binary("and", *data) if len(data) > 1 else [*data, None][0])

    def either(self, other: Condition) -> Condition:
        if self.data is None and other.data is None:
            return Condition((greatest(reduce(least, self.guards), reduce(least, other.guards)),))
        return Condition((), ex.Binary("or", self.value, other.value))

    def negated(self) -> Condition:
        if self.data is None:
            return Condition((-1 - reduce(least, self.guards),))
        return Condition((), ex.Unary("not", self.value))


# A position or a plain number takes the type of whatever it meets.
Term = Index | float | Condition | ex.Expr


def _both_ways(apply: Callable[[Operand, Operand], Expr]) -> tuple[Method, Method]:
    """Return an operator's method, and the reflected one that Python calls when the expression is on the right."""
    return lambda self, other: apply(self, other), lambda self, other: apply(other, self)


class Expr:
    """One element's formula. It has no value until the operator runs."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to this
    __hash__ = object.__hash__

    __add__, __radd__ = _both_ways(lambda left, right: _arithmetic("add", left, right))
    __sub__, __rsub__ = _both_ways(lambda left, right: _arithmetic("subtract", left, right))
    __mul__, __rmul__ = _both_ways(lambda left, right: _arithmetic("multiply", left, right))
    __truediv__, __rtruediv__ = _both_ways(lambda left, right: _divide(left, right))
    __floordiv__, __rfloordiv__ = _both_ways(lambda left, right: _floor_division(left, right)[0])
    __mod__, __rmod__ = _both_ways(lambda left, right: _floor_division(left, right)[1])
    __pow__, __rpow__ = _both_ways(lambda left, right: _power(left, right))
    __lt__, __gt__ = _both_ways(lambda left, right: _compare("<", left, right))
    __le__, __ge__ = _both_ways(lambda left, right: _compare("<=", left, right))

    def __init__(self, term: Term) -> None:
        self._term = term

    @property
    def dtype(self) -> str:
        return value_of(self._term).dtype.name

    def astype(self, dtype: DTypeLike) -> Expr:
        """Convert as C does: a float is rounded towards zero."""
        wanted = as_dtype(dtype)
        if isinstance(self._term, float) and wanted.is_float:
            return Expr(ex.Const(self._term, wanted))
        return Expr(ex.cast(value_of(self._term), wanted))

    def __neg__(self) -> Expr:
        term = self._term
        return Expr(-term if isinstance(term, Index) else ex.Unary("negate", number_of(term, "-")))

    def __abs__(self) -> Expr:
        term = self._term
        return Expr(greatest(term, -term) if isinstance(term, Index) else ex.Unary("abs", number_of(term, "abs")))

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _compare("==", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _compare("!=", self, other)

    def __and__(self, other: Operand) -> Expr:
        return Expr(condition_of(self).both(condition_of(other)))

    def __or__(self, other: Operand) -> Expr:
        return Expr(condition_of(self).either(condition_of(other)))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Expr:
        return Expr(condition_of(self).negated())

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "an expression is neither true nor false until the operator runs, "
            "so Python's if, and, or, not, min, max and a < b < c cannot use it",
            "use te.if_then_else, te.all, te.any, ~, te.min and te.max",
        )

    def __index__(self) -> NoReturn:
        raise UsageError(
            "an expression is no Python number, so it cannot go to math, range, a list or an array",
            "use te.exp and its kin, te.sum over a te.reduce_axis, and te.constant for a table",
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self.__index__()

    def __repr__(self) -> str:
        return f"<te.Expr {self._term if isinstance(self._term, Index) else self.dtype}>"


Operand = Expr | SupportsFloat
Method = Callable[[Expr, Operand], Expr]


def as_dtype(dtype: DTypeLike) -> DType:
    names = [name for name, known in BY_NAME.items() if known not in (FLOAT16, BFLOAT16)]
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError):
        name = ""
    if name not in names or dtype is None:
        raise UsageError(f"the type {name or dtype!r} is not supported", f"use one of {', '.join(names)}")
    return BY_NAME[name]


def term_of(operand: object) -> Term:
    if isinstance(operand, Expr):
        return operand._term
    if isinstance(operand, bool | np.bool_):
        return Condition((Index.of(0 if operand else -1),))
    if isinstance(operand, int | np.integer):
        return Index.of(int(operand))
    if isinstance(operand, float | np.floating):
        return float(operand)
    raise UsageError(
        f"expected an expression or a number, got {operand!r:.80}",
        "formulas work on single elements, such as x[i, j]; wrap an array in te.constant and index that",
    )


def value_of(term: Term, like: DType | None = None) -> ex.Expr:
    """Return the term as a value. A position or a plain number gets the type `like`, or else int64 or float32."""
    if isinstance(term, Condition):
        return term.value
    if isinstance(term, ex.Expr):
        return term
    if isinstance(term, Index):
        dtype = like or INT64
        if term.terms:
            return ex.cast(ex.IndexValue(term), INT64 if dtype == BOOL else dtype)
        if not dtype.limits[0] <= term.constant <= dtype.limits[1]:
            raise UsageError(f"{term} does not fit {dtype}", "convert the other side with .astype")
        return ex.Const(term.constant, dtype)
    return ex.Const(term, like if like and like.is_float else FLOAT32)


def number_of(term: Term, operation: str) -> ex.Expr:
    if (value := value_of(term)).dtype == BOOL:
        raise UsageError(f"cannot apply {operation} to a condition", 'convert it first, as in .astype("float32")')
    return value


def matched(first: Term, second: Term) -> tuple[ex.Expr, ex.Expr]:
    """Return both terms as values of one type. Data is never converted silently."""
    typed = [value_of(term).dtype for term in (first, second) if isinstance(term, ex.Expr | Condition)]
    like = typed[0] if typed else FLOAT32 if isinstance(first, float) or isinstance(second, float) else INT64
    left, right = value_of(first, like), value_of(second, like)
    if left.dtype != right.dtype:
        raise UsageError(f"cannot combine {left.dtype} with {right.dtype}", "convert one of them with .astype")
    return left, right


def condition_of(operand: object) -> Condition:
    if isinstance(term := term_of(operand), Condition):
        return term
    if (value := value_of(term)).dtype != BOOL:
        raise UsageError(
            f"expected a condition, got a value of type {value.dtype}",
            "compare it, and put each comparison in brackets: (i >= 1) & (i < n)",
        )
    return Condition((), value)


def _numbers(first: Term, second: Term, operation: str) -> tuple[ex.Expr, ex.Expr]:
    left, right = matched(first, second)
    return number_of(left, operation), right


def _arithmetic(operation: ex.BinaryOperation, first: Operand, second: Operand) -> Expr:
    left, right = term_of(first), term_of(second)
    if isinstance(left, Index) and isinstance(right, Index):
        if operation != "multiply":
            return Expr(left + right if operation == "add" else left - right)
        if not (left.terms and right.terms):
            return Expr(left * right.constant if left.terms else right * left.constant)
    return Expr(ex.Binary(operation, *_numbers(left, right, operation)))


def _divide(first: Operand, second: Operand) -> Expr:
    left, right = _numbers(term_of(first), term_of(second), "/")
    if not left.dtype.is_float:
        raise UsageError("/ between integers is ambiguous", 'use //, or convert one side with .astype("float32")')
    return Expr(ex.Binary("divide", left, right))


def _floor_division(first: Operand, second: Operand) -> tuple[Expr, Expr]:
    """Return the quotient and the remainder, rounded as in Python."""
    dividend, divisor = term_of(first), term_of(second)
    if isinstance(divisor, Index) and not divisor.terms:
        if divisor.constant == 0:
            raise UsageError("an expression is divided by zero", "check the divisor of // or %")
        if isinstance(dividend, Index) and divisor.constant > 0:
            return Expr(dividend // divisor.constant), Expr(dividend % divisor.constant)
    left, right = _numbers(dividend, divisor, "// or %")
    if left.dtype.is_float:
        raise UsageError("// and % take integers", "for floats, use te.floor(a / b)")
    quotient, remainder = ex.Binary("divide", left, right), ex.Binary("remainder", left, right)
    inexact = ex.Compare("!=", remainder, left.like(0))
    rounded_up = ex.Binary("and", inexact, ex.Binary("xor", remainder < 0, right < 0))
    return (
        Expr(ex.Select(rounded_up, quotient - 1, quotient)),
        Expr(ex.Select(rounded_up, remainder + right, remainder)),
    )


def _power(first: Operand, second: Operand) -> Expr:
    base, exponent = term_of(first), term_of(second)
    left, right = _numbers(base, exponent, "**")
    if isinstance(right, ex.Const) and right.value in range(1, _MOST_MULTIPLIED_POWER + 1):
        return Expr(reduce(lambda product, factor: product * factor, [left] * int(right.value)))
    if not left.dtype.is_float:
        raise UsageError(
            f"an integer can only be raised to a number from 1 to {_MOST_MULTIPLIED_POWER}",
            'convert it with .astype("float32")',
        )
    return Expr(ex.Binary("power", left, right))


def _compare(operation: ex.Comparison, first: Operand, second: Operand) -> Expr:
    left, right = term_of(first), term_of(second)
    if not (isinstance(left, Index) and isinstance(right, Index)):
        return Expr(ex.Compare(operation, *matched(left, right)))
    gap = right - left
    if operation == "!=":
        return Expr(Condition((gap, -gap)).negated())
    return Expr(Condition({"<": (gap - 1,), "<=": (gap,), "==": (gap, -gap)}[operation]))
