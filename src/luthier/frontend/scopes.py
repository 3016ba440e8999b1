"""Converts the nodes of a graph, a subgraph or a function's body, each with the names that it can see."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import onnx
from onnx.defs import OpSchema

from luthier.errors import ModelError, flag_name, quoted
from luthier.frontend.builder import KEEP_WEIGHTS_NARROW, ImportBuilder
from luthier.frontend.calls import NodeCall, convert_standard
from luthier.frontend.checks.quantisation import check_parameters
from luthier.frontend.custom import custom_attributes, custom_converter
from luthier.frontend.declarations import declaration_of
from luthier.frontend.files import EXPORT_AGAIN
from luthier.frontend.functions import function_body, has_body
from luthier.frontend.halves import Halves
from luthier.frontend.lists.values import require_tensors
from luthier.frontend.operators import CONVERTERS
from luthier.frontend.operators.legacy.experimental import early_form
from luthier.frontend.operators.legacy.opsets import OLDEST_CONVERTED, is_outdated, upgraded
from luthier.frontend.ordering import needed_nodes
from luthier.frontend.refusals import NotKnown, OpenSize, Refusal, Unbounded, Unbuildable, UndecidedShape, Unsupported
from luthier.frontend.schemas import check_inputs, read_attributes
from luthier.frontend.sub_bytes import SubByte, check_sub_bytes
from luthier.frontend.support import MOST_NODES, too_many_nodes
from luthier.frontend.tensors import TensorReader
from luthier.frontend.wording import node_name
from luthier.graph.nodes import Value
from luthier.ir.extents import Undecided, varies

# These put tensors into sequences and optionals or take them out, so float16 stays as it is.
_KEEP_TYPES = (
    "ConcatFromSequence", "Optional", "OptionalGetElement", "OptionalHasElement", "SequenceAt", "SequenceConstruct",
    "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence",
)  # fmt: skip
# Integers of 2 and 4 bits are read into a byte each, and their reader packs them again. So many are not kept.
_FEWEST_DROPPED = 1 << 16


@dataclass
class ImportState:
    """The state that all scopes share while one model is imported."""

    name: str
    tensors: TensorReader
    has_given_shapes: bool
    nodes_converted: int = 0
    halves: Halves = field(default_factory=Halves)


class Subgraph:
    """A graph that can be converted any number of times, into any builder. The model's own graph is one too."""

    def __init__(self, graph: onnx.GraphProto, source: ImportState, opset: int, outer: "Scope | None" = None) -> None:
        self._source, self._opset, self._outer = source, opset, outer
        self.nodes = needed_nodes(graph, source.name)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._read: dict[str, Value] = {}
        self.inputs = [info.name for info in graph.input if info.name not in self._stored]
        self.outputs = [info.name for info in graph.output]

    def __call__(self, builder: ImportBuilder, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"its subgraph has {len(self.inputs)} inputs, and is given {len(inputs)}")
        return self.convert(builder, dict(zip(self.inputs, inputs, strict=True)))

    def convert(self, builder: ImportBuilder, values: dict[str, Value]) -> list[Value]:
        caller = self._outer.caller if self._outer else None
        scope = Scope(self._source, builder, self._opset, dict(values), self, caller)
        scope.run(self.nodes)
        return [scope.required(name, "an output") for name in self.outputs]

    def outside(self, name: str, reader: str) -> Value | None:
        """Look up a name that is not a node's output or an input: an initializer, or a value of the enclosing scope."""
        if name in self._stored:
            try:
                value = self._read.get(name) or self._source.tensors.read(self._stored[name], name)
            except ModelError as error:
                raise ModelError(f"{reader}: {error.message}", error.hint) from None
            if not isinstance(value, SubByte) or value.bytes < _FEWEST_DROPPED:
                self._read[name] = value
            return value
        if self._outer is None:
            raise ModelError(f"{reader} needs {quoted(name)}, which nothing in {self._source.name} gives", EXPORT_AGAIN)
        return self._outer.value(name, reader)


