"""Runs a chain of convolutions and pools row by row. Each hands its rows to the next in a ring that stays in cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from luthier.graph.layouts import CHANNELS_LAST, PLAIN, View, arrangement_of, block_width, storage_of, stored_as
from luthier.graph.operands import Operand
from luthier.graph.sparsity import DENSITY
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.extents import varies
from luthier.ir.index import Index, IndexLike, Indices, greatest, least
from luthier.ir.loops import Buffer
from luthier.ir.types import DType
from luthier.schedules.convolution import Convolution, choose_layouts, traffic_bytes
from luthier.schedules.cpu.layers import DenseRows, Layer, Rows, SparseRows, choose_rows, layers_of
from luthier.schedules.cpu.sparse.tiles import is_proven
from luthier.schedules.cpu.streams import prefetch_share
from luthier.schedules.dots import FLOATS
from luthier.schedules.epilogue import Epilogue, input_bindings
from luthier.schedules.estimate import Work, cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Answer, AnswerType, Choose, Halos, Layouts, Schedule, Space
from luthier.target.hardware import Target

_MOST_RUNS = 8  # of memory in a row, for it to be prefetched


@dataclass(frozen=True)
class _Ring(Operand):
    """A ring buffer in scratch that holds the last few rows of a tensor."""

    def address(self, indices: Sequence[IndexLike]) -> Index:
        return self.view.address((0, indices[1], indices[2] % self.view.shape[2], indices[3]))


def _ring(reader: Convolution, dtype: DType, storage: str) -> _Ring:
    shape = (1, reader.channels, reader.rows.span, reader.columns.source)
    view = View.dense(shape, stored_as(CHANNELS_LAST, storage))
    return _Ring(Buffer("rows", view.element(dtype), view.span, "scratch"), view)


def _numbering(choose: Choose) -> Choose:
    """Return a `choose` that numbers the repeats of a question, so that each layer has knobs of its own."""
    asked: Counter[Answer] = Counter()

    def numbered(name: str, options: Sequence[AnswerType]) -> AnswerType:
        asked[name] += 1
        return choose(name if asked[name] == 1 else f"{name}_{asked[name]}", options)

    return numbered


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    layers, choose = layers_of(task), _numbering(choose)
    first, last = layers[0].conv, layers[-1].conv
    layouts = choose_layouts(choose, task, target, first, last)
    # The rings are in 16 bits if the chain's source is.
    is_stored = bool(storage_of(layouts[first.source]))
    storages = [target.storage(task.tensors[layer.conv.source].dtype.name) * is_stored for layer in layers[1:]]
    sources = [layouts[first.source], *(stored_as(CHANNELS_LAST, storage) for storage in storages)]
    chain = [choose_rows(choose, task, target, layer, source) for layer, source in zip(layers, sources, strict=True)]
    dot = next((rows.tile.dot for rows in chain if isinstance(rows, DenseRows)), FLOATS)
    # By lane, an iteration should use up a vector of left values.
    by_lane = target.has_lane_products and dot != FLOATS
    unroll = choose("unroll", (target.lanes(min(dot.packed.bytes, 4)),) if by_lane else (2, 4))
    chain = [replace(rows, unroll=unroll) if isinstance(rows, DenseRows) else rows for rows in chain]

    def halos(task: Task) -> Halos:
        return chain[0].windows.halos(task) if isinstance(chain[0], DenseRows) and chain[0].windows.along_rows else {}

    work = _work(task, target, layouts, layers, chain)
    lower = partial(_lower, chain, storages, first.source_bytes + last.result_bytes > target.l2_bytes)
    skips = any(isinstance(rows, SparseRows) for rows in chain)
    work.notes |= {"density": DENSITY} if skips else {}
    schedule = cpu_schedule(f"bands{' sparse' * skips}{dot.suffix}", target, layouts, [work], lower, halos(task))
    return replace(schedule, ranged_halos=halos, may_be_default=is_proven(target) or not skips)


def _work(task: Task, target: Target, layouts: Layouts, layers: Sequence[Layer], chain: Sequence[Rows]) -> Work:
    first, last = layers[0].conv, layers[-1].conv
    work, again, passing, kept = Work(last.images * last.rows.result), 0, 0.0, 0.0
    for layer, rows in zip(layers[::-1], chain[::-1], strict=True):
        conv, down = layer.conv, layer.conv.rows
        # Each further thread starts with empty rings, and so computes some rows again.
        work.cycles += conv.images * (down.result + (target.threads - 1) * again) * rows.cycles(target, layer)
        again = max(0, again * down.stride + down.span - down.stride)
        work.weight_bytes += rows.weight_bytes * (1.5 if target.threads > 1 else 1)
        kept += 4 * conv.channels * down.span * conv.columns.source * (conv is not first or down.span > 1)
        passing += conv.source_bytes * (down.span + 1) * (conv is not first) + rows.weight_bytes * down.result
    kept += work.weight_bytes
    work.read(target, passing, kept)
    traffic = traffic_bytes(task, layouts, first, last, layers[-1].tail)
    work.read(target, traffic, traffic / target.threads + kept)
    work.notes = {"block_in_l2": kept / target.l2_bytes}
    return work


def _lower(
    chain: Sequence[Rows], storages: Sequence[str], prefetches: bool, task: Task, operands: tuple[Operand, ...]
) -> Kernel:
    layers, bindings = [layer.to_lower(task) for layer in layers_of(task)], input_bindings(task, operands)
    source = operands[layers[0].conv.source]
    rings = [
        _ring(layer.conv, task.tensors[layer.conv.source].dtype, storage * rows.reads_halves)
        for layer, rows, storage in zip(layers[1:], chain[1:], storages, strict=True)
    ]
    bound = [
        rows.bind(layer.conv, operands, entering, Epilogue(layer.tail, bindings, leaving))
        for layer, rows, entering, leaving in zip(layers, chain, (source, *rings), (*rings, operands[-1]), strict=True)
    ]
    last = layers[-1].conv
    builder = Builder("bands", last.images, last.rows.result)
    image, y = builder.item

    def compute(number: int, y: Index, run: Index) -> None:
        """Emit a row of a layer, after the rows that it reads. `run` is positive if its last row was `y - 1`."""
        if number:
            down = layers[number].conv.rows
            top, overlap = down.at(y, 0), down.span - down.stride
            with builder.named("follows", least(y, run), 2) as follows:
                fresh = greatest(top + follows * max(0, overlap), 0)
                with builder.loop("row", least(top + down.span, down.source), fresh) as row:
                    compute(number - 1, row, row - fresh + follows * int(overlap >= 0))
        bound[number].emit(builder, image, y, partial(prefetch, number, y))

    def prefetch(number: int, y: Index, turn: Index, turns: int) -> None:
        """Depthwise layers and pools go through a row faster than L3 can, so the first dense layer fetches theirs."""
        if not prefetches or any(layer.is_dense for layer in layers[:number]):
            return
        if number or arrangement_of(source.view.layout) != CHANNELS_LAST:
            bottom, count = y + 1, 1
            for down in (layer.conv.rows for layer in layers[number::-1]):
                bottom, count = down.at(bottom, down.taps - 1), count * down.stride
            _prefetch_rows(builder, source, (image, bottom + 1 - count), count, turn, turns)
        if not layers[-1].is_dense:
            shares = prod(layer.conv.rows.stride for layer in layers[number + 1 :])
            _prefetch_rows(builder, operands[-1], (image, y // shares), 1, y % shares * turns + turn, shares * turns)

    gap = builder.done - (image * last.rows.result + y)
    compute(len(layers) - 1, y, 1 - greatest(gap, -gap))
    return Kernel(operands, (builder.finish(),), tuple(pack for layer in bound for pack in layer.packs))


def _prefetch_rows(builder: Builder, operand: Operand, row: Indices, count: int, turn: Index, turns: int) -> None:
    """Prefetch one turn's share of so many rows."""
    view, (image, y) = operand.view, row
    if varies(turns, view.strides[2], view.shape[1]):
        return
    together = block_width(view.layout) or (1 if arrangement_of(view.layout) == PLAIN else view.shape[1])
    for channel in range(0, view.shape[1], together) if view.shape[1] <= _MOST_RUNS * together else ():
        start = operand.address((image, channel, y, 0))
        prefetch_share(builder, operand.buffer, start, count * view.strides[2], turn, turns)


SPACE = Space("bands", 1, lambda task: len(layers_of(task)) > 1, _make)
