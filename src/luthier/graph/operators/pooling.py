"""Pooling over any number of spatial axes. `pads` lists every axis's start, then every axis's end.

With `ceil`, a last window that overhangs the padded input counts too, unless it starts beyond the input.
"""

from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Const, Expr, IndexValue, cast, guarded
from luthier.ir.index import Indices, greatest, least, within
from luthier.ir.tensors import Reducer, Shape, Tensor, compute, identity, reduce


def _pool(
    reducer: Reducer, x: Tensor, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool
) -> Tensor:
    spatial = x.rank - 2
    if spatial < 1 or {len(window), len(strides), len(dilations)} != {spatial} or len(pads) != 2 * spatial:
        raise ValueError(f"the window, strides, dilations and pads do not fit an input of shape {list(x.shape)}")
    if min(*window, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("the window, strides and dilations must be positive, and pads must not be negative")
    extents = []
    for a, extent in enumerate(x.shape[2:]):
        room = extent + pads[a] + pads[spatial + a] - (window[a] - 1) * dilations[a] - 1
        steps = -(-room // strides[a]) if ceil else room // strides[a]
        extents.append(steps if ceil and steps * strides[a] >= extent + pads[a] else steps + 1)
    if min(extents) < 1:
        raise ValueError(f"a window of {list(window)} is larger than the padded input of shape {list(x.shape)}")

    def term(at: Indices, tap: Indices) -> Expr:
        source = [at[2 + a] * strides[a] + tap[a] * dilations[a] - pads[a] for a in range(spatial)]
        inside = [condition for a in range(spatial) for condition in within(source[a], 0, x.shape[2 + a])]
        return guarded(inside, x[*at[:2], *source], identity(reducer, x.dtype))

    return reduce("pool", reducer, (*x.shape[:2], *extents), window, term)


@operator("reduction")
def max_pool(x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool) -> Tensor:
    return _pool("max", x, window, strides, pads, dilations, ceil)


@operator("reduction")
def sum_pool(x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool) -> Tensor:
    return _pool("add", x, window, strides, pads, dilations, ceil)


@operator("reduction")
def average_pool(
    x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool, count_pads: bool
) -> Tensor:
    """What overhangs the padded input is never counted."""
    total, spatial = _pool("add", x, window, strides, pads, dilations, ceil), x.rank - 2

    def average(at: Indices) -> Expr:
        fixed, varying = 1, []
        for a, extent in enumerate(x.shape[2:]):
            begin, end = (-pads[a], extent + pads[spatial + a]) if count_pads else (0, extent)
            start, step = at[2 + a] * strides[a] - pads[a], dilations[a]
            taps = least(window[a], (end - start + step - 1) // step) - greatest(0, (begin - start + step - 1) // step)
            if taps.terms:
                varying.append(cast(IndexValue(taps), x.dtype))
            else:
                fixed *= taps.constant
        count: Expr = Const(fixed, x.dtype)
        for factor in varying:
            count = count * factor
        return total[at] / count

    return compute("average", total.shape, average)
