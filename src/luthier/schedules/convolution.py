"""The geometry of a convolution over two or three axes, which all of its templates start from."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from math import prod

from luthier.graph.layouts import (
    CHANNELS_LAST,
    PLAIN,
    Halo,
    Layout,
    View,
    block_width,
    canonical,
    common_layouts,
    with_storage,
)
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.extents import Undecided, extent_of, most, varies
from luthier.ir.index import Index, IndexLike, Indices, greatest, least, within
from luthier.ir.tensors import Shape
from luthier.ir.types import DType
from luthier.schedules.dots import element_size, is_tiled
from luthier.schedules.epilogue import Tail
from luthier.schedules.halo import has_halo
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.space import Choose, Layouts
from luthier.schedules.splitting import equal_runs, even_tiles, pieces, tile_sizes
from luthier.target.hardware import Target

_MOST_PLAIN_CHANNELS = 8
_MOST_UNROLLED_TAPS = 32  # along an axis. Code for each tap and each border tile grows with their square
Needed = Sequence[Sequence[bool]]  # for each tap of a row, whether each pixel of a tile uses it


@dataclass(frozen=True)
class Axis:
    """The source, the result and the pads may vary. The window is fixed."""

    source: int
    result: int
    taps: int
    stride: int
    dilation: int
    pad: int
    end_pad: int

    def at(self, position: IndexLike, tap: IndexLike) -> Index:
        return Index.of(position) * self.stride + Index.of(tap) * self.dilation - self.pad

    @property
    def span(self) -> int:
        """The positions from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    @cached_property
    def margin(self) -> tuple[int, int]:
        """The furthest that the windows reach past each end of the source, at any size."""
        past = most(extent_of(self.at(self.result - 1, self.taps - 1) + 1 - self.source))
        return most(self.pad), max(0, min(past, most(self.end_pad)))  # over a wide range, `most` is not tight

    @property
    def varies(self) -> bool:
        return varies(self.source, self.result, self.pad)

    @property
    def is_long(self) -> bool:
        """Whether kernels loop over the taps, and find the borders as they run."""
        return self.taps > _MOST_UNROLLED_TAPS

    def taps_inside(self, position: Index) -> tuple[Index, Index]:
        """Return the first tap that falls inside the source at this position, and the tap after the last."""
        start = self.at(position, 0)
        begin, end = (self.dilation - 1 - start) // self.dilation, (self.source - 1 - start) // self.dilation + 1
        return greatest(begin, 0), least(end, self.taps)

    def uses(self, needed: Needed) -> dict[int, list[tuple[int, int]]]:
        """Return the (pixel, tap) pairs of a tile that meet each place of the source, counted from its first."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for tap, pixels in enumerate(needed):
            for pixel in (pixel for pixel, has_tap in enumerate(pixels) if has_tap):
                uses.setdefault(pixel * self.stride + tap * self.dilation, []).append((pixel, tap))
        return uses

    def tiles(
        self,
        builder: Builder,
        most: int,
        padded: bool,
        begin: IndexLike = 0,
        end: IndexLike | None = None,
        *,
        band: int = 1,
    ) -> Iterator[tuple[Index, Index, Needed]]:
        """Loop over the tiles of this axis, yielding (number, start, needed).

        On an axis that is long or varies, tiles of one size share their code, and every tap counts as needed.
        The kernel must then keep within the source as it runs: see `tap_loops` and `guards`.
        """
        if self.is_long or self.varies:
            for number, start, size in even_tiles(builder, self.result, most, begin, end, band):
                yield number, start, [[True] * size] * self.taps
            return
        sizes = [size for size, count in tile_sizes(self.result, most, band) for _ in range(count)]
        starts = [0, *accumulate(sizes)]

        def needed(number: int) -> Needed:
            pixels = [pixel * self.stride - self.pad for pixel in range(starts[number], starts[number + 1])]
            offsets = (tap * self.dilation for tap in range(self.taps))
            return [[padded or 0 <= pixel + offset < self.source for pixel in pixels] for offset in offsets]

        for number, first in equal_runs(builder, len(sizes), lambda number: str(needed(number)), begin, end):
            yield number, (number - first) * sizes[first] + starts[first], needed(first)

    def tap_loops(
        self, builder: Builder, start: Index, pixels: int, padded: bool, span: int = 1
    ) -> Iterator[tuple[Index, int, bool]]:
        """Loop over taps, yielding (first tap, count, needs guards). Taps common to all pixels go in spans."""
        if padded or not any(self.margin):
            yield from ((tap, count, False) for tap, count in pieces(builder, self.taps, span))
            return
        (all_begin, any_end), (any_begin, all_end) = self.taps_inside(start), self.taps_inside(start + pixels - 1)
        fits = (pixels - 1) * self.stride + (span - 1) * self.dilation < most(self.source)
        spans = greatest(all_end - all_begin, 0) // span * fits
        with builder.loop("span", spans) as number:
            yield all_begin + number * span, span, False
        for begin, end in ((any_begin, least(all_begin, any_end)), (all_begin + spans * span, any_end)):
            with builder.loop("edge", end, begin) as tap:
                yield tap, 1, True

    def guards(self, place: Index, before: int, after: int) -> Indices:
        """Like `inside`, for a place with at least so much of its tile's windows before and after it.

        Windows leave the source by no more than the margin, so the middle of a tile needs no check.
        """
        sides = zip(self.inside(place), (before, after), self.margin, strict=True)
        return tuple(condition for condition, room, margin in sides if self.is_long or room < margin)

    def inside(self, place: Index) -> Indices:
        """Return the conditions for a place to lie in the source."""
        return within(place, 0, self.source)


@dataclass(frozen=True)
class Convolution:
    source: int  # numbers of the task's tensors
    weight: int
    images: int
    channels: int
    filters: int
    groups: int
    rows: Axis
    columns: Axis
    planes: Axis | None = None  # the outermost of three axes

    @property
    def outer(self) -> tuple[Axis, ...]:
        """The axes that tell one row of an image from another."""
        return (self.planes, self.rows) if self.planes else (self.rows,)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.outer, self.columns)

    @property
    def lines(self) -> Shape:
        """The images and the outer axes of the result. Each position in this shape is one row."""
        return (self.images, *(axis.result for axis in self.outer))

    @property
    def window(self) -> Shape:
        return tuple(axis.taps for axis in self.axes)

    @property
    def source_shape(self) -> Shape:
        return (self.images, self.channels, *(axis.source for axis in self.axes))

    @property
    def result_shape(self) -> Shape:
        return (self.images, self.filters, *(axis.result for axis in self.axes))

    @property
    def source_bytes(self) -> int:
        return 4 * prod(self.source_shape)

    @property
    def result_bytes(self) -> int:
        return 4 * prod(self.result_shape)

    @property
    def taps(self) -> int:
        return prod(self.window)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.filters

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def may_read_plain(self) -> bool:
        """Whether there are so few channels that reading a plain input costs no more than converting it."""
        return self.channels <= _MOST_PLAIN_CHANNELS and not self.is_depthwise

    @cached_property
    def halo(self) -> Halo:
        """The zero padding of the source that would remove all border checks. Empty if none is needed."""
        margins = [axis.margin for axis in self.axes]
        return ((0, 0), (0, 0), *margins) if any(map(any, margins)) else ()

    def is_padded_in(self, view: View) -> bool:
        return has_halo(view, self.halo)

    def inside(self, y: Index, x: Index) -> Indices:
        """Return the conditions for a pixel to lie in the source."""
        return (*self.rows.inside(y), *self.columns.inside(x))

    def source_row(self, row: Sequence[Index], down: Indices) -> Indices:
        """Return the row of the source that a row of the result meets at a row of the window."""
        return tuple(axis.at(place, tap) for axis, place, tap in zip(self.outer, row, down, strict=True))

    @contextmanager
    def window_rows(self, builder: Builder, row: Sequence[Index], padded: bool) -> Iterator[Indices]:
        """Loop over the rows of the window that lie in the source, for one row of the result."""
        with ExitStack() as loops:
            inside = zip(self.outer, row, strict=True)
            spans = ((0, axis.taps) if padded else axis.taps_inside(place) for axis, place in inside)
            yield tuple(loops.enter_context(builder.loop("down", end, begin)) for begin, end in spans)


@lru_cache(maxsize=1024)
def convolution_at(task: Task, number: int, general: bool = False) -> Convolution | None:
    """Return the geometry of the task's step `number`, or None if it is no convolution that a template supports.

    Every template takes floats over two axes. A `general` one also takes bytes, and three axes.
    """
    step, result = task.steps[number], task.tensors[len(task.inputs) + number]
    if step.operator != "conv" or result.rank not in ((4, 5) if general else (4,)) or not is_tiled(task, step, general):
        return None
    (data, weights), given = step.inputs[:2], step.attributes
    source, weight = task.tensors[data], task.tensors[weights]
    if 0 in source.shape + weight.shape or data == weights:
        return None
    sizes = (tensor.shape[2:] for tensor in (source, result, weight))
    pads = given["pads"][: result.rank - 2], given["pads"][result.rank - 2 :]
    *planes, rows, columns = map(Axis, *sizes, given["strides"], given["dilations"], *pads)
    images, channels = source.shape[:2]
    return Convolution(data, weights, images, channels, weight.shape[0], given["groups"], rows, columns, *planes)


def accepted_convolution(task: Task, number: int = 0) -> Convolution:
    """Return the geometry of a task that a template has accepted. Raises Undecided if the weights' shape varies."""
    conv = convolution_at(task, number, general=True)
    assert conv
    for extent in task.tensors[conv.weight].shape:
        if varies(extent):
            raise Undecided(Index.of(extent))
    return conv


