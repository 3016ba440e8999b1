"""Reading an image at places that come from data."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import Procedure, below, procedure, vectors
from luthier.graph.operators.registry import operator
from luthier.graph.operators.resizing import cubic_pieces
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, IndexValue, Select, Unary, cast, data_index, maximum, minimum
from luthier.ir.extents import agree_shapes, larger, most, require
from luthier.ir.index import Index, Indices
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.tensors import Shape, Tensor, compute, identity
from luthier.ir.types import INT64

_CUBIC = -0.75
_MOST_SAMPLES = 1 << 15  # along one side of one cell of a region


def _clamped(position: Expr, extent: int) -> Expr:
    """Clamp a position to the axis. NaN becomes 0."""
    return minimum(maximum(position, position.like(0)), position.like(extent - 1))


def _index(position: Expr, extent: int) -> Index:
    return data_index(_clamped(position, extent), extent, "a sample lies outside its image")


def _taps(position: Expr, mode: str) -> list[tuple[Expr, Expr]]:
    """Return the whole positions to interpolate between, each with its weight."""
    if mode == "nearest":
        return [(Unary("round", position), position.like(1))]
    first = Unary("floor", position)
    share = position - first
    if mode == "linear":
        return [(first, 1 - share), (first + 1, share)]
    near = [cubic_pieces(distance, _CUBIC)[0] for distance in (share, 1 - share)]
    far = [cubic_pieces(distance, _CUBIC)[1] for distance in (share + 1, 2 - share)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]


def _reflected(position: Expr, extent: int, corners: bool) -> Expr:
    """Reflect a position into the axis: about the outer pixels' centres if `corners`, and otherwise their edges."""
    period = larger(2 * (extent - corners), 1)
    rest = position - Unary("floor", position / period) * period
    return minimum(rest, period - (not corners) - rest)


@operator("movement")
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding: str, corners: bool, in_pixels: bool) -> Tensor:
    """The grid's last axis holds coordinates, that of the innermost axis first: in pixels, or from -1 to 1."""
    spatial = x.rank - 2
    message = f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}"
    if spatial < 1 or grid.rank != x.rank or not x.size:
        raise ValueError(message)
    agree_shapes((grid.shape[0], grid.shape[-1]), (x.shape[0], spatial), message)
    needs = require(message, *(extent - 1 for extent in x.shape[2:]))

    def element(at: Indices) -> Expr:
        axes = []
        for axis, extent in enumerate(x.shape[2:]):
            position = grid[at[0], *at[2:], spatial - 1 - axis]
            if not in_pixels:
                position = (position + 1) / 2 * (extent - 1) if corners else ((position + 1) * extent - 1) / 2
            taps = _taps(position, mode)
            if padding == "reflection":
                taps = [(_reflected(tap, extent, corners), weight) for tap, weight in taps]
            axes.append([(_index(tap, extent), Binary("and", tap >= 0, tap < extent), w) for tap, w in taps])

        def sample(place: Indices) -> Expr:
            if len(place) == spatial:
                return x[*at[:2], *place]
            terms = []
            for index, inside, weight in axes[len(place)]:
                value = sample((*place, index))
                value = Select(inside, value, value.like(0)) if padding == "zeros" else value
                terms.append(value if mode == "nearest" else value * cast(weight, x.dtype))
            return reduce(add, terms)

        return sample(())

    return compute("grid_sample", (*x.shape[:2], *grid.shape[1:-1]), element).requiring(needs)


