"""Spells out part of an operator as a standard one. Attributes have no defaults here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from luthier.frontend.calls import NodeCall, convert_standard
from luthier.graph.nodes import Value


def standard_outputs(call: NodeCall, operator: str, *operands: Value | None, **attributes: Any) -> Sequence[Value]:
    """Return the operator's outputs. An `opset` among the attributes replaces the model's."""
    opset = attributes.pop("opset", call.opset)
    return convert_standard(replace(call, operator=operator, opset=opset, operands=operands, attributes=attributes))


def standard(call: NodeCall, operator: str, *operands: Value | None, **attributes: Any) -> Value:
    return standard_outputs(replace(call, outputs=1), operator, *operands, **attributes)[0]
