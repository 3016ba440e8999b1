"""Reads a block's queries, and rotates them first if the task has a rotary embedding."""

from collections.abc import Callable

from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.operators.rotary import pair_at
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, least
from luthier.ir.loops import Buffer, Load
from luthier.schedules.attention import Attention
from luthier.schedules.cpu.attention.blocks import Rows
from luthier.schedules.splitting import vector_loop

# Gives some elements of a row of the block, or of the last row if it lies beyond.
Queries = Callable[[Index, Index], Expr]


def read_queries(builder: Builder, attention: Attention, rows: Rows, scratch: Buffer, lanes: int) -> Queries:
    """`scratch` takes the rotated queries, as [row][depth]."""
    query, depth = attention.query, attention.depth
    if attention.tables is None:
        return lambda row, steps: query.load((*rows.place(attention, row), steps))
    width = attention.tables[0].view.shape[-1]
    with builder.loop("row", rows.count) as row:
        place = rows.place(attention, row)
        for pairs in vector_loop(builder, width // 2, lanes):
            positions = pair_at(pairs, width, attention.rotary)
            first, second = (builder.let(query.load((*place, steps))) for steps in positions)
            for steps, own, partner in zip(positions, (first, second), (-second, first), strict=True):
                cosine, sine = (
                    table.load(broadcast_indices(table.view.shape, (*place, steps))) for table in attention.tables
                )
                builder.store(scratch, row * depth + steps, own * cosine + partner * sine)
        for steps in vector_loop(builder, depth - width, lanes):
            builder.store(scratch, row * depth + width + steps, query.load((*place, width + steps)))
    return lambda row, steps: Load(scratch, least(row, rows.count - 1) * depth + steps)
