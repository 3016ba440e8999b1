"""Writes ONNX models with seeded weights, so that nothing has to be downloaded or exported."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Arrays = Mapping[str, NDArray[Any]]
Model = tuple[onnx.ModelProto, dict[str, NDArray[Any]]]  # with its inputs


class SeededGraph:
    """A graph with one input, called "input"."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def constant(self, array: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)

    def weight(self, *shape: int, scale: float = 0.1) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [f"value{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])

    def convolution(
        self, x: str, channels: int, filters: int, size: int = 1, stride: int = 1, groups: int = 1, gain: float = 1.4
    ) -> str:
        """Add a convolution with its batch norm folded in. The default gain keeps activations near 1 through a ReLU."""
        depth = channels // groups
        weights = self.weight(filters, depth, size, size, scale=gain / sqrt(depth * size * size)), self.weight(filters)
        return self.node("Conv", x, *weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.node("Gemm", x, self.weight(outputs, inputs, scale=inputs**-0.5), self.weight(outputs), transB=1)

    def classifier(self, x: str, channels: int, side: int = 224) -> Model:
        """Return a model that takes a square image, and scores 1,000 classes from `x`."""
        scores = self.linear(self.node("Flatten", self.node("GlobalAveragePool", x)), channels, 1000)
        return self.model(self.random.standard_normal((1, 3, side, side), np.float32), scores)

    def model(self, given: Any, *outputs: str, opset: int = 23) -> Model:
        described = helper.make_tensor_value_info("input", helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "check", [described], results, self._constants)
        domains = sorted({node.domain for node in self._nodes} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else opset) for domain in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11), {"input": given}
