"""Operators that turn sizes into data, and data into sizes."""

from collections.abc import Sequence

from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import Procedure, below, procedure
from luthier.graph.operators.registry import operator
from luthier.graph.operators.views import with_entry
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, IndexValue, cast, guarded
from luthier.ir.index import Index, flatten, least
from luthier.ir.loops import Function
from luthier.ir.tensors import Shape, Tensor, compute
from luthier.ir.types import INT64


@operator("movement")
def plus_extents(x: Tensor, *, extents: Shape) -> Tensor:
    """Adds an extent to each element. That is how a kernel gets to read a shape."""

    def pick(among: Shape, position: Index) -> Expr:
        if (half := len(among) // 2) == 0:
            return IndexValue(among[0])
        return guarded([position - half], pick(among[half:], position - half), pick(among[:half], position))

    return compute("extents", x.shape, lambda at: x[at] + cast(pick(extents, flatten(at, x.shape)), x.dtype))


@operator("movement")
def count_up(start: Tensor, step: Tensor, *, count: int) -> Tensor:
    return compute("range", (count,), lambda at: cast(IndexValue(at[0]), step.dtype) * step[()] + start[()])


@operator("movement")
def stretch(x: Tensor, *, axis: int, extent: int) -> Tensor:
    """Broadcasts along an axis that has this extent in some runs, and 1 in the others."""
    shape = with_entry(x.shape, axis, extent)
    return compute("stretch", shape, lambda at: x[*at[:axis], least(at[axis], x.shape[axis] - 1), *at[axis + 1 :]])


@procedure
def set_size(x: Tensor, *, number: int, low: int, high: int, message: str) -> Procedure:
    """Checks a scalar against a size's range. Placement puts the result in the table of sizes, at `number`."""

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("size")
        above = below(builder, cast(inputs[0].load(()), INT64) - low, high - low + 1, message)
        result.store(builder, (), IndexValue(above + low))
        return (builder.finish(),)

    return Procedure((), INT64, write)
