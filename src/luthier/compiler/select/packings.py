"""Keeps the size classes to one packing of each weight, where that costs little time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product

from luthier.compiler.select.costs import Costs
from luthier.compiler.select.selection import Selection
from luthier.graph.tasks import Group
from luthier.schedules.catalogue import SPACES
from luthier.schedules.space import Instance, Rejected, adapt

_MOST_SLOWDOWN = 1.04  # of a kernel. A second packing takes memory, and a stream of sizes pushes it out of the caches

Packing = tuple[str, float | None]


def packing_of(instance: Instance) -> Packing:
    """Return what decides how a schedule packs its weights: its algorithm, and the width of its panels."""
    is_in_strips = instance.candidate.space == "matmul"  # which are one vector wide, whatever the tile
    return instance.schedule.algorithm, 1 if is_in_strips else instance.schedule.features.get("tile_vectors")


def share_packings(selection: Selection, costs: Costs) -> Selection:
    """Return the selection with as few packings of each layer's weights as small slowdowns allow. Layouts stay."""
    layers: dict[tuple[object, ...], list[Group]] = {}
    for group, instance in selection.instances.items():
        weights = tuple(operand.shape for operand in group.task.inputs if operand.constant)
        if (
            weights
            and group.ranged != group.task
            and packing_of(instance)[1]
            and instance.candidate.space != "nbit"  # whose packing no knob changes
        ):
            layers.setdefault((group.name, weights), []).append(group)

    @cache
    def shared(instances: tuple[Instance, ...]) -> Sequence[Instance]:
        packings = dict.fromkeys(map(packing_of, instances))
        plans = [[_repacked(instance, packing, costs) for instance in instances] for packing in packings]
        best = min(plans, key=lambda plan: (len({packing_of(new) for new, _ in plan}), sum(loss for _, loss in plan)))
        is_gain = len({packing_of(new) for new, _ in best}) < len(packings)
        return [new for new, _ in best] if is_gain else instances

    instances = dict(selection.instances)
    for groups in layers.values():
        instances.update(zip(groups, shared(tuple(instances[group] for group in groups)), strict=True))
    return replace(selection, instances=instances)


def _repacked(instance: Instance, packing: Packing, costs: Costs) -> tuple[Instance, float]:
    """Return the fastest schedule with this packing and its slowdown, or the same one if that is too large."""
    if packing_of(instance) == packing:
        return instance, 1.0
    schedule = instance.schedule
    if costs.is_measured(instance.task):  # a measurement is never weighed against an estimate
        best = next((x for x in costs.options(instance.task) if x.instance.schedule.layouts == schedule.layouts), None)
        seconds, rivals = (best.seconds, [(x.instance, x.seconds) for x in best.rivals()]) if best else (0.0, [])
    else:
        seconds, rivals = schedule.seconds, [(other, other.schedule.seconds) for other in _retiled(instance)]
    fitting = (
        (other, own / seconds)
        for other, own in rivals
        if packing_of(other) == packing
        and other.schedule.layouts == schedule.layouts
        and own < _MOST_SLOWDOWN * seconds
    )
    return min(fitting, key=lambda pair: pair[1], default=(instance, 1.0))


def _retiled(instance: Instance) -> Iterator[Instance]:
    questions = instance.questions
    for tile, in_matrices in product(questions.get("tile", ()), questions.get("matrix_instruction", (False,))):
        with suppress(Rejected):
            answers = dict(instance.candidate.choices) | {"tile": tile, "matrix_instruction": in_matrices}
            other = adapt(SPACES[instance.candidate.space], instance.task, instance.target, answers)
            if other.schedule.may_be_default:
                yield other
