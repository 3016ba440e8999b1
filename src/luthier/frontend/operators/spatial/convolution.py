"""Convolutions. Each is given at least two spatial axes, which is what templates take."""

from math import prod

import numpy as np

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.growth import check_table
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.spatial.windows import Window
from luthier.graph.nodes import Value
from luthier.ir.extents import larger, most, smaller
from luthier.ir.tensors import Shape


def _window(call: NodeCall) -> Window:
    x, weight = call.inputs[:2]
    if (declared := call.attributes.get("kernel_shape")) and declared != weight.shape[2:]:
        raise ValueError(f"kernel_shape is {list(declared)}, but the weights have the shape {list(weight.shape)}")
    return Window.of(call, x, weight.shape[2:])


def _convolve(call: NodeCall, x: Value, weight: Value, strides: Shape, pads: Shape, dilations: Shape) -> Value:
    if len(strides) > 1:
        groups = call.attributes["group"]
        return call.apply("conv", x, weight, strides=strides, pads=pads, dilations=dilations, groups=groups)
    x, weight = (call.reshape(value, (*value.shape[:2], 1, value.shape[2])) for value in (x, weight))
    row = _convolve(call, x, weight, (1, *strides), (0, pads[0], 0, pads[1]), (1, *dilations))
    return call.reshape(row, (*row.shape[:2], row.shape[3]))


def _biased(call: NodeCall, result: Value, position: int = 2) -> Value:
    bias = call.optional(position)
    if bias is None:
        return result
    if bias.shape != result.shape[1:2]:
        raise ValueError(f"a bias of shape {list(bias.shape)} does not fit {result.shape[1]} filters")
    return call.apply("add", result, call.along(bias, 1, len(result.shape)))


@converts("Conv")
def conv(call: NodeCall) -> Value:
    (x, weight), window = call.inputs[:2], _window(call)
    return _biased(call, _convolve(call, x, weight, window.strides, window.padding(x), window.dilations))


@converts("ConvTranspose")
def conv_transpose(call: NodeCall) -> Value:
    (x, weight), window = call.inputs[:2], _window(call)
    starts, extents = _kept_part(call, x, window)
    geometry = {"strides": window.strides, "starts": starts, "extents": extents, "dilations": window.dilations}
    return _biased(call, call.apply("conv_transpose", x, weight, **geometry, groups=call.attributes["group"]))


def _kept_part(call: NodeCall, x: Value, window: Window) -> tuple[Shape, Shape]:
    """Return where the result starts within the full transposed convolution, and its extents."""
    spatial = len(window.extents)
    extra = call.attributes.get("output_padding") or (0,) * spatial
    wanted = call.attributes.get("output_shape", ())[-spatial:]
    if len(extra) != spatial or len(call.attributes.get("output_shape", ())) not in (0, spatial, spatial + 2):
        raise ValueError(f"output_padding and output_shape do not fit {spatial} spatial axes")
    whole = [(x.shape[2 + a] - 1) * window.strides[a] + window.spans[a] + extra[a] for a in range(spatial)]
    pads = window.pads
    if not wanted and window.keeps_size:
        wanted = tuple(smaller(x.shape[2 + a] * window.strides[a], whole[a]) for a in range(spatial))
    if wanted:
        pads = window.shared([larger(whole[a] - wanted[a], 0) for a in range(spatial)])
    extents = wanted or tuple(whole[a] - pads[a] - pads[spatial + a] for a in range(spatial))
    message = f"its result would have the spatial shape {list(extents)}"
    call.require(message, *(extent - 1 for extent in extents))
    return pads[:spatial], extents


@converts("DeformConv")
def deformable_conv(call: NodeCall) -> Value:
    """Sample each tap at its offset position, and then apply a pointwise convolution."""
    (x, weight, offsets), window, mask = call.inputs[:3], _window(call), call.optional(4)
    spatial, taps, groups = len(window.extents), prod(window.extents), call.attributes["offset_group"]
    (images, channels), extents = x.shape[:2], offsets.shape[2:]
    message = f"offsets of shape {list(offsets.shape)} do not fit an input of shape {list(x.shape)}"
    if groups < 1 or channels % groups or offsets.shape[1:2] != (groups * taps * spatial,) or len(extents) != spatial:
        raise ValueError(message)
    call.require_equal(offsets.shape[0], images, message)
    check_table([taps, *map(most, extents), spatial])
    first = np.indices(window.extents).reshape(spatial, -1).T * window.dilations - window.pads[:spatial]
    usual = call.constant(first.reshape(taps, *(1,) * spatial, spatial), x.dtype)
    for axis, step in enumerate(np.diag(window.strides)):
        places = call.along(call.cast(positions(call, extents[axis]), x.dtype), axis, spatial + 1)
        usual = call.apply("add", usual, call.apply("multiply", places, call.constant(step, x.dtype)))
    usual = call.reshape(usual, (taps, prod(extents), spatial))
    moves = call.transpose(call.reshape(offsets, (images * groups, taps, spatial, prod(extents))), (0, 1, 3, 2))
    grid = call.slice(call.apply("add", moves, usual), {3: range(spatial)[::-1]})
    samples = call.apply(
        "grid_sample",
        call.reshape(x, (images * groups, channels // groups, *x.shape[2:])),
        call.reshape(grid, (images * groups, taps * extents[0], *extents[1:], spatial)),
        mode="linear",
        padding="zeros",
        corners=False,
        in_pixels=True,
    )
    if mask:
        samples = call.apply("multiply", samples, call.reshape(mask, (images * groups, 1, *samples.shape[2:])))
    patches = call.reshape(samples, (images, channels * taps, *extents))
    filters = call.reshape(weight, (weight.shape[0], weight.shape[1] * taps, *(1,) * spatial))
    return _biased(call, _convolve(call, patches, filters, (1,) * spatial, (0,) * 2 * spatial, (1,) * spatial), 3)
