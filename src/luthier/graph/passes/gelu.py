"""Recognises GELU, in its erf and its tanh form, however an exporter has ordered the arithmetic."""

from math import pi, sqrt

import numpy as np
from numpy.polynomial import polynomial

from luthier.graph.nodes import Node, Value
from luthier.graph.operators.activations import GELU_CUBIC
from luthier.graph.passes.rewriting import Rewriter, operand_orders, scalar, scaling
from luthier.ir.evaluate import Array

# The coefficients of each gate's argument, as a polynomial in x.
_ARGUMENTS = {"erf": (0, sqrt(0.5)), "tanh": (0, sqrt(2 / pi), 0, GELU_CUBIC * sqrt(2 / pi))}
_DEEPEST = 6
# Exporters round these numbers, some to five digits.
_TOLERANCE = 2e-5
# A model in float16 has them rounded to that.
_TWO, _HALF, _PI, _CUBIC = np.array([sqrt(2), sqrt(0.5), sqrt(2 / pi), GELU_CUBIC], np.float16).tolist()
_IN_FLOAT16: dict[str, list[tuple[float, ...]]] = {
    "erf": [(0, 1 / _TWO), (0, _HALF)],
    "tanh": [(0, _PI, 0, _CUBIC * _PI)],
}


def recognise_gelu(graph: Rewriter, node: Node) -> Value | None:
    """Match 0.5 * x * (1 + gate(argument)), where the gate is erf or tanh."""
    if node.operator not in ("multiply", "divide") or not node.output.dtype.is_float:
        return None
    coefficient, factors = _factors(graph, node, 2)
    if len(factors) != 2 or coefficient != 0.5:
        return None
    for x, opening in (factors, factors[::-1]):
        addition = graph.producer(opening, "add")
        for gated, one in operand_orders(addition) if addition else ():
            gate = graph.producer(gated, *_ARGUMENTS)
            if gate is None or scalar(one) != 1:
                continue
            found = _polynomial(graph, gate.inputs[0], x, _DEEPEST)
            forms = (_ARGUMENTS[gate.operator], *_IN_FLOAT16[gate.operator])
            if found is not None and any(
                len(found) == len(form) and np.allclose(found, form, _TOLERANCE, 0) for form in forms
            ):
                return graph.apply("gelu", x, name=node.name, approximate=gate.operator == "tanh")
    return None


def _factors(graph: Rewriter, node: Node, depth: int) -> tuple[float, list[Value]]:
    """Split the node's result into a scalar coefficient and its other factors."""
    if scaled := scaling(node):
        coefficient, operands = scaled[1], [scaled[0]]
    elif node.operator == "multiply":
        coefficient, operands = 1.0, list(node.inputs)
    else:
        return 1.0, [node.output]
    factors = []
    for operand in operands:
        inner = graph.private_producer(operand, "multiply", "divide") if depth else None
        number, values = _factors(graph, inner, depth - 1) if inner else (1.0, [operand])
        coefficient *= number
        factors += values
    return coefficient, factors


def _polynomial(graph: Rewriter, value: Value, x: Value, depth: int) -> Array | None:
    """Return the value's coefficients as a polynomial in x, lowest power first, or None if it is not one."""
    if value is x:
        return np.array([0.0, 1.0])
    if (number := scalar(value)) is not None:
        return np.array([number])
    node = graph.producer(value, "add", "multiply", "divide")
    if node is None or depth == 0:
        return None
    first, second = (_polynomial(graph, operand, x, depth - 1) for operand in node.inputs)
    if first is None or second is None:
        return None
    if node.operator == "divide":
        return first / second if len(second) == 1 and second[0] else None
    return (polynomial.polyadd if node.operator == "add" else polynomial.polymul)(first, second)
