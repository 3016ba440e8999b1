"""Spells out part of an operator as a standard one."""

from dataclasses import replace

from luthier.frontend.calls import NodeCall, convert_standard
from luthier.graph.nodes import Value


def standard(call: NodeCall, operator: str, *operands: Value | None, **attributes: object) -> Value:
    """Return the first output of a standard operator. Attributes have no defaults here."""
    inner = replace(call, operator=operator, operands=operands, attributes=attributes, outputs=1)
    return convert_standard(inner)[0]
