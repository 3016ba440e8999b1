"""The outputs of a run on CUDA tensors, and the memory that they take turns to use."""

import weakref
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from luthier.runtime import dlpack
from luthier.runtime.cuda import Block, Card, Event
from luthier.runtime.dlpack import LEGACY_STREAM, PER_THREAD_STREAM, UNORDERED

_SMALLEST_BLOCK = 256  # bytes


class DeviceArray:
    """A dense array in a CUDA device's memory, for `torch.from_dlpack` and its kin, or for another run.

    It stays valid after later runs, and after its model is closed.
    """

    def __init__(self, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any], written: Event | None) -> None:
        self._block, self._written = block, written
        self.shape, self.dtype = shape, dtype

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype} {list(self.shape)}, on CUDA device {self._block.card.ordinal})"

    def numpy(self) -> NDArray[Any]:
        """Wait for the run, and return a copy in the host's memory."""
        array, card = np.empty(self.shape, self.dtype), self._block.card
        if array.size:
            self._precede(LEGACY_STREAM)
            try:
                card.call("MemcpyDtoHAsync_v2", array.ctypes.data, self._block.address, array.nbytes, LEGACY_STREAM)
            finally:
                card.call("StreamSynchronize", LEGACY_STREAM)
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on a GPU must be copied to reach the host")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._block.card.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"{self!r} can be lent on its own device, or copied to the host")
            array = self.numpy()
            return dlpack.lend(array, array.ctypes.data, self.shape, self.dtype, (dlpack.CPU, 0), max_version, True)
        stream = stream or LEGACY_STREAM
        lent = self._copy() if copy else self
        if stream != UNORDERED:
            lent._precede(stream)
        lent._block.streams.add(_identity(stream))
        return dlpack.lend(lent, lent._block.address, self.shape, self.dtype, device, max_version, bool(copy))

    def _precede(self, stream: int) -> None:
        if self._written:
            self._written.precede(stream)

    def _copy(self) -> "DeviceArray":
        card, size = self._block.card, prod(self.shape) * self.dtype.itemsize
        block = Block(card, size or 1)
        self._precede(LEGACY_STREAM)
        self._block.streams.add(LEGACY_STREAM)
        if size:
            card.call("MemcpyDtoDAsync_v2", block.address, self._block.address, size, LEGACY_STREAM)
        return DeviceArray(block, self.shape, self.dtype, Event(card, LEGACY_STREAM))


def _identity(stream: int) -> int:
    """The per-thread stream is another on each thread, so nothing is known of its order."""
    return UNORDERED if stream == PER_THREAD_STREAM else stream


class Pool:
    """Keeps up to `capacity` blocks for later runs, since allocating is slow and freeing waits for the whole device."""

    def __init__(self, card: Card, capacity: int) -> None:
        self.card, self._capacity = card, capacity
        self._free: list[Block] = []  # any thread may append, and only the one that has the model's turn removes

    def take(self, size: int, stream: int) -> Block:
        """Return a block that work on `stream` may overwrite."""
        size = 1 << (max(size, _SMALLEST_BLOCK) - 1).bit_length()
        free, ordered = list(self._free), {_identity(stream)} - {UNORDERED}
        fitting = [block for block in free if block.size == size]
        block = next((block for block in fitting if block.streams <= ordered), None)
        if block is None and fitting:
            # A borrower gives a block back once it has queued its work, on a stream that may be gone by now.
            self.card.call("CtxSynchronize")
            for idle in free:
                idle.streams.clear()
            block = fitting[0]
        if block is None:
            del self._free[: len(free) >= self._capacity]  # so that sizes which are no longer used make way
            block = Block(self.card, size)
        else:
            self._free.remove(block)
        block.streams = {_identity(stream)}
        return block

    def give_back(self, block: Block) -> None:
        if len(self._free) < self._capacity:
            self._free.append(block)

    def array(self, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any], written: Event | None) -> DeviceArray:
        """Return an array whose block comes back once nothing refers to it."""
        array = DeviceArray(block, shape, dtype, written)
        weakref.finalize(array, self.give_back, block).atexit = False
        return array

    def close(self) -> None:
        self._capacity = 0
        self._free.clear()
