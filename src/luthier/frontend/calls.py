"""One ONNX node as a converter sees it, and the registry of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from luthier.errors import quoted
from luthier.frontend.data_sizes import ANY, extents_from
from luthier.frontend.node_builder import NodeBuilder
from luthier.frontend.refusals import NotKnown
from luthier.frontend.sizes.bounds import Interval
from luthier.frontend.sizes.shape_arithmetic import LARGEST_SHAPE
from luthier.frontend.tensors import element_type
from luthier.graph.nodes import Value
from luthier.ir.evaluate import Array
from luthier.ir.tensors import Shape
from luthier.ir.types import DType

_NO_EXTENTS = ("axes", "axis", "block_shape", "steps")  # lists that must be constants


@dataclass(frozen=True)
class NodeCall(NodeBuilder):
    """The node fits its operator's schema: counts and types are right, and attributes have their defaults."""

    opset: int
    operands: tuple[Value | None, ...]  # None where an optional input is left out
    attributes: Mapping[str, Any]
    outputs: int
    given: tuple[Value | None, ...] = ()  # the operands as the model has them, before 16-bit floats are widened

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.operands if value is not None]

    def optional(self, position: int) -> Value | None:
        return self.operands[position] if position < len(self.operands) else None

    def as_given(self, position: int) -> Value | None:
        return self.given[position] if position < len(self.given) else None

    def known(self, position: int, role: str) -> Array | None:
        """Return the constant value of an input that decides a shape, or None if it is absent. May raise NotKnown."""
        value = self.optional(position)
        if value is not None and value in self.builder.table.numbers:
            return self.builder.table.numbers[value].astype(value.dtype.numpy)  # raises Undecided
        if value is not None and not value.is_fixed:
            raise NotKnown(f"its {role}, {quoted(value.name)}, is not known until the model runs", value)
        return None if value is None else self.builder.stored(value).constant

    def integers(self, role: str, position: int, valid: Interval = ANY, reach: int | None = None) -> Shape | None:
        """Return a list that is an attribute in older opsets, and an input in newer ones. Its entries may vary.

        An entry that data decides becomes a size. `valid` and `reach` bound it by its use: see `extents_from`.
        """
        if role in self.attributes:
            return tuple(self.attributes[role])
        if (value := self.optional(position)) and any(extent != 1 for extent in value.shape[:-1]):
            raise ValueError(f"its {role} has the shape {list(value.shape)}, and must be a list")
        if value and value in self.builder.table.numbers:
            return tuple(self.builder.table.numbers[value].flat)
        if value and not value.is_fixed and role not in _NO_EXTENTS and value.size <= LARGEST_SHAPE:
            return extents_from(self, value, role, valid, reach)
        array = self.known(position, role)
        return None if array is None else tuple(int(number) for number in array.ravel())

    def result_type(self, number: int) -> DType:
        """Return the type that an attribute gives by ONNX's number."""
        return element_type(number, f"the result of node {quoted(self.name)}")


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank} axes")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> Shape:
    result = tuple(checked_axis(axis, rank) for axis in axes)
    if len(set(result)) != len(result):
        raise ValueError(f"the axes {list(axes)} name one axis twice")
    return result


# Gives the node's first outputs, or all of them. A node that it cannot import is a ValueError, in words for a user.
Converter = Callable[[NodeCall], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}


def convert_standard(call: NodeCall) -> Sequence[Value]:
    results = CONVERTERS[call.operator](call)
    return [results] if isinstance(results, Value) else results


def standard_outputs(call: NodeCall, operator: str, *operands: Value | None, **attributes: Any) -> Sequence[Value]:
    """Apply a standard operator. Attributes have no defaults here, and `opset` replaces the model's."""
    opset = attributes.pop("opset", call.opset)
    return convert_standard(replace(call, operator=operator, opset=opset, operands=operands, attributes=attributes))


def standard(call: NodeCall, operator: str, *operands: Value | None, **attributes: Any) -> Value:
    return standard_outputs(replace(call, outputs=1), operator, *operands, **attributes)[0]


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(convert: Converter) -> Converter:
        for operator in operators:
            assert operator not in CONVERTERS, f"{operator} has two converters"
            CONVERTERS[operator] = convert
        return convert

    return register