def sole_convolution(task: Task, general: bool = False) -> Convolution | None:
    """Return the geometry of a task that is one convolution and its epilogue, or None for any other task."""
    return convolution_at(task, 0, general) if all(step.kind == "elementwise" for step in task.steps[1:]) else None


@lru_cache(maxsize=1024)
def _offered(shape: Shape, channels_per_group: int, plain: bool, dtype: DType, target: Target) -> list[Layout]:
    last = canonical(CHANNELS_LAST, shape)
    blocked = filter(block_width, common_layouts(shape))
    offered = [layout for layout in blocked if channels_per_group % block_width(layout) == 0]
    # Sixteen bytes are no cache line, so they gain nothing from a block.
    every = dict.fromkeys([last, *offered * (dtype.bytes == 4), *([PLAIN] if plain else [])])
    return with_storage(list(every), target.storage(dtype.name))


def choose_layouts(
    choose: Choose, task: Task, target: Target, first: Convolution, last: Convolution, writes_plain: bool = False
) -> tuple[Layout, ...]:
    """Choose the layouts of a task that starts with convolution `first` and ends with `last`, which may be the same."""
    channels, filters = (
        count if conv.is_depthwise else count // conv.groups
        for conv, count in ((first, first.channels), (last, last.filters))
    )
    plain = first.may_read_plain
    source = choose(
        "input_layout", _offered(first.source_shape, channels, plain, task.tensors[first.source].dtype, target)
    )
    result = choose("output_layout", _offered(last.result_shape, filters, writes_plain, task.output.dtype, target))
    return layouts_like_result(task, result, {first.weight: PLAIN, first.source: source})


def traffic_bytes(task: Task, layouts: Layouts, first: Convolution, last: Convolution, tail: Tail) -> int:
    """Return the bytes of the first convolution's source, and of the last one's result and residuals."""
    source, result = (element_size(task.tensors[number].dtype, layouts[number]) for number in (first.source, -1))
    return first.source_bytes * source // 4 + last.result_bytes * result // 4 * (1 + tail.streams)
