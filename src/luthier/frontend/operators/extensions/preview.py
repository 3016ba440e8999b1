"""The operators of ai.onnx.preview."""

import onnx

from luthier.frontend.calls import NodeCall, standard
from luthier.frontend.declarations import declares
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value

PREVIEW = "ai.onnx.preview"


@declares(PREVIEW, "FlexAttention", onnx.defs.get_schema("FlexAttention", 1, PREVIEW))
def flexible_attention(call: NodeCall) -> Value:
    """Plain attention is one kernel. Any other is left to the definition that ONNX gives."""
    if any(len(x.shape) != 4 for x in call.inputs):
        raise ValueError(f"its inputs of shapes {[list(x.shape) for x in call.inputs]} do not all have four axes")
    if others := sorted(call.attributes.keys() - {"scale"}):
        raise Unsupported(others[0])
    return standard(call, "Attention", *call.inputs, is_causal=0, **call.attributes)
