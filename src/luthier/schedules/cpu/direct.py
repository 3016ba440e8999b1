"""Direct convolution: tiles of pixels against panels of filters, with the whole sum in registers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod

from luthier.graph.layouts import CHANNELS_LAST, PLAIN, Layout, arrangement_of, block_width, canonical
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, IndexValue, Reinterpret, cast, guarded
from luthier.ir.extents import fewest
from luthier.ir.index import Index, Indices, flatten, greatest, least, unflatten
from luthier.ir.loops import Function
from luthier.ir.types import BY_NAME
from luthier.schedules.convolution import (
    Axis,
    Convolution,
    Needed,
    accepted_convolution,
    choose_layouts,
    sole_convolution,
)
from luthier.schedules.cpu.panel_tiles import Item, Lefts, PanelTiles, Part
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.products import Extents, Product, choose_product
from luthier.schedules.cpu.tiles import Tile, TileShape
from luthier.schedules.cpu.windows import Windows
from luthier.schedules.dots import element_size
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Halos, Schedule, Space
from luthier.schedules.splitting import equal_runs, overlapping_tiles
from luthier.schedules.weights import as_packed
from luthier.target.hardware import Target

Pixel = Callable[[Index], Indices]  # maps a tile's row to its image, and its place on each axis
# In a line of so many tiles, computing a few pixels twice costs little. Code for each smaller tile is slow to build.
_FEWEST_OVERLAPPING = 64
_MOST_SHARING = 7  # taps of a row, which are unrolled


def _extents(windows: Windows, layout: Layout, spanning: bool, result_size: int) -> Extents:
    """Return the convolution as a matrix product. `spanning` lets a tile cross rows, and needs a padded source."""
    conv = windows.conv
    lines, length = prod(conv.lines), conv.columns.result
    shape = (1, lines * length) if spanning else (lines, length)
    filters, depth = conv.filters // conv.groups, conv.taps * windows.steps
    pixel = 1 if arrangement_of(layout) == PLAIN else windows.dot.steps(block_width(layout) or conv.channels)
    return Extents(
        conv.groups, *shape, filters, depth, conv.taps, pixel * conv.columns.stride, windows.dot, result_size
    )


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv = accepted_convolution(task)
    layouts = choose_layouts(choose, task, target, conv, conv)
    windows = Windows.of(choose, task, target, conv, layouts[conv.source])
    halo = bool(windows.halo) and choose("halo", (True,) if windows.along_rows else (False, True))
    dense = all(axis.taps == axis.stride == 1 for axis in conv.axes)
    spanning = (halo or not windows.halo) and (dense or choose("spanning", (False, True)))
    result_size = element_size(task.output.dtype, layouts[-1])
    extents = _extents(windows, layouts[conv.source], spanning, result_size)
    product = choose_product(choose, target, extents, in_parts=not windows.along_rows)

    source_bytes = conv.source_bytes * windows.dot.size // 4
    skipped = prod(axis.stride for axis in conv.outer) if conv.taps == 1 else 1
    work = product.work(target, tail_of(task), source_bytes // skipped)
    # A word that is not one run of memory is put together from its elements.
    is_channels_last = canonical(CHANNELS_LAST, conv.source_shape) == arrangement_of(layouts[conv.source])
    run = windows.row_terms if windows.along_rows else conv.group_channels if is_channels_last else 1
    work.cycles *= 1 if run >= windows.dot.group else 2
    if conv.halo and not halo:
        for axis in conv.axes:
            work.cycles *= max(0.5, 1 - 0.7 * sum(axis.margin) / axis.result / axis.taps)
    # Zeroing a halo, and the divisions that find where each pixel of a spanning tile lies.
    work.cycles += halo * (2000 + source_bytes / min(conv.source_shape[2:]) / 4)
    work.cycles *= 1 + (spanning and not dense) * 12 / product.extents.depth
    work.cycles *= 1.005 if any(map(block_width, layouts)) else 1

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        source = operands[conv.source]
        cut = replace(windows, whole=accepted_convolution(task)).fitted(source.view)
        fitted, spans = product, spanning
        if cut.along_rows != windows.along_rows or (spanning and not cut.whole.is_padded_in(source.view)):
            spans, usual = False, _extents(replace(cut, whole=conv), source.view.layout, False, result_size)
            fitted = replace(product, extents=usual, blocks=min(product.blocks, usual.lines))
        extents = _extents(cut, source.view.layout, spans, result_size)
        if fitted.extents.lines == 1:  # its blocks are parts of a line, so at other sizes each line is a product
            extents = replace(extents, batches=extents.batches * extents.lines, lines=1)
        fitted = fitted.resized(extents)
        panels, pack = pack_filters(cut, operands[conv.weight], product.tile, product.parts)
        tiles = DirectTiles(cut, source, fitted.tiles(panels, Epilogue.of(task, operands)))
        return Kernel.packing(operands, pack, _convolve(tiles, fitted), task.inputs[conv.weight].constant)

    def halos(task: Task) -> Halos:
        return windows.halos(task) if halo or not windows.halo else {}

    schedule = cpu_schedule(f"direct{windows.dot.suffix}", target, layouts, [work], lower, halos(task))
    return replace(schedule, ranged_halos=halos)


def pack_filters(windows: Windows, weight: Operand, shape: TileShape, parts: int = 1) -> tuple[Panels, Function]:
    conv = windows.conv
    channels, filters = windows.steps, conv.filters // conv.groups
    panels = Panels.of(conv.groups, conv.taps * channels, filters, shape)
    weight, zero = as_packed(weight, bool(shape.dot.narrow))

    def element(group: Index, at: Indices, columns: Index) -> Expr:
        part, *y, x, channel = at
        return windows.right(weight, group * filters + columns, part * (channels // parts) + channel, tuple(y), x)

    depth = (parts, *conv.window, channels // parts)
    return panels, panels.pack(depth, element, zero)


@dataclass(frozen=True)
class DirectTiles:
    windows: Windows
    source: Operand
    tiles: PanelTiles

    @property
    def conv(self) -> Convolution:
        return self.windows.conv

    def compute(self, builder: Builder, item: Item, part: Part, turn: Index, pixel: Pixel, needed: Needed) -> None:
        """Emit one tile."""
        conv, view = self.conv, self.source.view
        pixels = [pixel(Index.of(row)) for row in range(len(needed[0]))]

        def place(row: Index, columns: Index) -> Indices:
            image, *within = pixel(row)
            return image, item.batch * self.tiles.panels.columns + columns, *within

        def lefts(
            down: Indices, across: Index, wanted: Sequence[bool], is_edge: bool, step: Index
        ) -> list[Expr | None]:
            def left(number: int) -> Expr:
                image, *row, column = pixels[number]
                y, x = conv.source_row(row, down), conv.columns.at(column, across)
                load = partial(self.windows.left, self.source, image, item.batch, step, y, across)
                return load_at_edge(conv.columns, load, x, number, len(pixels)) if is_edge else load(x)

            return [left(number) if has_tap else None for number, has_tap in enumerate(wanted)]

        (_, *row, start), padded = pixels[0], conv.is_padded_in(view)
        with self.tiles.tile(builder, item, part, turn, len(pixels), place) as tile:

            def rows() -> Iterator[Indices]:
                terms = conv.columns.taps * self.windows.steps // part.count
                with conv.window_rows(builder, row, padded) as down, tile.run(terms):
                    yield down

            if self._shares_pixels:
                for down in rows():
                    taps = [(Index.of(tap), wanted) for tap, wanted in enumerate(needed) if any(wanted)]
                    places = [
                        (flatten((*down, tap), conv.window), partial(lefts, down, tap, own, False)) for tap, own in taps
                    ]
                    self._add_row(builder, tile, item, places)
                return
            for down, across, wanted, is_edge in window_taps(builder, conv.columns, padded, rows, start, needed):
                values, tap = partial(lefts, down, across, wanted, is_edge), flatten((*down, across), conv.window)
                self.tiles.add(builder, tile, item, part, turn, values, (tap, conv.taps), block_width(view.layout))

    @property
    def _shares_pixels(self) -> bool:
        """Whether the taps of a row go together, so that they take a plain source's pixels from the same vectors."""
        shape, across, layout = self.tiles.panels.shape, self.windows.whole.columns, self.source.view.layout
        is_plain = arrangement_of(layout) == PLAIN and self.conv.may_read_plain and self.conv.channels > 1
        is_near = across.stride <= 2 and across.dilation == 1 and across.taps <= _MOST_SHARING and not across.varies
        is_by_lane = shape.by_lane and not shape.dot.matrix and self.tiles.wide is None
        return is_plain and is_near and is_by_lane and self.conv.columns.taps > 1

    def _add_row(self, builder: Builder, tile: Tile, item: Item, taps: Sequence[tuple[Index, Lefts]]) -> None:
        """Add a row of the window, a channel at a time."""
        panels, channels = self.tiles.panels, self.windows.steps
        weights = partial(panels.vectors, item.batch, item.panel, count=len(tile.columns))
        with builder.loop("channel", channels) as step:
            tile.add_steps(panels.shape, [(lefts(step), weights(tap * channels + step)) for tap, lefts in taps])


