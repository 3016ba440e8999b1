"""Writes the plan for one shape: an address for every operand, and the steps in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from luthier.compiler.contents import Contents
from luthier.graph.actions import Action, Branching, Launch, Looping, Place, Placement, Storage
from luthier.graph.arena import Lifetime, plan_arena
from luthier.graph.lifetimes import Timeline
from luthier.graph.nodes import Graph
from luthier.ir.loops import Buffer, Function
from luthier.runtime import program
from luthier.runtime.program import Address, Call, Extent, KernelInfo, Plan, Step, TensorInfo
from luthier.schedules.kernel import Kernel


@dataclass(frozen=True)
class Lowered:
    kernel: Kernel
    symbols: Mapping[Function, str]
    info: KernelInfo


class PlanWriter:
    def __init__(
        self, graph: Graph, placement: Placement, lowered: Mapping[Launch, Lowered], contents: Contents
    ) -> None:
        self._graph, self._placement, self._lowered, self._contents = graph, placement, lowered, contents
        self._numbers = {launch: number for number, launch in enumerate(lowered)}
        timeline = Timeline(placement)
        lifetimes: dict[Storage | tuple[Launch, Buffer], Lifetime] = {}
        lifetimes.update(timeline.lifetimes.items())
        for launch, step in timeline.steps.items():
            lifetimes |= {(launch, each): Lifetime(each.bytes, step, step) for each in lowered[launch].kernel.workspace}
        offsets, self._arena_size = plan_arena(list(lifetimes.values()))
        self._offsets = dict(zip(lifetimes, offsets, strict=True))

    def plan(self) -> Plan:
        graph = self._graph
        numbers = {name: number for number, name in enumerate(graph.results)}
        return Plan(
            tuple(TensorInfo(value.name, value.dtype.onnx, value.shape) for value in graph.inputs),
            tuple(
                TensorInfo(name, value.dtype.onnx, value.shape, tuple(graph.varying_axes(name)))
                for name, value in graph.results.items()
            ),
            self._steps(self._placement.actions),
            self._arena_size,
            max((each.kernel.scratch_size for each in self._lowered.values()), default=0),
            tuple(each.info for each in self._lowered.values()),
            tuple(
                Extent(numbers[output], axis, self._address(self._placement.extents[name]))
                for name, (output, axis) in graph.extents.items()
            ),
        )

    def _steps(self, actions: Sequence[Action]) -> tuple[Step, ...]:
        steps: list[Step] = []
        for action in actions:
            if isinstance(action, Branching):
                condition = self._address(action.condition)
                steps.append(program.Branch(condition, self._steps(action.then), self._steps(action.otherwise)))
            else:
                steps += [self._loop(action)] if isinstance(action, Looping) else self._calls(action)
        return tuple(steps)

    def _loop(self, loop: Looping) -> Step:
        address, counter = self._address, self._address(loop.counter)
        body = (
            *self._steps(loop.body),
            *(program.Copy(address(new), address(old), new.storage.size) for new, old in loop.carried),
            *(
                program.Stack(address(piece), address(stack), counter, piece.storage.size)
                for piece, stack in loop.stacked
            ),
        )
        return program.Loop(counter, address(loop.limit), address(loop.condition) if loop.condition else None, body)

    def _calls(self, launch: Launch) -> list[Step]:
        kernel, symbols = self._lowered[launch].kernel, self._lowered[launch].symbols
        self._contents.kernels[kernel] = None
        addresses = {buffer: Address("arena", 0, self._offsets[launch, buffer]) for buffer in kernel.workspace}
        for operand, place in zip(kernel.operands, launch.places, strict=True):
            addresses[operand.buffer] = self._address(place, operand.view.offset)
        for function in kernel.prepare:
            (packed,) = (buffer for buffer in function.parameters if buffer not in addresses)
            addresses[packed] = self._contents.pack(symbols[function], function, packed, addresses)
        calls: list[Step] = []
        for function in kernel.phases:
            errors = tuple(f'node "{launch.name}": {error}' for error in function.errors)
            arguments = tuple(addresses[buffer] for buffer in function.parameters)
            calls.append(Call(symbols[function], function.items, arguments, self._numbers[launch], errors))
        return calls

    def _address(self, place: Place, before: int = 0) -> Address:
        """Of the element that lies so many before the view's first."""
        storage = place.storage
        offset = self._offsets.get(storage, 0) + (place.view.offset - before) * storage.value.dtype.bytes
        if storage.kind == "constant":
            return Address("weight", self._contents.weight(storage.value), offset)
        return Address(storage.kind, storage.number, offset)
