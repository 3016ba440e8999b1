"""DLPack, the protocol by which array libraries lend each other memory."""

import ctypes
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.library.abi import numpy_dtype

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13  # types of devices
UNORDERED, LEGACY_STREAM, PER_THREAD_STREAM = -1, 1, 2  # streams that have a meaning of their own
VERSION = (1, 0)

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_IS_COPIED = 2

# Prototypes of our own, since other modules may set those in `pythonapi` differently.
_capsule_name = PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    """DLTensor, with which an unversioned capsule's contents start."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class Loan:
    """Another library's memory, which is valid while this lives.

    The capsule is never marked as used, so its own destructor calls the lender's deleter, once.
    """

    capsule: object
    address: int
    dtype: str  # NumPy's name, if it has one
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


def device_of(value: Any) -> tuple[int, int]:
    """Return the type and the number of the device that holds `value`. Whatever does not say is on the host."""
    try:
        kind, number = value.__dlpack_device__()
    except (AttributeError, BufferError, ValueError):
        return CPU, 0
    return int(kind), int(number)


def is_on_cuda(value: Any) -> bool:
    return device_of(value)[0] in (CUDA, CUDA_MANAGED)


def borrow(value: Any, stream: int | None = None) -> Loan:
    """Return the memory of `value`, whose lender makes `stream` wait until it is written."""
    capsule = _capsule_of(_resolved(value), VERSION, **({} if stream is None else {"stream": stream}))
    tensor, _ = _contents(capsule)
    kind, size = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of size "), tensor.bits // 8
    dtype = "bool" if (kind, size) == ("bool", 1) else f"{kind}{tensor.bits}" + f"x{tensor.lanes}" * (tensor.lanes != 1)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tensor.strides[: tensor.ndim] if tensor.strides else [prod(shape[i + 1 :]) for i in range(len(shape))]
    return Loan(capsule, (tensor.data or 0) + tensor.byte_offset, dtype, shape, tuple(size * x for x in strides))


def host_array(value: Any) -> NDArray[Any]:
    """Return a view of a tensor in the host's memory."""
    try:
        return np.from_dlpack(_resolved(value))
    except (BufferError, RuntimeError):
        if (loan := borrow(value)).dtype != "bfloat16":  # the one type of Luthier's that NumPy refuses
            raise
    if not prod(loan.shape):
        return np.empty(loan.shape, numpy_dtype(loan.dtype))
    return _view(loan, loan.address, loan.shape, 2, loan.strides).view(numpy_dtype(loan.dtype))


def lend(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    is_copy: bool = False,
) -> object:
    """Return a capsule of a dense tensor, which keeps `owner` alive until the borrower is done.

    NumPy makes it, and reads no element. Unlike a ctypes callback, its deleter is safe on any thread, during an
    exception and at exit.
    """
    capsule = _capsule_of(_view(owner, address, shape, dtype.itemsize), max_version)
    tensor, versioned = _contents(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[dtype.name.rstrip("0123456789")]
    if versioned and is_copy:
        versioned.flags |= _IS_COPIED
    return capsule


def _resolved(value: Any) -> Any:
    """PyTorch lends a view that it negates lazily, such as `z.conj().imag`, without the sign."""
    return value.resolve_neg() if hasattr(value, "resolve_neg") else value


def _view(
    owner: object, address: int, shape: tuple[int, ...], size: int, strides: tuple[int, ...] | None = None
) -> NDArray[Any]:
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": f"<u{size}", "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _capsule_of(value: Any, max_version: tuple[int, int] | None, **keywords: int) -> object:
    try:
        return value.__dlpack__(max_version=max_version, **keywords)
    except TypeError:  # it is from before there were versions
        return value.__dlpack__(**keywords)


def _contents(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError(f"its capsule is named {name!r}, and so is not an unused one of DLPack")
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    if versioned.major != VERSION[0]:
        raise BufferError(f"it has version {versioned.major} of DLPack, and Luthier reads version {VERSION[0]}")
    return versioned.tensor, versioned
