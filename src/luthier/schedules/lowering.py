"""From a schedule and views to a kernel. What is measured and what ships both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from luthier.graph.layouts import View
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.extents import Undecided
from luthier.ir.index import least, unflatten
from luthier.ir.loops import Function, Register
from luthier.ir.tensors import Bindings, combined, expand, identity
from luthier.schedules.automatic import space as automatic
from luthier.schedules.cpu.stores import shorten_stores
from luthier.schedules.gpu import automatic as gpu_automatic
from luthier.schedules.halo import clear_halo
from luthier.schedules.kernel import Kernel
from luthier.schedules.long_sums import block_long_sums
from luthier.schedules.space import Instance
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.stages import Phase, loads_of, phases_of, stored_operands
from luthier.schedules.weights import with_narrow_weights
from luthier.target.hardware import Target

_FEWEST_BLOCKED_TERMS = 1 << 28
_PLAIN_BLOCK = (8, 4)  # innermost first


def _operands(task: Task, views: Sequence[View]) -> tuple[Operand, ...]:
    tensors = (*task.input_tensors, task.output)
    names = [*(tensor.name for tensor in tensors[:-1]), "output"]
    return tuple(Operand.of(name, tensor.dtype, view) for name, tensor, view in zip(names, tensors, views, strict=True))


def preferred_views(instance: Instance) -> tuple[View, ...]:
    """Return dense views of the inputs and the result, with the layouts and halos that the schedule asks for."""
    shapes = (*(operand.shape for operand in instance.task.inputs), instance.task.output.shape)
    schedule = instance.schedule
    return tuple(
        View.dense(shape, layout, schedule.halos.get(number, ()))
        for number, (shape, layout) in enumerate(zip(shapes, schedule.layouts, strict=True))
    )


def _finished(kernel: Kernel) -> Kernel:
    """Cut the kernel's long sums into blocks, and add the phase that zeroes the result's halo."""
    return replace(kernel, phases=(*map(block_long_sums, kernel.phases), *clear_halo(kernel.operands[-1])))


def kernel_for_views(task: Task, target: Target, operands: tuple[Operand, ...]) -> Kernel:
    lower_for = gpu_automatic.kernel_for_views if target.gpu else automatic.kernel_for_views
    return lower_for(task, target, operands)


def lower(
    instance: Instance, views: Sequence[View], ranged: Task | None = None, given: Mapping[int, Operand] | None = None
) -> Kernel:
    """Return the schedule's kernel, for its own task or for the same task with sizes that vary.

    `given` has operands to take in place of new ones, by number.
    """
    task, target = ranged or instance.task, instance.target
    operands = tuple((given or {}).get(number, operand) for number, operand in enumerate(_operands(task, views)))
    try:
        # The auto-scheduler follows the definition, which widens weights itself.
        is_automatic = instance.candidate.space in (automatic.SPACE.name, gpu_automatic.SPACE.name)
        kernel = instance.schedule.lower(task, operands if is_automatic else with_narrow_weights(task, operands))
    except Undecided:  # an extent varies that the template needs fixed, such as a convolution's channels
        if task.steps[0].kind == "procedure":  # it has no definition to fall back on
            raise
        kernel = replace(kernel_for_views(task, target, operands), is_fallback=True)
    if target.has_lane_products and not target.gpu:
        constants = {operand.buffer for operand, own in zip(operands, task.inputs, strict=False) if own.constant}
        kernel = replace(kernel, phases=tuple(shorten_stores(phase, target, constants) for phase in kernel.phases))
    return _finished(kernel)


def lower_plainly(task: Task, views: Sequence[View] | None = None) -> Kernel:
    """Lower the task's definition to scalar loops. Candidates are checked against this kernel."""
    shapes = (*(operand.shape for operand in task.inputs), task.output.shape)
    operands, phases = _operands(task, views or [View.dense(shape) for shape in shapes]), phases_of(task)
    places = stored_operands(task, phases, operands)
    return _finished(Kernel(operands, tuple(_plain(phase, loads_of(places), places[phase.result]) for phase in phases)))


def _plain(phase: Phase, bindings: Bindings, destination: Operand) -> Function:
    shape, reduction, block = phase.result.shape, phase.reduction, _plain_block(phase)
    counts = tuple(map(ceil_divide, shape, block))
    builder = Builder("plain", prod(counts[:2]))
    with builder.nest("axis", counts[2:]) as inner:
        position = unflatten(builder.item[0], counts[:2]) + inner
        # A block that overhangs repeats its last element.
        lines = (
            [least(number * size + offset, extent - 1) for offset in range(size)]
            for number, size, extent in zip(position, block, shape, strict=True)
        )
        places = list(product(*lines))
        totals: list[Register] = []
        if reduction and reduction.reducer:
            totals = [builder.variable(identity(reduction.reducer, reduction.dtype), 1) for _ in places]
            with builder.nest("term", reduction.reduction_shape) as over:
                for at, total in zip(places, totals, strict=True):
                    builder.assign(total, combined(reduction.reducer, total, expand(reduction, at, bindings, over)))
        for number, at in enumerate(places):
            destination.store(builder, at, phase.element(at, bindings, totals[number] if totals else None))
    return builder.finish()


def _plain_block(phase: Phase) -> list[int]:
    """Return the shape of the results that are summed side by side. One at a time, a vast product takes minutes."""
    shape = phase.result.shape
    block = [1] * len(shape)
    if phase.reduction and prod(shape) * prod(phase.reduction.reduction_shape) >= _FEWEST_BLOCKED_TERMS:
        moving = [axis for axis, extent in enumerate(shape) if extent > 1]
        for axis, size in zip(reversed(moving), _PLAIN_BLOCK, strict=False):
            block[axis] = size
    return block
