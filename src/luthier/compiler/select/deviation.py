"""How far a plan's outputs may lie from those of plain sums."""

from dataclasses import replace
from math import inf

from luthier.compiler.select.choice import Choice
from luthier.compiler.select.narrow import rounds_to_bytes
from luthier.graph.fusion import Partition
from luthier.graph.sensitivity import sensitive_values
from luthier.graph.tasks import Task
from luthier.schedules.catalogue import SPACES, UNPROVEN, USERS

# Checks of single kernels use random weights, and miss a model that enlarges rounding errors.
_WINOGRAD_DEVIATION, _TEMPLATE_DEVIATION = 1e-4, 5e-5
_UNPROVEN_DEVIATION = 5e-2  # far above rounding, and far below a misplaced term
# Where values are rounded this coarsely, any two plans differ by some of those roundings.
_COARSE_DEVIATIONS = {"": 0.0, "f16": 1e-2, "bf16": 4e-2, "bytes": 4e-2}


def ranks_scores(task: Task) -> bool:
    """If it does, any rounding may swap a near tie, and with it whole rows of an output."""
    return any(step.operator in ("top_positions", "suppress") for step in task.steps)


def deviation_allowed(choice: Choice) -> float:
    """Return the relative difference allowed. It has no limit for plain sums, which are as right as the reference."""
    spaces = [SPACES[instance.candidate.space] for instance in choice.selection.instances.values()]
    is_quantised = any(rounds_to_bytes(instance.task) for instance in choice.selection.instances.values())
    coarse = _COARSE_DEVIATIONS["bytes" if is_quantised else choice.selection.target.half]
    if any(space.name.startswith(USERS) for space in spaces):
        return max(coarse, _TEMPLATE_DEVIATION)
    ranks = any(ranks_scores(instance.task) for instance in choice.selection.instances.values())
    if any(space.rounds_more for space in spaces) and not ranks:
        return max(coarse, _WINOGRAD_DEVIATION)
    return _UNPROVEN_DEVIATION if any(space.name in UNPROVEN for space in spaces) and not ranks else inf


def cautious_plan(partition: Partition, fast: Choice, plain: Choice) -> Choice | None:
    """Return `fast` with the kernels of `plain` wherever a later operator may enlarge their rounding errors.

    One phase that wraps round is enough to refuse `fast`, and this plan keeps the speed of all the layers after it.
    Returns None if it would round like one of the two.
    """
    feeding = {value for graph in partition.graphs for value in sensitive_values(graph, by_any_path=True)}
    early = {group for group in partition.all_groups if any(node.output in feeding for node in group.nodes)}
    spaces = (SPACES[own.candidate.space] for group, own in fast.selection.instances.items() if group in early)
    if not any(space.rounds_more or space.name.startswith(USERS) for space in spaces):
        return None
    instances = {
        group: instance if group in early else fast.selection.instances.get(group, instance)
        for group, instance in plain.selection.instances.items()
    }
    cautious = replace(fast, selection=replace(fast.selection, instances=instances))
    return cautious if deviation_allowed(cautious) < inf else None
