"""Chooses which loops of a phase to vectorise, by estimating the cost of each choice on the given views."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

from luthier.graph.layouts import View, axis_order, block_width
from luthier.graph.operands import Operand
from luthier.ir.expressions import Const, Expr, Guarded, IndexValue, walk
from luthier.ir.extents import most, varies
from luthier.ir.index import Index, Indices, Var, lane, unflatten
from luthier.ir.lanes import MOST_SHUFFLED_STRIDE, lane_distances, shuffled_runs
from luthier.ir.loops import Load
from luthier.ir.tensors import Bindings, Shape, expand
from luthier.schedules.epilogue import instruction_count
from luthier.schedules.estimate import LINE_BYTES, WAY_BYTES
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.stages import Phase

# The nearest cache, as most CPUs have it.
_WAYS = 8
_MOST_KEPT_LINES = 256


@dataclass(frozen=True)
class Direction:
    """A choice of loops to vectorise: `count` loops from `first`, merged into one.

    Loops are numbered in the order of the result's layout. With `reducing`, they are loops of the reduction instead.
    """

    view: View
    first: int
    count: int
    reducing: bool = False

    @property
    def name(self) -> str:
        return f"{'reduction' if self.reducing else 'axes'} {self.first}-{self.first + self.count - 1}"

    @property
    def loops(self) -> Shape:
        shape, width = self.view.shape, block_width(self.view.layout)
        if width:
            return (shape[0], ceil_divide(shape[1], width), *shape[2:], min(width, shape[1]))
        return tuple(shape[axis] for axis in axis_order(self.view.layout, len(shape)))

    def split(self, loops: Shape) -> tuple[Shape, Shape]:
        """Return the extents of the scalar loops, and those of the vectorised loops."""
        end = self.first + self.count
        return loops[: self.first] + loops[end:], loops[self.first : end]

    def merge(self, others: Indices, position: Index, loops: Shape) -> Indices:
        return others[: self.first] + unflatten(position, self.split(loops)[1]) + others[self.first :]

    def element(self, position: Indices) -> Indices:
        """Return the result's indices at a position in the loops."""
        if width := block_width(self.view.layout):
            return (position[0], position[1] * width + position[-1], *position[2:-1])
        order = axis_order(self.view.layout, len(position))
        return tuple(position[order.index(axis)] for axis in range(len(order)))


def _runs(loops: Shape) -> Iterator[tuple[int, int]]:
    """Yield (first, count) for each run that ends at the innermost loop, longest first, then for each other loop."""
    moving = [number for number, extent in enumerate(loops) if most(extent) > 1]
    yield from ((first, len(loops) - first) for first in moving)
    yield from ((first, 1) for first in reversed(moving[:-1]))


def ranked_directions(phase: Phase, bindings: Bindings, result: Operand, lanes: int) -> list[tuple[float, Direction]]:
    """Return (estimated cycles, direction) for every way to vectorise the phase, fastest first."""
    scalar = Direction(result.view, 0, 0)
    directions = [Direction(result.view, *run) for run in _runs(scalar.loops)]
    if phase.reduction:
        directions += [Direction(result.view, *run, reducing=True) for run in _runs(phase.reduction.reduction_shape)]
    timed = [(_cycles(phase, bindings, result, direction, lanes), direction) for direction in (*directions, scalar)]
    return sorted(timed, key=lambda pair: pair[0])


