"""The part of CUDA's driver API that device arrays need. They outlive their model, so its library cannot serve them."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from itertools import product
from math import prod
from typing import Any

from luthier.errors import DeviceError

_NOT_READY = 600
_DISABLE_TIMING = 2
_DEVICE_MEMORY = 2
_MOST_PITCH = 2**31 - 1
_MOST_COPIES = 4096  # for one tensor that is not dense

_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "GetErrorName": (c_int, c_void_p),
    "DeviceGet": (c_void_p, c_int),
    "DevicePrimaryCtxRetain": (c_void_p, c_int),
    "DevicePrimaryCtxRelease_v2": (c_int,),
    "CtxPushCurrent_v2": (c_void_p,),
    "CtxPopCurrent_v2": (c_void_p,),
    "CtxSynchronize": (),
    "MemAlloc_v2": (c_void_p, c_size_t),
    "MemFree_v2": (c_void_p,),
    "MemcpyHtoDAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "MemcpyDtoHAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "MemcpyDtoDAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "Memcpy3DAsync_v2": (c_void_p, c_void_p),  # the 2D one may refuse pitches that the driver did not choose
    "StreamSynchronize": (c_void_p,),
    "StreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "EventCreate": (c_void_p, c_uint),
    "EventRecord": (c_void_p, c_void_p),
    "EventQuery": (c_void_p,),
    "EventSynchronize": (c_void_p,),
    "EventDestroy_v2": (c_void_p,),
}


class _Side(ctypes.Structure):
    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("z", c_size_t),
        ("level", c_size_t),
        ("type", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("array", c_void_p),
        ("reserved", c_void_p),
        ("pitch", c_size_t),
        ("height", c_size_t),
    )


class _Rows(ctypes.Structure):
    """CUDA_MEMCPY3D_v2."""

    _fields_ = (("source", _Side), ("destination", _Side), ("width_height_depth", c_size_t * 3))


class Card:
    """A hold on a device's primary context. A library has started the driver."""

    def __init__(self, ordinal: int) -> None:
        driver = ctypes.CDLL(os.environ.get("LUTHIER_CUDA_LIBRARY") or "libcuda.so.1")
        self._functions = {
            name: ctypes.CFUNCTYPE(c_int, *parameters)((f"cu{name}", driver))
            for name, parameters in _PARAMETERS.items()
        }
        self.ordinal, self._process = ordinal, os.getpid()
        device, self._context = c_int(), c_void_p()
        self._check("DeviceGet", byref(device), ordinal)
        self._check("DevicePrimaryCtxRetain", byref(self._context), device)
        release = self._functions["DevicePrimaryCtxRelease_v2"]
        weakref.finalize(self, _release_context, release, device, self._process).atexit = False

    def call(self, name: str, *arguments: object) -> bool:
        """Call a function with the context current. Return False if it says that work is still under way."""
        if os.getpid() != self._process:
            raise forked_error()
        self._check("CtxPushCurrent_v2", self._context)
        try:
            return self._check(name, *arguments)
        finally:
            self._functions["CtxPopCurrent_v2"](byref(c_void_p()))

    def try_call(self, name: str, *arguments: object) -> None:
        """Call a function that cleans up. If the driver has failed, a run says so."""
        with suppress(DeviceError):
            self.call(name, *arguments)

    def _check(self, name: str, *arguments: object) -> bool:
        code = self._functions[name](*arguments)
        if code in (0, _NOT_READY):
            return not code
        self._functions["GetErrorName"](code, byref(text := c_char_p()))
        reason = text.value.decode() if text.value else f"error {code}"
        raise DeviceError(f"cu{name.removesuffix('_v2')} failed on CUDA device {self.ordinal}: {reason}")


def forked_error() -> DeviceError:
    return DeviceError(
        "the GPU driver was started before this process was forked, and cannot work here",
        'start processes by the "spawn" method',
    )


def _release_context(release: Any, device: c_int, process: int) -> None:
    if os.getpid() == process:
        release(device)


class Event:
    """The end of all that a stream has been given so far."""

    def __init__(self, card: Card, stream: int) -> None:
        self._card, self._handle = card, c_void_p()
        card.call("EventCreate", byref(self._handle), _DISABLE_TIMING)
        weakref.finalize(self, card.try_call, "EventDestroy_v2", self._handle).atexit = False
        card.call("EventRecord", self._handle, stream)

    def has_happened(self) -> bool:
        return self._card.call("EventQuery", self._handle)

    def wait(self) -> None:
        self._card.call("EventSynchronize", self._handle)

    def precede(self, stream: int) -> None:
        self._card.call("StreamWaitEvent", stream, self._handle, 0)


class Block:
    """Device memory. `streams` are those on which work may still be using it."""

    def __init__(self, card: Card, size: int) -> None:
        card.call("MemAlloc_v2", byref(address := c_void_p()), size)
        self.card, self.address, self.size = card, address.value or 0, size
        self.streams: set[int] = set()
        weakref.finalize(self, _free, card, self.address).atexit = False


def _free(card: Card, address: int) -> None:
    card.try_call("CtxSynchronize")  # which freeing does not promise
    card.try_call("MemFree_v2", address)


def strided_runs(shape: Sequence[int], strides: Sequence[int], size: int) -> tuple[list[tuple[int, int]], int]:
    """Return the extents and strides of the fewest axes that list a tensor's dense runs, and the bytes in each run."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == extent * stride:
            axes[-1] = axes[-1][0] * extent, stride
        elif extent != 1:
            axes.append((extent, stride))
    width = axes.pop()[0] * size if axes and axes[-1][1] == size else size
    return axes, width


def gather(block: Block, address: int, axes: Sequence[tuple[int, int]], width: int, stream: int) -> bool:
    """Queue copies of such runs into `block`, a whole axis at a time. Return False if there would be too many."""
    loops = [(extent, stride, width * prod(x for x, _ in axes[i + 1 :])) for i, (extent, stride) in enumerate(axes)]
    fitting = (loop for loop in loops if width <= loop[1] <= _MOST_PITCH and loop[2] <= _MOST_PITCH)
    if rows := max(fitting, default=None):
        loops.remove(rows)
    if prod(extent for extent, _, _ in loops) > _MOST_COPIES:
        return False
    for indices in product(*(range(extent) for extent, _, _ in loops)):
        source = address + sum(index * loop[1] for index, loop in zip(indices, loops, strict=True))
        destination = block.address + sum(index * loop[2] for index, loop in zip(indices, loops, strict=True))
        if rows:
            sides = (
                _Side(type=_DEVICE_MEMORY, device=start, pitch=pitch, height=rows[0])
                for start, pitch in ((source, rows[1]), (destination, rows[2]))
            )
            block.card.call("Memcpy3DAsync_v2", byref(_Rows(*sides, (width, rows[0], 1))), stream)
        else:
            block.card.call("MemcpyDtoDAsync_v2", destination, source, width, stream)
    return True
