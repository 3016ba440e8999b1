"""The auto-scheduler's rules for GPUs, which give every tensor expression a schedule.

Each stored stage is a launch. A thread takes a vector of results, a team of threads or several may share a reduction,
and a sum of products may be tiled and staged as a matmul is.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from luthier.graph.layouts import (
    IMAGE,
    PLAIN,
    Layout,
    View,
    all_layouts,
    arrangement_of,
    axis_order,
    block_width,
    canonical,
    storage_of,
    with_storage,
)
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, Reinterpret, walk
from luthier.ir.extents import larger, most
from luthier.ir.index import Index, Indices, flatten, lane, least, unflatten
from luthier.ir.loops import TEXEL, Buffer, Function, Load
from luthier.ir.tensors import Bindings, Read, Shape, Tensor, combined, expand, identity, inlined, reads_of, stages
from luthier.ir.types import FLOAT16, FLOAT32
from luthier.schedules.automatic import space as on_processor
from luthier.schedules.epilogue import instruction_count
from luthier.schedules.gpu import grids
from luthier.schedules.gpu.contractions import GpuContraction, find_contraction
from luthier.schedules.gpu.layouts import and_halves, fits_image, offered_layouts, without_odd_images
from luthier.schedules.gpu.tiling_costs import product_grids
from luthier.schedules.gpu.tiling_starts import tiling_starts
from luthier.schedules.gpu.tilings import GpuTiling, choose_tiling
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.space import Added, Answer, Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, pieces
from luthier.schedules.stages import Phase, loads_of, phases_of, starts_from_reals, stored_operands
from luthier.target.gpus import Gpu
from luthier.target.hardware import Target

_ON_HOST = "on the host"
_HOST_SECONDS, _HOST_SECONDS_PER_OPERATION = 1e-4, 2e-9
_USUAL_THREADS = 64
_MANY_RESULTS = 1 << 14
_FEWEST_TURNS = 4  # of a thread in a split reduction
_MOST_PARTS = 1 << 20  # of split reductions, in global memory
_Term = Callable[[Index, Indices], Expr]  # (the number of a vector of results, a position in the reduction)
_Store = Callable[[Builder, Index, Index, Expr | None], None]  # (builder, split, the vector's number, its total)


@dataclass(frozen=True)
class _Spread:
    """How a phase that is not tiled is shared among threads."""

    lanes: int = 1  # at most
    threads: int = _USUAL_THREADS
    team: int = 1
    unroll: int = 1
    splits: int = 1  # teams for one reduction. A second launch combines their parts


@dataclass(frozen=True)
class _Analysis:
    phase: Phase
    place: int  # of its result among the definition's stages, counted from the last
    contraction: GpuContraction | None
    instructions: int  # for a term, or for an element without a reduction
    loads: int


@lru_cache(maxsize=1024)
def runs_on_gpu(task: Task) -> bool:
    """Whether the task avoids float16 and float64 arithmetic, which many GPUs lack. Any can read 16-bit operands."""
    parts = [part for stage in stages(task.output) if stage.body is not None for part in walk(stage.body)]
    if any(isinstance(part, Reinterpret) and part.operands[0].dtype == FLOAT16 for part in parts):
        return False  # its bits are gone once it is loaded
    caches = task.steps[0].inputs[1:3] if task.steps[0].operator == "attention" else ()
    given = (x.dtype for n, x in enumerate(task.inputs) if not ((x.constant or n in caches) and x.dtype.bytes == 2))
    dtypes = {task.output.dtype, *given, *(part.dtype for part in parts if not isinstance(part, Read))}
    return all(dtype.bytes == 4 or not dtype.is_float for dtype in dtypes)


@lru_cache(maxsize=1024)
def _analysis(task: Task) -> tuple[_Analysis, ...]:
    phases = phases_of(task)
    stored, found = [*task.input_tensors, *(phase.stored for phase in phases)], []
    places = {stage: place for place, stage in enumerate(reversed(stages(task.output)))}
    for phase in phases:
        body = inlined(phase.reduction or phase.result, stored)
        instructions, loads = instruction_count(body) + 1, len(reads_of(body))
        found.append(_Analysis(phase, places[phase.result], find_contraction(phase, stored), instructions, loads))
    return tuple(found)


def _choose_layouts(choose: Choose, task: Task, gpu: Gpu) -> tuple[Layout, ...]:
    """Choose the layouts of the largest input and of the result. Other inputs take the result's layout."""
    result = task.output
    if task.is_conversion:
        every = all_layouts(result.shape) + [IMAGE] * fits_image(gpu, result.shape, result.dtype)
        # Whatever the size: a small view of a large tensor lies as that does.
        every = with_storage(every, "f16" * (gpu.half and result.dtype == FLOAT32))
        return choose("input_layout", every), choose("output_layout", every)
    if not runs_on_gpu(task):
        return (PLAIN,) * (len(task.inputs) + 1)

    def offered(tensor: Tensor) -> list[Layout]:
        if tensor.rank in (3, 4, 5):
            return offered_layouts(gpu, tensor.shape, tensor.dtype)
        return and_halves(gpu, [PLAIN], tensor.shape, tensor.dtype)

    flowing = [number for number, operand in enumerate(task.inputs) if not operand.constant]
    main = max(flowing, key=lambda number: task.tensors[number].size, default=None)
    given = {} if main is None else {main: choose("input_layout", offered(task.tensors[main]))}
    results = [layout for layout in offered(result) if starts_from_reals(task) or not storage_of(layout)]
    return without_odd_images(gpu, task, layouts_like_result(task, choose("output_layout", results), given))


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    gpu = grids.gpu_of(target)
    layouts = _choose_layouts(choose, task, gpu)
    if not runs_on_gpu(task):
        seconds = _HOST_SECONDS + _HOST_SECONDS_PER_OPERATION * task.flops
        return Schedule(_ON_HOST, layouts, seconds, lambda task, operands: kernel_for_views(task, target, operands))
    ways: dict[int, _Spread | GpuTiling] = {}
    launches = []
    for number, stage in enumerate(_analysis(task)):
        prefix, result = _prefix(task, number), stage.phase.result
        is_last = result is task.output
        layout = canonical(layouts[-1], result.shape) if result.rank == task.output.rank else PLAIN
        is_image = is_last and layout == IMAGE
        if stage.contraction and not is_image and choose(f"{prefix}tiled", (False, True)):
            tiling = choose_tiling(choose, gpu, stage.contraction.extents, left_runs_deep=False, prefix=prefix)
            ways[stage.place] = tiling
            launches += product_grids(tiling, gpu, stage.instructions)
        else:
            run = _runs(result.shape, layout)[-1][1]
            ways[stage.place] = spread = _choose_spread(choose, gpu, stage, run, is_image, prefix)
            orders = [*map(arrangement_of, layouts)]
            follows = all(order in (orders[-1], PLAIN) for order in orders) and orders[0] == orders[-1]
            launches += _grids(gpu, stage, spread, follows, IMAGE in layouts[:-1])
    return grids.gpu_schedule(
        "automatic", task, gpu, layouts, launches, lambda task, operands: _kernel(task, gpu, ways, operands)
    )


