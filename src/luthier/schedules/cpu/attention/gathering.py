"""Copies a head's keys and values into scratch, if they lie among those of other heads.

Rows that are far apart fall into a few sets of the cache, on many pages, and every block of queries reads them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luthier.graph.layouts import PLAIN, View
from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.extents import varies
from luthier.ir.index import Indices
from luthier.ir.loops import Buffer
from luthier.ir.types import FLOAT32
from luthier.schedules.attention import Attention
from luthier.schedules.cpu.attention.prefetching import prefetch_row
from luthier.schedules.splitting import vector_loop

_MOST_BYTES = 2 << 20  # of an operand, in each thread's scratch
_AHEAD = 8  # rows


@dataclass(frozen=True)
class Gathering:
    copies: Sequence[tuple[Operand, Operand]]  # each source and its place in scratch
    attention: Attention  # as it reads the copies

    @staticmethod
    def of(attention: Attention) -> "Gathering":
        sources = attention.key, attention.value
        key, value = places = _place("head_keys", attention.key), _place("head_values", attention.value)
        copies = [(source, place) for source, place in zip(sources, places, strict=True) if place is not source]
        return Gathering(copies, replace(attention, key=key, value=value))

    def copy(self, builder: Builder, head: Indices, lanes: int) -> None:
        for source, place in self.copies:
            *_, keys, width = source.view.shape
            with builder.loop("key", keys) as key:
                prefetch_row(builder, source, (*head, key + _AHEAD), 0, width, level=1)
                for columns in vector_loop(builder, width, lanes):
                    place.store(builder, (*head, key, columns), source.load((*head, key, columns)))


def _place(name: str, source: Operand) -> Operand:
    """Return scratch that holds any one head, or the source if it is best left where it is."""
    *heads, keys, width = source.view.shape
    if source.dtype != FLOAT32 or varies(width) or source.view.strides[-2] == width:
        return source
    scratch = Buffer(name, FLOAT32, keys * width, "scratch")
    view = View(source.view.shape, PLAIN, (*(0 for _ in heads), width, 1))
    return Operand(scratch, view) if scratch.bytes <= _MOST_BYTES else source
