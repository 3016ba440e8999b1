"""Brings a node of an opset below 7 up to it, with onnx's converter.

That goes node by node, since the converter needs shapes, and cannot infer them past open dimensions or old operators.
"""

import onnx
import onnx.version_converter
from onnx import helper
from onnx.defs import OpSchema

from luthier.frontend.calls import NodeCall, checked_axis
from luthier.frontend.refusals import Refusal
from luthier.frontend.wording import plain
from luthier.graph.nodes import Value
from luthier.ir.extents import most

OLDEST_CONVERTED = 7  # the oldest opset whose operators have converters here


def is_outdated(schema: OpSchema) -> bool:
    if schema.since_version >= OLDEST_CONVERTED:
        return False
    return schema.since_version < onnx.defs.get_schema(schema.name, OLDEST_CONVERTED).since_version


def _aligned(call: NodeCall, x: Value, other: Value) -> Value:
    """Add the axes that make the second input broadcast from its `axis`, or a slope by channel.

    The converter would align both with the last axis.
    """
    axis = call.attributes.get("axis") if call.attributes.get("broadcast") else None
    if call.operator == "PRelu" and len(other.shape) == 1 < len(x.shape):
        axis = 1
    if axis is None or other.size == 1:
        return other
    if (after := len(x.shape) - checked_axis(axis, len(x.shape)) - len(other.shape)) < 0:
        raise ValueError(f"the shape {list(other.shape)} does not fit {list(x.shape)} from axis {axis} on")
    return call.reshape(other, (*other.shape, *(1,) * after))


def upgraded(node: onnx.NodeProto, call: NodeCall) -> tuple[onnx.GraphProto, dict[str, Value]]:
    """Return a graph that does what the node does, and the values of its inputs."""
    values = {f"input{number}": value for number, value in enumerate(call.operands) if value}
    dropped = {"consumed_inputs", "output_sequence"}
    if node.op_type == "PRelu" or (call.attributes.get("broadcast") is not None and node.op_type != "Gemm"):
        values["input1"] = _aligned(call, *call.inputs)
        dropped |= {"axis", "broadcast"}
    names = [f"input{number}" if value else "" for number, value in enumerate(call.operands)]
    # Later outputs of a BatchNormalization under `is_test` were never filled.
    count = 1 if node.op_type == "BatchNormalization" else call.outputs
    alone = helper.make_node(node.op_type, names, [f"output{number}" for number in range(count)])
    alone.attribute.extend(attribute for attribute in node.attribute if attribute.name not in dropped)
    inputs = [helper.make_tensor_value_info(name, x.dtype.onnx, list(map(most, x.shape))) for name, x in values.items()]
    graph = helper.make_graph([alone], "old", inputs, [onnx.ValueInfoProto(name=name) for name in alone.output])
    if "broadcast" in dropped or node.op_type in ("RNN", "GRU", "LSTM"):
        return graph, values  # nothing else changed, and the converter lacks most of these
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", call.opset)])
    try:
        return onnx.version_converter.convert_version(model, OLDEST_CONVERTED).graph, values
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = plain(str(error).rpartition("failed: ")[2])
        raise Refusal(
            f"onnx.version_converter cannot bring it from opset {call.opset} to {OLDEST_CONVERTED}: {reason}",
            f"export the model for inference, with opset {OLDEST_CONVERTED} or newer",
        ) from None
