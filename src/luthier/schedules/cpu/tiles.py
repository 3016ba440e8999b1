"""The register tile that every product shares: rows of broadcast values against vectors of packed weights."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr
from luthier.ir.index import Index, lane
from luthier.ir.loops import Buffer, Load, Narrow, Register
from luthier.ir.types import FLOAT32
from luthier.schedules.cpu.interleaving import interleaved_loop
from luthier.schedules.cpu.lane_loads import LaneLoads
from luthier.schedules.dots import FLOATS, PAIRS, Dot
from luthier.schedules.estimate import LINE_BYTES
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide, depth_steps, tile_sizes, vector_loop, vectors_of
from luthier.target.hardware import Target

LINE = LINE_BYTES // FLOAT32.bytes  # floats in a cache line
Step = tuple[Sequence[Expr | None], Sequence[Expr]]  # a left value for each row, and the vectors of weights
Grid = Sequence[Sequence[Expr]]  # a value for each row and vector of a tile
Emit = Callable[[Index, Index, Expr], None]
_MOST_ROWS = 14  # each may need a general register for its address
_FEW_ROWS = 4  # up to which a tile may be wider than four vectors
# Lanes of 16 bits come from the first 16 registers, and LLVM is apt to give 8 of those to the sums.
_MOST_SHORT_ROWS = 8
_MOST_AHEAD = 4
_MOST_PADDING = 0.04  # of the columns


@dataclass(frozen=True)
class TileShape:
    rows: int
    vectors: int
    lanes: int
    by_lane: bool = False  # neighbouring left values are loaded as one vector, whose lanes multiply
    ahead: int = 0  # with `by_lane`, how many vectors of weights are loaded before their turn
    dot: Dot = FLOATS

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cost(self, terms: int) -> float:
        """Return the instructions for one product of vectors, with the spills that too many rows are likely to add."""
        is_crowded = self.by_lane and self.dot.packed.bytes == 2 and self.rows > _MOST_SHORT_ROWS
        return self.dot.cost(terms) * (1.25 if is_crowded else 1)

    def load(self, buffer: Buffer, start: Index, count: int) -> list[Expr]:
        """Return the first `count` vectors of one reduction step of a panel."""
        return [Load(buffer, start + part) for part in vectors_of(count * self.lanes, self.lanes)]

    @property
    def notes(self) -> dict[str, float]:
        notes = {"tile_rows": self.rows, "tile_vectors": self.vectors, "accumulators": self.rows * self.vectors}
        return {**notes, "loads_ahead": self.ahead} if self.by_lane else {**notes}


def choose_tile(
    choose: Choose, target: Target, rows: int, columns: int, name: str = "tile", whole: bool = False, dot: Dot = FLOATS
) -> TileShape:
    """Choose the tile's rows and vectors as one knob, since they compete for registers. `whole` pads the last panel."""
    return named_tile(choose, target, name, choose(name, tile_names(target, rows, columns, whole, dot)), dot)


def named_tile(choose: Choose, target: Target, name: str, answer: str, dot: Dot) -> TileShape:
    """Return the tile for an answer to the knob `name`."""
    count, vectors = map(int, answer.split("x"))
    if not target.has_lane_products:
        return TileShape(count, vectors, dot.lanes(target), dot=dot)
    # A core that runs in order waits for a load that is used at once. Others find the order for themselves.
    early = choose(f"{name}_early_loads", (target.in_order, not target.in_order))
    spare = target.registers - _registers_needed(target, count, vectors, dot) + 1
    return TileShape(count, vectors, dot.lanes(target), True, min(spare, _MOST_AHEAD) if early else 0, dot)


def with_spare_rows(shape: TileShape, target: Target) -> TileShape:
    """Return the tile with a few more rows, if registers allow, for runs that have more rows than usual."""
    spare = target.registers - max(shape.ahead - 1, 0)
    counts = range(shape.rows, _FEW_ROWS + 1)
    fitting = (rows for rows in counts if _registers_needed(target, rows, shape.vectors, shape.dot) <= spare)
    return replace(shape, rows=max(fitting, default=shape.rows))


def _registers_needed(target: Target, rows: int, vectors: int, dot: Dot) -> int:
    if target.has_lane_products:
        return ceil_divide(rows, dot.band) * dot.band * (vectors + 1) + 2
    if dot.spare > 1:
        return rows * vectors + dot.spare * (min(rows, vectors) + 2)
    return rows * vectors + min(rows, vectors) + (1 if target.has_fma and dot != PAIRS else 2) + dot.has_zero


@lru_cache(maxsize=4096)
def tile_names(target: Target, rows: int, columns: int, whole: bool, dot: Dot) -> tuple[str, ...]:
    needed, shapes = ceil_divide(columns, dot.lanes(target)), []
    # By lane each row also holds a vector, and ARMv7 takes lanes from only half of its registers.
    most_rows = 3 * target.registers // 8 - 2 if target.has_lane_products else _MOST_ROWS
    for vectors in (2, 3, 4, 1, 6, 8):
        fitting = [
            count
            for count in range(1, min(rows, most_rows) + 1)
            if _registers_needed(target, count, vectors, dot) <= target.registers
            and (count % dot.band == 0 or count == rows)
        ]
        wasteful = whole and -needed % vectors > needed * _MOST_PADDING
        if vectors <= needed and fitting and (vectors <= 4 or rows <= _FEW_ROWS) and not wasteful:
            # Tiles are evened out, so several limits can give the same tiles.
            sizes = sorted({tile_sizes(rows, count, dot.band)[0][0] for count in fitting}, reverse=True)
            shapes += [f"{size}x{vectors}" for size in sizes[:4] if size == sizes[0] or size * vectors >= 8]
    return tuple(shapes)


