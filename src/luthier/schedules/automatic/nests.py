"""The loop nest of an untiled phase: vectorised in one direction, and parallel over its outer loops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Compare, Expr, MultiplyAdd, Select
from luthier.ir.extents import larger, most, smaller, varies
from luthier.ir.index import Index, Indices, greatest, least
from luthier.ir.loops import Function, Register
from luthier.ir.tensors import Bindings, Reducer, Shape, Tensor, combined, compute, expand, identity, placeholder
from luthier.schedules.automatic.directions import Direction, has_borders, loop_along_lines, ranked_directions
from luthier.schedules.splitting import ceil_divide, pieces, remainders, share, vectors_of
from luthier.schedules.stages import Phase, combine, is_guarded, lane_totals


def _work_items(name: str, loops: Shape, wanted: int) -> tuple[Builder, list[tuple[Index, Index]]]:
    """Cut the outermost loops into about `wanted` items. Return where each loop of an item begins and ends."""
    counts = []
    for extent in loops:
        is_cut = varies(extent, wanted) or extent >= 2 * wanted or wanted == 1
        counts.append(larger(1, smaller(extent, wanted)) if is_cut else extent)
        wanted = (wanted - 1) // larger(counts[-1], 1) + 1
    builder = Builder(name, *counts)
    return builder, [
        share(*cut) if cut[1] else (cut[0], cut[0]) for cut in zip(builder.item, counts, loops, strict=True)
    ]


def _enter(builder: Builder, ranges: Sequence[tuple[Index, Index]]) -> Iterator[Indices]:
    if not ranges:
        yield ()
        return
    with builder.loop("axis", ranges[0][1], ranges[0][0]) as index:
        yield from ((index, *inner) for inner in _enter(builder, ranges[1:]))


@dataclass(frozen=True)
class VectorNest:
    phase: Phase
    bindings: Bindings
    result: Operand
    direction: Direction
    lanes: int
    unroll: int

    def function(self, items: int) -> Function:
        direction, loops = self.direction, self.direction.loops
        if direction.reducing:
            builder, ranges = _work_items("reduce", loops, items)
            for position in _enter(builder, ranges):
                self._reduce_along_lanes(builder, direction.element(position))
            return builder.finish()
        others, taken = direction.split(loops)
        moved, kept = loop_along_lines(self.phase, self.bindings, direction)
        extent, size = prod(taken), self.lanes * max(1, min(self.unroll, kept // self.lanes))
        before, inside, after = (
            (others, (), ()) if moved is None else (others[:moved], (others[moved],), others[moved + 1 :])
        )
        # Items follow the result's order in memory, or threads would write into each other's cache lines.
        cut, place = [*before, *after], direction.first - (moved is not None and moved < direction.first)
        cut.insert(place, ceil_divide(extent, size))
        builder, ranges = _work_items("map", tuple(cut), items)
        begin, end = ranges.pop(place)

        def step(outer: Indices, start: Index, count: int) -> None:
            parts = vectors_of(count, self.lanes)
            with builder.nest("line", inside) as inner:
                around = outer[: len(before)] + inner + outer[len(before) :]
                places = [direction.element(direction.merge(around, start + part, loops)) for part in parts]
                self._store(builder, places, [part.lanes for part in parts])

        whole, is_bordered = extent // size, has_borders(self.phase, self.bindings, direction, self.lanes)
        spans = list(pairwise(sorted({0, 1, whole - 1, whole}))) if is_bordered and whole else [(0, whole)]
        for outer in _enter(builder, ranges):
            if most(extent) >= size:
                for first, last in spans:
                    with builder.loop("step", least(end, last) - first, greatest(begin - first, 0)) as number:
                        step(outer, (number + first) * size, size)
            if extent % size:
                with builder.when(end - extent // size - 1, extent // size - begin if varies(extent) else 0):
                    for start, count in remainders(builder, extent, size):
                        step(outer, start, count)
        return builder.finish()

    def _store(self, builder: Builder, places: Sequence[Indices], widths: Sequence[int]) -> None:
        totals: Sequence[Register | None] = [None] * len(places)
        if (reduction := self.phase.reduction) and reduction.reducer:
            totals = sums = [builder.variable(identity(reduction.reducer, reduction.dtype), width) for width in widths]
            with builder.nest("term", reduction.reduction_shape) as over:
                _accumulate(builder, reduction, sums, [expand(reduction, at, self.bindings, over) for at in places])
        for at, total in zip(places, totals, strict=True):
            self.result.store(builder, at, self.phase.element(at, self.bindings, total))

    def _reduce_along_lanes(self, builder: Builder, at: Indices) -> None:
        reduction = self.phase.reduction
        assert reduction and reduction.reducer
        others, taken = self.direction.split(reduction.reduction_shape)
        totals = lane_totals(builder, reduction, prod(taken), self.lanes, self.unroll)
        with builder.nest("term", others) as outer:
            for start, size in pieces(builder, prod(taken), self.lanes * self.unroll):
                parts = vectors_of(size, self.lanes)
                overs = (self.direction.merge(outer, start + part, reduction.reduction_shape) for part in parts)
                terms = [expand(reduction, at, self.bindings, over) for over in overs]
                _accumulate(builder, reduction, [totals[part] for part in parts], terms)
        total = builder.let(combine(reduction.reducer, list(totals.values())))
        if reduction.reducer in ("min", "max") and reduction.dtype.is_float:  # combining lanes may drop a NaN
            nans = [Select(Compare("==", part, part), part.like(0), part) for part in totals.values()]
            found = builder.let(combine("add", nans))
            total = builder.let(Select(Compare("==", found, found), total, found))
        self.result.store(builder, at, self.phase.element(at, self.bindings, total))


def _accumulate(builder: Builder, reduction: Tensor, totals: Sequence[Register], terms: Sequence[Expr]) -> None:
    """Add each term to its total. If one scalar guard covers all of the terms, a single branch skips them."""
    assert reduction.reducer
    neutral, conditions = identity(reduction.reducer, reduction.dtype).value, terms[0].indices
    is_shared = all(is_guarded(term, neutral) and term.indices == conditions for term in terms)
    if is_shared and not any(condition.lane for condition in conditions):
        with builder.when(*conditions):
            _accumulate(builder, reduction, totals, [term.operands[0] for term in terms])
        return
    for total, term in zip(totals, terms, strict=True):
        builder.assign(total, accumulated(reduction.reducer, total, term))


def accumulated(reducer: Reducer, total: Expr, term: Expr) -> Expr:
    if reducer == "add" and term.dtype.is_float and isinstance(term, Binary) and term.operation == "multiply":
        return MultiplyAdd(term.operands[0], term.operands[1], total)
    return combined(reducer, total, term)


def copy_function(source: Operand, result: Operand, lanes: int, items: int) -> Function:
    tensor = placeholder("source", source.view.shape, source.dtype)
    phase, bindings = Phase(compute("copy", tensor.shape, tensor.__getitem__), None), {tensor: source.load}
    direction = ranked_directions(phase, bindings, result, lanes)[0][1]
    return VectorNest(phase, bindings, result, direction, lanes, 2).function(
        items if most(tensor.size) > 1 << 13 else 1
    )
