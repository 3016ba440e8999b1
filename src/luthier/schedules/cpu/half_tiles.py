"""The register tile in float16: short runs are summed in registers, and added to float32 totals in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from luthier.graph.operands import within_float16
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr, cast
from luthier.ir.extents import most
from luthier.ir.index import Index, lane
from luthier.ir.loops import Buffer, Load
from luthier.ir.types import FLOAT16, FLOAT32
from luthier.schedules.cpu.matrix_tiles import MatrixTile
from luthier.schedules.cpu.tiles import Emit, Tile, TileShape
from luthier.schedules.dots import HALVES, LONGEST_RUN
from luthier.schedules.splitting import ceil_divide, depth_steps, pieces


class HalfTile(Tile):
    """A float16 tile for a sum of `depth` terms. A sum no longer than one run stays in registers."""

    def __init__(self, builder: Builder, rows: int, columns: int, lanes: int, depth: int) -> None:
        super().__init__(builder, rows, columns, lanes, dot=HALVES)
        self._in_run = depth <= LONGEST_RUN
        self._kept = None if self._in_run else Buffer("totals", FLOAT32, rows * self._stride, "scratch")
        if self._kept:
            for _, offset in self._places(Index.of(0), self._stride):
                builder.store(self._kept, offset, Const(0, FLOAT32))

    @contextmanager
    def run(self, terms: int) -> Iterator[None]:
        if self._in_run or terms > LONGEST_RUN:
            yield
            return
        assert self._kept
        self._in_run = True
        yield
        self._in_run = False
        for total, offset in self._places(Index.of(0), self._stride):
            self._builder.store(self._kept, offset, Load(self._kept, offset) + self._widened(total))
            self._builder.assign(total, Const(0, FLOAT16))

    def steps(self, depth: int, unroll: int, block: int = 0) -> Iterator[tuple[Index, Sequence[Index]]]:
        size = unroll * ceil_divide(most(depth), unroll * ceil_divide(most(depth), LONGEST_RUN))
        for first, terms in pieces(self._builder, depth, size):
            with self.run(terms):
                assert self._in_run
                for iteration, steps in depth_steps(self._builder, terms, unroll):
                    yield first // unroll + iteration, [first + step for step in steps]

    def _widened(self, total: Expr) -> Expr:
        """Convert a total to float32, clamping infinities: two of opposite signs would add up to NaN."""
        return cast(within_float16(total), FLOAT32)

    def _results(self) -> list[list[Expr]]:
        if not self._kept:
            return [[self._widened(total) for total in totals] for totals in self.totals]
        starts = [range(row * self._stride, (row + 1) * self._stride, self._lanes) for row in range(len(self.totals))]
        return [[Load(self._kept, lane(self._lanes) + start) for start in row] for row in starts]

    def add_stored(self, buffer: Buffer, corner: Index, row_stride: int) -> None:
        if self._kept:  # a sum in several parts is longer than a run
            places = zip(self._places(Index.of(0), self._stride), self._places(corner, row_stride), strict=True)
            for (_, own), (_, offset) in places:
                self._builder.store(self._kept, own, Load(self._kept, own) + Load(buffer, offset))

    load = add_stored  # a new tile's totals are zero

    def finish(self, emit: Emit, as_loop: bool = False, is_neon: bool = False) -> None:
        if self._kept:
            self._finish_from(self._kept, emit, is_neon)
        else:
            super().finish(emit, as_loop, is_neon)


def tile_for(builder: Builder, rows: int, columns: int, shape: TileShape, depth: int) -> Tile:
    """Return the register tile that suits the shape's element type, for a sum of `depth` steps."""
    if shape.dot.matrix:
        return MatrixTile(builder, rows, columns, shape.lanes, shape.dot)
    if shape.dot == HALVES:
        return HalfTile(builder, rows, columns, shape.lanes, depth)
    return Tile(builder, rows, columns, shape.lanes, dot=shape.dot)
