"""Operators that choose elements by their values. For most, data decides how many."""

from math import prod

import numpy as np

from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.data_sizes import size_range
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.refusals import Unsupported
from luthier.graph.builder import empty
from luthier.graph.nodes import Value
from luthier.ir.extents import most, smaller
from luthier.ir.types import BOOL, INT64


def true_positions(call: NodeCall, flags: Value) -> Value:
    """Return the positions of a flat tensor's true elements. Their count is a new size."""
    if (known := call.builder.stored(flags).constant) is not None:
        return call.constant(np.flatnonzero(known), INT64)
    found = call.apply("true_positions", flags, room=flags.size)
    # Exporters repeat a NonZero for each tensor that a mask picks from. One size for all keeps their shapes alike.
    if (count := call.builder.sized(recipe := call.builder.bounds.recipe(flags))) is None:
        scalar, name = call.reshape(call.part(found, {0: (flags.size, 1, 1)}), ()), call.size_name("count")
        span = size_range(call, name, (0, most(flags.size))) or (0, most(flags.size))
        count = call.builder.sizes_by_source[recipe] = call.builder.size_from(
            scalar, name, *span, call.name, flags.size
        )
    return call.part(found, {0: (0, count, 1)})


def _coordinate(call: NodeCall, flat: Value, stride: int, extent: int) -> Value:
    return call.apply(
        "remainder", call.apply("divide", flat, call.constant(stride, INT64)), call.constant(extent, INT64)
    )


def _flags(call: NodeCall, x: Value) -> Value:
    return call.reshape(call.cast(x, BOOL), (x.size,))


@converts("NonZero")
def non_zero(call: NodeCall) -> Value:
    (x,) = call.inputs
    if not x.shape:
        raise Unsupported("a scalar")
    flat = true_positions(call, _flags(call, x))
    row = call.reshape(flat, (1, flat.size))
    rows = [_coordinate(call, row, prod(x.shape[axis + 1 :]), extent) for axis, extent in enumerate(x.shape)]
    return call.apply("concat", *rows, axis=0)


@converts("Compress")
def compress(call: NodeCall) -> Value:
    x, condition = call.inputs
    if "axis" not in call.attributes:
        x = call.reshape(x, (x.size,))
    axis = checked_axis(call.attributes.get("axis", 0), len(x.shape))
    if len(condition.shape) != 1:
        raise ValueError(f"its condition of shape {list(condition.shape)} is not flat")
    flags = call.part(_flags(call, condition), {0: (0, smaller(condition.size, x.shape[axis]), 1)})
    return call.apply("gather", x, true_positions(call, flags), axis=axis)


@converts("TopK")
def top_k(call: NodeCall) -> list[Value]:
    x, rank = call.inputs[0], len(call.inputs[0].shape)
    axis = checked_axis(call.attributes["axis"], rank)
    length = x.shape[axis]
    wanted = (call.attributes["k"],) if "k" in call.attributes else call.integers("k", 1, valid=(0, most(length)))
    if not wanted or len(wanted) != 1:
        raise ValueError("its k must be one number")
    (count,) = wanted
    message = f"k is more than there are elements, or negative: it cannot take {count} of {length} elements"
    call.require(message, count, length - count)
    last = call.transpose(x, (*range(axis), *range(axis + 1, rank), axis))
    rows = call.reshape(last, (prod(last.shape[:-1]), length))
    order = call.apply("top_positions", rows, count=count, largest=bool(call.attributes.get("largest", 1)))
    back = (*range(axis), rank - 1, *range(axis, rank - 1))
    return [
        call.transpose(call.reshape(result, (*last.shape[:-1], count)), back)
        for result in (call.apply("gather_elements", rows, order, axis=1), order)
    ]


@converts("NonMaxSuppression")
def non_maximum_suppression(call: NodeCall) -> Value:
    boxes, scores = call.inputs[:2]
    message = f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}"
    if len(scores.shape) != 3 or len(boxes.shape) != 3:
        raise ValueError(message)
    images, classes, count = scores.shape
    boxes = shaped(call, boxes, (images, count, 4), message)
    limit, threshold, floor = (
        call.reshape(value, ()) if (value := call.optional(number)) and value.size else None for number in (2, 3, 4)
    )
    room = smaller(int(min(call.builder.bounds.of(limit)[1], most(count))), count) if limit else 0
    if limit is None or most(room) <= 0 or not scores.size:
        return empty(call.name, (0, 3), INT64)
    wanted = call.apply("less", floor, scores) if floor else call.apply("equal", scores, scores)
    boxes = _corners(call, boxes) if call.attributes["center_point_box"] else boxes
    operands = boxes, scores, wanted, limit, threshold or call.constant(0, scores.dtype)
    winners = call.reshape(call.apply("suppress", *operands, most=room), (images * classes * room,))
    found = true_positions(call, call.apply("less_or_equal", call.constant(0, INT64), winners))
    column = call.reshape(found, (found.size, 1))
    owners = _coordinate(call, column, classes * room, images), _coordinate(call, column, room, classes)
    return call.apply("concat", *owners, call.apply("gather", winners, column, axis=0), axis=1)


def _corners(call: NodeCall, boxes: Value) -> Value:
    centres, sizes = (call.slice(boxes, {2: range(first, first + 2)}) for first in (0, 2))
    half = call.apply("divide", sizes, call.constant(2, boxes.dtype))
    return call.apply("concat", call.apply("subtract", centres, half), call.apply("add", centres, half), axis=2)
