"""Small seeded models that between them use every GPU schedule space, on sizes that leave tails."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.models import Arrays

Model = tuple[onnx.ModelProto, Arrays]


class _Graph:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def constant(self, array: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def weight(self, *shape: int, scale: float = 0.1) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [f"value{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def model(self, given: Any, *outputs: str) -> Model:
        described = helper.make_tensor_value_info("input", helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "check", [described], results, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), {"input": given}


def convolutions() -> Model:
    graph, pads = _Graph(), [1] * 4
    node, weight = graph.node, graph.weight
    stem = node("Relu", node("Conv", "input", weight(16, 3, 3, 3), weight(16), pads=pads, strides=[2, 2]))
    block = node("Relu", node("Add", node("Conv", stem, weight(16, 16, 3, 3), pads=pads), stem))
    spread = node("Conv", block, weight(16, 1, 3, 3, scale=0.5), pads=pads, group=16)
    features = node("MaxPool", node("Conv", spread, weight(40, 16, 1, 1)), kernel_shape=[3, 3], strides=[2, 2])
    scores = node("MatMul", node("Flatten", node("GlobalAveragePool", features)), weight(40, 10, scale=1))
    return graph.model(graph.random.standard_normal((1, 3, 37, 45), np.float32), features, scores)


def attention() -> Model:
    graph = _Graph()
    node, weight = graph.node, graph.weight
    words = node("LayerNormalization", node("Gather", weight(100, 64), "input"), weight(64, scale=1), weight(64))
    queries, keys = (node("MatMul", words, weight(64, 64)) for _ in range(2))
    shares = node("Softmax", node("MatMul", queries, node("Transpose", keys)))
    hidden = node("Erf", node("MatMul", node("MatMul", shares, words), weight(64, 72)))
    return graph.model(graph.random.integers(100, size=23), hidden, node("ReduceMean", hidden, axes=[0]))


SMALL_MODELS: dict[str, Callable[[], Model]] = {"convolutions": convolutions, "attention": attention}
