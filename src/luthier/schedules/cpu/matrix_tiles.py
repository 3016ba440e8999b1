"""The register tile for a matrix instruction. While it sums, each register holds a few rows by a few columns."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, product

from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr
from luthier.ir.fragments import Fragment, MatrixAdd
from luthier.ir.index import lane
from luthier.ir.loops import Load, Shuffle, Word
from luthier.ir.types import UINT32
from luthier.schedules.cpu.tiles import Grid, Step, Tile, TileShape
from luthier.schedules.dots import Dot


def _places(fragment: Fragment) -> list[tuple[int, int]]:
    return [(down.constant, across.constant) for down, across in fragment.places()]


def _gathered(picks: Sequence[tuple[Expr, int]]) -> Expr:
    """Return a vector of these lanes, which come from one or two values."""
    sources = list(dict.fromkeys(value for value, _ in picks))
    if len(sources) == 1 and [slot for _, slot in picks] == [*range(sources[0].lanes)]:
        return sources[0]
    return Shuffle(sources[0], sources[-1], [(sources.index(value), slot % value.lanes) for value, slot in picks])


def _joined(words: Sequence[Expr | None]) -> Expr | None:
    """Return one load of a row's words for several steps, if they follow each other in memory."""
    loads = [word.operands[0] for word in words if isinstance(word, Word)]
    if len(loads) < len(words) or not isinstance(first := loads[0], Load):
        return None
    start = first.indices[0].run_start
    if start is None:
        return None
    for number, load in enumerate(loads):
        if not isinstance(load, Load) or load.indices[0].run_start != start + number * first.lanes:
            return None
    return Word(Load(first.buffer, start + lane(len(loads) * first.lanes)))


class MatrixTile(Tile):
    """A band of rows shares its registers, so a last band with too few rows computes one of them twice."""

    def __init__(self, builder: Builder, rows: int, columns: int, lanes: int, dot: Dot) -> None:
        super().__init__(builder, rows, columns, lanes, dot=dot)
        assert dot.matrix and dot.matrix.totals.lanes == lanes
        self._matrix = dot.matrix

    def arranged(self, values: Grid) -> Grid:
        band, width, places = self._matrix.rows, self._matrix.columns, _places(self._matrix.totals)

        def fragment(top: int, part: int, vector: int) -> Expr:
            rows = [values[min(top + row, len(values) - 1)][vector] for row in range(band)]
            return _gathered([(rows[row], part * width + column) for row, column in places])

        bands, vectors = range(0, len(values), band), range(len(self.columns))
        return [[fragment(top, part, vector) for vector in vectors] for top in bands for part in range(band)]

    @contextmanager
    def summing(self) -> Iterator[None]:
        builder, band, width = self._builder, self._matrix.rows, self._matrix.columns
        self.held = [[builder.variable(value, self._lanes) for value in row] for row in self.arranged(self.totals)]
        yield
        places = _places(self._matrix.totals)
        # A band's first row comes last, and so can overwrite a fragment. One spare register is then enough.
        for top, vector in product(range(0, len(self.totals), band), range(len(self.columns))):
            for row in reversed(range(top, min(top + band, len(self.totals)))):
                slots = [(top + at // width, places.index((row - top, at % width))) for at in range(self._lanes)]
                picks = [(self.held[part][vector], slot) for part, slot in slots]
                builder.assign(self.totals[row][vector], _gathered(picks))

    def add_steps(self, shape: TileShape, steps: Sequence[Step]) -> None:
        builder, matrix, together = self._builder, self._matrix, self._lanes // self._matrix.depth
        waiting = chain.from_iterable(self._rights(vector) for _, vectors in steps for vector in vectors)
        loaded = deque[Expr]()
        for first in range(0, len(steps), together):
            for lefts in self._lefts([lefts for lefts, _ in steps[first : first + together]]):
                for number in range(len(steps[first][1]) * matrix.rows):
                    loaded.extend(islice(waiting, shape.ahead + 1 - len(loaded)))
                    right, (vector, part) = loaded.popleft(), divmod(number, matrix.rows)
                    for top, left in lefts.items():
                        total = self.held[top + part][vector]
                        builder.assign(total, MatrixAdd(matrix, left, right, total))

    def _lefts(self, steps: Sequence[Sequence[Expr | None]]) -> list[dict[int, Expr]]:
        """Return each step's fragments, by the first row of their band. Where it can, one load serves all the steps."""
        builder, matrix, zero = self._builder, self._matrix, Const(0, UINT32)
        fragments: list[dict[int, Expr]] = [{} for _ in steps]
        for top in range(0, len(self.totals), matrix.rows):
            rows = list(zip(*(words[top : top + matrix.rows] for words in steps), strict=True))
            if all(word is None for row in rows for word in row):
                continue
            joined = [zero if all(word is None for word in row) else _joined(row) for row in rows]
            whole = [builder.let(row) for row in joined if row is not None] if None not in joined else []
            for step, by_band in enumerate(fragments):
                words = whole or [builder.let(zero if row[step] is None else row[step]) for row in rows]
                first = step * matrix.depth if whole else 0
                picks = [(words[min(row, len(rows) - 1)], first + word) for row, word in _places(matrix.left)]
                by_band[top] = builder.let(_gathered(picks))
        return fragments

    def _rights(self, vector: Expr) -> Iterator[Expr]:
        """Yield the fragments of a vector of weights, in which each column's words are adjacent."""
        matrix, size = self._matrix, self._matrix.right.lanes
        start = vector.indices[0].run_start if isinstance(vector, Load) else None
        whole = self._builder.let(vector) if start is None else vector
        for part in range(matrix.rows):
            source, first = whole, part * size
            if isinstance(vector, Load) and start is not None:  # loaded apart, to take one register at a time
                count = vector.lanes // matrix.rows
                source, first = Word(Load(vector.buffer, start + part * count + lane(count))), 0
            picks = [(source, first + column * matrix.depth + word) for column, word in _places(matrix.right)]
            yield self._builder.let(_gathered(picks))