@procedure
def roi_align(
    x: Tensor, regions: Tensor, images: Tensor, *, cells: Shape, scale: float, samples: int, centred: bool, mean: bool
) -> Procedure:
    """Regions are (left, top, right, bottom). With `samples` 0, a cell takes about one for each pixel that it spans."""
    message = f"regions of shape {list(regions.shape)} do not fit an input of shape {list(x.shape)}"
    if x.rank != 4 or images.rank != 1 or not x.size or min(cells) < 1:
        raise ValueError(message)
    agree_shapes(regions.shape, (images.size, 4), message)
    channels, zero = x.shape[1], Const(0, x.dtype)

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("roi_align", images.size, *cells)
        region, *cell = builder.item
        totals = Buffer("totals", x.dtype, most(channels), "scratch")
        image = below(builder, inputs[2].load((region,)), x.shape[0], "a region names an image that does not exist")
        sides, counts = [], []
        for axis in (0, 1):
            start, end = (inputs[1].load((region, part - axis)) * scale - 0.5 * centred for part in (1, 3))
            step = builder.let((end - start if centred else maximum(end - start, zero + 1)) / cells[axis])
            count = builder.let(zero.like(samples) if samples > 0 else maximum(Unary("ceil", step), zero))
            sides.append((builder.let(start + cast(IndexValue(cell[axis]), x.dtype) * step), step, count))
            counts.append(samples if samples > 0 else below(builder, count, _MOST_SAMPLES, "a region is too large"))
        for channel in vectors(builder, channels):
            builder.store(totals, channel, zero)
        with builder.loop("down", counts[0]) as down, builder.loop("across", counts[1]) as across:
            rows, columns = (
                _neighbours(builder, start + (cast(IndexValue(number), x.dtype) + 0.5) * step / count, extent)
                for (start, step, count), number, extent in zip(sides, (down, across), x.shape[2:], strict=True)
            )
            is_first = builder.let(IndexValue(down + across) < 1)
            for channel in vectors(builder, channels):
                terms = [inputs[0].load((image, channel, y, x)) * (a * b) for y, a in rows for x, b in columns]
                so_far, largest = Load(totals, channel), reduce(maximum, terms)
                total = reduce(add, terms) + so_far if mean else Select(is_first, largest, maximum(largest, so_far))
                builder.store(totals, channel, total)
        divisor = builder.let(maximum(sides[0][2] * sides[1][2], zero + 1) if mean else zero + 1)
        for channel in vectors(builder, channels):
            result.store(builder, (region, channel, *cell), Load(totals, channel) / divisor)
        return (builder.finish(),)

    return Procedure((images.size, channels, *cells), x.dtype, write, is_by_pixel=True)


def _neighbours(builder: Builder, position: Expr, extent: int) -> list[tuple[Index, Expr]]:
    """Return the two pixels around a position, with their weights. Both are zero if it is over a pixel outside."""
    inside = Binary("and", position >= -1, position <= extent)
    return [
        (
            below(builder, cast(_clamped(tap, extent), INT64), extent, ""),
            builder.let(Select(inside, weight, weight.like(0))),
        )
        for tap, weight in _taps(builder.let(_clamped(position, extent)), "linear")
    ]


@procedure
def roi_max_pool(x: Tensor, regions: Tensor, *, cells: Shape, scale: float) -> Procedure:
    """Regions are (image, left, top, right, bottom), with their last pixels included. An empty cell is zero."""
    if x.rank != 4 or regions.shape[1:] != (5,) or not x.size or len(cells) != 2 or min(cells) < 1:
        raise ValueError(f"regions of shape {list(regions.shape)} do not fit an input of shape {list(x.shape)}")

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("roi_max_pool", regions.shape[0], *cells)
        region, *cell = builder.item
        image = below(builder, inputs[1].load((region, 0)), x.shape[0], "a region names an image that does not exist")
        spans = []
        for axis, extent in enumerate(x.shape[2:]):
            first, last = (_nearest(inputs[1].load((region, part - axis)) * scale) for part in (2, 4))
            step, number = maximum(last - first + 1, first.like(1)) / cells[axis], cast(IndexValue(cell[axis]), x.dtype)
            ends = Unary("ceil", (number + 1) * step), Unary("floor", number * step)
            spans.append([_index(builder.let(first + end), extent + 1) for end in ends])
        is_empty = builder.let(Binary("or", *(IndexValue(end - begin) < 1 for end, begin in spans)))
        for channel in vectors(builder, x.shape[1]):
            peak = builder.variable(identity("max", x.dtype), channel.lanes)
            with builder.loop("row", *spans[0]) as row, builder.loop("column", *spans[1]) as column:
                builder.assign(peak, maximum(inputs[0].load((image, channel, row, column)), peak))
            result.store(builder, (region, channel, *cell), Select(is_empty, peak.like(0), peak))
        return (builder.finish(),)

    return Procedure((regions.shape[0], x.shape[1], *cells), x.dtype, write, is_by_pixel=True)


def _nearest(position: Expr) -> Expr:
    """Round to the nearest integer, with halves away from zero."""
    return Select(position < 0, Unary("ceil", position - 0.5), Unary("floor", position + 0.5))
