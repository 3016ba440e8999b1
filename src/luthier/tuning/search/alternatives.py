"""Plans that the graph tuner did not pick, but that measurement may prefer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from luthier.compiler.select.costs import Costs, Option
from luthier.compiler.select.selection import Selection, running_groups, select
from luthier.graph.fusion import Partition
from luthier.graph.layouts import CHANNELS_LAST, Layout, blocked, canonical
from luthier.graph.nodes import Value
from luthier.graph.tasks import Group, Task
from luthier.schedules.space import Instance
from luthier.tuning.search.history import TaskHistory

_UNIFORM_LAYOUTS = (CHANNELS_LAST, blocked(16))
_PENALTY = 2.0
_CLOSE = 1.15  # a runner-up slower than this in isolation will not win in the model
_CLOSE_WITH_ZEROS = 1.8  # unless one of the two skips zeros, of which the model's own data may have far more or fewer


class _BiasedCosts(Costs):
    """Makes every result that is not in one layout look slow. The inputs then follow, to save conversions."""

    def __init__(self, costs: Costs, layout: Layout) -> None:
        super().__init__(costs.target)
        self._costs, self._layout = costs, layout

    def options(self, task: Task) -> list[Option]:
        wanted = canonical(self._layout, task.output.shape)
        return [
            option
            if option.instance.schedule.layouts[-1] == wanted
            else replace(option, seconds=_PENALTY * option.seconds)
            for option in self._costs.options(task)
        ]

    def conversion(self, value: Value, source: Layout, result: Layout) -> float:
        return self._costs.conversion(value, source, result)


def _with_blocks(partition: Partition, wholes: Sequence[Group]) -> Partition:
    return replace(partition, groups=tuple(running_groups(partition, wholes)), blocks=())


def uniform_selections(partition: Partition, current: Selection, costs: Costs) -> list[Selection]:
    """Return selections that favour one layout throughout, since a chain of layers can only switch as a whole."""
    fixed = _with_blocks(partition, [block.whole for block in partition.blocks if block.whole in current.instances])
    return [select(fixed, _BiasedCosts(costs, layout)) for layout in _UNIFORM_LAYOUTS]


def with_other_blocks(partition: Partition, current: Selection, costs: Costs) -> Selection:
    """Return the selection with each block fused where it runs in parts now, and the other way round."""
    if not partition.blocks:
        return current
    wholes = [block.whole for block in partition.blocks if block.whole not in current.instances]
    return select(_with_blocks(partition, wholes), costs)


def _closeness(first: Instance, second: Instance, on_real_data: bool) -> float:
    skipping = {"density" in instance.schedule.features for instance in (first, second)}
    if len(skipping) == 1:
        return _CLOSE
    # Seeded data may be a black image to the model, whose zeros say less than the trials' usual share does.
    return _CLOSE_WITH_ZEROS if on_real_data else 0.0


def runners_up(best: Selection, histories: Mapping[Task, TaskHistory], place: int, on_real_data: bool) -> Selection:
    """Return the selection with each task's runner-up at `place`. The first is of another algorithm if possible."""

    def rival(instance: Instance) -> Instance:
        ranked = histories[instance.task].in_layouts(instance.schedule.layouts) if instance.task in histories else []
        close = [
            entry.instance
            for entry in ranked
            if entry.score.seconds < _closeness(instance, entry.instance, on_real_data) * ranked[0].score.seconds
        ]
        others = [other for other in close if other.candidate != instance.candidate]
        foreign = [other for other in others if other.schedule.algorithm != instance.schedule.algorithm][:1]
        listed = list(dict.fromkeys(foreign + others))
        return listed[place] if place < len(listed) else instance

    return replace(best, instances={group: rival(instance) for group, instance in best.instances.items()})
