"""Tensor expressions: each tensor is an input, a map over its axes, or a reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal

from luthier.ir.expressions import Binary, Compare, Const, Expr, Select, rewrite, walk
from luthier.ir.extents import Requirement, Varying
from luthier.ir.index import Index, IndexLike, Indices, Var
from luthier.ir.types import DType

Reducer = Literal["add", "multiply", "min", "max"]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: DType
    axes: tuple[Var, ...] = ()
    body: Expr | None = None  # None for an input
    reducer: Reducer | None = None
    reduction_axes: tuple[Var, ...] = ()
    requirements: tuple[Requirement, ...] = ()  # without which the definition means nothing

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def reduction_shape(self) -> Shape:
        return tuple(axis.extent for axis in self.reduction_axes)

    def requiring(self, requirements: tuple[Requirement, ...]) -> Tensor:
        return replace(self, requirements=self.requirements + requirements) if requirements else self

    def __getitem__(self, indices: IndexLike | Sequence[IndexLike]) -> Expr:
        listed = (indices,) if isinstance(indices, Index | int | Varying) else indices
        if len(listed) != self.rank:
            raise ValueError(f"{self.name} has {self.rank} axes, and is read with {len(listed)} indices")
        return Read(self, tuple(Index.of(index) for index in listed))


class Read(Expr):
    def __init__(self, tensor: Tensor, indices: Indices) -> None:
        super().__init__(tensor.dtype, indices=indices)
        self.tensor = tensor

    def rebuild(self, operands: Sequence[Expr], indices: Indices) -> Expr:
        return Read(self.tensor, indices)


def placeholder(name: str, shape: Sequence[int], dtype: DType) -> Tensor:
    return Tensor(name, tuple(shape), dtype)


def _axes(letter: str, shape: Sequence[int]) -> tuple[tuple[Var, ...], Indices]:
    extents = (extent if isinstance(extent, Varying) else int(extent) for extent in shape)
    axes = tuple(Var(f"{letter}{number}", extent) for number, extent in enumerate(extents))
    return axes, tuple(axis.index for axis in axes)


def compute(name: str, shape: Sequence[int], element: Callable[[Indices], Expr]) -> Tensor:
    axes, indices = _axes("i", shape)
    body = element(indices)
    return Tensor(name, tuple(axis.extent for axis in axes), body.dtype, axes, body)


def reduce(
    name: str, reducer: Reducer, shape: Sequence[int], over: Sequence[int], term: Callable[[Indices, Indices], Expr]
) -> Tensor:
    """Combines `term(indices, reduction_indices)` over all reduction indices, in any order."""
    axes, indices = _axes("i", shape)
    reduction_axes, reduction_indices = _axes("r", over)
    body = term(indices, reduction_indices)
    return Tensor(name, tuple(axis.extent for axis in axes), body.dtype, axes, body, reducer, reduction_axes)


def identity(reducer: Reducer, dtype: DType) -> Const:
    lowest, highest = dtype.limits
    return Const({"add": 0, "multiply": 1, "min": highest, "max": lowest}[reducer], dtype)


def combined(reducer: Reducer, total: Expr, term: Expr) -> Expr:
    """Return one step of a reduction. A NaN on either side survives, where a bare max or min would drop the total's."""
    result = Binary(reducer, total, term)
    may_drop = reducer in ("min", "max") and total.dtype.is_float
    return Select(Compare("==", total, total), result, total) if may_drop else result


def reads_of(value: Expr) -> list[Read]:
    return [part for part in walk(value) if isinstance(part, Read)]


def reads(tensor: Tensor) -> list[Read]:
    return [] if tensor.body is None else reads_of(tensor.body)


def stages(output: Tensor) -> list[Tensor]:
    """Return the computed tensors that the output needs, ending with it, each after all that it reads."""
    ordered: dict[Tensor, None] = {}

    def visit(tensor: Tensor) -> None:
        if tensor not in ordered and tensor.body is not None:
            for read in reads(tensor):
                visit(read.tensor)
            ordered[tensor] = None

    visit(output)
    return list(ordered)


Bindings = Mapping[Tensor, Callable[[Indices], Expr]]


def expand(tensor: Tensor, indices: Indices, bindings: Bindings, reduction_indices: Indices = ()) -> Expr:
    """Return the tensor's body at these indices. Reads go through `bindings`, and unbound stages are inlined."""
    elements: dict[tuple[Tensor, Indices], Expr] = {}

    def resolve(part: Expr) -> Expr:
        if not isinstance(part, Read):
            return part
        key = (part.tensor, part.indices)
        if key not in elements:
            bound = bindings.get(part.tensor)
            elements[key] = bound(part.indices) if bound else body(part.tensor, part.indices)
        return elements[key]

    def body(stage: Tensor, at: Indices) -> Expr:
        assert stage.body is not None, f"{stage.name} is not bound"
        values = dict(zip(stage.axes + stage.reduction_axes, at, strict=True))
        return rewrite(stage.body, resolve, lambda index: index.substitute(values))

    return body(tensor, indices + reduction_indices)


def inlined(stage: Tensor, stored: Iterable[Tensor]) -> Expr:
    """Return the stage's body over its own axes, with every tensor but the `stored` ones inlined."""
    at, over = (tuple(axis.index for axis in axes) for axes in (stage.axes, stage.reduction_axes))
    return expand(stage, at, {tensor: tensor.__getitem__ for tensor in stored}, over)
