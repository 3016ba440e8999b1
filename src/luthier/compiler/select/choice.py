"""All that is decided about one variant, and the launches that follow from it."""

from dataclasses import dataclass

from luthier.compiler.select.costs import Costs
from luthier.compiler.select.selection import Selection
from luthier.graph.actions import Launch, Placement
from luthier.graph.fusion import Partition
from luthier.graph.placement import ScheduledGroup, place
from luthier.library.program import Core
from luthier.records import Machine
from luthier.schedules.catalogue import is_tunable
from luthier.schedules.space import Instance


@dataclass(frozen=True)
class Choice:
    """One variant of a library."""

    name: str
    selection: Selection
    costs: Costs
    known: Machine | None = None  # the one kind of device that it is for
    cores: tuple[Core, ...] = ()  # by which the library recognises that device


def scheduled_launches(partition: Partition, selection: Selection, costs: Costs) -> list[tuple[Launch, Instance]]:
    """Return the launches of all shapes in order, each with its schedule. One without a group is a copy."""
    launches = (launch for placement in placements_of(partition, selection) for launch in placement.launches)
    return [(launch, schedule_of(launch, selection, costs)) for launch in launches]


def placements_of(partition: Partition, selection: Selection) -> list[Placement]:
    """Return a placement for each graph."""
    requests = [
        ScheduledGroup(
            group, instance.schedule.layouts, instance.schedule.halos_for(group.ranged), not is_tunable(group.task)
        )
        for group, instance in selection.instances.items()
    ]
    key = tuple((request.group, request.layouts, *request.halos.items()) for request in requests)
    if key not in partition.placements:
        partition.placements[key] = [place(graph, requests) for graph in partition.graphs]
    return partition.placements[key]


def schedule_of(launch: Launch, selection: Selection, costs: Costs) -> Instance:
    if launch.group:
        return selection.instances[launch.group]
    source, result = (end.view.layout for end in launch.places)
    return costs.conversion_option(launch.task, source, result).instance
