"""Measures a task's candidates side by side: builds them into one library, and has a device check and time them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from luthier.compiler.emit.objects import BuiltKernel, KernelSpec
from luthier.devices import Batch, Device, Input, Invocation, Job, Problem, Timing
from luthier.devices.jobs import Outcome, WorkGroups
from luthier.graph.layouts import View
from luthier.graph.tasks import Task, conversion_task
from luthier.ir.loops import Buffer, Function
from luthier.schedules.lowering import preferred_views
from luthier.schedules.space import Instance
from luthier.target import Target
from luthier.toolchain import link_objects
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.measure.checking import narrowings, tolerance
from luthier.tuning.measure.workers import BuildFailure


@dataclass(frozen=True)
class Result:
    """A candidate's samples or failure. It has neither if time ran out before its turn, or no inputs suit it."""

    samples: tuple[float, ...] = ()
    failure: str | None = None
    message: str = ""
    lacks_inputs: bool = False


@dataclass(frozen=True)
class _KernelSpecs:
    """A kernel, and the copies that take its operands from and to the plain layout, by the operands' numbers."""

    kernel: KernelSpec
    copies: Mapping[int, KernelSpec]

    @property
    def specs(self) -> tuple[KernelSpec, ...]:
        return (self.kernel, *self.copies.values())


class KernelRunner:
    def __init__(self, device: Device, builder: KernelBuilder, target: Target) -> None:
        self._device, self._builder, self._target = device, builder, target
        self._inputs: dict[Task, list[tuple[Input, ...]]] = {}  # those that have not been refused, the widest first
        self._peak: tuple[float, float] | None = None

    @property
    def capacity(self) -> int:
        return self._device.link.capacity

    def peak(self) -> tuple[float, float] | None:
        """Return the device's FLOP/s and bytes/s, or None for a GPU."""
        if self._target.gpu:
            return None
        self._peak = self._peak or self._device.peak(self._target.threads)
        return self._peak

    def prepare(self, instances: Sequence[Instance]) -> None:
        """Start building what `measure` will need for these."""
        self._builder.start(_specs(self._recipes(instances)))

    def measure(self, instances: Sequence[Instance], timing: Timing) -> list[Result]:
        """Return a result for each of one task's instances, in order."""
        task = instances[0].task
        *recipes, reference = self._recipes(instances)
        outcomes = self._builder.build(_specs([*recipes, reference]), quiet=self.capacity == 1)
        built = {spec: outcome for spec, outcome in outcomes.items() if isinstance(outcome, BuiltKernel)}
        results: dict[int, Result] = {}
        for number, recipe in enumerate(recipes):
            for spec in (reference.kernel, *reversed(recipe.specs)):
                if isinstance(failure := outcomes[spec], BuildFailure):
                    whose = "" if spec is recipe.kernel else "in the code that checks it: "
                    results[number] = Result(failure=failure.kind, message=whose + failure.message)
        if runnable := [number for number in range(len(recipes)) if number not in results]:
            labels: dict[Hashable, int] = {}
            objects = dict.fromkeys(code for outcome in built.values() for code in outcome.objects)
            batch = Batch(
                link_objects(list(objects), self._target.platform),
                self._problem(task, _job(reference, built, {})),
                tuple(_job(recipes[number], built, labels) for number in runnable),
                replace(timing, keep=sum(number < timing.keep for number in runnable)),
                self._device.gpu(self._target.gpu.api) if self._target.gpu else None,
            )
            if (measured := self._run(task, batch)) is None:
                return [Result(lacks_inputs=True)] * len(recipes)
            for number, outcome in zip(runnable, measured, strict=True):
                samples = tuple(max(float(f"{sample:.5g}"), 1e-9) for sample in outcome.samples)
                results[number] = Result(() if outcome.failure else samples, outcome.failure, outcome.message)
        return [results[number] for number in range(len(recipes))]

    def _run(self, task: Task, batch: Batch) -> list[Outcome] | None:
        """Measure on the widest seeded inputs that the reference accepts. Return None if it accepts none."""
        seedings = self._inputs[task]
        for number, inputs in enumerate(seedings):
            self._inputs[task] = seedings[number:]
            outcomes = self._device.measure(replace(batch, problem=replace(batch.problem, inputs=inputs)))
            if outcomes[0].failure != "bad_inputs":
                return outcomes
        return None

    def _recipes(self, instances: Sequence[Instance]) -> list[_KernelSpecs]:
        """Return the kernels of each instance, and last those of the reference."""
        task = instances[0].task
        plain = tuple(View.dense(tensor.shape) for tensor in (*task.input_tensors, task.output))
        return [
            *(self._recipe(instance, plain) for instance in instances),
            _KernelSpecs(KernelSpec(task, self._target, None, plain), {}),
        ]

    def _recipe(self, instance: Instance, plain: Sequence[View]) -> _KernelSpecs:
        # The copies are plain loops: quick to build, and no fault of a schedule can hide in them.
        task, views, copies = instance.task, preferred_views(instance), {}
        for number, view in enumerate(views):
            if view != plain[number]:
                ends = (plain[number], view) if number < len(task.inputs) else (view, plain[number])
                dtype = task.inputs[number].dtype if number < len(task.inputs) else task.output.dtype
                copies[number] = KernelSpec(conversion_task(view.shape, dtype), self._target, None, ends)
        return _KernelSpecs(KernelSpec(task, self._target, instance.candidate, views), copies)

    def _problem(self, task: Task, reference: Job) -> Problem:
        if task not in self._inputs:
            self._inputs[task] = narrowings(task)
        key = f"{self._target.name} {task.signature}"
        allowed = tolerance(task, self._target.half)
        return Problem(key, self._inputs[task][0], reference, task.output.dtype.onnx, task.output.size, allowed)


