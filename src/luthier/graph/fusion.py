"""Divides a graph into groups of nodes, each of which becomes one kernel."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from luthier.graph.actions import Placement
from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.sensitivity import sensitive_values
from luthier.graph.sparsity import rectified_values
from luthier.graph.tasks import Group, Task
from luthier.ir.extents import GivenSizes, at_sizes, most
from luthier.ir.index import Size
from luthier.ir.tensors import Shape

# A larger expression gains nothing more from fusion, and takes longer to build.
_MOST_NODES = 24
_FEW_CHANNELS = 4
_ALONE = ("concat", "procedure", "control")


@dataclass(frozen=True, eq=False)
class Block:
    """Groups that can also run as one fused kernel. Selection takes whichever is faster."""

    whole: Group
    parts: tuple[Group, ...]


@dataclass(frozen=True)
class Partition:
    """A model divided into groups, each of which becomes one kernel."""

    graphs: tuple[Graph, ...]  # the model for each of its shapes
    groups: tuple[Group, ...]  # of all of them, with their branches and loops. Each graph's can run in this order
    blocks: tuple[Block, ...]  # no two share a group
    winograd: bool = True  # whether any task may use it. Records keep the plans for the two cases apart
    given: tuple[GivenSizes, ...] = ()  # the user's ranges, which the graphs share out

    @property
    def state(self) -> dict[str, str]:
        """The outputs that stay in the context, by their inputs."""
        return {state.input: state.output for state in self.graphs[0].states}

    @property
    def all_groups(self) -> tuple[Group, ...]:
        return self.groups + tuple(block.whole for block in self.blocks)

    @property
    def all_graphs(self) -> list[Graph]:
        return [graph for whole in self.graphs for graph, _ in whole.nested()]

    @cached_property
    def placements(self) -> dict[object, list[Placement]]:
        """Those made so far, by the layouts and halos that were asked for. Tuning's plans mostly differ in neither."""
        return {}

    @cached_property
    def exits(self) -> set[Value]:
        return {value for graph in self.all_graphs for value in _exits(graph)}

    @cached_property
    def at_usual(self) -> Mapping[Value, Value]:
        """Each value that a kernel reads or writes, with the shape that it has at its graph's usual sizes."""
        return {
            value: replace(value, shape=at_sizes(value.shape, graph.usual)) if graph.usual else value
            for graph in self.all_graphs
            for value in (*graph.outputs.values(), *(x for node in graph.nodes for x in (*node.inputs, node.output)))
        }

    @cached_property
    def runs(self) -> Mapping[Group, int]:
        """How often each group runs in an inference."""
        nested = (pair for whole in self.graphs for pair in whole.nested())
        by_node = {node: runs for graph, runs in nested for node in graph.nodes}
        return {group: by_node[group.nodes[0]] for group in self.all_groups}

    @cached_property
    def tasks(self) -> Mapping[Task, int]:
        """Each task and how often it occurs, the blocks' included. A task's number is its place here."""
        return Counter(group.task for group in self.all_groups)

    @cached_property
    def ranged_tasks(self) -> set[Task]:
        """The tasks whose schedules also run at other sizes. A user's template cannot: its loops are for one."""
        return {group.task for group in self.all_groups if group.ranged != group.task}

    @cached_property
    def signature(self) -> str:
        """A hash that is equal for models that differ only in their names and in the values of their weights."""
        inputs = (value for graph in self.all_graphs for value in graph.inputs)
        numbers = {value: n for n, value in enumerate((*inputs, *(group.output for group in self.groups)))}
        wiring = [(group.task.signature, [numbers.get(value) for value in group.inputs]) for group in self.all_groups]
        results = [numbers.get(value) for graph in self.all_graphs for value in graph.outputs.values()]
        ranged = [group.ranged.signature for group in self.groups if group.ranged is not group.task]
        states = [[state.capacity for state in graph.states] for graph in self.graphs if graph.states]
        return hashlib.sha256(json.dumps([wiring, results, *ranged, *states]).encode()).hexdigest()


def partition(*graphs: Graph, winograd: bool = True) -> Partition:
    """Without `winograd`, every convolution is marked as sensitive to rounding, and so gets plain sums."""
    sensitive = {value for graph in graphs for value in sensitive_values(graph)}
    if not winograd:
        sensitive = {node.output for whole in graphs for graph, _ in whole.nested() for node in graph.nodes}
    grouped = {graph: _groups(graph, sensitive) for whole in graphs for graph, _ in whole.nested()}
    blocks = (block for graph, groups in grouped.items() for block in _blocks(groups, _exits(graph), graph.usual))
    return Partition(graphs, tuple(group for groups in grouped.values() for group in groups), tuple(blocks), winograd)


def _exits(graph: Graph) -> set[Value]:
    """Return the values that leave the graph or enter one of its bodies. These are stored in the plain layout."""
    return {*graph.outputs.values(), *(value for node in graph.nodes if node.bodies for value in node.inputs)}


