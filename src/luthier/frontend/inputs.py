"""A model's inputs: each gets a fixed shape, or becomes a constant."""

import operator
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from luthier.errors import ModelError, flag_name
from luthier.frontend.tensors import element_type
from luthier.frontend.wording import listed, plain, quoted
from luthier.graph.builder import GraphBuilder, constant
from luthier.graph.nodes import Value
from luthier.ir.tensors import Shape
from luthier.ir.types import DType

# Each dimension is a number, or else its name. None if not even the rank is declared.
Declared = list[int | str] | None

# For each input a shape, or a list of shapes.
Shapes = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
MOST_SHAPES = 64


def shape_sets(shapes: Shapes) -> list[dict[str, Any]]:
    """The n-th shapes of all inputs go together. An input with one shape has it every time."""
    lists = {
        name: list(given) if isinstance(given, list | tuple) and any(map(_is_shape, given)) else [given]
        for name, given in shapes.items()
    }
    count = max(map(len, lists.values()), default=1)
    if any(len(each) not in (1, count) for each in lists.values()):
        counts = ", ".join(f"{len(each)} for {quoted(name)}" for name, each in lists.items())
        raise ModelError(f"the inputs' shapes cannot be paired: {counts}", f"give each input one shape, or {count}")
    if count > MOST_SHAPES:
        raise ModelError(f"{count} shapes are given, and the limit is {MOST_SHAPES}", "pad inputs to fewer shapes")
    every = [{name: each[number % len(each)] for name, each in lists.items()} for number in range(count)]
    return list({repr(each): each for each in every}.values())


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def bind_inputs(
    graph: onnx.GraphProto,
    builder: GraphBuilder,
    shapes: Mapping[str, Sequence[int]],
    consts: Mapping[str, ArrayLike],
    model_name: str,
) -> dict[str, Value]:
    """A value for each input, but for those that keep their initializer."""
    stored = {tensor.name for tensor in graph.initializer}
    names = [each.name for each in graph.input if each.name not in stored]
    if unknown := [name for name in consts if name not in {each.name for each in graph.input}]:
        raise ModelError(
            f"--const names {listed(unknown)}, which is no input of {model_name}", f"its inputs are {listed(names)}"
        )
    names = [name for name in names if name not in consts]
    given = dict(shapes)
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
    _refuse_open([each for each in graph.input if each.name in names and each.name not in given], model_name)

    values = {}
    for each in graph.input:
        owner = f"input {quoted(each.name)} of {model_name}"
        if each.name in consts:
            values[each.name] = _constant(each, consts[each.name], owner)
        elif each.name in names and each.name not in values:
            dtype, declared = _dtype(each, owner), _declared(each)
            shape = _given(given[each.name], declared, owner) if each.name in given else tuple(map(int, declared or ()))
            try:
                values[each.name] = builder.input(each.name, shape, dtype)
            except ValueError as error:
                raise ModelError(f"{owner}: {error}", "pass a smaller shape with --shape") from None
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
        each.dim_value if each.HasField("dim_value") else plain(each.dim_param or "?")
        for each in info.type.tensor_type.shape.dim
    ]


def _is_open(dimension: int | str) -> bool:
    return isinstance(dimension, str) or dimension < 1


def _text(declared: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, declared))}]"


def _refuse_open(inputs: Sequence[onnx.ValueInfoProto], model_name: str) -> None:
    causes, flags = [], []
    for each in inputs:
        owner, declared = f"input {quoted(each.name)} of {model_name}", _declared(each)
        _dtype(each, owner)
        if declared is None:
            causes.append(f"{owner} has no declared shape")
        elif axes := [str(axis) for axis, dimension in enumerate(declared) if _is_open(dimension)]:
            which = f"dimension {axes[0]} is" if len(axes) == 1 else f"dimensions {', '.join(axes)} are"
            causes.append(f"{owner} has no fixed shape: {_text(declared)} ({which} open)")
        else:
            continue
        dimensions = declared or ["?"] * 4
        usual = (1, 3, 224, 224) if len(dimensions) == 4 else (1, *(128,) * len(dimensions))
        example = ",".join(str(usual[axis] if _is_open(size) else size) for axis, size in enumerate(dimensions))
        flags.append("--shape " + shlex.quote(f"{flag_name(each.name)}={example}"))
    if causes:
        raise ModelError("\n".join(causes), f"pass the sizes that you will use, as in {' '.join(flags)}")


def _given(shape: Sequence[int], declared: Declared, owner: str) -> Shape:
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        extents = (-1,)
    if min(extents, default=0) < 0:
        raise ModelError(f"{owner} cannot have the shape {shape!r}", "give --shape whole numbers that are not negative")
    if declared is not None and len(declared) != len(extents):
        raise ModelError(
            f"{owner} has {len(declared)} dimensions, {_text(declared)}, but the given shape is {list(extents)}",
            f"give --shape {len(declared)} numbers",
        )
    return extents


def _constant(info: onnx.ValueInfoProto, content: ArrayLike, owner: str) -> Value:
    dtype, declared = _dtype(info, owner), _declared(info)
    try:
        given = np.asarray(content)
        with np.errstate(all="ignore"):
            array = given.astype(dtype.numpy) if given.dtype.kind in "biuf" else None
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
