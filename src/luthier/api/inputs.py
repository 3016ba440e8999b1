"""The inputs of a whole-model run: the user's, or seeded ones that the model accepts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from luthier.api.arrays import Arrays, read_inputs
from luthier.api.sizes import asked_side, seeded_shapes
from luthier.devices.models import seeded_inputs, steered, with_zero_integers
from luthier.errors import UsageError, quoted
from luthier.ir.extents import at_sizes, fewest, most, sizes_in, varies
from luthier.ir.index import Size
from luthier.library.sizes import inputs_and_state
from luthier.options.running import RunOptions
from luthier.runtime import Model

if TYPE_CHECKING:
    from luthier.devices.remote_model import RemoteModel
    from luthier.graph.nodes import Graph


def model_inputs(
    model: Model | RemoteModel, options: RunOptions, run: Callable[[Arrays], object], with_state: bool = False
) -> Arrays:
    """Return the file's inputs, or seeded ones that the model accepts, which `run` tries.

    `with_state` adds a seeded array for each state. Otherwise they are for a first run.
    """
    if options.input is not None:
        if options.dims or options.shapes:
            raise UsageError("--dim and --shape size seeded inputs, and --input gives real ones", "leave one out")
        return read_inputs(options.input, [tensor.name for tensor in model.inputs])
    shapes = seeded_shapes(model.description, options.dims, options.shapes, is_first_run=not with_state)
    first = model.description["variants"][0]["plans"][0]
    inputs = seeded_inputs(inputs_and_state(first) if with_state else first["inputs"], shapes)
    steering = model.description["notes"].get("steering", {}) | asked_side(
        model.description, options.dims, not with_state
    )
    if not any(array.dtype.kind in "iu" for array in inputs.values()):
        return steered(inputs, steering)
    for candidate in (steered(inputs, steering), steered(with_zero_integers(inputs), steering)):
        try:
            run(candidate)
        except UsageError as error:
            refusal = error.message
        else:
            return candidate
    raise UsageError(f"the model refuses seeded inputs: {refusal}", "pass real ones with --input")


def graph_inputs(graphs: Sequence[Graph], given: Path | Mapping[str, ArrayLike] | None) -> tuple[list[Arrays], int]:
    """Return inputs for each shape of the model, and how many are the user's. Shapes they do not fit are seeded."""
    if isinstance(given, Path):
        given = read_inputs(given, [value.name for value in graphs[0].fed_inputs])
    if not isinstance(given, Mapping | None):
        raise UsageError(f"input is a {type(given).__name__}", "give a dict of arrays by name, or a file's path")
    if given is None:
        return list(map(_seeded, graphs)), 0
    refusals = []
    for graph in graphs:
        if graph.side and np.any(given.get(graph.side.switch, graph.side.value)) != graph.side.value:
            continue
        try:
            arrays, sizes = _checked(graph, given)
        except UsageError as error:
            refusals.append(error)
            continue
        if graph.class_limit is None or graph.class_limit.at(sizes) >= 0:
            return [arrays if other is graph else _seeded(other) for other in graphs], 1
    raise refusals[0]


def _seeded(graph: Graph) -> Arrays:
    from luthier.graph.steering import steering_values

    tensors = [{"name": value.name, "dtype": value.dtype.numpy} for value in graph.inputs]
    shapes = {value.name: at_sizes(value.shape, graph.usual) for value in graph.inputs}
    side = {graph.side.switch: graph.side.value} if graph.side else {}
    return steered(seeded_inputs(tensors, shapes), steering_values(graph) | side)


def _checked(graph: Graph, given: Mapping[str, ArrayLike]) -> tuple[Arrays, dict[Size, int]]:
    """Return the inputs as arrays, and their sizes. Raises now for what the library would refuse once it is built."""
    values = {value.name: value for value in graph.fed_inputs}
    problems = [f"unknown input {quoted(name)}" for name in given if name not in values]
    problems += [f"missing input {quoted(name)}" for name in values if name not in given]
    try:
        arrays = {name: np.asarray(given[name]) for name in values if name in given}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"an input is not an array: {error}", "pass NumPy arrays") from None
    sizes: dict[Size, int] = {}
    for name, array in arrays.items():
        value = values[name]
        for extent, length in zip(value.shape, array.shape, strict=False):
            for size in sizes_in(extent):
                sizes.setdefault(size, min(max(length, size.low), size.high))
        if array.dtype != value.dtype.numpy:
            problems.append(f"input {quoted(name)}: expected dtype {value.dtype}, got {array.dtype}")
        if name in graph.ignored:
            continue
        if array.ndim != len(value.shape) or array.shape != at_sizes(value.shape, sizes):
            problems.append(f"input {quoted(name)}: expected shape {_text(value.shape)}, got {list(array.shape)}")
    if problems:
        listed = (
            ", ".join(f"{quoted(value.name)} ({value.dtype} {_text(value.shape)})" for value in values.values())
            or "none"
        )
        raise UsageError("; ".join(problems), f"the model's inputs are {listed}")
    return arrays, {size: size.high for size in graph.usual} | sizes


def _text(shape: Sequence[int]) -> str:
    texts = (f"{extent}={fewest(extent)}..{most(extent)}" if varies(extent) else str(extent) for extent in shape)
    return f"[{', '.join(texts)}]"
