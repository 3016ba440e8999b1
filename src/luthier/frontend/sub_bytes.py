"""Integers of 2 and 4 bits: as constants of a model, and packed in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from luthier.errors import quoted
from luthier.frontend.refusals import Refusal
from luthier.graph.nodes import Value
from luthier.ir.evaluate import Array
from luthier.ir.types import INT8, UINT8, DType

# By ONNX's number: the bits of an element, and the type that holds it while the model is imported.
SUB_BYTE_TYPES: dict[int, tuple[int, DType]] = {
    TensorProto.INT4: (4, INT8),
    TensorProto.UINT4: (4, UINT8),
    TensorProto.INT2: (2, INT8),
    TensorProto.UINT2: (2, UINT8),
}
_READERS = ("Cast", "Constant", "DequantizeLinear", "GatherBlockQuantized", "Identity", "Shape", "Size")


@dataclass(frozen=True, eq=False)
class SubByte(Value):
    """A constant that the model stores in fewer bits than its type has."""

    bits: int = 4


def check_sub_bytes(operator: str, operands: Sequence[object]) -> None:
    """Refuse such a constant to an operator that would take it for the 8-bit type that holds it."""
    for value in operands:
        if isinstance(value, SubByte) and operator not in _READERS:
            raise Refusal(
                f"{quoted(value.name)} has integers of {value.bits} bits, which only weights may have",
                "quantise the activations to 8 bits, or not at all",
            )


def bits_of(value: Value) -> int:
    return value.bits if isinstance(value, SubByte) else 8 * value.dtype.bytes


def packed(codes: Array, bits: int, count: int) -> Array:
    """Pack unsigned codes along the last axis, from the lowest bits up, with room for `count` of them."""
    result = np.zeros((*codes.shape[:-1], -(-count * bits // 8)), np.uint8)
    for slot in range(8 // bits):
        own = codes[..., slot :: 8 // bits]
        result[..., : own.shape[-1]] |= own << slot * bits
    return result


def unpacked(data: Array, bits: int, count: int, dtype: DType = UINT8) -> Array:
    """Return the first `count` integers that are packed along the last axis, one in each byte."""
    result = np.empty((*data.shape[:-1], count), dtype.numpy)
    for slot in range(8 // bits):
        own = result[..., slot :: 8 // bits]
        own[...] = (data[..., : own.shape[-1]] << 8 - bits - slot * bits).view(dtype.numpy) >> 8 - bits
    return result
