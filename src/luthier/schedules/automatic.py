"""The auto-scheduler: vectorises and parallelises any tensor expression, a phase for each reduction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from luthier.graph.layouts import PLAIN, Layout, View, all_layouts, canonical, common_layouts
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, Guarded, MultiplyAdd
from luthier.ir.index import Index, Indices, lane, least
from luthier.ir.loops import Buffer, Function, Register
from luthier.ir.tensors import Bindings, Shape, Tensor, expand, identity
from luthier.schedules.epilogue import layouts_like_result
from luthier.schedules.estimate import Work, features, total_seconds
from luthier.schedules.kernel import Kernel, Operand
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, pieces, share, vector_widths
from luthier.schedules.stages import Phase, combine, lane_totals, phases_of, stored_tensors
from luthier.schedules.vectorising import Direction, ranked_directions
from luthier.target.hardware import Target

# A direction that the estimate puts this far behind the best is not worth a trial.
_MOST_DIRECTION_RATIO = 1.6


def _lanes(task: Task, target: Target) -> int:
    return target.lanes(max(tensor.dtype.bytes for tensor in (task.output, *(each.result for each in phases_of(task)))))


def _choose_layouts(choose: Choose, task: Task) -> tuple[Layout, ...]:
    """The largest input and the result are free. Other inputs lie as the result does."""
    flowing = [number for number, each in enumerate(task.inputs) if not each.constant] or [0]
    main = max(flowing, key=lambda number: prod(task.inputs[number].shape))
    shape, result = task.inputs[main].shape, task.output.shape
    if task.steps[0].operator == "copy" and len(task.steps) == 1:
        return choose("input_layout", all_layouts(shape)), choose("output_layout", all_layouts(shape))
    source = choose("input_layout", common_layouts(shape))
    # A result like its source keeps the layout or turns plain. Other changes are left to conversions.
    same = [canonical(source, result), PLAIN] if len(shape) == len(result) else common_layouts(result)
    return layouts_like_result(task, choose("output_layout", list(dict.fromkeys(same))), {main: source})


def _directions(task: Task, operands: Sequence[Operand], lanes: int) -> list[list[tuple[float, Direction]]]:
    destinations, bindings = stored_tensors(task, operands)
    ranked = (
        ranked_directions(*each, lanes)
        for each in zip(phases_of(task), [bindings] * len(destinations), destinations, strict=True)
    )
    return [[each for each in found[:3] if each[0] <= _MOST_DIRECTION_RATIO * found[0][0]] for found in ranked]


@lru_cache(maxsize=4096)
def _dense_directions(task: Task, layouts: tuple[Layout, ...], lanes: int) -> list[list[tuple[float, Direction]]]:
    tensors = (*task.tensors[: len(task.inputs)], task.output)
    views = (View.dense(tensor.shape, layout) for tensor, layout in zip(tensors, layouts, strict=True))
    operands = [Operand(Buffer(t.name, t.dtype, view.span), view) for t, view in zip(tensors, views, strict=True)]
    return _directions(task, operands, lanes)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    layouts, lanes = _choose_layouts(choose, task), _lanes(task, target)
    ranked = [{each.name: cycles for cycles, each in found} for found in _dense_directions(task, layouts, lanes)]
    names = [choose(f"lanes{number}", list(found)) for number, found in enumerate(ranked)]
    unroll = choose("unroll", (1, 2, 4, 8))
    items = choose("items", (1, 4 * target.threads, 16 * target.threads) if target.threads > 1 else (1, 16))

    phases = []
    for phase, found, name in zip(phases_of(task), ranked, names, strict=True):
        # Unrolling hides the latency of a reduction and the loop's own instructions, and lengthens the code.
        cycles = found[name] * (1 + (1.0 if phase.reduction else 0.2) / unroll + 0.02 * unroll)
        phases.append(Work(max(1, min(items, phase.result.size // lanes)), cycles))
    traffic = sum(tensor.size * tensor.dtype.bytes for tensor in (*task.tensors[: len(task.inputs)], task.output))
    phases[0].read(target, 2 * min(traffic, 8 * task.flops), traffic / target.threads)

    def lower(operands: tuple[Operand, ...]) -> Kernel:
        return _lower(task, operands, lanes, names, unroll, items)

    return Schedule("automatic", layouts, total_seconds(target, *phases), lower, features(target, *phases))


def kernel_for_views(task: Task, target: Target, operands: tuple[Operand, ...]) -> Kernel:
    """A fair kernel without a choice made."""
    large = task.output.size > 1 << 13
    return _lower(
        task, operands, _lanes(task, target), [""] * len(phases_of(task)), 2, 4 * target.threads if large else 1
    )


def _lower(
    task: Task, operands: tuple[Operand, ...], lanes: int, names: Sequence[str], unroll: int, items: int
) -> Kernel:
    destinations, bindings = stored_tensors(task, operands)
    functions = []
    for phase, result, name, ranked in zip(
        phases_of(task), destinations, names, _directions(task, operands, lanes), strict=True
    ):
        # Real views may have gaps that spoil the chosen direction.
        direction = next((each for _, each in ranked if each.name == name), ranked[0][1])
        functions.append(_Nest(phase, bindings, result, direction, lanes, unroll).function(items))
    return Kernel(operands, tuple(functions))


def _work_items(name: str, loops: Shape, wanted: int) -> tuple[Builder, list[tuple[Index, Index]]]:
    """Cuts the outermost loops into about `wanted` items. Returns where each loop of an item begins and ends."""
    counts = []
    for extent in loops:
        counts.append(max(1, min(extent, wanted)) if extent >= 2 * wanted or wanted == 1 else extent)
        wanted = ceil_divide(wanted, max(counts[-1], 1))
    builder = Builder(name, *counts)
    return builder, [
        share(*each) if each[1] else (each[0], each[0]) for each in zip(builder.item, counts, loops, strict=True)
    ]


def _enter(builder: Builder, ranges: Sequence[tuple[Index, Index]]) -> Iterator[Indices]:
    if not ranges:
        yield ()
        return
    with builder.loop("axis", ranges[0][1], ranges[0][0]) as index:
        yield from ((index, *inner) for inner in _enter(builder, ranges[1:]))


@dataclass(frozen=True)
class _Nest:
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
        extent, size = prod(taken), self.lanes * self.unroll
        builder, (*ranges, (begin, end)) = _work_items("map", (*others, ceil_divide(extent, size)), items)

        def step(outer: Indices, start: Index, count: int) -> None:
            widths = vector_widths(count, self.lanes)
            positions = (start + lane(width) + number * self.lanes for number, width in enumerate(widths))
            self._store(builder, [direction.element(direction.merge(outer, each, loops)) for each in positions], widths)

        for outer in _enter(builder, ranges):
            if extent >= size:
                with builder.loop("step", least(end, extent // size), begin) as number:
                    step(outer, number * size, size)
            if extent % size:
                with builder.when(end - extent // size - 1):
                    step(outer, Index.of(extent - extent % size), extent % size)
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
                parts = list(enumerate(vector_widths(size, self.lanes)))
                positions = (start + lane(width) + number * self.lanes for number, width in parts)
                overs = (self.direction.merge(outer, each, reduction.reduction_shape) for each in positions)
                terms = [expand(reduction, at, self.bindings, over) for over in overs]
                _accumulate(builder, reduction, [totals[part] for part in parts], terms)
        total = builder.let(combine(reduction.reducer, list(totals.values())))
        self.result.store(builder, at, self.phase.element(at, self.bindings, total))


def _accumulate(builder: Builder, reduction: Tensor, totals: Sequence[Register], terms: Sequence[Expr]) -> None:
    """Terms that one scalar guard turns into the reducer's identity are skipped with one branch."""
    assert reduction.reducer
    neutral, conditions = identity(reduction.reducer, reduction.dtype).value, terms[0].indices

    def skippable(term: Expr) -> bool:
        if not isinstance(term, Guarded) or term.indices != conditions:
            return False
        otherwise = term.operands[1]
        return isinstance(otherwise, Const) and otherwise.value == neutral and not any(each.lane for each in conditions)

    if all(map(skippable, terms)):
        with builder.when(*conditions):
            _accumulate(builder, reduction, totals, [term.operands[0] for term in terms])
        return
    for total, term in zip(totals, terms, strict=True):
        if (
            reduction.reducer == "add"
            and term.dtype.is_float
            and isinstance(term, Binary)
            and term.operation == "multiply"
        ):
            builder.assign(total, MultiplyAdd(term.operands[0], term.operands[1], total))
        else:
            builder.assign(total, Binary(reduction.reducer, total, term))


SPACE = Space("automatic", 1, lambda task: True, _make)
