"""Builds a graph node by node. Shapes and types come from the operators' definitions, and constants are folded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from luthier.errors import quoted
from luthier.graph.evaluate import define
from luthier.graph.folding import can_fold, fold, formula_for
from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.operators import OPERATORS
from luthier.graph.pool import ArrayPool
from luthier.ir.extents import Requirement, most, require, sizes_in, varies
from luthier.ir.tensors import Shape, Tensor, stages
from luthier.ir.types import BY_NAME, DType

MOST_ELEMENTS = 2**31 - 1


def check_size(shape: Sequence[int]) -> None:
    if min(map(most, shape), default=0) < 0:
        raise ValueError(f"the shape {list(shape)} has a negative extent")
    if prod(max(most(extent), 1) for extent in shape) > MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {list(shape)} is too large: the limit is {MOST_ELEMENTS:,} elements")


def constant(name: str, content: ArrayLike, dtype: DType | None = None) -> Value:
    array = np.asarray(content, None if dtype is None else dtype.numpy, order="C")
    return Value(name, array.shape, BY_NAME[array.dtype.name], array)


def empty(name: str, shape: Shape, dtype: DType) -> Value:
    """Return a tensor without elements. It is a constant, so that no kernel has to produce it."""
    return Value(name, tuple(shape), dtype, np.empty(tuple(map(most, shape)), dtype.numpy))


class GraphBuilder:
    def __init__(self, pool: ArrayPool | None = None) -> None:
        self.pool = pool or ArrayPool()
        self.inputs: list[Value] = []
        self.producers: dict[Value, Node] = {}  # in the order in which the nodes run
        self.transposed_from: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()  # of constant matrices
        self.requirements: dict[Requirement, None] = {}
        self._stored: dict[Value, Value] = {}
        self._definitions: dict[object, Tensor] = {}

    def input(self, name: str, shape: Shape, dtype: DType) -> Value:
        check_size(shape)
        self.inputs.append(Value(name, shape, dtype))
        return self.inputs[-1] if self.inputs[-1].size else empty(name, shape, dtype)

    def apply(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        """Add a node and return its result, or fold it to a constant. Raises ValueError if the inputs do not fit."""
        name = name or operator
        result = self._checked(name, operator, values, attributes)
        if result.size == 0:
            return empty(name, result.shape, result.dtype)
        is_fixed = all(value.is_fixed and not varies(*value.shape) for value in values) and not sizes_in(attributes)
        if not is_fixed or not can_fold(operator, values, attributes, result):
            if OPERATORS[operator].kind in ("anchor", "reduction"):
                # Their kernels may pack weights, and only stored ones can be. Attention reads its mask in place.
                values = tuple(x if (operator, n) == ("attention", 3) else self.stored(x) for n, x in enumerate(values))
            return self.add(Node(name, operator, values, attributes, Value(name, result.shape, result.dtype)))
        if formula := formula_for(operator, values, attributes, result.size):
            output = Value(name, result.shape, result.dtype, formula=formula)
            return self.add(Node(name, "generate", formula.sources, {"definition": formula.definition}, output))
        if OPERATORS[operator].kind in ("anchor", "procedure"):
            # These need their inputs whole, so the inputs count towards the limit on computed constants.
            values = tuple(map(self.stored, values))
        size = max(stage.size * stage.dtype.bytes for stage in (result, *stages(result)))
        value = self.fold(name, operator, values, attributes, size)
        if operator == "transpose" and attributes["order"] == (1, 0):
            self.transposed_from[value] = values[0]
        return value

    def crop(self, value: Value, shape: Shape, starts: Shape = (), *, name: str) -> Value:
        """Return a part of this shape. It starts at 0 on the axes that follow those of `starts`."""
        starts = (*starts, *(0,) * (len(shape) - len(starts)))
        return self.apply("slice", value, name=name, starts=starts, steps=(1,) * len(shape), shape=shape)

    def _checked(self, name: str, operator: str, values: Sequence[Value], attributes: Mapping[str, Any]) -> Tensor:
        """Return the operator's definition, with its sizes checked. Layers repeat, so each is worked out once."""
        key = (operator, repr(attributes), *((value.shape, value.dtype.name) for value in values))
        if key not in self._definitions:
            result = define(operator, values, attributes)[0]
            for stage in (result, *stages(result)):
                check_size(stage.shape)
                check_size(stage.reduction_shape)
                self.note(name, stage.requirements)
            if varies(*result.shape):
                self.note(name, require(f"the shape {list(result.shape)} has a negative extent", *result.shape))
            self._definitions[key] = result
        return self._definitions[key]

    def note(self, name: str, requirements: Sequence[Requirement]) -> None:
        """Have each run check what the node of this name requires of its sizes."""
        known = {requirement.condition for requirement in self.requirements} if requirements else set()
        for requirement in requirements:
            if requirement.condition not in known:
                self.requirements[replace(requirement, message=f"node {quoted(name)}: {requirement.message}")] = None

    def stored(self, value: Value) -> Value:
        """Return a generated constant as a stored one, and any other value unchanged."""
        if value.formula and value not in self._stored:
            self._stored[value] = self.fold(value.name, "copy", [value], {}, value.bytes)
        return self._stored.get(value, value)

    def fold(
        self, name: str, operator: str, values: Sequence[Value], attributes: Mapping[str, Any], size: int
    ) -> Value:
        """Evaluate an operator on constants. `size` is the bytes that this needs, for subclasses that set a limit."""
        recipe = (operator, dict(attributes), [self._key(value) for value in values])
        try:
            return constant(name, self.pool.get(recipe, lambda: fold(operator, values, attributes)))
        except IndexError as error:
            raise ValueError(str(error)) from None

    def _key(self, value: Value) -> object:
        if value.formula:
            return value.formula.definition, [self._key(source) for source in value.formula.sources]
        return self.pool.key(np.asarray(value.constant))

    def unfolded(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        """Add a node without folding it, even if its inputs are constants, so that a pass can match it."""
        result = define(operator, values, attributes)[0]
        if result.size == 0:
            return empty(name, result.shape, result.dtype)
        return self.add(Node(name, operator, values, attributes, Value(name, result.shape, result.dtype)))

    def add(self, node: Node) -> Value:
        self.producers[node.output] = node
        return node.output

    def finish(self, outputs: Mapping[str, Value], folded_inputs: Sequence[str] = ()) -> Graph:
        """Return the graph of the nodes that the outputs need."""
        parts = (tuple(self.inputs), dict(outputs), self.needed_by(outputs), tuple(folded_inputs))
        return Graph(*parts, pool=self.pool, requirements=tuple(self.requirements))

    def needed_by(self, outputs: Mapping[str, Value]) -> tuple[Node, ...]:
        # Other nodes depend on one that sets a size through their shapes, and not by reading it.
        needed = {*outputs.values(), *(node.output for node in self.producers.values() if node.operator == "set_size")}
        for node in reversed(self.producers.values()):
            if node.output in needed:
                needed.update(node.inputs)
        return tuple(node for node in self.producers.values() if node.output in needed)
