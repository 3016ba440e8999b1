"""Errors for inputs whose names or shapes are not a model's."""

from collections.abc import Mapping, Sequence
from typing import Any

from luthier.errors import UsageError, quoted
from luthier.runtime.tensors import Tensor, shape_text

Shapes = tuple[tuple[int, ...], ...]  # of all inputs


def listing(tensors: Sequence[Tensor]) -> str:
    listed = ", ".join(f"{quoted(tensor.name)} ({tensor.dtype} {shape_text(tensor)})" for tensor in tensors)
    return f"the model's inputs are {listed}" if listed else "the model has no inputs"


def check_names(given: object, tensors: Sequence[Tensor], description: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(f"expected a dict of arrays by name, got {type(given).__name__}", listing(tensors))
    names = [tensor.name for tensor in tensors]
    if given.keys() == set(names):
        return
    for name in description["folded_inputs"]:
        if name in given:
            raise UsageError(
                f"input {quoted(name)} became a constant when the library was built, and cannot be fed",
                "leave it out; to change its value, build the library again",
            )
    for pair in description.get("state", ()):
        if pair["input"] in given:
            raise UsageError(
                f"input {quoted(pair['input'])} is state that the model keeps, and cannot be fed",
                "leave it out; reset() starts the state again",
            )
    problems = [f"unknown input {quoted(name)}" for name in given if name not in names]
    problems += [f"missing input {quoted(name)}" for name in names if name not in given]
    raise UsageError("; ".join(problems), listing(tensors))


def shape_error(shapes: Shapes, tensors: Sequence[Tensor], built: Sequence[Shapes]) -> UsageError:
    """Return the error for shapes that are none of the fixed ones which a library was `built` for."""
    for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        known = dict.fromkeys(plan[index] for plan in built)
        if shape not in known:
            expected = " or ".join(str(list(option)) for option in known)
            return UsageError(
                f"input {quoted(tensor.name)}: expected shape {expected}, got {list(shape)}",
                "reshape the array, or build the library for its shape with --shape",
            )
    expected = " or ".join(str([list(shape) for shape in plan]) for plan in built)
    return UsageError(
        f"expected the inputs' shapes to be {expected}, got {[list(shape) for shape in shapes]}",
        "build the library for these shapes with --shape",
    )
