"""GroupQueryAttention. Each sequence of the batch has its own length, and its new tokens go at its own end."""

import numpy as np

from luthier.frontend.calls import NodeCall
from luthier.frontend.declarations import FLOAT, INT, STRING, Required, microsoft
from luthier.frontend.operators.agreement import fitted, shaped
from luthier.frontend.operators.attention import Heads, by_head, joined_heads
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.microsoft.attention import split
from luthier.frontend.operators.microsoft.rotary import rotated
from luthier.frontend.operators.microsoft.standard import standard
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.extents import larger, most, require, smaller
from luthier.ir.types import INT64


@microsoft(
    "GroupQueryAttention",
    "query:F key:F? value:F? past_key:F? past_value:F? seqlens_k:I total_sequence_length:I cos_cache:F? sin_cache:F? "
    "position_ids:L? attention_bias:F? head_sink:F? k_scale:S? v_scale:S? q_norm_weight:F? k_norm_weight:F? "
    "query_seqlens:I?",
    "output:F present_key:F? present_value:F? output_qk:F?",
    num_heads=Required(INT),
    kv_num_heads=Required(INT),
    scale=0.0,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=FLOAT,
    k_norm_epsilon=FLOAT,
    sliding_window_cache=0,
    kv_cache_bit_width=INT,
    k_quant_type=STRING,
    v_quant_type=STRING,
)
def grouped_attention(call: NodeCall) -> list[Value]:
    _refuse_other_caches(call)
    query, key, value = _inputs_by_head(call)
    (batch, _, tokens, _), past = query.shape, call.optional(3)
    if past and len(past.shape) != 4:
        raise ValueError(f"a cache of shape {list(past.shape)} does not have four axes")
    room = past.shape[2] if past else 0
    total, ends, starts = _lengths(call, batch, tokens, room)
    places = call.apply("add", starts, positions(call, tokens))
    angles = _given_places(call, ids, tokens, total) if (ids := call.optional(9)) else places
    query, key = (_positioned(call, x, side, angles) for x, side in ((query, "q"), (key, "k")))
    # A cache that is longer than the sequence keeps its length.
    key, value = (
        _cached(call, call.optional(position), x, starts, larger(total, room)) for position, x in ((3, key), (4, value))
    )
    heads = Heads.of(call, query, *(call.part(x, {2: (0, total, 1)}) for x in (key, value)))
    mask, softcap, sinks = _mask(call, heads, places, ends), call.attributes["softcap"], call.optional(11)
    if sinks is None and call.attributes["smooth_softmax"] == 1:
        sinks = call.constant(0, query.dtype)
    result = joined_heads(call, heads.attend(mask, softcap, sinks))
    if (window := call.attributes["local_window_size"]) > 0:  # padding may be so late that its window is empty
        sees = call.apply("less", call.apply("subtract", places, ends), call.constant(window, INT64))
        result = call.apply("where", call.reshape(sees, (batch, tokens, 1)), result, call.constant(0, result.dtype))
    return [result, key, value]


def _refuse_other_caches(call: NodeCall) -> None:
    if any(call.operands[12:14]):
        raise Unsupported("a quantised cache")
    if call.attributes["sliding_window_cache"]:
        raise Unsupported("sliding_window_cache")
    if call.optional(16):
        raise Unsupported("query_seqlens")


