"""Convolutions and matrix products. A bias is a separate addition, which fusion brings back."""

from collections.abc import Sequence
from functools import reduce as fold
from operator import mul

from luthier.graph.operators.broadcasting import broadcast_indices, broadcast_shape
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Expr, cast, guarded
from luthier.ir.extents import agree, larger, most, require
from luthier.ir.index import Index, Indices, within
from luthier.ir.tensors import Shape, Tensor, compute, reduce
from luthier.ir.types import FLOAT32, INT32, DType

PRODUCTS = ("conv", "conv_transpose", "einsum", "matmul")  # the operators that a quantiser gives 8-bit operands


def has_narrow_weights(data: DType, weights: DType) -> bool:
    """Whether a convolution or matmul of these types widens its weights from 8 or 16 bits to float32."""
    return data == FLOAT32 and weights.bytes < 4


def widened(weight: Expr, zero: Expr | None = None) -> Expr:
    """Return a weight of 8 or 16 bits as float32, less its zero point."""
    return cast(weight if zero is None else cast(weight, INT32) - cast(zero, INT32), FLOAT32)


def _times(first: Expr, second: Expr, zero: Expr | None = None) -> Expr:
    """Return the product. Bytes are widened to int32 first, or to float32 against a float32."""
    if has_narrow_weights(first.dtype, second.dtype):
        return first * widened(second, zero)
    return cast(first, INT32) * cast(second, INT32) if first.dtype.bytes == 1 else first * second


def _plain_product(*factors: Expr) -> Expr:
    """Multiply in the factors' own type, or in float32 if some have that type and others are narrow weights."""
    is_mixed = any(factor.dtype == FLOAT32 for factor in factors)
    return fold(mul, (cast(factor, FLOAT32) if is_mixed else factor for factor in factors))


def window_source(
    x: Tensor, place: Sequence[Index], tap: Sequence[Index], strides: Shape, pads: Shape, dilations: Shape
) -> tuple[list[Index], list[Index]]:
    """Return the pixel that a tap of the window at this place reads, and the conditions that it is no padding."""
    source = [place[a] * strides[a] + tap[a] * dilations[a] - pads[a] for a in range(x.rank - 2)]
    return source, [condition for a, index in enumerate(source) for condition in within(index, 0, x.shape[2 + a])]


