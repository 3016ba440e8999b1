"""Builds a function of the loop IR, so that Python code reads like the loop nest that it makes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

from luthier.ir.expressions import Const, Expr, IndexValue, data_indices, walk
from luthier.ir.fragments import MatrixAdd
from luthier.ir.index import Index, IndexLike, Indices, Var, greatest, least, undecided, unflatten
from luthier.ir.loops import (
    SIZES,
    Assign,
    Barrier,
    Buffer,
    Exchange,
    For,
    Function,
    If,
    Load,
    Prefetch,
    Register,
    Statement,
    Store,
    Subroutine,
    parts_of,
    statements,
)


class Builder:
    def __init__(self, name: str, *work: int, threads: int = 0) -> None:
        """There is a work item for each position in the shape `work`, and `self.item` is that position.

        With `threads`, the function is for a GPU, and each item is a work-group of so many.
        """
        self._thread = Var("thread", threads)
        self.threads, self.thread = threads, self._thread.index
        self._name = name
        self._item = Var("item", prod(work))
        self._blocks: list[list[Statement]] = [[]]
        self._names = 0
        self._done: Var | None = None
        self.item = unflatten(self._item.index, work)

    @property
    def done(self) -> Index:
        """See `Function.done`."""
        self._done = self._done or Var("done", self._item.extent + 1)
        return self._done.index

    def enters(self, run: Index, items: IndexLike) -> Index:
        """Return a condition that holds unless the thread's last item was in this run. Each run has so many items."""
        return greatest(run * items - self.done, self.done - (run + 1) * items - 1)

    def _fresh(self, name: str) -> str:
        self._names += 1
        return f"{name}{self._names}"

    @contextmanager
    def loop(self, name: str, end: IndexLike, begin: IndexLike = 0) -> Iterator[Index]:
        """Open a loop from `begin`, which must not be negative, up to `end`, and yield its index."""
        first, last = Index.of(begin), Index.of(end)
        if last - first == Index.of(1):
            yield first
            return
        variable = Var(self._fresh(name), last.high, end=last if last.varies else None)
        self._blocks.append([])
        yield variable.index
        body = tuple(self._blocks.pop())
        if body and (last - first).range[1] > 0:
            self._blocks[-1].append(For(variable, first, last, body))

    @contextmanager
    def set_bits(self, name: str, mask: Expr, end: int) -> Iterator[Index]:
        """Open a loop over the numbers of the mask's set bits, which must be below `end`."""
        variable = Var(self._fresh(name), end)
        self._blocks.append([])
        yield variable.index
        body = tuple(self._blocks.pop())
        self._blocks[-1].append(For(variable, Index.of(0), Index.of(end), body, mask))

    @contextmanager
    def named(self, name: str, index: Index, end: IndexLike) -> Iterator[Index]:
        """Yield a variable that holds the index, which is below `end`. What is computed from it then stays small."""
        variable = Var(self._fresh(name), Index.of(end).high, end=Index.of(end))
        first = greatest(least(index, variable.high), 0)
        self._blocks.append([])
        yield variable.index
        if body := tuple(self._blocks.pop()):
            self._blocks[-1].append(For(variable, first, first + 1, body))

    @contextmanager
    def nest(self, name: str, shape: Sequence[int]) -> Iterator[Indices]:
        if not shape:
            yield ()
            return
        with self.loop(name, shape[0]) as outer, self.nest(name, shape[1:]) as inner:
            yield (outer, *inner)

    @contextmanager
    def when(self, *conditions: IndexLike) -> Iterator[None]:
        """Runs the block where no condition is negative."""
        remaining = undecided(conditions)
        self._blocks.append([])
        yield
        body = tuple(self._blocks.pop())
        if remaining is not None and body:
            self._blocks[-1].extend((If(remaining, body),) if remaining else body)

    @contextmanager
    def subroutine(self) -> Iterator[None]:
        """See `Subroutine`. It suits much code that few knobs change, and that runs for far longer than a call."""
        self._blocks.append([])
        yield
        if body := tuple(self._blocks.pop()):
            self._blocks[-1].append(Subroutine((), body))

    @contextmanager
    def captured(self) -> Iterator[list[Statement]]:
        """Yield a list that takes the block's statements in the function's place."""
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()

    def extend(self, block: Sequence[Statement]) -> None:
        self._blocks[-1].extend(block)

    def let(self, value: Expr) -> Expr:
        """Compute the value once, here, and return a register that holds it."""
        if isinstance(value, Const) or (isinstance(value, Register) and not value.mutable):
            return value
        register = Register(self._fresh("v"), value.dtype, value.lanes, mutable=False)
        self.assign(register, value)
        return register

    def variable(self, initial: Expr, lanes: int) -> Register:
        register = Register(self._fresh("total"), initial.dtype, lanes, mutable=True)
        self.assign(register, initial)
        return register

    def assign(self, register: Register, value: Expr) -> None:
        self._blocks[-1].append(Assign(register, value))

    def store(self, buffer: Buffer, offset: Index, value: Expr) -> None:
        self._blocks[-1].append(Store(buffer, offset, value))

    def prefetch(self, buffer: Buffer, offset: Index, level: int = 2) -> None:
        self._blocks[-1].append(Prefetch(buffer, offset, level))

    def barrier(self) -> None:
        self._blocks[-1].append(Barrier())

    def finish(self) -> Function:
        (body,) = self._blocks
        buffers: dict[Buffer, None] = {}
        errors: dict[str, None] = {}
        roots: list[Expr] = []
        every: list[Index] = []
        meets = exchanges = False
        for statement in statements(tuple(body)):
            values, indices = parts_of(statement)
            every += indices
            roots += (*values, *(IndexValue(index) for index in indices if index.reads_data))
            meets |= isinstance(statement, Barrier)
            if isinstance(statement, (Store, Prefetch)):
                buffers[statement.buffer] = None
        for part in walk(*roots):
            meets |= isinstance(part, Exchange | MatrixAdd)
            exchanges |= isinstance(part, Exchange)
            if isinstance(part, Load):
                buffers[part.buffer] = None
            every += part.indices
            for index in part.indices:
                if index.reads_data:
                    errors |= {atom.message: None for atom in data_indices(index) if atom.message}
        if any(index.varies and index.sizes for index in every):
            buffers[SIZES] = None
        parameters, scratch, shared = (
            tuple(buffer for buffer in buffers if buffer.scope in scopes)
            for scopes in (("global", "image"), ("scratch",), ("shared",))
        )
        on_gpu = (self._thread if self.threads else None, shared, meets, exchanges)
        return Function(self._name, self._item, tuple(body), parameters, scratch, tuple(errors), self._done, *on_gpu)
