"""Fuses a depthwise convolution with the pointwise ones around it, row by row, so that intermediates stay in L2."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from luthier.graph.layouts import CHANNELS_LAST, View, storage_of, stored_as
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.index import Index, IndexLike, greatest, least
from luthier.ir.loops import Buffer, Function
from luthier.ir.types import DType
from luthier.schedules.convolution import Convolution, choose_layouts, convolution_at, convolution_to_lower
from luthier.schedules.cpu import depthwise
from luthier.schedules.cpu.direct import DirectTiles, along, pack_filters
from luthier.schedules.cpu.panel_tiles import Item, PanelTiles, Part
from luthier.schedules.cpu.tiles import TileShape, choose_tile
from luthier.schedules.cpu.windows import Windows
from luthier.schedules.dots import FLOATS, HALVES
from luthier.schedules.epilogue import Epilogue, Tail, input_bindings, tail_of
from luthier.schedules.estimate import Work, cpu_schedule, product_cycles
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Halos, Schedule, Space
from luthier.schedules.splitting import ceil_divide, pieces
from luthier.target.hardware import Target


@dataclass(frozen=True)
class _Layer:
    step: int  # the convolution's number in the task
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
    """Return the layers of a fused block, or None. Fusion has already checked the kinds of its convolutions."""
    starts = [number for number, step in enumerate(task.steps) if step.operator == "conv"]
    layers: list[_Layer] = []
    for first, following in zip(starts, [*starts[1:], len(task.steps)], strict=False):
        conv = convolution_at(task, first, general=True)
        if conv is None or (conv.is_depthwise and not depthwise.is_exact_in_floats(task, conv)):
            return None
        layers.append(_Layer(first, conv, tail_of(task, first, following - 1)))
    if len(layers) < 2:
        return None
    expand = None if layers[0].conv.is_depthwise else layers.pop(0)
    return _Chain(expand, layers[0], layers[1] if len(layers) > 1 else None)


@dataclass(frozen=True)
class _Ring(Operand):
    """A ring buffer in scratch that holds the last few rows of a tensor."""

    def address(self, indices: Sequence[IndexLike]) -> Index:
        return self.view.address((0, indices[1], indices[2] % self.view.shape[2], indices[3]))


def _ring(channels: int, rows: int, width: int, dtype: DType, storage: str) -> _Ring:
    view = View.dense((1, channels, rows, width), stored_as(CHANNELS_LAST, storage if dtype.is_float else ""))
    return _Ring(Buffer("rows", view.element(dtype), view.span, "scratch"), view)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    chain = _chain(task)
    assert chain
    first, middle, last = chain.layers[0].conv, chain.depthwise.conv, chain.layers[-1].conv
    layouts = choose_layouts(choose, task, target, first, last)
    # The projection's source is our own, so it is as narrow as the block's.
    narrow = stored_as(CHANNELS_LAST, storage_of(layouts[first.source]))
    dense = (("expand_tile", chain.expand, layouts[first.source]), ("project_tile", chain.project, narrow))
    windows = {layer: Windows.of(task, target, layer.conv, layout) for _, layer, layout in dense if layer}
    tiles = {
        layer: choose_tile(choose, target, layer.conv.columns.result, layer.conv.filters, name, dot=windows[layer].dot)
        for name, layer, _ in dense
        if layer
    }
    channels = depthwise.window_shape(target, middle, task.tensors[middle.source].dtype, narrow)
    pixels = depthwise.choose_pixels(choose, target, middle, channels)
    dot = next(iter(tiles.values())).dot
    # By lane, an iteration should use up a vector of left values.
    unroll = choose(
        "unroll", (target.lanes(dot.packed.bytes),) if target.has_lane_products and dot != FLOATS else (2, 4)
    )

    down, work = middle.rows, Work(middle.images * middle.rows.result)
    window = (down.taps - 1) * down.dilation + 1
    work.cycles = work.items * depthwise.row_cycles(target, middle, pixels, chain.depthwise.tail, channels)
    for layer, tile in tiles.items():
        conv = windows[layer].conv
        steps = conv.taps * windows[layer].steps
        depth, finish = steps * tile.dot.cost(steps), layer.tail.cycles * (tile.lanes // target.lanes(4))
        rows = conv.rows.result + (layer is chain.expand) * (target.threads - 1) * max(0, window - down.stride)
        whole, rest = divmod(conv.filters, tile.width)
        for count, vectors in ((whole, tile.vectors), (rest > 0, ceil_divide(rest, tile.lanes))):
            row = product_cycles(target, conv.columns.result, tile.rows, vectors, depth, unroll, finish)
            row += ceil_divide(conv.columns.result, tile.rows) * steps * vectors * tile.dot.widening_cost(target) / 2
            work.cycles += conv.images * rows * count * row
        work.weight_bytes += tile.dot.stored.bytes * steps * conv.filters * (1.5 if target.threads > 1 else 1)
    kept = 4 * middle.channels * (window * middle.columns.source + middle.columns.result) + work.weight_bytes
    work.read(target, middle.source_bytes * window + 2 * middle.result_bytes + work.weight_bytes * down.result, kept)
    traffic = depthwise.traffic_bytes(task, layouts, first, last, chain.layers[-1].tail)
    work.read(target, traffic, traffic / target.threads + kept)
    work.notes = {"block_in_l2": kept / target.l2_bytes, "tile_rows": pixels}
    products = {layer.step: (windows[layer], tile) for layer, tile in tiles.items()}
    lower = partial(_lower, products, pixels, unroll, channels)
    stem = windows.get(chain.layers[0])

    def halos(task: Task) -> Halos:
        return stem.halos(task) if stem and stem.along_rows else {}

    return replace(cpu_schedule(f"bands{dot.suffix}", target, layouts, [work], lower, halos(task)), ranged_halos=halos)


def _lower(
    products: dict[int, tuple[Windows, TileShape]],  # of the layers that are not depthwise, by their steps
    pixels: int,
    unroll: int,
    channels: TileShape,
    task: Task,
    operands: tuple[Operand, ...],
) -> Kernel:
    chain = _chain(task)
    assert chain
    middle, bindings = convolution_to_lower(task, chain.depthwise.step), input_bindings(task, operands)
    down = middle.rows
    window = (down.taps - 1) * down.dilation + 1
    dtype, storage = task.tensors[middle.source].dtype, storage_of(operands[chain.layers[0].conv.source].view.layout)
    ring = _ring(middle.channels, window, middle.columns.source, dtype, storage if channels.dot == HALVES else "")
    entering = ring if chain.expand else operands[middle.source]
    leaving = operands[-1]
    if chain.project:
        leaving = _ring(middle.channels, 1, middle.columns.result, chain.depthwise.tail.result.dtype, storage)
    packs: list[Function] = []
    builder = Builder("bands", middle.images, down.result)
    image, y = builder.item

    def dense_row(layer: _Layer, source: Operand, result: Operand, y: Index) -> None:
        (usual, shape), zero = products[layer.step], Index.of(0)
        cut = replace(usual, whole=convolution_to_lower(task, layer.step)).fitted(source.view)
        panels, pack = pack_filters(cut, operands[layer.conv.weight], shape)
        packs.append(pack)
        direct = DirectTiles(cut, source, PanelTiles(panels, Epilogue(layer.tail, bindings, result), unroll))
        for first, columns in pieces(builder, cut.conv.filters, shape.width):
            item = Item(zero, first // shape.width, first, columns, zero, zero)
            for _, start, needed in cut.conv.columns.tiles(builder, shape.rows, cut.conv.is_padded_in(source.view)):
                direct.compute(builder, item, Part.whole(shape), zero, along(start, (image, y)), needed)

    if chain.expand:
        # A thread that has just done the row above needs only what the stride adds, and any other a whole window.
        gap = builder.done - (image * down.result + y)
        follows = least(y, greatest(1 - greatest(gap, -gap), 0))
        top = down.at(y, 0)
        fresh = top + follows * max(0, window - down.stride)
        with builder.loop("row", least(top + window, down.source), greatest(fresh, 0)) as row:
            dense_row(chain.expand, operands[chain.expand.conv.source], entering, row)
    panels, pack = depthwise.pack_windows(middle, operands[middle.weight], channels)
    packs.append(pack)
    epilogue = Epilogue(chain.depthwise.tail, bindings, leaving)
    rows = depthwise.DepthwiseRow(middle, entering.load, panels, pixels, epilogue)
    rows.compute(builder, (image, y), Index.of(0), middle.channels)
    if chain.project:
        dense_row(chain.project, leaving, operands[-1], y)
    return Kernel(operands, (builder.finish(),), tuple(packs))


SPACE = Space("bands", 1, lambda task: _chain(task) is not None, _make)
