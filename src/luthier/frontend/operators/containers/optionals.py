"""Optionals, whose presence is known when compiling."""

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.lists.values import Absent
from luthier.graph.nodes import Value
from luthier.ir.types import BOOL


@converts("Optional")
def optional(call: NodeCall) -> Value:
    if not call.inputs and "type" not in call.attributes:
        raise ValueError("it needs an input or a type")
    return call.optional(0) or Absent(call.name, (), BOOL)


@converts("OptionalHasElement")
def has_element(call: NodeCall) -> Value:
    return call.constant(any(not isinstance(value, Absent) for value in call.inputs), BOOL)


@converts("OptionalGetElement")
def get_element(call: NodeCall) -> Value:
    if isinstance(call.inputs[0], Absent):
        raise ValueError("its optional is empty")
    return call.inputs[0]