@dataclass(frozen=True)
class Scope:
    """The values that the nodes of one graph or function body can see, by name."""

    source: ImportState
    builder: ImportBuilder
    opset: int
    values: dict[str, Value | None]  # None for an input that a function's caller left out
    graph: Subgraph | None  # None for a function's body
    caller: str | None  # the user's node, if this is part of its definition
    makers: dict[str, onnx.NodeProto] = field(default_factory=dict)

    def run(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for node in nodes:
            self.source.nodes_converted += 1
            if self.source.nodes_converted > MOST_NODES:
                raise too_many_nodes(self.source.name)
            title = _title(node)
            operands = tuple(self.value(name, title) if name else None for name in node.input)
            prepare = self.builder.local if node.op_type in KEEP_WEIGHTS_NARROW else self.builder.folded
            try:
                results = self._convert(node, tuple(operand and prepare(operand) for operand in operands))
            except (ValueError, OverflowError) as error:
                if self.caller is not None:
                    raise
                raise self._explained(error, title) from None
            self.values.update(zip(node.output, results, strict=False))
            self.makers.update(dict.fromkeys(node.output, node))

    def value(self, name: str, reader: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if name in self.makers:
            raise ModelError(
                f"{_title(self.makers[name])}: its optional output {quoted(name)} is not supported",
                "export the model for inference, without that output",
            )
        return self.graph.outside(name, reader) if self.graph else None

    def required(self, name: str, reader: str) -> Value:
        value = self.value(name, reader)
        if value is None:
            raise ValueError(f"its definition needs {quoted(name)}, which it does not have")
        return value

    def _convert(self, node: onnx.NodeProto, operands: tuple[Value | None, ...]) -> Sequence[Value | None]:
        name, source = node_name(node) if self.caller is None else self.caller, self.source
        if custom := custom_converter(node):
            require_tensors(operands, "one of its inputs")
            given = custom_attributes(node, source.tensors)
            return custom(NodeCall(self.builder, name, node.op_type, self.opset, operands, given, len(node.output)))
        declared = declaration_of(node) or early_form(node, self.opset)
        schema = declared.schema if declared else _schema(node.op_type, self.opset)
        check_inputs(schema, operands)
        attributes = read_attributes(
            schema, node, source.tensors, lambda graph: Subgraph(graph, source, self.opset, self)
        )
        check_sub_bytes(node.op_type, (*operands, *attributes.values()))
        call = NodeCall(self.builder, name, node.op_type, self.opset, operands, attributes, len(node.output), operands)
        check_parameters(call)
        if not declared and is_outdated(schema):
            return self._upgrade(node, call)
        try:
            if declared:
                return source.halves.convert(call, schema, declared.convert)
            if node.op_type not in CONVERTERS:
                raise Unsupported(f"the operator {node.op_type} of opset {self.opset}")
            if node.op_type in _KEEP_TYPES:
                return convert_standard(call)
            return source.halves.convert(call, schema, convert_standard)
        except Unsupported:
            if not has_body(schema):
                raise
        return self._expand(schema, node, call)

    def _upgrade(self, node: onnx.NodeProto, call: NodeCall) -> list[Value]:
        graph, values = upgraded(node, call)
        inner = Subgraph(graph, self.source, OLDEST_CONVERTED, replace(self, caller=call.name))
        return inner.convert(self.builder, values)

    def _expand(self, schema: OpSchema, node: onnx.NodeProto, call: NodeCall) -> list[Value | None]:
        body, opset = function_body(schema, node, call.operands, self.opset)
        opset = self.opset if schema.domain else opset  # another domain's definitions go with the model's opset
        values = {name: call.optional(number) for number, name in enumerate(body.input)}
        inner = Scope(self.source, self.builder, opset, values, None, call.name)
        inner.run(body.node)
        return [
            inner.required(own, call.name) if name else None
            for name, own in zip(node.output, body.output, strict=False)
        ]

    def _explained(self, error: Exception, title: str) -> ModelError:
        if isinstance(error, Undecided):
            sizes = sorted((size for size in error.extent.sizes if not size.from_data), key=lambda size: size.number)
            if not sizes:
                sources = filter(None, map(self.builder.table.sources.get, error.extent.sizes))
                return self._undecided(f"{title}: {error}, whose size depends on data", list(sources))
            flags = " ".join(f"--dim {shlex.quote(f'{flag_name(size.name)}={size.high}')}" for size in sizes)
            return OpenSize(f"{title}: {error}", f"fix the size, as in {flags}", error)
        if isinstance(error, NotKnown):
            return self._undecided(
                f"{title}: {error}", [error.value], error.names if isinstance(error, Unbounded) else ()
            )
        general = f"check that the model can take the given shapes; if it can, {EXPORT_AGAIN}"
        hint = error.hint if isinstance(error, Refusal) else general if self.source.has_given_shapes else EXPORT_AGAIN
        return Unbuildable(f"{title}: {error}", hint)

    def _undecided(self, message: str, values: Sequence[Value], unbounded: Sequence[str] = ()) -> UndecidedShape:
        inputs, remedies = self.builder.inputs_behind(*values), []
        if unbounded:
            flags = " ".join(f"--dim {name}=1..{1024 if len(unbounded) < 3 else 32}" for name in unbounded)
            remedies.append(f"give the least and the most that runs will need, as in {flags}")
        if inputs and all(map(_is_parameter, inputs)):
            flags = " ".join(f"--const {shlex.quote(f'{flag_name(value.name)}=VALUE')}" for value in inputs)
            remedies.append(f"fix what decides it, with {flags}")
        if not unbounded:
            remedies.append("export the model with it as a constant")
        return UndecidedShape(message, ", or ".join(remedies), [value.name for value in inputs], unbounded)


def _is_parameter(value: Value) -> bool:
    """Whether an input looks like a setting, such as a count, pads or scales, and not like what the model works on."""
    return len(value.shape) <= 1 and not varies(*value.shape) and value.size <= (4 if value.dtype.is_float else 8)


@cache
def _schema(operator: str, opset: int) -> OpSchema:
    try:
        return onnx.defs.get_schema(operator, opset)
    except onnx.defs.SchemaError:
        raise ValueError(f"the operator does not exist in opset {opset}") from None


def _title(node: onnx.NodeProto) -> str:
    return f"node {quoted(node_name(node))} ({node.op_type})"
