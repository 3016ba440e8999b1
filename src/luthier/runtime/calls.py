"""The arguments of a call into a library."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.library import abi
from luthier.runtime.tensors import Tensor, tensors_of

_MOST_STAGED = 4096  # bytes of a tensor that Python copies sooner than it finds its address


class PlanCall:
    """The C arguments for one set of shapes, made once so that a run only has to pass the data.

    A small tensor is staged: copied through an array whose address is set here. A run sets those of the others.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        inputs = tensors_of(description["inputs"])
        self.outputs = tensors_of(description["outputs"])
        self.shapes = tuple(tensor.shape for tensor in inputs)
        self.results: dict[str, Any] = dict.fromkeys(tensor.name for tensor in self.outputs)  # in order
        self.kernel_count = len(description["kernels"])
        self._array = (abi.CTensor * (len(inputs) + len(self.outputs)))()
        self.slots = list(self._array)
        numbers = {name: number for number, name in abi.DTYPE_NAMES.items()}
        for slot, tensor in zip(self.slots, inputs + self.outputs, strict=True):
            slot.dtype, slot.rank = numbers[tensor.dtype.name], len(tensor.shape)
            slot.shape[: slot.rank] = tensor.shape
            slot.bytes = math.prod(tensor.shape) * tensor.dtype.itemsize
        start = ctypes.addressof(self._array)
        first_output = start + len(inputs) * ctypes.sizeof(abi.CTensor)
        self.arguments = (
            *(ctypes.c_void_p(start), ctypes.c_size_t(len(inputs))),
            *(ctypes.c_void_p(first_output), ctypes.c_size_t(len(self.outputs))),
        )
        given = [(n, slot, _stage(x, slot)) for n, (x, slot) in enumerate(zip(inputs, self.slots, strict=False))]
        made = [(x, slot, _stage(x, slot)) for x, slot in zip(self.outputs, self.slots[len(inputs) :], strict=True)]
        self.staged_inputs = [(number, stage) for number, _, stage in given if stage is not None]
        self.direct_inputs = [(number, slot) for number, slot, stage in given if stage is None]
        self.staged_outputs = [(tensor.name, stage) for tensor, _, stage in made if stage is not None]
        self.direct_outputs = [(tensor, slot) for tensor, slot, stage in made if stage is None]
        self.varying_outputs = [(tensor.name, slot) for tensor, slot, _ in made if tensor.varying]

    def set_switch(self, number: int, value: bool | None) -> None:
        """Give an input the value by which `output_shapes` picks a plan. After None, this cannot serve a run."""
        if value is None:
            self.slots[number].data = None
        elif (stage := dict(self.staged_inputs).get(number)) is not None:
            stage[...] = value


def _stage(tensor: Tensor, slot: abi.CTensor) -> NDArray[Any] | None:
    """Point the slot at an array of its own and return that, if the tensor is small."""
    if tensor.varying or not 0 < math.prod(tensor.shape) * tensor.dtype.itemsize <= _MOST_STAGED:
        return None
    stage = np.empty(tensor.shape, tensor.dtype)
    slot.data = address_of(stage)
    return stage


def dense(array: NDArray[Any]) -> NDArray[Any]:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def address_of(array: NDArray[Any]) -> int:
    try:
        # Several times faster than `array.ctypes`, but refused for read-only and empty arrays.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return array.ctypes.data
