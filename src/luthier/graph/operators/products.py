"""Convolution, matrix product and attention. A bias is a separate addition, which fusion brings back."""

from luthier.graph.operators.broadcasting import broadcast_indices, broadcast_shape
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Expr, Unary, guarded
from luthier.ir.index import Indices, within
from luthier.ir.tensors import Shape, Tensor, compute, reduce


@operator("anchor")
def conv(x: Tensor, weight: Tensor, *, strides: Shape, pads: Shape, dilations: Shape, groups: int) -> Tensor:
    """`pads` lists every axis's start, then every axis's end."""
    spatial = x.rank - 2
    if spatial < 1 or weight.rank != x.rank:
        raise ValueError(f"an input of shape {list(x.shape)} does not go with weights of shape {list(weight.shape)}")
    filters, depth, *window = weight.shape
    if groups < 1 or x.shape[1] != depth * groups or filters % groups:
        raise ValueError(
            f"the input has {x.shape[1]} channels, but weights of shape {list(weight.shape)} in {groups} "
            f"group(s) need {depth * groups}, and as many filters in each group"
        )
    if len(strides) != spatial or len(dilations) != spatial or len(pads) != 2 * spatial:
        raise ValueError(f"strides, dilations and pads do not fit {spatial} spatial axes")
    if min(*strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("strides and dilations must be positive, and pads must not be negative")
    room = [x.shape[2 + a] + pads[a] + pads[spatial + a] - (window[a] - 1) * dilations[a] - 1 for a in range(spatial)]
    if min(room) < 0:
        raise ValueError(f"a window of {window} is larger than the padded input of shape {list(x.shape)}")

    def term(at: Indices, over: Indices) -> Expr:
        image, channel, *place = at
        *tap, inner = over
        source = [place[a] * strides[a] + tap[a] * dilations[a] - pads[a] for a in range(spatial)]
        inside = [condition for a in range(spatial) for condition in within(source[a], 0, x.shape[2 + a])]
        first = channel // max(filters // groups, 1) * depth
        return guarded(inside, x[image, first + inner, *source] * weight[channel, inner, *tap], 0)

    shape = (x.shape[0], filters, *(room[a] // strides[a] + 1 for a in range(spatial)))
    return reduce("conv", "add", shape, (*window, depth), term)


@operator("anchor")
def matmul(left: Tensor, right: Tensor, *, transposed: bool) -> Tensor:
    """Both have at least two axes, and the leading ones broadcast. `transposed` swaps the right one's last two."""
    depth, columns = right.shape[:-3:-1] if transposed else right.shape[-2:]
    if left.shape[-1] != depth:
        raise ValueError(f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied as matrices")

    def term(at: Indices, over: Indices) -> Expr:
        batch, row, column, inner = at[:-2], at[-2], at[-1], over[0]
        position = (column, inner) if transposed else (inner, column)
        first = left[*broadcast_indices(left.shape[:-2], batch), row, inner]
        return first * right[*broadcast_indices(right.shape[:-2], batch), *position]

    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    return reduce("matmul", "add", (*batch, left.shape[-2], columns), (depth,), term)


@operator("anchor")
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, scale: float) -> Tensor:
    """softmax(scale * query @ key^T + mask) @ value. The three share their leading axes; the mask broadcasts."""
    rows, keys = query.shape[:-1], key.shape[-2]
    if key.shape != (*rows[:-1], keys, query.shape[-1]) or value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)} do not fit attention")
    products = matmul(query, key, transposed=True)
    if mask is not None and broadcast_shape(mask.shape, products.shape) != products.shape:
        raise ValueError(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(products.shape)}")

    def score(at: Indices) -> Expr:
        scaled = products[at] * scale
        return scaled if mask is None else scaled + mask[broadcast_indices(mask.shape, at)]

    scores = compute("scores", products.shape, score)
    peak = reduce("peak", "max", rows, (keys,), lambda at, over: scores[at + over])
    weights = compute("weights", scores.shape, lambda at: Unary("exp", scores[at] - peak[at[:-1]]))
    total = reduce("total", "add", rows, (keys,), lambda at, over: weights[at + over])
    mixed = matmul(weights, value, transposed=False)
    return compute("attention", mixed.shape, lambda at: mixed[at] / total[at[:-1]])
