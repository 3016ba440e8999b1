"""The registry of operators beyond ONNX's standard set. Each is declared with its schema, beside its converter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx
from onnx.defs import OpSchema

from luthier.frontend.calls import Converter, NodeCall
from luthier.graph.nodes import Value

MICROSOFT = "com.microsoft"

# The types that a letter stands for in a signature.
_TYPES = {
    "F": ("float", "float16", "bfloat16", "double"),
    "S": ("float",),
    "Q": ("int8", "uint8"),
    "I": ("int32",),
    "L": ("int32", "int64"),
    "B": ("bool",),
    "A": tuple(name.lower() for name, number in onnx.TensorProto.DataType.items() if number),
}
_OPTIONS = {"?": OpSchema.FormalParameterOption.Optional, "*": OpSchema.FormalParameterOption.Variadic}


@dataclass(frozen=True)
class Required:
    """An attribute that every node must have."""

    type: OpSchema.AttrType


INT, INTS = OpSchema.AttrType.INT, OpSchema.AttrType.INTS
FLOAT, FLOATS = OpSchema.AttrType.FLOAT, OpSchema.AttrType.FLOATS
STRING, STRINGS = OpSchema.AttrType.STRING, OpSchema.AttrType.STRINGS


@dataclass(frozen=True)
class Declaration:
    schema: OpSchema
    converter: Converter

    def convert(self, call: NodeCall) -> Sequence[Value]:
        results = self.converter(call)
        return [results] if isinstance(results, Value) else results


_DECLARED: dict[tuple[str, str], Declaration] = {}


def declaration_of(node: onnx.NodeProto) -> Declaration | None:
    return _DECLARED.get(("" if node.domain == "ai.onnx" else node.domain, node.op_type))


def declared_in(domain: str) -> list[str]:
    return sorted(operator for own, operator in _DECLARED if own == domain)


def declares(domain: str, operator: str, schema: OpSchema) -> Callable[[Converter], Converter]:
    """Register a converter. The schema is one of `onnx.defs.get_schema`, or else what `signature` makes."""

    def register(convert: Converter) -> Converter:
        assert (domain, operator) not in _DECLARED, f"{operator} has two converters"
        _DECLARED[domain, operator] = Declaration(schema, convert)
        return convert

    return register


def microsoft(operator: str, inputs: str, outputs: str, /, **attributes: object) -> Callable[[Converter], Converter]:
    """Register a converter for an operator of `com.microsoft`, with the arguments of `signature`."""
    return declares(MICROSOFT, operator, signature(inputs, outputs, **attributes))


def signature(inputs: str, outputs: str, /, **attributes: object) -> OpSchema:
    """Return a schema. Inputs and outputs are written as "X:F bias:F? rest:A*", with ? if optional and * if repeated.

    A type is a letter of `_TYPES`, and may have a number: F and F2 are floats that may differ. A's may all differ.
    An attribute is given by its default, by its type if it has none, or as `Required`.
    """
    formals = [[_parameter(text) for text in side.split()] for side in (inputs, outputs)]
    kinds = sorted({formal.type_str for side in formals for formal in side})
    return OpSchema(
        "declared",
        MICROSOFT,
        1,
        inputs=formals[0],
        outputs=formals[1],
        type_constraints=[(kind, [f"tensor({name})" for name in _TYPES[kind[0]]], "") for kind in kinds],
        attributes=[_attribute(name, default) for name, default in attributes.items()],
    )


def _parameter(text: str) -> OpSchema.FormalParameter:
    name, kind = text.rstrip("?*").split(":")
    option = _OPTIONS.get(text[-1], OpSchema.FormalParameterOption.Single)
    return OpSchema.FormalParameter(name, kind, param_option=option, is_homogeneous=kind != "A")


def _attribute(name: str, default: object) -> OpSchema.Attribute:
    if isinstance(default, Required):
        return OpSchema.Attribute(name, default.type, required=True)
    if isinstance(default, OpSchema.AttrType):
        return OpSchema.Attribute(name, default, required=False)
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, default))