def _prefix(task: Task, number: int) -> str:
    return f"stage{number}_" * (len(_analysis(task)) > 1)


def _starts(task: Task, target: Target) -> Iterator[dict[str, Answer]]:
    is_block = sum(step.operator == "conv" for step in task.steps) > 1
    if is_block or not runs_on_gpu(task):  # by default, a block runs as its parts
        return
    for number, stage in enumerate(_analysis(task)):
        prefix = _prefix(task, number)
        if stage.phase.reduction and stage.phase.result.size >= _MANY_RESULTS:  # they need no teams
            yield {f"{prefix}team": 1, f"{prefix}splits": 1, f"{prefix}threads": _USUAL_THREADS}
        if stage.contraction:
            starts = tiling_starts(grids.gpu_of(target), stage.contraction.extents, prefix)
            yield from (start | {f"{prefix}tiled": True} for start in starts)


def _choose_spread(choose: Choose, gpu: Gpu, analysis: _Analysis, run: int, is_image: bool, prefix: str) -> _Spread:
    reduction, size = analysis.phase.reduction, analysis.phase.result.size
    lanes = grids.choose_lanes(choose, gpu, run, is_image, f"{prefix}lanes")
    terms = prod(reduction.reduction_shape) if reduction else 1
    team = grids.choose_threads(choose, terms // 4, f"{prefix}team", 256)
    threads = team * grids.choose_threads(choose, size // lanes, f"{prefix}threads", 256)
    most_splits = min(1024, terms // team // _FEWEST_TURNS, _MOST_PARTS // max(size, 1))
    splits = choose(f"{prefix}splits", Added(grids.powers_of_two(max(most_splits, 1))))
    last = reduction.reduction_shape[-1] if reduction and reduction.reduction_shape and team * splits == 1 else 1
    unroll = choose(f"{prefix}unroll", [count for count in (1, 2, 3, 4) if last % count == 0])
    return _Spread(lanes, threads, team, unroll, splits)


def _second_spread(spread: _Spread) -> _Spread:
    """Return how the parts of a split reduction are combined."""
    return _Spread(spread.lanes, spread.threads, min(spread.team, spread.splits))


def _grids(gpu: Gpu, analysis: _Analysis, spread: _Spread, is_contiguous: bool, reads_image: bool) -> list[grids.Grid]:
    terms = prod(analysis.phase.reduction.reduction_shape) if analysis.phase.reduction else 1
    first = _grid(gpu, analysis, spread, terms, is_contiguous, reads_image)
    if spread.splits == 1:
        return [first]
    combining = replace(analysis, instructions=1, loads=1)
    return [first, _grid(gpu, combining, _second_spread(spread), spread.splits, True, False)]


def _grid(
    gpu: Gpu, analysis: _Analysis, spread: _Spread, terms: int, is_contiguous: bool, reads_image: bool
) -> grids.Grid:
    family, lanes = gpu.family, spread.lanes
    load = grids.load_cycles(family, lanes, reads_image) if is_contiguous else lanes * family.load_cycles
    step = analysis.instructions * grids.arithmetic_cycles(family, lanes) + analysis.loads * load + 2 / spread.unroll
    turns = ceil_divide(terms, spread.team * spread.splits)
    groups = spread.splits * ceil_divide(analysis.phase.result.size // lanes * spread.team, spread.threads)
    barriers = 2 * lanes * (spread.team.bit_length() - 1)
    cycles = turns * (step + 0.1 * spread.unroll) + grids.load_cycles(family, lanes)
    registers = (2 + min(analysis.loads, 4)) * lanes + 12
    return grids.Grid(groups, spread.threads, cycles, registers, 8 * spread.threads * bool(barriers), barriers)


def kernel_for_views(task: Task, target: Target, operands: tuple[Operand, ...]) -> Kernel:
    """Return a kernel without asking for any knob: for a copy that placement needs, or a task that runs on the host."""
    if not runs_on_gpu(task):
        return on_processor.kernel_for_views(task, target, operands)
    return _kernel(task, grids.gpu_of(target), {}, operands)


def _kernel(task: Task, gpu: Gpu, ways: Mapping[int, _Spread | GpuTiling], operands: tuple[Operand, ...]) -> Kernel:
    """`ways` is by place. Over a range of sizes, other stages may be stored or be products than at the usual ones."""
    generic = _Spread(TEXEL, min(_USUAL_THREADS, 1 << gpu.most_threads.bit_length() - 1))
    places = stored_operands(task, phases_of(task), operands)
    functions: list[Function] = []
    for stage in _analysis(task):
        way = ways.get(stage.place)
        if isinstance(way, GpuTiling) and stage.contraction:
            functions += stage.contraction.functions(way, places)
        else:
            spread = way if isinstance(way, _Spread) else generic
            functions += _spread_out(stage.phase, spread, loads_of(places), places[stage.phase.result])
    return Kernel(operands, tuple(functions))


def _runs(shape: Shape, layout: Layout) -> list[tuple[int, int, int]]:
    """Return (axis, extent, step along the axis) for each level of the layout, outermost first."""
    width, order = block_width(layout), [axis for axis in axis_order(layout, len(shape)) if shape[axis] != 1]
    runs = [(axis, shape[axis] // width, width) if width and axis == 1 else (axis, shape[axis], 1) for axis in order]
    return runs + [(1, width, 1)] * bool(width) or [(-1, 1, 1)]


def _position(view: View, number: Index, lanes: int) -> Indices:
    """Return the indices of the vector with this number, counting in memory order."""
    runs, at = _runs(view.shape, view.layout), [Index.of(0)] * (len(view.shape) + 1)
    *outer, inner = unflatten(number, [*(extent for _, extent, _ in runs[:-1]), runs[-1][1] // lanes])
    for (axis, _, step), index in zip(runs, (*outer, inner * lanes + lane(lanes)), strict=True):
        at[axis] += index * step
    return tuple(at[:-1])


def _spread_out(phase: Phase, spread: _Spread, bindings: Bindings, destination: Operand) -> list[Function]:
    view, reduction = destination.view, phase.reduction
    lanes = grids.common_divisor(spread.lanes, _runs(view.shape, view.layout)[-1][1])
    count = prod(view.shape) // lanes

    def launch(spread: _Spread, shape: Shape, term: _Term, store: _Store) -> Function:
        name, teams = "map" if reduction is None else "reduce", spread.threads // spread.team
        builder = Builder(name, spread.splits, ceil_divide(count, teams), threads=spread.threads)
        (split, group), (number, member) = builder.item, unflatten(builder.thread, (teams, spread.team))
        own, total = group * teams + number, None
        # Spare teams repeat the last vector, because every thread must reach every exchange.
        vector, sharer = least(own, larger(count - 1, 0)), split * spread.team + member
        if reduction:
            total = _total(builder, reduction, spread, lanes, sharer, shape, lambda over: term(vector, over))
        with builder.when(count - 1 - own, -member):
            store(builder, split, vector, total)
        return builder.finish()

    def term(vector: Index, over: Indices) -> Expr:
        assert reduction
        return expand(reduction, _position(view, vector, lanes), bindings, over)

    def store(builder: Builder, split: Index, vector: Index, total: Expr | None) -> None:
        at = _position(view, vector, lanes)
        destination.store(builder, at, phase.element(at, bindings, total))

    shape = reduction.reduction_shape if reduction else ()
    if not reduction or spread.splits == 1 or spread.splits * most(count) * lanes > 16 * _MOST_PARTS:
        return [launch(replace(spread, splits=1), shape, term, store)]
    parts = Buffer(f"{reduction.name}_parts", reduction.dtype, count * spread.splits * lanes)

    def offset(vector: Index, split: Index) -> Index:
        return flatten((vector, split, lane(lanes)), (count, spread.splits, lanes))

    def store_part(builder: Builder, split: Index, vector: Index, total: Expr | None) -> None:
        assert total is not None
        builder.store(parts, offset(vector, split), total)

    return [
        launch(spread, shape, term, store_part),
        launch(_second_spread(spread), (spread.splits,), lambda at, over: Load(parts, offset(at, *over)), store),
    ]


def _total(
    builder: Builder,
    reduction: Tensor,
    spread: _Spread,
    lanes: int,
    sharer: Index,
    shape: Shape,
    term: Callable[[Indices], Expr],
) -> Expr:
    """Return a team's total of its terms in `shape`. `sharer` numbers the threads of all teams that split them."""
    assert reduction.reducer
    reducer, sharers = reduction.reducer, spread.team * spread.splits
    total = builder.variable(identity(reducer, reduction.dtype), lanes)
    if sharers > 1 or not shape:
        for over in grids.shared_out(builder, shape, sharers, sharer):
            builder.assign(total, combined(reducer, total, term(over)))
        return grids.across_team(builder, reducer, total, spread.team)
    with builder.nest("term", shape[:-1]) as outer:
        for start, count in pieces(builder, shape[-1], spread.unroll):
            for step in range(count):
                builder.assign(total, combined(reducer, total, term((*outer, start + step))))
    return total


SPACE = Space("gpu-automatic", 1, lambda task: True, _make, starts=_starts)
