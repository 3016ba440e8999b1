"""Spells out an operator, or part of one, as a standard one. Attributes have no defaults here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from luthier.frontend.calls import NodeCall, convert_standard
from luthier.frontend.declarations import MICROSOFT, declares
from luthier.graph.nodes import Value

# These brought to older opsets what the standard has had since this one.
for _operator, _opset in {"QuantizeLinear": 21, "DequantizeLinear": 21, "GridSample": 16, "Trilu": 14}.items():
    declares(MICROSOFT, _operator, onnx.defs.get_schema(_operator, _opset))(convert_standard)


def standard_outputs(call: NodeCall, operator: str, *operands: Value | None, **attributes: Any) -> Sequence[Value]:
    """Return the operator's outputs. An `opset` among the attributes replaces the model's."""
    opset = attributes.pop("opset", call.opset)
    return convert_standard(replace(call, operator=operator, opset=opset, operands=operands, attributes=attributes))


def standard(call: NodeCall, operator: str, *operands: Value | None, **attributes: Any) -> Value:
    return standard_outputs(replace(call, outputs=1), operator, *operands, **attributes)[0]
