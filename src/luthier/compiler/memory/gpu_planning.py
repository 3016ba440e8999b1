"""Writes the plan for one shape on a GPU.

Whatever a GPU function touches lives on the GPU. The host works on a mirror of it, which is fetched before each use and
sent back after each change. So no step depends on the path that led to it, and branches and loops need no analysis.
The table of sizes starts both arenas. Only the host writes it, and sends it at the start and after each change.
State stays on the GPU from run to run, in blocks of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from luthier.compiler.emit.formulas import amount_of
from luthier.compiler.emit.objects import BuiltKernel
from luthier.compiler.memory.planning import Block, PlanWriter, block_lifetimes, blocks_of, lay_out
from luthier.compiler.memory.shared import SharedParts
from luthier.graph.actions import Action, Branching, Launch, Looping, Place, Placement, Storage
from luthier.graph.arena import Lifetime
from luthier.graph.lifetimes import Timeline
from luthier.graph.nodes import Graph
from luthier.ir.extents import fewest, most, varies
from luthier.ir.loops import SIZES, Buffer, Function
from luthier.library.program import TEXEL_BYTES, Address, Copy, Dispatch, GpuFunction, Image, KernelInfo, Plan, Step

# The most local memory for each thread through which the emitter passes values within a work-group.
_MAILBOX_BYTES = 16


class GpuPlanWriter(PlanWriter):
    def __init__(
        self, graph: Graph, placement: Placement, kernels: Mapping[Launch, BuiltKernel], shared: SharedParts
    ) -> None:
        on_gpu: dict[Block, Buffer] = {}
        self._on_host: set[Block] = {place.storage for place in _steering(placement.actions)}
        for launch in placement.all_launches:
            blocks = blocks_of(launch, kernels[launch].outline)
            for function in kernels[launch].outline.phases:
                touched = {blocks[buffer]: buffer for buffer in function.parameters if buffer in blocks}
                (on_gpu if function.thread else self._on_host).update(touched)
        self._graph = graph
        ends = (block for block in on_gpu if isinstance(block, Storage) and block.kind in ("input", "output"))
        self._borrowed = {storage: None for storage in ends if self._state_block(storage) is None}
        lifetimes = block_lifetimes(Timeline(placement, self._borrowed), kernels)
        # Constants have no lifetime. Each side has its own copy of those that it reads.
        self._on_gpu = {block: lifetime for block, lifetime in lifetimes.items() if block in on_gpu}
        images = {block: _image(on_gpu[block]) for block in self._on_gpu if on_gpu[block].scope == "image"}
        self._images, self._pool = _pool_images(images, lifetimes, self._on_host)
        buffers = {block: lifetime for block, lifetime in self._on_gpu.items() if block not in images}
        self._gpu_offsets, self._gpu_arena_size = lay_out(buffers, graph)
        super().__init__(graph, placement, kernels, shared)

    def _state_block(self, block: Block | None) -> int | None:
        """Return the number of a state's input or output in the space "gpu_state", or None for any other block."""
        if not isinstance(block, Storage) or block.kind not in ("input", "output"):
            return None
        is_output = block.kind == "output"
        state = block.number - len(self._graph.outputs if is_output else self._graph.inputs) + len(self._graph.states)
        return 2 * state + is_output if state >= 0 else None

    def _lives_on_gpu(self, block: Block) -> bool:
        return block in self._on_gpu or self._state_block(block) is not None

    def _in_arena(self) -> dict[Block, Lifetime]:
        lifetimes = super()._in_arena().items()
        return {block: lifetime for block, lifetime in lifetimes if block in self._on_host or block not in self._on_gpu}

    def plan(self, infos: tuple[KernelInfo, ...]) -> Plan:
        plan = super().plan(infos)
        inputs = [step for storage in self._borrowed if storage.kind == "input" for step in self._send(storage)]
        outputs = [step for storage in self._borrowed if storage.kind == "output" for step in self._fetch(storage)]
        steps = (*self._send_sizes(), *inputs, *plan.steps, *outputs)
        return replace(plan, steps=steps, gpu_arena_size=self._gpu_arena_size, images=self._pool)

    def _branch(self, branch: Branching) -> list[Step]:
        return [*self._fetch_places([branch.condition]), *super()._branch(branch)]

    def _loop(self, loop: Looping) -> list[Step]:
        counting, testing = self._send(loop.counter.storage), self._fetch_places(filter(None, [loop.condition]))
        body = [*counting, *self._body(loop, self._home), *testing]
        return [*self._fetch_places([loop.limit]), *testing, self._repeating(loop, body), *counting]

    def _calls(self, launch: Launch) -> list[Step]:
        kernel, addresses = self._kernels[launch].outline, self._addresses(launch)
        blocks, result = blocks_of(launch, kernel), kernel.operands[-1].buffer
        spans = {buffer: (0, buffer.bytes) for buffer in kernel.workspace}
        spans |= {operand.buffer: _span(place) for operand, place in zip(kernel.operands, launch.places, strict=True)}
        # Nothing need be fetched of what has yet to be written, unless its span holds other data too.
        view = launch.places[-1].view
        blank = {*kernel.workspace, *[result] * (view.is_dense and not view.halo and not varies(view.offset))}
        steps: list[Step] = []
        for is_on_gpu, run in groupby(kernel.phases, lambda function: function.thread is not None):
            functions = list(run)
            touched = list(dict.fromkeys(buffer for function in functions for buffer in function.parameters))
            if is_on_gpu:
                moved = {buffer: self._moved(addresses[buffer], blocks.get(buffer)) for buffer in touched}
                steps += [self._dispatch(launch, function, moved) for function in functions if function.items]
            else:
                read = [buffer for buffer in touched if buffer in blocks and buffer not in blank]
                written = [buffer for buffer in touched if buffer is result or buffer in kernel.workspace]
                steps += [step for buffer in read for step in self._fetch(blocks[buffer], spans[buffer])]
                steps += [self._call(launch, function, addresses) for function in functions]
                steps += [step for buffer in written for step in self._send(blocks[buffer], spans[buffer])]
            blank -= set(touched)
        return [*steps, *self._send_sizes()] if _is_size(blocks[result]) else steps

    def _dispatch(self, launch: Launch, function: Function, addresses: Mapping[Buffer, Address]) -> Dispatch:
        call = self._call(launch, function, addresses)
        shared = (
            sum(buffer.bytes for buffer in function.shared) + _MAILBOX_BYTES * function.threads * function.exchanges
        )
        code = GpuFunction(call.symbol, function.threads, function.is_cooperative, shared)
        return Dispatch(code, call.items, call.arguments, call.kernel, call.errors, call.is_undo, call.result)

    def _moved(self, address: Address, block: Block | None) -> Address:
        """Return the address on the GPU that corresponds to one on the host."""
        if address.space in ("weight", "packed"):
            return replace(address, space="gpu_weight" if address.space == "weight" else "gpu_packed")
        if block is None or _is_size(block):
            return replace(address, space="gpu_arena")
        if (number := self._state_block(block)) is not None:
            return Address("gpu_state", number, address.offset)
        offset = address.offset - self._offsets.get(block, 0)
        if block in self._images:
            assert offset == 0, "a tensor is a whole image"
            return Address("image", self._images[block])
        return Address("gpu_arena", 0, self._gpu_offsets[block] + offset)

    def _home(self, place: Place) -> Address:
        address = self._address(place)
        return self._moved(address, place.storage) if self._lives_on_gpu(place.storage) else address

    def _send_sizes(self) -> list[Copy]:
        size = len(self._graph.usual) * SIZES.dtype.bytes
        return [Copy(Address("arena"), Address("gpu_arena"), size)] if size else []

    def _send(self, block: Block, span: tuple[int, int] | None = None) -> list[Copy]:
        if not self._lives_on_gpu(block):
            return []
        start, end = span or (0, block.size if isinstance(block, Storage) else self._on_gpu[block].size)
        mirror = Address("arena", 0, self._offsets.get(block, 0) + start)
        if isinstance(block, Storage) and block.kind in ("input", "output"):
            mirror = Address(block.kind, block.number, start)
        return [Copy(mirror, self._moved(mirror, block), amount_of(end - start))] if most(end) > start else []

    def _fetch(self, block: Block, span: tuple[int, int] | None = None) -> list[Copy]:
        if isinstance(block, Storage) and block.kind == "input" and self._state_block(block) is None:
            return []
        return [Copy(copy.destination, copy.source, copy.size) for copy in self._send(block, span)]

    def _fetch_places(self, places: Iterable[Place]) -> list[Copy]:
        return [step for place in places for step in self._fetch(place.storage, _span(place))]


