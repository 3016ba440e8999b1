"""Element types."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """There is one object for each type, so comparing and hashing them is quick."""

    name: str  # NumPy's
    kind: Literal["float", "int", "uint", "bool"]
    bytes: int
    onnx: int

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.kind == "float":
            return -np.inf, np.inf
        if self.kind == "bool":
            return False, True
        return int(np.iinfo(self.name).min), int(np.iinfo(self.name).max)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()  # its name in this module


FLOAT16 = DType("float16", "float", 2, 10)
# It is only stored, moved and converted: see `cast` in ir/expressions.py.
BFLOAT16 = DType(np.dtype(ml_dtypes.bfloat16).name, "float", 2, 16)
FLOAT32 = DType("float32", "float", 4, 1)
FLOAT64 = DType("float64", "float", 8, 11)
INT8 = DType("int8", "int", 1, 3)
INT16 = DType("int16", "int", 2, 5)
INT32 = DType("int32", "int", 4, 6)
INT64 = DType("int64", "int", 8, 7)
UINT8 = DType("uint8", "uint", 1, 2)
UINT16 = DType("uint16", "uint", 2, 4)
UINT32 = DType("uint32", "uint", 4, 12)
UINT64 = DType("uint64", "uint", 8, 13)
BOOL = DType("bool", "bool", 1, 9)

_ALL = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_ONNX_NUMBER = {dtype.onnx: dtype for dtype in _ALL}
