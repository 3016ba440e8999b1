"""Operators that brought to older opsets what the standard has since gained."""

import onnx

from luthier.frontend.calls import convert_standard
from luthier.frontend.declarations import MICROSOFT, declares

for _operator, _opset in {"QuantizeLinear": 21, "DequantizeLinear": 21, "GridSample": 16, "Trilu": 14}.items():
    declares(MICROSOFT, _operator, onnx.defs.get_schema(_operator, _opset))(convert_standard)
