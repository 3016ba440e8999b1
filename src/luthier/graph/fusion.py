"""Divides a graph into groups of nodes, each of which becomes one kernel."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from luthier.graph.actions import Placement
from luthier.graph.blocks import Block, find_blocks
from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.sensitivity import sensitive_values
from luthier.graph.sparsity import rectified_values
from luthier.graph.tasks import Group, Task
from luthier.ir.extents import GivenSizes, at_sizes, most
from luthier.ir.tensors import Shape

# A larger expression gains nothing more from fusion, and takes longer to build.
_MOST_NODES = 24
_ALONE = ("concat", "procedure", "control")


@dataclass(frozen=True)
class Partition:
    """A model divided into groups, each of which becomes one kernel."""

    graphs: tuple[Graph, ...]  # the model for each of its shapes
    groups: tuple[Group, ...]  # of all of them, with their branches and loops. Each graph's can run in this order
    blocks: tuple[Block, ...]  # the chains come last. No two others share a group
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
        named = (*self.groups, *(block.whole for block in self.blocks if not block.is_chain))  # as in stored plans
        wiring = [(group.task.signature, [numbers.get(value) for value in group.inputs]) for group in named]
        results = [numbers.get(value) for graph in self.all_graphs for value in graph.outputs.values()]
        ranged = [group.ranged.signature for group in self.groups if group.ranged is not group.task]
        states = [[state.capacity for state in graph.states] for graph in self.graphs if graph.states]
        return hashlib.sha256(json.dumps([wiring, results, *ranged, *states]).encode()).hexdigest()


def partition(*graphs: Graph, winograd: bool = True) -> Partition:
    """Without `winograd`, every convolution is marked as sensitive to rounding, and so gets plain sums."""
    sensitive = {value for graph in graphs for value in sensitive_values(graph)}
    if not winograd:
        sensitive = {node.output for whole in graphs for graph, _ in whole.nested() for node in graph.nodes}
    grouped = {graph: _alike(_groups(graph, sensitive)) for whole in graphs for graph, _ in whole.nested()}
    found = (block for graph, groups in grouped.items() for block in find_blocks(groups, _exits(graph), graph.usual))
    blocks = sorted(found, key=lambda block: block.is_chain)
    return Partition(graphs, tuple(group for groups in grouped.values() for group in groups), tuple(blocks), winograd)


def _alike(groups: Sequence[Group]) -> list[Group]:
    """Keep repeats of a layer one task, though a ReLU feeds only some of them: each goes with the most."""
    usual: dict[str, Task] = {}
    for task, _ in Counter(group.task for group in groups).most_common():
        usual.setdefault(task.signature, task)
    return [group.rectified_like(usual[group.task.signature]) for group in groups]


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
