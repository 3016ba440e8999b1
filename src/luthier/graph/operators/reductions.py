"""Reductions over whole axes, and the normalisations that are built on them."""

from collections.abc import Callable
from functools import partial
from math import inf, prod

from luthier.graph.operators.arithmetic import is_nan, log_one_plus
from luthier.graph.operators.broadcasting import broadcast_indices, broadcast_shape
from luthier.graph.operators.quantised import summand
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Binary, Compare, Expr, IndexValue, Select, Unary, cast, guarded
from luthier.ir.extents import larger
from luthier.ir.index import Indices, within
from luthier.ir.tensors import Reducer, Shape, Tensor, compute, identity, reduce
from luthier.ir.types import INT64, UINT64


def _without(at: Indices, axes: Shape) -> Indices:
    return tuple(index for axis, index in enumerate(at) if axis not in axes)


def _over(
    name: str, reducer: Reducer, shape: Shape, axes: Shape, element: Callable[[Indices], Expr], keep: bool = False
) -> Tensor:
    """Combine the elements of a tensor of this shape along the axes, which `keep` leaves with an extent of 1."""

    def term(at: Indices, over: Indices) -> Expr:
        others = iter(_without(at, axes) if keep else at)
        return element(tuple(over[axes.index(axis)] if axis in axes else next(others) for axis in range(len(shape))))

    result = [1 if axis in axes else extent for axis, extent in enumerate(shape) if keep or axis not in axes]
    return reduce(name, reducer, result, [shape[axis] for axis in axes], term)


def _plain(name: str, reducer: Reducer, x: Tensor, *, axes: Shape, keep: bool) -> Tensor:
    return _over(name, reducer, x.shape, axes, lambda at: x[at], keep)


reduce_sum = operator("reduction", "reduce_sum")(partial(_plain, "sum", "add"))
reduce_product = operator("reduction", "reduce_product")(partial(_plain, "product", "multiply"))
reduce_max = operator("reduction", "reduce_max")(partial(_plain, "max", "max"))
reduce_min = operator("reduction", "reduce_min")(partial(_plain, "min", "min"))


@operator("reduction")
def reduce_mean(x: Tensor, *, axes: Shape, keep: bool) -> Tensor:
    count = prod(x.shape[axis] for axis in axes)
    if not summand(x[(0,) * x.rank]).dtype.is_float:
        return _integer_mean(x, axes, keep, larger(count, 1))
    total = _over("sum", "add", x.shape, axes, lambda at: summand(x[at]), keep)
    return compute("mean", total.shape, lambda at: total[at] / count)


def _integer_mean(x: Tensor, axes: Shape, keep: bool, count: int) -> Tensor:
    """Return the exact mean, rounded towards zero. No sum can wrap, since a tensor has fewer than 2^31 elements."""
    if x.dtype.bytes < 8:
        wide = INT64 if x.dtype.kind == "int" else UINT64
        total = _over("sum", "add", x.shape, axes, lambda at: cast(x[at], wide), keep)
        return compute("mean", total.shape, lambda at: cast(total[at] / count, x.dtype))

    def remainder(value: Expr) -> Expr:
        return Binary("remainder", value, value.like(count))

    quotients = _over("quotients", "add", x.shape, axes, lambda at: x[at] / count, keep)
    remainders = _over("remainders", "add", x.shape, axes, lambda at: remainder(x[at]), keep)

    def mean(at: Indices) -> Expr:
        whole, rest = quotients[at] + remainders[at] / count, remainder(remainders[at])
        # A rest of the other sign puts the mean between `whole` and zero.
        down, up = Binary("and", whole > 0, rest < 0), Binary("and", whole < 0, rest > 0)
        return whole - cast(down, x.dtype) + cast(up, x.dtype)

    return compute("mean", quotients.shape, mean)


@operator("reduction")
def log_sum_exp(x: Tensor, *, axes: Shape, keep: bool) -> Tensor:
    peak = reduce_max(x, axes=axes, keep=False)
    offset = compute("offset", peak.shape, lambda at: Select(Unary("abs", peak[at]) < inf, peak[at], peak[at].like(0)))
    total = _over("total", "add", x.shape, axes, lambda at: Unary("exp", x[at] - offset[_without(at, axes)]), keep)
    dropped = axes if keep else ()
    return compute("log_sum_exp", total.shape, lambda at: Unary("log", total[at]) + offset[_without(at, dropped)])


@operator("reduction")
def position_of_extreme(x: Tensor, *, axis: int, keep: bool, largest: bool, last: bool) -> Tensor:
    """The first or the last position of the largest or the smallest element.

    As in ONNX Runtime, a NaN wins if it is the first element, and otherwise never.
    """
    reducer: Reducer = "max" if largest else "min"

    def contender(at: Indices) -> Expr:
        return Binary(reducer, x[at], identity(reducer, x.dtype)) if x.dtype.is_float else x[at]  # never NaN

    extreme = _over(reducer, reducer, x.shape, (axis,), contender)

    def candidate(at: Indices) -> Expr:
        wins, position = Compare("==", x[at], extreme[_without(at, (axis,))]), IndexValue(at[axis])
        found = Select(wins, position, position.like(0 if last else x.shape[axis] - 1))
        if not x.dtype.is_float:
            return found
        return Select(is_nan(x[*at[:axis], 0, *at[axis + 1 :]]), position.like(0), found)

    return _over("position", "max" if last else "min", x.shape, (axis,), candidate, keep)


