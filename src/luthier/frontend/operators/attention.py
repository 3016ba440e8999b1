"""Attention as one operator. What this does not cover is left to the definition that ONNX gives."""

from dataclasses import dataclass, replace
from math import inf, sqrt
from typing import Self

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.agreement import fitted, shaped
from luthier.frontend.operators.constants import diagonals
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.extents import larger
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
        key = shaped(call, key, (query.shape[0], *key.shape[1:3], query.shape[3]), message)
        value = shaped(call, call.cast(value, query.dtype), (*key.shape[:3], value.shape[3]), message)
        return cls(call, query, key, value, call.attributes.get("scale") or 1 / sqrt(max(query.shape[3], 1)))

    @property
    def scores_shape(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])

    def scores(self, mask: Value | None, softcap: float = 0) -> Value:
        """Return the scores before softmax, of heads that share no keys."""
        call, products = self.call, self.call.apply("matmul", self.query, self.key, transposed=True)
        if softcap:
            scores = call.apply("scaled_tanh", products, alpha=softcap, beta=self.scale / softcap)
        else:
            scores = call.apply("multiply", products, call.constant(self.scale, products.dtype))
        return call.apply("add", scores, mask) if mask else scores

    def attend(self, mask: Value | None, softcap: float = 0, sinks: Value | None = None) -> Value:
        """Return the mixed values. A sink is a further score in each row, which has no value."""
        call = self.call
        if self.query.shape[1] != self.key.shape[1]:
            return self._attend_in_groups(mask, softcap, sinks)
        if not softcap and sinks is None:
            return call.apply("attention", self.query, self.key, self.value, *filter(None, [mask]), scale=self.scale)
        scores, (*rows, keys) = self.scores(mask, softcap), self.scores_shape
        if sinks is not None:
            column = call.apply("expand", sinks, shape=(*rows, 1))
            scores = call.apply("concat", scores, column, axis=3)
        weights = call.part(call.apply("softmax", scores, axis=3), {3: (0, keys, 1)})
        return call.apply("matmul", weights, self.value, transposed=False)

    def _attend_in_groups(self, mask: Value | None, softcap: float, sinks: Value | None) -> Value:
        """Make the heads that share keys into rows of one head, so that the keys are neither copied nor read again."""
        call, (batch, heads, tokens, _), groups = self.call, self.query.shape, self.key.shape[1]
        members = heads // groups

        def as_rows(x: Value) -> Value:
            outer, own, rows, width = (1,) * (4 - len(x.shape)) + x.shape
            if own == 1 and rows == 1:
                return x
            split = (1, 1) if own == 1 else (groups, members)
            x = call.transpose(call.reshape(x, (outer, *split, rows, width)), (0, 1, 3, 2, 4))
            if x.shape[2:4] != (tokens, members):
                x = call.apply("expand", x, shape=(tokens, members, width))
            return call.reshape(x, (outer, split[0], tokens * members, width))

        merged = replace(self, query=as_rows(self.query))
        result = merged.attend(mask and as_rows(mask), softcap, sinks and as_rows(sinks))
        result = call.reshape(result, (batch, groups, tokens, members, result.shape[3]))
        return call.reshape(call.transpose(result, (0, 1, 3, 2, 4)), (batch, heads, tokens, result.shape[4]))


@converts("Attention")
def attention(call: NodeCall) -> list[Value]:
    for x, count in zip(call.inputs, ("q_num_heads", "kv_num_heads"), strict=False):
        if len(x.shape) == 4 and (written := call.attributes.get(count)):
            call.builder.require_equal(call.name, x.shape[1], written, f"{count} is {written}, not {x.shape[1]}")
    if call.optional(6) or call.outputs > 3:
        raise Unsupported("lengths of keys, or an output of scores")
    if any(call.attributes.get(f"{side}_window_size", -1) != -1 for side in ("left", "right")):
        raise Unsupported("a sliding window")
    query, new_key, new_value = (
        by_head(call, x, call.attributes.get(count, 0))
        for x, count in zip(call.inputs, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=False)
    )
    key, value = appended(call, call.optional(4), new_key), appended(call, call.optional(5), new_value)
    heads = Heads.of(call, query, key, value)
    mask = _mask(call, heads, key.shape[2] - new_key.shape[2])
    result = heads.attend(mask, call.attributes.get("softcap", 0))
    if mask is not None and call.optional(3):  # a row that the mask hides altogether is zero
        best = call.apply("reduce_max", mask, axes=(len(mask.shape) - 1,), keep=True)
        hidden = call.apply("is_infinite", best, negative=True, positive=False)
        result = call.apply("where", hidden, call.constant(0, result.dtype), result)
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
    """Return a cache of keys or values with the new ones after it."""
    return call.apply("concat", past, new, axis=2) if past else new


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
    if not call.attributes["is_causal"]:
        return mask
    return call.apply("where", causal(call, scores[2], keys, past), mask or shown, hidden)
