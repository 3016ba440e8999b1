"""`luthier.weights`: new weights for a library that has been shipped, with no code generated."""

import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from onnx import ModelProto

from luthier.api.building import constants_of
from luthier.api.sizes import given_sizes
from luthier.compiler.memory.weights import fit_weights
from luthier.errors import ModelError, UsageError, flag_name, listed
from luthier.frontend import import_ranges, parse_model
from luthier.frontend.importing import ParsedModel
from luthier.frontend.ranges.sides import find_sides
from luthier.frontend.refusals import BadInputShape
from luthier.graph.nodes import Graph
from luthier.graph.passes import simplify
from luthier.library.program import Structure
from luthier.library.reading import library_file
from luthier.library.sizes import switch_of
from luthier.library.weights_file import MAGIC, write_params
from luthier.options.building import BuildOptions
from luthier.options.paths import PathLike, as_path, refuse_overwriting, replacing
from luthier.target.extensions import multiplies_signed_bytes

_BUILD = "build it with: luthier compile MODEL.onnx -o OUT.so --weights separate"


@dataclass(frozen=True)
class WeightsResult:
    output: Path
    library: Path
    tensors: int
    weight_bytes: int
    checksum: str
    seconds: float


def weights(
    model: PathLike | ModelProto, library: PathLike, output: PathLike, *, consts: Mapping[str, Any] | None = None
) -> WeightsResult:
    """Write the model's weights to `output`, for a `library` that was built with separate ones.

    The shapes are the library's. `consts` gives again the inputs that were made constants when it was built.
    """
    started = time.monotonic()
    options = BuildOptions.among({"consts": consts}, model)
    path, destination = as_path(library, "the library"), as_path(output, "the output")
    with library_file(path) as file:
        description = file.description
    if "structure" not in description:
        raise UsageError(f"{path} holds its own weights, and takes no others", _BUILD)
    refuse_overwriting([destination], [path, *options.sources])
    _check_destination(destination)
    operations, uses = (description["structure"][key] for key in ("operations", "uses"))
    structure = Structure(tuple(map(tuple, operations)), tuple(uses))
    graphs = graphs_for(options, description, path)
    try:
        arrays = fit_weights(graphs, structure)
    except ModelError as error:
        raise ModelError(f"{_name(options)} does not fit {path}: {error.message}", error.hint) from None
    with replacing(destination) as draft:
        checksum = write_params(draft, arrays, structure)
    size = sum(array.nbytes for array in arrays)
    return WeightsResult(destination, path, len(arrays), size, f"{checksum:016x}", time.monotonic() - started)


def _name(options: BuildOptions) -> str:
    return str(options.model) if isinstance(options.model, Path) else "the model"


def _check_destination(path: Path) -> None:
    """Refuse to replace a file that Luthier did not write: a model's own data may end in .params too."""
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            start = file.read(len(MAGIC))
    except OSError as error:
        raise UsageError(f"cannot replace {path}: {error.strerror}", "choose another name") from None
    if start not in (b"", MAGIC):
        raise UsageError(
            f"the weights would replace {path}, which Luthier did not write", "move it, or choose another name"
        )


def graphs_for(options: BuildOptions, description: Mapping[str, Any], library: Path) -> list[Graph]:
    """Return the model at each of the library's shapes."""
    assert not isinstance(options.model, Graph)
    model, consts = parse_model(options.model), constants_of(options)
    model = _with_state(model, description, options, library)
    fed = [name for name in model.inputs if name not in consts and name not in model.state]
    names = [*_input_names(fed, options, description, library), *model.state]
    signed, graphs = multiplies_signed_bytes(description["platform"]), list[Graph]()
    sides = find_sides(model, consts) if switch_of(description["variants"][0]) else []
    for own, given in product([replace(model, side=side) for side in sides] or [model], given_sizes(description)):
        try:
            imported = import_ranges(own, dict(zip(names, given.shapes, strict=True)), consts, given.dims)
            graphs += [simplify(graph, signed) for graph in imported]
        except BadInputShape as error:
            cause = f"{_name(options)} does not fit the shapes of {library}: {error.message}"
            raise ModelError(cause, "build a new library for this model, with `luthier compile`") from None
    return graphs


def _with_state(
    model: ParsedModel, description: Mapping[str, Any], options: BuildOptions, library: Path
) -> ParsedModel:
    pairs = {state["input"]: state["output"] for state in description.get("state", ())}
    outputs = [info.name for info in model.graph.output]
    if missing := [*(x for x in pairs if x not in model.inputs), *(x for x in pairs.values() if x not in outputs)]:
        raise ModelError(
            f"{_name(options)} does not fit {library}, which keeps {listed(missing, 4)} as state",
            "export the model with the same names for its state, or build a library for it",
        )
    return replace(model, state=pairs)


def _input_names(names: list[str], options: BuildOptions, description: Mapping[str, Any], library: Path) -> list[str]:
    """Return the model's name for each of the library's inputs, by position, since an export may rename them."""
    expected = [tensor["name"] for tensor in description["inputs"]]
    if len(names) == len(expected) and (names == expected or set(names) != set(expected)):
        return names
    given, own = listed(names), listed(expected)
    cause = f"{_name(options)} does not fit {library}: its inputs are {given}, and the library's are {own}"
    if folded := [name for name in names if name in description["folded_inputs"]]:
        flags = " ".join(f"--const {shlex.quote(f'{flag_name(name)}=VALUE')}" for name in folded)
        raise ModelError(cause, f"give the constants that the library was built with: {flags}")
    raise ModelError(cause, "export the model as before, with the same --const flags, or build a library for it")