def _groups(graph: Graph, sensitive: set[Value]) -> list[Group]:
    consumers, results = graph.consumers(), _exits(graph)
    position = {node: number for number, node in enumerate(graph.nodes)}
    members: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if node.kind == "anchor":
            fused = _with_epilogue(node, consumers, results, members, position)
            members |= dict.fromkeys(fused, fused)
    statistics = _pixel_statistics(graph)
    for node in reversed(graph.nodes):
        if node not in members:
            users = [members[user] for user in consumers[node.output]]
            alone = users and node.output not in results and all(user is users[0] for user in users)
            joins = alone and (_may_join(node, users[0]) or _normalises_pixels(node, users[0], statistics))
            members[node] = users[0] if joins else []
            members[node].insert(0, node)
    lasts = (node for node in graph.nodes if members[node][-1] is node and node.kind != "control")
    rectified = rectified_values(graph)
    return [Group.of(members[node], sensitive, graph.usual, rectified) for node in lasts]


def _with_epilogue(
    anchor: Node,
    consumers: Mapping[Value, Sequence[Node]],
    results: set[Value],
    taken: Mapping[Node, object],
    position: Mapping[Node, int],
) -> list[Node]:
    """Return the anchor and the longest run of element-wise nodes after it that leaves a single result."""
    nodes, kept = [anchor], 1
    while len(nodes) < _MOST_NODES:
        waiting = [user for node in nodes for user in consumers[node.output] if user not in nodes]
        following = min(waiting, key=position.__getitem__, default=None)
        if following is None or following in taken or nodes[-1].output in results:
            break
        if following.kind != "elementwise" or following.output.shape != anchor.output.shape:
            break
        nodes.append(following)
        if all(user is following for user in waiting) and not _is_absorbed_later(following, consumers, results):
            kept = len(nodes)
    return nodes[:kept]


def _is_absorbed_later(node: Node, consumers: Mapping[Value, Sequence[Node]], results: set[Value]) -> bool:
    """Whether the node is a dequantisation that its only reader can absorb, so that bytes are stored, not floats."""
    readers = [user.kind for user in consumers[node.output]]
    return node.operator == "dequantise" and node.output not in results and readers == ["elementwise"]


def _may_join(node: Node, group: Sequence[Node]) -> bool:
    """Whether a node may be computed inside the one group that uses it, without being computed repeatedly."""
    kinds = {member.kind for member in group}
    if len(group) >= _MOST_NODES or node.kind in _ALONE or kinds & {"anchor", "reduction", *_ALONE}:
        return False
    if node.kind == "reduction":
        return kinds == {"elementwise"} and node.output.shape == group[-1].output.shape
    if node.kind == "view":
        return True
    # Views alone are free, and would stop being so.
    return kinds != {"view"} and most(node.output.size) >= most(group[-1].output.size)


def _pixel_statistics(graph: Graph) -> dict[Value, Shape]:
    """Return the sums over channels, and what is computed from them alone, each with the shape that was summed."""
    found: dict[Value, Shape] = {}
    for node in graph.nodes:
        if node.sums_channels:
            found[node.output] = node.inputs[0].shape
        elif node.kind == "elementwise":
            sources = (value for value in node.inputs if value in found and value.shape == node.output.shape)
            if source := next(sources, None):
                found[node.output] = found[source]
    return found


def _normalises_pixels(node: Node, group: Sequence[Node], statistics: Mapping[Value, Shape]) -> bool:
    """Whether the node and the group are parts of a normalisation over channels, which needs one pixel at a time."""
    shape, members = group[-1].output.shape, (node, *group)
    if len(group) >= _MOST_NODES or not any(member.output in statistics for member in members):
        return False
    return group[-1].output not in statistics and all(
        statistics.get(member.output) == shape or (member.kind == "elementwise" and member.output.shape == shape)
        for member in members
    )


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


def _is_float_or_byte(value: Value) -> bool:
    return value.dtype.name in ("float32", "int8", "uint8")


def _blocks(groups: Sequence[Group], results: set[Value], usual: Mapping[Size, int]) -> tuple[Block, ...]:
    """Return a block for each depthwise convolution that has a cheap convolution before or after it."""
    users: dict[Value, list[Group]] = {}
    for group in groups:
        for value in group.inputs:
            users.setdefault(value, []).append(group)

    def successor(group: Group) -> Group | None:
        """Return the only group that reads this one's result, if it does so just as its first node's first input."""
        found = users.get(group.output, [])
        if len(found) != 1 or group.output in results or found[0].inputs[0] is not group.output:
            return None
        return found[0] if sum(node.inputs.count(group.output) for node in found[0].nodes) == 1 else None

    feeding = {after: group for group in groups if _may_expand(group) and (after := successor(group))}
    blocks = []
    for group in filter(_is_depthwise, groups):
        parts = [feeding[group], group] if group in feeding else [group]
        after = successor(group)
        # A pointwise convolution between two depthwise ones goes with the second.
        if after and _is_pointwise(after) and not ((beyond := successor(after)) and _is_depthwise(beyond)):
            parts.append(after)
        # Each has weights of its own, since a kernel reads an operand with one zero point.
        if 1 < len(parts) == len({part.nodes[0].inputs[1] for part in parts}) and all(
            _is_float_or_byte(part.inputs[0]) for part in parts
        ):
            rectified = {
                x for part in parts for x, own in zip(part.inputs, part.task.inputs, strict=True) if own.rectified
            }
            whole = Group.of([node for part in parts for node in part.nodes], (), usual, rectified)
            blocks.append(Block(whole, tuple(parts)))
    return tuple(blocks)
