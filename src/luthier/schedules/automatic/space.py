"""The auto-scheduler's knobs: layouts, then for each phase a direction to vectorise or a tiling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import prod

from luthier.graph.layouts import (
    PLAIN,
    Layout,
    View,
    all_layouts,
    arrangement_of,
    block_width,
    canonical,
    common_layouts,
    with_storage,
)
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.extents import most
from luthier.ir.loops import Function
from luthier.ir.tensors import Tensor, reads_of
from luthier.schedules.automatic.contractions import Contraction, find_contraction
from luthier.schedules.automatic.directions import Direction, ranked_directions
from luthier.schedules.automatic.nests import VectorNest
from luthier.schedules.automatic.partials import is_long, may_split, split_phases
from luthier.schedules.automatic.tiled import tiled_functions
from luthier.schedules.automatic.tilings import Tiling, TilingCost, similar_tiling, tiling_costs
from luthier.schedules.cpu.products import Product, choose_product
from luthier.schedules.estimate import Work, cpu_schedule, is_worth_sharing
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import layouts_like_result, storage_for
from luthier.schedules.space import AnswerType, Choose, Halos, Schedule, Shortlist, Space
from luthier.schedules.stages import Phase, loads_of, phases_of, starts_from_reals, stored_operands
from luthier.target.hardware import Target

# An option that the estimate puts this far behind the best is not worth a trial.
_MOST_RATIO = 1.6
_MOST_DIRECTIONS, _MOST_TILINGS = 3, 4
# What a term other than a product needs for its intermediate values.
_SPARE_REGISTERS = 3
_Way = str | tuple[Tiling, Product]  # the name of a direction, which is empty for the best one, or tiles


@dataclass(frozen=True)
class _CostedMethod:
    cycles: float
    way: Direction | TilingCost


@dataclass(frozen=True)
class _Choices:
    """Every choice of a schedule other than its layouts."""

    phases: tuple[Phase, ...]
    ways: Sequence[_Way]  # for each phase
    unroll: int
    items: int


def _constants(task: Task) -> list[Tensor]:
    return [tensor for tensor, operand in zip(task.tensors, task.inputs, strict=False) if operand.constant]


def _lanes(task: Task, target: Target) -> int:
    return target.lanes(max(phase.result.dtype.bytes for phase in phases_of(task)))


@lru_cache(maxsize=1024)
def _analysis(
    task: Task, parts: int, usual: Task | None = None
) -> tuple[tuple[Phase, ...], tuple[Contraction | None, ...]]:
    """Return the phases and their contractions. If the task's sizes vary, `usual` is the task at fixed ones."""
    phases = phases_of(task)
    if parts > 1:
        phases = split_phases(phases, _counterparts(phases, phases_of(usual or task)), task.input_tensors, parts)
    stored = [*task.input_tensors, *(phase.stored for phase in phases)]
    constants = _constants(task)
    found = (find_contraction(phase.reduction, stored, constants) if phase.reduction else None for phase in phases)
    return phases, tuple(found)


def _counterparts(phases: Sequence[Phase], usual: Sequence[Phase]) -> list[Phase | None]:
    """Return each phase at the usual sizes, or None for one that is not needed at those."""

    def outline(phase: Phase) -> tuple[str, int, int | None]:
        return phase.result.name, phase.result.rank, len(phase.reduction.reduction_shape) if phase.reduction else None

    waiting, found = list(usual), list[Phase | None]()
    for phase in phases:
        found.append(next((other for other in waiting if outline(other) == outline(phase)), None))
        waiting = [other for other in waiting if other is not found[-1]]
    return found