def _softmax_stages(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    peak = _over("peak", "max", x.shape, (axis,), lambda at: x[at])
    weights = compute("weights", x.shape, lambda at: Unary("exp", x[at] - peak[_without(at, (axis,))]))
    return peak, weights, _over("total", "add", x.shape, (axis,), lambda at: weights[at])


@operator("reduction")
def softmax(x: Tensor, *, axis: int) -> Tensor:
    _, weights, total = _softmax_stages(x, axis)
    return compute("softmax", x.shape, lambda at: weights[at] / total[_without(at, (axis,))])


@operator("reduction")
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """log(softmax(x)). The largest elements are summed separately, or they would round the others away."""
    peak, weights, _ = _softmax_stages(x, axis)

    def total(are_largest: bool) -> Tensor:
        def term(at: Indices) -> Expr:
            sides = (weights[at], weights[at].like(0))
            return Select(x[at] < peak[_without(at, (axis,))], sides[are_largest], sides[not are_largest])

        return _over("largest" if are_largest else "rest", "add", x.shape, (axis,), term)

    largest, rest = total(True), total(False)
    logarithm = compute("logarithm", peak.shape, lambda at: log_one_plus(largest[at] - 1 + rest[at]))
    return compute(
        "log_softmax", x.shape, lambda at: x[at] - peak[_without(at, (axis,))] - logarithm[_without(at, (axis,))]
    )


@operator("reduction")
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    centres: bool = True,
) -> Tensor:
    """Normalisation over the axes from `axis` on. The scale and the bias broadcast to the input.

    Unless it `centres`, the mean stays in, which is RMS normalisation.
    """
    for parameter in (scale, bias):
        if parameter is not None and broadcast_shape(x.shape, parameter.shape) != x.shape:
            raise ValueError(f"a scale or bias of shape {list(parameter.shape)} does not fit {list(x.shape)}")
    axes, count = tuple(range(axis, x.rank)), prod(x.shape[axis:])
    mean = reduce_mean(x, axes=axes, keep=False)

    def centred(at: Indices) -> Expr:
        return x[at] - mean[at[:axis]] if centres else x[at]

    def square(at: Indices) -> Expr:
        deviation = centred(at)
        return deviation * deviation

    squares = _over("squares", "add", x.shape, axes, square)
    factor = compute("factor", mean.shape, lambda at: 1 / Unary("sqrt", squares[at] / count + epsilon))

    return compute("layer_norm", x.shape, lambda at: _affine(centred(at) * factor[at[:axis]], scale, bias, at))


def _affine(value: Expr, scale: Tensor | None, bias: Tensor | None, at: Indices) -> Expr:
    if scale is not None:
        value = value * scale[broadcast_indices(scale.shape, at)]
    return value if bias is None else value + bias[broadcast_indices(bias.shape, at)]


@operator("reduction")
def group_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, groups: int, epsilon: float
) -> Tensor:
    """Normalisation over the pixels of each group of channels. The scale and the bias broadcast to the input."""
    members = x.shape[1] // groups
    shape, extents = (x.shape[0], groups), (members, *x.shape[2:])

    def member(at: Indices, over: Indices) -> Expr:
        return x[at[0], at[1] * members + over[0], *over[1:]]

    def square(at: Indices, over: Indices) -> Expr:
        deviation = member(at, over) - mean[at]
        return deviation * deviation

    total = reduce("sum", "add", shape, extents, member)
    mean = compute("mean", shape, lambda at: total[at] / prod(extents))
    squares = reduce("squares", "add", shape, extents, square)
    factor = compute("factor", shape, lambda at: 1 / Unary("sqrt", squares[at] / prod(extents) + epsilon))

    def element(at: Indices) -> Expr:
        group = (at[0], at[1] // members)
        return _affine((x[at] - mean[group]) * factor[group], scale, bias, at)

    return compute("group_norm", x.shape, element)


@operator("reduction")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if x.rank < 2 or size < 1:
        raise ValueError(f"a window of {size} channels does not fit an input of shape {list(x.shape)}")

    def square(at: Indices, over: Indices) -> Expr:
        channel = at[1] + over[0] - (size - 1) // 2
        value = x[at[0], channel, *at[2:]]
        return guarded(within(channel, 0, x.shape[1]), value * value, identity("add", x.dtype))

    squares = reduce("squares", "add", x.shape, (size,), square)

    def element(at: Indices) -> Expr:
        base = squares[at] * (alpha / size) + bias
        # A general power takes three times the work of one whose base is positive.
        if min(alpha, beta, bias) > 0:
            return x[at] * Unary("exp", Unary("log", base) * -beta)
        return x[at] * Binary("power", base, base.like(-beta))

    return compute("local_response_norm", x.shape, element)
