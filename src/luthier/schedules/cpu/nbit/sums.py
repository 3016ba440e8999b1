"""The inner loops of a product with n-bit weights: unpacking them, and summing a register tile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, product

from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, MultiplyAdd, cast
from luthier.ir.index import Index, IndexLike, lane, least
from luthier.ir.loops import Buffer, DotAdd, Load, Shuffle
from luthier.ir.types import FLOAT32, INT32, UINT32
from luthier.schedules.cpu.half_tiles import tile_for
from luthier.schedules.cpu.nbit.activations import Rounded
from luthier.schedules.cpu.nbit.weights import GROUP, Strips
from luthier.schedules.cpu.streams import Progress
from luthier.schedules.cpu.tiles import Grid, Tile, TileShape
from luthier.schedules.dots import FLOATS, Dot
from luthier.schedules.splitting import pieces
from luthier.target.hardware import Target

_BYTE_TERMS, _FLOAT_TERMS, _PANEL_TERMS = 32, 8, 4  # in one turn of an innermost loop
_SHORT_STEPS = 2  # in one turn of a loop that sums int16s


@dataclass(frozen=True)
class UnsignedWeights(Dot):
    """x86 multiplies unsigned bytes by signed ones, and here it is the weights that are unsigned."""

    def add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return DotAdd(self.element, right, left, total)


def dot_of(target: Target, bits: int, rounded: bool) -> Dot:
    """Return the instruction that multiplies. On ARM without `sdot`, floats are as fast as widened bytes."""
    if not rounded or (target.has_lane_products and not target.has_byte_products):
        return FLOATS
    if target.has_lane_products:
        return Dot("int8", GROUP, INT32, packed=UINT32)
    if target.has_byte_products:
        return UnsignedWeights("uint8", GROUP, INT32, packed=UINT32)
    element, instructions = ("uint4", 2) if bits < 8 else ("uint8", 4)
    return UnsignedWeights(element, GROUP, INT32, instructions, packed=UINT32)


def code_offset(dot: Dot, weights: Strips, in_panel: bool) -> int:
    """Return what is taken off each code, so that it fits an instruction that multiplies signed bytes.

    A panel of fragments loses a shared zero point, so that sums start from zero and need no shuffle.
    """
    if dot.element == "int8" and weights.form.bits == 8:
        return 128
    return weights.form.zero if dot.matrix and in_panel and not weights.zeros else 0


@dataclass(frozen=True)
class Region:
    """The weights that a tile meets: some strips, and their blocks from `begin` up to `end`."""

    strips: Sequence[Index]
    begin: Index
    end: Index


@dataclass(frozen=True)
class Sums:
    builder: Builder
    weights: Strips
    shape: TileShape  # with the instruction that multiplies
    left: Callable[[Index, Index], Expr]  # by row and term: a float, or a word of bytes
    rounded: Rounded | None  # if bytes are multiplied
    panel: Buffer | None  # scratch for the unpacked weights, unless each tile unpacks them in registers
    ahead: int  # how many blocks ahead of its unpacking a strip is prefetched
    turns: int  # the tiles that meet a region

    @property
    def _offset(self) -> int:
        return code_offset(self.shape.dot, self.weights, self.panel is not None)

    def unpack(self, region: Region) -> None:
        """Fill the panel, if there is one: with bytes as they are coded, or with floats that have their scale."""
        builder, weights = self.builder, self.weights
        if self.panel is None:
            return
        for block, count in self._blocks(region):
            weights.stream(builder, region.strips, Progress(Index.of(0), Index.of(0), 1, block), self.ahead)
            for number, strip in enumerate(region.strips):
                zero = self._zero(strip, block)
                scale = builder.let(weights.number(weights.scales, strip, block))
                for start, terms in self._turns(count):
                    for term, value in zip(terms, self._unpacked(strip, block, start, terms, zero), strict=True):
                        place = self._in_panel(region, block * weights.form.block + start + term, number)
                        builder.store(self.panel, place, value if self.rounded else value * scale)

    def add(self, tile: Tile, region: Region, rows: Sequence[Index], turn: Index) -> None:
        """Add the region's products with these rows to a tile of floats, which is number `turn` to meet it."""
        if self.panel and not self.rounded:
            self._add_floats(tile, region, rows)
            return
        for block, count in self._blocks(region):
            if self.ahead and not self.panel:
                self.weights.stream(
                    self.builder, region.strips, Progress(Index.of(0), turn, self.turns, block), self.ahead
                )
            with self._block_sums(region, rows, block) as sums:
                self._sum_block(sums, region, rows, block, count)
                self._scale_into(tile, sums, region, rows, block)

    def _blocks(self, region: Region) -> Iterator[tuple[Index, int]]:
        """Loop over the region's blocks, yielding each one's number and its count of terms."""
        whole, rest = divmod(self.weights.form.depth, self.weights.form.block)
        if whole:
            with self.builder.loop("block", least(region.end, whole), region.begin) as block:
                yield block, self.weights.form.block
        if rest:
            with self.builder.when(region.end - whole - 1):
                yield Index.of(whole), rest

    def _turns(self, count: int) -> Iterator[tuple[Index, range]]:
        """Loop over a block in whole words, yielding a turn's first term and, from there, that of each step."""
        size = _BYTE_TERMS if self.rounded else max(_FLOAT_TERMS, self.weights.word_terms)
        for start, terms in pieces(self.builder, count, size):
            yield start, range(0, terms, self.shape.dot.group)

    def _zero(self, strip: Index, block: Index) -> Expr:
        weights = self.weights
        if weights.zeros is None:
            return Const(weights.form.zero, FLOAT32)
        return self.builder.let(weights.number(weights.zeros, strip, block))

    def _unpacked(self, strip: Index, block: Index, start: Index, terms: range, zero: Expr) -> Iterator[Expr]:
        """Return the vector of weights for each step of a turn, without their scale."""
        vectors = self._decoded(strip, block, start, range(0, len(terms) * terms.step, min(terms.step, GROUP)), zero)
        if not self.shape.dot.matrix:
            return vectors
        by_column = [(word, column) for column in range(self.shape.lanes) for word in range(2)]
        return (Shuffle(first, next(vectors), by_column) for first in vectors)

    def _decoded(self, strip: Index, block: Index, start: Index, terms: range, zero: Expr) -> Iterator[Expr]:
        """Yield a vector of floats, or of words of bytes, for each of these terms."""
        weights, offset = self.weights, self._offset
        for term in terms:
            if term % weights.word_terms == 0:
                word = self.builder.let(weights.word(strip, block, start + term))
            if not self.rounded:
                yield weights.centred(word, term, zero)
            elif offset:  # raised first, so that no byte borrows from the next
                raised = word if offset == 128 else weights.as_bytes(word, term) + (128 - offset) * 0x01010101
                yield Binary("xor", raised, word.like(0x80808080))
            else:
                yield weights.as_bytes(word, term)

    def _in_panel(self, region: Region, term: Index, strip: int) -> Index:
        step = (term - region.begin * self.weights.form.block) // self.shape.dot.group
        words = self.shape.lanes * self.shape.dot.words
        return (step * self.shape.vectors + strip) * words + lane(words)

    def _from_panel(self, region: Region, term: Index) -> list[Expr]:
        assert self.panel
        return [Load(self.panel, self._in_panel(region, term, number)) for number in range(len(region.strips))]

    def _add_floats(self, tile: Tile, region: Region, rows: Sequence[Index]) -> None:
        """Add a panel of floats, in which blocks no longer matter."""
        builder, form = self.builder, self.weights.form

        def add(start: Index, count: int) -> None:
            terms = [start + term for term in range(count)]
            steps = [([self.left(row, term) for row in rows], self._from_panel(region, term)) for term in terms]
            tile.add_steps(self.shape, steps)

        (turns, rest), in_block = divmod(form.depth, _PANEL_TERMS), form.block // _PANEL_TERMS
        if turns:
            with builder.loop("depth", least(region.end * in_block, turns), region.begin * in_block) as turn:
                add(turn * _PANEL_TERMS, _PANEL_TERMS)
        if rest:
            with builder.when(region.end - form.blocks):
                add(Index.of(turns * _PANEL_TERMS), rest)

    @contextmanager
    def _block_sums(self, region: Region, rows: Sequence[Index], block: Index) -> Iterator[Tile]:
        """Yield a tile for one block's sums. They start from what remains of a shared zero point."""
        builder, weights = self.builder, self.weights
        sums = tile_for(builder, len(rows), len(region.strips) * self.shape.lanes, self.shape, weights.form.block)
        if self.rounded and weights.zeros is None and not 0 < self._offset == weights.form.zero:
            for row, totals in zip(rows, sums.totals, strict=True):
                shift = builder.let(self.rounded.number(self.rounded.sums, row, block))
                for total in totals:
                    builder.assign(total, shift)
        with sums.summing():
            yield sums

    def _sum_block(self, sums: Tile, region: Region, rows: Sequence[Index], block: Index, count: int) -> None:
        """Sum one block without its scales."""
        builder, shape, strips = self.builder, self.shape, region.strips
        zeros = [self._zero(strip, block) for strip in strips]
        for start, terms in self._turns(count):
            first = block * self.weights.form.block + start
            unpacked = [self._unpacked(strip, block, start, terms, zeros[n]) for n, strip in enumerate(strips)]
            # Sums of int16s hold one turn at most: 16 products of 15 and 127.
            is_short = shape.dot.element == "uint4"
            turn = Tile(builder, len(rows), len(strips) * shape.lanes, shape.lanes, dot=shape.dot) if is_short else sums
            for group in self._groups(terms, is_short):
                lefts = [[self.left(row, first + term) for row in rows] for term in group]
                rights = [
                    self._from_panel(region, first + term) if self.panel else [*map(next, unpacked)] for term in group
                ]
                turn.add_steps(shape, list(zip(lefts, rights, strict=True)))
            if is_short:
                for total, pair in zip(chain(*sums.totals), chain(*turn.totals), strict=True):
                    builder.assign(total, DotAdd("int16 pairs", pair, pair.like(0x00010001), total))

    def _groups(self, terms: range, is_short: bool) -> Iterator[Sequence[IndexLike]]:
        """Yield a turn's steps, a few at a time."""
        if is_short and self.panel:  # unrolled, LLVM would finish one sum after another, and spill their operands
            for start, count in pieces(self.builder, len(terms), _SHORT_STEPS):
                yield [(start + step) * terms.step for step in range(count)]
        else:  # a vector of left values lasts four steps
            yield from (terms[at : at + 4] for at in range(0, len(terms), 4))

    def _scale_into(self, tile: Tile, sums: Tile, region: Region, rows: Sequence[Index], block: Index) -> None:
        weights, rounded, strips = self.weights, self.rounded, region.strips

        def by_column(buffer: Buffer) -> Grid:
            return tile.arranged([[weights.number(buffer, strip, block) for strip in strips]] * len(rows))

        def by_row(buffer: Buffer) -> Grid:
            assert rounded
            return tile.arranged([[rounded.number(buffer, row, block)] * len(strips) for row in rows])

        scales, steps = by_column(weights.scales), by_row(rounded.scales) if rounded else None
        corrections = (by_column(weights.zeros), by_row(rounded.sums)) if rounded and weights.zeros else ()
        for vector, row in product(range(len(strips)), range(len(tile.held))):
            value, scale, total = cast(sums.held[row][vector], FLOAT32), scales[row][vector], tile.held[row][vector]
            if corrections:
                zero, row_sum = (grid[row][vector] for grid in corrections)
                value = MultiplyAdd(zero - self._offset if self._offset else zero, row_sum, value)
            self.builder.assign(total, MultiplyAdd(value, scale * steps[row][vector] if steps else scale, total))
