"""How n-bit weights are stored in a graph, which is as ONNX Runtime's MatMulNBits stores them."""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.ir.expressions import Binary, Expr, IndexValue, cast, maximum
from luthier.ir.index import Index, Indices
from luthier.ir.tensors import Shape, Tensor
from luthier.ir.types import FLOAT32, INT32

LARGEST_BYTE = 127  # of rounded activations
_LEAST_PEAK = 1e-36  # a smaller one would make its factor infinite


@dataclass(frozen=True)
class Encoding:
    """Lines of `depth` weights. A weight is (code - zero point) * scale, and each `block` of them shares those two.

    They come as two or three tensors, the parts, whose last axis runs along a line:
    the unsigned codes, packed in bytes from the lowest bits up, and padded to whole blocks;
    the scales, as floats; and the zero points, as floats or packed like codes. Without those, all are `zero`.
    """

    bits: int
    block: int
    depth: int
    zero: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    def bytes_for(self, codes: int) -> int:
        return -(-codes * self.bits // 8)

    def checked_lines(self, parts: Sequence[Tensor]) -> Shape:
        """Return the shape of the axes that count lines. Raises ValueError if a part does not fit."""
        lines = parts[0].shape[:-1]
        for part, count in zip(parts, (self.blocks * self.block, self.blocks, self.blocks), strict=False):
            wanted = (*lines, count if part.dtype.is_float else self.bytes_for(count))
            if part.shape != wanted:
                raise ValueError(f"a part of its weights has the shape {list(part.shape)}, and needs {list(wanted)}")
        return lines

    def code(self, byte: Expr, position: Index) -> Expr:
        """Return the code at this position of a line, as int32, given the byte that holds it."""
        wide, shift = cast(byte, INT32), position % (8 // self.bits) * self.bits
        shifted = Binary("shift_right", wide, cast(IndexValue(shift), INT32))
        return wide if self.bits == 8 else Binary("and", shifted, wide.like((1 << self.bits) - 1))

    def weight(self, parts: Sequence[Tensor], line: Indices, term: Index) -> Expr:
        def number(part: Tensor, position: Index) -> Expr:
            if part.dtype.is_float:
                return cast(part[*line, position], FLOAT32)
            return cast(self.code(part[*line, position // (8 // self.bits)], position), FLOAT32)

        codes, scales, *zeros = parts
        zero = number(zeros[0], term // self.block) if zeros else self.zero
        return (number(codes, term) - zero) * number(scales, term // self.block)


def byte_factor(peak: Expr) -> Expr:
    """Return what takes a block of activations with this largest magnitude to the range of int8."""
    return LARGEST_BYTE / maximum(peak.like(_LEAST_PEAK), peak)
