"""Finds the runs of convolutions and pools that may also be computed as one kernel, row by row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from luthier.graph.nodes import Value
from luthier.graph.tasks import Group
from luthier.ir.extents import at_sizes, most
from luthier.ir.index import Size
from luthier.ir.types import FLOAT32

_FEW_CHANNELS = 4
_FEWEST_CHAINED = 1 << 17  # elements. A smaller tensor stays in L2 from one kernel to the next
_MOST_LAYERS = 8  # each thread of a longer chain would repeat many rows
_MOST_POOLED = 5  # along an axis


@dataclass(frozen=True, eq=False)
class Block:
    """Groups that can also run as one fused kernel. Selection takes whichever is faster."""

    whole: Group
    parts: tuple[Group, ...]
    is_chain: bool = False  # it may hold other blocks, whole


def find_blocks(groups: Sequence[Group], exits: set[Value], usual: Mapping[Size, int]) -> list[Block]:
    """Return the blocks around depthwise convolutions, and then the chains across large tensors."""
    following = _successors(groups, exits)
    blocks = [Block(_fused(parts, usual), parts) for parts in _around_depthwise(groups, following) if _may_fuse(parts)]
    chains = filter(_may_fuse, _chains(groups, following, blocks, usual))
    return blocks + [Block(_fused(parts, usual), parts, is_chain=True) for parts in chains]


def _fused(parts: Sequence[Group], usual: Mapping[Size, int]) -> Group:
    rectified = {x for part in parts for x, own in zip(part.inputs, part.task.inputs, strict=True) if own.rectified}
    return Group.of([node for part in parts for node in part.nodes], (), usual, rectified)


def _successors(groups: Sequence[Group], exits: set[Value]) -> dict[Group, Group]:
    """Map groups to the only one that reads their result, if it does so just as its first node's first input."""
    users: dict[Value, list[Group]] = {}
    for group in groups:
        for value in group.inputs:
            users.setdefault(value, []).append(group)
    only = {value: found[0] for value, found in users.items() if len(found) == 1 and value not in exits}
    return {
        group: user
        for group in groups
        if (user := only.get(group.output))
        and user.inputs[0] is group.output
        and sum(node.inputs.count(group.output) for node in user.nodes) == 1
    }


def _around_depthwise(groups: Sequence[Group], following: Mapping[Group, Group]) -> Iterator[tuple[Group, ...]]:
    """Yield each depthwise convolution with the cheap convolutions before and after it."""
    feeding = {after: group for group, after in following.items() if _may_expand(group)}
    for group in filter(_is_depthwise, groups):
        parts = [feeding[group], group] if group in feeding else [group]
        after = following.get(group)
        # A pointwise convolution between two depthwise ones goes with the second.
        if after and _is_pointwise(after) and not (after in following and _is_depthwise(following[after])):
            parts.append(after)
        if all(part.inputs[0].dtype.name in ("float32", "int8", "uint8") for part in parts):
            yield tuple(parts)


def _chains(
    groups: Sequence[Group], following: Mapping[Group, Group], blocks: Sequence[Block], usual: Mapping[Size, int]
) -> Iterator[tuple[Group, ...]]:
    """Yield the runs of blocks and single layers that hand each other large tensors."""
    inside = {part for block in blocks for part in block.parts[1:]}
    pieces = {group: [group] for group in groups if group not in inside and _may_chain(group)}
    pieces |= {block.parts[0]: list(block.parts) for block in blocks if block.parts[0] in pieces}
    while pieces:
        first = pieces.pop(next(iter(pieces)))
        parts = list(first)
        while (after := following.get(parts[-1])) in pieces and len(parts) + len(pieces[after]) <= _MOST_LAYERS:
            if most(at_sizes(parts[-1].output.size, usual)) < _FEWEST_CHAINED:
                break
            parts += pieces.pop(after)
        if parts != first:
            yield tuple(parts)


def _may_fuse(parts: Sequence[Group]) -> bool:
    """Whether there are several, each with weights of its own. A kernel reads an operand with one zero point."""
    weights = [part.nodes[0].inputs[1] for part in parts if _is_convolution(part)]
    return len(parts) > 1 and len(weights) == len(set(weights))


def _is_convolution(group: Group) -> bool:
    first = group.nodes[0]
    return first.operator == "conv" and len(first.output.shape) == 4 and first.inputs[1].constant is not None


def _is_depthwise(group: Group) -> bool:
    first = group.nodes[0]
    return (
        _is_convolution(group) and 1 < first.attributes["groups"] == first.inputs[0].shape[1] == first.output.shape[1]
    )


def _is_pointwise(group: Group) -> bool:
    if not _is_convolution(group):
        return False
    first = group.nodes[0]
    plain = first.attributes["groups"] == 1 and not any(first.attributes["pads"])
    return plain and first.inputs[1].shape[2:] == first.attributes["strides"] == (1, 1)


def _may_expand(group: Group) -> bool:
    """Whether the group can start a block: a pointwise convolution, or one with very few input channels."""
    if not _is_convolution(group):
        return False
    first = group.nodes[0]
    return _is_pointwise(group) or (first.attributes["groups"] == 1 and first.inputs[0].shape[1] <= _FEW_CHANNELS)


def _is_small_pool(group: Group) -> bool:
    first = group.nodes[0]
    is_pool = first.operator in ("max_pool", "average_pool") and len(first.output.shape) == 4
    return is_pool and max(first.attributes["window"]) <= _MOST_POOLED


def _may_chain(group: Group) -> bool:
    """Whether the layer is as fast a row at a time. Other convolutions would lose Winograd."""
    is_cheap = _may_expand(group) or _is_depthwise(group) or _is_small_pool(group)
    return is_cheap and group.inputs[0].dtype == FLOAT32 and group.task.source_shape[2] > 1
