"""A model's inputs: each gets a fixed shape, or becomes a constant."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from luthier.errors import ModelError, listed, quoted
from luthier.frontend.refusals import BadInputShape
from luthier.frontend.tensors import element_type
from luthier.frontend.wording import plain
from luthier.graph.builder import GraphBuilder, constant
from luthier.graph.nodes import Value
from luthier.ir.extents import Dim, varies
from luthier.ir.types import DType

# Each dimension is a number, or else its name. None if not even the rank is declared.
Declared = list[int | str] | None

# For each input a shape, or a list of shapes.
Shapes = Mapping[str, Sequence[int | Dim] | Sequence[Sequence[int | Dim]]]
MOST_SHAPES = 64


def shape_sets(shapes: Shapes) -> list[dict[str, Any]]:
    """Return a mapping of inputs to shapes for each shape set.

    The n-th shapes of all inputs go together. An input with one shape has it in every set.
    """
    lists = {
        name: list(given) if isinstance(given, list | tuple) and any(map(_is_shape, given)) else [given]
        for name, given in shapes.items()
    }
    count = max(map(len, lists.values()), default=1)
    if any(len(given) not in (1, count) for given in lists.values()):
        counts = ", ".join(f"{len(given)} for {quoted(name)}" for name, given in lists.items())
        raise ModelError(f"the inputs' shapes cannot be paired: {counts}", f"give each input one shape, or {count}")
    if count > MOST_SHAPES:
        raise ModelError(f"{count} shapes are given, and the limit is {MOST_SHAPES}", "pad inputs to fewer shapes")
    every = [{name: given[number % len(given)] for name, given in lists.items()} for number in range(count)]
    return list({repr(choice): choice for choice in every}.values())


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def fed_inputs(graph: onnx.GraphProto, consts: Collection[str]) -> list[onnx.ValueInfoProto]:
    """Return the inputs that a run is given: those without an initializer that are not made constants."""
    stored = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in stored and info.name not in consts]


def shapes_by_input(
    graph: onnx.GraphProto,
    shapes: Mapping[str, Any],
    consts: Collection[str],
    model_name: str,
    dims: Collection[str] = (),
) -> dict[str, Any]:
    """Return the shapes under their inputs' names. An extent may be a range, or the name of one of `dims`."""
    if unknown := [name for name in consts if name not in {info.name for info in graph.input}]:
        names = [info.name for info in fed_inputs(graph, ())]
        raise ModelError(
            f"--const names {listed(unknown)}, which is no input of {model_name}", f"its inputs are {listed(names)}"
        )
    names, given = [info.name for info in fed_inputs(graph, consts)], dict(shapes)
    if "" in given:
        if len(names) != 1 or names[0] in given:
            raise ModelError(
                f"a shape without a name is ambiguous: the inputs of {model_name} are {listed(names)}",
                "name the input, as in --shape NAME=1,3,224,224",
            )
        given[names[0]] = given.pop("")
    if unknown := [name for name in given if name not in names]:
        raise ModelError(
            f"--shape names {listed(unknown)}, which is no input of {model_name}", f"its inputs are {listed(names)}"
        )
    for info in (info for info in graph.input if info.name in given):
        _check_shape(given[info.name], _declared(info), f"input {quoted(info.name)} of {model_name}", dims)
    return given


def bind_inputs(
    graph: onnx.GraphProto,
    builder: GraphBuilder,
    shapes: Mapping[str, Sequence[int]],
    consts: Mapping[str, ArrayLike],
    model_name: str,
) -> dict[str, Value]:
    """Return a value for each input, except those that keep their initializer."""
    fed, given = fed_inputs(graph, consts), shapes_by_input(graph, shapes, consts, model_name)
    names = [info.name for info in fed]
    if causes := [cause for info in fed if info.name not in given for cause in open_causes(info, model_name)]:
        raise ModelError("\n".join(causes), "give each of these inputs a shape")

    values = {}
    for info in graph.input:
        owner = f"input {quoted(info.name)} of {model_name}"
        if info.name in consts:
            values[info.name] = _constant(info, consts[info.name], owner)
        elif info.name in names and info.name not in values:
            dtype, declared = _dtype(info, owner), _declared(info)
            shape = tuple(x if varies(x) else int(x) for x in given.get(info.name, declared or ()))
            try:
                values[info.name] = builder.input(info.name, shape, dtype)
            except ValueError as error:
                raise BadInputShape(
                    f"{owner}: {error}", "pass a smaller shape with --shape, or smaller ranges with --dim"
                ) from None
    return values


