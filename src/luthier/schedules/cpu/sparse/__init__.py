"""Convolutions and matrix products that skip the zeros which a ReLU has left in their input.

An item gathers its block's windows into scratch, unless the thread's last item had the same block. Each run of a
panel's weights then stays in L1 while the rows pass, one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from luthier.graph.operands import Operand
from luthier.graph.sparsity import DENSITY, FEWEST_COLUMNS
from luthier.graph.tasks import Task
from luthier.ir.extents import Undecided, most, varies
from luthier.ir.index import Index, Indices, unflatten
from luthier.ir.types import FLOAT32
from luthier.schedules.convolution import accepted_convolution, choose_layouts, sole_convolution
from luthier.schedules.cpu.panel_tiles import Item, Part
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.products import Extents, Product
from luthier.schedules.cpu.sparse.tiles import L1_FILL_BYTES, Runs, is_proven, run_cycles, runs_of, sparse_tiles
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import Work, cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import choose_plain_layouts
from luthier.schedules.matmul import accepted_matmul, matmul_of
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, counts_up_to
from luthier.target.hardware import Target

_FEWEST_ROWS = 16
_MOST_GATHERED = 1 << 19  # elements in a thread's scratch
_ROWS_PER_FETCH = 24  # in a block, below which the next run's weights arrive late


@dataclass(frozen=True)
class _Matrices:
    """A convolution or a matmul, as rows of `taps` times `channels` terms against `columns` of weights."""

    rows: int
    taps: int
    channels: int
    columns: int
    source: Callable[[Index, Index, Index], Indices]  # the indices of a row's tap and channels
    inside: Callable[[Index, Index], Indices]  # the conditions for a row's tap to lie in the source
    weight: Callable[[Index, Index, Index], Indices]  # of a tap, a channel and columns
    result: Callable[[Index, Index], Indices]  # of a row and columns

    @property
    def extents(self) -> Extents:
        return Extents(1, 1, self.rows, self.columns, self.taps * self.channels)


def _convolution(task: Task) -> _Matrices:
    conv = accepted_convolution(task)
    pixels = (*conv.lines, conv.columns.result)

    def source(row: Index, tap: Index, channels: Index) -> Indices:
        image, *place = unflatten(row, pixels)
        return (
            image,
            channels,
            *(axis.at(*at) for axis, *at in zip(conv.axes, place, unflatten(tap, conv.window), strict=True)),
        )

    def inside(row: Index, tap: Index) -> Indices:
        places = zip(conv.axes, source(row, tap, Index.of(0))[2:], strict=True)
        return tuple(condition for axis, place in places if any(axis.margin) for condition in axis.inside(place))

    def weight(tap: Index, channel: Index, filters: Index) -> Indices:
        return filters, channel, *unflatten(tap, conv.window)

    def result(row: Index, filters: Index) -> Indices:
        image, *place = unflatten(row, pixels)
        return image, filters, *place

    return _Matrices(prod(pixels), conv.taps, conv.channels, conv.filters, source, inside, weight, result)


def _matmul(task: Task) -> _Matrices:
    matmul = accepted_matmul(task)
    ones = (Index.of(0),) * len(matmul.right_batch_shape)
    if varies(matmul.depth, matmul.columns):
        raise Undecided(Index.of(matmul.depth + matmul.columns))
    source_rows = task.inputs[matmul.left].shape[:-1]
    return _Matrices(
        matmul.rows,
        1,
        matmul.depth,
        matmul.columns,
        lambda row, _, terms: (*unflatten(row, source_rows), terms),
        lambda *_: (),
        lambda _, term, columns: (*ones, *matmul.in_right(term, columns)),
        lambda row, columns: (*unflatten(row, matmul.row_shape), columns),
    )


def _matrices(task: Task) -> _Matrices:
    return _convolution(task) if task.steps[0].operator == "conv" else _matmul(task)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    conv, matrices = sole_convolution(task, general=True), _matrices(task)
    layouts = choose_layouts(choose, task, target, conv, conv) if conv else choose_plain_layouts(choose, task, target)
    extents, shapes = matrices.extents, sparse_tiles(target, matrices.columns)
    tile, run = shapes[choose("tile", list(shapes))], choose("run", runs_of(matrices.channels))
    fewest = min(extents.length, ceil_divide(extents.length * extents.depth, _MOST_GATHERED))
    counts = counts_up_to(max(fewest, extents.length // _FEWEST_ROWS))
    blocks = choose("blocks", [count for count in counts if count >= fewest])
    weights, results = choose("prefetch_weights", (True, False)), choose("prefetch_results", (True, False))
    product = Product(extents, tile, 1, extents.depth // run, blocks, 1, weights, results, target.threads)
    schedule = cpu_schedule("sparse", target, layouts, [_work(task, target, product)], partial(_lower, product))
    return replace(schedule, may_be_default=is_proven(target))


def _work(task: Task, target: Target, product: Product) -> Work:
    extents, tile, tail = product.extents, product.tile, tail_of(task)
    rows, run = extents.length, extents.depth // product.parts
    work = Work(product.blocks * product.panels, prefetched=product.prefetch_weights, notes=tile.notes)
    work.cycles = rows * product.parts * run_cycles(target, tile, extents.columns, run)
    work.cycles += rows * ceil_divide(extents.columns, tile.lanes) * tail.cycles
    block_rows = rows / product.blocks
    gathered, result_bytes = 4 * rows * extents.depth, 4 * rows * extents.columns
    source_bytes = 4 * prod(task.inputs[task.steps[0].inputs[0]].shape)
    work.weight_bytes = 4 * extents.depth * product.panels * tile.width
    work.cycles += product.blocks * work.weight_bytes / L1_FILL_BYTES * max(1.0, _ROWS_PER_FETCH / block_rows)
    kept = 4 * block_rows * (extents.depth + tile.width * (2 + tail.streams))
    work.read(target, gathered * (product.panels + 1), kept + 4 * extents.depth * tile.width)
    again = work.weight_bytes * (product.blocks - 1) * (0.5 if product.prefetch_weights else 1.5)
    work.read(target, again, work.weight_bytes + kept)
    flowing = source_bytes + result_bytes * (1 + tail.streams) * (0.6 if product.prefetch_results else 1.0)
    work.read(target, flowing, (source_bytes + result_bytes) / target.threads + work.weight_bytes)
    if product.blocks < target.threads:
        work.split_by_columns(target, source_bytes, result_bytes * (1 + tail.streams))
        work.cycles += (target.threads - 1) * gathered / 16
    elif target.threads > 1:
        work.weight_bytes *= 1.5  # threads that share their weights each wait for all of them
    work.notes |= {"block_in_l2": kept / target.l2_bytes, "panel_in_l1": 4 * run * tile.width / target.l1_bytes}
    work.notes |= {"tiles_per_block": block_rows, "depth": run, "density": DENSITY}
    return work


def _lower(usual: Product, task: Task, operands: tuple[Operand, ...]) -> Kernel:
    matrices = _matrices(task)
    source, weight = (operands[number] for number in task.steps[0].inputs[:2])
    product, run = usual.resized(matrices.extents), usual.extents.depth // usual.parts
    panels = Panels.of(1, product.extents.depth, matrices.columns, product.tile)
    depth = (matrices.taps, matrices.channels)
    pack = panels.pack(depth, lambda _, at, columns: weight.load(matrices.weight(at[0], at[1], columns)))
    height = most(product.most_units)
    rows, tiles = Runs.of(panels, run, height), product.tiles(panels, Epilogue.of(task, operands))
    builder, runs = product.builder("sparse"), matrices.channels // run

    def gather(row: Index, turn: Index) -> None:
        with builder.nest("run", (matrices.taps, runs)) as (tap, number):
            slot, inside = (tap * runs + number) * height + turn, matrices.inside(row, tap)
            rows.fill(
                builder, slot, lambda within: source.load(matrices.source(row, tap, number * run + within)), inside
            )

    def compute(item: Item, part: Part, row: Index) -> None:
        turn = row - item.begin
        if tiles.prefetch_turns:
            rows.prefetch(builder, item, part, turn, tiles.prefetch_turns, tiles.fewest_turns)
        with tiles.tile(builder, item, part, turn, 1, lambda _, columns: matrices.result(row, columns)) as tile:
            rows.add(builder, tile, item, part, part.number * height + turn)

    for item in product.item(builder):
        is_new_block = builder.enters(builder.item[2], product.panels)
        with builder.when(is_new_block), builder.loop("row", item.end, item.begin) as row:
            gather(row, row - item.begin)
        for part in product.depth_parts(builder):
            with builder.loop("row", item.end, item.begin) as row:
                compute(item, part, row)
    return Kernel(operands, (builder.finish(),), (pack, rows.check_weights()))


def _applies(task: Task) -> bool:
    conv = sole_convolution(task, general=True)
    matmul = None if conv else matmul_of(task)
    if not ((conv and conv.groups == 1) or (matmul and not matmul.batch_shape)):
        return False
    source, weight = (task.inputs[number] for number in task.steps[0].inputs[:2])
    if not (source.dtype == weight.dtype == FLOAT32 and weight.constant):
        return False
    matrices = _matrices(task)
    return matrices.rows >= _FEWEST_ROWS and matrices.columns >= FEWEST_COLUMNS and bool(runs_of(matrices.channels))


def has_zeros_to_skip(task: Task) -> bool:
    return bool(task.inputs) and task.is_rectified(0)


SPACE = Space("sparse", 1, _applies, _make)
