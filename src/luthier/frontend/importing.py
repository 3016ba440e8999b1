"""Turns a whole model into a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import ArrayLike

from luthier.errors import ModelError, quoted
from luthier.frontend.builder import ImportBuilder
from luthier.frontend.custom import STANDARD_DOMAINS, custom_converter
from luthier.frontend.files import EXPORT_AGAIN, read_onnx
from luthier.frontend.inputs import bind_inputs
from luthier.frontend.lists.values import require_tensors
from luthier.frontend.ordering import needed_nodes
from luthier.frontend.refusals import Refusal
from luthier.frontend.scopes import ImportState, Subgraph
from luthier.frontend.sizes.sizing import SizeTable
from luthier.frontend.support import check_limits, check_names, refuse_unsupported
from luthier.frontend.tensors import TensorReader
from luthier.frontend.wording import plain
from luthier.graph.builder import constant
from luthier.graph.nodes import Graph, Side


@dataclass(frozen=True)
class ParsedModel:
    """An ONNX model that was read and checked, and can be imported at any number of shapes."""

    name: str
    graph: onnx.GraphProto
    opset: int
    tensors: TensorReader
    side: Side | None = None  # the only one to import
    state: Mapping[str, str] = field(default_factory=dict)  # the outputs that stay in the context, by their inputs

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that have no initializer, in order."""
        stored = {tensor.name for tensor in self.graph.initializer}
        return list(dict.fromkeys(info.name for info in self.graph.input if info.name not in stored))


def parse_model(source: str | PathLike[str] | onnx.ModelProto) -> ParsedModel:
    if isinstance(source, onnx.ModelProto):
        model, tensors, model_name = source, TensorReader(), "the model"
    elif isinstance(source, str | PathLike):
        path = Path(source)
        model, lifted = read_onnx(path)
        tensors, model_name = TensorReader(path, lifted), plain(path.name)
    else:
        raise ModelError(f"a model cannot be of type {type(source).__name__}", "give a path or an onnx.ModelProto")
    if not model.graph.output:
        raise ModelError(f"{model_name} has no outputs", EXPORT_AGAIN)
    check_names(model.graph, model_name)
    check_limits(model, model_name)
    model = _inlined(model, model_name)
    nodes = needed_nodes(model.graph, model_name)
    refuse_unsupported(nodes, model_name)
    # A model of custom nodes alone need not declare the standard's opset.
    opset = 0 if nodes and all(map(custom_converter, nodes)) else _opset(model, model_name)
    return ParsedModel(model_name, model.graph, opset, tensors)


def import_model(
    source: str | PathLike[str] | onnx.ModelProto | ParsedModel,
    shapes: Mapping[str, Sequence[int]] | None = None,
    consts: Mapping[str, ArrayLike] | None = None,
    table: SizeTable | None = None,
) -> Graph:
    """Return the graph of an ONNX model. The graphs of one `ParsedModel` share their weights.

    `shapes` fixes the inputs' shapes, and may name the only input "". `consts` turns inputs into constants.
    `table` has the sizes that the shapes depend on.
    """
    model = source if isinstance(source, ParsedModel) else parse_model(source)
    builder = ImportBuilder(pool=model.tensors.pool, table=table)
    graph = Subgraph(model.graph, ImportState(model.name, model.tensors, bool(shapes)), model.opset)
    inputs = bind_inputs(model.graph, builder, shapes or {}, consts or {}, model.name)
    if side := model.side:
        inputs[side.switch] = constant(side.switch, np.full(inputs[side.switch].shape, side.value))
    results = graph.convert(builder, inputs)
    for name, result in zip(graph.outputs, results, strict=True):
        try:
            require_tensors([result], f"output {quoted(name)} of {model.name}")
        except Refusal as error:
            raise ModelError(str(error), error.hint) from None
    folded = [info.name for info in model.graph.input if info.name not in graph.inputs or info.name in (consts or {})]
    outputs = dict(zip(graph.outputs, results, strict=True))
    if side:  # a merged decoder gives an empty tensor for a cache that the other side made, and that stays as it is
        emptied = {old: new for old, new in model.state.items() if outputs[new].size == 0}
        outputs |= {new: inputs[old] for old, new in emptied.items() if old in side.exclusive}
    finished = builder.finish(outputs, folded)
    return replace(finished, usual={size: size.high for size in builder.table.sizes}, side=model.side)


def _inlined(model: onnx.ModelProto, model_name: str) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the functions of {model_name} cannot be inlined: {plain(error)}", EXPORT_AGAIN) from None


def _opset(model: onnx.ModelProto, model_name: str) -> int:
    version = next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), None)
    newest = onnx.defs.onnx_opset_version()
    if version is None and all(node.domain not in STANDARD_DOMAINS for node in model.graph.node) and model.opset_import:
        return newest
    if version is None:
        raise ModelError(f"{model_name} declares no opset, so it may be truncated", EXPORT_AGAIN)
    if not 1 <= version <= newest:
        raise ModelError(
            f"{model_name} uses opset {version}, and opsets 1 to {newest} are supported",
            "export it with one of those, or convert it with onnx.version_converter",
        )
    return int(version)