def loop_along_lines(phase: Phase, bindings: Bindings, direction: Direction) -> tuple[int | None, int]:
    """Return the loop to move innermost in a transposition, or None, and how many strided lines L1 can hold.

    In a transposition each lane reads a different cache line, and another loop runs along those lines. That loop must
    go innermost if the lines would otherwise be evicted before they are used up.
    """
    others, taken = direction.split(direction.loops)
    if phase.reduction or prod(taken) == 1 or not others:
        return None, _MOST_KEPT_LINES
    moving, position = [Var("loop", extent) for extent in others], Var("position", prod(taken))
    at = direction.element(direction.merge(tuple(loop.index for loop in moving), position.index, direction.loops))
    origin = dict.fromkeys((*moving, position), Index.of(0))
    for part in walk(phase.element(at, bindings, None)):
        if isinstance(part, Load) and not (offset := part.indices[0]).reads_data:
            start = offset.substitute(origin)
            *steps, gap = ((offset.substitute(origin | {variable: Index.of(1)}) - start).high for variable in origin)
            if abs(gap := gap * part.dtype.bytes) >= LINE_BYTES // 2 and 1 in steps:
                number, kept = steps.index(1), min(_MOST_KEPT_LINES, _WAYS * WAY_BYTES // gcd(gap, WAY_BYTES))
                if most(prod(others[number + 1 :] + taken)) > kept:
                    return number, kept
    return None, _MOST_KEPT_LINES


def _variables(shape: Shape) -> Indices:
    return tuple(Var("loop", extent).index for extent in shape)


def has_borders(phase: Phase, bindings: Bindings, direction: Direction, lanes: int) -> bool:
    """Whether all vectors but the first and the last read alike, as in padding and resizing. Those get own code."""
    others, taken = direction.split(direction.loops)
    if phase.reduction or len(taken) != 1 or varies(*taken) or taken[0] < 3 * lanes:
        return False

    def is_regular(first: int, count: int) -> bool:
        position = (Var("step", count).index + first) * lanes + lane(lanes)
        at = direction.element(direction.merge(_variables(others), position, direction.loops))
        return not any(
            index.lane and (isinstance(part, Guarded) or lane_distances(index) is None)
            for part in walk(phase.element(at, bindings, None))
            for index in part.indices
        )

    return not is_regular(0, taken[0] // lanes) and is_regular(1, taken[0] // lanes - 2)


def _cycles(phase: Phase, bindings: Bindings, result: Operand, direction: Direction, lanes: int) -> float:
    over_shape = phase.reduction.reduction_shape if phase.reduction else ()
    loops = over_shape if direction.reducing else direction.loops
    others, taken = direction.split(loops)
    # Sizes that vary count at their bounds.
    width, steps = max(1, min(lanes, most(prod(taken)))), ceil_divide(most(prod(taken)), lanes)
    border = int(has_borders(phase, bindings, direction, lanes))
    step, turns = Var("step", prod(taken) // width - 2 * border or 1), most(prod(others))
    moved = direction.merge(_variables(others), (step.index + border) * width + lane(width), loops)
    at = direction.element(_variables(direction.loops) if direction.reducing else moved)
    over = moved if direction.reducing else _variables(over_shape)
    total = Const(0, phase.reduction.dtype) if phase.reduction else None
    storing = _store_cycles(result.address(at), result.buffer.dtype.bytes, step)
    finishing = value_cycles(phase.element(at, bindings, total), step) + storing + 0.5
    summing = value_cycles(expand(phase.reduction, at, bindings, over), step) + 0.5 if phase.reduction else 0
    if direction.reducing:
        return most(phase.result.size) * (finishing + 10 + turns * (2 + steps * summing))
    return turns * (2 + 2 * border * lanes + steps * (finishing + most(prod(over_shape)) * summing))


def _store_cycles(offset: Index, size: int, step: Var) -> float:
    """In a transposition it is better that the loads are strided, since `loop_along_lines` keeps their lines in cache.

    Stores are worst if they all fall into one set of the cache. `size` is the bytes of an element.
    """
    slope, cycles = offset.slope(offset.lane) if offset.lane else None, access_cycles(offset, step)
    if slope is None or slope.high <= MOST_SHUFFLED_STRIDE:
        return cycles
    return cycles * (1.5 if slope.terms or slope.constant * size % WAY_BYTES else 9)


def access_cycles(offset: Index, step: Var, is_load: bool = False) -> float:
    variable = offset.lane
    if variable is None:
        return 0.5
    slope = offset.slope(variable)
    if slope is None:
        if (distances := lane_distances(offset)) is None:
            return 4.0 * variable.extent
        runs = shuffled_runs(distances) if is_load else []
        return sum(1.5 * ceil_divide(len(run), variable.extent) for run in runs) or 1.0 * variable.extent
    stride = 0 if slope.terms else slope.constant  # lanes a size apart are loaded one by one
    dividing = 1.0 if offset.slope(step) is None else 0.0
    return dividing + (0.5 if stride == 1 else 1.5 * stride if 1 < stride <= 4 else 1.0 * variable.extent)


def value_cycles(value: Expr, step: Var) -> float:
    cycles = instruction_count(value) / 2.5
    for part in walk(value):
        if isinstance(part, Load):
            cycles += access_cycles(part.indices[0], step, is_load=True)
        elif isinstance(part, Guarded | IndexValue) and any(index.lane for index in part.indices):
            is_added = isinstance(part, IndexValue) and lane_distances(part.indices[0])  # to a constant vector
            cycles += 0 if is_added else 5 * part.lanes
    return cycles
