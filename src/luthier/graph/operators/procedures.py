"""Operators that are no tensor expressions, because one element depends on the work done for another.

Each is defined once, as loops. The compiler emits them, and the interpreter runs them for folding and for reference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from luthier.graph.layouts import View
from luthier.graph.operands import Operand
from luthier.graph.operators.registry import operator
from luthier.ir.builder import Builder
from luthier.ir.evaluate import Array
from luthier.ir.expressions import Expr, cast, data_index
from luthier.ir.extents import varies
from luthier.ir.index import Index, lane
from luthier.ir.interpreter import interpret
from luthier.ir.loops import Buffer, Function
from luthier.ir.tensors import Shape, Tensor, placeholder
from luthier.ir.types import BOOL, BY_NAME, DType

LANES = 8
MOST_INTERPRETED = 512  # elements that a procedure on constants reads or writes


@dataclass(frozen=True)
class Procedure:
    shape: Shape
    dtype: DType
    write: Callable[[Sequence[Operand], Operand], tuple[Function, ...]]  # from the inputs and the result
    fold: Callable[..., Array] | None = None  # the same in NumPy, for constants too large to interpret
    # For one that only moves elements: the same for a GPU, given the threads in a work-group.
    write_on_gpu: Callable[[Sequence[Operand], Operand, int], tuple[Function, ...]] | None = None
    has_undo: bool = False  # see `Kernel.has_undo`
    is_by_pixel: bool = False  # it works on vectors of channels, so its first input and result are best channels-last

    def run(self, arrays: Sequence[Array]) -> Array:
        """Run the loops in the interpreter. An index out of range raises IndexError."""
        every = [*(np.array(array, order="C") for array in arrays), np.empty(self.shape, self.dtype.numpy)]
        operands = [
            Operand(Buffer("operand", BY_NAME[array.dtype.name], array.size), View.dense(array.shape))
            for array in every
        ]
        for function in self.write(operands[:-1], operands[-1]):
            interpret(function, {operand.buffer: array for operand, array in zip(operands, every, strict=True)})
        return every[-1]


PROCEDURES: dict[str, Callable[..., Procedure]] = {}


def procedure(define: Callable[..., Procedure]) -> Callable[..., Procedure]:
    """Register an operator whose result has a shape and a type, and no body."""

    @operator("procedure", define.__name__)
    def outline(*inputs: Tensor, **attributes: Any) -> Tensor:
        found = define(*inputs, **attributes)
        return placeholder(define.__name__, found.shape, found.dtype)

    PROCEDURES[define.__name__] = define
    return define


def below(builder: Builder, value: Expr, extent: int, message: str = "a count is out of range") -> Index:
    """Return an integer's current value as an index, checked to be below the extent."""
    return data_index(builder.let(value), extent, message)


def holds(builder: Builder, condition: Expr) -> Index:
    """Return a boolean value as a condition for `Builder.when`."""
    return below(builder, cast(condition, BOOL), 2, "") - 1


def vectors(builder: Builder, extent: int, lanes: int = LANES) -> Iterator[Index]:
    """Yield the positions along an axis as vectors: whole ones in a loop, and then what is left."""
    whole, rest = divmod(extent, lanes)
    if whole:
        with builder.loop("vector", whole) as number:
            yield number * lanes + lane(lanes)
    if varies(rest):
        with builder.loop("rest", extent, whole * lanes) as position:
            yield position
    elif rest:
        yield lane(rest) + whole * lanes
