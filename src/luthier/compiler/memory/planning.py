"""Writes the plan for one shape: an address for every operand, and the steps in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from luthier.compiler.emit.formulas import amount_of, formula_of
from luthier.compiler.emit.objects import BuiltKernel
from luthier.compiler.memory.shared import SharedParts
from luthier.errors import quoted
from luthier.graph.actions import Action, Branching, Launch, Looping, Place, Placement, Storage
from luthier.graph.arena import Lifetime, plan_arena
from luthier.graph.lifetimes import Timeline
from luthier.graph.nodes import Graph, Value
from luthier.ir.extents import Requirement, most, sizes_in, varies
from luthier.ir.loops import SIZES, Buffer, Function
from luthier.library import program
from luthier.library.program import Address, Call, Check, KernelInfo, Plan, SideInfo, SizeInfo, Step, TensorInfo
from luthier.library.weights_file import aligned
from luthier.schedules.kernel import Kernel

# What needs room for a while: a tensor's storage, or a kernel's workspace.
Block = Storage | tuple[Launch, Buffer]


def blocks_of(launch: Launch, kernel: Kernel) -> dict[Buffer, Block]:
    """Return the block of each of a kernel's buffers, except the packed ones."""
    blocks: dict[Buffer, Block] = {buffer: (launch, buffer) for buffer in kernel.workspace}
    return blocks | {
        operand.buffer: place.storage for operand, place in zip(kernel.operands, launch.places, strict=True)
    }


def block_lifetimes(timeline: Timeline, kernels: Mapping[Launch, BuiltKernel]) -> dict[Block, Lifetime]:
    lifetimes: dict[Block, Lifetime] = {}
    lifetimes.update(timeline.lifetimes.items())
    for launch, step in timeline.steps.items():
        kernel = kernels[launch].outline
        span = (0, timeline.end) if kernel.keeps_workspace else (step, step)
        for buffer in kernel.workspace:
            lifetimes[launch, buffer] = Lifetime(buffer.bytes, *span)
        if kernel.has_undo:  # any later step may fail
            blocks = blocks_of(launch, kernel)
            for block in {blocks.get(buffer) for buffer in kernel.phases[-1].parameters}:
                if block in lifetimes:
                    lifetimes[block] = replace(lifetimes[block], last=timeline.end)
    return lifetimes


def lay_out(lifetimes: Mapping[Block, Lifetime], graph: Graph) -> tuple[dict[Block, int], int]:
    """Return each block's offset in an arena, and the arena's size. It starts with the graph's table of sizes."""
    offsets, size = plan_arena(list(lifetimes.values()))
    table = aligned(len(graph.usual) * SIZES.dtype.bytes)
    return {block: table + offset for block, offset in zip(lifetimes, offsets, strict=True)}, table + size


def _tensor(name: str, value: Value) -> TensorInfo:
    formulas = {axis: formula_of(extent) for axis, extent in enumerate(value.shape) if varies(extent)}
    by_data = [axis for axis in formulas if any(size.from_data for size in sizes_in(value.shape[axis]))]
    return TensorInfo(name, value.dtype.onnx, tuple(map(most, value.shape)), tuple(by_data), formulas)


def _errors(launch: Launch, function: Function) -> tuple[str, ...]:
    return tuple(f"node {quoted(launch.name)}: {error}" for error in function.errors)


