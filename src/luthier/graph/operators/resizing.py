"""Resizing: by the nearest element, linearly, or by tables of positions and weights."""

from typing import TypeVar

from luthier.graph.operators.movement import clamped
from luthier.graph.operators.registry import operator
from luthier.graph.operators.views import with_entry
from luthier.ir.evaluate import Array
from luthier.ir.expressions import Binary, Expr, IndexValue, Select, Unary, cast, data_index, maximum, minimum
from luthier.ir.extents import varies
from luthier.ir.index import Index, IndexLike, Indices
from luthier.ir.tensors import Shape, Tensor, compute, reduce
from luthier.ir.types import BY_NAME, INT32, INT64

# (slope, offset, divisor): position i of the result lies at (i * slope + offset) / divisor in the input.
Line = tuple[int, int, int]
Distance = TypeVar("Distance", Expr, Array)


def cubic_pieces(distance: Distance, coefficient: float) -> tuple[Distance, Distance]:
    """Return Keys's cubic kernel: its piece for distances up to 1, and that for 1 to 2."""
    near = ((coefficient + 2) * distance - (coefficient + 3)) * distance * distance + 1
    return near, coefficient * (((distance - 5) * distance + 8) * distance - 4)


@operator("movement")
def resize_nearest(x: Tensor, *, shape: Shape, lines: tuple[Line, ...]) -> Tensor:
    """Nearest-neighbour resizing. Each axis's `Line` gives source positions, which are rounded down and clamped."""

    def source(index: Index, line: Line, extent: int) -> Index:
        slope, offset, divisor = line
        return clamped((index * slope + offset) // divisor, extent - 1)

    return compute("resize_nearest", shape, lambda at: x[list(map(source, at, lines, x.shape))])


@operator("movement")
def resize_linear(x: Tensor, *, axis: int, extent: int, line: Line) -> Tensor:
    slope, offset, divisor = line
    last = x.shape[axis] - 1

    def element(at: Indices) -> Expr:
        position = at[axis] * slope + offset
        below, above = (x[*at[:axis], clamped(position // divisor + step, last), *at[axis + 1 :]] for step in (0, 1))
        rest = cast(IndexValue(position % divisor), x.dtype)
        share = rest / divisor if varies(divisor) else rest * (1 / divisor)
        return below * (1 - share) + above * share

    return compute("resize_linear", with_entry(x.shape, axis, extent), element)


def _tap(place: Expr, line: Line, taps: int, tap: Index) -> tuple[Expr, Expr]:
    """Return where one of the taps around a line's position lies, and its distance from there times the divisor."""
    slope, offset, divisor = line
    position = place * slope + offset
    quotient = position / divisor
    source = quotient - cast(quotient * divisor > position, INT64) + IndexValue(tap - (taps - 1) // 2)
    return source, Unary("abs", source * divisor - position)


@operator("movement")
def tap_positions(places: Tensor, *, line: Line, taps: int, low: int, high: int) -> Tensor:
    """The table of positions for `interpolate`, each clamped."""

    def element(at: Indices) -> Expr:
        source, _ = _tap(places[at[1]], line, taps, at[0])
        return cast(minimum(maximum(source, source.like(low)), source.like(high)), INT32)

    return compute("tap_positions", (taps, places.size), element)


@operator("reduction")
def tap_weights(
    places: Tensor, *, line: Line, taps: int, narrowing: Shape, cubic: float | None, extent: int | None, to: str
) -> Tensor:
    """The table of weights. Distances are scaled by the ratio `narrowing`. With `extent`, no tap outside it counts."""

    def weight(tap: Index, place: Index) -> Expr:
        source, apart = _tap(places[place], line, taps, tap)
        distance = cast(apart, BY_NAME[to]) / line[2] * narrowing[0] / narrowing[1]
        zero = distance.like(0)
        if cubic is None:
            share = maximum(1 - distance, zero)
        else:
            near, far = cubic_pieces(distance, cubic)
            share = Select(distance <= 1, near, Select(distance < 2, far, zero))
        return share if extent is None else Select(Binary("and", source >= 0, source < extent), share, zero)

    totals = reduce("totals", "add", places.shape, (taps,), lambda at, over: weight(*over, *at))

    def element(at: Indices) -> Expr:
        total = totals[at[1]]
        return weight(*at) / Select(Unary("abs", total) > 0, total, total.like(1))

    return compute("tap_weights", (taps, places.size), element)


def _weighted(x: Tensor, positions: Tensor, weights: Tensor, axis: int, at: Indices, tap: IndexLike) -> Expr:
    source = data_index(positions[tap, at[axis]], x.shape[axis], "a resize reads outside its input")
    return x[*at[:axis], source, *at[axis + 1 :]] * weights[tap, at[axis]]


@operator("reduction")
def resample(x: Tensor, positions: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """As `interpolate`, with a loop over the taps, for a filter too long to write out."""
    taps, extent = positions.shape
    shape = with_entry(x.shape, axis, extent)
    return reduce("resample", "add", shape, (taps,), lambda at, over: _weighted(x, positions, weights, axis, at, *over))


@operator("movement")
def interpolate(x: Tensor, positions: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """A weighted sum of a few elements along the axis. Both tables have a row for each tap."""
    taps, extent = positions.shape

    def element(at: Indices) -> Expr:
        terms = [_weighted(x, positions, weights, axis, at, tap) for tap in range(taps)]
        while len(terms) > 1:  # pairwise, so that many taps make a shallow expression
            terms = [*terms[2:], terms[0] + terms[1]]
        return terms[0]

    return compute("interpolate", with_entry(x.shape, axis, extent), element)
