"""Turns a whole model into a graph."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import onnx
import onnx.inliner
from numpy.typing import ArrayLike

from luthier.errors import ModelError
from luthier.frontend.calls import Call, Refusal
from luthier.frontend.custom import STANDARD_DOMAINS, custom_attributes, custom_converter
from luthier.frontend.files import EXPORT_AGAIN, read_model
from luthier.frontend.inputs import bind_inputs
from luthier.frontend.operators import CONVERTERS
from luthier.frontend.schemas import check_inputs, read_attributes
from luthier.frontend.tensors import read_tensor
from luthier.frontend.wording import listed, plain, quoted
from luthier.graph.builder import GraphBuilder
from luthier.graph.nodes import Graph, Value

OLDEST_OPSET = 7


def import_model(
    source: str | PathLike[str] | onnx.ModelProto,
    shapes: Mapping[str, Sequence[int]] | None = None,
    consts: Mapping[str, ArrayLike] | None = None,
) -> Graph:
    """`shapes` fixes inputs' shapes, that of the only input under the name "". `consts` makes inputs constants."""
    if isinstance(source, onnx.ModelProto):
        model, path, model_name = source, None, "the model"
    elif isinstance(source, str | PathLike):
        path = Path(source)
        model, model_name = read_model(path), plain(path.name)
    else:
        raise ModelError(f"a model cannot be of type {type(source).__name__}", "give a path or an onnx.ModelProto")
    if not model.graph.output:
        raise ModelError(f"{model_name} has no outputs", EXPORT_AGAIN)
    model = _inlined(model, model_name)
    nodes = _needed_nodes(model.graph, model_name)
    _refuse_unsupported(nodes, model_name)
    # A model of custom nodes alone need not declare the standard's opset.
    opset = 0 if nodes and all(map(custom_converter, nodes)) else _opset(model, model_name)

    builder = GraphBuilder()
    values = bind_inputs(model.graph, builder, shapes or {}, consts or {}, model_name)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    folded = [each.name for each in model.graph.input if each.name in stored or each.name in (consts or {})]
    makers = {name: node for node in nodes for name in node.output}

    def value(name: str, reader: str) -> Value:
        if name not in values:
            if name in makers:
                raise ModelError(
                    f"{_title(makers[name])}: its optional output {quoted(name)} is not supported",
                    "export the model for inference, without that output",
                )
            if name not in stored:
                raise ModelError(f"{reader} needs {quoted(name)}, which nothing in {model_name} gives", EXPORT_AGAIN)
            values[name] = read_tensor(stored[name], name, path)
        return values[name]

    for node in nodes:
        title = _title(node)
        operands = tuple(value(name, title) if name else None for name in node.input)
        try:
            results = _convert(node, operands, opset, builder, path)
        except (ValueError, OverflowError) as error:
            general = f"check that the model can take the given shapes; if it can, {EXPORT_AGAIN}"
            hint = error.hint if isinstance(error, Refusal) else general if shapes else EXPORT_AGAIN
            raise ModelError(f"{title}: {error}", hint) from None
        values.update(zip(node.output, results, strict=False))
    return builder.finish({each.name: value(each.name, "an output") for each in model.graph.output}, folded)


def _convert(
    node: onnx.NodeProto, operands: tuple[Value | None, ...], opset: int, builder: GraphBuilder, path: Path | None
) -> Sequence[Value]:
    if convert := custom_converter(node):
        given = custom_attributes(node, path)
        return convert(Call(builder, _name(node), node.op_type, opset, operands, given, len(node.output)))
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
    except onnx.defs.SchemaError:
        raise ValueError(f"the operator does not exist in opset {opset}") from None
    check_inputs(schema, operands)
    attributes = read_attributes(schema, node, path)
    results = CONVERTERS[node.op_type](
        Call(builder, _name(node), node.op_type, opset, operands, attributes, len(node.output))
    )
    return [results] if isinstance(results, Value) else results


def _name(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def _title(node: onnx.NodeProto) -> str:
    return f"node {quoted(_name(node))} ({node.op_type})"


def _inlined(model: onnx.ModelProto, model_name: str) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the functions of {model_name} cannot be inlined: {plain(error)}", EXPORT_AGAIN) from None


def _opset(model: onnx.ModelProto, model_name: str) -> int:
    version = next((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), None)
    if version is None:
        raise ModelError(f"{model_name} declares no opset, so it may be truncated", EXPORT_AGAIN)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= version <= newest:
        raise ModelError(
            f"{model_name} uses opset {version}, and opsets {OLDEST_OPSET} to {newest} are supported",
            "export it with one of those, or convert it with onnx.version_converter",
        )
    return int(version)


def _reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, its subgraphs included."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*filter(None, node.input), *(name for each in inner for name in _reads(each))]


def _needed_nodes(graph: onnx.GraphProto, model_name: str) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, in the file's order as far as that lets each follow those that it reads."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    given = {each.name for each in (*graph.input, *graph.initializer)}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, number) != number or name in given:
                raise ModelError(f"{model_name} defines {quoted(name)} twice", EXPORT_AGAIN)
    sources = [{makers[name] for name in _reads(node) if name in makers} for node in nodes]
    needed: set[int] = set()
    pending = [makers[each.name] for each in graph.output if each.name in makers]
    while pending:
        if (number := pending.pop()) not in needed:
            needed.add(number)
            pending += sources[number]

    placed: dict[int, None] = {}
    entered: set[int] = set()
    pending = sorted(needed, reverse=True)
    while pending:
        number = pending[-1]
        waiting = sorted((source for source in sources[number] if source not in placed), reverse=True)
        if not waiting:
            placed[pending.pop()] = None
        elif number in entered:
            raise ModelError(f"node {quoted(_name(nodes[number]))} of {model_name} is part of a cycle", EXPORT_AGAIN)
        else:
            entered.add(number)
            pending += waiting
    return [nodes[number] for number in placed]


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto], model_name: str) -> None:
    found: dict[str, list[str]] = {}

    def visit(node: onnx.NodeProto) -> None:
        standard = node.domain in STANDARD_DOMAINS
        if not (standard and node.op_type in CONVERTERS) and not custom_converter(node):
            found.setdefault(plain(node.op_type if standard else f"{node.domain}.{node.op_type}"), []).append(
                _name(node)
            )
        for attribute in node.attribute:
            for inner in attribute.g.node:
                visit(inner)

    for node in nodes:
        visit(node)
    if found:
        lines = (
            f"\n  {operator}: {len(names)} node{'s' * (len(names) > 1)} ({listed(names, 3)})"
            for operator, names in sorted(found.items())
        )
        raise ModelError(
            f"{model_name} uses operators that are not supported:{''.join(lines)}",
            "export the model without them, cut them off with onnx.utils.extract_model, or define them with "
            "luthier.te.register; docs/operators.md lists what is supported",
        )