def _is_size(block: Block) -> bool:
    return isinstance(block, Storage) and block.kind == "size"


def _span(place: Place) -> tuple[int, int]:
    """Return the range of bytes in its storage from the view's first element to its last. Only the end may vary."""
    view = place.view
    size = view.element(place.storage.value.dtype).bytes
    return (0, place.storage.size) if view.halo else (max(fewest(view.offset), 0) * size, view.span * size)


def _steering(actions: Sequence[Action]) -> Iterator[Place]:
    """Yield the places that the host reads to decide on the next step."""
    for action in actions:
        if isinstance(action, Branching):
            yield from (action.condition, *_steering(action.then), *_steering(action.otherwise))
        elif isinstance(action, Looping):
            yield from filter(None, (action.counter, action.limit, action.condition, *_steering(action.body)))


def _image(buffer: Buffer) -> Image:
    return Image(buffer.width, -(-buffer.bytes // (TEXEL_BYTES * buffer.width)))


def _pool_images(
    wanted: Mapping[Block, Image], lifetimes: Mapping[Block, Lifetime], on_host: set[Block]
) -> tuple[dict[Block, int], tuple[Image, ...]]:
    """Return each block's image number, and the images. A larger one will do, unless the host copies it whole."""
    numbers: dict[Block, int] = {}
    pool: list[tuple[Image, list[Lifetime]]] = []
    for block in sorted(wanted, key=lambda block: -wanted[block].size):
        own, life = wanted[block], lifetimes[block]
        fitting = (
            number
            for number, (image, tenants) in enumerate(pool)
            if (image == own if block in on_host else image.width >= own.width and image.height >= own.height)
            and all(tenant.last < life.first or life.last < tenant.first for tenant in tenants)
        )
        numbers[block] = number = next(fitting, len(pool))
        if number == len(pool):
            pool.append((own, []))
        pool[number][1].append(life)
    return numbers, tuple(image for image, _ in pool)
