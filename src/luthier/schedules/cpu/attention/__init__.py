"""Fused attention: a block of queries against blocks of keys whose scores stay in L1.

The queries lie across the lanes, so softmax needs no sums within a vector. Heads that share keys go together.
A sole query would leave the other lanes idle, so there the keys lie across them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

from luthier.graph.layouts import PLAIN, canonical, head_layouts, with_storage
from luthier.graph.operands import Operand
from luthier.graph.operators.attention import heads_per_key
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.extents import most, varies
from luthier.ir.index import Index, greatest, least, unflatten
from luthier.ir.loops import Load
from luthier.schedules.attention import Attention, is_attention
from luthier.schedules.cpu.attention.blocks import Keys, Rows
from luthier.schedules.cpu.attention.gathering import Gathering
from luthier.schedules.cpu.attention.mixing import Mixer, Parts
from luthier.schedules.cpu.attention.scores import DOTTED_KEYS, Scorer, dot_cycles, most_dotted_rows
from luthier.schedules.cpu.attention.softmax import Softmax
from luthier.schedules.cpu.attention.spans import Spans, keys_to_read
from luthier.schedules.cpu.tiles import LINE, TileShape, choose_tile
from luthier.schedules.epilogue import tail_of
from luthier.schedules.estimate import Work, cpu_schedule, product_cycles
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.space import Choose, Layouts, Schedule, Space
from luthier.schedules.splitting import ceil_divide, piece_at
from luthier.target.hardware import Target

_SOFTMAX_CYCLES = 9  # for one vector of scores
_LINE_CYCLES = 2  # to prefetch a line of keys or values
_MOST_STREAMING_ROWS = 16
_FEWEST_KEYS = 16  # in a block
_FEWEST_KEYS_IN_PART = 64
_MOST_PARTS = 8
_FEWEST_GATHERING_BLOCKS = 4  # of rows, that a thread runs against one copy of a head


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    query, key, value = (task.inputs[number].shape for number in task.steps[0].inputs[:3])
    (*heads, keys, depth), width, rows = key, value[-1], query[-2] * heads_per_key(query, key)
    layouts = _choose_layouts(task, target, choose)
    scoring = choose_tile(choose, target, keys, rows, "score_tile")
    block = min(scoring.width, rows)
    mixing = choose_tile(choose, target, block, width, "value_tile")
    unroll = choose("unroll", (2, 4))

    streams, items = rows <= _MOST_STREAMING_ROWS, prod(heads) * ceil_divide(rows, block)
    key_block = _FEWEST_KEYS if streams else max(target.l1_bytes // 4 // (scoring.width + width), _FEWEST_KEYS)
    parts = _count_parts(target, items, keys) if streams else 1
    work = Work(items * parts, notes=scoring.notes)
    for count, size in ((rows // block, block), (rows % block > 0, rows % block or 1)):
        vectors, padded = ceil_divide(size, scoring.lanes), ceil_divide(keys, scoring.rows) * scoring.rows
        cycles = product_cycles(target, padded, scoring.rows, vectors, depth, unroll, 2)
        if size <= most_dotted_rows(depth, scoring.lanes):  # the tile still serves other sizes, so it still counts
            cycles = cycles / 100 + keys * size * dot_cycles(depth, scoring.lanes)
        softmax = _SOFTMAX_CYCLES * (vectors if rows > 1 else 1 / scoring.lanes)
        cycles += size * depth + keys * (softmax + (depth + width) / LINE * _LINE_CYCLES)
        panel = product_cycles(target, size, mixing.rows, mixing.vectors, keys, unroll, 1 + tail_of(task).cycles)
        work.cycles += prod(heads) * count * (cycles + panel * ceil_divide(width, mixing.width))
    cached = keys * sum(task.inputs[n].shape[-1] * task.inputs[n].dtype.bytes for n in task.steps[0].inputs[1:3])
    work.read(target, items * cached, cached)
    gathers = not streams and items >= _FEWEST_GATHERING_BLOCKS * max(prod(heads), target.threads)
    blocking = _Blocking(scoring, mixing, unroll, key_block, parts, streams, gathers)
    return cpu_schedule("attention", target, layouts, [work], blocking.lower)


def _choose_layouts(task: Task, target: Target, choose: Choose) -> Layouts:
    step = task.steps[0]
    query, key = (task.inputs[number].shape for number in step.inputs[:2])
    layout = query_layout = key_layout = choose("layout", head_layouts(task.output.shape))
    result = (
        choose("output_layout", with_storage([layout], target.storage(task.output.dtype.name)))
        if target.half
        else layout
    )
    # A cache is plain, and rotated queries may be. The records of the simplest form have no answers to these.
    if len(step.attributes) > 1 or heads_per_key(query, key) > 1:
        query_layout = choose("query_layout", list(dict.fromkeys((layout, PLAIN))))
        key_layout = choose("key_layout", head_layouts(key))
    given = dict.fromkeys(step.inputs[3:], PLAIN) | {
        number: canonical(wanted, task.inputs[number].shape)
        for number, wanted in zip(step.inputs, (query_layout, key_layout, key_layout), strict=False)
    }
    return layouts_like_result(task, result, given)


def _count_parts(target: Target, items: int, keys: int) -> int:
    """Return how many parts to cut the keys into, so that a few work items come out even among the threads."""
    if items >= 4 * target.threads:
        return 1
    return max(min(target.threads // gcd(items, target.threads), keys // _FEWEST_KEYS_IN_PART, _MOST_PARTS), 1)


@dataclass(frozen=True)
class _Blocking:
    scoring: TileShape
    mixing: TileShape
    unroll: int
    key_block: int  # roughly
    parts: int
    streams: bool
    gathers: bool

    def lower(self, task: Task, operands: tuple[Operand, ...]) -> Kernel:
        attention, lanes = Attention.of(task, operands), self.scoring.lanes
        gathering = Gathering.of(attention) if self.gathers else None
        attention = gathering.attention if gathering else attention
        spans, parts = Spans.of(attention), Parts(attention, self.parts) if self.parts > 1 else None
        scorer = Scorer(attention, self.scoring, self.unroll, self._keys_in_block(attention), self.streams)
        softmax = Softmax.of(attention, scorer.scores, scorer.stride, lanes)
        mixer = Mixer(attention, softmax, self.mixing, self.unroll, self.streams)
        blocks = ceil_divide(attention.rows, self.scoring.width)
        builder = Builder("attention", prod(attention.heads), blocks, self.parts)
        part = builder.item[2]

        def store(row: Index, columns: Index, total: Expr) -> None:
            place = attention.place(rows.head, rows.first + row)
            attention.epilogue.store(builder, (*place, columns), total * Load(softmax.factors, row))

        if gathering:
            with builder.when(builder.enters(builder.item[0], blocks)):
                gathering.copy(builder, unflatten(builder.item[0], attention.heads), lanes)
        for rows in self._rows(builder, attention, min(lanes, scorer.stride)):
            span = spans.span(builder, rows, scorer.stride) if spans else None
            scorer.load_queries(builder, rows)
            softmax.start(builder, rows)
            with keys_to_read(builder, attention.keys, span, part, self.parts) as (first, count):
                for keys in _key_blocks(builder, first, count, scorer.block):
                    scorer.score(builder, rows, keys, span)
                    softmax.exponentiate(builder, rows, keys)
                    with builder.when(-keys.later):
                        if parts:
                            parts.keep_totals(builder, rows, part, softmax)
                        else:
                            softmax.finish(builder, rows)
                    mixer.mix(builder, rows, keys, parts.keeping(builder, rows, part) if parts else store)
        phases = (spans and spans.search(lanes), builder.finish(), parts and parts.merge(lanes))
        return Kernel(operands, tuple(phase for phase in phases if phase))

    def _keys_in_block(self, attention: Attention) -> int:
        """Return a size that whole tiles fill, and that cuts a fixed number of keys evenly."""
        keys, size = most(attention.keys), self.key_block
        if keys <= size or not (varies(attention.keys) or self.streams):
            size = ceil_divide(keys, max(round(keys / size), 1))
        is_dotted = most(attention.rows) <= most_dotted_rows(attention.depth, self.scoring.lanes)
        tile = DOTTED_KEYS if is_dotted else self.scoring.rows
        return ceil_divide(size, tile) * tile

    def _rows(self, builder: Builder, attention: Attention, lanes: int) -> Iterator[Rows]:
        """Yield the work item's block of rows: in a branch for each size, or once if their number varies."""
        head, number = unflatten(builder.item[0], attention.heads), builder.item[1]
        size = self.scoring.width
        if varies(attention.rows):
            yield Rows(head, number * size, least(attention.rows - number * size, size), lanes)
            return
        for first, count in piece_at(builder, number, attention.rows, size):
            yield Rows(head, first, Index.of(count), lanes)


def _key_blocks(builder: Builder, first: Index, count: Index, size: int) -> Iterator[Keys]:
    if count.high <= size:
        yield Keys(Index.of(0), first, count, Index.of(0))
        return
    with builder.loop("block", greatest((count + size - 1) // size, 1)) as number:
        left = count - number * size
        with builder.named("keys", least(left, size), size + 1) as own:
            yield Keys(number, first + number * size, own, greatest(left - size, 0))


SPACE = Space("attention", 1, is_attention, _make)
