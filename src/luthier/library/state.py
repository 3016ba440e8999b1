"""Where each state's buffers lie in a context's memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from luthier.library import abi
from luthier.library.program import Program, StateInfo
from luthier.library.weights_file import aligned


@dataclass(frozen=True)
class StateBuffers:
    state: StateInfo
    element_size: int
    offset: int
    spare_offset: int  # the same, if no plan swaps them
    end: int


def state_buffers(program: Program) -> Iterator[StateBuffers]:
    offset = 0
    for number, state in enumerate(program.states):
        element_size = abi.numpy_dtype(abi.DTYPE_NAMES[state.dtype]).itemsize
        size = aligned(prod(state.shape) * element_size)
        is_swapped = any(plan.swaps[number] for variant in program.variants for plan in variant.plans)
        spare = offset + size * is_swapped
        yield StateBuffers(state, element_size, offset, spare, spare + size)
        offset = spare + size
