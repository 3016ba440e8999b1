"""Pooling over any number of spatial axes. `pads` lists every axis's start, then every axis's end.

With `ceil`, a last window that overhangs the padded input counts too, unless it starts beyond the input.
As in ONNX Runtime, a first window that overhangs it by less than a stride always counts.
"""

from math import prod

from luthier.graph.operators.arithmetic import is_nan
from luthier.graph.operators.products import conv, window_source
from luthier.graph.operators.quantised import summand
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Binary, Compare, Const, Expr, IndexValue, Select, cast, guarded, maximum
from luthier.ir.extents import larger, most, require, smaller
from luthier.ir.index import Indices, flatten, greatest, least, within
from luthier.ir.tensors import Reducer, Shape, Tensor, compute, identity, reduce
from luthier.ir.types import INT32


def _pool(
    reducer: Reducer,
    x: Tensor,
    window: Shape,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    ceil: bool,
    picks: bool = False,
) -> Tensor:
    spatial = x.rank - 2
    if spatial < 1 or {len(window), len(strides), len(dilations)} != {spatial} or len(pads) != 2 * spatial:
        raise ValueError(f"the window, strides, dilations and pads do not fit an input of shape {list(x.shape)}")
    if min(*window, *strides, *dilations) < 1 or min(map(most, pads)) < 0:
        raise ValueError("the window, strides and dilations must be positive, and pads must not be negative")
    extents = []
    for a, extent in enumerate(x.shape[2:]):
        room = extent + pads[a] + pads[spatial + a] - (window[a] - 1) * dilations[a] - 1
        if ceil:
            steps = -(-room // strides[a])
            extents.append(steps + smaller(larger(extent + pads[a] - steps * strides[a], 0), 1))
        else:
            extents.append(larger(room, 0) // strides[a] - larger(-room, 0) // strides[a] + 1)
    needs = require(f"a window of {list(window)} is larger than the padded input of shape {list(x.shape)}", *extents)

    def term(at: Indices, tap: Indices) -> Expr:
        source, inside = window_source(x, at[2:], tap, strides, pads, dilations)
        element = summand(x[*at[:2], *source]) if reducer == "add" else x[*at[:2], *source]
        if picks and x.dtype.is_float:
            is_first = [-least(tap[a], source[a] // dilations[a]) for a in range(spatial)]
            element = guarded(is_first, element, maximum(element, identity("max", x.dtype)))
        return guarded(inside, element, identity(reducer, element.dtype))

    return reduce("pool", reducer, (*x.shape[:2], *extents), window, term).requiring(needs)


@operator("reduction")
def max_pool(x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool) -> Tensor:
    return _pool("max", x, window, strides, pads, dilations, ceil)


@operator("reduction")
def sum_pool(x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool) -> Tensor:
    return _pool("add", x, window, strides, pads, dilations, ceil)


@operator("reduction")
def window_sums(x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape) -> Tensor:
    """The int32 sum of the bytes in each window of a convolution, over all channels."""
    shape = (x.shape[0], 1, *x.shape[2:])
    pixels = reduce("pixels", "add", shape, x.shape[1:2], lambda at, over: cast(x[at[0], over[0], *at[2:]], INT32))
    ones = compute("ones", (1, 1, *window), lambda _: Const(1, INT32))
    return conv(pixels, ones, strides=strides, pads=pads, dilations=dilations, groups=1)


@operator("reduction")
def average_pool(
    x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool, count_pads: bool
) -> Tensor:
    """Average pooling. Positions beyond the padded input never count."""
    total, spatial = _pool("add", x, window, strides, pads, dilations, ceil), x.rank - 2

    def average(at: Indices) -> Expr:
        fixed, varying = 1, []
        for a, extent in enumerate(x.shape[2:]):
            begin, end = (-pads[a], extent + pads[spatial + a]) if count_pads else (0, extent)
            start, step = at[2 + a] * strides[a] - pads[a], dilations[a]
            taps = least(window[a], (end - start + step - 1) // step) - greatest(0, (begin - start + step - 1) // step)
            if taps.terms:
                varying.append(cast(IndexValue(taps), total.dtype))
            else:
                fixed *= taps.constant
        count: Expr = Const(fixed, total.dtype)
        for factor in varying:
            count = count * factor
        return total[at] / count

    return compute("average", total.shape, average)


@operator("reduction")
def max_pool_picks(x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool) -> Tensor:
    """The elements at `max_pool_positions`. As in ONNX Runtime, a NaN is picked only if it is its window's first."""
    return _pool("max", x, window, strides, pads, dilations, ceil, picks=True)


@operator("reduction")
def max_pool_positions(
    x: Tensor, *, window: Shape, strides: Shape, pads: Shape, dilations: Shape, ceil: bool
) -> Tensor:
    """Where each window's first largest element lies in the flattened input."""
    peak = _pool("max", x, window, strides, pads, dilations, ceil, picks=True)

    def term(at: Indices, tap: Indices) -> Expr:
        source, inside = window_source(x, at[2:], tap, strides, pads, dilations)
        position = IndexValue(flatten((*at[:2], *source), x.shape))
        wins: Expr = Compare("==", x[*at[:2], *source], peak[at])
        if x.dtype.is_float:
            wins = Binary("or", wins, is_nan(peak[at]))
        return guarded(inside, Select(wins, position, position.like(x.size)), x.size)

    return reduce("positions", "min", peak.shape, window, term)


@operator("reduction")
def overlap_patches(x: Tensor, *, image: Shape, window: Shape, strides: Shape, pads: Shape, dilations: Shape) -> Tensor:
    """The sum of patches, given as [images, channels * taps, places], each at its window's place in the image."""
    spatial, taps = len(image), prod(window)
    places = [
        (image[a] + pads[a] + pads[spatial + a] - (window[a] - 1) * dilations[a] - 1) // strides[a] + 1
        for a in range(spatial)
    ]
    message = f"an input of shape {list(x.shape)} is no patches of {list(window)} from {list(image)}"
    if x.rank != 3:
        raise ValueError(message)
    spare = x.shape[2] - prod(places)
    needs = require(message, -(x.shape[1] % taps), spare, -spare, *(count - 1 for count in places))

    def term(at: Indices, tap: Indices) -> Expr:
        starts = [at[2 + a] + pads[a] - tap[a] * dilations[a] for a in range(spatial)]
        place = [start // stride for start, stride in zip(starts, strides, strict=True)]
        inside = [
            condition
            for a in range(spatial)
            for condition in (*within(place[a], 0, places[a]), -(starts[a] % strides[a]))
        ]
        return guarded(inside, x[at[0], at[1] * taps + flatten(tap, window), flatten(place, places)], 0)

    return reduce("overlap", "add", (x.shape[0], x.shape[1] // taps, *image), window, term).requiring(needs)
