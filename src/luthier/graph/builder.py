"""Builds a graph node by node. Shapes and types come from the operators' definitions, and constants are folded."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from luthier.graph.evaluate import define
from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.operators.procedures import PROCEDURES
from luthier.ir.evaluate import Array, evaluate
from luthier.ir.tensors import Shape, Tensor, stages
from luthier.ir.types import BY_NAME, DType

MOST_ELEMENTS = 2**31 - 1
# Work on constants beyond this many terms is left to the library, where it is faster and fills no file.
_MOST_TERMS_FOLDED = 2**27
_MOST_INTERPRETED = 512  # elements that a procedure reads or writes

# These need no index arithmetic, which for large weights costs more than the work itself.
_DIRECT: Mapping[str, Callable[..., Array]] = {
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, order: x.transpose(order),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
}


def check_size(shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {list(shape)} has a negative extent")
    if prod(max(extent, 1) for extent in shape) > MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {list(shape)} is too large: the limit is {MOST_ELEMENTS:,} elements")


def constant(name: str, content: ArrayLike, dtype: DType | None = None) -> Value:
    array = np.asarray(content, None if dtype is None else dtype.numpy, order="C")
    return Value(name, array.shape, BY_NAME[array.dtype.name], array)


def empty(name: str, shape: Shape, dtype: DType) -> Value:
    """A tensor without elements is always a constant, so that no kernel has to produce one."""
    return constant(name, np.empty(shape), dtype)


class GraphBuilder:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.producers: dict[Value, Node] = {}  # in the order in which the nodes run
        self.transposed_from: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()  # of constant matrices

    def input(self, name: str, shape: Shape, dtype: DType) -> Value:
        check_size(shape)
        self.inputs.append(Value(name, shape, dtype))
        return self.inputs[-1] if self.inputs[-1].size else empty(name, shape, dtype)

    def apply(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        """The result of a new node, or a constant. Inputs that do not fit the operator are a ValueError."""
        name = name or operator
        result, operands = define(operator, values, attributes)
        for stage in (result, *stages(result)):
            check_size(stage.shape)
            check_size(stage.reduction_shape)
        if result.size == 0:
            return empty(name, result.shape, result.dtype)
        arrays = [value.constant for value in values if value.constant is not None]
        try:
            folded = _fold(operator, result, operands, arrays, attributes) if len(arrays) == len(values) else None
        except IndexError as error:
            raise ValueError(str(error)) from None
        if folded is not None:
            value = constant(name, folded)
            if operator == "transpose" and attributes["order"] == (1, 0):
                self.transposed_from[value] = values[0]
            return value
        return self.add(Node(name, operator, values, attributes, Value(name, result.shape, result.dtype)))

    def unfolded(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        """A new node even if its inputs are constants, for a pass to find."""
        result = define(operator, values, attributes)[0]
        if result.size == 0:
            return empty(name, result.shape, result.dtype)
        return self.add(Node(name, operator, values, attributes, Value(name, result.shape, result.dtype)))

    def add(self, node: Node) -> Value:
        self.producers[node.output] = node
        return node.output

    def finish(self, outputs: Mapping[str, Value], folded_inputs: Sequence[str] = ()) -> Graph:
        """The graph of the nodes that the outputs need."""
        return Graph(tuple(self.inputs), dict(outputs), self.needed_by(outputs), tuple(folded_inputs))

    def needed_by(self, outputs: Mapping[str, Value]) -> tuple[Node, ...]:
        needed = set(outputs.values())
        for node in reversed(self.producers.values()):
            if node.output in needed:
                needed.update(node.inputs)
        return tuple(node for node in self.producers.values() if node.output in needed)


def _fold(
    operator: str, result: Tensor, operands: Sequence[Tensor], arrays: Sequence[Array], attributes: Mapping[str, Any]
) -> Array | None:
    """None if that is too much work."""
    if operator in _DIRECT:
        return _DIRECT[operator](*arrays, **attributes)
    if operator in PROCEDURES:
        found = PROCEDURES[operator](*operands, **attributes)
        if found.fold:
            return found.fold(*arrays)
        return found.run(arrays) if max(each.size for each in (result, *operands)) <= _MOST_INTERPRETED else None
    terms = max(stage.size * prod(stage.reduction_shape) for stage in stages(result))
    if terms > max([_MOST_TERMS_FOLDED, *(array.size for array in arrays)]):
        return None
    return evaluate(result, dict(zip(operands, arrays, strict=True)))
