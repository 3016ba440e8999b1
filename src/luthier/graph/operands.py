"""A tensor as a kernel sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.graph.layouts import IMAGE, View, storage_of
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, Reinterpret, cast, maximum, minimum
from luthier.ir.index import Index, IndexLike
from luthier.ir.loops import Buffer, Halve, Load
from luthier.ir.types import FLOAT32, UINT8, UINT32, DType

LARGEST_FLOAT16 = 65504.0


def within_float16(value: Expr) -> Expr:
    """Clamp to float16's finite range, since an infinity from a mask of -1e9 would lead to NaNs. A NaN stays one."""
    return minimum(value.like(LARGEST_FLOAT16), maximum(value.like(-LARGEST_FLOAT16), value))


@dataclass(frozen=True)
class Operand:
    """A tensor in memory. Kernels reach it through the view alone, and touch nothing outside it."""

    buffer: Buffer
    view: View

    def address(self, indices: Sequence[IndexLike]) -> Index:
        return self.view.address(indices)

    @property
    def dtype(self) -> DType:
        """The type of the values that are loaded and stored, which may differ from the type in memory."""
        return {"": self.buffer.dtype, "u16": UINT8}.get(storage_of(self.view.layout), FLOAT32)

    @staticmethod
    def of(name: str, dtype: DType, view: View) -> "Operand":
        if view.layout == IMAGE:
            return Operand(Buffer(name, dtype, view.span, "image", view.shape[-1]), view)
        return Operand(Buffer(name, view.element(dtype), view.span), view)

    def load(self, indices: Sequence[IndexLike]) -> Expr:
        value = Load(self.buffer, self.address(indices))
        if storage_of(self.view.layout) == "bf16":
            return Reinterpret(Binary("shift_left", cast(value, UINT32), Const(16, UINT32)), FLOAT32)
        return cast(value, self.dtype)

    def store(self, builder: Builder, indices: Sequence[IndexLike], value: Expr) -> None:
        if (storage := storage_of(self.view.layout)) == "u16":
            value = cast(value, self.buffer.dtype)
        elif storage:
            value = Halve(value) if storage == "bf16" else cast(within_float16(value), self.buffer.dtype)
        builder.store(self.buffer, self.address(indices), value)
