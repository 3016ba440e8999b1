"""Suggests ranges for the dimensions that a model leaves open, and imports the model to see that they work."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from luthier.errors import ModelError
from luthier.frontend.ranges.dimensions import Axis
from luthier.frontend.refusals import UndecidedShape
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim, varies

# By the axis's role: the ranges to try in turn, and then single sizes. A usual size keeps a trial to one import.
_GUESSES = {
    "batch": (Dim(1, 8, (1,)), Dim(1, 1), Dim(1, 1), Dim(1, 1), Dim(1, 1)),
    "channels": (Dim(3, 3),) * 3 + (Dim(1, 1),) * 2,
    "side": (Dim(32, 1024, (224,)), Dim(32, 1024, (224,)), Dim(224, 224), Dim(32, 1024, (224,)), Dim(640, 640)),
    "samples": (Dim(1, 160000, (16000,)),) * 2 + (Dim(16000, 16000), Dim(512, 512), Dim(1, 1)),
    "past": (Dim(0, 511, (16,)),) * 2 + (Dim(127, 127), Dim(0, 511, (16,)), Dim(0, 0)),
    "length": (Dim(1, 512, (32,)), Dim(1, 512, (32,)), Dim(128, 128), Dim(1, 160000, (16000,)), Dim(1, 1)),
}
# A model with a cache is tried with these first. Each size class of a batch would have its own step and prompt.
_DECODER = {
    "batch": Dim(1, 1),
    "past": Dim(0, 2048, (16,)),
    "total": Dim(1, 2048, (48,)),
    "encoded": Dim(1, 2048, (32,)),
}
_DECODER_PATTERNS = {"encoded": r"encoder", "total": r"total|past.*\+|attention_mask"}
_PATTERNS = {
    "batch": r"batch",
    "channels": r"channel",
    "side": r"height|width",
    "samples": r"sample|audio|wave|input_values",
    "past": r"^past[^+]*$",
}
_RECURRENT_STATE = r"(initial_)?(state|h|c)([_.]?(\d+|in))?"  # an input of [layers, batch, units]


def suggest_ranges(
    missing: Sequence[Axis], load: Callable[[Mapping[str, Dim]], Sequence[Graph]]
) -> tuple[dict[str, Dim], Sequence[Graph]]:
    """Return a range for each name, and the graphs that `load` gave for them. These are none if no guess works."""
    roles = {axis.name: _role(axis) for axis in reversed(missing)}
    names = dict.fromkeys(axis.name for axis in missing)
    guesses = [{name: _GUESSES[roles[name]][turn] for name in names} for turn in range(len(_GUESSES["batch"]))]
    if "past" in roles.values():
        guesses.insert(0, {name: _for_decoder(name, roles[name]) for name in names})
    for turn, guess in enumerate(guesses):
        if guess in guesses[:turn]:
            continue
        try:
            guess, graphs = _with_bounds(guess, load)
        except ModelError:
            continue
        return {name: _narrowed(name, dim, graphs, missing) for name, dim in guess.items()}, graphs
    return {name: replace(dim, usual=()) for name, dim in guesses[0].items()}, ()


def _for_decoder(name: str, role: str) -> Dim:
    named = (own for own, pattern in _DECODER_PATTERNS.items() if role != "batch" and re.search(pattern, name.lower()))
    return _DECODER.get(next(named, role), _GUESSES[role][0])


def _with_bounds(
    guess: dict[str, Dim], load: Callable[[Mapping[str, Dim]], Sequence[Graph]]
) -> tuple[dict[str, Dim], Sequence[Graph]]:
    """Return the guess with a range for each size that data decides and nothing bounds, and its graphs."""
    try:
        return guess, load(guess)
    except UndecidedShape as error:
        if not error.unbounded or guess.keys() >= set(error.unbounded):
            raise
        # A lone size may be several times an input's length, as the frames of speech are to its phonemes.
        longest = max((dim.high for dim in guess.values()), default=0) if len(error.unbounded) == 1 else 0
        bound = Dim(1, min(max(8 * longest, 1024), 4096) if len(error.unbounded) < 3 else 32)
        return _with_bounds(guess | dict.fromkeys(error.unbounded, bound), load)


def _role(axis: Axis) -> str:
    named = next((role for role, pattern in _PATTERNS.items() if re.search(pattern, axis.label.lower())), None)
    if axis.number == 0 and axis.rank > 1:
        # PyTorch names an axis after its input, which says nothing of the first one.
        if axis.label.startswith(f"{axis.input}_dynamic_axes_"):
            return "batch"
        if not re.search("seq|len|time", axis.label.lower()):
            return named or "batch"
    if re.search(_PATTERNS["samples"], axis.input.lower()):
        return "samples"
    if axis.name == axis.place and axis.number == 1:  # no name helps, so go by the usual forms of tensors
        if axis.rank == 2 and axis.of_floats and "mask" not in axis.input.lower():
            return "samples"
        if axis.rank == 3 and re.fullmatch(_RECURRENT_STATE, axis.input.lower()):
            return "batch"
    return named or ("length" if axis.rank != 4 else "channels" if axis.number == 1 else "side")


def _narrowed(name: str, dim: Dim, graphs: Sequence[Graph], axes: Sequence[Axis]) -> Dim:
    """Return the range without the ends at which the model is invalid, as beyond a table of positions."""
    sizes = np.arange(dim.low, dim.high + 1)
    valid = np.zeros(len(sizes), bool)
    places = {axis.input: axis.number for axis in axes if axis.name == name}
    for graph in graphs:
        extents = (value.shape[places[value.name]] for value in graph.inputs if value.name in places and value.size)
        valid |= np.isin(sizes, [extent for extent in extents if not varies(extent)])  # a graph for that size alone
        for size in (size for size in graph.usual if size.name == name):
            conditions = (check.condition for check in graph.requirements if check.condition.sizes == {size})
            holds = [condition.at({size: sizes}) >= 0 for condition in conditions]
            valid |= np.all([sizes >= size.low, sizes <= size.high, *holds], axis=0)
    is_own = any(size.name == name for graph in graphs for size in graph.usual)
    kept = sizes[valid] if is_own and valid.any() else sizes
    # A sliding cache that keeps its length is rewritten whole in each run, so the shortest is the fastest.
    rigid = [x for graph in graphs for x in graph.states if x.input in places and places[x.input] not in x.growing]
    is_window = "sliding" in name and rigid and kept[0] > 0 and len(rigid) == len(places) * len(graphs)
    return Dim(int(kept[0]), int(kept[0 if is_window else -1]))
