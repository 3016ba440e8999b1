"""Reads a model's interface from its file."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import helper, numpy_helper

from luthier.errors import ModelError, quoted
from luthier.frontend.custom import operator_key
from luthier.frontend.files import read_onnx
from luthier.frontend.importing import parse_model
from luthier.frontend.ordering import subgraphs
from luthier.frontend.tensors import element_type, side_file
from luthier.frontend.wording import as_text
from luthier.session.interface import MARK, Interface, ModelMetadata, NodeArg

_NO_VERSION = 2**63 - 1  # as ONNX Runtime reports it
_FIRST_OVERRIDABLE_IR = 4  # before it, every initializer had to be listed as an input


def read_interface(path: Path) -> Interface:
    """Raises ModelError for what no sizes could mend, such as an unsupported operator."""
    graph, model = parse_model(path).graph, read_onnx(path)[0]
    stored = {tensor.name for tensor in graph.initializer}
    texts = (model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string)
    producer, name, domain, description, graph_description = map(as_text, texts)
    custom = {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    overridable = [info for info in graph.input if info.name in stored and model.ir_version >= _FIRST_OVERRIDABLE_IR]
    return Interface(
        as_text(os.fsencode(path.name)),
        [_declared(info, "input") for info in graph.input if info.name not in stored],
        [_declared(info, "output") for info in graph.output],
        [_declared(info, "input") for info in overridable],
        ModelMetadata(producer, name, domain, description, graph_description, version, custom),
        _marks(sorted(map(as_text, stored))) if stored else b"",
        sorted({_location(path, tensor) for tensor in _tensors(graph) if tensor.data_location == tensor.EXTERNAL}),
        sorted({operator_key(as_text(x.domain), as_text(x.op_type)) for own in _graphs(graph) for x in own.node}),
    )


def require_whole(content: bytes) -> None:
    """Raise if a model in memory has external data. Other faults are left to `read_interface`."""
    with suppress(DecodeError):
        if any(x.data_location == x.EXTERNAL for x in _tensors(onnx.ModelProto.FromString(content).graph)):
            raise ModelError("the model has external data, and bytes have no folder", "pass the model's path instead")


def _declared(info: onnx.ValueInfoProto, role: str) -> NodeArg:
    owner, tensor = f"{role} {quoted(info.name)}", info.type.tensor_type
    if info.type.WhichOneof("value") not in ("tensor_type", None):
        raise ModelError(f"{owner} is not a tensor", "export the model with tensors as its inputs and outputs")
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else as_text(dim.dim_param) or None
        for dim in tensor.shape.dim
    ]
    # An output need not declare its type.
    dtype = element_type(tensor.elem_type, owner).name if tensor.elem_type or role == "input" else ""
    kind = f"tensor({onnx.TensorProto.DataType.Name(tensor.elem_type).lower()})"
    return NodeArg(info.name, kind, shape, dtype, tensor.HasField("shape"))


def _marks(names: list[str]) -> bytes:
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, MARK.shape) for name in names]
    graph = helper.make_graph([], "marks", [], outputs, [numpy_helper.from_array(MARK, name) for name in names])
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]).SerializeToString()
    )


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in graph.node for body in subgraphs(node) for inner in _graphs(body))]


def _tensors(whole: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for graph in _graphs(whole):
        yield from graph.initializer
        yield from (tensor for sparse in graph.sparse_initializer for tensor in (sparse.values, sparse.indices))
        yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _location(path: Path, tensor: onnx.TensorProto) -> str:
    """Return where the tensor's file lies, from the model's folder. The cache has its copy at the same place."""
    location = os.path.normpath(next((str(x.value) for x in tensor.external_data if x.key == "location"), ""))
    check_side_file(path, location)
    return location


def check_side_file(path: Path, location: str) -> None:
    stored = f"the model has data in {quoted(location)}"
    if os.path.isabs(location) or location.split(os.sep)[0] == os.pardir:
        raise ModelError(f"{stored}, which is outside the model's folder", "save the model with its data beside it")
    side_file(path, location, stored)
