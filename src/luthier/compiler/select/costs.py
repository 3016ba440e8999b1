"""What each way of running a task costs: its measured time where there is one, and the estimate elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from statistics import median

from luthier.graph.layouts import Layout, canonical
from luthier.graph.nodes import Value
from luthier.graph.tasks import Task, conversion_task
from luthier.schedules.catalogue import automatic_space, spaces_for
from luthier.schedules.defaults import best_by_layouts, descend, space_defaults
from luthier.schedules.space import Instance, Layouts, Space
from luthier.target.hardware import Target

# What was measured is kept over what was only estimated, unless the estimate saves a conversion.
_DOUBT = 1.1


@dataclass(frozen=True)
class Option:
    instance: Instance
    seconds: float
    # The measured schedules that are nearly as fast. Restoring them takes time, so it waits for a caller.
    rivals: Callable[[], Sequence["Option"]] = field(default=tuple, compare=False, repr=False)


class Costs:
    """The times that selection sees for one target. Defaults are slow to find, so they are kept."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._defaults: dict[Task, dict[Layouts, Instance]] = {}
        self._space_defaults: dict[tuple[Task, str], list[Instance]] = {}
        self._replaced: Mapping[Task, Mapping[Layouts, Instance]] = {}
        self._conversions: dict[tuple[Task, Layouts], Instance] = {}
        self._measured: dict[Task, dict[Layouts, Option]] = {}
        self._scale = 1.0

    def derived(
        self,
        measured: Mapping[Task, Sequence[Option]],
        replaced: Mapping[Task, Mapping[Layouts, Instance]] | None = None,
    ) -> "Costs":
        """Return costs with other measurements, which share these defaults except for the `replaced` ones."""
        costs = copy(self)
        costs._replaced = {**self._replaced, **(replaced or {})}
        costs.set_measured(measured)
        return costs

    def set_measured(self, measured: Mapping[Task, Sequence[Option]]) -> None:
        """Replace all measurements. Those of conversions go under their `conversion_task`."""
        self._measured = {}
        for task, options in measured.items():
            for option in sorted(options, key=lambda option: option.seconds):
                self._measured.setdefault(task, {}).setdefault(option.instance.schedule.layouts, option)
        fastest = [next(iter(options.values())) for options in self._measured.values()]
        ratios = [
            option.seconds / option.instance.schedule.seconds for option in fastest if option.instance.schedule.seconds
        ]
        self._scale = median(ratios) if ratios else 1.0

    def defaults(self, task: Task) -> Mapping[Layouts, Instance]:
        if task not in self._defaults:
            self._defaults[task] = self.defaults_among(task, spaces_for(task, self.target))
        return self._replaced.get(task) or self._defaults[task]

    def defaults_among(self, task: Task, spaces: Sequence[Space]) -> dict[Layouts, Instance]:
        """Return the schedule of these spaces that has the lowest estimate, for each combination of layouts."""
        for space in spaces:
            if (task, space.name) not in self._space_defaults:
                self._space_defaults[task, space.name] = list(space_defaults(space, task, self.target))
        return best_by_layouts(found for space in spaces for found in self._space_defaults[task, space.name])

    def is_measured(self, task: Task) -> bool:
        return task in self._measured

    def estimate(self, task: Task) -> float:
        return min(instance.schedule.seconds for instance in self.defaults(task).values())

    def best(self, task: Task) -> float:
        return min(option.seconds for option in self.options(task))

    def options(self, task: Task) -> list[Option]:
        """Return the task's best schedule for each combination of layouts."""
        defaults, measured = self.defaults(task), self._measured.get(task, {})
        estimates = {key: instance.schedule.seconds for key, instance in defaults.items()}
        ratios = [option.seconds / estimates[key] for key, option in measured.items() if estimates.get(key)]
        scale = _DOUBT * max(ratios) if ratios else self._scale
        estimated = {key: Option(instance, instance.schedule.seconds * scale) for key, instance in defaults.items()}
        return list((estimated | measured).values())

    def conversion_option(self, task: Task, source: Layout, result: Layout) -> Option:
        # A part of a blocked concatenation may be a single block, which has a simpler name.
        key = source, result = canonical(source, task.output.shape), canonical(result, task.output.shape)
        if key in self._measured.get(task, {}):
            return self._measured[task][key]
        if (task, key) not in self._conversions:
            answers = {"input_layout": source, "output_layout": result}
            self._conversions[task, key] = descend(automatic_space(self.target), task, self.target, answers)
        instance = self._conversions[task, key]
        return Option(instance, instance.schedule.seconds * self._scale)

    def conversion(self, value: Value, source: Layout, result: Layout) -> float:
        if source == result:
            return 0.0
        return self.conversion_option(conversion_task(value.shape, value.dtype), source, result).seconds
