"""Every operation on every type, at its edges, against the evaluator: on PoCL, and as CUDA on the stand-in."""

from typing import get_args

import numpy as np
import pytest

from luthier.codegen.c_arithmetic import literal, operation
from luthier.codegen.c_dialects import DIALECTS
from luthier.codegen.opencl_maths import definitions
from luthier.ir import expressions as ex
from luthier.ir.evaluate import Evaluator
from luthier.ir.types import BY_NAME, FLOAT32, INT32
from tests.emulation import opencl
from tests.gpu.cuda_and_opencl import ADDRESS, Driver, module_of
from tests.gpu.cuda_stand_in import StandIn

# A bfloat16 is only held as bits: `cast` converts it by shifts.
TYPES = [BY_NAME[name] for name in DIALECTS["opencl"].types if name != "bfloat16"]
BITWISE = ("not", "and", "or", "xor")
SHIFTS = ("shift_left", "shift_right")
ON_INTEGERS = ("negate", "abs", "add", "subtract", "multiply", "divide", "remainder", "min", "max", *BITWISE, *SHIFTS)


class Given(ex.Expr):
    def __init__(self, dtype, name, array):
        super().__init__(dtype, ())
        self.name, self.array = name, array


def edges(dtype):
    if dtype.is_float:
        sizes = np.float32([0, 1e-10, 0.5, 1, 1.5, 2, 2.5, 3, 127.9, 300, 7e4, 3e9, 1e19, np.inf])
        return np.concatenate([sizes, -sizes, np.float32([np.nan])])
    (low, high), bits = dtype.limits, 8 * dtype.bytes
    values = {low, low + 1, high - 1, high, -7, -1, 0, 1, 2, 7, bits - 1, bits, bits + 1, high // 2 + 1}
    return np.array(sorted(each for each in values if low <= each <= high), dtype.numpy)


def expressions(first, second):
    dtype = first.dtype

    def applies(name):
        if dtype.is_float:
            return name not in BITWISE + SHIFTS
        return name in (BITWISE if dtype.kind == "bool" else ON_INTEGERS)

    yield from (ex.Unary(name, first) for name in get_args(ex.UnaryOperation) if applies(name))
    yield from (ex.Binary(name, first, second) for name in get_args(ex.BinaryOperation) if applies(name))
    yield from (ex.Compare(name, first, second) for name in get_args(ex.Comparison))
    yield from (ex.Cast(first, each) for each in TYPES)
    yield from (ex.Const(each.item(), dtype) for each in edges(dtype))
    if dtype in (FLOAT32, INT32):
        yield ex.Reinterpret(first, INT32 if dtype.is_float else FLOAT32)


def is_defined(expr, first):
    """C does not say what becomes of a float outside the range of an integer type."""
    if not (isinstance(expr, ex.Cast) and first.dtype.is_float and expr.dtype.kind in ("int", "uint")):
        return np.ones(first.array.shape, bool)
    low, high = INT32.limits if expr.dtype.bytes < 4 else expr.dtype.limits
    return (first.array >= low) & (first.array <= high)


def check_arithmetic(api, names):
    dialect = DIALECTS[api]
    for dtype in map(BY_NAME.get, names):
        grids = np.meshgrid(edges(dtype), edges(dtype))
        first, second = (Given(dtype, name, grid.ravel()) for name, grid in zip("ab", grids, strict=True))
        cases, count = [*expressions(first, second)], first.array.size
        pointer = f"{dialect.global_space}{dialect.type(dtype)} *"
        lines = [
            f"{dialect.kernel} check({pointer}first, {pointer}second, {dialect.global_space}char *results) {{",
            f"const int at = {dialect.position}; const {dialect.type(dtype)} a = first[at], b = second[at];",
        ]
        for number, expr in enumerate(cases):
            if isinstance(expr, ex.Const):
                text = literal(expr.value, dtype, dialect)
            else:
                text = operation(expr, [each.name for each in expr.operands], dialect)
            row = f"({dialect.global_space}{dialect.type(expr.dtype)} *)(results + {8 * count * number})"
            lines.append(f"({row})[at] = {text};")
        results = np.zeros((len(cases), count), np.uint64)
        with Driver(api) as driver:
            kernel = "\n".join([*lines, "}"])
            program = driver.build(module_of(definitions(kernel) + kernel, api))
            arrays = first.array, second.array, results
            memories = [driver.put(each) for each in arrays]
            driver.launch(driver.find(program, "check"), count, 1, *((ADDRESS, each, 0) for each in memories))
            for memory, array in zip(memories, arrays, strict=True):
                driver.take(memory, array)
            driver.call("release_program", program)
        for expr, row, line in zip(cases, results, lines[2:], strict=True):
            with np.errstate(all="ignore"):
                expected = np.broadcast_to(Evaluator({}, lambda _, leaf: leaf.array).value(expr), count)
            defined = is_defined(expr, first)
            actual, expected = row.view(expr.dtype.numpy)[:count][defined], expected[defined]
            if expr.dtype.is_float:
                np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-38, err_msg=line)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=line)


@pytest.mark.parametrize(
    "name", [pytest.param(each.name, marks=() if each.name == "int8" else pytest.mark.slow) for each in TYPES]
)
def test_opencl(name):
    opencl()
    check_arithmetic("opencl", [name])


@pytest.mark.slow
def test_cuda(tmp_path):
    StandIn(tmp_path).call(check_arithmetic, "cuda", [each.name for each in TYPES])
