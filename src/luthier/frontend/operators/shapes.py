"""Operators that rearrange, cut, join or pad."""

from functools import reduce
from itertools import accumulate
from math import prod

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, checked_axes, checked_axis, converts
from luthier.frontend.refusals import Refusal
from luthier.frontend.sizes.shape_arithmetic import LARGEST_SHAPE
from luthier.graph.builder import check_size
from luthier.graph.nodes import Value
from luthier.ir.extents import fewest, larger, most, range_length, smaller, varies


@converts("Reshape")
def reshape(call: NodeCall) -> Value:
    x, target = call.inputs
    written = _written_shape(call, x, target)
    copies = not call.attributes.get("allowzero")
    shape = [x.shape[a] if extent == 0 and copies and a < len(x.shape) else extent for a, extent in enumerate(written)]
    for extent, own in zip(written, x.shape, strict=False):
        if copies and varies(extent) and extent != own:
            message = f"in the shape {list(written)}, an extent of 0 would stand for that of the input {list(x.shape)}"
            call.require(message, extent - smaller(own, 1))
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = x.size // prod(extent for extent in shape if extent != -1)
    spare = prod(shape) - x.size
    if not fewest(spare) <= 0 <= most(spare) or min(map(most, shape), default=0) < 0:
        raise Refusal(
            f"its input of shape {list(x.shape)} cannot take the shape {list(written)}, "
            f"which the constant {quoted(target.name)} fixes",
            "use the input shapes that the model was exported with, or export it with those dimensions dynamic "
            "(-1 or 0 in that constant)",
        )
    return call.reshape(x, shape)


def _written_shape(call: NodeCall, x: Value, target: Value) -> list[int]:
    """Return a Reshape's list. If data decides just one entry, the count of elements bounds it, or even gives it."""
    builder, places = call.builder, range(0 if target.is_fixed else min(target.size, LARGEST_SHAPE))
    by_data = [place for place in places if builder.numbers(builder.bounds.origin(target, place)[0]) is None]
    if len(by_data) != 1 or not x.size:
        return list(call.integers("shape", 1) or ())
    others = [builder.bounds.of(target, place)[0] for place in places if place not in by_data]
    is_implied = min(others, default=1) > 0
    written = list(call.integers("shape", 1, valid=(-is_implied, most(x.size))) or ())
    if is_implied:
        (axis,), message = by_data, f"its input of shape {list(x.shape)} cannot take the shape {written}"
        given = written.pop(axis)
        written.insert(axis, -1)
        extent = x.size // -prod(written)
        misses = [abs(given + 1), abs(given - extent)]
        if not call.attributes.get("allowzero"):  # then 0 stands for the input's extent
            misses += [abs(given) + abs(own - extent) for own in x.shape[axis : axis + 1]]
        call.require(message, -reduce(smaller, misses))
    return written


@converts("Flatten")
def flatten(call: NodeCall) -> Value:
    (x,), axis = call.inputs, call.attributes["axis"]
    axis = axis if axis == len(x.shape) else checked_axis(axis, len(x.shape))
    return call.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(call: NodeCall) -> Value:
    x = call.inputs[0]
    written = call.integers("axes", 1) or [axis for axis, extent in enumerate(x.shape) if abs(extent - 1) < 1]
    axes = {checked_axis(axis, len(x.shape)) for axis in written}
    message = f"the axes {list(written)} of the shape {list(x.shape)} do not all have an extent of 1"
    for axis in axes:
        call.require_equal(x.shape[axis], 1, message)
    return call.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze")
def unsqueeze(call: NodeCall) -> Value:
    x, written = call.inputs[0], call.integers("axes", 1) or ()
    rank, extents = len(x.shape) + len(written), iter(x.shape)
    axes = checked_axes(written, rank)
    return call.reshape(x, [1 if axis in axes else next(extents) for axis in range(rank)])


@converts("Transpose")
def transpose(call: NodeCall) -> Value:
    (x,) = call.inputs
    return call.transpose(x, call.attributes.get("perm", range(len(x.shape))[::-1]))


@converts("Concat")
def concat(call: NodeCall) -> Value:
    parts = [part for part in call.inputs if part.size] or call.inputs
    axis = checked_axis(call.attributes["axis"], len(parts[0].shape))
    return parts[0] if len(parts) == 1 else call.apply("concat", *parts, axis=axis)