def window_taps(
    builder: Builder, axis: Axis, padded: bool, rows: Callable[[], Iterator[Indices]], start: Index, needed: Needed
) -> Iterator[tuple[Indices, Index, Sequence[bool], bool]]:
    """Loop over a window, yielding the row, the tap, the pixels that use it, and whether they need guards."""
    if axis.is_long:
        for down in rows():
            for tap, _, is_edge in axis.tap_loops(builder, start, len(needed[0]), padded):
                yield down, tap, needed[0], is_edge
    elif axis.varies and any(axis.margin) and not padded:
        common = axis.taps_inside(start)[0]
        count = greatest(axis.taps_inside(start + len(needed[0]) - 1)[1] - common, 0)
        for down in rows():
            with builder.loop("across", count) as number:
                yield down, common + number, needed[0], False
        # Edges come apart, so that tiles without any spill nothing for them. An empty row has nothing to mask.
        with builder.when(axis.taps - 1 - count, axis.source - 1):
            for down in rows():
                with builder.loop("edge", axis.taps - count) as number:
                    yield down, (common + count + number) % axis.taps, needed[0], True
    else:
        for down in rows():
            for tap, first in equal_runs(builder, axis.taps, lambda tap: tuple(needed[tap])):
                if any(needed[first]):
                    yield down, tap, needed[first], False


