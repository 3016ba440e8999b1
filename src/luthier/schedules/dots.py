"""What one instruction of a register tile multiplies and adds: single numbers, or words of bytes or bfloat16s."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from luthier.graph.layouts import Layout, storage_of
from luthier.graph.operands import Operand, within_float16
from luthier.graph.operators.products import has_narrow_weights
from luthier.graph.tasks import Step, Task
from luthier.ir.expressions import Binary, Cast, Const, Expr, MultiplyAdd, Reinterpret, cast, guarded
from luthier.ir.fragments import MatrixInstruction, instruction_for
from luthier.ir.index import Index, Indices, lane, least
from luthier.ir.loops import DotAdd, Halve, Load, Word
from luthier.ir.types import (
    BY_NAME,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
)
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide
from luthier.target.hardware import Target

# The most terms that are summed in float16. Such a sum is typically wrong by 0.15% of its size.
LONGEST_RUN = 128


@dataclass(frozen=True)
class Dot:
    """A multiply-add instruction. Each step takes a word of `group` adjacent terms; the default takes one float."""

    element: str = "float32"  # of the left side
    group: int = 1
    total: DType = FLOAT32
    instructions: float = 1  # for a product of vectors
    spare: int = 1  # registers for each operand that is held
    packed: DType = FLOAT32  # what a lane of weights is when it is multiplied
    narrow: DType | None = None  # of weights that stay in 8 or 16 bits in their panels, and are widened to float32
    has_zero: bool = False  # whether those have zero points
    matrix: MatrixInstruction | None = (
        None  # if rows are multiplied together. A step is then its depth, as one wide word
    )

    @property
    def stored(self) -> DType:
        """The type of the weights in panels."""
        return self.narrow or self.packed

    def widening_cost(self, target: Target) -> int:
        """Return the micro-operations that widen a vector of weights."""
        if self.narrow == FLOAT16:
            return 2 if target.converts_float16 else 14
        return 2 + 2 * self.has_zero if self.narrow else int(self == PAIRS)

    @property
    def running(self) -> DType:
        """The type of the accumulators in registers."""
        return FLOAT16 if self.packed == FLOAT16 else self.total

    @property
    def size(self) -> int:
        """Bytes of an element of the left side."""
        return BY_NAME[self.element].bytes if self.element in BY_NAME else 1

    def lanes(self, target: Target) -> int:
        return target.lanes(self.running.bytes)

    def cost(self, terms: int) -> float:
        """Return the instructions for one product of vectors, with its share of the nine that end a float16 run."""
        return 1 + 9 / LONGEST_RUN if self.running != self.total and terms > LONGEST_RUN else self.instructions

    def factor(self, value: Expr) -> Expr:
        """Convert a value to the type that the instruction multiplies."""
        if self.packed != FLOAT16:
            return cast(value, self.packed)
        is_stored_so = isinstance(value, Cast) and value.operands[0].dtype == FLOAT16
        return value.operands[0] if is_stored_so else cast(within_float16(value), FLOAT16)

    @property
    def suffix(self) -> str:
        """The element type, as a suffix for an algorithm's name."""
        if self.narrow:
            return f" {self.narrow} weights"
        if self == PAIRS:
            return " int8 widened"
        element = "" if self.size == 4 else f" {self.element.replace('float', 'f').removeprefix('u')}"
        return f"{element} {self.matrix}" if self.matrix else element

    @property
    def words(self) -> int:
        """The 32-bit words of a step."""
        return self.matrix.depth if self.matrix else 1

    @property
    def band(self) -> int:
        """The rows that are multiplied together."""
        return self.matrix.rows if self.matrix else 1

    def steps(self, depth: int) -> int:
        return ceil_divide(depth, self.group)

    def add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        if self.packed.is_float:
            return MultiplyAdd(left, right, total)
        return DotAdd(self.element if self.group > 1 else self.packed.name, left, right, total)

    def _start(self, step: Index, depth: int) -> Index:
        """Return a word's first term. One that would overrun starts earlier, with zeros for its first weights."""
        return least(step * self.group, max(depth - self.group, 0))

    def left(self, source: Operand, at: Callable[[Index], Indices], step: Index, depth: int) -> Expr:
        """Load the left word of a step. `at` maps a position in the reduction to indices of the source."""
        if self.group == 1:
            return self.factor(source.load(at(step)))
        terms = lane(min(self.group, depth))
        if self.matrix and terms.lanes < self.group:  # the repeats meet zeros
            terms = least(lane(self.group), depth - 1)
        return Word(Load(source.buffer, source.address(at(self._start(step, depth) + terms))))

    def right(self, element: Callable[[Index], Expr], step: Index, depth: int) -> Expr:
        """Return the right word of a step, for packing. `element` gives the weight at a position in the reduction."""
        if self.group == 1:
            return element(step) if self.narrow else self.factor(element(step))
        word: Expr = Const(0, self.packed)
        for number in range(min(self.group, depth)):
            position = self._start(step, depth) + number
            value = guarded((position - step * self.group,), element(position), 0)
            word = Binary("or", word, self.placed(value, number))
        return word

    def placed(self, value: Expr, number: int) -> Expr:
        """Return a word with this value in slot `number`, and zeros in the others."""
        bits = Halve(value) if value.dtype == FLOAT32 else Reinterpret(value, UINT8)
        return Binary("shift_left", cast(bits, self.packed), Const(8 * bits.dtype.bytes * number, self.packed))


