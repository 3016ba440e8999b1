"""One C expression for each operation, on operands that are names. Each means what it does in the LLVM emitter."""

from collections.abc import Sequence
from math import isfinite

import numpy as np

from luthier.codegen.c_dialects import Dialect
from luthier.ir import expressions as ex
from luthier.ir.types import BFLOAT16, FLOAT16, FLOAT32, UINT16, DType

_FUNCTIONS = {"abs": "fabs", "round": "rint", "remainder": "fmod"}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|", "xor": "^"}


def literal(value: float, dtype: DType, dialect: Dialect) -> str:
    if dtype.is_float and dialect.type(dtype) == dialect.type(UINT16):  # held as its bits
        return literal(int(np.array(value, dtype.numpy).view(np.uint16)), UINT16, dialect)
    if dtype == FLOAT16:
        return f"(({dialect.half_value}){literal(value, FLOAT32, dialect)})"
    if not dtype.is_float:
        whole = int(value)
        if abs(whole) < 1 << 31:
            return f"(({dialect.type(dtype)}){whole})"
        return f"(({dialect.type(dtype)}){whole % (1 << 64)}{dialect.uint64_suffix})"
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if isfinite(single):
        return f"({float(single):.9e}f)"
    return dialect.float_from_bits.format(f"(int){single.view(np.uint32):#x}u")


def operation(expr: ex.Expr, operands: Sequence[str], dialect: Dialect, vector: int | None = None) -> str:
    """Return the C text of an operation. `vector` is the operands' width, if they are the dialect's own vectors."""
    source = expr.operands[-1].dtype
    match expr:
        case ex.MultiplyAdd():
            return dialect.multiply_add.format(*operands)
        case ex.Compare():
            return f"{operands[0]} {expr.operation} {operands[1]}"
        case ex.Select():
            return "{} ? {} : {}".format(*operands)
        case ex.Binary(operation="min" | "max"):
            first, second = operands
            return f"{first} {'<' if expr.operation == 'min' else '>'} {second} ? {first} : {second}"
        case ex.Unary() | ex.Binary() if source.is_float:
            if expr.operation in dialect.exact:
                return dialect.exact[expr.operation].format(*operands, lanes=vector or "")
            if expr.operation in _OPERATORS:
                return f" {_OPERATORS[expr.operation]} ".join(operands)
            if expr.operation == "negate":
                return f"-{operands[0]}"
            return f"{_FUNCTIONS.get(expr.operation, expr.operation)}{dialect.maths_suffix}({', '.join(operands)})"
        case ex.Unary():
            return _integer_unary(expr.operation, operands[0], source, dialect)
        case ex.Binary():
            return _integer_binary(expr.operation, operands[0], operands[1], source, dialect)
        case ex.Cast():
            return _cast(operands[0], source, expr.dtype, dialect)
    assert isinstance(expr, ex.Reinterpret), f"{type(expr).__name__} has no place in a function"
    if source.is_float == expr.dtype.is_float or BFLOAT16 in (source, expr.dtype):  # that is held as its bits
        return operands[0]
    return (dialect.bits_from_float if source.is_float else dialect.float_from_bits).format(operands[0])


def _integer_unary(name: str, value: str, dtype: DType, dialect: Dialect) -> str:
    negated = f"({dialect.type(dtype)})(0 - ({dialect.unsigned(dtype)}){value})"
    if name == "not":
        return f"{'!' if dtype.kind == 'bool' else '~'}{value}"
    if name == "abs":
        return f"{value} < 0 ? {negated} : {value}" if dtype.kind == "int" else value
    return negated if name == "negate" else value


def _integer_binary(name: str, first: str, second: str, dtype: DType, dialect: Dialect) -> str:
    wrapping, bits = dialect.unsigned(dtype), 8 * dtype.bytes
    if name in ("divide", "remainder"):
        result = f"{first} {'/' if name == 'divide' else '%'} {second}"
        if dtype.kind == "int":
            flipped = _integer_unary("negate", first, dtype, dialect) if name == "divide" else "0"
            result = f"({second} == -1 ? {flipped} : {result})"
        return f"{second} == 0 ? 0 : {result}"
    legal = f"({wrapping}){second} < {bits}"
    if name == "shift_left":
        return f"{legal} ? ({wrapping}){first} << {second} : 0"
    if name == "shift_right" and dtype.kind == "int":
        return f"{first} >> ({legal} ? {second} : {bits - 1})"
    if name == "shift_right":
        return f"{legal} ? {first} >> {second} : 0"
    return f"({wrapping}){first} {_OPERATORS[name]} ({wrapping}){second}"


def _cast(value: str, source: DType, result: DType, dialect: Dialect) -> str:
    if result.kind == "bool":
        return f"{value} != 0"
    if source.is_float and not result.is_float and result.name != "uint64":
        # Through a signed type at least as wide as int, so that narrow results wrap as they do on a processor.
        return f"({dialect.types['int32' if result.bytes < 4 or result.name == 'int32' else 'int64']}){value}"
    return value
