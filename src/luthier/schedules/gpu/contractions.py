"""Finds the matrix product in a tensor expression, so that the auto-scheduler can tile it and stage it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Expr, variables_of
from luthier.ir.index import Index, Indices, Var, size_of, spread
from luthier.ir.loops import Function
from luthier.ir.tensors import Tensor, inlined
from luthier.ir.types import FLOAT32
from luthier.schedules.gpu.tiles import Sides, product_functions
from luthier.schedules.gpu.tilings import GpuExtents, GpuTiling
from luthier.schedules.stages import Phase, loaded, loads_of


@dataclass(frozen=True)
class GpuContraction:
    phase: Phase
    left: Expr  # over the reduction's own variables, reading stored tensors only
    right: Expr
    batch_axes: tuple[Var, ...]
    row_axes: tuple[Var, ...]
    column_axes: tuple[Var, ...]

    @property
    def extents(self) -> GpuExtents:
        assert self.phase.reduction
        *taps, depth = self.phase.reduction.reduction_shape
        batches, rows, columns = map(size_of, (self.batch_axes, self.row_axes, self.column_axes))
        return GpuExtents(batches, rows, columns, depth, tuple(taps), self.column_axes[-1].extent)

    def functions(self, tiling: GpuTiling, operands: Mapping[Tensor, Operand]) -> tuple[Function, ...]:
        reduction = self.phase.reduction
        assert reduction

        def place(batch: Index, row: Index, column: Index) -> dict[Var, Index]:
            return spread(batch, self.batch_axes) | spread(row, self.row_axes) | spread(column, self.column_axes)

        def side(factor: Expr, at: dict[Var, Index], over: Indices) -> Expr:
            return loaded(factor, operands, at | dict(zip(reduction.reduction_axes, over, strict=True)))

        def left(builder: Builder, batch: Index, row: Index, taps: Indices, depth: Index) -> Expr:
            return side(self.left, place(batch, row, Index.of(0)), (*taps, depth))

        def right(batch: Index, taps: Indices, depth: Index, column: Index) -> Expr:
            return side(self.right, place(batch, Index.of(0), column), (*taps, depth))

        def store(builder: Builder, batch: Index, row: Index, column: Index, total: Expr) -> None:
            found = place(batch, row, column)
            at = tuple(found.get(axis, Index.of(0)) for axis in reduction.axes)
            operands[self.phase.result].store(builder, at, self.phase.element(at, loads_of(operands), total))

        return product_functions("contract", tiling.resized(self.extents), Sides(left, right, store))


def find_contraction(phase: Phase, stored: Sequence[Tensor]) -> GpuContraction | None:
    reduction = phase.reduction
    if not reduction or reduction.reducer != "add" or reduction.dtype != FLOAT32 or not reduction.reduction_axes:
        return None
    term, is_empty = inlined(reduction, stored), 0 in reduction.shape + reduction.reduction_shape
    if is_empty or not (isinstance(term, Binary) and term.operation == "multiply"):
        return None
    axes = [axis for axis in reduction.axes if axis.extent != 1]
    sides = [(factor, variables_of(factor)) for factor in term.operands]
    # The last axis runs along the lanes, so the side that has it is the right one.
    for (left, lefts), (right, rights) in (sides, sides[::-1]):
        if axes and axes[-1] in rights - lefts:
            rows = tuple(axis for axis in axes if axis in lefts - rights)
            columns = tuple(axis for axis in axes if axis in rights - lefts)
            batch = tuple(axis for axis in axes if axis not in rows + columns)
            return GpuContraction(phase, left, right, batch, rows, columns)
    return None
