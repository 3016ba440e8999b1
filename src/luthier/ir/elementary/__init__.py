"""Elementary functions as expressions that stay in vectors. LLVM would call the C library once for each lane.

The bounds, which docs/accuracy.md lists, hold with and without a fused multiply-add, provided that sums are not
reassociated. Coefficients are listed from the lowest power up. Those for float32 are minimax fits by Lawson's
reweighted least squares on Chebyshev nodes, and those for float64 are Taylor series or Chebyshev interpolants.
In `minimum` and `maximum` the data always comes second, because only there does a NaN survive.
"""

from collections.abc import Callable, Mapping

from luthier.errors import LuthierError
from luthier.ir.elementary import arcs, exponential, extended, powers, remainders, saturating, sines
from luthier.ir.elementary.rare import LibraryCall
from luthier.ir.expressions import Binary, Expr, Unary
from luthier.ir.types import FLOAT32, FLOAT64, DType

_Expansions = Mapping[str, Callable[..., Expr]]
_SHARED: _Expansions = {
    "tanh": saturating.tanh, "sin": sines.sin, "cos": sines.cos,
    "asin": arcs.asin, "acos": arcs.acos, "atan": arcs.atan, "power": powers.power,
}  # fmt: skip
_NARROW: _Expansions = {
    "exp": exponential.exp, "log": exponential.log, "erf": saturating.erf, "remainder": remainders.remainder,
}  # fmt: skip
_WIDE: _Expansions = {"exp": extended.exp, "log": extended.log, "erf": saturating.wide_erf}
EXPANSIONS: Mapping[DType, _Expansions] = {FLOAT32: {**_SHARED, **_NARROW}, FLOAT64: {**_SHARED, **_WIDE}}


def has_expansion(expr: Unary | Binary) -> bool:
    return expr.operation in EXPANSIONS.get(expr.dtype, ()) and not isinstance(expr, LibraryCall)


def expand_elementary(operation: str, *operands: Expr) -> Expr:
    """Return one of `EXPANSIONS` on scalars or vectors, in operations that every instruction set has."""
    if operation not in EXPANSIONS.get(dtype := operands[0].dtype, ()):
        raise LuthierError(f"there is no expansion of {operation} on {dtype}")
    return EXPANSIONS[dtype][operation](*operands)
