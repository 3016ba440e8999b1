"""Copies each kernel's result out of a run, as an array in the model's order of axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.library import abi
from luthier.library.sizes import Entry, worked_out


class Observer:
    """`callback` is for the library's `observe`, and `seen` gets each kernel's last result, in the order of the run."""

    def __init__(self, plan: Entry) -> None:
        self._plan, self.callback = plan, abi.OBSERVER(self._offer)
        self._views: dict[int, NDArray[Any]] = {}
        self._raised: list[BaseException] = []

    def seen(self) -> list[tuple[Entry, NDArray[Any]]]:
        if self._raised:
            raise self._raised[0]
        kernels = [(self._plan["kernels"][number], view) for number, view in self._views.items()]
        return [(kernel, _unblocked(view) if kernel["result"]["block"] else view) for kernel, view in kernels]

    def _offer(self, number: int, sizes: Any, size: Any, destination: Any) -> None:
        try:
            if (result := self._plan["kernels"][number].get("result")) and not self._raised:
                memory, self._views[number] = _room_for(result, sizes[: len(self._plan.get("dims", ()))])
                size[0], destination[0] = memory.nbytes, memory.ctypes.data
        except BaseException as error:  # ctypes would print it and go on
            self._raised.append(error)


def _room_for(result: Entry, sizes: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return memory for a kernel's buffer, and the result's view of it. A block's channels are an axis of their own."""
    shape, strides = ([worked_out(number, sizes) for number in result[key]] for key in ("shape", "strides"))
    if block := result["block"]:
        shape[1:2], strides[2:2] = (shape[1] // block, block), [1]
    offset, dtype = worked_out(result["offset"], sizes), abi.numpy_dtype(result["dtype"])
    if min(shape, default=1) <= 0:
        return np.empty(0, dtype), np.empty([max(extent, 0) for extent in shape], dtype)
    last = offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory, step = np.empty(last + 1, dtype), dtype.itemsize
    return memory, np.ndarray(shape, dtype, memory.view(np.uint8), offset * step, [step * x for x in strides])


def _unblocked(view: NDArray[Any]) -> NDArray[Any]:
    batch, blocks, width, *others = view.shape
    return view.reshape(batch, blocks * width, *others)
