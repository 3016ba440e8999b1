"""Decides, tile by tile, whether Winograd is safe. Processors and GPUs share the rule.

Its transforms mix all of a tile's pixels and rely on them to cancel, so an output's error follows the largest
value in the tile, where a plain sum's follows its own window. A tile is safe if each window has a few pixels
that come close to the tile's largest.

A pixel's magnitude is its largest absolute value over the channels, each weighted by its scale. Magnitudes are
compared as their bits, which keeps their order and puts infinities and NaN on top.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, Reinterpret, Unary, maximum, minimum
from luthier.ir.index import Index, IndexLike
from luthier.ir.types import INT32
from luthier.schedules.convolution import Axis
from luthier.schedules.cpu.winograd.filters import Filters, folded_taps
from luthier.schedules.splitting import pieces, vectors_of
from luthier.schedules.stages import combine

NO_MAGNITUDE = Const(0, INT32)
_MOST_RATIO = 16  # of a tile's largest magnitude to those pixels'
_MOST_MAGNITUDE = 2.0**80  # above it, a transform could overflow where the plain sum does not
_UNROLLED_VECTORS = 4


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def span(axis: Axis, results: int) -> int:
    """Return how many source pixels along an axis a tile of `results` outputs reads."""
    return (results + folded_taps(axis) - 1) * axis.stride


def magnitude_of(value: Expr, scale: Expr) -> Expr:
    return Reinterpret(Unary("abs", value * scale), INT32)


def pixel_magnitude(builder: Builder, filters: Filters, lanes: int, load: Callable[[Index], Expr]) -> Expr:
    """Return a pixel's magnitude over all channels. `load` gives its values for a vector of channels."""
    channels = filters.conv.channels
    tops = {part.lanes: builder.variable(NO_MAGNITUDE, part.lanes) for part in vectors_of(channels, lanes)}
    for start, count in pieces(builder, channels, _UNROLLED_VECTORS * lanes):
        for part in vectors_of(count, lanes):
            top = tops[part.lanes]
            builder.assign(top, maximum(magnitude_of(load(start + part), filters.scale(start + part)), top))
    return combine("max", list(tops.values()))


def is_safe(
    builder: Builder,
    filters: Filters,
    results: tuple[int, int],
    kept: tuple[IndexLike, IndexLike],
    magnitude: Callable[[Index, Index], Expr],
    lanes: int = 1,
) -> Expr:
    """Return whether Winograd is safe for a tile, or for one tile in each lane.

    The tile has `results` outputs down and across, of which `kept` lie inside the result. `magnitude` takes a position
    within the tile.
    """
    rows, columns = filters.conv.rows, filters.conv.columns
    in_tile = builder.variable(NO_MAGNITUDE, lanes)
    with builder.nest("pixel", (span(rows, results[0]), span(columns, results[1]))) as (y, x):
        builder.assign(in_tile, maximum(magnitude(y, x), in_tile))
    weakest = builder.variable(in_tile, lanes)
    with builder.loop("row", kept[0]) as row, builder.loop("column", kept[1]) as column:
        # One large term is not enough, since its weight may happen to be tiny.
        largest = [builder.variable(NO_MAGNITUDE, lanes) for _ in range(3 if filters.conv.taps >= 6 else 2)]
        for down, across in product(_middle_taps(rows), _middle_taps(columns)):
            value = builder.let(magnitude(row * rows.stride + down, column * columns.stride + across))
            for place in largest:
                smaller = builder.let(minimum(value, place))
                builder.assign(place, maximum(value, place))
                value = smaller
        builder.assign(weakest, minimum(largest[-1], weakest))
    is_even = in_tile - (_bits(_MOST_RATIO) - _bits(1)) <= weakest
    return Binary("and", Binary("and", is_even, in_tile <= _bits(_MOST_MAGNITUDE)), filters.suit_winograd)


def _middle_taps(axis: Axis) -> range:
    """Return the three middle taps. Checking only part of a large window is cheaper, and stricter."""
    first = max(0, axis.taps - 3) // 2
    return range(first, min(axis.taps, first + 3))
