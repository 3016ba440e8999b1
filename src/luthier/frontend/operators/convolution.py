"""Conv and ConvTranspose. Both become `conv` over at least two spatial axes, which is what templates take."""

from math import prod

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
    """A result's position modulo the stride is its phase. Each phase is a plain convolution with some of the taps,
    so one convolution computes all phases as channels, and they are then interleaved.
    """
    (x, weight), window = call.inputs[:2], _window(call)
    spatial, strides, groups = len(window.extents), window.strides, call.attributes["group"]
    if groups < 1 or weight.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise ValueError(f"weights of shape {list(weight.shape)} in {groups} group(s) do not fit {x.shape[1]} channels")
    by_phase = _phase_weights(call, weight, window)
    margins = tuple(taps - 1 for taps in by_phase.shape[2:])
    phases = _convolve(call, x, by_phase, (1,) * spatial, margins * 2, (1,) * spatial)

    leading, places = (x.shape[0], weight.shape[1] * groups), phases.shape[2:]
    split = call.reshape(phases, (*leading, *strides, *places))
    interleaved = call.transpose(split, (0, 1, *(axis for a in range(spatial) for axis in (2 + spatial + a, 2 + a))))
    whole = call.reshape(interleaved, (*leading, *(places[a] * strides[a] for a in range(spatial))))
    starts, extents = _kept_part(call, x, window)
    ends = [starts[a] + extents[a] - whole.shape[2 + a] for a in range(spatial)]
    return _biased(call, call.pad(whole, (0, 0, *(-start for start in starts), 0, 0, *ends)))


def _phase_weights(call: Call, weight: Value, window: Window) -> Value:
    """From [channels, filters of a group, taps...] to [filters and phases, channels of a group, taps of a phase...]."""
    spatial, groups, (channels, filters) = len(window.extents), call.attributes["group"], weight.shape[:2]

    def lengthened(value: Value, shape: Shape) -> Value:
        ends = [wanted - extent for wanted, extent in zip(shape, value.shape, strict=True)]
        return call.pad(value, (*(0,) * len(shape), *ends))

    def paired(outer: Shape, inner: Shape) -> Shape:
        return tuple(extent for pair in zip(outer, inner, strict=True) for extent in pair)

    def products(outer: Shape, inner: Shape) -> Shape:
        return tuple(map(prod, zip(outer, inner, strict=True)))

    spaced = call.reshape(weight, (channels, filters, *paired(window.extents, (1,) * spatial)))
    spaced = lengthened(spaced, (channels, filters, *paired(window.extents, window.dilations)))
    dilated = call.reshape(spaced, (channels, filters, *products(window.extents, window.dilations)))
    taps = tuple(-(-span // stride) for span, stride in zip(window.spans, window.strides, strict=True))
    whole = lengthened(dilated, (channels, filters, *products(taps, window.strides)))
    split = call.reshape(whole, (groups, channels // groups, filters, *paired(taps, window.strides)))
    ordered = call.transpose(split, (0, 2, *range(4, 4 + 2 * spatial, 2), 1, *range(3, 3 + 2 * spatial, 2)))
    merged = call.reshape(ordered, (groups * filters * prod(window.strides), channels // groups, *taps))
    return call.slice(merged, {2 + a: range(taps[a] - 1, -1, -1) for a in range(spatial)})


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