@operator("anchor")
def conv(
    x: Tensor, weight: Tensor, zero: Tensor | None = None, *, strides: Shape, pads: Shape, dilations: Shape, groups: int
) -> Tensor:
    """Convolution over any number of axes. `pads` lists every axis's start, then every axis's end.

    Against float32, the weights may have 8 or 16 bits, and bytes may have a zero point for each filter.
    """
    spatial = x.rank - 2
    if spatial < 1 or weight.rank != x.rank:
        raise ValueError(f"an input of shape {list(x.shape)} does not go with weights of shape {list(weight.shape)}")
    filters, depth, *window = weight.shape
    message = (
        f"the input has {x.shape[1]} channels, but weights of shape {list(weight.shape)} in {groups} "
        f"group(s) need {depth * groups}, and as many filters in each group"
    )
    if groups < 1 or filters % groups:
        raise ValueError(message)
    agree(x.shape[1], depth * groups, message)
    if len(strides) != spatial or len(dilations) != spatial or len(pads) != 2 * spatial:
        raise ValueError(f"strides, dilations and pads do not fit {spatial} spatial axes")
    if min(*strides, *dilations) < 1 or min(map(most, pads)) < 0:
        raise ValueError("strides and dilations must be positive, and pads must not be negative")
    room = [x.shape[2 + a] + pads[a] + pads[spatial + a] - (window[a] - 1) * dilations[a] - 1 for a in range(spatial)]
    needs = require(f"a window of {window} is larger than the padded input of shape {list(x.shape)}", *room)

    def term(at: Indices, over: Indices) -> Expr:
        image, channel, *place = at
        *tap, inner = over
        source, inside = window_source(x, place, tap, strides, pads, dilations)
        first = channel // larger(filters // groups, 1) * depth
        factors = x[image, first + inner, *source], weight[channel, inner, *tap]
        return guarded(inside, _times(*factors, zero[channel] if zero else None), 0)

    shape = (x.shape[0], filters, *(room[a] // strides[a] + 1 for a in range(spatial)))
    return reduce("conv", "add", shape, (*window, depth), term).requiring(needs)


@operator("anchor")
def conv_transpose(
    x: Tensor, weight: Tensor, *, strides: Shape, starts: Shape, extents: Shape, dilations: Shape, groups: int
) -> Tensor:
    """The part of the whole transposed convolution that begins at `starts`. Beyond the whole it is zero."""
    channels, filters, *window = weight.shape
    message = f"weights of shape {list(weight.shape)} in {groups} group(s) do not fit {x.shape[1]} channels"
    if groups < 1 or channels % groups:
        raise ValueError(message)
    agree(x.shape[1], channels, message)
    depth = channels // groups
    # Without dilation every stride-th tap reaches a position, and the sum runs over those alone.
    steps = [stride if dilation == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True)]

    def term(at: Indices, over: Indices) -> Expr:
        image, channel, *place = at
        taps, source = [], []
        inside: list[Index] = []
        for a, stride in enumerate(strides):
            taps.append((place[a] + starts[a]) % steps[a] + over[a] * steps[a])
            offset = place[a] + starts[a] - taps[a] * dilations[a]
            source.append((place[a] + starts[a]) // stride - over[a] if dilations[a] == 1 else offset // stride)
            inside += [*within(source[a], 0, x.shape[2 + a]), *within(taps[a], 0, window[a])]
            inside += [] if dilations[a] == 1 else [-(offset % stride)]
        inner = channel // max(filters, 1) * depth + over[-1]
        factors = x[image, inner, *source], weight[inner, channel % max(filters, 1), *taps]
        return guarded(inside, _plain_product(*factors), 0)

    over = (*(-(-extent // step) for extent, step in zip(window, steps, strict=True)), depth)
    return reduce("conv_transpose", "add", (x.shape[0], filters * groups, *extents), over, term)


@operator("anchor")
def einsum(*operands: Tensor, labels: tuple[Shape, ...], kept: Shape) -> Tensor:
    """Each axis has a numbered label. The product is summed over those not `kept`. An extent of 1 broadcasts."""
    extents: dict[int, int] = {}
    for tensor, own in zip(operands, labels, strict=True):
        extents |= {label: n for label, n in zip(own, tensor.shape, strict=True) if extents.get(label, 1) == 1}
    summed = [label for label in extents if label not in kept]

    def term(at: Indices, over: Indices = ()) -> Expr:
        position = dict(zip((*kept, *summed), at + over, strict=True))
        factors = (
            tensor[broadcast_indices(tensor.shape, tuple(position[label] for label in own))]
            for tensor, own in zip(operands, labels, strict=True)
        )
        return _plain_product(*factors)

    shape, over = ([extents[label] for label in axes] for axes in (kept, summed))
    return reduce("einsum", "add", shape, over, term) if summed else compute("einsum", shape, term)


@operator("anchor")
def matmul(left: Tensor, right: Tensor, zero: Tensor | None = None, *, transposed: bool) -> Tensor:
    """Matrix product, with broadcast leading axes. `transposed` swaps the last two axes of `right`.

    Against float32, `right` may have 8 or 16 bits, and bytes may have a zero point for each column.
    """
    depth, columns = right.shape[:-3:-1] if transposed else right.shape[-2:]
    agree(left.shape[-1], depth, f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied as matrices")

    def term(at: Indices, over: Indices) -> Expr:
        batch, row, column, inner = at[:-2], at[-2], at[-1], over[0]
        position = (column, inner) if transposed else (inner, column)
        first = left[*broadcast_indices(left.shape[:-2], batch), row, inner]
        return _times(
            first, right[*broadcast_indices(right.shape[:-2], batch), *position], zero[column] if zero else None
        )

    batch = broadcast_shape(left.shape[:-2], right.shape[:-2], behind=2)
    return reduce("matmul", "add", (*batch, left.shape[-2], columns), (depth,), term)
