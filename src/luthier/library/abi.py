"""The library format's constants, and the types of luthier.h in ctypes."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from importlib import import_module
from typing import Any

import numpy as np

# Every library has two ELF notes from this owner: the format's version as 32 bits, and the description.
NOTE_OWNER = "Luthier"
VERSION_NOTE, DESCRIPTION_NOTE = 1, 2
WEIGHTS_SECTION = ".lrodata"
FORMAT_VERSION = 1

TABLE_SYMBOL = "luthier_function_table"
MOST_AXES = 8
MOST_THREADS = 1024
CORE_CLASSES = (None, "fast", "all", "slow")  # as luthier_options numbers them

BAD_ARGUMENT = 1
UNSUPPORTED_CPU = 2
NO_RESOURCES = 3
BAD_WEIGHTS = 5
NO_GPU = 6
GPU_FAILED = 7
WEIGHTS_HINT = "name the right file with --weights, or write one with: luthier weights MODEL.onnx --for LIB.so"

# NumPy's name for each of ONNX's type numbers that an input or an output may have.
DTYPE_NAMES: dict[int, str] = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
DTYPE_NUMBERS = {name: number for number, name in DTYPE_NAMES.items()}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the type of one of those names. NumPy learns bfloat16 from a module that takes a second to import."""
    if name == "bfloat16":
        import_module("ml_dtypes")
    return np.dtype(name)


class CTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MOST_AXES),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


class CError(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 512),)


class COptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("threads", c_int32),
        ("variant", c_char_p),
        ("cores", c_int32),
        ("pin", c_int32),
        ("weights_path", c_char_p),
        ("weights_data", c_void_p),
        ("weights_size", c_size_t),
        ("cache_dir", c_char_p),
        ("calibration_path", c_char_p),
        ("calibrate_ms", c_int64),
        ("gpu", c_int64),
        ("seed", c_uint64),
    )


SHOULD_STOP = CFUNCTYPE(c_int)
OBSERVER = CFUNCTYPE(None, c_int32, POINTER(c_int64), POINTER(c_size_t), POINTER(c_void_p))


class CTable(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("size", c_uint32),
        ("inputs", CFUNCTYPE(POINTER(CTensor), POINTER(c_size_t))),
        ("outputs", CFUNCTYPE(POINTER(CTensor), POINTER(c_size_t))),
        ("describe", CFUNCTYPE(c_char_p)),
        ("open", CFUNCTYPE(c_int, POINTER(COptions), POINTER(c_void_p), POINTER(CError))),
        # Plain addresses convert fastest, and `run` is called often.
        ("run", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p)),
        ("close", CFUNCTYPE(None, c_void_p)),
        ("profile", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p)),
        ("kernel_count", CFUNCTYPE(c_size_t, c_void_p)),
        ("variant", CFUNCTYPE(c_char_p, c_void_p)),
        ("threads", CFUNCTYPE(c_int32, c_void_p)),
        ("selected", CFUNCTYPE(c_char_p)),
        ("watch", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("output_shapes", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)),
        ("reset", CFUNCTYPE(None, c_void_p)),
        ("state_count", CFUNCTYPE(c_size_t)),
        ("hold", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("count_turns", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("run_on_stream", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)),
        ("synchronize", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("graph_launches", CFUNCTYPE(c_uint64, c_void_p)),
        ("observe", CFUNCTYPE(None, c_void_p, c_void_p)),
    )
