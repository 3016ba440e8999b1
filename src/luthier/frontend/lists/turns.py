"""Takes lists through a compiled loop. What a turn appends to a list is stacked, as a scan output is."""

from collections.abc import Sequence
from dataclasses import replace

from luthier.frontend.lists.items import common_shape, extended, stacked
from luthier.frontend.lists.values import Absent, Cut, Listed, ReadsEarlierTurns, is_tensor, kind_of
from luthier.frontend.node_builder import NodeBuilder
from luthier.graph.nodes import Value


def entering(inner: NodeBuilder, value: Value) -> Value:
    """Return what a loop's body is given for one value of its state."""
    if isinstance(value, Listed):
        return replace(value, own_cuts=(), earlier=replace(value))
    return value if isinstance(value, Absent) else inner.builder.input(value.name, value.shape, value.dtype)


def appended(inner: NodeBuilder, before: Sequence[Value], after: Sequence[Value]) -> dict[int, Value]:
    """Return the stack of items that a turn appends to each list, by its place in the state. May raise."""
    stacks = {}
    for place, (old, new) in enumerate(zip(before, after, strict=True)):
        if kind_of(old) != kind_of(new):
            raise ReadsEarlierTurns
        if isinstance(old, Listed) and isinstance(new, Listed):
            if new.earlier is not old.earlier or (new.own_cuts and common_shape(new.own_cuts) is None):
                raise ReadsEarlierTurns
            if new.own_cuts:
                stacks[place] = stacked(inner, new.own_cuts)
    return stacks


def leaving(
    call: NodeBuilder, state: Sequence[Value], tensors: Sequence[Value], stacks: dict[int, Value]
) -> list[Value]:
    """Return the state after a loop, from its last tensors and the stacks of all its turns."""
    last = iter(tensors)
    results = [next(last) if is_tensor(value) else value for value in state]
    for place, stack in stacks.items():
        listed, (turns, count, *shape) = state[place], stack.shape
        assert isinstance(listed, Listed)
        results[place] = extended(listed, [Cut(call.reshape(stack, (turns * count, *shape)))])
    return results
