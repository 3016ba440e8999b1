"""Matrix instructions, which multiply small matrices whose parts lie in the lanes of one thread or of a warp.

A fragment is one thread's part of such a matrix, as a vector. Only this file knows which lane holds what.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from luthier.ir.expressions import Expr
from luthier.ir.index import Index, IndexLike, Indices, lane
from luthier.ir.loops import Word
from luthier.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType

Place = tuple[Index, Index]


@dataclass(frozen=True)
class Fragment:
    """How a matrix is shared out. Each lane holds 32 bits: a total, or a word of `group` adjacent terms."""

    lanes: int
    place: Callable[[Index, Index], Place]  # from (thread, lane)
    group: int = 1

    def load(self, word: Callable[[Index, Index], Expr], thread: IndexLike = 0) -> Expr:
        """Return a thread's fragment, given the word or the total at each place."""
        return word(*self.place(Index.of(thread), lane(self.lanes)))

    def load_terms(self, term: Callable[[Index, Index], Expr], thread: IndexLike = 0) -> Expr:
        """Like `load`, given single terms by their row or column and their position in the sum."""
        slot = lane(self.lanes * self.group)
        line, word = self.place(Index.of(thread), slot // self.group)
        return Word(term(line, word * self.group + slot % self.group))

    def places(self, thread: IndexLike = 0) -> list[Place]:
        """Return the place of each of a thread's lanes, for storing them."""
        return [self.place(Index.of(thread), Index.of(number)) for number in range(self.lanes)]


@dataclass(frozen=True)
class MatrixInstruction:
    """Adds `rows` by `columns` dot products, each of `depth` words, to their totals."""

    name: str  # by which a target offers it
    element: DType
    total: DType
    rows: int
    columns: int
    depth: int
    threads: int  # neighbours that share the matrices. The maps take a thread's number among them
    left_place: Callable[[Index, Index], Place]  # (row, word)
    right_place: Callable[[Index, Index], Place]  # (column, word)
    total_place: Callable[[Index, Index], Place]  # (row, column)
    has_unsigned_right: bool = False

    @property
    def group(self) -> int:
        """The terms in a word."""
        return 4 // self.element.bytes

    @property
    def terms(self) -> int:
        return self.depth * self.group

    @property
    def left(self) -> Fragment:
        return Fragment(self.rows * self.depth // self.threads, self.left_place, self.group)

    @property
    def right(self) -> Fragment:
        return Fragment(self.columns * self.depth // self.threads, self.right_place, self.group)

    @property
    def totals(self) -> Fragment:
        return Fragment(self.rows * self.columns // self.threads, self.total_place)

    def __str__(self) -> str:
        return self.name


class MatrixAdd(Expr):
    """A fragment of totals plus the product of two fragments of words. Threads that share them compute it together."""

    def __init__(self, instruction: MatrixInstruction, left: Expr, right: Expr, total: Expr) -> None:
        super().__init__(instruction.total, (left, right, total))
        self.instruction = instruction
        self.lanes = instruction.totals.lanes

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return MatrixAdd(self.instruction, *operands)


def _by_rows(thread: Index, slot: Index) -> Place:
    return slot // 2, slot % 2


# In a warp, each four neighbouring threads share a row or a column.
def _warp_left(thread: Index, slot: Index) -> Place:
    return thread // 4 + slot % 2 * 8, thread % 4 + slot // 2 * 4


def _warp_right(thread: Index, slot: Index) -> Place:
    return thread // 4, thread % 4 + slot * 4


def _warp_total(thread: Index, slot: Index) -> Place:
    return thread // 4 + slot // 2 * 8, thread % 4 * 2 + slot % 2


SMMLA = MatrixInstruction("smmla", INT8, INT32, 2, 2, 2, 1, _by_rows, _by_rows, _by_rows)
BFMMLA = replace(SMMLA, name="bfmmla", element=BFLOAT16, total=FLOAT32)
MMA_F16 = MatrixInstruction("m16n8k16", FLOAT16, FLOAT32, 16, 8, 8, 32, _warp_left, _warp_right, _warp_total)
MMA_S8 = replace(MMA_F16, name="m16n8k32", element=INT8, total=INT32)
MMA_U8 = replace(MMA_S8, name="m16n8k32.u8", has_unsigned_right=True)
INSTRUCTIONS = {instruction.name: instruction for instruction in (SMMLA, BFMMLA, MMA_F16, MMA_S8)}


def instruction_for(offered: Sequence[str], element: DType) -> MatrixInstruction | None:
    """Return the instruction for this element type among those that a target offers, if there is one."""
    return next((INSTRUCTIONS[name] for name in offered if INSTRUCTIONS[name].element == element), None)
