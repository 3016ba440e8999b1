"""One LLVM instruction or two for each operation, on operands that have the same number of lanes."""

from collections.abc import Callable

from luthier.codegen.llvm_text import Text, constant, mangled, scalar_type, value_type
from luthier.ir.types import DType

# Kernels round to nearest, and `roundeven` is too new for the C library where there is no instruction.
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "nearbyint", "power": "pow"}
_FLOAT_BINARY = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "remainder": "frem"}
_INTEGER_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and", "or": "or", "xor": "xor"}
_FLOAT_COMPARISONS = {"<": "olt", "<=": "ole", "==": "oeq", "!=": "une"}


class Arithmetic:
    def __init__(self, text: Text, dtype: DType, lanes: int) -> None:
        self._text, self._dtype, self._lanes = text, dtype, lanes
        self._type = value_type(dtype, lanes)
        self._sign = "s" if dtype.kind == "int" else "u"

    def _number(self, value: float) -> str:
        return constant(value, self._dtype, self._lanes)

    def _plain(self, instruction: str, first: str, second: str) -> str:
        return self._text.compute(f"{instruction} {self._type} {first}, {second}")

    def intrinsic(self, name: str, *operands: str) -> str:
        function = f"llvm.{_FLOAT_INTRINSICS.get(name, name)}.{mangled(self._dtype, self._lanes)}"
        return self._text.call(self._type, function, *((self._type, operand) for operand in operands))

    def select(self, condition: str, then: str, otherwise: str) -> str:
        mask = self._type.replace(scalar_type(self._dtype), "i1")
        return self._text.compute(f"select {mask} {condition}, {self._type} {then}, {self._type} {otherwise}")

    def compare(self, operation: str, first: str, second: str) -> str:
        if self._dtype.is_float:
            return self._plain(f"fcmp {_FLOAT_COMPARISONS[operation]}", first, second)
        predicate = {"<": self._sign + "lt", "<=": self._sign + "le", "==": "eq", "!=": "ne"}[operation]
        return self._plain(f"icmp {predicate}", first, second)

    def unary(self, operation: str, value: str) -> str:
        if self._dtype.is_float:
            if operation == "negate":
                return self._text.compute(f"fneg {self._type} {value}")
            return self.intrinsic(operation, value)
        if operation == "not":
            return self._plain("xor", value, self._number(-1))
        if operation == "negate":
            return self._plain("sub", self._number(0), value)
        if operation == "abs":
            return self.select(self.compare("<", value, self._number(0)), self.unary("negate", value), value)
        assert operation in ("floor", "ceil", "round"), f"{operation} needs a float"
        return value

    def select_rarely(self, condition: str, then: Callable[[], str], otherwise: str) -> str:
        """Emit a selection that skips its first side, which `then` emits, unless some lane takes it."""
        text = self._text
        is_any = text.compute(f"icmp ne i64 {text.lane_bits(condition, self._lanes)}, 0")
        before, start, end, after = (text.name() for _ in range(4))
        with text.scope():
            text.label(before)
            text.line(f'br i1 {is_any}, label {start}, label {after}, !prof !{{!"branch_weights", i32 1, i32 2000}}')
            text.line(f"{start[1:]}:")
            mended = self.select(condition, then(), otherwise)
            text.label(end)
            text.label(after)
        return text.compute(f"phi {self._type} [{otherwise}, {before}], [{mended}, {end}]")

    def binary(self, operation: str, first: str, second: str) -> str:
        if operation in ("min", "max"):
            ordered = (first, second) if operation == "min" else (second, first)
            return self.select(self.compare("<", *ordered), first, second)
        if self._dtype.is_float:
            if operation == "power":
                return self.intrinsic(operation, first, second)
            return self._plain(_FLOAT_BINARY[operation], first, second)
        if operation in ("divide", "remainder"):
            return self._integer_division(operation, first, second)
        if operation in ("shift_left", "shift_right"):
            return self._shift(operation, first, second)
        return self._plain(_INTEGER_BINARY[operation], first, second)

    def _integer_division(self, operation: str, first: str, second: str) -> str:
        """Divide without trapping: x86 would on a divisor of 0, and on the least integer over -1."""
        zero, one = self._number(0), self._number(1)
        by_zero = self.compare("==", second, zero)
        first, second = self.select(by_zero, zero, first), self.select(by_zero, one, second)
        if self._dtype.kind == "int":
            flips = self.compare("==", second, self._number(-1))
            first, second = self.select(flips, self.unary("negate", first), first), self.select(flips, one, second)
        return self._plain(self._sign + ("div" if operation == "divide" else "rem"), first, second)

    def _shift(self, operation: str, first: str, second: str) -> str:
        """Emit a shift. A count of the type's width or more shifts every bit out."""
        most = self._number(8 * self._dtype.bytes - 1)
        legal = self._plain("icmp ule", second, most)
        if operation == "shift_right" and self._dtype.kind == "int":
            return self._plain("ashr", first, self.select(legal, second, most))
        shifted = self._plain("shl" if operation == "shift_left" else "lshr", first, second)
        return self.select(legal, shifted, self._number(0))

    def cast(self, value: str, to: DType) -> str:
        source, result = self._dtype, value_type(to, self._lanes)
        if to.kind == "bool":
            return self.compare("!=", value, self._number(0))
        if result == self._type:
            return value
        if source.is_float and not to.is_float:
            # Through a signed type at least as wide as C's int, so that narrow results wrap as they do in C.
            wide = self._type.replace(scalar_type(source), "i32" if to.bytes < 4 or to.name == "int32" else "i64")
            instruction = "fptoui" if to.name == "uint64" else "fptosi"
            converted = self._text.compute(f"{instruction} {self._type} {value} to {wide}")
            whole = self._text.compute(f"freeze {wide} {converted}")
            return whole if wide == result else self._text.compute(f"trunc {wide} {whole} to {result}")
        if source.is_float:
            instruction = "fpext" if to.bytes > source.bytes else "fptrunc"
        elif to.is_float:
            instruction = f"{self._sign}itofp"
        elif to.bytes < source.bytes:
            instruction = "trunc"
        else:
            instruction = "sext" if source.kind == "int" else "zext"
        return self._text.compute(f"{instruction} {self._type} {value} to {result}")
