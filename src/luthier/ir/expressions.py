"""Values, shared by both IRs. They form a graph: a subexpression used twice is computed once.

An expression whose indices mention a lane variable is a vector, and its scalar operands are broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from luthier.ir.extents import Varying, most
from luthier.ir.index import Atom, Index, IndexLike, Indices, Var, undecided
from luthier.ir.types import BFLOAT16, BOOL, FLOAT32, INT64, UINT16, UINT32, DType

UnaryOperation = Literal[
    "negate", "abs", "not", "sqrt", "floor", "ceil", "round", "exp", "log", "tanh", "erf",
    "sin", "cos", "asin", "acos", "atan",
]  # fmt: skip
# "max" is `a > b ? a : b` and "min" its mirror, so a NaN survives only as the second operand. Of 0 and -0, they
# may give either. On integers, "divide" and "remainder" round towards zero, and give 0 for a divisor of 0.
# "round" takes halves to even.
BinaryOperation = Literal[
    "add", "subtract", "multiply", "divide", "remainder", "min", "max", "power",
    "and", "or", "xor", "shift_left", "shift_right",
]  # fmt: skip
Comparison = Literal["<", "<=", "==", "!="]


class Expr:
    """An immutable scalar or vector value. Expressions compare by identity."""

    def __init__(self, dtype: DType, operands: tuple[Expr, ...] = (), indices: Indices = (), lanes: int = 1) -> None:
        self.dtype, self.operands, self.indices = dtype, operands, indices
        for operand in operands:
            lanes = max(lanes, operand.lanes)
        for index in indices:
            if variable := index.lane:
                lanes = max(lanes, variable.extent)
        self.lanes: int = lanes

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        """Return the same operation on other operands and indices. A class that holds more must override it."""
        make: Callable[..., Expr] = type(self)
        return make(*operands) if operands else self

    def like(self, value: Expr | float) -> Expr:
        if isinstance(value, Varying):
            return cast(IndexValue(value), self.dtype)
        return value if isinstance(value, Expr) else Const(value, self.dtype)

    def __add__(self, other: Expr | float) -> Expr:
        return Binary("add", self, self.like(other))

    def __radd__(self, other: float) -> Expr:
        return self.like(other) + self

    def __sub__(self, other: Expr | float) -> Expr:
        return Binary("subtract", self, self.like(other))

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Expr | float) -> Expr:
        return Binary("multiply", self, self.like(other))

    def __rmul__(self, other: float) -> Expr:
        return self.like(other) * self

    def __truediv__(self, other: Expr | float) -> Expr:
        return Binary("divide", self, self.like(other))

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return Unary("negate", self)

    def __lt__(self, other: Expr | float) -> Expr:
        return Compare("<", self, self.like(other))

    def __le__(self, other: Expr | float) -> Expr:
        return Compare("<=", self, self.like(other))

    def __gt__(self, other: Expr | float) -> Expr:
        return Compare("<", self.like(other), self)

    def __ge__(self, other: Expr | float) -> Expr:
        return Compare("<=", self.like(other), self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs: use Select")


class Const(Expr):
    def __init__(self, value: float, dtype: DType) -> None:
        super().__init__(dtype)
        self.value = value


ZERO = Const(0, FLOAT32)


class IndexValue(Expr):
    def __init__(self, index: IndexLike) -> None:
        super().__init__(INT64, indices=(Index.of(index),))

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return IndexValue(indices[0])


class _Conversion(Expr):
    def __init__(self, value: Expr, dtype: DType) -> None:
        super().__init__(dtype, (value,))

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return type(self)(operands[0], self.dtype)


class Cast(_Conversion):
    """A conversion as in C, except that anything but zero is true."""


class Reinterpret(_Conversion):
    """The same bits as another type of the same size."""


class Unary(Expr):
    def __init__(self, operation: UnaryOperation, value: Expr) -> None:
        super().__init__(value.dtype, (value,))
        self.operation: UnaryOperation = operation

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Unary(self.operation, operands[0])


class Binary(Expr):
    def __init__(self, operation: BinaryOperation, first: Expr, second: Expr) -> None:
        super().__init__(first.dtype, (first, second))
        self.operation: BinaryOperation = operation

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Binary(self.operation, *operands)


class MultiplyAdd(Expr):
    """first * second + addend on floats, with one rounding where the target can."""

    def __init__(self, first: Expr, second: Expr | float, addend: Expr | float) -> None:
        super().__init__(first.dtype, (first, first.like(second), first.like(addend)))


class Compare(Expr):
    def __init__(self, operation: Comparison, first: Expr, second: Expr) -> None:
        super().__init__(BOOL, (first, second))
        self.operation: Comparison = operation

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Compare(self.operation, *operands)


class Select(Expr):
    """A choice made by data. Both sides are computed."""

    def __init__(self, condition: Expr, then: Expr, otherwise: Expr) -> None:
        super().__init__(then.dtype, (condition, then, otherwise))


class Guarded(Expr):
    """A choice made by position: see `guarded`."""

    def __init__(self, conditions: Indices, then: Expr, otherwise: Expr) -> None:
        super().__init__(then.dtype, (then, otherwise), conditions)

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return guarded(indices, *operands)


def guarded(conditions: Sequence[IndexLike], then: Expr, otherwise: Expr | float) -> Expr:
    """Return `then` where no condition is negative, else `otherwise`. The side not taken may read out of bounds."""
    remaining = undecided(conditions)
    if remaining is None:
        return then.like(otherwise)
    return Guarded(remaining, then, then.like(otherwise)) if remaining else then


def maximum(first: Expr, second: Expr) -> Expr:
    return Binary("max", first, second)


def minimum(first: Expr, second: Expr) -> Expr:
    return Binary("min", first, second)


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert a value. A bfloat16 is the upper half of a float32, so no target needs to know the type."""
    if value.dtype == dtype:
        return value
    if BFLOAT16 not in (value.dtype, dtype):
        return Cast(value, dtype)
    half = Const(16, UINT32)
    if value.dtype == BFLOAT16:
        return cast(Reinterpret(Binary("shift_left", Cast(Reinterpret(value, UINT16), UINT32), half), FLOAT32), dtype)
    real = cast(value, FLOAT32)
    bits = Reinterpret(real, UINT32)
    to_even = bits + 0x7FFF + Binary("and", Binary("shift_right", bits, half), bits.like(1))
    rounded = Select(Compare("==", real, real), to_even, Binary("or", bits, bits.like(1 << 22)))  # a NaN stays one
    return Reinterpret(Cast(Binary("shift_right", rounded, half), UINT16), BFLOAT16)


