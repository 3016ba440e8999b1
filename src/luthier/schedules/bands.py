"""A depthwise convolution with the dense ones around it, a row at a time, with all between them kept in L2."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from luthier.graph.layouts import CHANNELS_LAST, View
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.index import Index, IndexLike, greatest, least
from luthier.ir.loops import Buffer, Function
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import Convolution, choose_layouts, convolution_at
from luthier.schedules.depthwise import DepthwiseRow, choose_pixels, pack_windows, row_cycles
from luthier.schedules.direct import DirectTiles, along, pack_filters
from luthier.schedules.epilogue import Epilogue, Tail, input_bindings, tail_of
from luthier.schedules.estimate import Work, features, product_cycles, total_seconds
from luthier.schedules.kernel import Kernel
from luthier.schedules.products import Item, Part
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, pieces
from luthier.schedules.tiles import TileShape, choose_tile
from luthier.target.hardware import Target


@dataclass(frozen=True)
class _Layer:
    conv: Convolution
    tail: Tail


@dataclass(frozen=True)
class _Chain:
    expand: _Layer | None
    depthwise: _Layer
    project: _Layer | None

    @property
    def layers(self) -> list[_Layer]:
        return [layer for layer in (self.expand, self.depthwise, self.project) if layer]


@lru_cache(maxsize=1024)
def _chain(task: Task) -> _Chain | None:
    """Only fusion's blocks hold several convolutions, and it has checked their kinds."""
    starts = [number for number, step in enumerate(task.steps) if step.operator == "conv"]
    layers: list[_Layer] = []
    for first, following in zip(starts, [*starts[1:], len(task.steps)], strict=False):
        conv = convolution_at(task, first)
        if conv is None:
            return None
        layers.append(_Layer(conv, tail_of(task, first, following - 1)))
    if len(layers) < 2:
        return None
    expand = None if layers[0].conv.is_depthwise else layers.pop(0)
    return _Chain(expand, layers[0], layers[1] if len(layers) > 1 else None)


@dataclass(frozen=True)
class _Rows(Operand):
    """The last few rows of a tensor, in scratch."""

    def address(self, indices: Sequence[IndexLike]) -> Index:
        return self.view.address((0, indices[1], indices[2] % self.view.shape[2], indices[3]))

    @staticmethod
    def of(channels: int, rows: int, width: int) -> "_Rows":
        view = View.dense((1, channels, rows, width), CHANNELS_LAST)
        return _Rows(Buffer("rows", FLOAT32, view.span, "scratch"), view)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    chain = _chain(task)
    assert chain
    first, middle, last = chain.layers[0].conv, chain.depthwise.conv, chain.layers[-1].conv
    layouts = choose_layouts(choose, task, first, last)
    tiles = {
        layer: choose_tile(choose, target, layer.conv.columns.result, layer.conv.filters, name)
        for name, layer in (("expand_tile", chain.expand), ("project_tile", chain.project))
        if layer
    }
    pixels = choose_pixels(choose, target, middle)
    unroll = choose("unroll", (2, 4))

    down, work = middle.rows, Work(middle.images * middle.rows.result)
    window = (down.taps - 1) * down.dilation + 1
    work.cycles = middle.images * down.result * row_cycles(target, middle, pixels, chain.depthwise.tail)
    for layer, tile in tiles.items():
        conv = layer.conv
        rows = conv.rows.result + (layer is chain.expand) * (target.threads - 1) * max(0, window - down.stride)
        whole, rest = divmod(conv.filters, tile.width)
        for count, vectors in ((whole, tile.vectors), (rest > 0, ceil_divide(rest, tile.lanes))):
            row = product_cycles(
                target, conv.columns.result, tile.rows, vectors, conv.taps * conv.channels, unroll, layer.tail.cycles
            )
            work.cycles += conv.images * rows * count * row
        work.weight_bytes += 4 * conv.taps * conv.channels * conv.filters * (1.5 if target.threads > 1 else 1)
    kept = 4 * middle.channels * (window * middle.columns.source + middle.columns.result) + work.weight_bytes
    work.read(target, middle.source_bytes * window + 2 * middle.result_bytes + work.weight_bytes * down.result, kept)
    traffic = first.source_bytes + last.result_bytes * (1 + chain.layers[-1].tail.streams)
    work.read(target, traffic, traffic / target.threads + kept)
    work.notes = {"block_in_l2": kept / target.l2_bytes, "tile_rows": pixels}

    def lower(operands: tuple[Operand, ...]) -> Kernel:
        return _lower(task, chain, operands, tiles, pixels, unroll, target.lanes(4))

    return Schedule("bands", layouts, total_seconds(target, work), lower, features(target, work))


def _lower(
    task: Task,
    chain: _Chain,
    operands: tuple[Operand, ...],
    tiles: dict[_Layer, TileShape],
    pixels: int,
    unroll: int,
    lanes: int,
) -> Kernel:
    middle, bindings = chain.depthwise.conv, input_bindings(task, operands)
    down = middle.rows
    window = (down.taps - 1) * down.dilation + 1
    entering = _Rows.of(middle.channels, window, middle.columns.source) if chain.expand else operands[middle.source]
    leaving = _Rows.of(middle.channels, 1, middle.columns.result) if chain.project else operands[-1]
    packs: list[Function] = []

    def dense(layer: _Layer, source: Operand, result: Operand) -> DirectTiles:
        panels, pack = pack_filters(layer.conv, operands[layer.conv.weight], tiles[layer])
        packs.append(pack)
        return DirectTiles(layer.conv, source, panels, unroll, Epilogue(layer.tail, bindings, result))

    builder = Builder("bands", middle.images, down.result)
    image, y = builder.item
    if chain.expand:
        # A thread that has just done the row above needs only what the stride adds, and any other a whole window.
        gap = builder.done - (image * down.result + y)
        follows = least(y, greatest(1 - greatest(gap, -gap), 0))
        top = down.at(y, 0)
        fresh = top + follows * max(0, window - down.stride)
        with builder.loop("row", least(top + window, down.source), greatest(fresh, 0)) as row:
            _dense_row(builder, dense(chain.expand, operands[chain.expand.conv.source], entering), image, row)
    panels, pack = pack_windows(middle, operands[middle.weight], lanes)
    packs.append(pack)
    rows = DepthwiseRow(middle, entering.load, panels, pixels, Epilogue(chain.depthwise.tail, bindings, leaving))
    rows.compute(builder, image, y, Index.of(0), middle.channels)
    if chain.project:
        _dense_row(builder, dense(chain.project, leaving, operands[-1]), image, y)
    return Kernel(operands, (builder.finish(),), tuple(packs))


def _dense_row(builder: Builder, tiles: DirectTiles, image: Index, y: Index) -> None:
    shape, zero, padded = tiles.panels.shape, Index.of(0), tiles.conv.is_padded_in(tiles.source.view)
    for first, columns in pieces(builder, tiles.conv.filters, shape.width):
        item = Item(zero, first // shape.width, first, columns, zero, zero)
        for _, start, needed in tiles.conv.columns.tiles(builder, shape.rows, padded):
            tiles.compute(builder, item, Part.whole(shape), zero, along(start, image, y), needed)


SPACE = Space("bands", 1, lambda task: _chain(task) is not None, _make)
