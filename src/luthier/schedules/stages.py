"""Which tensors of a definition are stored, for lowerings that have no template. The rest are inlined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from luthier.graph.layouts import View, canonical
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Expr, walk
from luthier.ir.index import Indices, unflatten
from luthier.ir.loops import Across, Buffer, Function, Register
from luthier.ir.tensors import Bindings, Read, Reducer, Tensor, expand, identity, stages
from luthier.schedules.epilogue import input_bindings
from luthier.schedules.kernel import Kernel, Operand
from luthier.schedules.splitting import vector_widths


@dataclass(frozen=True)
class Phase:
    """Stores one tensor: a map, a reduction, or a map of a reduction at the same position."""

    result: Tensor
    reduction: Tensor | None

    def element(self, at: Indices, bindings: Bindings, total: Expr | None) -> Expr:
        if self.reduction is None or total is None:
            return expand(self.result, at, bindings)
        if self.reduction is self.result:
            return total
        return expand(self.result, at, {**bindings, self.reduction: lambda _: total})


def _stored_reads(task: Task, stage: Tensor, stored: Sequence[Tensor]) -> list[Read]:
    bindings: Bindings = {each: each.__getitem__ for each in (*task.tensors[: len(task.inputs)], *stored)}
    at, over = (tuple(axis.index for axis in axes) for axes in (stage.axes, stage.reduction_axes))
    return [part for part in walk(expand(stage, at, bindings, over)) if isinstance(part, Read)]


@lru_cache(maxsize=1024)
def phases_of(task: Task) -> tuple[Phase, ...]:
    output = task.output
    reductions = [stage for stage in stages(output) if stage.reducer]
    phases = [Phase(stage, stage) for stage in reductions]
    if output.reducer:
        return tuple(phases)
    if reductions and reductions[-1].shape == output.shape:
        own = tuple(axis.index for axis in output.axes)
        if all(
            read.indices == own for read in _stored_reads(task, output, reductions) if read.tensor is reductions[-1]
        ):
            return (*phases[:-1], Phase(output, reductions[-1]))
    return (*phases, Phase(output, None))


def stored_tensors(task: Task, operands: Sequence[Operand]) -> tuple[list[Operand], Bindings]:
    """Where each phase stores, and how every input and stored tensor is read."""
    bindings: dict[Tensor, Callable[[Indices], Expr]] = dict(input_bindings(task, operands))
    destinations = []
    for phase in phases_of(task)[:-1]:
        tensor, model = phase.result, operands[-1].view
        view = View.dense(tensor.shape)
        if tensor.rank == len(model.shape):
            view = View.dense(tensor.shape, canonical(model.layout, tensor.shape))
        destinations.append(Operand(Buffer(tensor.name, tensor.dtype, view.span), view))
        bindings[tensor] = destinations[-1].load
    return [*destinations, operands[-1]], bindings


def lane_totals(
    builder: Builder, reduction: Tensor, extent: int, lanes: int, unroll: int
) -> dict[tuple[int, int], Register]:
    """Accumulators for lanes that run along a reduction, by their number within an unrolled step and their width."""
    assert reduction.reducer
    sizes = (min(extent, lanes * unroll), extent % (lanes * unroll))
    parts = dict.fromkeys(part for size in sizes for part in enumerate(vector_widths(size, lanes)))
    return {part: builder.variable(identity(reduction.reducer, reduction.dtype), part[1]) for part in parts}


def combine(reducer: Reducer, totals: Sequence[Expr]) -> Expr:
    """Accumulators of any widths, as one scalar."""
    by_width: dict[int, Expr] = {}
    for total in totals:
        by_width[total.lanes] = Binary(reducer, by_width[total.lanes], total) if total.lanes in by_width else total
    result, *rest = (Across(reducer, total) if total.lanes > 1 else total for total in by_width.values())
    for part in rest:
        result = Binary(reducer, result, part)
    return result


def plain_kernel(task: Task, operands: tuple[Operand, ...]) -> Kernel:
    destinations, bindings = stored_tensors(task, operands)
    functions = (_plain(phase, bindings, each) for phase, each in zip(phases_of(task), destinations, strict=True))
    return Kernel(operands, tuple(functions))


def _plain(phase: Phase, bindings: Bindings, destination: Operand) -> Function:
    shape, reduction = phase.result.shape, phase.reduction
    builder = Builder("plain", prod(shape[:2]))
    with builder.nest("axis", shape[2:]) as inner:
        at, total = unflatten(builder.item[0], shape[:2]) + inner, None
        if reduction and reduction.reducer:
            total = builder.variable(identity(reduction.reducer, reduction.dtype), 1)
            with builder.nest("term", reduction.reduction_shape) as over:
                builder.assign(total, Binary(reduction.reducer, total, expand(reduction, at, bindings, over)))
        destination.store(builder, at, phase.element(at, bindings, total))
    return builder.finish()
