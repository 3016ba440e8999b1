"""The element-wise work fused after a template's operator. A template passes it totals, and never looks inside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, Unary, walk
from luthier.ir.extents import most
from luthier.ir.index import Index, IndexLike, Indices
from luthier.ir.loops import Load
from luthier.ir.tensors import Bindings, Read, Tensor, expand
from luthier.ir.types import FLOAT32

_DEAR = {"exp": 12, "log": 16, "tanh": 18, "erf": 18, "sqrt": 6, "divide": 6, "power": 100}
_DEAR |= dict.fromkeys(("sin", "cos", "asin", "acos", "atan"), 24)
# Above this many instructions, a tile's epilogue is a loop: unrolled, it would spill and take long to build.
MOST_UNROLLED = 12


def instruction_count(value: Expr) -> int:
    """Estimate the instructions that compute a value, not counting loads."""
    computed = [part for part in walk(value) if part.operands]
    return sum(_DEAR.get(part.operation, 1) if isinstance(part, Unary | Binary) else 1 for part in computed)


def input_bindings(task: Task, operands: Sequence[Operand]) -> dict[Tensor, Callable[[Sequence[IndexLike]], Expr]]:
    return {tensor: operand.load for tensor, operand in zip(task.tensors, operands[:-1], strict=False)}


@dataclass(frozen=True)
class Tail:
    """The element-wise steps from an anchor's result to a later result of the task, and their cost."""

    anchor: Tensor
    result: Tensor
    instructions: int
    streams: int  # inputs as large as the result, such as a residual
    bias: tuple[Tensor, Tensor] | None = None  # a constant that is added first, and that sum

    @property
    def cycles(self) -> float:
        """The estimated cycles for one vector, including its store."""
        return 1 + (self.instructions + self.streams) / 2.5


@lru_cache(maxsize=1024)
def tail_of(task: Task, first: int = 0, last: int = -1) -> Tail:
    results = task.tensors[len(task.inputs) :]
    anchor, result = results[first], results[last]
    if anchor is result:
        return Tail(anchor, result, 0, 0)
    leaves: Bindings = {tensor: tensor.__getitem__ for tensor in task.input_tensors}
    bindings: Bindings = {**leaves, anchor: lambda _: Const(0, anchor.dtype)}
    value = expand(result, tuple(axis.index for axis in result.axes), bindings)
    streams = sum(isinstance(part, Read) and part.tensor.size == result.size for part in walk(value))
    return Tail(anchor, result, instruction_count(value), streams, _bias(task, first))


def _bias(task: Task, first: int) -> tuple[Tensor, Tensor] | None:
    """Return the constant that is added to a step's float32 result, and their sum, if that is all that reads it."""
    number = len(task.inputs) + first
    readers = [(own, step) for own, step in enumerate(task.steps, len(task.inputs)) if number in step.inputs]
    if len(readers) != 1 or readers[0][1].operator != "add" or task.tensors[number].dtype != FLOAT32:
        return None
    own, step = readers[0]
    other = min(step.inputs)
    is_constant = other < len(task.inputs) and task.inputs[other].constant
    return (task.tensors[other], task.tensors[own]) if is_constant else None


@dataclass(frozen=True)
class Epilogue:
    tail: Tail
    bindings: Bindings
    destination: Operand

    @staticmethod
    def of(task: Task, operands: Sequence[Operand]) -> "Epilogue":
        return Epilogue(tail_of(task), input_bindings(task, operands), operands[-1])

    @property
    def is_large(self) -> bool:
        return self.tail.instructions > MOST_UNROLLED

    def bias(self, at: Indices) -> Expr:
        assert self.tail.bias
        bias = self.tail.bias[0]
        own = zip(at[len(at) - bias.rank :], bias.shape, strict=True)
        return self.bindings[bias](tuple(Index.of(0) if extent == 1 else index for index, extent in own))

    def after_bias(self) -> "Epilogue":
        """Return the work that is left for totals that include the bias."""
        assert self.tail.bias
        return replace(self, tail=replace(self.tail, anchor=self.tail.bias[1], bias=None))

    def value(self, at: Sequence[IndexLike], total: Expr) -> Expr:
        if self.tail.anchor is self.tail.result:
            return total
        bindings: Bindings = {**self.bindings, self.tail.anchor: lambda _: total}
        return expand(self.tail.result, tuple(map(Index.of, at)), bindings)

    def store(self, builder: Builder, at: Sequence[IndexLike], total: Expr) -> None:
        self.destination.store(builder, at, self.value(at, total))

    def prefetch(self, builder: Builder, at: Sequence[IndexLike]) -> None:
        """Prefetch the cache lines that storing this element will touch, while the tile is still summing."""
        for part in walk(self.value(at, Const(0, self.tail.anchor.dtype))):
            if isinstance(part, Load) and part.buffer.size >= most(self.tail.result.size):
                builder.prefetch(part.buffer, part.indices[0], level=1)
        builder.prefetch(self.destination.buffer, self.destination.address(at), level=1)
