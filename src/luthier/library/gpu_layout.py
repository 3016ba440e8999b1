"""Numbers what the plans of a GPU variant share: allocations, functions and errors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from luthier.errors import ModelError, quoted
from luthier.library.abi import DTYPE_NAMES, numpy_dtype
from luthier.library.program import Address, Image, Plan, Program, Variant
from luthier.library.routines import Instruction, used
from luthier.library.weights_file import ALIGNMENT, aligned

# OpenCL promises allocations of 128 MiB, and no more.
WEIGHTS_PER_BUFFER = 64 << 20
_LARGEST_BUFFER = 2**32 - 2 * ALIGNMENT


@dataclass
class Allocation:
    size: int
    width: int = 0  # of an image, in texels


class GpuLayout:
    def __init__(self, program: Program, variant: Variant, routines: Sequence[Sequence[Instruction]]) -> None:
        self.allocations: list[Allocation] = []
        self._places: dict[tuple[str, int], tuple[int, int]] = {}
        self._images: dict[tuple[Image, int], int] = {}
        self._filling: int | None = None
        arena = max(plan.gpu_arena_size for plan in variant.plans)
        self._places["gpu_arena", 0] = self._allocate(arena, what="the model's activations"), 0
        for number, state in enumerate(program.states):  # the runtime finds them here, straight after the arena
            size = prod(state.shape) * numpy_dtype(DTYPE_NAMES[state.dtype]).itemsize
            for side, is_used in enumerate((True, any(plan.swaps[number] for plan in variant.plans))):
                block = self._allocate(size * is_used, what=f"the state {quoted(state.input)}")
                self._places["gpu_state", 2 * number + side] = block, 0
        self.routines = [self._sharing_images(*pair) for pair in zip(variant.plans, routines, strict=True)]
        instructions = [instruction for routine in routines for instruction in routine]
        for index in used("gpu_packed", instructions):
            size, width = program.packings[index].size, program.packings[index].width
            self._places["gpu_packed", index] = (self._allocate(size, width), 0) if width else self._append(size)
        for index in used("gpu_weight", instructions):
            self._places["gpu_weight", index] = self._append(program.weights[index].nbytes)

        dispatches = [instruction.dispatch for instruction in instructions if instruction.dispatch]
        functions = dict.fromkeys(dispatch.function for dispatch in dispatches)
        self.functions = {function: number for number, function in enumerate(functions)}
        # The highest number is the one reported, and an early error may be the cause of later ones.
        self.errors: list[str] = []
        self.first_errors: dict[tuple[str, ...], int] = {}
        for errors in reversed(dict.fromkeys(dispatch.errors for dispatch in dispatches)):
            self.first_errors[errors] = len(self.errors)
            self.errors += errors

    def find(self, address: Address) -> tuple[int, int]:
        """Return the address's allocation, and the offset there."""
        number, start = self._places[address.space, address.index]
        return number, start + address.offset

    def _allocate(self, size: int, width: int = 0, what: str = "one of the model's weights") -> int:
        if size > _LARGEST_BUFFER:
            raise ModelError(
                f"{what} would take {size / 2**30:.1f} GiB in one piece, and a GPU variant can address 4 GiB",
                "use a smaller batch or shape, or build for the processor",
            )
        # A driver refuses an empty buffer.
        self.allocations.append(Allocation(size if width else aligned(size or 1), width))
        return len(self.allocations) - 1

    def _append(self, size: int) -> tuple[int, int]:
        if self._filling is None or self.allocations[self._filling].size + size > WEIGHTS_PER_BUFFER:
            self._filling = self._allocate(size)
            return self._filling, 0
        buffer = self.allocations[self._filling]
        start, buffer.size = buffer.size, buffer.size + aligned(size or 1)
        return self._filling, start

    def _sharing_images(self, plan: Plan, routine: Sequence[Instruction]) -> list[Instruction]:
        """Return the routine with its images numbered by allocation. Plans share those of equal extents."""
        seen, numbers = Counter[Image](), []
        for image in plan.images:
            seen[image] += 1
            if (key := (image, seen[image])) not in self._images:
                self._images[key] = number = self._allocate(image.size, image.width, "an activation")
                self._places["image", number] = number, 0
            numbers.append(self._images[key])

        def shared(address: Address) -> Address:
            return Address("image", numbers[address.index]) if address.space == "image" else address

        return [replace(step, addresses=tuple(map(shared, step.addresses))) for step in routine]
