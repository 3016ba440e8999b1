"""The phase that quantises activations to int8, with a scale for each block."""

from dataclasses import dataclass
from math import prod

from luthier.graph.operands import Operand
from luthier.graph.operators.nbit_encoding import LARGEST_BYTE, Encoding, byte_factor
from luthier.ir.builder import Builder
from luthier.ir.elementary.floats import ROUNDER_BITS, ROUNDERS
from luthier.ir.expressions import Binary, Const, Expr, Reinterpret, cast
from luthier.ir.index import Index, lane, least, unflatten
from luthier.ir.loops import Buffer, Function, Load, Word
from luthier.ir.types import FLOAT32, INT8, INT32, DType
from luthier.schedules.splitting import ceil_divide, pieces, vectors_of
from luthier.schedules.stages import combine

ITEM_TERMS = 8192


@dataclass(frozen=True)
class Rounded:
    """Rounded activations, by row. Where bytes are not multiplied, `values` holds the floats that they stand for."""

    form: Encoding
    values: Buffer
    scales: Buffer  # of each block
    sums: Buffer  # of each block's bytes, which take off the weights' zero point
    group: int  # bytes in a word

    @staticmethod
    def of(form: Encoding, rows: int, values: DType, sums: DType, group: int) -> "Rounded":
        blocks = rows * form.blocks
        whole = Buffer("rounded", values, blocks * form.block)
        return Rounded(form, whole, Buffer("steps", FLOAT32, blocks), Buffer("sums", sums, blocks), group)

    def left(self, row: Index, term: Index) -> Expr:
        """Load the float of a term, or the word of bytes that starts at it."""
        start = row * (self.form.blocks * self.form.block) + term
        return (
            Word(Load(self.values, start + lane(self.group))) if self.values.dtype == INT8 else Load(self.values, start)
        )

    def number(self, buffer: Buffer, row: Index, block: Index) -> Expr:
        return Load(buffer, row * self.form.blocks + block)

    def fill(self, source: Operand, lanes: int, factor: int) -> Function:
        """Return the phase. The sums are multiplied by `factor`."""
        form, shape = self.form, source.view.shape[:-1]
        rows, together = prod(shape), ceil_divide(ITEM_TERMS, form.depth)
        builder = Builder("quantise", ceil_divide(rows, together))
        (item,) = builder.item
        with builder.loop("row", least((item + 1) * together, rows), item * together) as row:
            for start, count in pieces(builder, form.depth, form.block):
                loads = (source.load((*unflatten(row, shape), start + part)) for part in vectors_of(count, lanes))
                self._block(builder, row * form.blocks + start // form.block, list(map(builder.let, loads)), factor)
        return builder.finish()

    def _block(self, builder: Builder, block: Index, vectors: list[Expr], factor: int) -> None:
        # Magnitudes are ordered as their bits are, and a NaN's are the greatest, so it reaches the scale.
        magnitudes = [Binary("and", Reinterpret(vector, INT32), Const(0x7FFFFFFF, INT32)) for vector in vectors]
        peak = builder.let(Reinterpret(combine("max", magnitudes), FLOAT32))
        inverse, scale = builder.let(byte_factor(peak)), builder.let(peak * (1 / LARGEST_BYTE))
        rounder = ROUNDERS[FLOAT32]
        wholes = [builder.let(Reinterpret(vector * inverse + rounder, INT32) - ROUNDER_BITS) for vector in vectors]
        start = block * self.form.block
        for whole in wholes:
            value = cast(whole, INT8) if self.values.dtype == INT8 else cast(whole, FLOAT32) * scale
            builder.store(self.values, start + lane(whole.lanes), value)
            start += whole.lanes
        if self.values.dtype == INT8:
            if spare := -sum(whole.lanes for whole in wholes) % self.group:
                builder.store(self.values, start + lane(spare), Const(0, INT8))
            builder.store(self.scales, block, scale)
            builder.store(self.sums, block, cast(combine("add", wholes) * factor, self.sums.dtype))
