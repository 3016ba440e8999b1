"""Rotary position embedding."""

from luthier.frontend.calls import NodeCall
from luthier.frontend.declarations import microsoft
from luthier.frontend.operators.attention import by_head, joined_heads
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.rotary import looked_up, rotated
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
    result = rotated(call, heads, looked_up(call, heads, places, cosines, sines), call.attributes["interleaved"])
    return result if len(x.shape) == 4 else joined_heads(call, result)
