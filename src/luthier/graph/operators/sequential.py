"""Running totals, scattering and compaction."""

from collections.abc import Sequence
from math import isqrt

import numpy as np

from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import Procedure, below, procedure, vectors
from luthier.ir.builder import Builder
from luthier.ir.evaluate import REDUCERS, Array
from luthier.ir.expressions import Binary, Const, Expr, IndexValue, cast
from luthier.ir.extents import most
from luthier.ir.index import Index, least
from luthier.ir.loops import Function
from luthier.ir.tensors import Reducer, Tensor, combined, identity
from luthier.ir.types import INT64

_SHORTEST_BLOCK = 256
_COLUMNS = 32  # that go down together, so that each step takes whole cache lines


@procedure
def cumulate(x: Tensor, *, reducer: Reducer, exclusive: bool) -> Procedure:
    """A running reduction along the second of three axes. A long float sum goes in blocks, to limit drift."""
    outer, length, inner = x.shape
    start, drifts = identity(reducer, x.dtype), reducer == "add" and x.dtype.is_float
    size = max(_SHORTEST_BLOCK, isqrt(most(length))) if drifts else max(most(length), 1)

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("cumulate", outer)
        for columns in vectors(builder, inner, _COLUMNS):
            finished = builder.variable(start, columns.lanes)
            with builder.loop("block", -(-length // size)) as block:
                total = builder.variable(start, columns.lanes)
                with builder.loop("step", least(block * size + size, length), block * size) as step:
                    at = (builder.item[0], step, columns)
                    earlier = builder.let(total)
                    builder.assign(total, Binary(reducer, earlier, inputs[0].load(at)))
                    result.store(builder, at, Binary(reducer, finished, earlier if exclusive else total))
                builder.assign(finished, Binary(reducer, finished, total))
        return (builder.finish(),)

    def fold(array: Array) -> Array:
        padded = np.pad(array, ((0, 0), (1, 0), (0, 0)), constant_values=start.value)
        totals: Array = REDUCERS[reducer].accumulate(padded, 1, np.float64 if drifts else array.dtype)
        return (totals[:, :-1] if exclusive else totals[:, 1:]).astype(array.dtype, copy=False)

    return Procedure(x.shape, x.dtype, write, fold)


def _combined(reducer: Reducer, old: Expr, update: Expr) -> Expr:
    if old.dtype.kind == "bool":
        return Binary("or" if reducer in ("add", "max") else "and", old, update)
    return combined(reducer, old, update)


@procedure
def scatter(x: Tensor, rows: Tensor, updates: Tensor, *, reducer: Reducer | None) -> Procedure:
    """A matrix with these rows updated, in order."""
    height, width = x.shape

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        copying = Builder("keep", 1 if width == 1 else height)
        for part in vectors(copying, height if width == 1 else width):
            place = (part, Index.of(0)) if width == 1 else (copying.item[0], part)
            result.store(copying, place, inputs[0].load(place))
        builder = Builder("scatter")
        with builder.loop("update", rows.size) as number:
            row = below(builder, inputs[1].load((number,)), height, "an index is out of range")
            for part in vectors(builder, width):
                value = inputs[2].load((number, part))
                old = result.load((row, part))
                result.store(builder, (row, part), _combined(reducer, old, value) if reducer else value)
        return copying.finish(), builder.finish()

    def fold(array: Array, places: Array, values: Array) -> Array:
        if not 0 <= places.min() <= places.max() < height:
            raise IndexError("an index is out of range")
        array = array.copy()
        if reducer:
            REDUCERS[reducer].at(array, places, values)
        else:
            array[places] = values
        return array

    return Procedure(x.shape, x.dtype, write, fold)


@procedure
def true_positions(flags: Tensor, *, room: int) -> Procedure:
    """The positions of the true flags, padded with zeros to `room` elements, and then their count."""

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("compact")
        found = builder.variable(Const(0, INT64), 1)
        with builder.loop("flag", flags.size) as position:
            # Always stored, and overwritten if the flag is false: that needs no branch.
            result.store(builder, (below(builder, found, room),), IndexValue(position))
            builder.assign(found, found + cast(inputs[0].load((position,)), INT64))
        with builder.loop("rest", room, below(builder, found, room + 1)) as position:
            result.store(builder, (position,), Const(0, INT64))
        result.store(builder, (Index.of(room),), found)
        return (builder.finish(),)

    return Procedure((room + 1,), INT64, write)
