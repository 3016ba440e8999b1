"""Operators that write elements by index. An index out of range is an error, when importing or when running."""

from math import prod

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.indexing import require_elements
from luthier.frontend.operators.spatial.windows import Window
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.tensors import Shape
from luthier.ir.types import INT64

_REDUCERS = {"none": None, "add": "add", "mean": "add", "mul": "multiply", "min": "min", "max": "max"}


def _scatter(call: NodeCall, x: Value, axes: int, rows: Value, updates: Value) -> Value:
    """Scatter the updates. `rows` holds flat positions within the first `axes` axes."""
    if (reduction := call.attributes.get("reduction", "none")) not in _REDUCERS:
        raise Unsupported(f"the reduction {quoted(reduction)}")
    if not updates.size:
        return x
    matrix = call.reshape(x, (prod(x.shape[:axes]), prod(x.shape[axes:])))
    require_elements(call, rows, matrix.shape[0], "an index is out of range, since its input is empty")
    rows, updates = call.reshape(rows, (rows.size,)), call.reshape(updates, (rows.size, matrix.shape[1]))
    result = call.apply("scatter", matrix, rows, updates, reducer=_REDUCERS[reduction])
    if reduction == "mean":
        own, more = (call.filled((height, 1), 1, x.dtype) for height in (matrix.shape[0], rows.size))
        terms = call.apply("scatter", own, rows, more, reducer="add")
        if not x.dtype.is_float:  # rounds down
            result = call.apply("subtract", result, call.apply("modulo", result, terms))
        result = call.apply("divide", result, terms)
    return call.reshape(result, x.shape)


def _offsets(call: NodeCall, indices: Value, shape: Shape, axis: int) -> Value:
    """Return each index along the axis as an offset in elements, checked to be in range."""
    within = call.apply("from_start", indices, extent=shape[axis])
    return call.apply("multiply", within, call.constant(prod(shape[axis + 1 :]), INT64))


def _misfit(indices: Value, x: Value) -> str:
    return f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"


def _updates(call: NodeCall, updates: Value, indices: Value, shape: tuple[int, ...]) -> Value:
    message = f"updates of shape {list(updates.shape)} do not fit indices of shape {list(indices.shape)}"
    return shaped(call, updates, shape, message)


def _by_rows(call: NodeCall, indices: Value, x: Value, axis: int) -> tuple[Value, int]:
    """Return the indices without the last axes along which an Expand repeats them, and how many axes are left."""
    node, axes = call.builder.producers.get(indices), len(x.shape)
    if node is None or node.operator != "expand":
        return indices, axes
    source = (1,) * (axes - len(node.inputs[0].shape)) + node.inputs[0].shape
    while axes > axis + 1 and source[axes - 1] == 1 and indices.shape[axes - 1] == x.shape[axes - 1]:
        axes -= 1
    return call.apply("expand", call.reshape(node.inputs[0], source[:axes]), shape=indices.shape[:axes]), axes


def _scatter_elements(call: NodeCall, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    rank = len(x.shape)
    others = [other for other in range(rank) if other != axis]
    if len(indices.shape) != rank:
        raise ValueError(_misfit(indices, x))
    call.require(_misfit(indices, x), *(x.shape[n] - indices.shape[n] for n in others))
    updates = _updates(call, updates, indices, indices.shape)
    indices, axes = _by_rows(call, indices, x, axis)
    flat = _offsets(call, indices, x.shape[:axes], axis)
    for other in others[: axes - 1]:
        line = [extent if number == other else 1 for number, extent in enumerate(indices.shape)]
        places, stride = positions(call, line[other]), call.constant(prod(x.shape[other + 1 : axes]), INT64)
        flat = call.apply("add", flat, call.reshape(call.apply("multiply", places, stride), line))
    return _scatter(call, x, axes, flat, updates)


@converts("Scatter", "ScatterElements")
def scatter_elements(call: NodeCall) -> Value:
    x, indices, updates = call.inputs
    return _scatter_elements(call, x, indices, updates, checked_axis(call.attributes["axis"], len(x.shape)))


@converts("ScatterND")
def scatter_slices(call: NodeCall) -> Value:
    x, indices, updates = call.inputs
    if not indices.shape or (depth := indices.shape[-1]) > len(x.shape):
        raise ValueError(_misfit(indices, x))
    updates = _updates(call, updates, indices, indices.shape[:-1] + x.shape[depth:])
    rows = call.filled(() if depth else indices.shape[:-1], 0, INT64)
    for axis in range(depth):
        part = call.slice(indices, {len(indices.shape) - 1: range(axis, axis + 1)})
        rows = call.apply("add", rows, _offsets(call, part, x.shape[:depth], axis))
    return _scatter(call, x, depth, rows, updates)


@converts("TensorScatter")
def update_cache(call: NodeCall) -> Value:
    cache, updates = call.inputs[:2]
    rank, mode = len(cache.shape), call.attributes["mode"]
    axis = checked_axis(call.attributes["axis"], rank)
    if mode not in ("linear", "circular") or axis == 0 or len(updates.shape) != rank:
        raise ValueError(f"the mode {quoted(mode)} along axis {axis} does not fit updates of {list(updates.shape)}")
    fitting = (*cache.shape[:axis], updates.shape[axis], *cache.shape[axis + 1 :])
    updates = shaped(
        call, updates, fitting, f"updates of shape {list(updates.shape)} do not fit a cache of {list(cache.shape)}"
    )
    room, count, message = cache.shape[axis], updates.shape[axis], "an update lies outside the cache"
    call.require(message, room - count)
    if not updates.size:
        return cache
    starts = call.optional(2) or call.filled(cache.shape[:1], 0, INT64)
    starts = shaped(call, starts, cache.shape[:1], "it needs one write index for each sequence")
    if mode == "circular":
        starts = call.apply("modulo", starts, call.constant(room, INT64))
    else:
        starts = call.apply("checked", starts, extent=room - count + 1, message=message)
    return call.apply("write_rows", cache, updates, starts, axis=axis, length=room, mode=mode)


@converts("MaxUnpool")
def max_unpool(call: NodeCall) -> Value:
    x, indices = call.inputs[:2]
    window, spatial = Window.of(call, x, call.attributes["kernel_shape"]), len(x.shape) - 2
    extents = (
        (x.shape[2 + a] - 1) * window.strides[a] + window.extents[a] - window.pads[a] - window.pads[spatial + a]
        for a in range(spatial)
    )
    shape = (*x.shape[:2], *extents)
    given = call.integers("output_shape", 2) or shape
    if len(given) != len(shape) or any(abs(a - b) > 0 for a, b in zip(given, shape, strict=True)):
        # ONNX counts the indices in the pooled shape, and ONNX Runtime in the given one.
        raise Unsupported("an output_shape that pooling would not have started from")
    indices = shaped(call, indices, x.shape, _misfit(indices, x))
    return _scatter(call, call.filled(shape, 0, x.dtype), len(shape), indices, x)
