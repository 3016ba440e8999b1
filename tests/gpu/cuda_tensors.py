"""A small array library on the stand-in for CUDA, written from dlpack.h. It plays the part of PyTorch or CuPy.

It is as unforgiving as the protocol allows: a tensor is written on a stream of its own, and freed without a wait.
"""

import ctypes
import os
import struct
from collections import Counter
from contextlib import contextmanager
from ctypes import CFUNCTYPE, PYFUNCTYPE, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object

import numpy as np

TENSOR, VERSIONED = struct.Struct("PiiiBBHPPQ"), struct.Struct("IIPPQ")
CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
COUNTED = "cuGraphLaunch cuLaunchKernel cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemAlloc_v2"
COUNTED += " cuGraphInstantiateWithFlags waits kernels uploads downloads copies pageable"
Deleter = CFUNCTYPE(None, c_void_p)
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, Deleter)(("PyCapsule_New", ctypes.pythonapi))
_is_valid = PYFUNCTYPE(c_int, c_void_p, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = PYFUNCTYPE(c_void_p, c_void_p, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
NAMES, USED_NAMES = (b"dltensor", b"dltensor_versioned"), (b"used_dltensor", b"used_dltensor_versioned")


class Device:
    def __init__(self, number=0):
        self.driver, self.number, self.context = ctypes.CDLL(os.environ["LUTHIER_CUDA_LIBRARY"]), number, c_void_p()
        self.driver.cuInit(0)
        self.driver.cuDevicePrimaryCtxRetain(byref(self.context), number)
        self.streams, self.tensors = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call("CtxSynchronize")
        for tensor in self.tensors:
            assert tensor.lent == tensor.returned, "a deleter was not called exactly once"
            tensor.free()
        for stream in self.streams:
            self.call("StreamDestroy_v2", stream)
        self.driver.cuDevicePrimaryCtxRelease_v2(self.number)

    def call(self, name, *arguments):
        self.driver.cuCtxPushCurrent_v2(self.context)
        code = self.driver[f"cu{name}"](*(c_size_t(x) if type(x) is int else x for x in arguments))
        self.driver.cuCtxPopCurrent_v2(None)
        assert code == 0, (name, code)

    def make(self, name, *arguments):
        self.call(name, byref(handle := c_void_p()), *arguments)
        return handle.value

    def stream(self, is_blocking=False):
        self.streams.append(self.make("StreamCreate", int(not is_blocking)))
        return self.streams[-1]

    def put(self, array, **options):
        self.tensors.append(tensor := Tensor(self, np.asarray(array), **options))
        return tensor

    def read(self, address, like, stream):
        self.call("MemcpyDtoHAsync_v2", like.ctypes.data, address, like.nbytes, stream)
        self.call("StreamSynchronize", stream)
        return like

    def start_taking(self, value, stream, max_version=(1, 3), **keywords):
        """Queues a copy to the host, and gives the memory back at once. The array is valid when the stream is done."""
        capsule = value.__dlpack__(stream=stream, max_version=max_version, **keywords)
        is_versioned = _is_valid(id(capsule), NAMES[1])
        assert max_version or not is_versioned
        start = _pointer(id(capsule), NAMES[is_versioned])
        _rename(capsule, USED_NAMES[is_versioned])
        del capsule
        fields = TENSOR.unpack(ctypes.string_at(start + VERSIONED.size * is_versioned, TENSOR.size))
        data, kind, number, rank, code, bits, lanes, shape, strides, offset = fields
        assert (kind, number) == value.__dlpack_device__() == (2, self.number) and lanes == 1
        letter = next(letter for letter, known in CODES.items() if known == code)
        array = np.empty((c_int64 * rank).from_address(shape)[:] if rank else (), f"{letter}{bits // 8}")
        if strides and array.size:
            given = np.array((c_int64 * rank).from_address(strides)[:]) * array.itemsize
            assert ((given == array.strides) | (np.array(array.shape) == 1)).all()
        if array.size:
            self.call("MemcpyDtoHAsync_v2", array.ctypes.data, data + offset, array.nbytes, stream)
        Deleter(c_void_p.from_address(start + (16 if is_versioned else TENSOR.size + 8)).value)(start)
        return array

    def take(self, value, stream=1, **keywords):
        array = self.start_taking(value, stream, **keywords)
        self.call("StreamSynchronize", stream)
        return array

    @contextmanager
    def counting(self):
        """Gives what the driver is asked and does meanwhile, without the zeros."""
        counts, before = Counter(), {name: self.driver.stand_in_count(name.encode()) for name in COUNTED.split()}
        yield counts
        counts += {name: self.driver.stand_in_count(name.encode()) - count for name, count in before.items()}


class Tensor:
    """The array's whole base goes to the device, so a view keeps its strides and its offset."""

    def __init__(self, device, array, version=(1, 3), is_temporary=False):
        self.device, self.array, self.version, self.is_temporary = device, array, version, is_temporary
        whole = array if array.base is None else array.base
        self.offset, self.lent, self.returned, self.kept = array.ctypes.data - whole.ctypes.data, 0, 0, []
        self.base, self.stream = device.make("MemAlloc_v2", whole.nbytes or 1), device.stream()
        device.call("MemcpyHtoDAsync_v2", self.base, whole.ctypes.data, whole.nbytes, self.stream)

    def free(self):
        if self.base:
            self.device.call("MemFree_v2", self.base)
        self.base = None

    def precede(self, stream):
        self.device.call("EventRecord", event := self.device.make("EventCreate", 2), self.stream)
        self.device.call("StreamWaitEvent", stream, event, 0)
        self.device.call("EventDestroy_v2", event)
        return self.base + self.offset

    def __dlpack_device__(self):
        return 2, self.device.number

    def __dlpack__(self, *, stream=None, **newer):
        if newer and not self.version:
            raise TypeError("__dlpack__() got an unexpected keyword argument")
        assert stream not in (0, -1)
        self.precede(stream or 1)
        array, name = self.array, NAMES[bool(newer.get("max_version"))]
        shape = np.array(array.shape, np.int64)
        strides = np.array(array.strides, np.int64) // array.itemsize
        has_strides = self.version or not array.flags.c_contiguous
        contents = TENSOR.pack(
            *(self.base if array.size else 0, 2, self.device.number, array.ndim),
            *(CODES[array.dtype.kind], 8 * array.itemsize, 1),
            *(shape.ctypes.data if array.ndim else 0, strides.ctypes.data if has_strides else 0, self.offset),
        )
        deleter = Deleter(self._delete)
        address = ctypes.cast(deleter, c_void_p).value
        if name == NAMES[1]:
            contents = VERSIONED.pack(*self.version, 0, address, 1) + contents
        else:
            contents += struct.pack("PP", 0, address)
        managed = ctypes.create_string_buffer(contents)
        destructor = Deleter(lambda capsule: deleter(managed) if _is_valid(capsule, name) else None)
        self.kept.append((shape, strides, deleter, managed, destructor))
        self.lent += 1
        return _new_capsule(managed, name, destructor)

    def _delete(self, _):
        self.returned += 1
        if self.is_temporary:
            self.free()
