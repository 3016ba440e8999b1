"""Operators that only place elements. Where layouts allow, the memory plan makes them free."""

from math import prod

from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Expr, guarded
from luthier.ir.extents import agree_shapes, require
from luthier.ir.index import Indices, flatten, unflatten
from luthier.ir.tensors import Shape, Tensor, compute


@operator("view")
def copy(x: Tensor) -> Tensor:
    return compute("copy", x.shape, lambda at: x[at])


@operator("view")
def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    message, spare = (
        f"{x.size} elements of shape {list(x.shape)} cannot take the shape {list(shape)}",
        x.size - prod(shape),
    )
    needs = require(message, spare, -spare, *shape)

    def element(at: Indices) -> Expr:
        if not differ_by_unit_axes(x.shape, shape):
            return x[unflatten(flatten(at, shape), x.shape)]
        # Index algebra cannot always cancel the divisions, if extents vary.
        kept = (index for index, extent in zip(at, shape, strict=True) if extent != 1)
        return x[[0 if extent == 1 else next(kept) for extent in x.shape]]

    return compute("reshape", shape, element).requiring(needs)


def differ_by_unit_axes(first: Shape, second: Shape) -> bool:
    """Whether a reshape between the two only adds or drops axes of extent 1."""
    return [extent for extent in first if extent != 1] == [extent for extent in second if extent != 1]


def with_entry(numbers: Shape, axis: int, number: int) -> Shape:
    return (*numbers[:axis], number, *numbers[axis + 1 :])


def same_axis(shape: Shape, axis: int, reshaped: Shape) -> int | None:
    """Return the axis of `reshaped` that corresponds to this one, or None if the reshape splits or merges it."""
    form = (prod(shape[:axis]), shape[axis])
    return next((other for other, extent in enumerate(reshaped) if (prod(reshaped[:other]), extent) == form), None)


@operator("view")
def transpose(x: Tensor, *, order: Shape) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{list(order)} is not an order of {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    return compute("transpose", shape, lambda at: x[[at[order.index(axis)] for axis in range(x.rank)]])


@operator("view", "slice")
def slice_(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    """A strided slice. Each attribute has an entry for every axis, and must stay within the input."""
    return compute("slice", shape, lambda at: x[[at[axis] * steps[axis] + starts[axis] for axis in range(x.rank)]])


@operator("view")
def interleave(x: Tensor, *, strides: Shape, starts: Shape, extents: Shape) -> Tensor:
    """Spreads each pixel's groups of channels over `strides` pixels, and keeps `extents` of those from `starts`."""
    channels = x.shape[1] // prod(strides)

    def element(at: Indices) -> Expr:
        places = [(index + start, step) for index, start, step in zip(at[2:], starts, strides, strict=True)]
        pixel, phase = [place // step for place, step in places], [place % step for place, step in places]
        return x[at[0], flatten(phase, strides) * channels + at[1], *pixel]

    return compute("interleave", (x.shape[0], channels, *extents), element)


@operator("concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    message = f"shapes {[list(part.shape) for part in parts]} cannot be joined along axis {axis}"
    if len({(part.rank, part.dtype) for part in parts}) != 1:
        raise ValueError(message)
    first, *others = (part.shape[:axis] + part.shape[axis + 1 :] for part in parts)
    for other in others:
        agree_shapes(first, other, message)

    def pick(among: tuple[Tensor, ...], start: int, at: Indices) -> Expr:
        if len(among) == 1:
            return among[0][*at[:axis], at[axis] - start, *at[axis + 1 :]]
        half = len(among) // 2
        middle = start + sum(part.shape[axis] for part in among[:half])
        return guarded([at[axis] - middle], pick(among[half:], middle, at), pick(among[:half], start, at))

    shape = with_entry(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return compute("concat", shape, lambda at: pick(parts, 0, at))