def _choose_layouts(choose: Choose, task: Task, target: Target) -> tuple[Layout, ...]:
    """Choose the layouts of the largest input and of the result. Other inputs take the result's layout."""
    if task.is_conversion:
        every = with_storage(all_layouts(task.output.shape), target.storage(task.output.dtype.name))
        return choose("input_layout", every), choose("output_layout", every)
    contracted = {
        read.tensor for contraction in _analysis(task, 1)[1] if contraction for read in reads_of(contraction.term)
    }
    flowing = [number for number, operand in enumerate(task.inputs) if not operand.constant] or [0]
    factors = [number for number in flowing if task.tensors[number] in contracted]
    main = max(factors or flowing, key=lambda number: prod(task.inputs[number].shape))
    shape, result = task.inputs[main].shape, task.output.shape
    if contracted:
        sources, results = (
            [layout for layout in common_layouts(s) if not block_width(layout)] for s in (shape, result)
        )
        given = dict.fromkeys(factors, PLAIN) | {main: choose("input_layout", sources)}
        return layouts_like_result(task, choose("output_layout", results), given)
    entering = storage_for(target, task.inputs[main].dtype, prod(shape)) * (not task.inputs[main].constant)
    source = choose("input_layout", with_storage(common_layouts(shape), entering))
    # A result like its source keeps the layout or turns plain. Other changes are left to conversions.
    same = [canonical(arrangement_of(source), result), PLAIN] if len(shape) == len(result) else common_layouts(result)
    leaving = storage_for(target, task.output.dtype, prod(result))
    leaving *= starts_from_reals(task) or not task.output.dtype.is_float
    results = with_storage(list(dict.fromkeys(same)), leaving)
    return layouts_like_result(task, choose("output_layout", results), {main: source})


def _dense_places(task: Task, phases: Sequence[Phase], layouts: Sequence[Layout]) -> dict[Tensor, Operand]:
    tensors = (*task.input_tensors, task.output)
    views = (View.dense(tensor.shape, layout) for tensor, layout in zip(tensors, layouts, strict=True))
    operands = [Operand.of(t.name, t.dtype, view) for t, view in zip(tensors, views, strict=True)]
    return stored_operands(task, phases, operands)


@lru_cache(maxsize=4096)
def _options(
    task: Task, target: Target, layouts: tuple[Layout, ...], parts: int
) -> list[tuple[dict[str, _CostedMethod], Shortlist[str]]]:
    """Return each phase's directions and tilings by name, and the names of those worth trying, fastest first."""
    phases, contractions = _analysis(task, parts)
    places, lanes, offered = _dense_places(task, phases, layouts), _lanes(task, target), []
    for phase, contraction in zip(phases, contractions, strict=True):
        directions = ranked_directions(phase, loads_of(places), places[phase.result], lanes)
        every = {direction.name: _CostedMethod(cycles, direction) for cycles, direction in directions}
        best = list(every)[:_MOST_DIRECTIONS]
        if contraction:
            costs = tiling_costs(
                contraction, phase, places, _constants(task), target.lanes(contraction.reduction.dtype.bytes)
            )
            tilings = {cost.tiling.name: _CostedMethod(cost.rough_cycles(target), cost) for cost in costs}
            best += sorted(tilings, key=lambda name: tilings[name].cycles)[:_MOST_TILINGS]
            every |= tilings
        best.sort(key=lambda name: every[name].cycles)
        worthy = (name for name in best if every[name].cycles <= _MOST_RATIO * every[best[0]].cycles)
        offered.append((every, Shortlist(worthy, every)))
    return offered


def _numbered(choose: Choose, number: int) -> Choose:
    def ask(name: str, options: Sequence[AnswerType]) -> AnswerType:
        return choose(f"{name}{number}", options)

    return ask


