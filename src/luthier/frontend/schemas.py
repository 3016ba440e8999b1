"""Checks a node against its operator's schema, so that converters see only well-formed nodes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from luthier.errors import quoted
from luthier.frontend.checks.attribute_values import check_values
from luthier.frontend.lists.values import Absent, is_tensor, kind_of, require_tensors
from luthier.frontend.refusals import Unsupported
from luthier.frontend.tensors import TensorReader
from luthier.graph.nodes import Value


def check_inputs(schema: OpSchema, operands: Sequence[Value | None]) -> None:
    if not schema.min_input <= len(operands) <= schema.max_input:
        bound = f"at least {schema.min_input}" if len(operands) < schema.min_input else f"at most {schema.max_input}"
        raise ValueError(f"it has {len(operands)} inputs, and takes {bound}")
    formals = schema.inputs
    first_of_type: dict[str, Value] = {}
    for position, value in enumerate(operands):
        formal = formals[min(position, len(formals) - 1)]
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise ValueError(f"its input {formal.name} is missing")
            continue
        if isinstance(value, Absent) and any(text.startswith("optional") for text in formal.types):
            continue
        if isinstance(value, Absent) or not (is_tensor(value) or any("seq" in text for text in formal.types)):
            require_tensors([value], f"its input {formal.name}")
        own = f"tensor({onnx.TensorProto.DataType.Name(value.dtype.onnx).lower()})"
        own = own if is_tensor(value) else f"seq({own})"
        if own not in formal.types and f"optional({own})" not in formal.types:
            is_plain = is_tensor(value) and any(text.startswith("tensor") for text in formal.types)
            raise ValueError(
                f"its input {formal.name} cannot be {f'{kind_of(value)} of ' * (not is_plain)}{value.dtype}"
            )
        if formal.is_homogeneous and (first := first_of_type.setdefault(formal.type_str, value)).dtype != value.dtype:
            raise ValueError(f"its inputs must have one type, but are {first.dtype} and {value.dtype}")


@lru_cache(maxsize=1024)  # a schema builds them anew each time that it is asked
def _formal_attributes(schema: OpSchema) -> tuple[dict[str, str], dict[str, onnx.AttributeProto], list[str]]:
    """Return each attribute's type, the defaults, and the names of those that are required."""
    formals = schema.attributes.items()
    return (
        {name: str(formal.type).rpartition(".")[2] for name, formal in formals},
        {name: formal.default_value for name, formal in formals if formal.default_value.type},
        [name for name, formal in formals if formal.required],
    )


def read_attributes(
    schema: OpSchema, node: onnx.NodeProto, tensors: TensorReader, read_graph: Callable[[onnx.GraphProto], object]
) -> dict[str, Any]:
    """Return the node's attributes as Python values, with the defaults of its opset."""
    types, defaults, required = _formal_attributes(schema)
    found = dict(defaults)
    for attribute in node.attribute:
        if (expected := types.get(attribute.name)) is None:
            raise ValueError(f"the operator has no attribute {quoted(attribute.name)} in this opset")
        if onnx.AttributeProto.AttributeType.Name(attribute.type) != expected:
            raise ValueError(f"its attribute {attribute.name} must be of type {expected}")
        found[attribute.name] = attribute
    if missing := [name for name in required if name not in found]:
        raise ValueError(f"its attribute {missing[0]} is missing")
    attributes = {
        name: read_graph(attribute.g)
        if attribute.type == attribute.GRAPH
        else decode_attribute(attribute, node, tensors)
        for name, attribute in found.items()
    }
    check_values(node.op_type, attributes)
    return attributes


def decode_attribute(attribute: onnx.AttributeProto, node: onnx.NodeProto, tensors: TensorReader) -> Any:
    match attribute.type:
        case attribute.INT:
            return attribute.i
        case attribute.FLOAT:
            return attribute.f
        case attribute.INTS:
            return tuple(attribute.ints)
        case attribute.FLOATS:
            return tuple(attribute.floats)
        case attribute.STRING:
            return attribute.s.decode(errors="replace")
        case attribute.STRINGS:
            return tuple(text.decode(errors="replace") for text in attribute.strings)
        case attribute.TYPE_PROTO:
            return attribute.tp
        case attribute.TENSOR:
            return tensors.read(attribute.t, node.output[0])
    raise Unsupported(f"the attribute {attribute.name}")
