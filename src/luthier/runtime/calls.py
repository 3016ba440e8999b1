"""The arguments of a call into a library. They are made once, and a run changes only what differs from the last."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.library import abi
from luthier.runtime.tensors import Tensor

_MOST_STAGED = 1 << 14  # bytes of a tensor that Python copies sooner than it finds its address
_FEWEST_ALIGNED = 1 << 16  # bytes of an output that repay the microsecond which aligning it takes
_LINE = 64  # bytes

# Each input's name, type, shape and stage, and each output's name with what copies its stage.
Staging = tuple[list[tuple[str, np.dtype[Any], tuple[int, ...], memoryview]], list[tuple[str, Callable[[], Any]]]]


class Slot:
    """One `luthier_tensor`. A small tensor is staged: copied through an array whose address stays the same."""

    def __init__(self, tensor: Tensor, entry: abi.CTensor) -> None:
        self.tensor, self.name, self.dtype, self.entry = tensor, tensor.name, tensor.dtype, entry
        self.shape: Any = None  # a tuple, once `resize` has ended
        self.stage: NDArray[Any] | None = None
        self._room = _aligned_bytes(_MOST_STAGED)
        self._address = _address_of(self._room)
        entry.dtype = abi.DTYPE_NUMBERS[tensor.dtype.name]

    def resize(self, shape: tuple[int, ...]) -> None:
        self.shape = None  # in case Ctrl-C leaves the rest half done
        entry, size = self.entry, math.prod(shape) * self.dtype.itemsize
        entry.rank, entry.bytes, entry.data = len(shape), size, self._address
        entry.shape[: len(shape)] = shape[: abi.MOST_AXES]  # the model refuses more
        self.stage = np.ndarray(shape, self.dtype, self._room) if 0 < size <= _MOST_STAGED else None
        self.shape = shape

    def staged_bytes(self) -> memoryview:
        return self._room.data[: self.entry.bytes]

    def reported_shape(self) -> tuple[int, ...]:
        """Return the shape that the library last wrote for this output."""
        return tuple(self.entry.shape[: self.entry.rank])

    def lend(self, array: NDArray[Any]) -> NDArray[Any]:
        """Point at the array or at a dense copy, and return the one that must outlive the run."""
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            array = array.copy(order="C")
        self.entry.data = _address_of(array)
        return array

    def allocate(self) -> NDArray[Any]:
        """Point at a new array, and return it. NumPy's own alignment would split each vector over two cache lines."""
        size = self.entry.bytes
        array = np.ndarray(self.shape, self.dtype, _aligned_bytes(size) if size >= _FEWEST_ALIGNED else None)
        self.entry.data = _address_of(array)
        return array


class Call:
    """The slots of a model's inputs and outputs. `arguments` are their arrays and counts, as C takes them."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        given, made = (abi.CTensor * len(inputs))(), (abi.CTensor * len(outputs))()
        self.inputs = [Slot(tensor, entry) for tensor, entry in zip(inputs, given, strict=True)]
        self.outputs = [Slot(tensor, entry) for tensor, entry in zip(outputs, made, strict=True)]
        # Each entry keeps its array alive.
        self.arguments = (
            *(ctypes.c_void_p(ctypes.addressof(given)), ctypes.c_size_t(len(inputs))),
            *(ctypes.c_void_p(ctypes.addressof(made)), ctypes.c_size_t(len(outputs))),
        )

    def staging(self) -> Staging | None:
        """Return what a run at the present shapes needs, if all tensors are staged."""
        if any(slot.stage is None for slot in self.inputs + self.outputs):
            return None
        inputs = [(slot.name, slot.dtype, slot.shape, slot.staged_bytes()) for slot in self.inputs]
        return inputs, [(slot.name, slot.stage.copy) for slot in self.outputs if slot.stage is not None]


def prepared(function: Any, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """Return a C function and its arguments in forms that ctypes need not check or convert at each call."""
    converted = tuple(type(argument).from_param(argument.value) for argument in arguments)
    return ctypes.cast(function, ctypes.CFUNCTYPE(ctypes.c_int)), converted


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    room = np.empty(size + _LINE, np.uint8)
    start = -_address_of(room) % _LINE
    return room[start : start + size]


def _address_of(array: NDArray[Any]) -> int:
    try:
        # Several times faster than `array.ctypes`, but refused for read-only and empty arrays.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return array.ctypes.data
