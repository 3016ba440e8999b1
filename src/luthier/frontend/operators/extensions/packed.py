"""DequantizePacked, for GGUF's formats that need no large table. Each decoder takes a row of bytes for each block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.refusals import Refusal
from luthier.graph.builder import check_size
from luthier.graph.nodes import Value
from luthier.ir.types import FLOAT32, INT32, UINT8, UINT16

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Blocks:
    call: NodeCall
    rows: Value

    def part(self, start: int, count: int) -> Value:
        return self.call.part(self.rows, {1: (start, count, 1)})

    def half(self, start: int) -> Value:
        """Return a float16 field, as float32."""
        call = self.call
        low, high = (call.cast(self.part(start + place, 1), UINT16) for place in (0, 1))
        bits = call.apply("or", low, call.apply("shift", high, call.constant(8, UINT16), left=True))
        return call.cast(call.apply("reinterpret", bits, to="float16"), FLOAT32)

    def codes(self, start: int, count: int, bits: int, run: int) -> Value:
        """Return the codes in so many bytes. A run of bytes gives all its lowest codes, and then the next higher."""
        call, blocks = self.call, self.rows.shape[0]
        runs = call.reshape(self.part(start, count), (blocks, count // run, 1, run))
        shifted = call.apply("shift", runs, call.constant(np.arange(0, 8, bits)[:, None], UINT8), left=False)
        masked = call.apply("and", shifted, call.constant(2**bits - 1, UINT8))
        return call.reshape(masked, (blocks, count * 8 // bits))

    def times(self, codes: Value, scale: Value) -> Value:
        return self.call.apply("multiply", self.call.cast(codes, FLOAT32), scale)

    def looked_up(self, table: object, codes: Value) -> Value:
        call = self.call
        return call.apply("gather", call.constant(np.asarray(table), FLOAT32), call.cast(codes, INT32), axis=0)


def _linear(blocks: _Blocks, bits: int, has_offset: bool) -> Value:
    call, start = blocks.call, 4 if has_offset else 2
    codes = call.cast(blocks.codes(start + 4 * (bits == 5), 16, 4, 16), FLOAT32)
    if bits == 5:
        codes = call.apply("add", codes, blocks.times(blocks.codes(start, 4, 1, 1), call.constant(16, FLOAT32)))
    if has_offset:
        return call.apply("add", blocks.times(codes, blocks.half(0)), blocks.half(2))
    return blocks.times(call.apply("subtract", codes, call.constant(2 ** (bits - 1), FLOAT32)), blocks.half(0))


def _signed_bytes(blocks: _Blocks, start: int) -> Value:
    return blocks.times(blocks.call.apply("reinterpret", blocks.part(start, 32), to="int8"), blocks.half(0))


def _nonlinear(blocks: _Blocks) -> Value:
    return blocks.times(blocks.looked_up(_NONLINEAR, blocks.codes(2, 16, 4, 16)), blocks.half(0))


def _float4(blocks: _Blocks) -> Value:
    scale = blocks.looked_up(2.0 ** np.arange(-128, 128), blocks.part(0, 1))
    return blocks.times(blocks.looked_up(_TWICE_FLOAT4, blocks.codes(1, 16, 4, 16)), scale)


def _two_bits(blocks: _Blocks) -> Value:
    """Each 16 codes have a scale and an offset, of four bits each."""
    call, count, nibbles = blocks.call, blocks.rows.shape[0], blocks.codes(0, 16, 4, 16)
    scales, offsets = (
        call.reshape(blocks.times(call.part(nibbles, {1: (first, 16, 1)}), blocks.half(factor)), (count, 16, 1))
        for first, factor in ((0, 80), (16, 82))
    )
    codes = call.reshape(blocks.codes(16, 64, 2, 32), (count, 16, 16))
    return call.apply("subtract", blocks.times(codes, scales), offsets)


# The elements and the bytes of a block, and its decoder.
FORMATS: Mapping[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "gguf:q4_0": (32, 18, partial(_linear, bits=4, has_offset=False)),
    "gguf:q4_1": (32, 20, partial(_linear, bits=4, has_offset=True)),
    "gguf:q5_0": (32, 22, partial(_linear, bits=5, has_offset=False)),
    "gguf:q5_1": (32, 24, partial(_linear, bits=5, has_offset=True)),
    "gguf:q8_0": (32, 34, partial(_signed_bytes, start=2)),
    "gguf:q8_1": (32, 36, partial(_signed_bytes, start=4)),
    "gguf:q2_k": (256, 84, _two_bits),
    "gguf:iq4_nl": (32, 18, _nonlinear),
    "gguf:mxfp4": (32, 17, _float4),
}


@converts("DequantizePacked")
def dequantise_packed(call: NodeCall) -> Value:
    name, shape = call.attributes["format"], call.attributes["shape"]
    if name not in FORMATS:
        raise Refusal(f"the format {quoted(name)} is not supported", f"quantise the model as {', '.join(FORMATS)}")
    (elements, size, decode), dtype = FORMATS[name], call.result_type(call.attributes["output_dtype"])
    check_size(shape)
    if not shape or shape[-1] % elements:
        raise ValueError(f"the rows of the shape {list(shape)} are not whole blocks of {elements}")
    if not dtype.is_float:
        raise ValueError(f"its result cannot be {dtype}")
    count, (x,) = prod(shape) // elements, call.inputs
    x = shaped(call, x, (count * size,), f"its input of shape {list(x.shape)} is not {count} blocks of {size} bytes")
    return call.cast(call.reshape(decode(_Blocks(call, call.reshape(x, (count, size)))), shape), dtype)
