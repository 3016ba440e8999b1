"""The loop IR: statements over flat buffers and explicit vectors. It knows no operator and no instruction set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from luthier.ir.expressions import Expr
from luthier.ir.extents import most
from luthier.ir.index import Index, Indices, Var
from luthier.ir.tensors import Reducer
from luthier.ir.types import INT64, UINT16, UINT32, UINT64, DType

TEXEL = 4  # floats


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory. A global buffer is an argument; scratch belongs to one thread, and shared to a GPU's work-group.

    An image is an argument that a GPU holds as rows of texels. To a processor it is plain memory.
    """

    name: str
    dtype: DType
    size: int  # elements; the most, if that varies
    scope: Literal["global", "scratch", "shared", "image"] = "global"
    width: int = 0  # of an image, in texels

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", most(self.size))

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


class _SizeTable(Buffer):
    def __reduce__(self) -> str:
        return "SIZES"  # so that a kernel from a builder process has the very same buffer


# The argument in which a function finds each `Size`, by its number.
SIZES: Buffer = _SizeTable("sizes", INT64, 0)


class Load(Expr):
    """One element for each lane. Offsets need not be consecutive, though that is fastest."""

    def __init__(self, buffer: Buffer, offset: Index) -> None:
        super().__init__(buffer.dtype, indices=(offset,))
        self.buffer = buffer

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Load(self.buffer, indices[0])


class Register(Expr):
    """A named scalar or vector. It stands for the value last assigned."""

    def __init__(self, name: str, dtype: DType, lanes: int, mutable: bool) -> None:
        super().__init__(dtype, lanes=lanes)
        self.name, self.mutable = name, mutable


class Narrow(Expr):
    """The first lanes of a vector."""

    def __init__(self, value: Expr, lanes: int) -> None:
        super().__init__(value.dtype, (value,))
        self.lanes = lanes

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Narrow(operands[0], self.lanes)


class Pick(Expr):
    """One lane of a vector, as a scalar."""

    def __init__(self, value: Expr, number: int) -> None:
        super().__init__(value.dtype, (value,))
        self.number = number
        self.lanes = 1

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Pick(operands[0], self.number)


class Rotate(Expr):
    """A vector in which each lane has moved down by one within its group of lanes, and the group's first to its end."""

    def __init__(self, value: Expr, group: int) -> None:
        super().__init__(value.dtype, (value,))
        self.group = group

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Rotate(operands[0], self.group)

    def source(self, number: int) -> int:
        """Return the operand's lane that ends up in this one."""
        return number - number % self.group + (number + 1) % self.group


class Shuffle(Expr):
    """A vector of lanes from two values. Each pick is (0 or 1 for the value, its lane)."""

    def __init__(self, first: Expr, second: Expr, picks: Sequence[tuple[int, int]]) -> None:
        super().__init__(first.dtype, (first, second))
        self.picks = tuple(picks)
        self.lanes = len(picks)

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Shuffle(operands[0], operands[1], self.picks)


class Across(Expr):
    """The lanes of a vector, combined into a scalar in any order."""

    def __init__(self, reducer: Reducer, value: Expr) -> None:
        super().__init__(value.dtype, (value,))
        self.reducer: Reducer = reducer
        self.lanes = 1

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Across(self.reducer, operands[0])


