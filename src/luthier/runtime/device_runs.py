"""Runs a CUDA variant on tensors in the device's memory."""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from luthier.errors import DeviceError, UsageError, quoted
from luthier.runtime import dlpack
from luthier.runtime.calls import Call, Slot
from luthier.runtime.context import Context
from luthier.runtime.cuda import Block, Card, Event, gather, strided_runs
from luthier.runtime.device_arrays import DeviceArray, Pool
from luthier.runtime.tensors import Tensor, as_array

_MOST_QUEUED = 64  # runs, before the host waits for the oldest
_BLOCKS_PER_TENSOR = 4  # that are kept for later runs

# The end of each run that may be under way, with what keeps its inputs' memory from being used again.
Queue = deque[tuple[Event, list[object]]]


def stream_handle(stream: Any) -> int:
    """Return the number by which DLPack and the driver both know a stream of PyTorch, CuPy or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise UsageError(f"stream is {stream!r:.80}", "give a CUDA stream, such as torch.cuda.current_stream()")
    return handle or dlpack.LEGACY_STREAM


class DeviceRunner:
    """Its caller has the context's turn."""

    def __init__(self, context: Context, ordinal: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._context, self._call, self._card = context, Call(inputs, outputs), Card(ordinal)
        self._pool = Pool(self._card, _BLOCKS_PER_TENSOR * (len(inputs) + len(outputs)))
        self._queue: Queue = deque()
        self.close = weakref.finalize(self, _close, self._queue, self._pool)
        self.close.atexit = False

    def run(self, inputs: Mapping[str, Any], stream: int | None) -> dict[str, DeviceArray]:
        """Queue a run on `stream`. With None, take the default stream and wait."""
        context, call, handle = self._context, self._call, stream or dlpack.LEGACY_STREAM
        self.retire()
        held: list[object] = []
        copies: list[Block] = []
        blocks: list[Block] = []
        try:
            for slot in call.inputs:
                self._bind(slot, inputs[slot.name], handle, held, copies)
            if context.table.output_shapes(context.handle, *call.arguments, None, context.error):
                raise context.shape_error()
            blocks = [self._pool.take(slot.entry.bytes, handle) for slot in call.outputs]
            for slot, block in zip(call.outputs, blocks, strict=True):
                slot.entry.data = block.address
            context.execute(context.table.run_on_stream, (context.handle, *call.arguments, handle, context.error))
            if stream is None:
                context.execute(context.table.synchronize, (context.handle, context.error))
                end = None
            else:
                self._queue.append((end := Event(self._card, handle), held))
        except BaseException as error:
            # A library that fails has waited for its own work.
            if copies or not isinstance(error, UsageError):
                self._card.try_call("StreamSynchronize", handle)
            copies += blocks
            raise
        finally:
            for block in copies:
                self._pool.give_back(block)
        return {
            slot.name: self._pool.array(block, slot.reported_shape(), slot.dtype, end)
            for slot, block in zip(call.outputs, blocks, strict=True)
        }

    def retire(self) -> None:
        """Let go of the inputs of the runs that have ended."""
        if len(self._queue) >= _MOST_QUEUED:
            self._queue[0][0].wait()
        while self._queue and self._queue[0][0].has_happened():
            self._queue.popleft()

    def _bind(self, slot: Slot, value: Any, stream: int, held: list[object], copies: list[Block]) -> None:
        """Point at the value, or at a dense copy on the device."""
        kind, ordinal = dlpack.device_of(value)
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            held.append(array := np.array(as_array(value, slot.tensor), order="C"))  # the caller may change its own
            slot.resize(array.shape)
            if array.size:
                copies.append(block := self._pool.take(array.nbytes, stream))
                self._card.call("MemcpyHtoDAsync_v2", block.address, array.ctypes.data, array.nbytes, stream)
                slot.entry.data = block.address
            return
        if kind == dlpack.CUDA and ordinal != self._card.ordinal:
            raise UsageError(
                f"input {quoted(slot.name)} is on CUDA device {ordinal}, and the model on {self._card.ordinal}",
                f"move the tensor, or load the model with gpu={ordinal}",
            )
        held.append(loan := _borrow(slot, value, stream))
        if loan.shape != slot.shape:
            slot.resize(loan.shape)
        slot.entry.data = loan.address
        axes, width = strided_runs(loan.shape, loan.strides, slot.dtype.itemsize)
        if axes and slot.entry.bytes:
            copies.append(block := self._pool.take(slot.entry.bytes, stream))
            if not gather(block, loan.address, axes, width, stream):
                raise UsageError(
                    f"input {quoted(slot.name)} lies in too many pieces, with strides of {list(loan.strides)} bytes",
                    "make it dense first, as with tensor.contiguous()",
                )
            slot.entry.data = block.address


def _borrow(slot: Slot, value: Any, stream: int) -> dlpack.Loan:
    try:
        loan = dlpack.borrow(value, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"input {quoted(slot.name)} cannot be read through DLPack: {error}") from None
    if loan.dtype != slot.dtype.name:
        raise UsageError(
            f"input {quoted(slot.name)}: expected dtype {slot.dtype}, got {loan.dtype}", f"convert it to {slot.dtype}"
        )
    return loan


def _close(queue: Queue, pool: Pool) -> None:
    if queue:
        with suppress(DeviceError):
            queue[-1][0].wait()
    queue.clear()
    pool.close()
