"""A work-group of the attention kernel: its rows, its local memory, and how its teams combine values."""

from collections.abc import Sequence
from math import prod

from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, lane, least, unflatten
from luthier.ir.loops import Across, Buffer, Load
from luthier.ir.tensors import Reducer, combined
from luthier.ir.types import FLOAT32
from luthier.schedules.attention import Attention
from luthier.schedules.gpu.attention.blocking import Blocking
from luthier.schedules.gpu.grids import across_team
from luthier.schedules.splitting import ceil_divide


class WorkGroup:
    """Takes a block of one head's rows, against one part of its keys. Rows beyond the last repeat it."""

    def __init__(self, attention: Attention, blocking: Blocking, parts: int) -> None:
        self.attention, self.blocking, self.parts = attention, blocking, parts
        work = prod(attention.heads), ceil_divide(attention.rows, blocking.group_rows), parts
        self.builder = builder = Builder("attention", *work, threads=blocking.threads)
        self.head, self.part = unflatten(builder.item[0], attention.heads), builder.item[2]
        self.first_row = builder.item[1] * blocking.group_rows
        self.team, self.member = unflatten(builder.thread, (blocking.down, blocking.across))
        self.rows = [self.team * blocking.rows + row for row in range(blocking.rows)]  # the team's, within the group
        self.shared = {name: Buffer(name, FLOAT32, size, "shared") for name, size in blocking.shared.items()}

    def place(self, row: Index) -> Indices:
        """Return the place of one of the group's rows among the queries and the results."""
        return self.attention.place(self.head, least(self.first_row + row, self.attention.rows - 1))

    def mask(self, row: Index, key: Index) -> Expr:
        mask = self.attention.mask
        assert mask
        return self.builder.let(mask.load(broadcast_indices(mask.view.shape, (*self.place(row), key))))

    def combine(self, reducer: Reducer, values: Sequence[Expr]) -> list[Expr]:
        """Combine a value for each row across the team. It has one barrier, and another must precede the next call."""
        builder, shuffling = self.builder, self.blocking.shuffling
        posts, count = self.shared["posts"], self.blocking.across // shuffling
        values = [across_team(builder, reducer, value, shuffling) for value in values]
        if count == 1:
            builder.barrier()
            return values
        with builder.when(-(self.member % shuffling)):
            for row, value in zip(self.rows, values, strict=False):
                builder.store(posts, row * count + self.member // shuffling, value)
        builder.barrier()
        lanes = min(count, 4)

        def posted(row: Index, vector: Index | int) -> Expr:
            return Across(reducer, Load(posts, row * count + vector * lanes + lane(lanes)))

        totals = [builder.variable(posted(row, 0), 1) for row in self.rows[: len(values)]]
        with builder.loop("post", count // lanes, 1) as vector:
            for row, total in zip(self.rows, totals, strict=False):
                builder.assign(total, combined(reducer, total, posted(row, vector)))
        return [builder.let(total) for total in totals]