def _inputs_by_head(call: NodeCall) -> list[Value]:
    counts = [call.attributes[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    parts = list(filter(None, call.operands[:3]))
    if len(parts) == 2 or min(counts) < 1 or any(len(part.shape) != 3 for part in parts):
        raise ValueError("it needs queries, keys and values of three axes, apart or packed, and at least one head")
    if len(parts) == 1:
        parts = split(call, parts[0], [parts[0].shape[2] // sum(counts) * count for count in counts])
    rows, message = parts[0].shape[:2], f"inputs of shapes {[list(part.shape) for part in parts]} do not go together"
    parts = [shaped(call, part, (*rows, part.shape[2]), message) for part in parts]
    return [by_head(call, part, count) for part, count in zip(parts, counts, strict=True)]


def _lengths(call: NodeCall, batch: int, tokens: int, room: int) -> tuple[int, Value, Value]:
    """Return the longest sequence's length, and as columns each one's last position and its first new one."""
    (total,) = call.integers("total_sequence_length", 6, (1, most(room + tokens))) or ()
    message = "total_sequence_length must be from the number of new tokens to that plus the cache's length"
    call.builder.note(call.name, require(message, total - tokens, room + tokens - total))
    ends = call.operands[5]
    assert ends is not None
    ends = shaped(call, call.reshape(ends, (ends.size, 1)), (batch, 1), "seqlens_k needs one length for each sequence")
    message = "seqlens_k does not fit total_sequence_length and the number of new tokens"
    ends = call.apply("checked", ends, extent=total, message=message)
    # A first prompt is padded on the right. Later, the new tokens are each sequence's last.
    is_later = call.constant(smaller(total - tokens, 1), INT64)
    starts = call.apply("multiply", call.apply("subtract", ends, call.constant(tokens - 1, INT64)), is_later)
    return total, ends, call.apply("checked", starts, extent=total, message=message)


def _given_places(call: NodeCall, ids: Value, tokens: int, total: int) -> Value:
    """In a first prompt, every sequence counts up from the first of all the positions."""
    first = call.part(ids, dict.fromkeys(range(len(ids.shape)), (0, 1, 1)))
    counted = call.apply("add", call.cast(first, INT64), positions(call, tokens))
    is_prompt = call.apply("equal", call.constant(total, INT64), call.constant(tokens, INT64))
    return call.apply("where", is_prompt, counted, call.cast(ids, INT64))


def _positioned(call: NodeCall, x: Value, side: str, places: Value) -> Value:
    """Normalise the heads of the queries ("q") or the keys ("k") and rotate them, as far as the node asks."""
    if weight := call.optional(14 if side == "q" else 15):
        epsilon = call.attributes.get(f"{side}_norm_epsilon", call.attributes["qk_norm_epsilon"])
        x = standard(call, "RMSNormalization", x, weight, axis=-1, epsilon=epsilon)
    if not call.attributes["do_rotary"]:
        return x
    cosines, sines = call.optional(7), call.optional(8)
    if cosines is None or sines is None:
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    return rotated(call, x, places, cosines, sines, call.attributes["rotary_interleaved"])


def _cached(call: NodeCall, past: Value | None, new: Value, starts: Value, length: int) -> Value:
    """Return a cache of this length: for each sequence, the past up to its start, the new rows, and then zeros."""
    if past is None:
        return call.pad(new, (0, 0, 0, 0, 0, 0, length - new.shape[2], 0))
    batch, heads, tokens, depth = new.shape
    message = f"a cache of shape {list(past.shape)} does not fit new rows of shape {list(new.shape)}"
    past = shaped(call, past, (batch, heads, past.shape[2], depth), message)
    rows = call.reshape(call.apply("subtract", positions(call, length), starts), (batch, 1, length, 1))
    zero = call.constant(0, INT64)
    nearest = call.apply("clip", rows, zero, call.constant(tokens - 1, INT64))
    placed = call.apply("gather_slices", new, call.apply("expand", nearest, shape=(batch, heads, length, 1)), batch=2)
    placed = call.apply("where", call.apply("equal", rows, nearest), placed, call.constant(0, new.dtype))
    padded = call.pad(past, (0, 0, 0, 0, 0, 0, length - past.shape[2], 0))
    return call.apply("where", call.apply("less", rows, zero), padded, placed)


def _mask(call: NodeCall, heads: Heads, places: Value, ends: Value) -> Value:
    """Return what is added to the scores: the bias, where a key is in the query's sequence and in its window."""
    scores, dtype = heads.scores_shape, heads.query.dtype
    places, ends = (call.reshape(x, (scores[0], 1, x.shape[1], 1)) for x in (places, ends))
    keys, last = positions(call, scores[3]), call.apply("minimum", places, ends) if call.attributes["causal"] else ends
    shown = call.apply("less_or_equal", keys, last)
    if (window := call.attributes["local_window_size"]) > 0:
        before = call.apply("subtract", places, call.constant(window, INT64))
        shown = call.apply("and", shown, call.apply("less", before, keys))
    if bias := call.optional(10):
        bias = fitted(call, bias, scores, f"a bias of shape {list(bias.shape)} does not fit scores of {list(scores)}")
    return call.apply("where", shown, bias or call.constant(0, dtype), call.constant(-np.inf, dtype))
