"""Turns a transposed convolution into an ordinary one, which has templates and an integer form.

With a stride of s, the results at every s-th position use every s-th tap. So each of these s phases is an ordinary
convolution, all of them are one with s times the filters, and `interleave` puts its results in order.
"""

from functools import partial
from itertools import chain
from math import prod

from luthier.graph.nodes import Node, Value
from luthier.graph.operators.broadcasting import is_along_axis
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import larger, smaller, varies
from luthier.ir.tensors import Shape


def split_phases(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "conv_transpose" or node.attributes["groups"] != 1 or len(node.output.shape) > 5:
        return None
    (x, weight), apply = node.inputs, partial(graph.apply, name=node.name)
    row = (1,) * (4 - len(x.shape))  # a 1-D convolution runs over a single row
    strides, dilations, extents = ((*row, *node.attributes[key]) for key in ("strides", "dilations", "extents"))
    starts, sources, window = (*(0,) * len(row), *node.attributes["starts"]), row + x.shape[2:], row + weight.shape[2:]
    if varies(*weight.shape) or any(1 not in pair for pair in zip(strides, dilations, strict=True)):
        return None
    # Phases with fewer taps are filled up with zeros. Among floats, those would turn an infinity into NaN.
    is_ragged = any(taps % stride for taps, stride in zip(window, strides, strict=True))
    drops_zeros = is_ragged and not all(graph.producer(value, "dequantise") for value in node.inputs)
    # Dropping them costs a second convolution, which pays if there are too few filters to fill vectors otherwise.
    if drops_zeros and not weight.shape[1] < prod(strides) == strides[-1] < window[-1]:
        return None
    if (filters := _phase_filters(graph, node, window, strides)) is None:
        return None
    before, after, kept = [], [], []
    for axis, stride in enumerate(strides):
        reach = (filters.shape[2 + axis] - 1) * dilations[axis]
        skipped = smaller(starts[axis] // stride, reach - (drops_zeros and stride > 1))
        before.append(reach - skipped)
        after.append(larger((starts[axis] + extents[axis] - 1) // stride + 1 - sources[axis], 0))
        kept.append(starts[axis] - skipped * stride)
    x = _reshaped(graph, x, (*x.shape[:2], *sources))

    def convolved(first: int, end: int, zeros: int) -> Value:
        """Convolve with a run of the filters, less so many taps at the start of each row."""
        own, rank = filters, len(filters.shape)
        if (shape := (end - first, *own.shape[1:-1], own.shape[-1] - zeros)) != own.shape:
            own = graph.crop(own, shape, (first, *(0,) * (rank - 2), zeros), name=node.name)
        pads = (*before[:-1], before[-1] - zeros, *after)
        return apply("conv", x, own, strides=(1,) * len(strides), pads=pads, dilations=dilations, groups=1)

    if drops_zeros:
        longer = window[-1] % strides[-1] * weight.shape[1]
        phases = apply("concat", convolved(0, longer, 0), convolved(longer, filters.shape[0], 1), axis=1)
    else:
        phases = convolved(0, filters.shape[0], 0)
    result = apply("interleave", phases, strides=strides, starts=tuple(kept), extents=extents)
    return _reshaped(graph, result, node.output.shape)


def _phase_filters(graph: Rewriter, node: Node, window: Shape, strides: Shape) -> Value | None:
    """Return the weights of the ordinary convolution. Quantised ones stay so."""
    (x, weight), apply = node.inputs, partial(graph.apply, name=node.name)
    (channels, filters), taps = weight.shape[:2], [-(-k // stride) for k, stride in zip(window, strides, strict=True)]
    quantised = graph.producer(weight, "dequantise")
    stored, *parameters = quantised.inputs if quantised else (weight,)
    if stored.shape != weight.shape or not all(is_along_axis(value.shape, 1 - len(x.shape)) for value in parameters):
        return None
    stored = apply("reshape", stored, shape=(channels, filters, *window))
    for axis, stride in enumerate(strides, 2):
        if missing := -stored.shape[axis] % stride:
            shape = (*stored.shape[:axis], missing, *stored.shape[axis + 1 :])
            if parameters:
                zero = apply("reshape", parameters[0], shape=(parameters[0].size, *(1,) * len(strides)))
                filling = apply("expand", apply("cast", zero, to=stored.dtype.name), shape=shape)
            else:  # it will be dropped, and a part of the weights has whatever type they are stored in
                filling = graph.crop(stored, shape, name=node.name)
            stored = apply("concat", stored, filling, axis=axis)
    split = apply("reshape", stored, shape=(channels, filters, *chain(*zip(taps, strides, strict=True))))
    order = (*range(3, len(split.shape), 2), 1, 0, *range(2, len(split.shape), 2))
    shape = (prod(strides) * filters, channels, *taps)
    stored = apply("reshape", apply("transpose", split, order=order), shape=shape)
    lasts = (count - 1 for count in taps)
    stored = apply("slice", stored, starts=(0, 0, *lasts), steps=(1, 1, *(-1,) * len(taps)), shape=shape)
    if not quantised:
        return stored
    tiled = (_for_each_phase(graph, value, prod(strides), len(shape)) for value in parameters)
    return graph.unfolded("dequantise", stored, *tiled, name=quantised.name)


def interleave_last(graph: Rewriter, node: Node) -> Value | None:
    """Move element-wise work with a constant for each channel before `interleave`, where the convolution takes it."""
    data = [value for value in node.inputs if value.constant is None]
    if node.kind != "elementwise" or node.operator == "dequantise" or len(data) != 1:
        return None
    (x,), rank = data, len(node.output.shape)
    lowering = graph.private_producer(x, "reshape")
    is_row = lowering and rank == 3 == len(x.shape) and lowering.inputs[0].shape == (*x.shape[:2], 1, x.shape[2])
    view = graph.private_producer(lowering.inputs[0] if lowering and is_row else x, "interleave")
    if view is None or x.shape != node.output.shape:
        return None
    if not all(value is x or is_along_axis(value.shape, 1 - rank) for value in node.inputs):
        return None
    phases, axes = prod(view.attributes["strides"]), len(view.output.shape) - 1
    inputs = (view.inputs[0] if value is x else _for_each_phase(graph, value, phases, axes) for value in node.inputs)
    return _reshaped(graph, graph.reapply(view, graph.reapply(node, *inputs)), x.shape)


def _for_each_phase(graph: Rewriter, value: Value, phases: int, rank: int) -> Value:
    """Repeat a value for each filter, along the first of `rank` axes."""
    if value.size == 1:
        return _reshaped(graph, value, ())
    repeated = graph.apply("expand", _reshaped(graph, value, (value.size,)), shape=(phases, value.size))
    return _reshaped(graph, repeated, (repeated.size, *(1,) * (rank - 1)))


def _reshaped(graph: Rewriter, value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else graph.apply("reshape", value, name=value.name, shape=shape)
