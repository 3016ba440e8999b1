"""Short NEON sequences from float32 to bytes and float16. Without them, each clamp is a compare and a select."""

from collections.abc import Callable

from luthier.codegen.llvm_arithmetic import Arithmetic
from luthier.codegen.llvm_text import Text, constant, value_type
from luthier.ir.elementary.floats import ROUNDERS
from luthier.ir.expressions import Binary, Cast, Const, Expr, Unary
from luthier.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from luthier.target.hardware import Target

_Bounds = list[tuple[str, float]]


def _clamped(value: Expr, position: int) -> tuple[Expr, _Bounds]:
    """Strip the clamps whose constant is operand `position`. Return the bare value, and each (operation, bound)."""
    if isinstance(value, Binary) and value.operation in ("min", "max"):
        bound = value.operands[position]
        # Zeros have two signs, which the instructions order and a comparison does not.
        if isinstance(bound, Const) and abs(bound.value) > 0:
            inner, bounds = _clamped(value.operands[1 - position], position)
            return inner, [*bounds, (value.operation, bound.value)]
    return value, []


class Narrowing:
    """Emits narrowing conversions. `value` emits an operand, with `lanes` lanes."""

    def __init__(self, text: Text, target: Target, lanes: int, value: Callable[[Expr], str]) -> None:
        self._text, self._features, self._lanes, self._value = text, target.features, lanes, value

    def emit(self, expr: Expr) -> str | None:
        """Emit the conversion and return its result, or return None if it has no short sequence."""
        match expr:
            case Cast(operands=(Unary(operation="round", operands=(real,)),)) if expr.dtype in (INT8, UINT8):
                return self._to_bytes(real, expr.dtype) if real.dtype == FLOAT32 else None
            case Unary(operation="round", operands=(real,)) if real.dtype == FLOAT32:
                return self._rounded(real)
            case Cast(operands=(real,)) | (Binary() as real) if expr.dtype == FLOAT16 and "fullfp16" in self._features:
                return self._to_halves(real)
        return None

    def _shifted(self, real: Expr) -> str:
        floats = Arithmetic(self._text, FLOAT32, self._lanes)
        inner, bounds = _clamped(real, 1) if "fp-armv8" in self._features else (real, [])
        value = self._value(inner)
        for operation, bound in bounds:
            value = floats.intrinsic(f"{operation}num", value, constant(bound, FLOAT32, self._lanes))
        return floats.binary("add", value, constant(ROUNDERS[FLOAT32], FLOAT32, self._lanes))

    def _to_bytes(self, real: Expr, dtype: DType) -> str:
        floats, words = (value_type(kind, self._lanes) for kind in (FLOAT32, INT32))
        bits = self._text.compute(f"bitcast {floats} {self._shifted(real)} to {words}")
        return Arithmetic(self._text, INT32, self._lanes).cast(bits, dtype)

    def _rounded(self, real: Expr) -> str | None:
        """Round a clamped value that stays a float, for which ARMv7 would call the C library on each lane."""
        match real:
            case Binary(
                operation="min", operands=(Binary(operation="max", operands=(_, Const() as low)), Const() as high)
            ):
                if "fp-armv8" not in self._features and max(abs(low.value), abs(high.value)) < 2**22:
                    floats, clamped = Arithmetic(self._text, FLOAT32, self._lanes), self._value(real)
                    rounder = constant(ROUNDERS[FLOAT32], FLOAT32, self._lanes)
                    whole = floats.binary("subtract", floats.binary("add", clamped, rounder), rounder)
                    return floats.intrinsic("copysign", whole, clamped)
        return None

    def _to_halves(self, real: Expr) -> str | None:
        """Convert to float16 and then clamp, on twice the lanes. Rounding keeps the order, so this is exact."""
        inner, bounds = _clamped(real, 0)
        if not bounds or not inner.dtype.is_float:
            return None
        value = Arithmetic(self._text, inner.dtype, self._lanes).cast(self._value(inner), FLOAT16)
        halves = Arithmetic(self._text, FLOAT16, self._lanes)
        for operation, bound in bounds:
            value = halves.intrinsic(f"{operation}imum", value, constant(bound, FLOAT16, self._lanes))
        return value
