"""What one instruction of a register tile multiplies and adds: floats, or words of bytes or of bfloat16s."""

from collections.abc import Callable
from dataclasses import dataclass

from luthier.graph.layouts import Layout, storage_of
from luthier.graph.operands import Operand
from luthier.graph.tasks import Step, Task
from luthier.ir.expressions import Binary, Const, Expr, MultiplyAdd, Reinterpret, cast, guarded
from luthier.ir.index import Index, Indices, lane, least
from luthier.ir.loops import DotAdd, Halve, Load, Word
from luthier.ir.types import FLOAT32, INT8, INT32, UINT8, UINT32, DType
from luthier.schedules.splitting import ceil_divide
from luthier.target.hardware import Target


@dataclass(frozen=True)
class Dot:
    """A step of a sum takes a word of `group` neighbouring terms. The plain one takes a single float."""

    element: str = "float32"  # of the left side
    group: int = 1
    total: DType = FLOAT32
    instructions: int = 1  # for a product of vectors
    spare: int = 1  # registers for each operand that is held

    @property
    def packed(self) -> DType:
        return FLOAT32 if self.group == 1 else UINT32

    @property
    def suffix(self) -> str:
        """For the name of an algorithm."""
        return "" if self.group == 1 else f" {self.element.replace('bfloat', 'bf').removeprefix('u')}"

    def steps(self, depth: int) -> int:
        return ceil_divide(depth, self.group)

    def add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return MultiplyAdd(left, right, total) if self.group == 1 else DotAdd(self.element, left, right, total)

    def _start(self, step: Index, depth: int) -> Index:
        """A last word that would pass the end starts earlier instead, and its first weights are zeros."""
        return least(step * self.group, max(depth - self.group, 0))

    def left(self, source: Operand, at: Callable[[Index], Indices], step: Index, depth: int) -> Expr:
        """`at` gives the place in the source of a position along the depth."""
        if self.group == 1:
            return source.load(at(step))
        return Word(Load(source.buffer, source.address(at(self._start(step, depth) + lane(min(self.group, depth))))))

    def right(self, element: Callable[[Index], Expr], step: Index, depth: int) -> Expr:
        """The word to pack, from the weight at each position along the depth."""
        if self.group == 1:
            return element(step)
        word: Expr = Const(0, UINT32)
        for number in range(min(self.group, depth)):
            position = self._start(step, depth) + number
            value = guarded((position - step * self.group,), element(position), 0)
            word = Binary("or", word, self.placed(value, number))
        return word

    def placed(self, value: Expr, number: int) -> Expr:
        """A word that holds this one value."""
        bits = Halve(value) if value.dtype == FLOAT32 else Reinterpret(value, UINT8)
        return Binary("shift_left", cast(bits, UINT32), Const(32 // self.group * number, UINT32))


FLOATS = Dot()


def dot_for(target: Target, dtype: DType, layout: Layout) -> Dot:
    """For a product whose left side has this type and lies like this."""
    if dtype.bytes == 1:
        # Without the instruction, even and odd bytes are widened and multiplied apart, so nothing saturates.
        return Dot(dtype.name, 4, INT32) if target.has_byte_products else Dot(dtype.name, 4, INT32, 4, 2)
    return Dot("bfloat16", 2) if storage_of(layout) == "bf16" else FLOATS


def is_tiled(task: Task, step: Step, or_bytes: bool) -> bool:
    """Whether a product is of float32, or of bytes against int8."""
    left, right = (task.tensors[number].dtype for number in step.inputs)
    return left == FLOAT32 or (or_bytes and left in (INT8, UINT8) and right == INT8)


def element_size(dtype: DType, layout: Layout) -> int:
    return 2 if storage_of(layout) else dtype.bytes
