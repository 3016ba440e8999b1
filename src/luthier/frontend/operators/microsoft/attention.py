"""Attention, QAttention and MultiHeadAttention, whose masks come in many forms."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from luthier.frontend.calls import NodeCall, standard
from luthier.frontend.declarations import INT, INTS, Required, microsoft
from luthier.frontend.operators.agreement import fitted, shaped
from luthier.frontend.operators.attention import Heads, appended, by_head, causal, joined_heads
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.microsoft.fused import biased
from luthier.frontend.operators.quantisation import dequantised_along
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.extents import smaller
from luthier.ir.types import BOOL, INT32, INT64

_SHARED = {"num_heads": Required(INT), "unidirectional": 0, "scale": 0.0, "mask_filter_value": -10000.0}
_PROJECTING = {**_SHARED, "do_rotary": 0, "past_present_share_buffer": 0}


@microsoft(
    "Attention",
    "input:F weights:F bias:F? mask_index:I? past:F? attention_bias:F? past_sequence_length:I?",
    "output:F present:F?",
    **_PROJECTING,
    qkv_hidden_sizes=INTS,
    rotary_embedding_dim=INT,
)
def attention(call: NodeCall) -> list[Value]:
    return _projected(call, call.inputs[0], call.inputs[1], *map(call.optional, (3, 4, 5)))


@microsoft(
    "QAttention",
    "input:Q weight:Q2 bias:F input_scale:F weight_scale:F mask_index:I? input_zero_point:Q? weight_zero_point:Q2? "
    "past:F?",
    "output:F present:F?",
    **_PROJECTING,
)
def quantised_attention(call: NodeCall) -> list[Value]:
    x, weights = (dequantised_along(call, call.inputs[n], call.inputs[3 + n], call.optional(6 + n)) for n in (0, 1))
    return _projected(call, x, weights, call.optional(5), call.optional(8), None)


def _projected(
    call: NodeCall, x: Value, weights: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    """Project the input to queries, keys and values, and attend. A cache has its keys and values in one tensor."""
    for feature in ("do_rotary", "past_present_share_buffer"):
        if call.attributes[feature]:
            raise Unsupported(feature)
    if len(x.shape) != 3 or len(weights.shape) != 2:
        raise ValueError(f"an input of shape {list(x.shape)} does not go with weights of shape {list(weights.shape)}")
    widths = call.attributes.get("qkv_hidden_sizes") or (weights.shape[1] // 3,) * 3
    if len(widths) != 3:
        raise ValueError(f"qkv_hidden_sizes is {list(widths)}, and must have three numbers")
    packed = biased(call, standard(call, "MatMul", x, weights), call.optional(2))
    query, key, value = (by_head(call, part, call.attributes["num_heads"]) for part in split(call, packed, widths))
    if past is not None:
        if past.shape[:1] != (2,):
            raise ValueError(f"a cache of shape {list(past.shape)} does not hold both keys and values")
        old = [call.reshape(call.part(past, {0: (side, 1, 1)}), past.shape[1:]) for side in (0, 1)]
        key, value = appended(call, old[0], key), appended(call, old[1], value)
    heads = Heads.of(call, query, key, value)
    result = heads.attend(_mask(call, heads, mask, bias, key.shape[2] - query.shape[2]))
    if call.outputs == 1 or key.shape != value.shape:
        return [joined_heads(call, result)]
    present = call.apply("concat", *(call.reshape(side, (1, *side.shape)) for side in (key, value)), axis=0)
    return [joined_heads(call, result), present]


def split(call: NodeCall, packed: Value, widths: Sequence[int]) -> list[Value]:
    """Cut the last axis into queries, keys and values."""
    if packed.shape[-1:] != (sum(widths),) or min(widths) < 1:
        raise ValueError(f"a tensor of shape {list(packed.shape)} cannot be cut into parts of {list(widths)}")
    spans = zip(accumulate((0, *widths)), widths, strict=False)
    return [call.part(packed, {len(packed.shape) - 1: (start, width, 1)}) for start, width in spans]


@microsoft(
    "MultiHeadAttention",
    "query:F key:F? value:F? bias:F? key_padding_mask:I? attention_bias:F? past_key:F? past_value:F? "
    "past_sequence_length:I? cache_indirection:I?",
    "output:F present_key:F? present_value:F? qk:F?",
    **_SHARED,
)
def multi_head_attention(call: NodeCall) -> list[Value]:
    if any(call.operands[8:]):
        raise Unsupported("a cache that is updated in place")
    query, new_key, new_value = _with_biases(call, _unpacked(call))
    key, value = appended(call, call.as_given(6), new_key), appended(call, call.as_given(7), new_value)
    heads = Heads.of(call, query, key, value)
    mask = _mask(call, heads, call.optional(4), call.optional(5), key.shape[2] - new_key.shape[2])
    results = [joined_heads(call, heads.attend(mask)), key, value]
    return [*results, heads.scores(mask)] if call.outputs > 3 else results


def _unpacked(call: NodeCall) -> list[Value]:
    """Return queries, keys and values by head. An input of five axes is [batch, tokens, heads, parts, depth]."""
    parts = []
    for x in filter(None, call.operands[:3]):
        if len(x.shape) == 5:
            picked = (call.part(x, {3: (number, 1, 1)}) for number in range(x.shape[3]))
            parts += [call.reshape(part, (*x.shape[:2], x.shape[2] * x.shape[4])) for part in picked]
        else:
            parts.append(x)
    if len(parts) != 3:
        raise ValueError("it needs queries, keys and values, each once")
    return [by_head(call, part, call.attributes["num_heads"]) for part in parts]


def _with_biases(call: NodeCall, parts: list[Value]) -> list[Value]:
    if (bias := call.optional(3)) is None:
        return parts
    key, biases = call.optional(1), split(call, bias, [part.shape[1] * part.shape[3] for part in parts])
    # Keys and values that come by head are an earlier run's, and have their biases already.
    count = 1 if key and len(key.shape) == 4 else 3
    rows = (call.apply("add", joined_heads(call, x), bias) for x, bias in zip(parts[:count], biases, strict=False))
    return [*(by_head(call, x, call.attributes["num_heads"]) for x in rows), *parts[count:]]


def _mask(call: NodeCall, heads: Heads, padding: Value | None, bias: Value | None, past: int) -> Value | None:
    """Return what is added to the scores, or None. Its values are finite, so a row that is all hidden has a result."""
    scores, dtype = heads.scores_shape, heads.query.dtype
    zero, mask = call.constant(0, dtype), None
    if padding is not None:
        filtered = call.constant(call.attributes["mask_filter_value"], dtype)
        mask = call.apply("where", _shown(call, padding, scores, past), zero, filtered)
    if call.attributes["unidirectional"]:
        lowest = call.constant(np.finfo(dtype.numpy).min, dtype)
        queries, keys = scores[2:]
        shown = causal(call, queries, keys, past)
        if keys != past + queries:  # ONNX Runtime hides nothing from the last query, however many keys there are
            is_last = call.apply("equal", positions(call, queries), call.constant(queries - 1, INT64))
            shown = call.apply("or", shown, call.reshape(is_last, (queries, 1)))
        mask = call.apply("where", shown, mask or zero, lowest)
    if bias is None:
        return mask
    bias = fitted(call, bias, scores, f"a bias of shape {list(bias.shape)} does not fit scores of {list(scores)}")
    return call.apply("add", mask, bias) if mask else bias


def _shown(call: NodeCall, mask: Value, scores: Sequence[int], past: int) -> Value:
    """Return whether each query sees each key, in a shape that broadcasts to the scores."""
    batch, _, queries, keys = scores
    message = f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(scores)}"
    match len(mask.shape):
        case 1:
            return call.reshape(_between_ends(call, mask, batch, keys, message), (batch, 1, 1, keys))
        case 2 if mask.shape[1] == 1:  # the same for every key, which softmax cancels
            return call.constant(True, BOOL)
        case 2:
            mask = call.reshape(shaped(call, mask, (batch, keys), message), (batch, 1, 1, keys))
        case 3:
            mask = call.reshape(shaped(call, mask, (batch, queries, keys), message), (batch, 1, queries, keys))
        case 4:  # for the longest sequence
            call.require(message, mask.shape[2] - past - queries, mask.shape[3] - keys)
            mask = fitted(call, call.part(mask, {2: (past, queries, 1), 3: (0, keys, 1)}), scores, message)
        case _:
            raise ValueError(message)
    return call.apply("less", call.constant(0, INT32), mask)


def _between_ends(call: NodeCall, mask: Value, batch: int, keys: int, message: str) -> Value:
    """The mask has each sequence's end. After those may come their starts, or else 2 * batch + 2 running totals."""
    (extent,), places = mask.shape, positions(call, keys)
    misfit = smaller(smaller(abs(extent - batch), abs(extent - 2 * batch)), abs(extent - 3 * batch - 2))
    call.require(message, -misfit)
    ends, starts = (
        call.cast(call.reshape(call.part(mask, {0: (first, batch, 1)}), (batch, 1)), INT64)
        for first in (0, extent - batch)
    )
    shown = call.apply("less", places, ends)
    if extent == batch:
        return shown
    has_starts = call.apply("equal", call.constant(extent, INT64), call.constant(2 * batch, INT64))
    starts = call.apply("where", has_starts, starts, call.constant(0, INT64))
    return call.apply("and", shown, call.apply("less_or_equal", starts, places))
