"""Merges loads of adjacent scalars into vector loads, for targets that multiply by one lane of a register."""

from collections.abc import Sequence

from luthier.ir.builder import Builder
from luthier.ir.expressions import Cast, Expr
from luthier.ir.index import Index, lane
from luthier.ir.loops import Buffer, Load, Pick, Word


def _place(scalar: Expr) -> tuple[Buffer, Index, int] | None:
    """Return (buffer, offset, element count) for a plain, widened or whole-word load, and None for anything else."""
    load = scalar.operands[0] if isinstance(scalar, Cast | Word) else scalar
    if not isinstance(load, Load) or (offset := load.indices[0]).reads_data:
        return None
    if not isinstance(scalar, Word):
        return (load.buffer, offset, 1) if load.lanes == 1 else None
    if (start := offset.run_start) is None or load.lanes * load.dtype.bytes != scalar.dtype.bytes:
        return None
    return load.buffer, start, load.lanes


class LaneLoads:
    """Serves scalars as lanes of vectors. A vector is loaded on first use, and holds only the given scalars."""

    def __init__(self, builder: Builder, scalars: Sequence[Expr], lanes: int) -> None:
        self._builder = builder
        self._places: dict[Expr, tuple[Expr, int]] = {}  # the vector that holds each, and its lane
        self._loaded: dict[Expr, Expr] = {}
        runs: dict[tuple[Buffer, Index, int], dict[int, list[Expr]]] = {}
        for scalar in scalars:
            if place := _place(scalar):
                buffer, offset, size = place
                run = runs.setdefault((buffer, offset - offset.constant, size), {})
                run.setdefault(offset.constant, []).append(scalar)
        for (buffer, base, size), run in runs.items():
            for first in sorted(run):
                starts = range(first, first + lanes * size, size)
                whole = (width for width in (lanes, lanes // 2) if all(start in run for start in starts[:width]))
                if (width := next(whole, 0)) > 1:
                    vector: Expr = Load(buffer, base + first + lane(width * size))
                    if (sample := run[first][0]).operands:
                        vector = sample.rebuild([vector], ())
                    self._places |= {
                        scalar: (vector, slot) for slot in range(width) for scalar in run.pop(starts[slot])
                    }

    def get(self, scalar: Expr) -> Expr:
        if scalar not in self._places:
            return self._builder.let(scalar)
        vector, number = self._places[scalar]
        if vector not in self._loaded:
            self._loaded[vector] = self._builder.let(vector)
        return Pick(self._loaded[vector], number)
