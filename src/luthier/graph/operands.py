"""A tensor as a kernel sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.graph.layouts import View
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, IndexLike
from luthier.ir.loops import Buffer, Load


@dataclass(frozen=True)
class Operand:
    """A tensor in memory. Kernels reach it through the view alone, and touch nothing outside it."""

    buffer: Buffer
    view: View

    def address(self, indices: Sequence[IndexLike]) -> Index:
        return self.view.address(indices)

    def load(self, indices: Sequence[IndexLike]) -> Expr:
        return Load(self.buffer, self.address(indices))

    def store(self, builder: Builder, indices: Sequence[IndexLike], value: Expr) -> None:
        builder.store(self.buffer, self.address(indices), value)
