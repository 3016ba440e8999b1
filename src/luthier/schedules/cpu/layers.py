"""The layers of a chain, and for each kind of layer a way to compute one row of its result."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Protocol

from luthier.graph.layouts import Layout
from luthier.graph.operands import Operand
from luthier.graph.sparsity import FEWEST_COLUMNS
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.extents import most
from luthier.ir.index import Index, Indices
from luthier.ir.loops import Buffer, Function
from luthier.ir.tensors import combined, identity, stages
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import Axis, Convolution, accepted_convolution, convolution_at
from luthier.schedules.cpu import depthwise
from luthier.schedules.cpu.direct import DirectTiles, along, pack_filters
from luthier.schedules.cpu.panel_tiles import Item, PanelTiles, Part
from luthier.schedules.cpu.sparse.tiles import L1_FILL_BYTES, Runs, run_cycles, runs_of, sparse_tiles
from luthier.schedules.cpu.tiles import TileShape, named_tile, tile_names
from luthier.schedules.cpu.windows import Windows
from luthier.schedules.dots import FLOATS, HALVES
from luthier.schedules.epilogue import Epilogue, Tail, tail_of
from luthier.schedules.estimate import product_cycles
from luthier.schedules.long_sums import LONGEST_SUM
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide, pieces, vector_loop
from luthier.target.hardware import Target

Meanwhile = Callable[[Index, int], None]  # emits a tile's share of other work, given its number and the row's count
_POOLED_PIXELS = 4  # in a tile: enough to hide the latency of a maximum


@dataclass(frozen=True)
class Layer:
    step: int  # its number in the task
    conv: Convolution  # a pool is a depthwise one whose weight is its source
    tail: Tail

    @property
    def is_pool(self) -> bool:
        return self.conv.weight == self.conv.source

    @property
    def is_dense(self) -> bool:
        return not (self.is_pool or self.conv.is_depthwise)

    def to_lower(self, task: Task) -> "Layer":
        return self if self.is_pool else replace(self, conv=accepted_convolution(task, self.step))


@lru_cache(maxsize=1024)
def layers_of(task: Task) -> tuple[Layer, ...]:
    """Return the layers of a task in which each reads the one before. There are none for any other task."""
    starts = [number for number, step in enumerate(task.steps) if step.kind != "elementwise"]
    layers = []
    for first, following in zip(starts, [*starts[1:], len(task.steps)], strict=False):
        read = _pool if task.steps[first].operator in ("max_pool", "average_pool") else _convolution
        layer = read(task, first, tail_of(task, first, following - 1)) if starts[0] == 0 < starts[-1] else None
        if layer is None or (first and layer.conv.source != len(task.inputs) + first - 1):
            return ()
        layers.append(layer)
    return tuple(layers)


def _convolution(task: Task, number: int, tail: Tail) -> Layer | None:
    conv = convolution_at(task, number, general=True)
    if conv is None or conv.planes:
        return None
    is_supported = depthwise.is_exact_in_floats(task, conv) if conv.is_depthwise else conv.groups == 1
    return Layer(number, conv, tail) if is_supported else None


def _pool(task: Task, number: int, tail: Tail) -> Layer | None:
    (data,), given = task.steps[number].inputs, task.steps[number].attributes
    source, result, pads = task.tensors[data], tail.anchor, given["pads"]
    if source.rank != 4 or source.dtype != FLOAT32 or 0 in source.shape:
        return None
    sizes = source.shape[2:], result.shape[2:], given["window"]
    rows, columns = map(Axis, *sizes, given["strides"], given["dilations"], pads[:2], pads[2:])
    images, channels = source.shape[:2]
    # An average's division joins the tail.
    reduction = [stage for stage in stages(result) if stage.reducer][-1]
    conv = Convolution(data, data, images, channels, channels, channels, rows, columns)
    return Layer(number, conv, replace(tail, anchor=reduction))


@dataclass(frozen=True)
class BoundRows:
    emit: Callable[[Builder, Index, Index, Meanwhile], None]  # one row of the result, given its image and its number
    packs: tuple[Function, ...] = ()


class Rows(Protocol):
    """A way to compute a layer one row at a time, with its knobs chosen."""

    @property
    def weight_bytes(self) -> int:
        """The bytes of the weights, if they are enough to matter."""

    @property
    def reads_halves(self) -> bool:
        """Whether it gains from a source in 16 bits."""

    def cycles(self, target: Target, layer: Layer) -> float:
        """Estimate the cycles for one row."""

    def bind(self, conv: Convolution, operands: Sequence[Operand], source: Operand, epilogue: Epilogue) -> BoundRows:
        """Return the code for these operands. `conv` may have sizes that vary."""


def choose_rows(choose: Choose, task: Task, target: Target, layer: Layer, layout: Layout) -> Rows:
    """Choose how to compute the rows of a layer whose source has this layout."""
    conv = layer.conv
    if layer.is_pool:
        return PoolRows(target.lanes(4))
    if conv.is_depthwise:
        shape = depthwise.window_shape(target, conv, task.tensors[conv.source].dtype, layout)
        return DepthwiseRows(shape, depthwise.choose_pixels(choose, target, conv, shape))
    windows, name = Windows.of(choose, task, target, conv, layout), "project_tile" if layer.step else "expand_tile"
    skips = windows.dot == FLOATS and _may_skip_zeros(task, conv)
    sparse = {f"sparse {size}": tile for size, tile in sparse_tiles(target, conv.filters).items() if skips}
    answer = choose(name, (*tile_names(target, conv.columns.result, conv.filters, False, windows.dot), *sparse))
    if answer in sparse:
        return SparseRows(windows, sparse[answer], runs_of(conv.channels)[-1])
    return DenseRows(windows, named_tile(choose, target, name, answer, windows.dot))


def _may_skip_zeros(task: Task, conv: Convolution) -> bool:
    is_wide = conv.filters >= FEWEST_COLUMNS and bool(runs_of(conv.channels))
    return is_wide and conv.taps == 1 and not conv.halo and task.is_rectified(conv.source)


@dataclass(frozen=True)
class DenseRows:
    windows: Windows
    tile: TileShape
    unroll: int = 1
    reads_halves = True

    @property
    def weight_bytes(self) -> int:
        return self.tile.dot.stored.bytes * self.windows.conv.taps * self.windows.steps * self.windows.conv.filters

    def cycles(self, target: Target, layer: Layer) -> float:
        conv, tile, cycles = self.windows.conv, self.tile, 0.0
        steps = conv.taps * self.windows.steps
        depth, finish = steps * tile.cost(steps), layer.tail.cycles * (tile.lanes // target.lanes(4))
        whole, rest = divmod(conv.filters, tile.width)
        for count, vectors in ((whole, tile.vectors), (rest > 0, ceil_divide(rest, tile.lanes))):
            widening = ceil_divide(conv.columns.result, tile.rows) * steps * vectors * tile.dot.widening_cost(target)
            sizes = conv.columns.result, tile.rows, vectors
            products = product_cycles(target, *sizes, depth, self.unroll, finish, tile.dot.matrix)
            cycles += count * (products + widening / 2)
        return cycles

    def bind(self, conv: Convolution, operands: Sequence[Operand], source: Operand, epilogue: Epilogue) -> BoundRows:
        cut, shape, zero = replace(self.windows, whole=conv).fitted(source.view), self.tile, Index.of(0)
        panels, pack = pack_filters(cut, operands[conv.weight], shape)
        direct = DirectTiles(cut, source, PanelTiles(panels, epilogue, self.unroll))

        def emit(builder: Builder, image: Index, y: Index, meanwhile: Meanwhile) -> None:
            tiles, padded = ceil_divide(conv.columns.result, shape.rows), cut.conv.is_padded_in(source.view)
            for first, columns in pieces(builder, conv.filters, shape.width):
                item = Item(zero, first // shape.width, first, columns, zero, zero)
                for n, start, needed in cut.conv.columns.tiles(builder, shape.rows, padded, band=shape.dot.band):
                    meanwhile(item.panel * tiles + n, panels.count * tiles)
                    direct.compute(builder, item, Part.whole(shape), zero, along(start, (image, y)), needed)

        return BoundRows(emit, (pack,))


@dataclass(frozen=True)
class SparseRows:
    """A pointwise layer that skips the zeros in its source."""

    windows: Windows
    tile: TileShape
    run: int
    reads_halves = False

    @property
    def weight_bytes(self) -> int:
        return 4 * self.windows.conv.channels * self.windows.conv.filters

    def cycles(self, target: Target, layer: Layer) -> float:
        conv = layer.conv
        sums = conv.channels // self.run * run_cycles(target, self.tile, conv.filters, self.run)
        finish = ceil_divide(conv.filters, self.tile.lanes) * layer.tail.cycles
        return conv.columns.result * (sums + finish) + self.weight_bytes / L1_FILL_BYTES

    def bind(self, conv: Convolution, operands: Sequence[Operand], source: Operand, epilogue: Epilogue) -> BoundRows:
        panels, pack = pack_filters(replace(self.windows, whole=conv), operands[conv.weight], self.tile)
        pixels, parts, zero = conv.columns.result, conv.channels // self.run, Index.of(0)
        runs, tiles = Runs.of(panels, self.run, most(pixels)), PanelTiles(panels, epilogue, 1)
        sums = Buffer("partial", FLOAT32, pixels * self.tile.width, "scratch")

        def emit(builder: Builder, image: Index, y: Index, meanwhile: Meanwhile) -> None:
            def load(x: Index, first: Index, terms: Index) -> Expr:
                return source.load((image, first + terms, conv.rows.at(y, 0), conv.columns.at(x, 0)))

            def place(x: Index, _: Index, filters: Index) -> Indices:
                return image, filters, y, x

            with builder.nest("run", (pixels, parts)) as (x, number):
                runs.fill(builder, number * most(pixels) + x, partial(load, x, number * self.run))
            for first, columns in pieces(builder, conv.filters, self.tile.width):
                item = Item(zero, first // self.tile.width, first, columns, zero, zero)
                with builder.nest("run", (parts, pixels)) as (number, x):
                    meanwhile((item.panel * parts + number) * pixels + x, panels.count * parts * pixels)
                    part = Part(number, parts, sums, conv.channels > LONGEST_SUM)
                    with tiles.tile(builder, item, part, x, 1, partial(place, x)) as tile:
                        runs.add(builder, tile, item, part, number * most(pixels) + x)

        return BoundRows(emit, (pack, runs.check_weights()))


@dataclass(frozen=True)
class DepthwiseRows:
    shape: TileShape
    pixels: int
    weight_bytes = 0

    @property
    def reads_halves(self) -> bool:
        return self.shape.dot == HALVES

    def cycles(self, target: Target, layer: Layer) -> float:
        return depthwise.row_cycles(target, layer.conv, self.pixels, layer.tail, self.shape)

    def bind(self, conv: Convolution, operands: Sequence[Operand], source: Operand, epilogue: Epilogue) -> BoundRows:
        panels, pack = depthwise.pack_windows(conv, operands[conv.weight], self.shape)
        row = depthwise.DepthwiseRow(conv, source.load, panels, self.pixels, epilogue)

        def emit(builder: Builder, image: Index, y: Index, _meanwhile: Meanwhile) -> None:
            # On AArch64 it is a function of its own, or the other layers' addresses would crowd out its own.
            with builder.subroutine() if self.shape.ahead else nullcontext():
                row.compute(builder, (image, y), Index.of(0), conv.channels)

        return BoundRows(emit, (pack,))


@dataclass(frozen=True)
class PoolRows:
    lanes: int
    weight_bytes = 0
    reads_halves = False

    def cycles(self, target: Target, layer: Layer) -> float:
        conv = layer.conv
        return conv.columns.result * ceil_divide(conv.channels, self.lanes) * (conv.taps + layer.tail.cycles)

    def bind(self, conv: Convolution, operands: Sequence[Operand], source: Operand, epilogue: Epilogue) -> BoundRows:
        across, reducer = conv.columns, epilogue.tail.anchor.reducer
        assert reducer

        def emit(builder: Builder, image: Index, y: Index, _meanwhile: Meanwhile) -> None:
            for _, start, needed in across.tiles(builder, _POOLED_PIXELS, padded=False):
                uses = [(tap, pixel) for tap, pixels in enumerate(needed) for pixel, used in enumerate(pixels) if used]
                for channels in vector_loop(builder, conv.channels, self.lanes):
                    totals = [builder.variable(identity(reducer, FLOAT32), channels.lanes) for _ in needed[0]]
                    with conv.window_rows(builder, (y,), padded=False) as down:
                        for tap, pixel in uses:
                            x, total = across.at(start + pixel, tap), totals[pixel]
                            with builder.when(*across.inside(x) if across.varies or across.is_long else ()):
                                value = builder.let(source.load((image, channels, *conv.source_row((y,), down), x)))
                                builder.assign(total, combined(reducer, total, value))
                    for pixel, total in enumerate(totals):
                        epilogue.store(builder, (image, channels, y, start + pixel), total)

        return BoundRows(emit)
