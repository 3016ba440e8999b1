"""Weights packed in the order in which a register tile reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from luthier.graph.operands import Operand
from luthier.graph.operators.products import widened
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr
from luthier.ir.extents import varies
from luthier.ir.index import Index, IndexLike, Indices, flatten, lane
from luthier.ir.loops import Buffer, Function, Load
from luthier.schedules.cpu.tiles import TileShape
from luthier.schedules.estimate import LINE_BYTES, WAY_BYTES
from luthier.schedules.splitting import ceil_divide, piece_at, vector_loop, vectors_of


@dataclass(frozen=True)
class Panels:
    """A matrix packed as [batch][panel][depth][column in the panel], with zeros past the last column.

    `in_strips`, each vector of columns is stored as a panel of its own. Tiles of any width then read the same packing.
    Narrow weights stay narrow. Their zero points, if any, follow as [batch][column].
    """

    buffer: Buffer
    batches: int
    depth: int
    columns: int
    shape: TileShape
    in_strips: bool = False

    @staticmethod
    def of(batches: int, depth: int, columns: int, shape: TileShape, in_strips: bool = False) -> "Panels":
        panels = Panels(Buffer("packed", shape.dot.stored, 0), batches, depth, columns, shape, in_strips)
        size = batches * panels._stored_count * (panels.stride + shape.dot.has_zero * panels.stored_width)
        return replace(panels, buffer=Buffer("packed", shape.dot.stored, size))

    @property
    def stored_width(self) -> int:
        """The columns that lie side by side in memory."""
        return self.shape.lanes if self.in_strips else self.shape.width

    @property
    def _stored_count(self) -> int:
        return ceil_divide(self.columns, self.stored_width)

    @property
    def stride(self) -> int:
        """The elements from one stored panel to the next. A gap keeps strips out of each other's sets in the cache."""
        size, element = self.depth * self.stored_width, self.buffer.dtype.bytes
        return size + LINE_BYTES // element * (self.in_strips and size * element % (WAY_BYTES // 2) == 0)

    @property
    def count(self) -> int:
        return ceil_divide(self.columns, self.shape.width)

    @property
    def panel_size(self) -> int:
        return self.depth * self.shape.width

    def place(self, batch: IndexLike, position: IndexLike, column: IndexLike) -> Index:
        """Return the offset of one weight."""
        stored, within = Index.of(column) // self.stored_width, Index.of(column) % self.stored_width
        return self._start(batch, stored, position) + within

    def _start(self, batch: IndexLike, stored: IndexLike, position: IndexLike) -> Index:
        number = flatten((batch, stored), (self.batches, self._stored_count))
        return number * self.stride + Index.of(position) * self.stored_width

    def offset(self, batch: IndexLike, panel: IndexLike, position: IndexLike) -> Index:
        return self._start(batch, Index.of(panel) * (self.shape.width // self.stored_width), position)

    def vectors(self, batch: IndexLike, panel: IndexLike, position: IndexLike, count: int) -> list[Expr]:
        shape, start = self.shape, self.offset(batch, panel, position)
        places = (start + self.place(0, 0, number * shape.lanes) for number in range(count))
        weights: list[Expr] = [Load(self.buffer, place + lane(shape.lanes)) for place in places]
        if shape.dot.has_zero:
            zeros = shape.load(self.buffer, self._zeros(batch, Index.of(panel) * shape.width), count)
            return list(map(widened, weights, zeros))
        return list(map(widened, weights)) if shape.dot.narrow else weights

    def _zeros(self, batch: IndexLike, column: Index) -> Index:
        within = Index.of(batch) * self._stored_count * self.stored_width + column
        return within + self.batches * self._stored_count * self.stride

    def pack(
        self, depth_shape: Sequence[int], element: Callable[[Index, Indices, Index], Expr], zero: Operand | None = None
    ) -> Function:
        """Return the function that fills the panels from `element(batch, position in depth_shape, columns)`.

        `zero` has a zero point for each column. If the batches have their own, those of one follow another's.
        """
        builder, lanes = Builder("pack", self.batches, self._stored_count), self.shape.lanes
        batch, panel = builder.item
        for first, columns in piece_at(builder, panel, self.columns, self.stored_width):
            if zero:
                own = batch * self.columns * (zero.view.shape != (self.columns,)) + first
                for within in vectors_of(columns, lanes):
                    builder.store(self.buffer, self._zeros(batch, first) + within, zero.load((own + within,)))
            with builder.nest("depth", depth_shape) as position:
                start = self._start(batch, panel, flatten(position, depth_shape))
                if varies(columns):
                    for within in vectors_of(self.stored_width, lanes):
                        builder.store(self.buffer, start + within, Const(0, self.buffer.dtype))
                for within in vector_loop(builder, columns, lanes) if varies(columns) else vectors_of(columns, lanes):
                    if within.lanes < lanes and not varies(columns):
                        builder.store(self.buffer, start + lane(lanes) + within.constant, Const(0, self.buffer.dtype))
                    builder.store(self.buffer, start + within, element(batch, position, first + within))
        return builder.finish()
