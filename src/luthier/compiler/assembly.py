"""Turns selections into a program: places tensors, lowers each distinct kernel once, and writes the plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from luthier.codegen import compile_functions
from luthier.compiler.costs import Costs
from luthier.compiler.selection import Selection
from luthier.graph.arena import Lifetime, plan_arena
from luthier.graph.fusion import Partition
from luthier.graph.layouts import View
from luthier.graph.nodes import Value
from luthier.graph.placement import Launch, Place, Request, Storage, place
from luthier.graph.tasks import Task
from luthier.ir.loops import Buffer, Function
from luthier.runtime.program import Address, Call, KernelInfo, Packing, Plan, Program, TensorInfo, Variant
from luthier.schedules.catalogue import is_tunable
from luthier.schedules.kernel import Kernel
from luthier.schedules.lowering import lower
from luthier.schedules.space import Candidate, Instance
from luthier.target.hardware import Target


def scheduled_launches(partition: Partition, selection: Selection, costs: Costs) -> list[tuple[Launch, Instance]]:
    """Every kernel of the plan in order, with its schedule. One that has no group is a conversion or a copy."""
    requests = [
        Request(group, instance.schedule.layouts, instance.schedule.halos, not is_tunable(group.task))
        for group, instance in selection.instances.items()
    ]

    def schedule(launch: Launch) -> Instance:
        if launch.group:
            return selection.instances[launch.group]
        source, result = (each.view.layout for each in launch.places)
        return costs.conversion_option(launch.task, source, result).instance

    return [(launch, schedule(launch)) for launch in place(partition.graph, requests)]


def kernel_views(launch: Launch) -> tuple[View, ...]:
    """The views without their place in the storage. That goes into the pointer, so that repeats share code."""
    return tuple(each.view if each.view.halo else replace(each.view, offset=0) for each in launch.places)


@dataclass(frozen=True)
class Choice:
    """One variant of a library."""

    name: str
    selection: Selection
    costs: Costs


class Assembler:
    """Keeps the kernels that it has built, so a second program of the same model costs only what changed."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._kernels: dict[tuple[Target, Task, Candidate, tuple[View, ...]], Kernel] = {}
        self._objects: dict[Kernel, bytes] = {}
        self._symbols: dict[Function, str] = {}

    def program(self, choices: Sequence[Choice], notes: Mapping[str, Any] | None = None) -> Program:
        contents = _Contents()
        variants = []
        for choice in choices:
            target = choice.selection.target
            variants.append(Variant(choice.name, target.features, target.threads, (self._plan(choice, contents),)))
        return Program(
            choices[0].selection.target.platform,
            tuple(variants),
            tuple(np.asarray(value.constant, order="C") for value in contents.weights),
            tuple(contents.packings),
            tuple(self._objects[kernel] for kernel in contents.kernels),
            self._partition.graph.folded_inputs,
            notes or {},
        )

    def _kernel(self, target: Target, launch: Launch, instance: Instance) -> Kernel:
        views = kernel_views(launch)
        key = (target, launch.task, instance.candidate, views)
        if key not in self._kernels:
            kernel = lower(instance, views)
            functions = kernel.prepare + kernel.phases
            named = {f"kernel{len(self._kernels)}_{number}_{each.name}": each for number, each in enumerate(functions)}
            self._objects[kernel] = compile_functions(named, target, hidden=True)
            self._symbols |= {function: symbol for symbol, function in named.items()}
            self._kernels[key] = kernel
        return self._kernels[key]

    def _plan(self, choice: Choice, contents: "_Contents") -> Plan:
        graph, numbers = self._partition.graph, {task: number for number, task in enumerate(self._partition.tasks)}
        launches = scheduled_launches(self._partition, choice.selection, choice.costs)
        kernels = [self._kernel(choice.selection.target, launch, instance) for launch, instance in launches]
        offsets, arena_size = _arena([launch for launch, _ in launches], kernels)
        steps, described = [], []
        for number, ((launch, instance), kernel) in enumerate(zip(launches, kernels, strict=True)):
            contents.kernels[kernel] = None
            addresses = {buffer: Address("arena", 0, offsets[number, buffer]) for buffer in kernel.workspace}
            for operand, each in zip(kernel.operands, launch.places, strict=True):
                start = (each.view.offset - operand.view.offset) * operand.buffer.dtype.bytes
                addresses[operand.buffer] = contents.address(each, offsets.get(each.storage, 0) + start)
            for function in kernel.prepare:
                (packed,) = (buffer for buffer in function.parameters if buffer not in addresses)
                addresses[packed] = contents.pack(self._symbols[function], function, packed, addresses)
            for function in kernel.phases:
                errors = tuple(f'node "{launch.name}": {error}' for error in function.errors)
                arguments = tuple(addresses[buffer] for buffer in function.parameters)
                steps.append(Call(self._symbols[function], function.items, arguments, number, errors))
            described.append(_describe(launch, instance, numbers))
        return Plan(
            tuple(TensorInfo(value.name, value.dtype.onnx, value.shape) for value in graph.inputs),
            tuple(TensorInfo(name, value.dtype.onnx, value.shape) for name, value in graph.outputs.items()),
            tuple(steps),
            arena_size,
            max((kernel.scratch_size for kernel in kernels), default=0),
            tuple(described),
        )


