"""Attention as one operator. What this does not cover is left to the definition that ONNX gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, sqrt
from typing import Self

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.agreement import fitted, shaped
from luthier.frontend.operators.constants import diagonals, positions
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.extents import larger, most
from luthier.ir.tensors import Shape
from luthier.ir.types import BOOL, INT64


@dataclass(frozen=True)
class Heads:
    """Queries, keys and values as [batch, heads, tokens, depth]. Every form of attention is lowered through this."""

    call: NodeCall
    query: Value
    key: Value
    value: Value
    scale: float

    @classmethod
    def of(cls, call: NodeCall, query: Value, key: Value, value: Value) -> Self:
        """Check that the three fit. As in ONNX Runtime, a scale of 0 means the default."""
        heads, shared = query.shape[1], key.shape[1]
        if shared != heads and (shared < 1 or heads % shared > 0):
            raise ValueError(f"{heads} query heads cannot share {shared} heads of keys and values")
        message = f"shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)} do not fit attention"
        key = shaped(call, call.cast(key, query.dtype), (query.shape[0], *key.shape[1:3], query.shape[3]), message)
        value = shaped(call, call.cast(value, query.dtype), (*key.shape[:3], value.shape[3]), message)
        return cls(call, query, key, value, call.attributes.get("scale") or 1 / sqrt(max(query.shape[3], 1)))

    @property
    def scores_shape(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])

    def scores(self, mask: Value | None) -> Value:
        """Return the scores before softmax, of heads that share no keys."""
        call = self.call
        scores = call.times(call.apply("matmul", self.query, self.key, transposed=True), self.scale)
        return call.apply("add", scores, mask) if mask else scores

    def attend(self, mask: Value | None, softcap: float = 0, sinks: Value | None = None, clears: bool = False) -> Value:
        """Return the mixed values. Sinks need a mask. With `clears`, a row that the mask hides altogether is zero."""
        settings = {"softcap": softcap, "clears": "hidden" * clears}
        operands = filter(None, (self.query, self.key, self.value, mask, sinks))
        used = {name: setting for name, setting in settings.items() if setting}  # records name a task by these
        return self.call.apply("attention", *operands, scale=self.scale, **used)


@converts("Attention")
def attention(call: NodeCall) -> list[Value]:
    for x, count in zip(call.inputs, ("q_num_heads", "kv_num_heads"), strict=False):
        if len(x.shape) == 4 and (written := call.attributes.get(count)):
            call.require_equal(x.shape[1], written, f"{count} is {written}, not {x.shape[1]}")
    if call.outputs > 3:
        raise Unsupported("an output of scores")
    if call.optional(6) and call.optional(4):
        raise ValueError("nonpad_kv_seqlen does not go with past_key")
    query, new_key, new_value = (
        by_head(call, x, call.attributes.get(count, 0))
        for x, count in zip(call.inputs, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=False)
    )
    key, value = appended(call, call.as_given(4), new_key), appended(call, call.as_given(5), new_value)
    heads = Heads.of(call, query, key, value)
    mask = _mask(call, heads, key.shape[2] - new_key.shape[2])
    may_hide_rows = bool(call.optional(3) or call.optional(6)) or call.attributes.get("left_window_size", -1) >= 0
    result = heads.attend(mask, call.attributes.get("softcap", 0), clears=may_hide_rows)
    return [result if len(call.inputs[0].shape) == 4 else joined_heads(call, result), key, value]


def by_head(call: NodeCall, x: Value, heads: int) -> Value:
    """Return the input as [batch, heads, tokens, depth]."""
    if len(x.shape) == 4:
        return x
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads > 0:
        raise ValueError(f"an input of shape {list(x.shape)} does not have {heads} heads")
    return call.transpose(call.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def joined_heads(call: NodeCall, x: Value) -> Value:
    """Undo `by_head`."""
    batch, heads, rows, depth = x.shape
    return call.reshape(call.transpose(x, (0, 2, 1, 3)), (batch, rows, heads * depth))


def appended(call: NodeCall, past: Value | None, new: Value) -> Value:
    """Return a cache of keys or values with the new ones after it. It keeps its type, so that it can grow in place."""
    return call.apply("concat", past, call.cast(new, past.dtype), axis=2) if past else new


def causal(call: NodeCall, queries: int, keys: int, past: int) -> Value:
    """Return whether each key comes no later than each query. The first query follows `past` keys."""
    return call.apply("less_or_equal", diagonals(call, queries, keys), call.constant(past, INT64))


def _mask(call: NodeCall, heads: Heads, past: int) -> Value | None:
    """Return the mask to add to the scores, or None if there is none."""
    mask, scores, dtype = call.optional(3), heads.scores_shape, heads.query.dtype
    shown, hidden, keys = call.constant(0, dtype), call.constant(-inf, dtype), scores[3]
    if mask is not None:
        mask = call.apply("where", mask, shown, hidden) if mask.dtype == BOOL else call.cast(mask, dtype)
        mask = call.reshape(mask, mask.shape or (1,))
        if call.opset >= 24:
            mask = call.pad(mask, (*(0,) * (2 * len(mask.shape) - 1), larger(keys - mask.shape[-1], 0)), hidden)
        mask = fitted(
            call, mask, scores, f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(scores)}"
        )
    for condition in _conditions(call, scores, past):
        mask = call.apply("where", condition, mask or shown, hidden)
    return mask


def _conditions(call: NodeCall, scores: Shape, past: int) -> Iterator[Value]:
    """Yield what must hold for a query to see a key, by their positions."""
    batch, _, queries, keys = scores
    left, right = (call.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ValueError(f"a window's size is {min(left, right)}, and must be -1 or more")
    lengths, right = call.optional(6), 0 if call.attributes["is_causal"] else right
    if lengths:
        lengths = shaped(call, lengths, (batch,), "nonpad_kv_seqlen needs one length for each sequence")
        lengths = call.reshape(lengths, (batch, 1, 1, 1))
        yield call.apply("less", positions(call, keys), lengths)

    def diagonal(distance: int) -> Value:
        """The queries are the last tokens of their sequence, or else follow the past."""
        if lengths:
            return call.apply("add", lengths, call.constant(distance - queries, INT64))
        return call.constant(past + distance, INT64)

    if right >= 0:
        yield call.apply("less_or_equal", diagonals(call, queries, keys), diagonal(min(right, most(keys + queries))))
    if left >= 0:
        yield call.apply("less_or_equal", diagonal(-min(left, most(keys + queries))), diagonals(call, queries, keys))