class PlanWriter:
    def __init__(
        self, graph: Graph, placement: Placement, kernels: Mapping[Launch, BuiltKernel], shared: SharedParts
    ) -> None:
        self._graph, self._placement, self._kernels, self._shared = graph, placement, kernels, shared
        self._numbers = {launch: number for number, launch in enumerate(placement.launches)}
        self._generated = {launch.places[-1].storage: self._generate(launch) for launch in placement.launches_at_open}
        self._offsets, self._arena_size = lay_out(self._in_arena(), graph)

    def _in_arena(self) -> dict[Block, Lifetime]:
        return block_lifetimes(Timeline(self._placement), self._kernels)

    def plan(self, infos: tuple[KernelInfo, ...]) -> Plan:
        graph = self._graph
        steps = self._steps(self._placement.actions)
        checks = tuple(
            step for step in takewhile(lambda step: isinstance(step, Check), steps) if isinstance(step, Check)
        )
        sums = {size: formula_of(total) for size, total in graph.sums.items()}
        sizes = (
            SizeInfo(size.name, size.low, size.high, usual, size.from_data, sums.get(size))
            for size, usual in graph.usual.items()
        )
        return Plan(
            tuple(_tensor(value.name, value) for value in graph.inputs),
            tuple(_tensor(name, value) for name, value in graph.outputs.items()),
            steps[len(checks) :],
            self._arena_size,
            max((self._kernels[launch].outline.scratch_size for launch in self._placement.all_launches), default=0),
            infos,
            sizes=tuple(sizes),
            checks=checks,
            class_limit=None if graph.class_limit is None else formula_of(graph.class_limit),
            side=SideInfo(graph.side.switch, graph.side.value, graph.side.ignored) if graph.side else None,
            class_sizes=tuple(
                size.name for size in graph.usual if graph.class_limit and size in graph.class_limit.sizes
            ),
            swaps=self._placement.swaps,
        )

    def _steps(self, actions: Sequence[Action]) -> tuple[Step, ...]:
        steps: list[Step] = []
        for action in actions:
            if isinstance(action, Branching):
                steps += self._branch(action)
            elif isinstance(action, Looping):
                steps += self._loop(action)
            elif isinstance(action, Requirement):
                steps.append(Check(formula_of(action.condition), action.message))
            elif not action.is_at_open:
                steps += self._calls(action)
        return tuple(steps)

    def _branch(self, branch: Branching) -> list[Step]:
        return [
            program.Branch(self._address(branch.condition), self._steps(branch.then), self._steps(branch.otherwise))
        ]

    def _loop(self, loop: Looping) -> list[Step]:
        return [self._repeating(loop, self._body(loop, self._address))]

    def _repeating(self, loop: Looping, body: Sequence[Step]) -> Step:
        condition = self._address(loop.condition) if loop.condition else None
        return program.Loop(
            self._address(loop.counter), self._address(loop.limit), condition, tuple(body), loop.is_counted
        )

    def _body(self, loop: Looping, address: Callable[[Place], Address]) -> tuple[Step, ...]:
        counter = self._address(loop.counter)
        return (
            *self._steps(loop.body),
            *(program.Copy(address(new), address(old), amount_of(new.storage.size)) for new, old in loop.carried),
            *(
                program.Stack(address(piece), address(stack), counter, amount_of(piece.storage.size))
                for piece, stack in loop.stacked
            ),
        )

    def _calls(self, launch: Launch) -> list[Step]:
        addresses = self._addresses(launch)
        return [self._call(launch, function, addresses) for function in self._kernels[launch].outline.phases]

    def _addresses(self, launch: Launch) -> dict[Buffer, Address]:
        """Return the address of each of the kernel's buffers, and add its code and packings to the program."""
        built = self._kernels[launch]
        kernel = built.outline
        self._shared.objects |= dict.fromkeys(built.objects)
        addresses = {buffer: Address("arena", 0, self._offsets.get((launch, buffer), 0)) for buffer in kernel.workspace}
        addresses[SIZES] = Address("arena")
        for operand, place in zip(kernel.operands, launch.places, strict=True):
            addresses[operand.buffer] = self._address(place, operand.view.offset)
        for packed, functions in kernel.packers.items():
            named = {built.symbols[function]: function for function in functions}
            addresses[packed] = self._shared.pack(built.packings[packed], named, packed, addresses)
        return addresses

    def _generate(self, launch: Launch) -> Address:
        """Return the address of a constant that is made at open, as a packing of its sources."""
        built = self._kernels[launch]
        (function,), (*sources, result) = built.outline.phases, built.outline.operands
        self._shared.objects |= dict.fromkeys(built.objects)
        addresses = {
            source.buffer: Address("weight", self._shared.weight_numbers[place.storage.value])
            for source, place in zip(sources, launch.places, strict=False)
        }
        symbol = built.symbols[function]
        return self._shared.pack(symbol, {symbol: function}, result.buffer, addresses, _errors(launch, function))

    def _call(self, launch: Launch, function: Function, addresses: Mapping[Buffer, Address]) -> Call:
        errors = _errors(launch, function)
        arguments = tuple(addresses[buffer] for buffer in function.parameters)
        built, items = self._kernels[launch], amount_of(function.items)
        kernel, number = built.outline, self._numbers[launch]
        is_undo = kernel.has_undo and function is kernel.phases[-1]
        output = kernel.operands[-1].buffer
        writers = [phase for phase in kernel.phases[: -1 if kernel.has_undo else None] if output in phase.parameters]
        result = function.parameters.index(output) if writers and function is writers[-1] else None
        return Call(built.symbols[function], items, arguments, number, errors, kernel.streams_weights, is_undo, result)

    def _address(self, place: Place, before: int = 0) -> Address:
        """Return the address of the view's first element, less `before` elements."""
        storage = place.storage
        element = place.view.element(storage.value.dtype)
        offset = self._offsets.get(storage, 0) + (place.view.offset - before) * element.bytes
        if storage.kind == "size":
            return Address("arena", 0, storage.number * SIZES.dtype.bytes)
        if storage.kind == "constant":
            return Address("weight", self._shared.weight_numbers[storage.value], offset)
        if storage.kind == "generated":
            return replace(self._generated[storage], offset=offset)
        return Address(storage.kind, storage.number, offset)
