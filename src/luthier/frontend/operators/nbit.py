"""Brings a model's quantised constants into the form that the n-bit operators read, without making them floats."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from luthier.frontend.calls import NodeCall, checked_axis
from luthier.frontend.sub_bytes import bits_of, packed
from luthier.graph.builder import constant
from luthier.graph.nodes import Value
from luthier.graph.operators.nbit_encoding import Encoding
from luthier.ir.evaluate import Array
from luthier.ir.types import INT8

_LONGEST_BLOCK = 128  # that a whole line is cut into, since kernels unpack whole blocks


def rearranged(call: NodeCall, value: Value, recipe: object, change: Callable[[Array], Array]) -> Value:
    """Return a changed constant, whose array the model's other shapes share. The recipe must decide the change."""
    array, pool = np.asarray(call.builder.stored(value).constant), call.builder.pool
    return constant(value.name, pool.get((recipe, pool.key(array)), lambda: change(array)))


def encoded(
    call: NodeCall, whole: Value, scales: Value, zeros: Value | None, axis: int, block: int
) -> tuple[list[Value], dict[str, int]]:
    """Return the inputs and attributes of `nbit_dequantise`, for constants that have blocks along an axis."""
    axis, bits = checked_axis(axis, len(whole.shape)), bits_of(whole)
    depth = whole.shape[axis]
    shape = (*whole.shape[:axis], -(-depth // block), *whole.shape[axis + 1 :])
    for role, value in (("scales", scales), ("zero points", zeros)):
        if value and value.shape != shape:
            raise ValueError(
                f"its {role} have the shape {list(value.shape)}, and an input of shape {list(whole.shape)} "
                f"with a block_size of {block} needs {list(shape)}"
            )
    if zeros and (bits_of(zeros), zeros.dtype) != (bits, whole.dtype):
        raise ValueError("its zero points must have the type of its input")
    is_cut = block >= depth
    # Codes are unsigned, so signed ones are raised by half of their range, and their zero points too.
    form = Encoding(bits, _LONGEST_BLOCK if is_cut else block, depth, (whole.dtype == INT8) << bits - 1)

    def by_block(array: Array) -> Array:
        return np.moveaxis(array, axis, -1).repeat(form.blocks if is_cut else 1, -1)

    def as_codes(lines: Array, count: int) -> Array:
        return packed(lines.view(np.uint8) + form.zero, bits, count)

    padded = form.blocks * form.block
    parts = [
        rearranged(call, whole, ("codes", form, axis), lambda array: as_codes(np.moveaxis(array, axis, -1), padded)),
        rearranged(call, scales, ("scales", form, axis), by_block),
    ]
    if zeros:
        parts.append(
            rearranged(call, zeros, ("zeros", form, axis), lambda array: as_codes(by_block(array), form.blocks))
        )
    return parts, {"axis": axis, **asdict(form)}


def dequantised_blocks(call: NodeCall) -> Value | None:
    """Convert a DequantizeLinear of weights in blocks, or of a matrix of 2 or 4 bits by channel. None for any other."""
    (whole, scales), zeros = call.inputs[:2], call.optional(2)
    axis, block = call.attributes.get("axis", 1), call.attributes.get("block_size", 0)
    is_stored = all(value.constant is not None and value.size for value in call.inputs)
    if not is_stored or whole.dtype.bytes > 1 or len(whole.shape) < 2 or scales.size == 1:
        return None
    if block <= 0:
        if bits_of(whole) == 8 or len(whole.shape) != 2 or len(scales.shape) != 1:
            return None
        axis = 1 - checked_axis(axis, 2)
        block, scales, zeros = whole.shape[axis], _one_block(scales, axis), zeros and _one_block(zeros, axis)
    parts, attributes = encoded(call, whole, scales, zeros, axis, block)
    return call.builder.deferred("nbit_dequantise", *parts, name=call.name, **attributes)


def _one_block(value: Value, axis: int) -> Value:
    """Reshape a number for each channel into a matrix that has a single block along the axis."""
    array = np.expand_dims(np.asarray(value.constant).ravel(), axis)
    return replace(value, shape=array.shape, constant=array)
