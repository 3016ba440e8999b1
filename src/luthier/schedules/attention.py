"""Attention's operands as the kernels of processors and GPUs see them: each head of keys has one matrix of queries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from luthier.graph.operands import Operand
from luthier.graph.operators.attention import heads_per_key, optional_inputs
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.tasks import Task
from luthier.ir.expressions import ZERO, Compare, Const, Expr, Select, Unary, cast, maximum
from luthier.ir.index import Index, Indices
from luthier.ir.types import FLOAT32
from luthier.schedules.epilogue import Epilogue

# Finite, so that the weights are 0 and not NaN while a row has seen only keys at minus infinity.
LEAST_PEAK = Const(float(np.finfo(np.float32).min), FLOAT32)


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

    def cleared(self, weight: Expr) -> Expr:
        """Only the total keeps a NaN that is to be cleared. The row's factor is then 0."""
        return maximum(weight, ZERO) if self.clears == "nan" else weight

    def factor(self, place: Indices, peak: Expr, total: Expr) -> Expr:
        """Return what a row's mixed values are multiplied by, given its largest score and the sum of its weights."""
        if self.sinks:
            total += Unary(
                "exp", self.sinks.load(broadcast_indices(self.sinks.view.shape, (*place, Index.of(0)))) - peak
            )
        if not self.clears:
            return 1 / total
        return Select(total > 0 if self.clears == "nan" else Compare("!=", total, ZERO), 1 / total, ZERO)


def is_attention(task: Task) -> bool:
    step = task.steps[0]
    if step.operator != "attention":
        return False
    query, _, _, *others = inputs = [task.inputs[number] for number in step.inputs]
    return all(x.dtype == FLOAT32 for x in (query, *others)) and all(0 not in x.shape for x in inputs)
