"""Moves the last steps before a float16 store into float16, which has twice the lanes and needs no conversion."""

from collections.abc import Collection

from luthier.graph.operands import LARGEST_FLOAT16, within_float16
from luthier.ir.expressions import Binary, Cast, Const, Expr, cast, maximum, minimum
from luthier.ir.loops import Buffer, Load, Register
from luthier.ir.types import FLOAT16

_Clamp = tuple[str, Expr]  # "min" or "max", and a scalar bound


def in_halves(value: Expr, constants: Collection[Buffer]) -> Expr:
    """Return a float16 value with its clamps done after the rounding, which keeps the order, so that this is exact.

    A sum that was made in float16 also takes its bias and residual there, at one more rounding for each.
    """
    inner, clamps = _unclamped(value)
    own = [(operation, bound) for operation, bound in clamps if not _only_saturates(operation, bound)]
    saturations = {operation: bound for operation, bound in clamps if _only_saturates(operation, bound)}
    if len(saturations) < 2 or value.lanes == 1:
        return value
    result = _half_sum(inner, constants)
    result = cast(inner, FLOAT16) if result is None else result
    # Any other bound is finite too, and so saturates its side.
    for operation, bound in (*own, *(pair for pair in saturations.items() if pair[0] not in dict(own))):
        result = Binary(operation, _finite_bound(operation, bound), result)  # type: ignore[arg-type]
    return result


def _unclamped(value: Expr) -> tuple[Expr, list[_Clamp]]:
    """Strip conversions between floats, and clamps that keep a NaN. The innermost clamp comes first."""
    match value:
        case Cast(operands=(inner,)) if inner.dtype.is_float and (value.dtype == FLOAT16 or inner.dtype == FLOAT16):
            return _unclamped(inner)
        case Binary(operation="min" | "max", operands=(bound, inner)) if bound.lanes == 1:
            bare, clamps = _unclamped(inner)
            return bare, [*clamps, (value.operation, bound)]
    return value, []


def _only_saturates(operation: str, bound: Expr) -> bool:
    return isinstance(bound, Const) and bound.value == (LARGEST_FLOAT16 if operation == "min" else -LARGEST_FLOAT16)


def _finite_bound(operation: str, bound: Expr) -> Expr:
    """Return the bound as a float16. A NaN bounds nothing."""
    if isinstance(bound, Const) and abs(bound.value) <= LARGEST_FLOAT16:
        return Const(bound.value, FLOAT16)
    low, high = bound.like(-LARGEST_FLOAT16), bound.like(LARGEST_FLOAT16)
    finite = minimum(maximum(bound, low), high) if operation == "max" else maximum(minimum(bound, high), low)
    return cast(finite, FLOAT16)


def _half_sum(value: Expr, constants: Collection[Buffer]) -> Expr | None:
    """Return the value in float16 if it is a float16 total plus constants and float16 tensors. It may be infinite."""
    value, clamps = _unclamped(value)
    if not all(_only_saturates(*clamp) for clamp in clamps):
        return None
    if isinstance(value, Register) and value.dtype == FLOAT16:
        return value
    if isinstance(value, Binary) and value.operation == "add":
        for total, term in (value.operands, value.operands[::-1]):
            load = term.operands[0] if isinstance(term, Cast) else term
            is_cheap = isinstance(load, Load) and (load.buffer in constants or load.dtype == FLOAT16)
            if isinstance(load, Load) and is_cheap and (half := _half_sum(total, constants)) is not None:
                return half + (cast(within_float16(term), FLOAT16) if load.buffer in constants else load)
    return None