FLOATS = Dot()
DOUBLES = Dot("float64", total=FLOAT64, packed=FLOAT64)
HALVES = Dot("float16", packed=FLOAT16)
# Bytes that were stored widened, against pairs of int8s. The addition is apart from the product, and overlaps it.
PAIRS = Dot("uint16", 2, INT32, 1.25, packed=UINT16)


def dot_for(target: Target, dtype: DType, layout: Layout) -> Dot:
    """Return the instruction for a product whose left side has this type and layout."""
    if dtype == FLOAT64:
        return DOUBLES
    if storage_of(layout) == "u16":
        return PAIRS
    if dtype.bytes == 1 and target.has_lane_products and not (target.has_byte_products and dtype == INT8):
        return widening(dtype)
    if dtype.bytes == 1:
        # Without the instruction, even and odd bytes are widened and multiplied apart, so nothing saturates.
        instructions, spare = (1, 1) if target.has_byte_products else (4, 2)
        return Dot(dtype.name, 4, INT32, instructions, spare, UINT32)
    return {"bf16": Dot("bfloat16", 2, packed=UINT32), "f16": HALVES}.get(storage_of(layout), FLOATS)


def dot_of(task: Task, weight: int, target: Target, layout: Layout) -> Dot:
    """Return the instruction for the task's product with these weights, whose left side has this layout."""
    step = next(step for step in task.steps if step.kind == "anchor" and step.inputs[1] == weight)
    left, right, *zero = (task.tensors[number].dtype for number in step.inputs)
    dot = dot_for(target, left, layout)
    # Bytes get their scale after the sum, which float16 could not hold.
    if has_narrow_weights(left, right) and (dot == FLOATS or (dot == HALVES and right.bytes == 1)):
        return Dot(narrow=right, has_zero=bool(zero))
    return dot


def choose_matrix(choose: Choose, target: Target, dot: Dot, rows: int) -> Dot:
    """Choose between a dot product of words and the matrix instruction for its elements, if the target has one."""
    matrix = instruction_for(target.matrix_instructions, BY_NAME[dot.element]) if dot.element in BY_NAME else None
    if matrix and dot.group > 1 and choose("matrix_instruction", (rows > 1, rows <= 1)):
        return replace(dot, group=matrix.terms, packed=UINT64, matrix=matrix)
    return dot


def widening(dtype: DType) -> Dot:
    """Return the product that widens bytes to int16 and sums in int32, so that nothing saturates."""
    return Dot(dtype.name, 1, INT32, packed=INT16)


def is_tiled(task: Task, step: Step, or_bytes: bool) -> bool:
    """Whether a product is of float32, or of bytes against int8."""
    left, right = (task.tensors[number].dtype for number in step.inputs[:2])
    return left == FLOAT32 or (or_bytes and left in (INT8, UINT8) and right == INT8)


def element_size(dtype: DType, layout: Layout) -> int:
    return 2 if storage_of(layout) else dtype.bytes
