"""Plans that differ from the best kernel by kernel, and the best of several that were profiled side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from luthier.compiler.selection import Selection, running_groups
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Group, Task
from luthier.schedules.space import Candidate, Instance
from luthier.tuning.history import TaskHistory

_CLOSE = 1.15  # a runner-up slower than this in isolation will not win in the model
_LEAST_GAIN = 0.985


@dataclass(frozen=True)
class Profile:
    selection: Selection
    seconds: Mapping[Group, float]  # within the model


def runners_up(best: Selection, histories: Mapping[Task, TaskHistory], place: int) -> Selection:
    """Each task's first, second or later rival in the same layouts. The first is from another space if possible."""

    def rival(instance: Instance) -> Instance:
        ranked = histories[instance.task].in_layouts(instance.schedule.layouts) if instance.task in histories else []
        close = [each.instance for each in ranked if each.score.seconds < _CLOSE * ranked[0].score.seconds]
        others = [each for each in close if each.candidate != instance.candidate]
        foreign = [each for each in others if each.candidate.space != instance.candidate.space][:1]
        listed = list(dict.fromkeys(foreign + others))
        return listed[place] if place < len(listed) else instance

    return replace(best, instances={group: rival(instance) for group, instance in best.instances.items()})


def mix(partition: Partition, base: Profile, rivals: Sequence[Profile]) -> Selection:
    """The base plan, with each group or block replaced by whatever was fastest between the same layouts.

    Repeats of a task decide together, which averages out noise and lets them go on sharing code.
    """
    in_blocks = {part for block in partition.blocks for part in block.parts}
    units: list[tuple[Group, Sequence[Group]]] = [
        (group, (group,)) for group in partition.groups if group not in in_blocks
    ]
    units += [(block.whole, block.parts) for block in partition.blocks]
    repeats: dict[tuple[object, ...], list[tuple[Group, Sequence[Group]]]] = {}
    for whole, parts in units:
        repeats.setdefault((whole.task, _boundary(whole, parts, base.selection)), []).append((whole, parts))
    instances: dict[Group, Instance] = {}
    for alike in repeats.values():
        winner = _fastest(alike, base, rivals)
        instances |= {group: winner.instances[group] for unit in alike for group in _running(*unit, winner)}
    order = running_groups(partition, [block.whole for block in partition.blocks if block.whole in instances])
    return Selection(base.selection.target, {group: instances[group] for group in order})


def _running(whole: Group, parts: Sequence[Group], selection: Selection) -> Sequence[Group]:
    return (whole,) if whole in selection.instances else parts


def _boundary(whole: Group, parts: Sequence[Group], selection: Selection) -> tuple[frozenset[str], ...]:
    """The layouts in which each input is read, and that of the result."""
    layouts = [
        pair
        for group in _running(whole, parts, selection)
        for pair in zip((*group.inputs, group.output), selection.instances[group].schedule.layouts, strict=True)
    ]
    outer = (*whole.inputs, whole.output)
    return tuple(frozenset(layout for value, layout in layouts if value is each) for each in outer)


def _fastest(units: Sequence[tuple[Group, Sequence[Group]]], base: Profile, rivals: Sequence[Profile]) -> Selection:
    boundary = _boundary(*units[0], base.selection)
    times: dict[tuple[Candidate, ...], list[float]] = {}
    owners: dict[tuple[Candidate, ...], Selection] = {}
    for profile in (base, *rivals):
        selection = profile.selection
        if all(_boundary(*unit, selection) == boundary for unit in units):
            groups = [group for unit in units for group in _running(*unit, selection)]
            key = tuple(selection.instances[group].candidate for group in groups)
            times.setdefault(key, []).append(sum(profile.seconds.get(group, 0.0) for group in groups))
            owners.setdefault(key, selection)
    own, fastest = next(iter(times)), min(times, key=lambda key: median(times[key]))
    return owners[fastest if median(times[fastest]) < _LEAST_GAIN * median(times[own]) else own]
