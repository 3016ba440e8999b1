"""Cuts a definition into phases, for lowerings without a template. Each stores a tensor; the rest are inlined."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from math import prod

from luthier.graph.layouts import View, arrangement_of, canonical
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Const, Expr, Guarded, rewrite, walk
from luthier.ir.extents import most
from luthier.ir.index import Index, Indices, Var
from luthier.ir.loops import Across, Buffer, Register
from luthier.ir.tensors import Bindings, Read, Reducer, Tensor, expand, identity, inlined, reads, reads_of, stages
from luthier.schedules.epilogue import instruction_count
from luthier.schedules.splitting import remainder_sizes, vectors_of

# The instructions that inlining may spend on computing one element again.
_MOST_REPEATED = 40


@dataclass(frozen=True)
class Phase:
    """Stores one tensor: a map, a reduction, or a map of a reduction at the same position."""

    result: Tensor
    reduction: Tensor | None
    stands_for: Tensor | None = None  # the tensor of the definition, if `result` computes it in another way

    @property
    def stored(self) -> Tensor:
        """The tensor that later phases read."""
        return self.stands_for or self.result

    def element(self, at: Indices, bindings: Bindings, total: Expr | None) -> Expr:
        if self.reduction is None or total is None:
            return expand(self.result, at, bindings)
        if self.reduction is self.result:
            return total
        return expand(self.result, at, {**bindings, self.reduction: lambda _: total})


def _stored_stages(output: Tensor) -> list[Tensor]:
    """Return the stages to store: reductions, and element-wise stages too costly to recompute for each reader."""
    every = stages(output)
    repeats: dict[Tensor, float] = {}
    for reader in every:
        places: dict[Tensor, set[Indices]] = {}
        for read in reads(reader):
            places.setdefault(read.tensor, set()).add(read.indices)
        for tensor, distinct in places.items():
            sweeps = (
                most(reader.size * prod(reader.reduction_shape)) / max(most(tensor.size), 1) if reader.reducer else 1
            )
            count = len(distinct) * (sweeps if most(tensor.size) > 1 else 1)
            repeats[tensor] = max(repeats.get(tensor, 1), count)
    stored: list[Tensor] = []
    costs: dict[Tensor, int] = {}  # instructions for an element of each that is inlined
    for stage in every:
        assert stage.body is not None
        # Guards alone are left to the reader, which may make margins of them.
        own = instruction_count(stage.body) - sum(isinstance(part, Guarded) for part in walk(stage.body))
        distinct_reads = {(read.tensor, read.indices) for read in reads(stage)}
        counts = Counter(tensor for tensor, _ in distinct_reads)
        cost = own + max((count * costs.get(tensor, 0) for tensor, count in counts.items()), default=0)
        if stage.reducer or (repeats.get(stage, 1) - 1) * cost > _MOST_REPEATED:
            stored.append(stage)
        else:
            costs[stage] = cost
    return stored


@lru_cache(maxsize=1024)
def phases_of(task: Task) -> tuple[Phase, ...]:
    output = task.output
    stored = _stored_stages(output)
    phases = [Phase(stage, stage if stage.reducer else None) for stage in stored]
    if output.reducer:
        return tuple(phases)
    if stored and stored[-1].reducer and stored[-1].shape == output.shape:
        own = tuple(axis.index for axis in output.axes)
        value = inlined(output, (*task.input_tensors, *stored))
        if all(read.indices == own for read in reads_of(value) if read.tensor is stored[-1]):
            return (*phases[:-1], Phase(output, stored[-1]))
    return (*phases, Phase(output, None))


def starts_from_reals(task: Task) -> bool:
    """Whether the task reads real-valued data. If not, its result may be a mask or positions, unfit for 16 bits."""
    floats = any(operand.dtype.is_float and not operand.constant for operand in task.inputs)
    return floats or any(step.operator == "dequantise" for step in task.steps)


def stored_operands(task: Task, phases: Sequence[Phase], operands: Sequence[Operand]) -> dict[Tensor, Operand]:
    """Return the operand of each input and of each phase's result, with new buffers for the intermediates."""
    places = dict(zip(task.tensors, operands[:-1], strict=False))
    for phase in phases[:-1]:
        tensor, model = phase.result, operands[-1].view
        view = View.dense(tensor.shape)
        if tensor.rank == len(model.shape):
            view = View.dense(tensor.shape, canonical(arrangement_of(model.layout), tensor.shape))
        places[tensor] = places[phase.stored] = Operand(Buffer(tensor.name, tensor.dtype, view.span), view)
    return places | {phases[-1].result: operands[-1]}


def loads_of(places: Mapping[Tensor, Operand]) -> Bindings:
    return {tensor: operand.load for tensor, operand in places.items()}


def loaded(value: Expr, operands: Mapping[Tensor, Operand], values: Mapping[Var, Index]) -> Expr:
    """Return the expression with `values` for its variables, and loads from the operands for its reads."""
    return rewrite(
        value,
        lambda part: operands[part.tensor].load(part.indices) if isinstance(part, Read) else part,
        lambda index: index.substitute(values),
    )


def lane_totals(builder: Builder, reduction: Tensor, extent: int, lanes: int, unroll: int) -> dict[Index, Register]:
    """Return an accumulator for each vector of a reduction's unrolled step, by its position in the step."""
    assert reduction.reducer
    sizes = (*[lanes * unroll] * (most(extent) >= lanes * unroll), *remainder_sizes(extent, lanes * unroll))
    parts = dict.fromkeys(part for size in sizes for part in vectors_of(size, lanes))
    return {part: builder.variable(identity(reduction.reducer, reduction.dtype), part.lanes) for part in parts}


def combine(reducer: Reducer, totals: Sequence[Expr]) -> Expr:
    """Reduce accumulators of any widths to one scalar."""
    by_width: dict[int, Expr] = {}
    for total in totals:
        by_width[total.lanes] = Binary(reducer, by_width[total.lanes], total) if total.lanes in by_width else total
    scalars = (Across(reducer, total) if total.lanes > 1 else total for total in by_width.values())
    return reduce(partial(Binary, reducer), scalars)


def is_guarded(value: Expr, otherwise: float) -> bool:
    """Whether the value is this constant wherever its guard fails."""
    return isinstance(value, Guarded) and isinstance(other := value.operands[1], Const) and other.value == otherwise