class Tile:
    """Accumulators for `rows` by `columns` results. If `padded`, the last vector is whole until `finish`."""

    def __init__(
        self, builder: Builder, rows: int, columns: int, lanes: int, padded: bool = True, dot: Dot = FLOATS
    ) -> None:
        self._builder, self._lanes, self._dot = builder, lanes, dot
        self.columns = vectors_of(columns, lanes)
        self._stride = len(self.columns) * lanes  # of its rows in scratch
        widths = [lanes if padded else part.lanes for part in self.columns]
        self.totals = [[builder.variable(Const(0, dot.running), width) for width in widths] for _ in range(rows)]
        self.held = self.totals  # the registers that take the products

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Wrap all of the sum. Within it `held` has the totals, which a matrix instruction arranges in its own way."""
        yield

    def arranged(self, values: Grid) -> Grid:
        """Return values for the totals, arranged like `held`."""
        return values

    @contextmanager
    def run(self, terms: int) -> Iterator[None]:
        """Wrap a run of the sum with this many terms. A float16 tile adds its registers to its totals afterwards."""
        yield

    def steps(self, depth: int, unroll: int, block: int = 0) -> Iterator[tuple[Index, Sequence[Index]]]:
        """Open the innermost reduction loop. See `depth_steps`."""
        return depth_steps(self._builder, depth, unroll, block)

    def add(self, lefts: Sequence[Expr | None], rights: Sequence[Expr]) -> None:
        """Add one step of the reduction, holding the shorter side in registers. Rows with no left value are skipped."""
        builder = self._builder
        rows = [(left, totals) for left, totals in zip(lefts, self.totals, strict=True) if left is not None]
        if len(rights) <= len(rows):
            held = [builder.let(right) for right in rights]
            for left, totals in rows:
                value = builder.let(left)
                for right, total in zip(held, totals, strict=True):
                    builder.assign(total, self._dot.add(value, right, total))
        else:
            held = [builder.let(left) for left, _ in rows]
            for number, right in enumerate(rights):
                value = builder.let(right)
                for left, (_, totals) in zip(held, rows, strict=True):
                    builder.assign(totals[number], self._dot.add(left, value, totals[number]))

    def add_steps(self, shape: TileShape, steps: Sequence[Step]) -> None:
        """Accumulate the reduction steps of one unrolled iteration."""
        if not shape.by_lane:
            for lefts, rights in steps:
                self.add(lefts, rights)
            return
        builder = self._builder
        scalars = [left for lefts, _ in steps for left in lefts if left is not None]
        values = LaneLoads(builder, scalars, self._lanes * self._dot.running.bytes // self._dot.packed.bytes)
        waiting, loaded = deque(right for _, rights in steps for right in rights), deque[Expr]()
        for lefts, rights in steps:
            rows = [
                (values.get(left), totals) for left, totals in zip(lefts, self.totals, strict=True) if left is not None
            ]
            for number in range(len(rights)):
                while waiting and len(loaded) <= shape.ahead:
                    loaded.append(builder.let(waiting.popleft()))
                right = loaded.popleft()
                for left, totals in rows:
                    builder.assign(totals[number], self._dot.add(left, right, totals[number]))

    def _places(self, corner: Index, row_stride: int) -> Iterator[tuple[Register, Index]]:
        for row, totals in enumerate(self.totals):
            for number, total in enumerate(totals):
                yield total, corner + lane(total.lanes) + (row * row_stride + number * self._lanes)

    def load(self, buffer: Buffer, corner: Index, row_stride: int) -> None:
        for total, offset in self._places(corner, row_stride):
            self._builder.assign(total, Load(buffer, offset))

    def add_stored(self, buffer: Buffer, corner: Index, row_stride: int) -> None:
        for total, offset in self._places(corner, row_stride):
            self._builder.assign(total, total + Load(buffer, offset))

    def store(self, buffer: Buffer, corner: Index, row_stride: int) -> None:
        results = (result for row in self._results() for result in row)
        for result, (_, offset) in zip(results, self._places(corner, row_stride), strict=True):
            self._builder.store(buffer, offset, result)

    def _results(self) -> Sequence[Sequence[Expr]]:
        return self.totals

    def finish(self, emit: Emit, as_loop: bool = False, is_neon: bool = False) -> None:
        """Call `emit(row, columns, totals)` for each vector; with `as_loop`, from a loop over the stored tile."""
        if as_loop:
            self._finish_from(self._stored(), emit, is_neon)
            return
        for row, totals in enumerate(self._results()):
            for total, columns in zip(totals, self.columns, strict=True):
                emit(Index.of(row), columns, total if columns.lanes == total.lanes else Narrow(total, columns.lanes))

    def finish_part(self, emit: Emit, count: int) -> None:
        """Like `finish`, for the first `count` columns, a number that varies."""
        stored = self._stored()
        with self._builder.loop("row", len(self.totals)) as row:
            for columns in vector_loop(self._builder, count, self._lanes):
                emit(row, columns, Load(stored, row * self._stride + columns))

    def _stored(self) -> Buffer:
        stored = Buffer("tile", self._dot.total, len(self.totals) * self._stride, "scratch")
        self.store(stored, Index.of(0), self._stride)
        return stored

    def _finish_from(self, stored: Buffer, emit: Emit, is_neon: bool) -> None:
        def finish_row(row: Index) -> None:
            for columns in self.columns:
                emit(row, columns, Load(stored, row * self._stride + columns))

        interleaved_loop(self._builder, "row", len(self.totals), finish_row, is_neon)
