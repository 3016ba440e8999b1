"""Attention's operands as the kernel sees them: each head of keys has one matrix of queries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from luthier.graph.operands import Operand
from luthier.graph.operators.attention import heads_per_key, optional_inputs
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Compare, Expr, Select, Unary, cast
from luthier.ir.index import Index, IndexLike, Indices, lane, least
from luthier.ir.types import FLOAT32
from luthier.schedules.cpu.tiles import ZERO
from luthier.schedules.epilogue import Epilogue


@dataclass(frozen=True)
class Attention:
    """The rows of a head of keys are the queries of all the heads that share it, a token's next to each other."""

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    sinks: Operand | None
    tables: tuple[Operand, Operand] | None  # the cosines and the sines that rotate the queries
    rotary: str
    scale: float
    softcap: float
    clears: str
    epilogue: Epilogue

    @staticmethod
    def of(task: Task, operands: Sequence[Operand]) -> "Attention":
        step = task.steps[0]
        query, key, value, *others = (operands[number] for number in step.inputs)
        rotary = step.attributes.get("rotary", "")
        settings = step.attributes["scale"], step.attributes.get("softcap", 0.0), step.attributes.get("clears", "")
        return Attention(
            query, key, value, *optional_inputs(others, rotary), rotary, *settings, Epilogue.of(task, operands)
        )

    @property
    def heads(self) -> Sequence[int]:
        """The leading axes of the keys."""
        return self.key.view.shape[:-2]

    @property
    def members(self) -> int:
        return heads_per_key(self.query.view.shape, self.key.view.shape)

    @property
    def rows(self) -> int:
        return self.query.view.shape[-2] * self.members

    @property
    def keys(self) -> int:
        return self.key.view.shape[-2]

    @property
    def depth(self) -> int:
        return self.key.view.shape[-1]

    @property
    def width(self) -> int:
        return self.value.view.shape[-1]

    def place(self, head: Indices, row: Index) -> Indices:
        """Return a row's position among the queries and the results, without their last axis."""
        members = self.members
        return (*head, row) if members == 1 else (*head[:-1], head[-1] * members + row % members, row // members)

    def load_key(self, at: Indices) -> Expr:
        return cast(self.key.load(at), FLOAT32)

    def load_value(self, at: Indices) -> Expr:
        return cast(self.value.load(at), FLOAT32)

    def factor(self, place: Indices, peak: Expr, total: Expr) -> Expr:
        """Return what a row's mixed values are multiplied by, given its largest score and the sum of its weights."""
        if self.sinks:
            total += Unary(
                "exp", self.sinks.load(broadcast_indices(self.sinks.view.shape, (*place, Index.of(0)))) - peak
            )
        if not self.clears:
            return 1 / total
        return Select(total > 0 if self.clears == "nan" else Compare("!=", total, ZERO), 1 / total, ZERO)


@dataclass(frozen=True)
class Rows:
    """A block of one head's rows. In scratch they lie across the lanes, and the last fills its vector."""

    head: Indices
    first: Index
    count: Index
    lanes: int

    @property
    def vectors(self) -> Index:
        return (self.count + self.lanes - 1) // self.lanes

    def vector_loop(self, builder: Builder) -> Iterator[Index]:
        with builder.loop("vector", self.vectors) as vector:
            yield vector * self.lanes + lane(self.lanes)

    def place(self, attention: Attention, row: IndexLike) -> Indices:
        """Return the place of a row of the block, or of the last if it lies beyond."""
        return attention.place(self.head, self.first + least(row, self.count - 1))


@dataclass(frozen=True)
class Keys:
    """One of the blocks of keys that a block of rows goes through. Only a sole block may be empty."""

    number: Index
    first: Index
    count: Index
    later: Index  # how many keys follow