class Word(Expr):
    """The bits of a few small lanes, as one uint32. The first lane is lowest, and what they do not fill is zero.

    Lanes that fill several words give a vector of them.
    """

    def __init__(self, value: Expr) -> None:
        super().__init__(UINT32, (value,))
        self.lanes = max(1, value.lanes * value.dtype.bytes // 4)


class LaneBits(Expr):
    """A uint64 with a bit for each lane of a condition. The first lane's is lowest."""

    def __init__(self, condition: Expr) -> None:
        super().__init__(UINT64, (condition,))
        self.lanes = 1


class Halve(Expr):
    """The bits of the bfloat16 that is nearest to a float32."""

    def __init__(self, value: Expr) -> None:
        super().__init__(UINT16, (value,))


class DotAdd(Expr):
    """In each lane, the total plus the dot product of two words.

    The left one holds four of `element` "uint8" or "int8" against four int8, or two "bfloat16" against two more.
    With "int16", each side is one such number instead of a word. With "int16 pairs", each has two.
    "uint16" is two bytes that were widened to that, against the two int8s of a uint16.
    "uint4" is a uint8 below 16. Its total is two int16s, each of which takes two of the products.
    """

    def __init__(self, element: str, left: Expr, right: Expr, total: Expr) -> None:
        super().__init__(total.dtype, (left, right, total))
        self.element = element

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return DotAdd(self.element, *operands)


class Exchange(Expr):
    """The value that another thread of the work-group has: the one whose number is ours xor `distance`.

    All of the group's threads must compute it together.
    """

    def __init__(self, value: Expr, distance: int) -> None:
        super().__init__(value.dtype, (value,))
        self.distance = distance

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Exchange(operands[0], self.distance)


@dataclass(frozen=True, eq=False)
class Assign:
    """A register lives from its first assignment to the end of that block. Only a mutable one is assigned again."""

    register: Register
    value: Expr


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    offset: Index
    value: Expr


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint, so the offset may be out of bounds. Level 1 is the nearest cache."""

    buffer: Buffer
    offset: Index
    level: int


@dataclass(frozen=True, eq=False)
class For:
    variable: Var
    begin: Index
    end: Index
    body: Block
    mask: Expr | None = None  # a uint64. If there is one, the loop takes only the turns whose bits are set


@dataclass(frozen=True, eq=False)
class If:
    conditions: Indices  # scalar; all must be at least 0
    body: Block


class Subroutine(If):
    """A block with no conditions that a processor calls, and that uses no register from outside.

    Kernels in which it comes out alike share its code, and LLVM compiles it once for all of them.
    """


@dataclass(frozen=True, eq=False)
class Barrier:
    """Waits for the work-group's other threads, and for what they have stored in shared buffers."""


Statement = Assign | Store | Prefetch | For | If | Barrier
Block = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """The one parallel loop: the body runs once for each work item, in any order and on any thread.

    On a GPU an item is a work-group, and the body runs once for each of its threads.
    """

    name: str
    item: Var
    body: Block
    parameters: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    errors: tuple[str, ...]  # of the indices that come from data
    # One more than the item that this thread did last, or 0. Scratch is as that item left it, which may save work.
    done: Var | None = None
    thread: Var | None = None  # within a work-group; None on a processor
    shared: tuple[Buffer, ...] = ()
    is_cooperative: bool = False  # its threads meet, so a work-group must have exactly their number
    exchanges: bool = False  # they pass values to one another, which may take local memory besides `shared`
    places_loads: bool = False  # as early as its registers allow, so they are best left where they are

    @property
    def threads(self) -> int:
        return self.thread.extent if self.thread else 0

    @property
    def items(self) -> int:
        return self.item.extent

    @property
    def scratch_offsets(self) -> list[int]:
        """Where each scratch buffer starts, in bytes, and then the total. Each starts on a cache line."""
        offsets = [0]
        for buffer in self.scratch:
            offsets.append(offsets[-1] + -(-buffer.bytes // 64) * 64)
        return offsets

    @property
    def scratch_size(self) -> int:
        return self.scratch_offsets[-1]


def statements(block: Block) -> Iterator[Statement]:
    waiting = list(reversed(block))
    while waiting:
        statement = waiting.pop()
        yield statement
        if isinstance(statement, (For, If)):
            waiting += reversed(statement.body)


def parts_of(statement: Statement) -> tuple[tuple[Expr, ...], Indices]:
    """Return the values and the indices that the statement computes, not counting its body."""
    match statement:
        case Assign():
            return (statement.value,), ()
        case Store():
            return (statement.value,), (statement.offset,)
        case Prefetch():
            return (), (statement.offset,)
        case For():
            return () if statement.mask is None else (statement.mask,), (statement.begin, statement.end)
        case If():
            return (), statement.conditions
        case Barrier():
            return (), ()
