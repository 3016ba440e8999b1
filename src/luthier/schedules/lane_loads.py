"""Scalars that lie side by side, loaded as vectors, for targets that multiply by one lane of a register."""

from collections.abc import Sequence

from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, lane
from luthier.ir.loops import Buffer, Load, Pick


class LaneLoads:
    """Reads nothing but the scalars that it is given, and each vector when the first of its lanes is wanted."""

    def __init__(self, builder: Builder, scalars: Sequence[Expr], lanes: int) -> None:
        self._builder = builder
        self._places: dict[Expr, tuple[Expr, int]] = {}  # the vector that holds each, and its lane
        self._loaded: dict[Expr, Expr] = {}
        runs: dict[tuple[Buffer, Index], dict[int, list[Expr]]] = {}
        for scalar in scalars:
            if isinstance(scalar, Load) and scalar.lanes == 1 and not (offset := scalar.indices[0]).reads_data:
                run = runs.setdefault((scalar.buffer, offset - offset.constant), {})
                run.setdefault(offset.constant, []).append(scalar)
        for (buffer, base), run in runs.items():
            for first in sorted(run):
                whole = (width for width in (lanes, lanes // 2) if all(first + each in run for each in range(width)))
                if width := next(whole, 0):
                    vector = Load(buffer, base + first + lane(width))
                    self._places |= {
                        scalar: (vector, each) for each in range(width) for scalar in run.pop(first + each)
                    }

    def get(self, scalar: Expr) -> Expr:
        if scalar not in self._places:
            return self._builder.let(scalar)
        vector, number = self._places[scalar]
        if vector not in self._loaded:
            self._loaded[vector] = self._builder.let(vector)
        return Pick(self._loaded[vector], number)
