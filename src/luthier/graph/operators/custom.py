"""A user's operator. Its whole definition is an attribute, as plain data, so the signature holds it.

Changing a definition therefore changes the task, and reading one back runs none of the user's code. Names are left
out. The form is stored in records, so a change to it needs a new `_VERSION`.

    definition  (version, stage, ...)                  each stage reads the inputs and earlier stages, by number
    stage       (shape, reducer or None, extents of the reduction, nodes)
    node        (kind, detail, operands, indices)      operands are earlier nodes; the last node is the body
    index       (constant, (weight, atom), ...)
    atom        ("axis", number) | ("data", node, extent) | ("//" | "%" | "min" | "max", index, index)
"""

from collections.abc import Sequence
from typing import Any

from luthier.graph.operators.registry import operator
from luthier.ir import expressions as ex
from luthier.ir.index import Atom, Greatest, Index, Indices, Least, Quotient, Remainder, Var, greatest, least
from luthier.ir.tensors import Read, Tensor, compute, reads, reduce
from luthier.ir.types import BY_NAME

Definition = tuple[Any, ...]
_VERSION = 1
_ATOMS = {Quotient: "//", Remainder: "%", Least: "min", Greatest: "max"}


@operator("anchor")
def custom(*inputs: Tensor, definition: Definition) -> Tensor:
    version, *encoded = definition
    if version != _VERSION:
        raise ValueError(f"a custom operator is defined in form {version!r}, and this version reads {_VERSION}")
    tensors = list(inputs)
    for stage in encoded:
        tensors.append(_decode_stage(tensors, *stage))
    return tensors[-1]


def checked_index(value: ex.Expr, extent: int) -> Index:
    return ex.data_index(value, extent, f"an index is out of range for an axis of {extent}")


def encode(output: Tensor, given: Sequence[Tensor]) -> tuple[list[Tensor], Definition]:
    """Those of the given tensors that the output is computed from, in the order of their use, and its definition."""
    inputs: list[Tensor] = []
    computed: list[Tensor] = []

    def visit(tensor: Tensor) -> None:
        if tensor not in inputs and tensor not in computed:
            for read in () if tensor in given else reads(tensor):
                visit(read.tensor)
            (inputs if tensor in given else computed).append(tensor)

    visit(output)
    return inputs, (_VERSION, *(_encode_stage(stage, inputs + computed) for stage in computed))


def _encode_stage(stage: Tensor, tensors: Sequence[Tensor]) -> Definition:
    assert stage.body is not None
    axes = stage.axes + stage.reduction_axes
    nodes: dict[Definition, int] = {}
    numbers: dict[ex.Expr, int] = {}

    def atom(part: Atom) -> Definition:
        if isinstance(part, Var):
            return "axis", axes.index(part)
        if isinstance(part, ex.DataIndex):
            return "data", node(part.value), part.extent
        assert isinstance(part, Quotient | Remainder | Least | Greatest)
        return _ATOMS[type(part)], index(part.first), index(part.second)

    def index(whole: Index) -> Definition:
        return whole.constant, *((weight, atom(part)) for part, weight in whole.terms.items())

    def node(value: ex.Expr) -> int:
        if value not in numbers:
            encoded = (*_head(value, tensors), tuple(map(node, value.operands)), tuple(map(index, value.indices)))
            numbers[value] = nodes.setdefault(encoded, len(nodes))
        return numbers[value]

    node(stage.body)
    return stage.shape, stage.reducer, stage.reduction_shape, tuple(nodes)


def _head(value: ex.Expr, tensors: Sequence[Tensor]) -> tuple[str, Any]:
    match value:
        case Read():
            return "read", tensors.index(value.tensor)
        case ex.Const():
            # As text, since JSON has no infinity and no NaN.
            return "number", (value.dtype.name, repr(float(value.value) if value.dtype.is_float else int(value.value)))
        case ex.Cast():
            return "cast", value.dtype.name
        case ex.Unary():
            return "unary", value.operation
        case ex.Binary():
            return "binary", value.operation
        case ex.Compare():
            return "compare", value.operation
    return {ex.IndexValue: "position", ex.Select: "select", ex.Guarded: "guarded"}[type(value)], None


def _decode_stage(tensors: Sequence[Tensor], shape: Any, reducer: Any, extents: Any, nodes: Definition) -> Tensor:
    def body(at: Indices, over: Indices = ()) -> ex.Expr:
        values: list[ex.Expr] = []
        for kind, detail, operands, indices in nodes:
            decoded = tuple(_decode_index(index, at + over, values) for index in indices)
            values.append(_decode_node(kind, detail, [values[number] for number in operands], decoded, tensors))
        return values[-1]

    return reduce("custom", reducer, shape, extents, body) if reducer else compute("custom", shape, body)


def _decode_index(encoded: Definition, axes: Indices, values: Sequence[ex.Expr]) -> Index:
    def atom(kind: str, *parts: Any) -> Index:
        if kind == "axis":
            return axes[int(parts[0])]
        if kind == "data":
            return checked_index(values[parts[0]], parts[1])
        first, second = (_decode_index(part, axes, values) for part in parts)
        if kind in ("//", "%"):
            return first // second.constant if kind == "//" else first % second.constant
        return {"min": least, "max": greatest}[kind](first, second)

    return sum((atom(*part) * weight for weight, part in encoded[1:]), Index.of(encoded[0]))


def _decode_node(
    kind: str, detail: Any, operands: Sequence[ex.Expr], indices: Indices, tensors: Sequence[Tensor]
) -> ex.Expr:
    match kind:
        case "read":
            return tensors[int(detail)][indices]
        case "number":
            dtype = BY_NAME[detail[0]]
            return ex.Const(float(detail[1]) if dtype.is_float else int(detail[1]), dtype)
        case "cast":
            return ex.Cast(operands[0], BY_NAME[detail])
        case "unary":
            return ex.Unary(detail, *operands)
        case "binary":
            return ex.Binary(detail, *operands)
        case "compare":
            return ex.Compare(detail, *operands)
        case "position":
            return ex.IndexValue(indices[0])
        case "select":
            return ex.Select(*operands)
        case "guarded":
            return ex.guarded(indices, *operands)
    raise ValueError(f"a custom operator's definition holds an unknown {kind!r}")
