"""The operators that exporters apply to shapes, on arrays whose elements are extents. A truth value is 0 or 1."""

import operator as builtin
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from luthier.graph.builder import GraphBuilder, constant
from luthier.graph.nodes import Value
from luthier.ir.evaluate import Array
from luthier.ir.extents import Undecided, fewest, larger, most, sizes_in, smaller, varies
from luthier.ir.tensors import Shape
from luthier.ir.types import BOOL, DType

LARGEST_SHAPE = 64  # elements


def _positive(number: int) -> int:
    return smaller(larger(number, 0), 1)


def _sign(number: int) -> int:
    return _positive(number) - _positive(-number)


def _divide(dividend: int, divisor: int) -> int:
    """Rounds towards zero, and gives 0 for a divisor of 0."""
    if fewest(dividend) >= 0 and fewest(divisor) > 0:
        return dividend // divisor
    quotient = larger(dividend, 0) // larger(abs(divisor), 1) - larger(-dividend, 0) // larger(abs(divisor), 1)
    return quotient * _sign(divisor)


def _modulo(dividend: int, divisor: int) -> int:
    if divisor > 0:
        return dividend % divisor
    raise ValueError


_ELEMENTWISE: Mapping[str, Callable[..., int]] = {
    "add": builtin.add,
    "subtract": builtin.sub,
    "multiply": builtin.mul,
    "divide": _divide,
    "modulo": _modulo,
    "remainder": lambda a, b: a - _divide(a, b) * b if b > 0 else _modulo(a, b),
    "negate": builtin.neg,
    "abs": abs,
    "minimum": smaller,
    "maximum": larger,
    "equal": lambda a, b: 1 - _positive(abs(a - b)),
    "less": lambda a, b: _positive(b - a),
    "less_or_equal": lambda a, b: _positive(b - a + 1),
    "where": lambda condition, a, b: b + condition * (a - b),
    "cast": lambda x, to: _positive(abs(x)) if to == "bool" else x,
}
_LOGIC: Mapping[str, Callable[..., int]] = {
    "not": lambda a: 1 - a,
    "and": smaller,
    "or": larger,
    "xor": lambda a, b: abs(a - b),
}
_REDUCTIONS = {"reduce_sum": builtin.add, "reduce_product": builtin.mul, "reduce_min": smaller, "reduce_max": larger}
MOVING = ("concat", "copy", "expand", "gather", "pad", "reshape", "slice", "transpose")


def compute_on_extents(
    operator: str, values: Sequence[Value], arrays: Sequence[Array], attributes: Mapping[str, Any], dtype: DType
) -> Array | None:
    """Return the operator's result, or None if it is no index expression of sizes and has to be computed as data."""
    if dtype.is_float or any(value.dtype.is_float for value in values):
        return None
    try:
        result = _compute(operator, [_whole(array) for array in arrays], attributes, dtype)
    except (Undecided, ValueError):
        return None
    lowest, highest = dtype.limits
    return (
        result if result is not None and all(lowest <= fewest(x) <= most(x) <= highest for x in result.flat) else None
    )


def _whole(array: Array) -> Array:
    return (
        array
        if array.dtype == object
        else array.astype(np.int64 if array.dtype == bool else array.dtype).astype(object)
    )


def _compute(operator: str, arrays: Sequence[Array], attributes: Mapping[str, Any], dtype: DType) -> Array | None:
    if function := _ELEMENTWISE.get(operator) or (dtype == BOOL and _LOGIC.get(operator)):
        return np.asarray(np.frompyfunc(lambda *x: function(*x, **attributes), len(arrays), 1)(*arrays), object)
    if combine := _REDUCTIONS.get(operator):
        along = np.frompyfunc(combine, 2, 1)
        total = reduce(lambda x, axis: along.reduce(x, axis, keepdims=True), attributes["axes"], arrays[0])
        return total if attributes["keep"] else total.squeeze(attributes["axes"])
    return moved(operator, arrays, attributes, 0) if operator in MOVING else None


def moved(operator: str, arrays: Sequence[Array], attributes: Mapping[str, Any], zero: object) -> Array | None:
    """Apply one of the operators that only move elements to arrays of objects. `zero` is for padding."""
    if sizes_in(attributes) or (operator == "gather" and varies(*arrays[1].flat)):
        return None
    # It moves the elements' numbers in a list as it would move the elements.
    listed, operands = [zero], []
    for place, array in enumerate(arrays):
        if (operator, place) == ("gather", 1):
            operands.append((array.shape, tuple(array.flat)))
        else:
            operands.append((array.shape, tuple(range(len(listed), len(listed) + array.size))))
            listed += array.flat
    places = _moved_numbers(operator, tuple(operands), tuple(attributes.items()))
    return None if places is None else np.asarray(np.array(listed, object)[places], object)


@lru_cache(maxsize=1024)  # layers repeat
def _moved_numbers(
    operator: str, operands: tuple[tuple[Shape, tuple[int, ...]], ...], attributes: tuple[tuple[str, Any], ...]
) -> Array | None:
    values = (constant("numbers", np.array(numbers, np.int64).reshape(shape)) for shape, numbers in operands)
    return GraphBuilder().apply(operator, *values, **dict(attributes)).constant