def _sums_rows(way: Direction | TilingCost) -> bool:
    return isinstance(way, Direction) and not way.reducing


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    layouts, lanes, threads = _choose_layouts(choose, task, target), _lanes(task, target), target.threads
    asks_parts = threads > 1 and any(map(is_long, phases_of(task)))
    parts = choose("parts", (1, threads, 4 * threads)) if asks_parts else 1
    phases, offered = _analysis(task, parts)[0], _options(task, target, layouts, parts)
    chosen = [every[choose(f"lanes{number}", names)] for number, (every, names) in enumerate(offered)]
    unroll, items = 2, 4 * threads
    if any(isinstance(option.way, Direction) for option in chosen):
        unroll = choose("unroll", (1, 2, 4, 8))
        alone = [16 if is_worth_sharing(task) else 1]
        items = choose("items", sorted({parts, 4 * threads, 16 * threads}) if threads > 1 else alone)

    works: list[Work] = []
    ways: list[_Way] = []
    for number, (phase, option) in enumerate(zip(phases, chosen, strict=True)):
        if isinstance(way := option.way, Direction):
            # Unrolling hides the latency of a reduction and the loop's own instructions, and lengthens the code.
            cycles = option.cycles * (1 + (1.0 if phase.reduction else 0.2) / unroll + 0.02 * unroll)
            works.append(Work(max(1, min(items, phase.result.size // (1 if way.reducing else lanes))), cycles))
            ways.append(way.name)
        else:
            room = target if way.tiling.is_product else replace(target, registers=target.registers - _SPARE_REGISTERS)
            product = choose_product(_numbered(choose, number), room, way.tiling.extents)
            works += way.work(target, product)
            ways.append((way.tiling, product))
    if isinstance(ways[0], str):
        traffic = sum(tensor.size * tensor.dtype.bytes for tensor in (*task.input_tensors, task.output))
        works[0].read(target, 2 * min(traffic, 8 * task.flops), traffic / threads)
    plan = _Choices(phases, ways, unroll, items)
    # With results across the lanes, each thread would read a piece of every row. It sums the rows that it wrote.
    if threads > 1 and not asks_parts and len(phases) == 1 and may_split(phases[0]) and _sums_rows(chosen[0].way):
        parts = threads
        plan = _resized(plan, task, *_analysis(task, parts), layouts)

    def choices(ranged: Task) -> _Choices:
        return plan if ranged == task else _resized(plan, ranged, *_analysis(ranged, parts, task), layouts)

    def lower(ranged: Task, operands: tuple[Operand, ...]) -> Kernel:
        return _lower(ranged, choices(ranged), lanes, operands)

    schedule = cpu_schedule("automatic", target, layouts, works, lower, _halos(task, plan))
    return replace(schedule, ranged_halos=cache(lambda ranged: _halos(ranged, choices(ranged))))


def _resized(
    plan: _Choices,
    task: Task,
    phases: tuple[Phase, ...],
    contractions: Sequence[Contraction | None],
    layouts: Sequence[Layout],
) -> _Choices:
    """Return the same choices for the task with sizes that vary. Where one does not carry over, the best direction."""
    places, chosen = _dense_places(task, phases, layouts), dict(zip(plan.phases, plan.ways, strict=True))
    ways: list[_Way] = []
    for phase, contraction, usual in zip(phases, contractions, _counterparts(phases, plan.phases), strict=True):
        way = chosen[usual] if usual else ""
        if not isinstance(way, str):
            tiling = similar_tiling(way[0], contraction, phase, places, _constants(task)) if contraction else None
            way = (tiling, way[1].resized(tiling.extents)) if tiling else ""
        ways.append(way)
    return replace(plan, phases=phases, ways=ways)


def _halos(task: Task, plan: _Choices) -> Halos:
    """Return the halos to ask of the inputs' producers, each of which saves a padded copy."""
    margins = {tensor: halo for way in plan.ways if not isinstance(way, str) for tensor, halo in way[0].margins.items()}
    return {
        number: margins[tensor]
        for number, (tensor, operand) in enumerate(zip(task.tensors, task.inputs, strict=False))
        if tensor in margins and not operand.constant and not any(map(any, margins[tensor][:2]))
    }


def kernel_for_views(task: Task, target: Target, operands: tuple[Operand, ...]) -> Kernel:
    """Return a reasonable kernel for these operands, without asking for any knob."""
    phases, items = phases_of(task), 4 * target.threads if most(task.output.size) > 1 << 13 else 1
    return _lower(task, _Choices(phases, [""] * len(phases), 2, items), _lanes(task, target), operands)


def _lower(task: Task, plan: _Choices, lanes: int, operands: tuple[Operand, ...]) -> Kernel:
    places = stored_operands(task, plan.phases, operands)
    bindings = loads_of(places)
    prepare: list[Function] = []
    functions: list[Function] = []
    for phase, way in zip(plan.phases, plan.ways, strict=True):
        if isinstance(way, str):
            # Real views may have gaps that spoil the chosen direction.
            ranked = ranked_directions(phase, bindings, places[phase.result], lanes)
            fair = (direction for cycles, direction in ranked if cycles <= _MOST_RATIO * ranked[0][0])
            direction = next((direction for direction in fair if direction.name == way), ranked[0][1])
            nest = VectorNest(phase, bindings, places[phase.result], direction, lanes, plan.unroll)
            functions.append(nest.function(plan.items))
        else:
            once, running = tiled_functions(*way, phase, places, _constants(task), plan.items)
            prepare += once
            functions += running
    return Kernel(operands, tuple(functions), tuple(prepare))


SPACE = Space("automatic", 2, lambda task: True, _make)
