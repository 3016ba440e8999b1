"""ONNX Runtime's operators on weights of 2, 4 or 8 bits in blocks."""

from dataclasses import asdict
from math import prod

import numpy as np

from luthier.frontend.calls import NodeCall, checked_axis
from luthier.frontend.declarations import INT, Required, microsoft
from luthier.frontend.operators.indexing import require_elements
from luthier.frontend.operators.nbit import encoded, rearranged
from luthier.frontend.refusals import Unsupported
from luthier.frontend.sub_bytes import SubByte, packed, unpacked
from luthier.graph.nodes import Value
from luthier.graph.operators.nbit_encoding import Encoding
from luthier.ir.evaluate import Array
from luthier.ir.types import FLOAT32, INT64, UINT8

_INT8_ACTIVATIONS = 4  # the accuracy_level that permits them
_SIZES = dict.fromkeys(("K", "N", "block_size"), Required(INT))


def _encoding(call: NodeCall, depth: int) -> Encoding:
    bits, block = call.attributes["bits"], call.attributes["block_size"]
    if bits not in (2, 4, 8):
        raise ValueError(f"its attribute bits is {bits}, and must be 2, 4 or 8")
    if block < 16 or block & (block - 1):
        raise ValueError(f"its block_size is {block}, and must be a power of two that is at least 16")
    return Encoding(bits, block, depth, 1 << bits - 1)


def _as_stored(call: NodeCall, value: Value) -> Value:
    """Return an operand as the model has it if that is a constant, so that 16-bit scales stay in 16 bits."""
    given = call.given[call.operands.index(value)]
    return given if given and given.constant is not None else value


def _parts(call: NodeCall, form: Encoding, lines: tuple[int, ...], *given: Value | None) -> list[Value]:
    """Return the codes, scales and zero points with an axis along each line. Files may have them flat, or by block."""
    parts = []
    counts = {"weights": form.blocks * form.block, "scales": form.blocks, "zero points": form.blocks}
    for (role, count), value in zip(counts.items(), given, strict=True):
        if value is None:
            continue
        if not value.dtype.is_float and value.dtype != UINT8:
            raise ValueError(f"its {role} cannot be {value.dtype}")
        shape = (*lines, count if value.dtype.is_float else form.bytes_for(count))
        if value.size != prod(shape):
            raise ValueError(f"its {role} have the shape {list(value.shape)}, and need the size of {list(shape)}")
        parts.append(call.reshape(_as_stored(call, value), shape))
    return parts


@microsoft(
    "MatMulNBits",
    "A:F B:Q scales:F zero_points:A? g_idx:I? bias:F?",
    "Y:F",
    **_SIZES,
    bits=4,
    accuracy_level=0,
    weight_prepacked=0,
)
def _matmul(call: NodeCall) -> Value:
    (x, codes, scales), groups, bias = call.inputs[:3], call.optional(4), call.optional(5)
    depth, columns = call.attributes["K"], call.attributes["N"]
    if call.attributes["weight_prepacked"]:
        raise Unsupported("weight_prepacked, a layout for CUDA")
    if min(depth, columns) < 0 or not x.shape:
        raise ValueError(f"K={depth} and N={columns} do not fit an input of shape {list(x.shape)}")
    if bias and bias.shape != (columns,):
        raise ValueError(f"its bias has the shape {list(bias.shape)}, and needs [{columns}]")
    form = _encoding(call, depth)
    if codes.size == 0:  # stands for a layer that is left out
        result = call.filled((*x.shape[:-1], columns), 0, x.dtype)
    else:
        parts = _parts(call, form, (columns,), codes, scales, call.optional(3))
        if groups:
            x, parts[0] = _sorted_by_group(call, form, x, parts[0], groups)
        rounded = call.attributes["accuracy_level"] == _INT8_ACTIVATIONS and groups is None
        product = call.apply("nbit_matmul", call.cast(x, FLOAT32), *parts, rounded=rounded, **asdict(form))
        result = call.cast(product, x.dtype)
    return call.apply("add", result, bias) if bias else result


def _sorted_by_group(call: NodeCall, form: Encoding, x: Value, codes: Value, groups: Value) -> tuple[Value, Value]:
    """Reorder the terms of the sum, so that those to which g_idx gives one scale form a block."""
    if groups.constant is None or codes.constant is None:
        raise Unsupported("g_idx, unless it and the weights are constants")
    numbers, in_order = groups.constant.ravel()[: form.depth], np.arange(form.depth) // form.block
    if np.array_equal(numbers, in_order):
        return x, codes
    order = np.argsort(numbers, kind="stable")
    if not np.array_equal(numbers[order], in_order):
        raise Unsupported("a g_idx whose groups do not each have block_size members")
    call.require_equal(x.shape[-1], form.depth, f"its input's last axis must be K={form.depth}")

    def reordered(array: Array) -> Array:
        return packed(unpacked(array, form.bits, form.depth)[:, order], form.bits, form.blocks * form.block)

    moved = call.apply("gather", x, call.constant(order, INT64), axis=len(x.shape) - 1)
    return moved, rearranged(call, codes, (form, call.builder.pool.key(order)), reordered)


@microsoft(
    "GatherBlockQuantized",
    "data:Q indices:L scales:F zero_points:Q?",
    "output:F",
    gather_axis=0,
    quantize_axis=1,
    block_size=128,
    bits=4,
)
def _gather(call: NodeCall) -> Value:
    (data, indices, scales), zeros = call.inputs[:3], call.optional(3)
    along, axis = (checked_axis(call.attributes[name], len(data.shape)) for name in ("gather_axis", "quantize_axis"))
    form = _encoding(call, data.shape[axis])
    if isinstance(data, SubByte):
        if not all(value.is_fixed for value in call.inputs[2:]):
            raise Unsupported("4-bit data whose scales or zero points are not constants")
        parts, attributes = encoded(call, data, _as_stored(call, scales), zeros, axis, form.block)
    else:
        if axis != len(data.shape) - 1:
            raise Unsupported("uint8 data whose quantize_axis is not the last")
        form = _encoding(call, data.shape[axis] * 8 // form.bits)
        spare = form.bytes_for(form.blocks * form.block) - data.shape[axis]
        parts = [
            call.pad(data, (*(0,) * (2 * axis + 1), spare)),
            *_parts(call, form, data.shape[:-1], None, scales, zeros),
        ]
        attributes = {"axis": axis, **asdict(form)}
    extent = form.depth if along == axis else data.shape[along]
    require_elements(call, indices, extent, f"axis {along} of its input is empty")
    # Unlike Gather, it gives zeros for an index that is out of range.
    indices = call.cast(indices, INT64)
    inside = call.apply("clip", indices, call.constant(-extent, INT64), call.constant(extent - 1, INT64))
    picked = call.apply("nbit_gather", inside, *parts, along=along, **attributes)
    is_inside = call.apply("equal", indices, inside)
    is_inside = call.reshape(is_inside, (*indices.shape, *(1,) * (len(data.shape) - 1 - along)))
    return call.cast(call.apply("where", is_inside, picked, call.constant(0, FLOAT32)), scales.dtype)
