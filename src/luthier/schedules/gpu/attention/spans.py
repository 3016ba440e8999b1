"""Finds the blocks of keys that a mask lets a work-group's rows see. The others are never read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from math import prod

from luthier.graph.operators.attention import HIDDEN
from luthier.ir.expressions import ZERO, Expr, IndexValue, Select, cast, data_index, maximum
from luthier.ir.extents import most
from luthier.ir.index import Index, IndexLike, greatest
from luthier.ir.loops import Load
from luthier.ir.types import FLOAT32, INT32
from luthier.schedules.gpu.attention.groups import WorkGroup
from luthier.schedules.gpu.grids import shared_out
from luthier.schedules.splitting import ceil_divide

# For each work-group. With fewer, what a mask may hide would not pay for the search.
_FEWEST_BLOCKS = 3
_MOST_BLOCKS = 1 << 24  # that floats count exactly


@contextmanager
def each_block(group: WorkGroup) -> Iterator[Index]:
    """Loop over the group's blocks of keys, and yield the first key of each. The parts take blocks in turns."""
    attention, builder, size = group.attention, group.builder, group.blocking.block
    blocks = ceil_divide(attention.keys, size)
    has_keys = attention.mask and attention.mask.view.shape[-1:] == (attention.keys,)
    is_searched = has_keys and _FEWEST_BLOCKS * most(group.parts) <= most(blocks) <= _MOST_BLOCKS
    begin, end = _search(group, blocks) if is_searched else (Index.of(0), Index.of(blocks))
    with (
        builder.loop("turn", greatest(end - begin - group.part + group.parts - 1, 0) // group.parts) as turn,
        builder.named("block", begin + turn * group.parts + group.part, blocks) as number,
    ):
        yield number * size


def _real(index: IndexLike) -> Expr:
    return cast(cast(IndexValue(index), INT32), FLOAT32)


def _search(group: WorkGroup, blocks: int) -> tuple[Index, Index]:
    """Return the first block that a row of the group sees, and the end of those blocks."""
    attention, blocking, builder, spans = group.attention, group.blocking, group.builder, group.shared["spans"]
    assert attention.mask
    are_alike = prod(attention.mask.view.shape[-2 if attention.members == 1 else -3 : -1]) == 1
    rows = group.rows[:1] if are_alike else group.rows
    # How far a row's blocks reach from either end. They are floats, since those can be shuffled.
    backs, ends = ([builder.variable(ZERO, 1) for _ in rows] for _ in range(2))
    for (key,) in shared_out(builder, (attention.keys,), blocking.across, group.member):
        number = builder.let(_real(key // blocking.block))
        for row, back, end in zip(rows, backs, ends, strict=True):
            is_hidden = builder.let(group.mask(row, key) <= HIDDEN)
            builder.assign(back, Select(is_hidden, back, maximum(back, _real(blocks) - number)))
            builder.assign(end, Select(is_hidden, end, number + 1))
    for side, reaches in enumerate((backs, ends)):
        # A row with nothing else to see gives its weight to the keys that are hidden by a finite number.
        widened: list[Expr] = [Select(reach > 0, reach, _real(blocks)) for reach in group.combine("max", reaches)]
        with builder.when(-group.member):
            builder.store(spans, side * blocking.down + group.team, reduce(maximum, widened))
        builder.barrier()

    def farthest(side: int) -> Index:
        teams: list[Expr] = [Load(spans, Index.of(side * blocking.down + team)) for team in range(blocking.down)]
        return data_index(cast(reduce(maximum, teams), INT32), blocks + 1, "")

    return blocks - farthest(0), farthest(1)
