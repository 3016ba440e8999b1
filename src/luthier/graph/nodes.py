"""The graph: nodes with one result each, in an order in which they can run."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from numpy.typing import NDArray

from luthier.graph.operators import OPERATORS
from luthier.graph.operators.registry import Kind
from luthier.ir.tensors import Shape
from luthier.ir.types import DType


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: Shape
    dtype: DType
    constant: NDArray[Any] | None = None  # a parameter: generated code never depends on what it holds

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # in the user's model
    operator: str
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    output: Value

    @property
    def kind(self) -> Kind:
        return OPERATORS[self.operator].kind


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    outputs: Mapping[str, Value]  # by the model's names. One may be an input, a constant or another output
    nodes: tuple[Node, ...]
    folded_inputs: tuple[str, ...] = ()  # inputs of the model that became constants

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            found[node.output] = []
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found
