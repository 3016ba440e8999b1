"""Operators that pick each element from somewhere else: broadcasting, padding, gathering and resizing."""

from luthier.graph.operators.broadcasting import broadcast_indices, broadcast_shape
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Binary, Expr, IndexValue, Select, Unary, cast, data_index, guarded, maximum, minimum
from luthier.ir.extents import agree_shapes, larger, most, require, smaller, varies
from luthier.ir.index import Index, IndexLike, Indices, greatest, least, within
from luthier.ir.tensors import Shape, Tensor, compute, reduce
from luthier.ir.types import BY_NAME, INT32, INT64

# (slope, offset, divisor): position i of the result lies at (i * slope + offset) / divisor in the input.
Line = tuple[int, int, int]


def _clamp(index: Index, last: int) -> Index:
    return least(greatest(index, 0), last)


def _from_data(value: Expr, extent: int) -> Index:
    """Return a checked index from a value. A negative one counts from the end."""
    wide = cast(value, INT64)
    message = f"an index is out of range for an axis of {extent} elements"
    return data_index(Select(wide < 0, wide + extent, wide), extent, message)


@operator("movement")
def from_start(x: Tensor, *, extent: int) -> Tensor:
    """Turn negative indices into their positive equivalents. The run fails if one is out of range."""
    return compute("position", x.shape, lambda at: IndexValue(_from_data(x[at], extent)))


@operator("movement")
def checked(x: Tensor, *, extent: int, message: str) -> Tensor:
    """Pass the input through. The run fails with the message if a value is negative or reaches the extent."""
    return compute("checked", x.shape, lambda at: IndexValue(data_index(x[at], extent, message)))


@operator("movement")
def expand(x: Tensor, *, shape: Shape) -> Tensor:
    return compute("expand", broadcast_shape(x.shape, shape), lambda at: x[broadcast_indices(x.shape, at)])


@operator("movement")
def pad(x: Tensor, fill: Tensor | None = None, *, pads: Shape, mode: str) -> Tensor:
    """`pads` lists every axis's start, then every axis's end. Mode "constant" pads with the scalar `fill`, or zero."""
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ValueError(f"the mode {mode!r} is none of constant, edge, reflect and wrap")

    added = [pads[axis] + pads[x.rank + axis] for axis in range(x.rank)]

    def folded(position: Index, extent: int) -> Index:
        if mode == "edge" or most(extent) <= 1:
            return _clamp(position, extent - 1)
        if mode == "wrap":
            return position % extent
        period = larger(2 * (extent - 1), 1)
        return least(position % period, period - position % period)

    def element(at: Indices) -> Expr:
        source = [(at[axis] - pads[axis], extent) for axis, extent in enumerate(x.shape)]
        if mode != "constant":
            return x[[folded(*source[axis]) if added[axis] else at[axis] for axis in range(x.rank)]]
        inside = [condition for position, extent in source for condition in within(position, 0, extent)]
        return guarded(inside, x[[position for position, _ in source]], 0 if fill is None else fill[()])

    result = compute("pad", [extent + more for extent, more in zip(x.shape, added, strict=True)], element)
    if mode == "constant":
        return result
    filled = (extent - smaller(more, 1) for extent, more in zip(x.shape, added, strict=True) if varies(extent))
    return result.requiring(require(f"an empty axis of the shape {list(x.shape)} has no {mode} padding", *filled))


@operator("movement")
def frames(x: Tensor, *, length: int, step: int) -> Tensor:
    """Cut axis 1 into frames, which may overlap. It becomes two axes: the frame, and the position in it."""
    message = f"frames of {length} in steps of {step} do not fit a signal of {x.shape[1]} samples"
    needs = require(message, length - 1, step - 1, x.shape[1] - length)
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, *x.shape[2:])
    return compute("frames", shape, lambda at: x[at[0], at[1] * step + at[2], *at[3:]]).requiring(needs)


@operator("movement")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    end = axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return compute(
        "gather", shape, lambda at: x[*at[:axis], _from_data(indices[at[axis:end]], x.shape[axis]), *at[end:]]
    )


@operator("movement")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    message = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if indices.rank != x.rank:
        raise ValueError(message)
    needs = require(message, *(x.shape[a] - indices.shape[a] for a in range(x.rank) if a != axis))
    return compute(
        "gather_elements",
        indices.shape,
        lambda at: x[*at[:axis], _from_data(indices[at], x.shape[axis]), *at[axis + 1 :]],
    ).requiring(needs)


@operator("movement")
def gather_slices(x: Tensor, indices: Tensor, *, batch: int) -> Tensor:
    """The last axis of `indices` holds positions on the axes of `x` that follow the `batch` shared ones."""
    rows = indices.rank - 1
    message = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if not 0 <= batch <= rows or batch + indices.shape[-1] > x.rank:
        raise ValueError(message)
    agree_shapes(indices.shape[:batch], x.shape[:batch], message)
    depth = indices.shape[-1]

    def element(at: Indices) -> Expr:
        picked = [_from_data(indices[*at[:rows], part], x.shape[batch + part]) for part in range(depth)]
        return x[*at[:batch], *picked, *at[rows:]]

    return compute("gather_slices", (*indices.shape[:-1], *x.shape[batch + depth :]), element)


@operator("movement")
def resize_nearest(x: Tensor, *, shape: Shape, lines: tuple[Line, ...]) -> Tensor:
    """Nearest-neighbour resizing. Each axis's `Line` gives source positions, which are rounded down and clamped."""

    def source(index: Index, line: Line, extent: int) -> Index:
        slope, offset, divisor = line
        return _clamp((index * slope + offset) // divisor, extent - 1)

    return compute("resize_nearest", shape, lambda at: x[list(map(source, at, lines, x.shape))])


@operator("movement")
def resize_linear(x: Tensor, *, axis: int, extent: int, line: Line) -> Tensor:
    slope, offset, divisor = line
    last = x.shape[axis] - 1

    def element(at: Indices) -> Expr:
        position = at[axis] * slope + offset
        below, above = (x[*at[:axis], _clamp(position // divisor + step, last), *at[axis + 1 :]] for step in (0, 1))
        rest = cast(IndexValue(position % divisor), x.dtype)
        share = rest / divisor if varies(divisor) else rest * (1 / divisor)
        return below * (1 - share) + above * share

    return compute("resize_linear", (*x.shape[:axis], extent, *x.shape[axis + 1 :]), element)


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
            near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
            far = cubic * (((distance - 5) * distance + 8) * distance - 4)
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
    shape = (*x.shape[:axis], extent, *x.shape[axis + 1 :])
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

    return compute("interpolate", (*x.shape[:axis], extent, *x.shape[axis + 1 :]), element)
