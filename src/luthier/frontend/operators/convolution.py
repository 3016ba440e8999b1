"""Conv and ConvTranspose. A convolution is given at least two spatial axes, which is what templates take."""

from luthier.frontend.calls import Call, converts
from luthier.frontend.operators.windows import Window
from luthier.graph.nodes import Value
from luthier.ir.tensors import Shape


def _window(call: Call) -> Window:
    x, weight = call.inputs[:2]
    if (declared := call.attributes.get("kernel_shape")) and declared != weight.shape[2:]:
        raise ValueError(f"kernel_shape is {list(declared)}, but the weights have the shape {list(weight.shape)}")
    return Window.of(call, x, weight.shape[2:])


def _convolve(call: Call, x: Value, weight: Value, strides: Shape, pads: Shape, dilations: Shape) -> Value:
    if len(strides) > 1:
        groups = call.attributes["group"]
        return call.apply("conv", x, weight, strides=strides, pads=pads, dilations=dilations, groups=groups)
    x, weight = (call.reshape(value, (*value.shape[:2], 1, value.shape[2])) for value in (x, weight))
    row = _convolve(call, x, weight, (1, *strides), (0, pads[0], 0, pads[1]), (1, *dilations))
    return call.reshape(row, (*row.shape[:2], row.shape[3]))


def _biased(call: Call, result: Value) -> Value:
    bias = call.optional(2)
    if bias is None:
        return result
    if bias.shape != result.shape[1:2]:
        raise ValueError(f"a bias of shape {list(bias.shape)} does not fit {result.shape[1]} filters")
    return call.apply("add", result, call.reshape(bias, (bias.size, *(1,) * (len(result.shape) - 2))))


@converts("Conv")
def conv(call: Call) -> Value:
    (x, weight), window = call.inputs[:2], _window(call)
    return _biased(call, _convolve(call, x, weight, window.strides, window.padding(x), window.dilations))


@converts("ConvTranspose")
def conv_transpose(call: Call) -> Value:
    (x, weight), window = call.inputs[:2], _window(call)
    starts, extents = _kept_part(call, x, window)
    geometry = {"strides": window.strides, "starts": starts, "extents": extents, "dilations": window.dilations}
    return _biased(call, call.apply("conv_transpose", x, weight, **geometry, groups=call.attributes["group"]))


def _kept_part(call: Call, x: Value, window: Window) -> tuple[Shape, Shape]:
    """Where the result starts within the whole transposed convolution, and its extents."""
    spatial = len(window.extents)
    extra = call.attributes.get("output_padding") or (0,) * spatial
    wanted = call.attributes.get("output_shape", ())[-spatial:]
    if len(extra) != spatial or len(wanted) not in (0, spatial):
        raise ValueError(f"output_padding and output_shape do not fit {spatial} spatial axes")
    whole = [(x.shape[2 + a] - 1) * window.strides[a] + window.spans[a] + extra[a] for a in range(spatial)]
    pads = window.pads
    if not wanted and window.keeps_size:
        wanted = tuple(min(x.shape[2 + a] * window.strides[a], whole[a]) for a in range(spatial))
    if wanted:
        pads = window.shared([max(whole[a] - wanted[a], 0) for a in range(spatial)])
    extents = wanted or tuple(whole[a] - pads[a] - pads[spatial + a] for a in range(spatial))
    if min(extents) < 1:
        raise ValueError(f"its result would have the spatial shape {list(extents)}")
    return pads[:spatial], extents
