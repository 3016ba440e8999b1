"""GroupQueryAttention. Each sequence of the batch has its own length, and its new tokens go at its own end."""

from math import inf

from luthier.frontend.calls import NodeCall, standard
from luthier.frontend.declarations import FLOAT, INT, STRING, Required, microsoft
from luthier.frontend.operators.agreement import fitted, shaped
from luthier.frontend.operators.attention import Heads, by_head, joined_heads
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.microsoft.attention import split
from luthier.frontend.operators.microsoft.caches import whole_cache, windowed_cache
from luthier.frontend.operators.rotary import looked_up, rotated
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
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
    if any(call.operands[12:14]):
        raise Unsupported("a quantised cache")
    query, key, value = _inputs_by_head(call)
    batch, _, tokens, _ = query.shape
    starts, ends = _spans(call, batch, tokens)
    places = call.apply("add", starts, positions(call, tokens))
    angles = _given_places(call, ids, tokens) if (ids := call.optional(9)) else places
    query, key = (_positioned(call, x, side, angles) for x, side in ((query, "q"), (key, "k")))
    cache = (windowed_cache if call.attributes["sliding_window_cache"] else whole_cache)(call, key, value, starts, ends)
    heads, sinks = Heads.of(call, query, *cache.seen), call.optional(11)
    if sinks is not None:
        sinks = call.along(shaped(call, sinks, query.shape[1:2], "head_sink needs one number for each head"), 1, 4)
    elif call.attributes["smooth_softmax"] == 1:
        sinks = call.constant(0, query.dtype)
    mask = _mask(call, heads, places, cache.places, ends)
    # Padding may be so late that its window is empty.
    return [joined_heads(call, heads.attend(mask, call.attributes["softcap"], sinks, clears=True)), *cache.present]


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


def _spans(call: NodeCall, batch: int, tokens: int) -> tuple[Value, Value]:
    """Return each sequence's length before this run and after it, as columns. New tokens are padded on the right."""

    def column(position: int) -> Value | None:
        x, message = call.optional(position), "it needs one length for each sequence"
        return x and call.cast(shaped(call, call.reshape(x, (x.size, 1)), (batch, 1), message), INT64)

    last = column(5)
    assert last is not None
    ends = call.apply("add", last, call.constant(1, INT64))
    added = column(16) or call.apply("minimum", ends, call.constant(tokens, INT64))
    return call.apply("subtract", ends, added), ends


def _given_places(call: NodeCall, ids: Value, tokens: int) -> Value:
    """In a first prompt, every sequence counts up from the first of all the positions."""
    ids, total = call.cast(ids, INT64), call.operands[6]
    if total is None or call.optional(16):
        return ids
    counted = call.apply(
        "add", call.part(ids, dict.fromkeys(range(len(ids.shape)), (0, 1, 1))), positions(call, tokens)
    )
    is_prompt = call.apply("equal", call.reshape(total, ()), call.constant(tokens, total.dtype))
    return call.apply("where", is_prompt, counted, ids)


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
    return rotated(call, x, looked_up(call, x, places, cosines, sines), call.attributes["rotary_interleaved"])


def _mask(call: NodeCall, heads: Heads, queries: Value, keys: Value, ends: Value) -> Value:
    """Return the bias or zero where a key is in the query's sequence and window, given the positions of both."""
    scores, dtype = heads.scores_shape, heads.query.dtype
    queries, ends = (call.reshape(x, (scores[0], 1, x.shape[1], 1)) for x in (queries, ends))
    keys = call.reshape(keys, (keys.shape[0], 1, 1, scores[3]))
    shown = call.apply("less", keys, ends)
    if call.attributes["causal"]:
        shown = call.apply("and", shown, call.apply("less_or_equal", keys, queries))
    if (window := call.attributes["local_window_size"]) > 0:
        before = call.apply("subtract", queries, call.constant(window, INT64))
        shown = call.apply("and", shown, call.apply("less", before, keys))
    if bias := call.optional(10):
        bias = fitted(call, bias, scores, f"a bias of shape {list(bias.shape)} does not fit scores of {list(scores)}")
    return call.apply("where", shown, bias or call.constant(0, dtype), call.constant(-inf, dtype))
