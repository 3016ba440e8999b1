"""A model's weights in an order that no schedule or target changes, and the structure that other weights must fit."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from luthier.errors import ModelError, quoted
from luthier.graph.nodes import Graph, Transposed, Value
from luthier.ir.evaluate import Array
from luthier.library.program import Structure

_FEWEST_SHARED = 1 << 14  # bytes. Smaller arrays may be one because a fold had equal inputs
_BUILD_AGAIN = "build a library for this model with luthier compile --weights separate"


def gather_weights(graphs: Sequence[Graph]) -> tuple[tuple[Array, ...], Structure, dict[Value, int]]:
    """Return the arrays to store, the structure, and each constant's place among the arrays.

    The graphs of several shapes each have their own value for a weight, and it is stored once. They are paired by name,
    or by a large array that they share, so that two weights never merge because they happen to be equal.
    """
    stored: list[Value] = []
    numbers: dict[Value, int] = {}
    namesakes: dict[tuple[object, ...], list[int]] = {}
    by_array: dict[int, int] = {}
    for graph in graphs:
        occurrences: Counter[tuple[object, ...]] = Counter()
        for value in dict.fromkeys(map(_stored, _uses(graph))):
            form = (value.name, value.shape, value.dtype)
            occurrences[form] += 1
            candidates = namesakes.setdefault((form, occurrences[form]), [])
            number = next((number for number in candidates if _same_bits(stored[number], value)), len(stored))
            is_large = value.bytes >= _FEWEST_SHARED
            numbers[value] = by_array.setdefault(id(value.constant), number) if is_large else number
            if numbers[value] == len(stored):
                candidates.append(len(stored))
                stored.append(value)
    structure = Structure(
        tuple(operation for graph in graphs for _, operation in _operations(graph)),
        tuple(numbers[_stored(value)] for graph in graphs for value in _uses(graph)),
        tuple(value.name for value in stored),
    )
    return tuple(map(_array, stored)), structure, numbers


def fit_weights(graphs: Sequence[Graph], structure: Structure) -> tuple[Array, ...]:
    """Return the graphs' weights as a library of this structure stores them. Raises at the first difference."""
    found = [operation for graph in graphs for operation in _operations(graph)]
    for own, expected in zip_longest(found, structure.operations):
        where, operation = own or ("", None)
        if operation != expected:
            texts = (side[0] if side else "" for side in (operation, expected))
            raise ModelError(_difference(where, *texts), _BUILD_AGAIN)
    stored: dict[int, Value] = {}
    uses = [value for graph in graphs for value in _uses(graph)]
    if len(uses) != len(structure.uses):
        raise ModelError(f"it reads weights {len(uses)} times, and the library {len(structure.uses)}", _BUILD_AGAIN)
    numbered = dict.fromkeys(zip(uses, structure.uses, strict=True))
    for value, number in numbered:
        if isinstance(value, Transposed) and (value.source, number) in numbered:  # the library ties them too
            continue
        first = stored.setdefault(number, value)
        if not _same_bits(first, value):
            one, other = quoted(first.name), quoted(value.name)
            both = f"{one} and {other}" if one != other else f"the forms of {one}"
            raise ModelError(
                f"{both} differ, and the library stores them as one weight, because they were tied or equal in the "
                "model that it was built from",
                _BUILD_AGAIN,
            )
    return tuple(_array(stored[number]) for number in sorted(stored))


def _difference(where: str, found: str, expected: str) -> str:
    if not found or not expected:
        return f"the library has nothing for {where}, {found}" if found else f"it lacks the library's {expected}"
    if found == expected:
        return f"{where}, {found}, has other attributes than in the library, or reads other tensors"
    return f"{where} is {found}, where the library has {expected}"


def _uses(whole: Graph) -> Iterator[Value]:
    """Yield a constant for each time that it is read."""
    for graph, _ in whole.nested():
        read = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values())
        yield from (value for value in read if value.constant is not None)


def _stored(value: Value) -> Value:
    return value.source if isinstance(value, Transposed) else value


def _operations(whole: Graph) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yield each operation's name for messages, and its entry in `Structure`, which ignores tied constants."""
    for graph, _ in whole.nested():
        numbers = {value: n for n, value in enumerate((*graph.inputs, *(node.output for node in graph.nodes)))}
        yield "the list of inputs", (_forms(graph.inputs), "")
        for node in graph.nodes:
            # A failure's message names nodes, and another export may rename them.
            attributes = {} if node.operator == "fail" else dict(node.attributes)
            details = _digest([attributes, [numbers.get(value) for value in node.inputs]])
            text = f"{node.operator}{_forms(node.inputs)} -> {_form(node.output)}"
            yield f"node {quoted(node.name)}", (text, details)
        outputs = list(graph.outputs.values())
        yield "the list of outputs", (_forms(outputs), _digest([numbers.get(value) for value in outputs]))


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def _forms(values: Sequence[Value]) -> str:
    return f"({', '.join(map(_form, values))})"


def _form(value: Value) -> str:
    return f"{'constant ' * (value.constant is not None)}{value.dtype.name}[{','.join(map(str, value.shape))}]"


def _array(value: Value) -> Array:
    return np.asarray(value.constant, order="C")


def _same_bits(first: Value, second: Value) -> bool:
    one, other = (_array(value).reshape(-1).view(np.uint8) for value in (first, second))
    return first.shape == second.shape and (first.constant is second.constant or np.array_equal(one, other))