def _specs(recipes: Sequence[_KernelSpecs]) -> list[KernelSpec]:
    """Return the kernels to build. Candidates come first, so that the short builds even out the end."""
    return [*(recipe.kernel for recipe in recipes), *(spec for recipe in recipes for spec in recipe.copies.values())]


def _invocations(built: BuiltKernel, functions: Sequence[Function]) -> list[Invocation]:
    """Return the calls of these functions. Buffers are numbered: operands, then packed ones, then the workspace."""
    kernel = built.outline
    buffers = [*(operand.buffer for operand in kernel.operands), *kernel.packed, *kernel.workspace]
    return [
        Invocation(
            built.symbols[function],
            function.items,
            tuple(map(buffers.index, function.parameters)),
            _work_groups(function),
        )
        for function in functions
    ]


def _work_groups(function: Function) -> WorkGroups | None:
    if not function.thread:
        return None
    widths = tuple(buffer.width if buffer.scope == "image" else 0 for buffer in function.parameters)
    return WorkGroups(function.threads, function.is_cooperative, bool(function.errors), widths)


def _packing(recipe: _KernelSpecs, built: BuiltKernel, packed: Buffer) -> Hashable:
    """Return the calls that make these weights, or None if they need more than the problem's inputs."""
    kernel = built.outline
    sources = {operand.buffer: number for number, operand in enumerate(kernel.operands) if number not in recipe.copies}
    sources[packed] = -1
    packers = kernel.packers[packed]
    is_timed = any(packed in function.parameters for function in kernel.phases)
    if not is_timed or any(buffer not in sources for function in packers for buffer in function.parameters):
        return None
    return tuple((built.symbols[f], f.items, *(sources[buffer] for buffer in f.parameters)) for f in packers)


def _job(recipe: _KernelSpecs, built: Mapping[KernelSpec, BuiltKernel], labels: dict[Hashable, int]) -> Job:
    """Return a kernel's job. Buffers of one role in `labels` are shared in a batch."""
    task, views, kernel = recipe.kernel.task, recipe.kernel.views, built[recipe.kernel]
    count = len(task.inputs)
    sizes: list[int] = []
    roles: list[int] = []

    def allocate(size: int, role: Hashable = None) -> int:
        sizes.append(size)
        roles.append(labels.setdefault(role, len(labels) + 1) if role else 0)
        return count + len(sizes) - 1

    def bind(calls: Sequence[Invocation], buffers: Sequence[int]) -> list[Invocation]:
        return [replace(call, buffers=tuple(buffers[number] for number in call.buffers)) for call in calls]

    def copy(operand: int, source: int, destination: int) -> list[Invocation]:
        copier = built[recipe.copies[operand]]
        workspace = [allocate(buffer.bytes) for buffer in copier.outline.workspace]
        return bind(_invocations(copier, copier.outline.phases), [source, destination, *workspace])

    operands, setup, finish = list(range(count)), [], []
    for number, described in enumerate(task.inputs):
        if number in recipe.copies:
            role = None if described.constant else (number, views[number])
            operands[number] = allocate(kernel.outline.operands[number].buffer.bytes, role)
            setup += copy(number, number, operands[number])
    result = output = allocate(kernel.outline.operands[count].buffer.bytes, "output")
    if count in recipe.copies:
        result = allocate(task.output.size * task.output.dtype.bytes, "result")
        finish = copy(count, output, result)
    packed = [allocate(buffer.bytes, _packing(recipe, kernel, buffer)) for buffer in kernel.outline.packed]
    workspace = [
        allocate(buffer.bytes, ("workspace", number)) for number, buffer in enumerate(kernel.outline.workspace)
    ]
    buffers = [*operands, output, *packed, *workspace]
    timed = bind(_invocations(kernel, kernel.outline.phases), buffers)
    weights = {
        *packed,
        *(buffer for buffer, described in zip(operands, task.inputs, strict=True) if described.constant),
    }
    return Job(
        tuple(sizes),
        max(built[spec].outline.scratch_size for spec in recipe.specs),
        (*setup, *bind(_invocations(kernel, kernel.outline.prepare), buffers)),
        tuple(timed),
        tuple(finish),
        (output, *workspace),
        tuple(sorted(weights & {buffer for call in timed for buffer in call.buffers})),
        result,
        tuple(roles),
        kernel.module,
    )
