"""Normalisations, with the sums and the look-ups of embeddings that come before them."""

from collections.abc import Sequence

from luthier.frontend.calls import NodeCall, checked_axis, standard, standard_outputs
from luthier.frontend.declarations import INT, Required, declares, microsoft, signature
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.microsoft.fused import biased
from luthier.frontend.operators.normalisation import root_mean_square
from luthier.frontend.operators.quantisation import dequantised_along
from luthier.graph.nodes import Value
from luthier.ir.types import FLOAT32, INT32

_SKIP_OUTPUTS = "output:F mean:S? inv_std_var:S? input_skip_bias_sum:F?"
_GROUPS = {"groups": Required(INT), "activation": Required(INT), "channels_last": 1, "epsilon": 1e-5}
_PARTS = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")


@microsoft("SkipLayerNormalization", "input:F skip:F gamma:F beta:F? bias:F?", _SKIP_OUTPUTS, epsilon=1e-12)
def skip_layer_normalisation(call: NodeCall) -> list[Value]:
    x, skip, scale = call.inputs[:3]
    total = biased(call, biased(call, x, call.optional(4)), skip)
    results = standard_outputs(call, "LayerNormalization", total, scale, call.optional(3), axis=-1, **call.attributes)
    return [*results, total] if call.outputs > 1 else [*results]


@microsoft("SkipSimplifiedLayerNormalization", "input:F skip:F gamma:F bias:F?", _SKIP_OUTPUTS, epsilon=1e-12)
def skip_simplified_normalisation(call: NodeCall) -> list[Value]:
    x, skip, scale = call.inputs[:3]
    total = biased(call, biased(call, x, call.optional(3)), skip)
    result, inverse = _simplified(call, total, scale, -1)
    return [result, call.filled(inverse.shape, 0, FLOAT32), inverse, total]


@declares(
    "",
    "SimplifiedLayerNormalization",
    signature("X:F scale:F2", "Y:F2 inv_std_var:S?", axis=-1, epsilon=1e-5, stash_type=1),
)
def simplified_normalisation(call: NodeCall) -> Sequence[Value]:
    x, scale = call.inputs
    return _simplified(call, x, scale, call.attributes["axis"])


def _simplified(call: NodeCall, x: Value, scale: Value, axis: int) -> tuple[Value, Value]:
    """Return the result of RMS normalisation, and the reciprocal of its divisor."""
    result, root = root_mean_square(call, x, scale, checked_axis(axis, len(x.shape)))
    return result, call.cast(call.apply("reciprocal", root), FLOAT32)


@microsoft("GroupNorm", "X:F gamma:F2 beta:F2", "Y:F", **_GROUPS)
@microsoft("SkipGroupNorm", "X:F gamma:F2 beta:F2 skip:F bias:F?", "Y:F S:F?", **_GROUPS)
def group_normalisation(call: NodeCall) -> list[Value]:
    (x, scale, bias), is_last = call.inputs[:3], call.attributes["channels_last"]
    if len(x.shape) != 4:
        raise ValueError(f"its input of shape {list(x.shape)} does not have four axes")
    for term in reversed(call.inputs[3:]):
        if len(term.shape) in (1, 2):  # one value for each channel, of each image or of all
            *images, channels = term.shape
            term = call.reshape(term, (*images, 1, 1, channels) if is_last else (*images, channels, 1, 1))
        x = biased(call, x, term)
    channels_first = call.transpose(x, (0, 3, 1, 2)) if is_last else x
    parameters = (call.cast(parameter, x.dtype) for parameter in (scale, bias))
    settings = {"num_groups": call.attributes["groups"], "epsilon": call.attributes["epsilon"]}
    result = standard(call, "GroupNormalization", channels_first, *parameters, opset=21, **settings)
    result = call.apply("swish", result, alpha=1.0) if call.attributes["activation"] else result
    return [call.transpose(result, (0, 2, 3, 1)) if is_last else result, x]


@microsoft(
    "EmbedLayerNormalization",
    "input_ids:I segment_ids:I? word_embedding:F position_embedding:F segment_embedding:F? gamma:F beta:F mask:I? "
    "position_ids:I?",
    "output:F mask_index:I? embedding_sum:F?",
    epsilon=1e-12,
    mask_index_type=INT,
)
def embed(call: NodeCall) -> list[Value]:
    return _embedded(call, call.operands[2:7], call.optional(8))


@microsoft(
    "QEmbedLayerNormalization",
    "input_ids:I segment_ids:I? word_embedding:Q position_embedding:Q segment_embedding:Q? gamma:Q beta:Q mask:I? "
    + " ".join(f"{part}_{role}{'?' * ('segment' in part)}" for role in ("scale:S", "zero_point:Q") for part in _PARTS),
    "output:S mask_index:I",
    epsilon=1e-12,
)
def embed_quantised(call: NodeCall) -> list[Value]:
    parts = list(zip(call.operands[2:7], call.operands[8:13], call.operands[13:], strict=True))
    if any(whole and not scale for whole, scale, _ in parts):
        raise ValueError("its segment_embedding has no scale")
    real = [whole and dequantised_along(call, whole, scale, zero) for whole, scale, zero in parts]
    return _embedded(call, real, None)[:2]


def _embedded(call: NodeCall, parts: Sequence[Value | None], places: Value | None) -> list[Value]:
    """Return the normalised sum of the embeddings, the number of tokens that the mask shows, and the sum."""
    (words, by_place, by_segment, scale, bias), tokens, segments = parts, call.inputs[0], call.optional(1)
    assert words and by_place
    if len(tokens.shape) != 2 or any(len(table.shape) != 2 for table in filter(None, parts[:3])):
        raise ValueError("its tokens and its tables of embeddings must have two axes each")
    if (segments is None) != (by_segment is None):
        raise ValueError("it needs both segment_ids and segment_embedding, or neither")
    batch, length = tokens.shape

    def rows(table: Value, numbers: Value) -> Value:
        message = f"an index is outside a table of {table.shape[0]} embeddings"
        numbers = call.apply("checked", numbers, extent=table.shape[0], message=message)
        return call.apply("gather", table, numbers, axis=0)

    if places is None:
        message = f"it has embeddings for only {by_place.shape[0]} positions"
        call.require(message, by_place.shape[0] - length)
    placed = rows(by_place, places) if places else call.apply("gather", by_place, positions(call, length), axis=0)
    total = biased(call, rows(words, tokens), placed)
    if by_segment and segments:
        total = biased(call, total, rows(by_segment, segments))
    result = standard(call, "LayerNormalization", total, scale, bias, axis=-1, epsilon=call.attributes["epsilon"])
    if (mask := call.optional(7)) is None:
        return [result, call.filled((batch,), 0, INT32), total]
    mask = shaped(call, mask, tokens.shape, f"a mask of shape {list(mask.shape)} does not fit {list(tokens.shape)}")
    shown = call.cast(call.apply("equal", mask, call.constant(1, INT32)), INT32)
    return [result, call.apply("reduce_sum", shown, axes=(1,), keep=False), total]
