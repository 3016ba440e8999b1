"""Names the kernels that a variant needs, and describes them and the variant for the library."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from luthier.compiler.emit.formulas import formula_of
from luthier.compiler.emit.objects import BuiltKernel, KernelSpec
from luthier.compiler.select.choice import Choice
from luthier.errors import quoted
from luthier.graph.actions import Launch, Place
from luthier.graph.layouts import View, block_width, storage_of
from luthier.graph.tasks import Task
from luthier.ir.extents import varies
from luthier.library.program import GpuInfo, KernelFormulas, KernelInfo, KernelResult, Plan, Program, Variant
from luthier.schedules.space import Instance
from luthier.target import Target

_GPU_ALIGNMENT = 16  # bytes
_MOST_NAMED = 8


def host_notes(program: Program) -> tuple[str, ...]:
    """Return notes that name the layers that GPU variants run on the host."""
    variants: dict[tuple[str, ...], list[str]] = {}
    for variant in (variant for variant in program.variants if variant.gpu):
        kernels = (kernel for plan in variant.plans for kernel in plan.kernels if kernel.on_host)
        if layers := tuple(dict.fromkeys(f"{quoted(kernel.name)} ({kernel.summary})" for kernel in kernels)):
            variants.setdefault(layers, []).append(variant.name)
    notes = []
    for layers, names in variants.items():
        rest = len(layers) - _MOST_NAMED
        listed = ", ".join(layers[:_MOST_NAMED]) + f" and {rest} more, which `luthier inspect` shows" * (rest > 0)
        notes.append(f"in {' and '.join(names)}, layers with no GPU schedule run on the host: {listed}")
    return tuple(notes)


def kernel_spec(choice: Choice, launch: Launch, instance: Instance) -> KernelSpec:
    """Return the launch's kernel. A view's offset goes into the pointer instead, so that repeats share code."""
    views = tuple(_from_pointer(place, bool(choice.selection.target.gpu)) for place in launch.places)
    usual = None if instance.task == launch.ranged else instance.task
    return KernelSpec(launch.ranged, choice.selection.target, instance.candidate, views, usual)


def _from_pointer(place: Place, is_on_gpu: bool) -> View:
    """Return the view as a kernel gets it. On a GPU the pointer stays aligned, so that loads can be wide."""
    view = place.view
    if view.halo or varies(view.offset):
        return view
    step = _GPU_ALIGNMENT // view.element(place.storage.value.dtype).bytes if is_on_gpu else 1
    return replace(view, offset=view.offset % step)


def describe_variant(choice: Choice, plans: tuple[Plan, ...], kernels: Iterable[BuiltKernel]) -> Variant:
    target, known = choice.selection.target, choice.known
    if gpu := target.gpu:
        limits = (gpu.most_threads, gpu.shared_bytes, gpu.image_extent)
        info = GpuInfo(gpu.api, gpu.family.name, *limits, gpu.architecture, gpu.half)
        modules = tuple(dict.fromkeys(kernel.module for kernel in kernels if kernel.module))
        return Variant(choice.name, target.features, target.threads, plans, gpu=info, modules=modules)
    if known is None:
        return Variant(choice.name, target.features, target.threads, plans)
    return Variant(choice.name, known.features, known.threads, plans, choice.cores, known.device)


def describe_kernel(
    launch: Launch, instance: Instance, built: BuiltKernel, target: Target, numbers: Mapping[Task, int]
) -> KernelInfo:
    flowing = [place for place in launch.places[:-1] if place.storage.kind not in ("constant", "generated")]
    layouts = tuple(
        place.view.layout + (" with halo" if place.view.halo else "") for place in (*flowing, launch.places[-1])
    )
    on_host = not target.gpu or not all(function.thread for function in built.outline.phases)
    task, algorithm = launch.task, "fallback" if built.outline.is_fallback else instance.schedule.algorithm
    formulas = None if launch.ranged == task else _formulas(launch.ranged, launch.group is None)
    result = _result(launch, built)
    if launch.group is None:
        return KernelInfo(launch.name, task.summary, "copy", layouts, 0, -1, on_host, formulas, 0, result)
    streamed = sum(buffer.bytes for buffer in built.outline.packed) if built.outline.streams_weights else 0
    return KernelInfo(
        launch.name, task.summary, algorithm, layouts, task.flops, numbers[task], on_host, formulas, streamed, result
    )


def _result(launch: Launch, built: BuiltKernel) -> KernelResult | None:
    operand = built.outline.operands[-1]
    if operand.buffer.scope == "image":  # it shares a texture whose rows may be longer
        return None

    def spelt(number: int) -> int | tuple[int, ...]:
        return formula_of(number).code if varies(number) else int(number)

    view = operand.view
    return KernelResult(
        launch.group.nodes[-1].name if launch.group else launch.name,
        "bfloat16" if storage_of(view.layout) == "bf16" else view.element(launch.task.output.dtype).name,
        tuple(map(spelt, view.shape)),
        tuple(map(spelt, view.strides)),
        spelt(view.offset),
        block_width(view.layout),
    )


@lru_cache(maxsize=256)  # layers repeat
def _formulas(task: Task, is_copy: bool) -> KernelFormulas:
    source, result = (tuple(formula_of(x).code for x in shape) for shape in (task.source_shape, task.output.shape))
    return KernelFormulas(source, result, formula_of(0 if is_copy else task.flops).code)