class _Contents:
    """What the variants of one program share."""

    def __init__(self) -> None:
        self.weights: dict[Value, int] = {}
        self.packings: list[Packing] = []
        self.kernels: dict[Kernel, None] = {}
        self._packed: dict[tuple[str, tuple[Address | None, ...]], Address] = {}

    def address(self, place: Place, offset: int) -> Address:
        storage = place.storage
        if storage.kind == "constant":
            return Address("weight", self.weights.setdefault(storage.value, len(self.weights)), offset)
        return Address(storage.kind, storage.number, offset)

    def pack(self, symbol: str, function: Function, packed: Buffer, addresses: Mapping[Buffer, Address]) -> Address:
        key = (symbol, tuple(addresses.get(buffer) for buffer in function.parameters))
        if key not in self._packed:
            self._packed[key] = own = Address("packed", len(self.packings))
            arguments = tuple(addresses.get(buffer, own) for buffer in function.parameters)
            self.packings.append(Packing(packed.bytes, (Call(symbol, function.items, arguments),)))
        return self._packed[key]


def _arena(
    launches: Sequence[Launch], kernels: Sequence[Kernel]
) -> tuple[dict[Storage | tuple[int, Buffer], int], int]:
    """Offsets of the tensors' storage and of each launch's workspace, and the size of it all."""
    lifetimes: dict[Storage | tuple[int, Buffer], Lifetime] = {}
    for step, (launch, kernel) in enumerate(zip(launches, kernels, strict=True)):
        for storage in (each.storage for each in launch.places if each.storage.kind == "arena"):
            lifetimes[storage] = Lifetime(
                storage.size, lifetimes[storage].first if storage in lifetimes else step, step
            )
        lifetimes |= {(step, buffer): Lifetime(buffer.bytes, step, step) for buffer in kernel.workspace}
    offsets, size = plan_arena(list(lifetimes.values()))
    return dict(zip(lifetimes, offsets, strict=True)), size


def _describe(launch: Launch, instance: Instance, numbers: Mapping[Task, int]) -> KernelInfo:
    flowing = [each for each in launch.places[:-1] if each.storage.kind != "constant"]
    layouts = tuple(
        each.view.layout + (" with halo" if each.view.halo else "") for each in (*flowing, launch.places[-1])
    )
    task = launch.task
    if launch.group is None:
        return KernelInfo(launch.name, task.summary, "copy", layouts, 0)
    return KernelInfo(launch.name, task.summary, instance.schedule.algorithm, layouts, task.flops, numbers[task])
