"""Packs a Winograd kernel's untransformed weights for the fallback, and checks them for the guard.

The check runs at open, so it also covers weights that were replaced after compiling.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Binary, Compare, Const, Expr, Select, Unary, guarded, maximum, minimum
from luthier.ir.index import Index, IndexLike, Indices, flatten, lane
from luthier.ir.loops import Across, Buffer, Function, Load, Register
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import Axis, Convolution
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.tiles import LINE, TileShape
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.weights import NarrowWeights

_ONE = Const(1, FLOAT32)
# Weight decay leaves dead filters this far below a layer's largest. Their weights are noise, and say nothing.
_DEAD_FILTER, _LEAST_PEAK = 2.0**-20, 2.0**-100
# A filter ignores a tap or a channel whose weights are this small. Trained ResNets stay above 1e-3 for both.
_IGNORED_TAP, _IGNORED_CHANNEL = 2.0**-12, 2.0**-16
# With the guard's limit on magnitudes, these two keep every transform and sum finite.
_LEAST_SCALE, _MOST_WEIGHT = 2.0**-24, 2.0**20
_FIRST_WITHOUT_FRACTION = 2.0**23


def folded_taps(axis: Axis) -> int:
    """Return the taps in each phase, once the stride is folded into the channels."""
    return ceil_divide(axis.taps, axis.stride)


def depth_shape(conv: Convolution) -> tuple[int, int, int]:
    return conv.rows.stride, conv.columns.stride, conv.channels


def folded_weight(
    conv: Convolution, weight: Operand, filters: Index, depth: Indices, down: IndexLike, across: IndexLike
) -> Expr:
    """Load a weight of one stride phase. Phases with fewer taps are padded with zeros."""
    y, x = depth[0] + down * conv.rows.stride, depth[1] + across * conv.columns.stride
    return guarded((conv.rows.taps - 1 - y, conv.columns.taps - 1 - x), weight.load((filters, depth[2], y, x)), 0)


class Filters:
    """One buffer: panels of [phase][channel][tap][filter], each channel's scale, and the `suit_winograd` flag."""

    def __init__(self, conv: Convolution, tile: TileShape) -> None:
        self._shape = (*depth_shape(conv), folded_taps(conv.rows), folded_taps(conv.columns))
        panels = Panels.of(1, prod(self._shape), conv.filters, tile)
        buffer = Buffer("filters", FLOAT32, panels.buffer.size + conv.channels + LINE)
        self.conv, self.panels = conv, replace(panels, buffer=buffer)

    def after_panels(self, place: IndexLike) -> Index:
        return Index.of(place) + self.panels.count * self.panels.panel_size

    def load(self, first: Index, channel: Index, down: IndexLike, across: IndexLike) -> Expr:
        """Load one tap for a vector of filters. `first` must be a multiple of the vector width."""
        tile, rows, columns = self.panels.shape, self.conv.rows.stride, self.conv.columns.stride
        y, x, vector = Index.of(down), Index.of(across), first // tile.lanes
        position = flatten((y % rows, x % columns, channel, y // rows, x // columns), self._shape)
        start = self.panels.offset(0, vector // tile.vectors, position) + vector % tile.vectors * tile.lanes
        return Load(self.panels.buffer, start + lane(tile.lanes))

    def vectors(self, first: Index, count: int, channel: Index, down: IndexLike, across: IndexLike) -> list[Expr]:
        """Like `load`, for all the vectors of `count` filters."""
        return [self.load(first + start, channel, down, across) for start in range(0, count, self.panels.shape.lanes)]

    def scale(self, channel: Index) -> Expr:
        """Load the channel's largest weight in any filter, relative to that filter's largest weight."""
        return Load(self.panels.buffer, self.after_panels(channel))

    @property
    def suit_winograd(self) -> Expr:
        """False if these weights need plain sums, whatever the input."""
        return Load(self.panels.buffer, self.after_panels(self.conv.channels)) > 0

    def prepare(self, weight: Operand) -> tuple[Function, ...]:
        def element(_: Index, at: Indices, filters: Index) -> Expr:
            return folded_weight(self.conv, weight, filters, at[:3], *at[3:])

        factors = weight.scale if isinstance(weight, NarrowWeights) else None
        return self.panels.pack(self._shape, element), _Survey(self, factors).function()


class _Survey:
    """Computes the channels' scales, and flags weights for which the guard cannot bound the error.

    Those are whole numbers, whose sums are counts and must be exact; filters that ignore a tap or a channel, since
    the guard takes any value in a window for one of its terms; and weights that are huge or not finite.
    Bytes are judged by the numbers that they stand for, so with their filters' `factors`.
    """

    def __init__(self, filters: Filters, factors: Operand | None) -> None:
        self._filters, self._conv, self._lanes = filters, filters.conv, filters.panels.shape.lanes
        self._vectors = ceil_divide(self._conv.filters, self._lanes)
        self._builder = Builder("survey", 1)
        self._verdict = self._builder.variable(_ONE, self._lanes)
        # For each filter: its largest weight, that of its weakest tap, and the sum of its weights' fractions.
        self._peaks, self._weakest, self._fractions = (
            Buffer(name, FLOAT32, self._vectors * self._lanes, "scratch") for name in ("peaks", "weakest", "fractions")
        )
        self._factors = self._in_whole_vectors(factors) if factors else None

    def _in_whole_vectors(self, factors: Operand) -> Buffer:
        """Copy the factors to scratch. Lanes past the last filter have no weights, and may take any filter's."""
        buffer = Buffer("factors", FLOAT32, self._vectors * self._lanes, "scratch")
        with self._builder.loop("filter", buffer.size) as number:
            self._builder.store(buffer, number, factors.load((number % factors.view.shape[0], 0, 0)))
        return buffer

    def _size(self, first: Index, channel: Index, down: Index, across: Index) -> Expr:
        """Load the magnitudes of one tap for a vector of filters."""
        weight = self._filters.load(first, channel, down, across)
        return Unary("abs", weight * Load(self._factors, first + lane(self._lanes)) if self._factors else weight)

    def function(self) -> Function:
        builder = self._builder
        dead = builder.let(maximum(Across("max", self._measure_filters()) * _DEAD_FILTER, _ONE.like(_LEAST_PEAK)))
        with self._each_vector() as (_, own):
            peak, fractions = builder.let(Load(self._peaks, own)), builder.let(Load(self._fractions, own))
            self._refuse(Unary("not", Binary("and", peak <= _MOST_WEIGHT, fractions >= 0)))
            is_odd = Binary("or", Compare("==", fractions, ZERO), Load(self._weakest, own) < peak * _IGNORED_TAP)
            self._refuse(Binary("and", peak > dead, is_odd))
            builder.store(self._peaks, own, Select(peak > dead, 1 / peak, ZERO))
        self._scale_channels(inverse_peaks=self._peaks)
        self._store(self._conv.channels, Across("min", self._verdict))
        return builder.finish()

    def _measure_filters(self) -> Register:
        """Record the statistics of each filter. Return a vector whose largest lane is the layer's largest weight."""
        builder, conv, lanes = self._builder, self._conv, self._lanes
        tops, largest = Buffer("tops", FLOAT32, conv.taps * lanes, "scratch"), builder.variable(ZERO, lanes)
        with self._each_vector() as (first, own):
            with builder.loop("tap", conv.taps) as tap:
                builder.store(tops, tap * lanes + lane(lanes), ZERO)
            fractions = builder.variable(ZERO, lanes)
            with builder.nest("term", (conv.channels, conv.rows.taps, conv.columns.taps)) as (channel, y, x):
                size = builder.let(self._size(first, channel, y, x))
                place = (y * conv.columns.taps + x) * lanes + lane(lanes)
                builder.store(tops, place, maximum(size, Load(tops, place)))
                rounded = (size + _FIRST_WITHOUT_FRACTION) - _FIRST_WITHOUT_FRACTION
                builder.assign(fractions, fractions + Unary("abs", size - rounded))  # NaN if one is not finite
            peak, weakest = (builder.variable(Load(tops, lane(lanes)), lanes) for _ in range(2))
            with builder.loop("tap", conv.taps) as tap:
                top = builder.let(Load(tops, tap * lanes + lane(lanes)))
                builder.assign(peak, maximum(top, peak))
                builder.assign(weakest, minimum(top, weakest))
            for buffer, value in ((self._peaks, peak), (self._weakest, weakest), (self._fractions, fractions)):
                builder.store(buffer, own, value)
            builder.assign(largest, maximum(peak, largest))
        return largest

    def _scale_channels(self, inverse_peaks: Buffer) -> None:
        builder, conv, lanes = self._builder, self._conv, self._lanes
        with builder.loop("channel", conv.channels) as channel:
            most, least = builder.variable(ZERO, lanes), builder.variable(_ONE, lanes)
            with self._each_vector() as (first, own):
                top, inverse = builder.variable(ZERO, lanes), builder.let(Load(inverse_peaks, own))
                with builder.nest("tap", (conv.rows.taps, conv.columns.taps)) as (y, x):
                    builder.assign(top, maximum(self._size(first, channel, y, x), top))
                builder.assign(most, maximum(top * inverse, most))
                builder.assign(least, minimum(Select(inverse > 0, top * inverse, _ONE), least))
            scale = builder.let(Across("max", most))
            self._refuse(Binary("and", scale > _LEAST_SCALE, least < scale * _IGNORED_CHANNEL))
            self._store(channel, maximum(scale, scale.like(_LEAST_SCALE)))

    @contextmanager
    def _each_vector(self) -> Iterator[tuple[Index, Index]]:
        """Loop over vectors of filters, yielding the first filter's number and the vector of all their numbers."""
        with self._builder.loop("vector", self._vectors) as vector:
            yield vector * self._lanes, vector * self._lanes + lane(self._lanes)

    def _refuse(self, condition: Expr) -> None:
        self._builder.assign(self._verdict, Select(condition, ZERO, self._verdict))

    def _store(self, place: IndexLike, value: Expr) -> None:
        self._builder.store(self._filters.panels.buffer, self._filters.after_panels(place), value)
