"""The graph tuner: picks every group's schedule and layouts together, for the least time with conversions counted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from luthier.compiler.select.assignment import solve
from luthier.compiler.select.costs import Costs, Option
from luthier.graph.fusion import Partition
from luthier.graph.layouts import PLAIN, fits
from luthier.graph.tasks import Group
from luthier.schedules.space import Instance
from luthier.target.hardware import Target


@dataclass(frozen=True)
class Selection:
    target: Target
    instances: Mapping[Group, Instance]  # the groups that run, in order: a block's whole or its parts
    seconds: float = 0.0  # expected, with conversions


def select(partition: Partition, costs: Costs) -> Selection:
    groups = running_groups(partition, _paying_blocks(partition, costs))
    usual, appended = partition.at_usual, {value for graph in partition.graphs for value in graph.appended.values()}
    options = [_fitting(group, costs.options(group.task), group.output in appended) for group in groups]
    producers = {group.output: number for number, group in enumerate(groups)}
    node_costs = []
    edge_costs: dict[tuple[int, int], NDArray[np.float64]] = {}
    for number, (group, offered) in enumerate(zip(groups, options, strict=True)):
        seconds = np.array([option.seconds for option in offered])
        for slot, value in enumerate(group.inputs):
            if value in producers:
                made = _layouts(options[producers[value]], -1)
                matrix = np.array(
                    [[costs.conversion(usual[value], a, b) for b in _layouts(offered, slot)] for a in made]
                )
                edge_costs[producers[value], number] = matrix
            else:
                seconds += [costs.conversion(usual[value], PLAIN, layout) for layout in _layouts(offered, slot)]
        if group.output in partition.exits:
            seconds += [costs.conversion(usual[group.output], layout, PLAIN) for layout in _layouts(offered, -1)]
        node_costs.append(seconds)
    solution = solve(node_costs, edge_costs)
    chosen = (offered[choice].instance for offered, choice in zip(options, solution.choices, strict=True))
    return Selection(costs.target, dict(zip(groups, chosen, strict=True)), solution.cost)


def running_groups(partition: Partition, wholes: Sequence[Group]) -> list[Group]:
    """Return the groups in order, with each of these blocks in the place of its last part. A chain hides its blocks."""
    wanted = set(wholes)
    fused = [block for block in partition.blocks if block.whole in wanted]
    replaced = {block.parts[-1]: block.whole for block in fused}
    absorbed = {part for block in fused for part in block.parts[:-1]}
    return [replaced.get(group, group) for group in partition.groups if group not in absorbed]


def _fitting(group: Group, options: list[Option], is_state: bool) -> list[Option]:
    """Return the options whose layouts hold at all sizes, and not only at the usual ones."""
    if is_state:  # in any other layout, it would be copied there and back
        return [option for option in options if set(option.instance.schedule.layouts) == {PLAIN}] or options
    shapes = [value.shape for value in (*group.inputs, group.output)]
    return [option for option in options if all(map(fits, option.instance.schedule.layouts, shapes))]


def _layouts(options: Sequence[Option], slot: int) -> list[str]:
    return [option.instance.schedule.layouts[slot] for option in options]


def _paying_blocks(partition: Partition, costs: Costs) -> list[Group]:
    """Return the blocks to fuse. A chain has to beat the blocks within it."""
    wholes, runs_in = [], {group: group for group in partition.groups}
    for block in partition.blocks:
        if _pays(block.whole, list(dict.fromkeys(runs_in[part] for part in block.parts)), costs):
            wholes.append(block.whole)
            runs_in |= dict.fromkeys(block.parts, block.whole)
    return wholes


def _pays(whole: Group, parts: Sequence[Group], costs: Costs) -> bool:
    """Whether a block is faster as one kernel. A measurement is never weighed against an estimate."""
    if not all(costs.is_measured(group.task) for group in (whole, *parts)):
        if costs.target.gpu:  # no template fuses a block there, so it would save no launch
            return False
        return costs.estimate(whole.task) < sum(costs.estimate(part.task) for part in parts)
    return costs.best(whole.task) < sum(costs.best(part.task) for part in parts)