def _dtype(info: onnx.ValueInfoProto, owner: str) -> DType:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "no_type").replace("_", " ")
        raise ModelError(f"{owner} is not a tensor: it has {kind}", "export the model with tensors as its inputs")
    return element_type(info.type.tensor_type.elem_type, owner)


def _declared(info: onnx.ValueInfoProto) -> Declared:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") else plain(dim.dim_param or "?")
        for dim in info.type.tensor_type.shape.dim
    ]


def _is_open(dimension: int | str) -> bool:
    return isinstance(dimension, str) or dimension < 1


def _text(declared: Sequence[object]) -> str:
    return f"[{', '.join(map(str, declared))}]"


def open_causes(info: onnx.ValueInfoProto, model_name: str, axes: Sequence[int] = ()) -> list[str]:
    """Return what is open in an input's shape, if anything is. `axes` are those to name, and by default all."""
    owner, declared = f"input {quoted(info.name)} of {model_name}", _declared(info)
    _dtype(info, owner)
    if declared is None:
        return [f"{owner} has no declared shape"]
    axes = axes or [axis for axis, dimension in enumerate(declared) if _is_open(dimension)]
    which = f"dimension {axes[0]} is" if len(axes) == 1 else f"dimensions {', '.join(map(str, axes))} are"
    return [f"{owner} has no fixed shape: {_text(declared)} ({which} open)"] if axes else []


def _check_shape(shape: Sequence[Any], declared: Declared, owner: str, dims: Collection[str]) -> None:
    try:
        extents = [
            x if isinstance(x, Dim) or varies(x) or (isinstance(x, str) and x in dims) else operator.index(x)
            for x in shape
        ]
    except TypeError:
        extents = [-1]
    if any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise BadInputShape(
            f"{owner} cannot have the shape {shape!r}",
            "give --shape whole numbers that are not negative, or ranges such as 1..8",
        )
    if declared is not None and len(declared) != len(extents):
        raise BadInputShape(
            f"{owner} has {len(declared)} dimensions, {_text(declared)}, but the given shape is {_text(extents)}",
            f"give --shape {len(declared)} numbers",
        )


def constant_arrays(
    graph: onnx.GraphProto, consts: Mapping[str, ArrayLike], model_name: str
) -> dict[str, NDArray[Any]]:
    """Return what --const gives, in the types and shapes of those inputs."""
    infos = (info for info in graph.input if info.name in consts)
    values = (_constant(info, consts[info.name], f"input {quoted(info.name)} of {model_name}") for info in infos)
    return {value.name: np.asarray(value.constant) for value in values}


def _constant(info: onnx.ValueInfoProto, content: ArrayLike, owner: str) -> Value:
    dtype, declared = _dtype(info, owner), _declared(info)
    try:
        given = np.asarray(content)
        with np.errstate(all="ignore"):
            is_number = given.dtype.kind in "biuf" or given.dtype == dtype.numpy
            array = given.astype(dtype.numpy) if is_number else None
    except ValueError:
        array = None
    if array is None or not (dtype.is_float or np.array_equal(array, given)):
        raise ModelError(f"{owner} is {dtype}, which cannot hold the given constant", f"give --const {dtype} values")
    if declared is not None:
        if array.size == 1 and all(_is_open(size) or size == 1 for size in declared):
            array = array.reshape((1,) * len(declared))
        if array.ndim != len(declared) or any(
            not _is_open(size) and size != extent for size, extent in zip(declared, array.shape, strict=True)
        ):
            raise ModelError(
                f"{owner} has the shape {_text(declared)}, but the given constant has {list(array.shape)}",
                "give --const an array of that shape",
            )
    return constant(info.name, array)
