"""GroupQueryAttention's caches. `starts` and `ends` are columns of each sequence's length before and after a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.frontend.calls import NodeCall
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.constants import positions
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value
from luthier.ir.extents import larger, most
from luthier.ir.types import INT64


@dataclass(frozen=True)
class Cache:
    seen: Sequence[Value]  # the keys and values that this run attends to
    places: Value  # their positions in their sequences: [batch or 1, keys]
    present: Sequence[Value]  # the keys and values for the next run


def whole_cache(call: NodeCall, key: Value, value: Value, starts: Value, ends: Value) -> Cache:
    """Every token is kept. The cache grows to the longest sequence's length, unless it is longer already."""
    tokens, room = key.shape[2], _room(call)
    totals = call.integers("total_sequence_length", 6, (1, most(room + tokens))) or ()
    if len(totals) != 1:
        raise ValueError(f"its total_sequence_length has {len(totals)} elements, not one")
    (total,) = totals
    message = "total_sequence_length must be from the number of new tokens to that plus the cache's length"
    call.require(message, total - tokens, room + tokens - total)
    message = "seqlens_k does not fit total_sequence_length, the cache and the number of new tokens"
    # The checked end is read through the start, so that its check is not dropped as unused.
    starts = call.apply("minimum", starts, call.apply("checked", ends, extent=total + 1, message=message))
    starts = call.apply("checked", starts, extent=room + 1, message=message)
    present = _extended(call, key, value, starts, larger(total, room))
    seen = [call.part(x, {2: (0, total, 1)}) for x in present]
    return Cache(seen, call.reshape(positions(call, total), (1, total)), present)


def windowed_cache(call: NodeCall, key: Value, value: Value, starts: Value, ends: Value) -> Cache:
    """The cache keeps its length. When it is full, it drops all the rows that the next token's window leaves."""
    (batch, _, tokens, _), room, window = key.shape, _room(call), call.attributes["local_window_size"]
    if call.optional(10):
        raise Unsupported("attention_bias with sliding_window_cache")
    message = "sliding_window_cache needs a local_window_size, and a cache at least that long"
    call.require(message, window - 1, room - window)
    step = call.constant(larger(room - window + 1, 1), INT64)

    def dropped(lengths: Value) -> Value:
        excess = call.apply("subtract", lengths, call.constant(window, INT64))
        excess = call.apply("maximum", excess, call.constant(0, INT64))
        return call.apply("multiply", call.apply("divide", excess, step), step)

    first = dropped(starts)
    message = "seqlens_k does not fit the number of new tokens"
    held = call.apply("checked", call.apply("subtract", starts, first), extent=room + 1, message=message)
    seen = _extended(call, key, value, held, room + tokens)
    kept = call.apply("add", call.apply("subtract", dropped(ends), first), positions(call, room))
    present = [_rows(call, x, call.reshape(kept, (batch, 1, room, 1))) for x in seen]
    return Cache(seen, call.apply("add", first, positions(call, room + tokens)), present)


def _room(call: NodeCall) -> int:
    if (past := call.optional(3)) and len(past.shape) != 4:
        raise ValueError(f"a cache of shape {list(past.shape)} does not have four axes")
    return past.shape[2] if past else 0


def _extended(call: NodeCall, key: Value, value: Value, starts: Value, length: int) -> list[Value]:
    """Return keys and values of this length: for each sequence, the past up to its start, the new rows, and zeros."""
    starts, room = call.reshape(starts, key.shape[:1]), _room(call)

    def extended(past: Value | None, new: Value) -> Value:
        shape = (*new.shape[:2], room, new.shape[3])
        if past is None:
            past = call.filled(shape, 0, new.dtype)
        message = f"a cache of shape {list(past.shape)} does not fit new rows of shape {list(new.shape)}"
        past = shaped(call, past, shape, message)
        return call.apply("write_rows", past, call.cast(new, past.dtype), starts, axis=2, length=length, mode="last")

    # A cache of 16-bit floats keeps its type, so that state can be written in place.
    return list(map(extended, call.given[3:5], (key, value)))


def _rows(call: NodeCall, x: Value, rows: Value) -> Value:
    """Pick rows of each head, by numbers of shape [batch, 1, count, 1]. Those that do not exist are zeros."""
    nearest = call.apply("clip", rows, call.constant(0, INT64), call.constant(x.shape[2] - 1, INT64))
    picked = call.apply(
        "gather_slices", x, call.apply("expand", nearest, shape=(*x.shape[:2], *rows.shape[2:])), batch=2
    )
    return call.apply("where", call.apply("equal", rows, nearest), picked, call.constant(0, x.dtype))
