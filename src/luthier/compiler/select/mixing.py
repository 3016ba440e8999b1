"""Mixes one plan from the fastest kernels of several that were profiled side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from luthier.compiler.select.choice import Choice, scheduled_launches
from luthier.compiler.select.selection import Selection, running_groups
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Group
from luthier.schedules.space import Candidate, Instance
from luthier.target import Target

_LEAST_GAIN = 0.985

Piece = tuple[Group, Sequence[Group]]  # a group or an outermost block, and every kernel that may run in its place
Unit = Sequence[Piece]  # repeats, which get one schedule


@dataclass(frozen=True)
class Profile:
    selection: Selection
    seconds: Mapping[Group, float]  # within the model

    def seconds_in(self, unit: Unit) -> float:
        return sum(self.seconds.get(group, 0.0) for group in instances_of(unit, self.selection))


def profile_of(partition: Partition, choice: Choice, kernel_seconds: Sequence[float], scale: float = 1.0) -> Profile:
    launches = scheduled_launches(partition, choice.selection, choice.costs)
    times = zip(launches, kernel_seconds, strict=True)
    return Profile(choice.selection, {launch.group: scale * seconds for (launch, _), seconds in times if launch.group})


def mix(partition: Partition, base: Profile, rivals: Sequence[Profile]) -> Selection:
    """Return the base plan, with each group or block replaced by the fastest that has the same layouts."""
    profiles, kernels = (base, *rivals), []
    for unit in repeated_units(partition, base.selection):
        found = alternatives(unit, base.selection, [profile.selection for profile in profiles])
        times = [median(profiles[number].seconds_in(unit) for number in holders) for holders in found]
        winner = found[times.index(min(times)) if min(times) < _LEAST_GAIN * times[0] else 0][0]
        kernels.append(instances_of(unit, profiles[winner].selection))
    return join_instances(partition, base.selection.target, kernels)


def repeated_units(partition: Partition, base: Selection) -> list[Unit]:
    """Return each task's repeats as one unit. Deciding together averages out noise, and keeps their code shared."""
    outermost = {part: block.whole for block in partition.blocks for part in block.parts}
    members: dict[Group, list[Group]] = {group: [] for group in partition.groups if group not in outermost}
    for block in partition.blocks:
        members.setdefault(outermost[block.parts[0]], []).extend((*block.parts, block.whole))
    pieces: list[Piece] = [(whole, tuple(dict.fromkeys((*groups, whole)))) for whole, groups in members.items()]
    repeats: dict[tuple[object, ...], list[Piece]] = {}
    for piece in pieces:
        repeats.setdefault((piece[0].task, _boundary(piece, base)), []).append(piece)
    return list(repeats.values())


def alternatives(unit: Unit, base: Selection, selections: Sequence[Selection]) -> list[list[int]]:
    """Return, for each way to run a unit in the base's layouts, the numbers of the selections that have it."""
    boundary = _boundary(unit[0], base)
    holders: dict[tuple[Candidate, ...], list[int]] = {}
    for number, selection in enumerate(selections):
        if all(_boundary(piece, selection) == boundary for piece in unit):
            candidates = tuple(instance.candidate for instance in instances_of(unit, selection).values())
            holders.setdefault(candidates, []).append(number)
    return list(holders.values())


def instances_of(unit: Unit, selection: Selection) -> dict[Group, Instance]:
    groups = (group for _, members in unit for group in members if group in selection.instances)
    return {group: selection.instances[group] for group in groups}


def join_instances(partition: Partition, target: Target, kernels: Sequence[Mapping[Group, Instance]]) -> Selection:
    instances = {group: instance for part in kernels for group, instance in part.items()}
    order = running_groups(partition, [block.whole for block in partition.blocks if block.whole in instances])
    return Selection(target, {group: instances[group] for group in order})


def _boundary(piece: Piece, selection: Selection) -> tuple[frozenset[str], ...]:
    """Return the layouts in which each input is read, and that of the result."""
    layouts = [
        pair
        for group, instance in instances_of([piece], selection).items()
        for pair in zip((*group.inputs, group.output), instance.schedule.layouts, strict=True)
    ]
    outer = (*piece[0].inputs, piece[0].output)
    return tuple(frozenset(layout for value, layout in layouts if value is edge) for edge in outer)
