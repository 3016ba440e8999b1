"""The demo's model: ResNet-18 with seeded weights, and its batch normalisation already folded into them."""

from math import prod, sqrt

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT, INPUT_SHAPE = "image", (1, 3, 224, 224)
_CLASSES = 1000


def resnet18() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def weight(*shape: int) -> str:
        # This scale keeps the activations near 1 from layer to layer.
        values = random.standard_normal(shape, np.float32) / np.float32(sqrt(prod(shape[1:]) if shape[1:] else 100))
        weights.append(numpy_helper.from_array(values, f"weight{len(weights)}"))
        return str(weights[-1].name)

    def node(operator: str, *inputs: str, **attributes: list[int] | int) -> str:
        name = f"{operator.lower()}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, None, None, None, **attributes))
        return name

    def convolution(source: str, channels: int, filters: int, size: int, stride: int) -> str:
        parameters = weight(filters, channels, size, size), weight(filters)
        return node("Conv", source, *parameters, strides=[stride] * 2, pads=[size // 2] * 4)

    x = node("Relu", convolution(INPUT, 3, 64, 7, 2))
    x, channels = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // channels
        branch = convolution(node("Relu", convolution(x, channels, filters, 3, stride)), filters, filters, 3, 1)
        shortcut = x if stride == 1 else convolution(x, channels, filters, 1, stride)
        x, channels = node("Relu", node("Add", branch, shortcut)), filters
    features = node("Flatten", node("GlobalAveragePool", x))
    scores = node("Gemm", features, weight(_CLASSES, channels), weight(_CLASSES), transB=1)

    inputs = [helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, INPUT_SHAPE)]
    outputs = [helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, (1, _CLASSES))]
    graph = helper.make_graph(nodes, "resnet18", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
