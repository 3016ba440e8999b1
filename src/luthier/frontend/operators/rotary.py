"""Rotary position embedding, written as exporters spell it out, so that one pass finds every form."""

from collections.abc import Sequence

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.agreement import fitted
from luthier.frontend.operators.attention import by_head, joined_heads
from luthier.graph.nodes import Value


@converts("RotaryEmbedding")
def rotary_embedding(call: NodeCall) -> Value:
    (x, *tables), places = call.inputs[:3], call.optional(3)
    heads = by_head(call, x, call.attributes.get("num_heads", 0))
    width = call.attributes.get("rotary_embedding_dim") or heads.shape[3]
    if places:
        tables = looked_up(call, heads, places, *tables)
    if width < 2 or width % 2 or any(len(table.shape) != 3 or table.shape[2] < width // 2 for table in tables):
        raise ValueError(f"tables of shape {list(call.inputs[1].shape)} cannot rotate {width} elements of each head")
    tables = [call.part(table, {2: (0, width // 2, 1)}) for table in tables]
    result = rotated(call, heads, tables, call.attributes.get("interleaved", 0))
    return result if len(x.shape) == 4 else joined_heads(call, result)


def looked_up(call: NodeCall, x: Value, places: Value, cosines: Value, sines: Value) -> list[Value]:
    """Return each token's row of the tables. `places` is [batch, tokens], and the tables [places, pairs]."""
    batch, _, tokens, depth = x.shape
    if len(cosines.shape) != 2 or sines.shape != cosines.shape:
        raise ValueError(f"tables of shapes {list(cosines.shape)} and {list(sines.shape)} do not fit heads of {depth}")
    message = f"positions of shape {list(places.shape)} do not fit {batch} sequences of {tokens} tokens"
    places = fitted(call, places, (batch, tokens), message)
    places = call.reshape(places, (1,) * (2 - len(places.shape)) + places.shape)
    places = call.apply("checked", places, extent=cosines.shape[0], message="a position is outside the rotary tables")
    return [call.apply("gather", table, places, axis=0) for table in (cosines, sines)]


def rotated(call: NodeCall, x: Value, tables: Sequence[Value], interleaved: bool) -> Value:
    """Rotate pairs of the leading elements of each head.

    `x` is [batch, heads, tokens, depth], and the cosines and the sines are [batch, tokens, pairs].
    """
    (batch, _, tokens, depth), pairs = x.shape, tables[0].shape[2]
    message = f"tables of shapes {list(tables[0].shape)} and {list(tables[1].shape)} do not fit heads of {depth}"
    if 2 * pairs > depth:
        raise ValueError(message)

    def for_both(table: Value) -> Value:
        """Repeat each entry for the two elements of its pair."""
        table = fitted(call, table, (batch, tokens, pairs), message)
        rows = table.shape[0], 1, table.shape[1]
        one, both = ((pairs, 1), (pairs, 2)) if interleaved else ((1, pairs), (2, pairs))
        table = call.apply("expand", call.reshape(table, rows + one), shape=rows + both)
        return call.reshape(table, (*rows, 2 * pairs))

    own, (cosines, sines) = call.part(x, {3: (0, 2 * pairs, 1)}), map(for_both, tables)
    second, step = (1, 2) if interleaved else (pairs, 1)
    parts = [call.apply("negate", call.part(own, {3: (second, pairs, step)})), call.part(own, {3: (0, pairs, step)})]
    if interleaved:
        parts = [call.reshape(part, (*part.shape, 1)) for part in parts]
    turned = call.reshape(call.apply("concat", *parts, axis=4 if interleaved else 3), own.shape)
    result = call.apply("add", call.apply("multiply", own, cosines), call.apply("multiply", turned, sines))
    if 2 * pairs == depth:
        return result
    return call.apply("concat", result, call.part(x, {3: (2 * pairs, depth - 2 * pairs, 1)}), axis=3)