@converts("Split")
def split(call: NodeCall) -> list[Value]:
    x = call.inputs[0]
    axis = checked_axis(call.attributes["axis"], len(x.shape))
    extent, sizes = x.shape[axis], call.integers("split", 1, valid=(0, most(x.shape[axis])))
    if (count := call.attributes.get("num_outputs", call.outputs)) != call.outputs:
        raise ValueError(f"it has {call.outputs} outputs, and num_outputs is {count}")
    if not sizes:
        equal = -(-extent // call.outputs) if call.opset >= 18 else extent // call.outputs
        sizes = tuple(smaller(equal, larger(extent - number * equal, 0)) for number in range(call.outputs))
    message, spare = (
        f"an axis of {extent} cannot be split into {call.outputs} parts of sizes {list(sizes)}",
        extent - sum(sizes),
    )
    if len(sizes) != call.outputs:
        raise ValueError(message)
    call.require(message, spare, -spare, *sizes)
    return [call.part(x, {axis: (end - size, size, 1)}) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@converts("Slice")
def slice_(call: NodeCall) -> Value:
    x = call.inputs[0]
    named = checked_axes(call.integers("axes", 3) or (), len(x.shape))
    reach = 1 + max((most(x.shape[axis]) for axis in named or range(len(x.shape))), default=0)
    starts, ends = (call.integers(role, n, reach=reach) or () for n, role in ((1, "starts"), (2, "ends")))
    axes = named or checked_axes(range(len(starts)), len(x.shape))
    steps = call.integers("steps", 4) or (1,) * len(starts)
    given = (value.size for value in call.inputs[1:])
    if {len(ends), len(axes), len(steps), *given} != {len(starts)} or 0 in steps:
        raise ValueError("its starts, ends, axes and steps must be of one length, and no step may be 0")
    spans = zip(axes, starts, ends, steps, strict=True)
    return call.part(x, {axis: _span(x.shape[axis], start, end, step) for axis, start, end, step in spans})


def _span(extent: int, start: int, end: int, step: int) -> tuple[int, int, int]:
    """Return the first position of a slice, their count and the step."""
    # Unlike Python, ONNX moves a start that lies before the axis onto its first element, even going backwards.
    last = extent - (step < 0)
    first, beyond = _position(start, extent, 0, last), _position(end, extent, -(step < 0), last)
    return first, range_length(first, beyond, step), step


def _position(written: int, extent: int, low: int, high: int) -> int:
    if not varies(written):  # exporters write 2**63 - 1 for the end
        written = max(min(written, most(extent)), -most(extent) - 1)
    return smaller(larger(written + extent * smaller(larger(-written, 0), 1), low), high)


@converts("Expand")
def expand(call: NodeCall) -> Value:
    shape = call.integers("shape", 1) or ()
    check_size(shape)
    return call.apply("expand", call.inputs[0], shape=shape)


@converts("Tile")
def tile(call: NodeCall) -> Value:
    x, repeats = call.inputs[0], call.integers("repeats", 1) or ()
    if len(repeats) != len(x.shape):
        raise ValueError(f"the repeats {list(repeats)} do not fit an input of shape {list(x.shape)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    shape = [count * extent for count, extent in pairs]
    check_size(shape)
    spaced = call.reshape(x, [size for extent in x.shape for size in (1, extent)])
    return call.reshape(call.apply("expand", spaced, shape=tuple(size for pair in pairs for size in pair)), shape)


def _image_and_block(call: NodeCall) -> tuple[int, int, int, int, int]:
    (x,), block = call.inputs, call.attributes["blocksize"]
    if len(x.shape) != 4 or block < 1:
        raise ValueError(f"blocks of {block} do not fit an input of shape {list(x.shape)}")
    if (mode := call.attributes.get("mode", "DCR")) not in ("DCR", "CRD"):
        raise ValueError(f"the mode {quoted(mode)} is neither DCR nor CRD")
    images, channels, height, width = x.shape
    return images, channels, height, width, block


@converts("DepthToSpace")
def depth_to_space(call: NodeCall) -> Value:
    images, channels, height, width, block = _image_and_block(call)
    depth = channels // block**2
    if call.attributes.get("mode") == "CRD":
        parts, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    else:
        parts, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    moved = call.transpose(call.reshape(call.inputs[0], (images, *parts, height, width)), order)
    return call.reshape(moved, (images, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(call: NodeCall) -> Value:
    images, channels, height, width, block = _image_and_block(call)
    parts = call.reshape(call.inputs[0], (images, channels, height // block, block, width // block, block))
    moved = call.transpose(parts, (0, 1, 3, 5, 2, 4) if call.attributes.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4))
    return call.reshape(moved, (images, channels * block**2, height // block, width // block))


@converts("Pad")
def pad(call: NodeCall) -> Value:
    x, written, mode = call.inputs[0], call.integers("pads", 1) or (), call.attributes["mode"]
    rank = len(x.shape)
    axes = checked_axes(call.integers("axes", 3) or range(rank), rank)
    if len(written) != 2 * len(axes):
        raise ValueError(f"the pads {list(written)} do not fit {len(axes)} axes")
    pads = [0] * 2 * rank
    for number, axis in enumerate(axes):
        pads[axis], pads[rank + axis] = written[number], written[len(axes) + number]
    fill = call.optional(2) or call.constant(call.attributes.get("value", 0), x.dtype)
    if fill.size != 1:
        raise ValueError(f"its value has the shape {list(fill.shape)}, and must be one number")
    if mode != "constant" or (fill.constant is not None and not fill.constant.any()):
        return call.pad(x, pads, mode=mode)
    return call.pad(x, pads, call.reshape(fill, ()))
