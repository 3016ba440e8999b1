"""Operators that pick each element from somewhere else: broadcasting, padding and gathering."""

from luthier.graph.operators.broadcasting import broadcast_indices, broadcast_shape
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Expr, IndexValue, Select, cast, data_index, guarded
from luthier.ir.extents import agree_shapes, larger, most, require, smaller, varies
from luthier.ir.index import Index, Indices, greatest, least, within
from luthier.ir.tensors import Shape, Tensor, compute
from luthier.ir.types import INT64


def clamped(index: Index, last: int) -> Index:
    return least(greatest(index, 0), last)


def _from_data(value: Expr, extent: int) -> Index:
    """Return a checked index from a value. A negative one counts from the end."""
    wide = cast(value, INT64)
    message = f"an index is out of range for an axis of {extent} elements"
    return data_index(Select(wide < 0, wide + extent, wide), extent, message)


@operator("movement")
def from_start(x: Tensor, *, extent: int) -> Tensor:
    """Turn negative indices into their positive equivalents. The run fails if one is out of range."""
    return compute("position", x.shape, lambda at: IndexValue(_from_data(x[at], extent)))


@operator("movement")
def checked(x: Tensor, *, extent: int, message: str) -> Tensor:
    """Pass the input through. The run fails with the message if a value is negative or reaches the extent."""
    return compute("checked", x.shape, lambda at: IndexValue(data_index(x[at], extent, message)))


@operator("movement")
def expand(x: Tensor, *, shape: Shape) -> Tensor:
    return compute("expand", broadcast_shape(x.shape, shape), lambda at: x[broadcast_indices(x.shape, at)])


@operator("movement")
def pad(x: Tensor, fill: Tensor | None = None, *, pads: Shape, mode: str) -> Tensor:
    """`pads` lists every axis's start, then every axis's end. Mode "constant" pads with the scalar `fill`, or zero."""
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ValueError(f"the mode {mode!r} is none of constant, edge, reflect and wrap")

    added = [pads[axis] + pads[x.rank + axis] for axis in range(x.rank)]

    def folded(position: Index, extent: int) -> Index:
        if mode == "edge" or most(extent) <= 1:
            return clamped(position, extent - 1)
        if mode == "wrap":
            return position % extent
        period = larger(2 * (extent - 1), 1)
        return least(position % period, period - position % period)

    def element(at: Indices) -> Expr:
        source = [(at[axis] - pads[axis], extent) for axis, extent in enumerate(x.shape)]
        if mode != "constant":
            return x[[folded(*source[axis]) if added[axis] else at[axis] for axis in range(x.rank)]]
        inside = [condition for position, extent in source for condition in within(position, 0, extent)]
        return guarded(inside, x[[position for position, _ in source]], 0 if fill is None else fill[()])

    result = compute("pad", [extent + more for extent, more in zip(x.shape, added, strict=True)], element)
    if mode == "constant":
        return result
    filled = (extent - smaller(more, 1) for extent, more in zip(x.shape, added, strict=True) if varies(extent))
    return result.requiring(require(f"an empty axis of the shape {list(x.shape)} has no {mode} padding", *filled))


@operator("movement")
def frames(x: Tensor, *, length: int, step: int) -> Tensor:
    """Cut axis 1 into frames, which may overlap. It becomes two axes: the frame, and the position in it."""
    message = f"frames of {length} in steps of {step} do not fit a signal of {x.shape[1]} samples"
    needs = require(message, length - 1, step - 1, x.shape[1] - length)
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, *x.shape[2:])
    return compute("frames", shape, lambda at: x[at[0], at[1] * step + at[2], *at[3:]]).requiring(needs)


@operator("movement")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    end = axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return compute(
        "gather", shape, lambda at: x[*at[:axis], _from_data(indices[at[axis:end]], x.shape[axis]), *at[end:]]
    )


@operator("movement")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    message = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if indices.rank != x.rank:
        raise ValueError(message)
    needs = require(message, *(x.shape[a] - indices.shape[a] for a in range(x.rank) if a != axis))
    return compute(
        "gather_elements",
        indices.shape,
        lambda at: x[*at[:axis], _from_data(indices[at], x.shape[axis]), *at[axis + 1 :]],
    ).requiring(needs)


@operator("movement")
def gather_slices(x: Tensor, indices: Tensor, *, batch: int) -> Tensor:
    """The last axis of `indices` holds positions on the axes of `x` that follow the `batch` shared ones."""
    rows = indices.rank - 1
    message = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if not 0 <= batch <= rows or batch + indices.shape[-1] > x.rank:
        raise ValueError(message)
    agree_shapes(indices.shape[:batch], x.shape[:batch], message)
    depth = indices.shape[-1]

    def element(at: Indices) -> Expr:
        picked = [_from_data(indices[*at[:rows], part], x.shape[batch + part]) for part in range(depth)]
        return x[*at[:batch], *picked, *at[rows:]]

    return compute("gather_slices", (*indices.shape[:-1], *x.shape[batch + depth :]), element)
