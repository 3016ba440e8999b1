"""Operators that pick elements by index. An index out of range is an error, when importing or when running."""

from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.constants import diagonals, positions
from luthier.graph.nodes import Value
from luthier.ir.extents import smaller
from luthier.ir.types import INT64


def require_elements(call: NodeCall, indices: Value, extent: int, message: str) -> None:
    """Refuse indices into an empty axis. A kernel replaces a bad index with 0, which must be there to be read."""
    call.require(message, extent - smaller(indices.size, 1))


def _checked_axis(call: NodeCall) -> int:
    x, indices = call.inputs
    axis = checked_axis(call.attributes["axis"], len(x.shape))
    extent = x.shape[axis]
    require_elements(call, indices, extent, f"axis {axis} of its input is empty")
    if indices.constant is not None and indices.size:
        for index in (int(indices.constant.min()), int(indices.constant.max())):
            message = f"the index {index} is out of range for axis {axis} of the shape {list(x.shape)}"
            call.require(message, index + extent, extent - 1 - index)
    return axis


@converts("Gather")
def gather(call: NodeCall) -> Value:
    (x, indices), axis = call.inputs, _checked_axis(call)
    if indices.constant is None or indices.size != 1:
        return call.apply("gather", x, indices, axis=axis)
    index = int(indices.constant.item())
    picked = call.part(x, {axis: (index + x.shape[axis] * (index < 0), 1, 1)})
    return call.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("GatherElements")
def gather_elements(call: NodeCall) -> Value:
    return call.apply("gather_elements", *call.inputs, axis=_checked_axis(call))


@converts("GatherND")
def gather_slices(call: NodeCall) -> Value:
    (x, indices), batch = call.inputs, call.attributes.get("batch_dims", 0)
    message = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if not 0 <= batch < len(indices.shape):
        raise ValueError(message)
    indices = shaped(call, indices, (*x.shape[:batch], *indices.shape[batch:]), message)
    for extent in x.shape[batch : batch + indices.shape[-1]]:
        require_elements(call, indices, extent, "its input is empty")
    return call.apply("gather_slices", x, indices, batch=batch)


@converts("OneHot")
def one_hot(call: NodeCall) -> Value:
    indices, _, values = call.inputs
    depths = call.integers("depth", 1) or ()
    message = "it needs one positive depth, and two values"
    if len(depths) != 1:
        raise ValueError(message)
    (depth,), rank, values = depths, len(indices.shape), shaped(call, values, (2,), message)
    call.require(message, depth - 1)
    axis = checked_axis(call.attributes["axis"], rank + 1)
    wanted = call.reshape(call.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    every = call.along(positions(call, depth), axis, rank + 1)
    from_end = call.apply("subtract", every, call.constant(depth, INT64))
    hit = call.apply("or", call.apply("equal", wanted, every), call.apply("equal", wanted, from_end))
    off, on = (call.slice(values, {0: range(position, position + 1)}) for position in (0, 1))
    return call.apply("where", hit, on, off)


@converts("Trilu")
def triangle(call: NodeCall) -> Value:
    x = call.inputs[0]
    if len(x.shape) < 2:
        raise ValueError(f"its input of shape {list(x.shape)} holds no matrices")
    diagonal = call.reshape(call.optional(1) or call.constant(0, INT64), ())
    heights = diagonals(call, *x.shape[-2:])
    kept = call.apply("less_or_equal", *((diagonal, heights) if call.attributes["upper"] else (heights, diagonal)))
    return call.apply("where", kept, x, call.constant(0, x.dtype))


@converts("ReverseSequence")
def reverse_sequence(call: NodeCall) -> Value:
    (x, lengths), batch, time = call.inputs, call.attributes["batch_axis"], call.attributes["time_axis"]
    message = f"lengths of shape {list(lengths.shape)} do not fit axis {batch} of the shape {list(x.shape)}"
    if len(x.shape) < 2 or {batch, time} != {0, 1}:
        raise ValueError(message)
    lengths, rank = shaped(call, lengths, (x.shape[batch],), message), len(x.shape)
    ends = call.apply("checked", lengths, extent=x.shape[time] + 1, message="a sequence is longer than the input")
    ends, steps = call.along(ends, batch, rank), call.along(positions(call, x.shape[time]), time, rank)
    mirrored = call.apply("subtract", ends, call.apply("add", steps, call.constant(1, INT64)))
    sources = call.apply("where", call.apply("less", steps, ends), mirrored, steps)
    return call.apply("gather_elements", x, call.apply("expand", sources, shape=x.shape), axis=time)
