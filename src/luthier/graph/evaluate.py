"""Runs a graph through the NumPy evaluator. It is a reference, and far too slow to serve a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from luthier.graph.nodes import Graph, Value
from luthier.graph.operators import OPERATORS
from luthier.ir.evaluate import Array, evaluate
from luthier.ir.tensors import Tensor, placeholder


def define(operator: str, values: Sequence[Value], attributes: Mapping[str, Any]) -> tuple[Tensor, list[Tensor]]:
    """The operator's result on these values, and the placeholders that stand for them."""
    operands = [placeholder(f"input{number}", value.shape, value.dtype) for number, value in enumerate(values)]
    return OPERATORS[operator].define(*operands, **attributes), operands


def evaluate_graph(graph: Graph, inputs: Mapping[str, ArrayLike], precise: bool = False) -> dict[str, Array]:
    """The outputs by name; with `precise`, computed in float64. An index out of range is an IndexError."""
    arrays = {value: np.asarray(inputs[value.name], value.dtype.numpy) for value in graph.inputs}
    for value, given in arrays.items():
        if given.shape != value.shape:
            raise ValueError(f"input {value.name!r} has the shape {list(given.shape)}, not {list(value.shape)}")

    def array(value: Value) -> Array:
        return arrays[value] if value.constant is None else value.constant

    for node in graph.nodes:
        result, operands = define(node.operator, node.inputs, node.attributes)
        arrays[node.output] = evaluate(result, dict(zip(operands, map(array, node.inputs), strict=True)), precise)
    return {name: array(value) for name, value in graph.outputs.items()}
