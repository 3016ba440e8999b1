"""Scaled dot-product attention."""

from collections.abc import Sequence
from math import inf
from typing import TypeVar

from luthier.graph.operators.broadcasting import broadcast_indices, broadcast_shape
from luthier.graph.operators.products import matmul
from luthier.graph.operators.registry import operator
from luthier.graph.operators.rotary import rotated
from luthier.ir.expressions import Compare, Expr, Select, Unary, cast, maximum
from luthier.ir.extents import varies
from luthier.ir.index import Indices
from luthier.ir.tensors import Shape, Tensor, compute, reduce
from luthier.ir.types import DType

T = TypeVar("T")

# A mask this low absorbs any score, and leaves its key no weight beside one that is not hidden.
HIDDEN = -1e37


def masked(score: Expr, mask: Expr) -> Expr:
    """Add the mask to a score. What a hidden key holds does not matter."""
    return Select(mask <= (HIDDEN if mask.dtype.bytes >= 4 else -inf), mask, score + mask)


def heads_per_key(query: Shape, key: Shape) -> int:
    """Return how many neighbouring heads of queries share a head of keys, given their shapes."""
    if not len(query) == len(key) > 2 or varies(query[-3], key[-3]) or not key[-3]:
        return 1
    return max(query[-3] // key[-3], 1)


def optional_inputs(others: Sequence[T], rotary: str) -> tuple[T | None, T | None, tuple[T, T] | None]:
    """Tell the inputs after the values apart: the mask, the sinks, and the cosines with the sines."""
    mask, sinks, *_ = (*(others[:-2] if rotary else others), None, None)
    return mask, sinks, (others[-2], others[-1]) if rotary else None


@operator("anchor")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *others: Tensor,
    scale: float,
    softcap: float = 0.0,
    clears: str = "",
    rotary: str = "",
) -> Tensor:
    """softmax(scale * query @ key^T + mask) @ value. The mask broadcasts, and keys and values may have fewer heads.

    The others are the mask and the sinks, as far as there are any, and with `rotary` tables to rotate the queries.
    Keys and values may be 16-bit floats.
    With `softcap`, a score s becomes softcap * tanh(s / softcap) before the mask is added.
    A sink is a further score in each row, which has no value. Sinks broadcast as a mask of one key would.
    `clears` gives some rows weights of zero: "nan" those that would be NaN, and "hidden" those whose keys are all at
    minus infinity. The second also ignores the values of the keys that are so for every row, which may be stale.
    A kernel may leave out any hidden key, even if its value is not finite and would spoil the result.
    """
    mask, sinks, tables = optional_inputs(others, rotary)
    query = rotated(query, *tables, rotary) if tables else query
    rows, keys, members = query.shape[:-1], key.shape[-2], heads_per_key(query.shape, key.shape)
    shapes = f"shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    key, value = (_repeated(_widened(x, query.dtype), members) for x in (key, value))
    if key.shape != (*rows[:-1], keys, query.shape[-1]) or value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"{shapes} do not fit attention")
    products = matmul(query, key, transposed=True)
    if mask is not None and broadcast_shape(mask.shape, products.shape) != products.shape:
        raise ValueError(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(products.shape)}")
    if mask is not None and clears == "hidden":
        value = _without_stale(value, mask)

    def score(at: Indices) -> Expr:
        scaled = Unary("tanh", products[at] * (scale / softcap)) * softcap if softcap else products[at] * scale
        return scaled if mask is None else masked(scaled, mask[broadcast_indices(mask.shape, at)])

    scores = compute("scores", products.shape, score)
    peak = reduce("peak", "max", rows, (keys,), lambda at, over: scores[at + over])

    def weight_of(logit: Expr, row: Indices) -> Expr:
        shift = Select(peak[row] <= -inf, logit.like(0), peak[row]) if clears == "hidden" else peak[row]
        return Unary("exp", logit - shift)

    weights = compute("weights", scores.shape, lambda at: weight_of(scores[at], at[:-1]))
    total = reduce("total", "add", rows, (keys,), lambda at, over: weights[at + over])
    # `maximum` drops a NaN that comes first. The row's other weights are then cleared by its divisor.
    finite = compute("finite", scores.shape, lambda at: maximum(weights[at], weights[at].like(0)))
    mixed = matmul(finite if clears == "nan" else weights, value, transposed=False)

    def result(at: Indices) -> Expr:
        divisor = total[at[:-1]]
        if sinks is not None:
            divisor += weight_of(sinks[broadcast_indices(sinks.shape, at)], at[:-1])
        if clears:
            is_kept = divisor > 0 if clears == "nan" else Compare("!=", divisor, divisor.like(0))
            divisor = Select(is_kept, divisor, divisor.like(inf))
        return mixed[at] / divisor

    return compute("attention", mixed.shape, result)


def _widened(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else compute("widened", x.shape, lambda at: cast(x[at], dtype))


def _repeated(x: Tensor, members: int) -> Tensor:
    if members == 1 or x.rank < 3:
        return x
    shape = (*x.shape[:-3], x.shape[-3] * members, *x.shape[-2:])
    return compute("repeated", shape, lambda at: x[*at[:-3], at[-3] // members, *at[-2:]])


def _without_stale(value: Tensor, mask: Tensor) -> Tensor:
    """Return the values, with zeros for the keys that the mask has at minus infinity for every query."""
    *outer, rows, keys = (1,) * (2 - mask.rank) + mask.shape

    def entry(at: Indices, over: Indices) -> Expr:
        return mask[broadcast_indices(mask.shape, (*at[:-1], over[0], at[-1]))]

    def fresh(at: Indices) -> Expr:
        return Select(best[broadcast_indices(best.shape, at[:-1])] <= -inf, value[at].like(0), value[at])

    best = reduce("best", "max", (*outer, keys), (rows,), entry)
    return compute("fresh", value.shape, fresh)