def load_at_edge(axis: Axis, load: Callable[[Index], Expr], x: Index, pixel: int, pixels: int) -> Expr:
    """Return `load(x)` for one of a tile's pixels, or 0 if that lies outside the source."""
    guards = axis.guards(x, pixel * axis.stride, (pixels - 1 - pixel) * axis.stride)
    if not guards:
        return load(x)
    if axis.is_long:
        return guarded(guards, load(x), 0)
    return _masked(guards, load(greatest(least(x, axis.source - 1), 0)))


def _masked(conditions: Indices, value: Expr) -> Expr:
    """Return the value, or 0 where a condition is negative.

    An integer product stays in general registers. A branch, or a mask in a vector register, makes LLVM spill the tile.
    """
    bits = BY_NAME[f"uint{8 * value.dtype.bytes}"]
    holds = IndexValue(1 + greatest(reduce(least, conditions, Index.of(0)), -1))
    return Reinterpret(Reinterpret(value, bits) * cast(holds, bits), value.dtype)


def along(start: Index, line: Indices) -> Pixel:
    """Return the map from a tile's row to its pixel, for a tile within one row of the image."""
    return lambda row: (*line, start + row)


def _convolve(tiles: DirectTiles, product: Product) -> Function:
    conv, builder, extents = tiles.conv, product.builder("direct"), product.extents
    padded, most, band = conv.is_padded_in(tiles.source.view), product.tile.rows, product.tile.dot.band

    def spanning(start: Index) -> Pixel:
        return lambda row: unflatten(start + row, (*conv.lines, conv.columns.result))

    is_long = product.usual is not None and product.usual.extents.length >= _FEWEST_OVERLAPPING * most
    overlaps = is_long and prod(conv.lines) == 1 and conv.columns.varies and fewest(extents.length) >= most

    def block(item: Item, own_line: Index) -> Iterator[tuple[Index, Pixel, Needed]]:
        """Yield each tile's number within the block, its pixels and the taps that they need."""
        if overlaps:
            for number, start, size in overlapping_tiles(builder, extents.length, most, item.begin, item.end):
                yield number - item.begin, along(start, unflatten(0, conv.lines)), [[True] * size] * conv.columns.taps
        elif extents.lines == 1 and padded and extents.batches == conv.groups:
            for number, start, size in product.row_tiles(builder, item):
                yield number - item.begin, spanning(start), [[True] * size] * conv.columns.taps
        elif extents.lines == 1:
            for number, start, needed in conv.columns.tiles(builder, most, padded, item.begin, item.end, band=band):
                yield number - item.begin, along(start, unflatten(own_line, conv.lines)), needed
        else:
            with builder.loop("line", item.end, item.begin) as line:
                for number, start, needed in conv.columns.tiles(builder, most, padded, band=band):
                    turn = (line - item.begin) * product.tiles_per_line + number
                    yield turn, along(start, unflatten(line, conv.lines)), needed

    for item in product.item(builder):
        line, group = unflatten(item.batch, (extents.batches // conv.groups, conv.groups))
        for part in product.depth_parts(builder):
            ready = replace(tiles, tiles=tiles.tiles.for_part(builder, replace(item, batch=group), part))
            for turn, pixel, needed in block(item, line):
                ready.compute(builder, replace(item, batch=group), part, turn, pixel, needed)
    return builder.finish()


def _applies(task: Task) -> bool:
    conv = sole_convolution(task, general=True)
    return conv is not None and not conv.is_depthwise


SPACE = Space("direct", 1, _applies, _make)
