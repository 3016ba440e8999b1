"""From a schedule and views to a kernel. What is measured and what ships both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from luthier.graph.layouts import View
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.extents import Undecided
from luthier.schedules.automatic import space as automatic
from luthier.schedules.cpu.stores import shorten_stores
from luthier.schedules.gpu import automatic as gpu_automatic
from luthier.schedules.halo import clear_halo
from luthier.schedules.kernel import Kernel
from luthier.schedules.long_sums import block_long_sums
from luthier.schedules.space import Instance
from luthier.schedules.stages import plain_kernel
from luthier.schedules.weights import with_narrow_weights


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
        kernel_for_views = gpu_automatic.kernel_for_views if target.gpu else automatic.kernel_for_views
        kernel = replace(kernel_for_views(task, target, operands), is_fallback=True)
    if target.has_lane_products and not target.gpu:
        constants = {operand.buffer for operand, own in zip(operands, task.inputs, strict=False) if own.constant}
        kernel = replace(kernel, phases=tuple(shorten_stores(phase, target, constants) for phase in kernel.phases))
    return _finished(kernel)


def lower_plainly(task: Task, views: Sequence[View] | None = None) -> Kernel:
    """Lower the task's definition to scalar loops. Candidates are checked against this kernel."""
    shapes = (*(operand.shape for operand in task.inputs), task.output.shape)
    return _finished(plain_kernel(task, _operands(task, views or [View.dense(shape) for shape in shapes])))