class DataIndex(Atom):
    """An index computed from data. A value outside [0, extent) makes the run fail with the message.

    Without a message it is known to be in range, and is not checked.
    """

    reads_data = True

    def __init__(self, value: Expr, extent: int, message: str) -> None:
        self.value, self.extent, self.message = value, extent, message
        self.low, self.high = 0, max(most(extent) - 1, 0)
        indices = [index for part in walk(value) for index in part.indices]
        self.variables = frozenset().union(*(index.variables for index in indices))
        self.sizes = Index.of(extent).sizes.union(*(index.sizes for index in indices if index.varies))
        self.varies = bool(self.sizes)

    def bound(self, upper: bool) -> Index:
        return Index.of(self.extent - 1 if upper else 0)

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        value = rewrite(self.value, lambda part: part, change)
        return Index.of(DataIndex(value, self.extent, self.message))

    def __repr__(self) -> str:
        return f"data<{self.extent}>"


def data_index(value: Expr, extent: int, message: str) -> Index:
    return Index.of(DataIndex(cast(value, INT64), extent, message))


def data_indices(index: Index) -> list[DataIndex]:
    found: list[DataIndex] = []

    def visit(part: Index) -> Index:
        for atom in part.terms:
            if isinstance(atom, DataIndex):
                found.append(atom)
            elif atom.reads_data:
                atom.rebuild(visit)
        return part

    visit(index)
    return found


def walk(*roots: Expr) -> Iterator[Expr]:
    """Yield each subexpression once, including those within indices."""
    seen, stack = set(roots), list(reversed(dict.fromkeys(roots)))
    while stack:
        part = stack.pop()
        yield part
        children = part.operands
        for index in part.indices:
            if index.reads_data:
                children += tuple(atom.value for atom in data_indices(index))
        for child in children:
            if child not in seen:
                seen.add(child)
                stack.append(child)


def substitute(root: Expr, values: Mapping[Var, Index]) -> Expr:
    return rewrite(root, lambda part: part, lambda index: index.substitute(values))


def variables_of(root: Expr) -> frozenset[Var]:
    return frozenset().union(*(index.variables for part in walk(root) for index in part.indices))


def rewrite(root: Expr, change: Callable[[Expr], Expr], change_index: Callable[[Index], Index] | None = None) -> Expr:
    """Rebuild from the leaves up: first a node's indices are changed, then the node itself."""
    done: dict[Expr, Expr] = {}

    def visit_data(index: Index) -> Index:
        def visit_atom(atom: Atom) -> Index:
            if isinstance(atom, DataIndex):
                return Index.of(DataIndex(rewrite(atom.value, change), atom.extent, atom.message))
            return atom.rebuild(visit_data)

        return index.map_atoms(visit_atom) if index.reads_data else index

    def visit(part: Expr) -> Expr:
        if part not in done:
            indices = tuple(visit_data(change_index(index) if change_index else index) for index in part.indices)
            rebuilt = part.rebuild([visit(operand) for operand in part.operands], indices)
            # A guard that ranges have settled collapses to an operand, which was changed already.
            collapsed = isinstance(part, Guarded) and any(rebuilt is done[operand] for operand in part.operands)
            done[part] = rebuilt if collapsed else change(rebuilt)
        return done[part]

    return visit(root)
