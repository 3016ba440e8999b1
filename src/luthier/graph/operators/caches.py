"""Writes new rows into a cache, at a start that data gives for each sequence of the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from luthier.graph.layouts import View
from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import Procedure, below, procedure
from luthier.graph.operators.sweeps import Sweep
from luthier.graph.operators.views import with_entry
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const
from luthier.ir.extents import larger, smaller
from luthier.ir.index import Index, Indices
from luthier.ir.loops import Buffer, Function
from luthier.ir.tensors import Tensor

# linear    the rows replace some of the cache's
# circular  the same, and those that pass its end go to its start
# last      the rows end their sequence, and padding follows. The cache may grow by up to their number
# listed    `starts` has a place for each row instead, which all sequences share
Mode = Literal["linear", "circular", "last", "listed"]


@procedure
def write_rows(
    cache: Tensor, rows: Tensor, starts: Tensor, *, axis: int, length: int, mode: Mode, in_place: bool = False
) -> Procedure:
    """The cache with `length` rows along the axis, and the new ones from each sequence's start.

    The caller checks the starts: none is negative or beyond the cache. Rows that would pass `length` are dropped.
    Padding is zeros. `in_place` is for placement to set, where the result is the cache's own memory. The cache is
    then not copied, its old rows stay as padding, and a last function undoes the writing.
    """

    def write(inputs: Sequence[Operand], result: Operand, threads: int = 0) -> tuple[Function, ...]:
        writer = _Writer(inputs[0], inputs[1], inputs[2], result, axis, mode, threads)
        if not in_place:
            return *[writer.keep()] * bool(cache.size), *[writer.write()] * bool(rows.size)
        count = smaller(rows.shape[axis], cache.shape[axis]) if mode == "last" else rows.shape[axis]
        view = View.dense(with_entry(rows.shape, axis, count))
        saved = Operand(Buffer("saved", result.dtype, view.span), view)
        if mode == "listed":  # a place may be listed twice, so all is saved before any is written
            return writer.move(saved, restores=False), writer.write(), writer.move(saved, restores=True)
        return writer.write(saved), writer.move(saved, restores=True)

    return Procedure(with_entry(cache.shape, axis, length), cache.dtype, write, write_on_gpu=write, has_undo=in_place)


@dataclass(frozen=True)
class _Writer:
    cache: Operand
    rows: Operand
    starts: Operand
    result: Operand
    axis: int
    mode: Mode
    threads: int  # in a GPU's work-group, or 0

    @property
    def _room(self) -> int:
        return self.cache.view.shape[self.axis]

    def _start(self, builder: Builder, line: Indices) -> Index:
        return below(builder, self.starts.load(line[:1]), self._room + 1, "")

    def _place(self, builder: Builder, line: Indices) -> Index:
        """Return where one of the new rows goes."""
        if self.mode == "listed":
            return below(builder, self.starts.load(line[-1:]), self._room, "")
        place = self._start(builder, line) + line[-1]
        return place % larger(self._room, 1) if self.mode == "circular" else place

    def _copy(self, sweep: Sweep, source: Operand, origin: Indices, destination: Operand, line: Indices) -> None:
        for rest in sweep.rest():
            destination.store(sweep.builder, line + rest, source.load(origin + rest))

    def _clear(self, sweep: Sweep, line: Indices) -> None:
        for rest in sweep.rest():
            self.result.store(sweep.builder, line + rest, Const(0, self.result.dtype))

    def keep(self) -> Function:
        """Copy the old rows to the result."""
        shape = self.cache.view.shape
        sweep = Sweep("keep", shape, self.axis + 1 if self.mode == "last" else len(shape) - 1, self.threads)
        for line in sweep.lines():
            kept = self._start(sweep.builder, line) - 1 - line[-1] if self.mode == "last" else Index.of(0)
            with sweep.builder.when(kept):
                self._copy(sweep, self.cache, line, self.result, line)
            with sweep.builder.when(-1 - kept):
                self._clear(sweep, line)
        return sweep.builder.finish()

    def write(self, saved: Operand | None = None) -> Function:
        """Write the new rows, and clear what they leave of the cache's growth. `saved` gets the rows they replace."""
        shape, length = self.rows.view.shape, self.result.view.shape[self.axis]
        sweep = Sweep("write", shape, self.axis + 1, self.threads)
        builder = sweep.builder
        for line in sweep.lines():
            place, grown = self._place(builder, line), line[-1] + self._room
            if saved:
                with builder.when(self._room - 1 - place):
                    self._copy(sweep, self.result, (*line[:-1], place), saved, line)
            with builder.when(length - 1 - place):
                self._copy(sweep, self.rows, line, self.result, (*line[:-1], place))
            if length != self._room:
                with builder.when(length - 1 - grown, grown - (place - line[-1]) - shape[self.axis]):
                    self._clear(sweep, (*line[:-1], grown))
        return builder.finish()

    def move(self, saved: Operand, restores: bool) -> Function:
        """Save the rows that the new ones replace, or put them back."""
        sweep = Sweep("restore" if restores else "save", self.rows.view.shape, self.axis + 1, self.threads)
        for line in sweep.lines():
            place = self._place(sweep.builder, line)
            with sweep.builder.when(self._room - 1 - place):
                ends = (saved, line), (self.result, (*line[:-1], place))
                source, destination = ends if restores else ends[::-1]
                self._copy(sweep, *source, *destination)
        return sweep.builder.finish()
