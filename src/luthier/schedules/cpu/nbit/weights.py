"""N-bit weights as kernels read them. No knob changes the packing, so all size classes share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from luthier.graph.operands import Operand
from luthier.graph.operators.nbit_encoding import Encoding
from luthier.ir.builder import Builder
from luthier.ir.elementary.floats import EXPONENT_BIAS, FRACTION_BITS
from luthier.ir.expressions import Binary, Const, Expr, IndexValue, Reinterpret, cast
from luthier.ir.extents import larger
from luthier.ir.index import Index, IndexLike, Indices, lane, least
from luthier.ir.loops import Buffer, Function, Load, Word
from luthier.ir.types import FLOAT32, UINT8, UINT32
from luthier.schedules.cpu.streams import Progress, Streams
from luthier.schedules.estimate import LINE_BYTES
from luthier.schedules.splitting import ceil_divide

GROUP = 4  # terms that one dot product of bytes takes
_LONGEST_BURST = 8  # lines of a strip. More prefetches at once only wait for each other
_EXPONENT_MASK = 0x7F800000
_TERNARY_LANES = 16  # only AVX-512 has so many, and it masks and sets bits in one instruction


@dataclass(frozen=True)
class Strips:
    """The codes, scales and zero points, each as [strip][block][...][lane]. A strip is one vector of columns.

    A lane of codes is a word of adjacent terms. They are so ordered that one shift and one mask give four of them as
    bytes: with 4 bits, the low halves of the bytes hold the first four, and the high halves the next.
    """

    form: Encoding
    columns: int
    lanes: int
    codes: Buffer
    scales: Buffer
    zeros: Buffer | None

    @staticmethod
    def of(form: Encoding, parts: Sequence[Operand], lanes: int) -> "Strips":
        columns = parts[0].view.shape[0]
        size = ceil_divide(columns, lanes) * form.blocks * lanes
        codes = Buffer("codes", UINT32, size * form.block * form.bits // 32)
        zeros = Buffer("zeros", parts[2].dtype, size) if parts[2:] else None
        return Strips(form, columns, lanes, codes, Buffer("scales", parts[1].dtype, size), zeros)

    @property
    def count(self) -> int:
        return ceil_divide(self.columns, self.lanes)

    @property
    def buffers(self) -> list[Buffer]:
        return [self.codes, self.scales, *([self.zeros] if self.zeros else [])]

    @property
    def word_terms(self) -> int:
        return 32 // self.form.bits

    def block_size(self, buffer: Buffer) -> int:
        """Return the elements that one block of a strip has in the buffer."""
        return self.lanes * (self.form.block // self.word_terms if buffer is self.codes else 1)

    def _start(self, buffer: Buffer, strip: Index, block: IndexLike) -> Index:
        return (strip * self.form.blocks + block) * self.block_size(buffer)

    def word(self, strip: Index, block: Index, term: Index) -> Expr:
        """Load the words that hold this term of the block."""
        start = self._start(self.codes, strip, block)
        return Load(self.codes, start + term // self.word_terms * self.lanes + lane(self.lanes))

    def number(self, buffer: Buffer, strip: Index, block: Index) -> Expr:
        """Load the scales or the zero points of a block, as float32."""
        return cast(Load(buffer, self._start(buffer, strip, block) + lane(self.lanes)), FLOAT32)

    def as_bytes(self, word: Expr, term: int) -> Expr:
        """Return the codes of four terms from this one on, one in each byte."""
        return _masked(_shifted(word, self._place(term)), ((1 << self.form.bits) - 1) * 0x01010101)

    def centred(self, word: Expr, term: int, zero: Expr) -> Expr:
        """Return a term's code less the zero point, as float32.

        The code stays where it is in its half of the word. It gets the exponent at which its lowest bit is worth 1,
        so a single subtraction both converts it and takes off a whole zero point.
        """
        half, place = divmod(self._place(term), 16)
        power = FRACTION_BITS[FLOAT32] - place
        codes, mask = _shifted(word, 16 * half), ((1 << self.form.bits) - 1) << place
        exponent = (EXPONENT_BIAS[FLOAT32] + power) << FRACTION_BITS[FLOAT32]
        if self.lanes >= _TERNARY_LANES:
            raised = Reinterpret(Binary("or", _masked(codes, mask), codes.like(exponent)), FLOAT32)
        else:  # the half's codes share the setting of every exponent bit, and each one's mask keeps its own
            raised = Reinterpret(_masked(Binary("or", codes, codes.like(_EXPONENT_MASK)), exponent | mask), FLOAT32)
        if self.zeros and self.zeros.dtype.is_float:
            return raised - 2.0**power - zero
        return raised - (zero + 2.0**power)

    def _place(self, term: int) -> int:
        """Return the lowest bit of a term's code in its word."""
        slot, byte = divmod(term % self.word_terms, GROUP)
        return 8 * byte + slot * self.form.bits

    def stream(self, builder: Builder, strips: Sequence[Index], at: Progress, ahead: int) -> None:
        """Prefetch for one block of these strips: see `Streams`."""
        for buffer in self.buffers:
            size, start = self.block_size(buffer), self._start(buffer, strips[0], 0)
            length = size * self.form.blocks
            Streams(buffer, start, len(strips), length, length).prefetch(builder, at, size, ahead)

    def prefetch_share(self, builder: Builder, strip: Index, strips: int, share: Index, shares: int) -> None:
        """Prefetch one of so many shares of the strips from this one on. A few shares cover only their starts."""
        whole = self.form.blocks * self.block_size(self.codes) * self.codes.dtype.bytes
        least_shares = ceil_divide(whole, _LONGEST_BURST * LINE_BYTES)
        for buffer in self.buffers:
            line = LINE_BYTES // buffer.dtype.bytes
            lines = ceil_divide(self.form.blocks * self.block_size(buffer), line * larger(shares, least_shares))
            with builder.loop("line", lines) as number:
                for later in range(strips):
                    builder.prefetch(buffer, self._start(buffer, strip + later, 0) + (share * lines + number) * line)

    def pack(self, parts: Sequence[Operand]) -> tuple[Function, ...]:
        numbers = map(self._pack_numbers, self.buffers[1:], parts[1:])
        return (self._pack_codes(parts[0]), *numbers)

    def unpackers(self) -> list[Callable[[Indices], Expr]]:
        """Return what undoes `pack` for an element of each part."""
        return [partial(self._unpack, buffer) for buffer in self.buffers]

    def _unpack(self, buffer: Buffer, at: Indices) -> Expr:
        (column, position), bits = at, self.form.bits
        start = self._start(buffer, column // self.lanes, 0) + column % self.lanes
        if buffer.dtype.is_float:
            return Load(buffer, start + position * self.lanes)
        byte: Expr = Const(0, UINT32)
        for slot in range(8 // bits):
            if buffer is self.codes:
                word, term = Load(buffer, start + position // 4 * self.lanes), position % 4 * (8 // bits) + slot
                place = cast(IndexValue(8 * (term % GROUP) + term // GROUP * bits), UINT32)  # as in `_place`
                code = _masked(Binary("shift_right", word, place), (1 << bits) - 1)
            else:
                block = least(position * (8 // bits) + slot, self.form.blocks - 1)
                code = cast(Load(buffer, start + block * self.lanes), UINT32)
            byte = Binary("or", byte, Binary("shift_left", code, code.like(slot * bits)))
        return cast(byte, UINT8)

    def _column(self, strip: Index, within: Index) -> Index:
        """Return a lane's column. Lanes past the last column repeat it."""
        return least(strip * self.lanes + within, self.columns - 1)

    def _pack_codes(self, source: Operand) -> Function:
        builder, bits = Builder("pack_codes", self.count), self.form.bits
        (strip,) = builder.item
        with builder.loop("word", source.view.shape[1] // 4) as number:
            start = self._start(self.codes, strip, 0) + number * self.lanes
            with builder.loop("column", self.lanes) as within:
                word = Word(source.load((self._column(strip, within), number * 4 + lane(4))))
                builder.store(self.codes, start + within, word)
            words, moved = builder.let(Load(self.codes, start + lane(self.lanes))), Const(0, UINT32).like(0)
            for term in range(self.word_terms):
                code = _masked(_shifted(words, term * bits), (1 << bits) - 1)
                moved = Binary("or", moved, Binary("shift_left", code, code.like(self._place(term))))
            builder.store(self.codes, start + lane(self.lanes), moved)
        return builder.finish()

    def _pack_numbers(self, buffer: Buffer, source: Operand) -> Function:
        builder = Builder(f"pack_{buffer.name}", self.count)
        (strip,) = builder.item
        with builder.loop("block", self.form.blocks) as block, builder.loop("column", self.lanes) as within:
            column = self._column(strip, within)
            if buffer.dtype.is_float:
                value = source.load((column, block))
            else:
                value = cast(self.form.code(source.load((column, block * self.form.bits // 8)), block), buffer.dtype)
            builder.store(buffer, self._start(buffer, strip, block) + within, value)
        return builder.finish()


def _shifted(word: Expr, bits: int) -> Expr:
    return Binary("shift_right", word, word.like(bits)) if bits else word


def _masked(word: Expr, mask: int) -> Expr:
    return Binary("and", word, word.like(mask))
