"""Short NEON sequences for clamps, and from float32 to bytes and float16. Otherwise a clamp compares and selects."""

import math
from collections.abc import Callable

from luthier.codegen.llvm_arithmetic import Arithmetic
from luthier.codegen.llvm_text import Text, constant, value_type
from luthier.ir.elementary.floats import ROUNDER_BITS, ROUNDERS
from luthier.ir.expressions import Binary, Cast, Const, Expr, Unary
from luthier.ir.types import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT32, DType
from luthier.target.hardware import Target

_Bounds = list[tuple[str, float]]


def _clamped(value: Expr, position: int) -> tuple[Expr, _Bounds]:
    """Strip the clamps whose constant is operand `position`. Return the bare value, and each (operation, bound)."""
    if isinstance(value, Binary) and value.operation in ("min", "max"):
        bound = value.operands[position]
        if isinstance(bound, Const) and not math.isnan(bound.value):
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
            case Cast(operands=(real,)) if expr.dtype == FLOAT16 and "fullfp16" in self._features:
                return self._to_halves(real)
            case Cast(operands=(Cast(operands=(Unary(operation="round", operands=(real,)),)) as whole,)):
                return self._through_bytes(real, whole.dtype) if expr.dtype == real.dtype == FLOAT32 else None
            case Cast(operands=(Binary(operation="subtract", operands=(Cast() as whole, Cast() as zero)),)):
                return self._centred(whole, zero) if expr.dtype == FLOAT32 and "fp-armv8" in self._features else None
            case Binary(operation="min" | "max", operands=(bound, value)) if self._has_clamps(expr.dtype):
                return self._clamp(expr.operation, bound, value)
            case Binary(operation="and", operands=(Binary(operation="shift_right") as shift, Const() as mask)):
                return self._high_bits(shift.operands[0], shift.operands[1], mask)
        return None

    def _centred(self, whole: Cast, zero: Cast) -> str | None:
        """Convert a byte less its zero point by adding it to a float's bits. `scvtf` runs at a quarter of that rate."""
        if any(part.dtype != INT32 or part.operands[0].dtype not in (INT8, UINT8) for part in (whole, zero)):
            return None
        words, floats = (Arithmetic(self._text, kind, self._lanes) for kind in (INT32, FLOAT32))
        start = words.binary("subtract", constant(ROUNDER_BITS, INT32, self._lanes), self._value(zero))
        bits = f"{value_type(INT32, self._lanes)} {words.binary('add', self._value(whole), start)}"
        raised = self._text.compute(f"bitcast {bits} to {value_type(FLOAT32, self._lanes)}")
        return floats.binary("subtract", raised, constant(ROUNDERS[FLOAT32], FLOAT32, self._lanes))

    def _high_bits(self, words: Expr, count: Expr, mask: Const) -> str | None:
        """Shift each byte of the words, if the mask only clears what came from the next byte."""
        if words.dtype != UINT32 or self._lanes != 4 or not isinstance(count, Const) or not 0 < count.value < 8:
            return None
        if mask.value != (0xFF >> int(count.value)) * 0x01010101:
            return None
        parts = self._text.compute(f"bitcast <4 x i32> {self._value(words)} to <16 x i8>")
        shifted = self._text.compute(f"lshr <16 x i8> {parts}, {constant(count.value, UINT8, 16)}")
        return self._text.compute(f"bitcast <16 x i8> {shifted} to <4 x i32>")

    def _has_clamps(self, dtype: DType) -> bool:
        return {FLOAT32: "fp-armv8", FLOAT16: "fullfp16"}.get(dtype) in self._features

    def _clamp(self, operation: str, bound: Expr, value: Expr) -> str | None:
        """Clamp by a scalar with the instruction that keeps a NaN. So a bound that is NaN must become infinite."""
        floats, limit = Arithmetic(self._text, value.dtype, self._lanes), math.inf if operation == "min" else -math.inf
        if isinstance(bound, Const) and not math.isnan(bound.value):
            return floats.intrinsic(f"{operation}imum", self._value(value), self._value(bound))
        if bound.lanes == self._lanes:
            return None
        infinity = constant(limit, value.dtype, self._lanes)
        # LLVM computes this once for all the clamps that share the bound.
        number = floats.binary(operation, self._value(bound), infinity)
        return floats.intrinsic(f"{operation}imum", self._value(value), number)

    def _through_bytes(self, real: Expr, dtype: DType) -> str | None:
        """Round a value that is saturated to bytes and widened again, without leaving float32."""
        if dtype not in (INT8, UINT8) or _clamped(real, 1)[1][-2:] != [*zip(("max", "min"), dtype.limits, strict=True)]:
            return None
        rounder = constant(ROUNDERS[FLOAT32], FLOAT32, self._lanes)
        return Arithmetic(self._text, FLOAT32, self._lanes).binary("subtract", self._shifted(real), rounder)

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
        # In one step, LLVM would use a table look-up, which wants neighbouring registers and one more for the table.
        halves = Arithmetic(self._text, INT32, self._lanes).cast(bits, INT16)
        return Arithmetic(self._text, INT16, self._lanes).cast(halves, dtype)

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
