"""Rotary position embedding."""

from luthier.frontend.calls import NodeCall
from luthier.frontend.declarations import microsoft
from luthier.frontend.operators.agreement import fitted
from luthier.frontend.operators.attention import by_head, joined_heads
from luthier.frontend.operators.constants import positions
from luthier.graph.nodes import Value
from luthier.ir.types import INT64


@microsoft(
    "RotaryEmbedding",
    "input:F position_ids:L cos_cache:F sin_cache:F",
    "output:F",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    is_packed_batching=0,
    scale=1.0,  # which ONNX Runtime does not apply
)
def rotary_embedding(call: NodeCall) -> Value:
    (x, places, cosines, sines), width = call.inputs, call.attributes["rotary_embedding_dim"]
    if len(x.shape) not in (3, 4) or len(cosines.shape) != 2 or not cosines.shape[1]:
        raise ValueError(f"an input of shape {list(x.shape)} does not go with tables of shape {list(cosines.shape)}")
    if width not in (0, 2 * cosines.shape[1]):
        raise ValueError(f"rotary_embedding_dim is {width}, but its tables are for {2 * cosines.shape[1]}")
    heads = by_head(call, x, call.attributes["num_heads"] if width else x.shape[-1] // (2 * cosines.shape[1]))
    if len(places.shape) < 2:  # the first token's position
        first = call.cast(call.reshape(places, ()), INT64)
        places = call.apply("add", first, call.reshape(positions(call, heads.shape[2]), (1, heads.shape[2])))
    result = rotated(call, heads, places, cosines, sines, call.attributes["interleaved"])
    return result if len(x.shape) == 4 else joined_heads(call, result)


def rotated(call: NodeCall, x: Value, places: Value, cosines: Value, sines: Value, interleaved: bool) -> Value:
    """Rotate pairs of the leading elements of each head, by the angles of each token's place.

    `x` is [batch, heads, tokens, depth], `places` [batch, tokens], and the tables [places, pairs].
    """
    batch, heads, tokens, depth = x.shape
    if len(cosines.shape) != 2 or sines.shape != cosines.shape or 2 * cosines.shape[1] > depth:
        raise ValueError(f"tables of shapes {list(cosines.shape)} and {list(sines.shape)} do not fit heads of {depth}")
    rows, pairs = cosines.shape
    message = f"positions of shape {list(places.shape)} do not fit {batch} sequences of {tokens} tokens"
    places = fitted(call, places, (batch, tokens), message)
    places = call.apply("checked", places, extent=rows, message="a position is outside the rotary tables")
    axis, halves, angles = (4, (pairs, 2), (pairs, 1)) if interleaved else (3, (2, pairs), (1, pairs))
    cosine, sine = (
        call.reshape(call.apply("gather", table, places, axis=0), (*places.shape[:-1], 1, places.shape[-1], *angles))
        for table in (cosines, sines)
    )
    own = call.reshape(call.part(x, {3: (0, 2 * pairs, 1)}), (batch, heads, tokens, *halves))
    signs = call.along(call.constant([-1, 1], x.dtype), axis, 5)
    partner = call.apply("multiply", call.part(own, {axis: (1, 2, -1)}), signs)
    result = call.apply("add", call.apply("multiply", own, cosine), call.apply("multiply", partner, sine))
    result = call.reshape(result, (batch, heads, tokens, 2 * pairs))
    if 2 * pairs == depth:
        return result
    return call.apply("concat", result, call.part(x, {3: (2 * pairs, depth - 2 * pairs, 1)}), axis=3)
