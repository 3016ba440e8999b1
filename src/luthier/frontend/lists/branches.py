"""Takes lists and optionals out of an If, whose branches can give only tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from luthier.frontend.lists.items import common_shape, extended, items_of, single, stacked
from luthier.frontend.lists.values import Absent, Cut, Listed, ReadsEarlierTurns, is_tensor, kind_of
from luthier.frontend.node_builder import NodeBuilder
from luthier.graph.builder import empty
from luthier.graph.nodes import Value
from luthier.ir.extents import most, varies

_MOST_APART = 64  # items that leave a branch one by one, when they could as well be stacked

# Makes one result of the If from the next of the merged tensors.
Rebuild = Callable[[Iterator[Value]], Value]


class Unlike(ValueError):
    """The branches' results cannot be merged."""


def as_tensors(
    call: NodeBuilder, arms: Sequence[NodeBuilder], results: Mapping[int, Value]
) -> tuple[dict[int, list[Value]], Rebuild]:
    """Return the tensors that stand for one result, by side, and the way back. Only sides that were built are given."""
    first, *_ = results.values()
    if len(kinds := dict.fromkeys(map(kind_of, results.values()))) > 1:
        raise Unlike(" and ".join(kinds))
    if is_tensor(first):
        return {side: [value] for side, value in results.items()}, next
    if isinstance(first, Absent) or (all(value is first for value in results.values()) and len(results) > 1):
        return {side: [] for side in results}, lambda _: first
    lists = {side: value for side, value in results.items() if isinstance(value, Listed)}
    if len({value.earlier for value in lists.values()}) > 1:
        raise ReadsEarlierTurns
    bare = replace(next(iter(lists.values())), own_cuts=())
    count, *others = counts = [sum(cut.count for cut in value.own_cuts) for value in lists.values()]
    filled = {side: value.own_cuts for side, value in lists.items() if value.own_cuts}
    can_stack = bool(filled) and None not in map(common_shape, filled.values())
    if not varies(count) and others in ([], [count]) and (most(count) <= _MOST_APART or not can_stack):
        apart = {side: items_of(arms[side], value.own_cuts) for side, value in lists.items()}
        return apart, lambda merged: extended(bare, [single(call, next(merged)) for _ in range(count)])
    if not can_stack:
        raise Unlike(f"sequences of {' and '.join(map(str, counts))} tensors whose shapes differ")
    stacks = {side: stacked(arms[side], cuts) for side, cuts in filled.items()}
    model, *_ = stacks.values()
    nothing = empty(call.name, (0, *model.shape[1:]), model.dtype)
    return {side: [stacks.get(side, nothing)] for side in lists}, lambda merged: extended(bare, [Cut(next(merged))])
