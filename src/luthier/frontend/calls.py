"""One ONNX node as a converter sees it, and the registry of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from luthier.frontend.wording import quoted
from luthier.graph.builder import GraphBuilder, constant
from luthier.graph.nodes import Value
from luthier.ir.evaluate import Array
from luthier.ir.tensors import Shape
from luthier.ir.types import DType


class Refusal(ValueError):
    """A node that cannot be imported, with a remedy of its own. The importer adds which node it is."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause)
        self.hint = hint


def unsupported(feature: str) -> Refusal:
    return Refusal(f"{feature} is not supported", "export the model without it; docs/operators.md lists the limits")


@dataclass(frozen=True)
class Call:
    """The node fits its operator's schema: counts and types are right, and attributes have their defaults."""

    builder: GraphBuilder
    name: str
    operator: str
    opset: int
    operands: tuple[Value | None, ...]  # None where an optional input is left out
    attributes: Mapping[str, Any]
    outputs: int

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.operands if value is not None]

    def optional(self, position: int) -> Value | None:
        return self.operands[position] if position < len(self.operands) else None

    def known(self, position: int, role: str) -> Array | None:
        """The content of an input that decides a shape, if the input is there."""
        value = self.optional(position)
        if value is not None and value.constant is None:
            raise Refusal(
                f"its {role}, {quoted(value.name)}, is not known until the model runs",
                "fix the inputs that decide it with --const NAME=VALUE, or export the model with it as a constant",
            )
        return None if value is None else value.constant

    def integers(self, role: str, position: int) -> Shape | None:
        """A list that is an attribute in older opsets, and an input in newer ones."""
        if role in self.attributes:
            return tuple(self.attributes[role])
        array = self.known(position, role)
        return None if array is None else tuple(int(number) for number in array.ravel())

    def apply(self, operator: str, *values: Value, **attributes: Any) -> Value:
        return self.builder.apply(operator, *values, name=self.name, **attributes)

    def constant(self, content: ArrayLike, dtype: DType) -> Value:
        return constant(self.name, content, dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.apply("cast", value, to=dtype.name)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return value if value.shape == tuple(shape) else self.apply("reshape", value, shape=tuple(shape))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return self.apply("transpose", value, order=tuple(order))

    def slice(self, value: Value, ranges: Mapping[int, range]) -> Value:
        """The positions in `ranges` along those axes, and the other axes whole."""
        every = [ranges.get(axis, range(extent)) for axis, extent in enumerate(value.shape)]
        if every == [range(extent) for extent in value.shape]:
            return value
        starts, steps = tuple(each.start for each in every), tuple(each.step if len(each) > 1 else 1 for each in every)
        return self.apply("slice", value, starts=starts, steps=steps, shape=tuple(map(len, every)))

    def pad(self, value: Value, pads: Sequence[int], *fill: Value, mode: str = "constant") -> Value:
        """A negative amount crops."""
        rank = len(value.shape)
        kept = {a: range(max(-pads[a], 0), extent + min(pads[rank + a], 0)) for a, extent in enumerate(value.shape)}
        if any(each.start > each.stop for each in kept.values()):
            raise ValueError(f"the pads {list(pads)} crop more than all of the shape {list(value.shape)}")
        value, added = self.slice(value, kept), tuple(max(amount, 0) for amount in pads)
        return self.apply("pad", value, *fill, pads=added, mode=mode) if any(added) else value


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
Converter = Callable[[Call], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(convert: Converter) -> Converter:
        for operator in operators:
            assert operator not in CONVERTERS, f"{operator} has two converters"
            CONVERTERS[operator] = convert
        return convert

    return register
