"""Operators that ONNX defines in terms of others."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from luthier.frontend.custom import STANDARD_DOMAINS
from luthier.frontend.ordering import subgraphs
from luthier.graph.nodes import Value
from luthier.ir.extents import varies

Schema = Any  # onnx's stubs leave out what an OpSchema says of its function


def is_function(operator: object) -> bool:
    if not isinstance(operator, str) or not onnx.defs.has(operator):
        return False
    return has_body(onnx.defs.get_schema(operator))


def has_body(schema: Schema) -> bool:
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def function_body(
    schema: Schema, node: onnx.NodeProto, operands: Sequence[Value | None], opset: int
) -> tuple[onnx.FunctionProto, int]:
    """Return ONNX's function body for this node, with its attributes filled in, and the body's opset."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((number for number in versions if number <= opset), default=min(versions))
    try:
        if schema.context_dependent_function_opset_versions:
            types = (_type_of(value) if value else onnx.TypeProto() for value in operands)
            context = node.SerializeToString(), [proto.SerializeToString() for proto in types]
            stored = schema.get_context_dependent_function_with_opset_version(version, *context)
        else:
            stored = schema.get_function_with_opset_version(version)
    except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    body = onnx.FunctionProto.FromString(stored)
    if not body.node:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    defaults = {name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.type}
    _fill_in(body.node, defaults | {attribute.name: attribute for attribute in node.attribute})
    return body, next((entry.version for entry in body.opset_import if entry.domain in STANDARD_DOMAINS), version)


def _type_of(value: Value) -> onnx.TypeProto:
    shape = [None if varies(extent) else extent for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(value.dtype.onnx, shape)


def _fill_in(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _fill_in(graph.node, given)
        for number, attribute in reversed(list(enumerate(node.attribute))):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                del node.attribute[number]
