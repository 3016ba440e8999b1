"""Makes the shapes of a node's inputs agree where they are written differently, and has each run check that they do."""

from collections.abc import Sequence

from luthier.frontend.calls import NodeCall
from luthier.graph.nodes import Value
from luthier.ir.extents import smaller
from luthier.ir.types import BOOL


def shaped(call: NodeCall, value: Value, shape: Sequence[int], message: str) -> Value:
    """Return the value with this shape. A run in which it has another fails with the message."""
    if len(value.shape) != len(shape):
        raise ValueError(message)
    for own, wanted in zip(value.shape, shape, strict=True):
        call.require_equal(own, wanted, message)
    return call.part(value, {axis: (0, extent, 1) for axis, extent in enumerate(shape)})


def fitted(call: NodeCall, value: Value, shape: Sequence[int], message: str) -> Value:
    """Return the value with each extent either 1 or this shape's. A run in which it does not broadcast to it fails."""
    if len(value.shape) > len(shape):
        raise ValueError(message)
    aligned = shape[len(shape) - len(value.shape) :]
    misfits = (smaller(abs(own - 1), abs(own - extent)) for own, extent in zip(value.shape, aligned, strict=True))
    call.require(message, *(-misfit for misfit in misfits))
    return stretched(call, value, aligned)


def common_extent(call: NodeCall, first: int, second: int) -> int:
    """Return the extent that two broadcast to. A run in which they do not broadcast fails."""
    return call.apply("expand", call.filled((first,), 0, BOOL), shape=(second,)).shape[0]


def stretched(call: NodeCall, value: Value, shape: Sequence[int]) -> Value:
    """Broadcast the axes that have this shape's extent in some runs and 1 in the others. Those of 1 stay."""
    for axis, (own, extent) in enumerate(zip(value.shape, shape, strict=True)):
        if own not in (1, extent):
            value = call.apply("stretch", value, axis=axis, extent=extent)
    return value
