"""Where a task's search starts from: defaults, records, hints, and what has won on similar tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from luthier.compiler.select.costs import Costs
from luthier.graph.tasks import Task
from luthier.schedules.catalogue import UNPROVEN
from luthier.schedules.defaults import descend, from_starts, space_defaults
from luthier.schedules.space import Instance, Layouts, Rejected, Space, layout_answers
from luthier.tuning.search.hints import Hints
from luthier.tuning.search.history import TaskHistory
from luthier.tuning.search.similar_tasks import SimilarTasks
from luthier.tuning.search.tuners.interface import Query
from luthier.tuning.search.tuners.moves import changed

_HOPELESS = 1.7  # times the default's estimate
_RIVAL_LAYOUTS = 1.25  # times the incumbent's time
_MODEST_THREADS = (16, 4, 1)


class Seeds:
    def __init__(self, defaults: Costs, informed: Costs, similar: SimilarTasks, hints: Hints) -> None:
        self._defaults, self._informed, self._similar, self._hints = defaults, informed, similar, hints
        self._space_defaults: dict[tuple[Task, Layouts], list[Instance]] = {}

    def query(self, history: TaskHistory, layouts: Layouts, count: int, finishing: bool) -> Query:
        starts, losers = self._starts(history, layouts), self._similar.losers(history)
        leaders = list(self._similar.leaders(history))
        borrowed = (*self._fitted(leaders, history, layouts), *self._changed_alike(leaders, starts[0]))
        return Query(history, starts, count, finishing, borrowed, losers)

    def untried(self, history: TaskHistory, layouts: Layouts, rivals: Sequence[Layouts]) -> list[Instance]:
        """Return what every tuner tries: defaults, what records suggest, and the best schedule in rival layouts."""
        task = history.task
        defaults = self._of_spaces(history, layouts)
        # An unproven space's estimate is unproven too.
        limit = _HOPELESS * defaults[0].schedule.seconds
        hopeful = [own for own in defaults if own.schedule.seconds <= limit or own.candidate.space in UNPROVEN]
        seeds: list[Instance | None] = [*hopeful, self._informed.defaults(task)[layouts]]
        seeds += self._hints.schedules(defaults, history.target)
        seeds += self._fitted(self._similar.leaders(history, twins_only=True), history, layouts)
        incumbent = history.incumbent(layouts)
        for other in (layouts, *rivals):
            rival = history.best(other)
            if rival is None:
                seeds.append(self._defaults.defaults(task)[other])
            elif (
                incumbent
                and not incumbent.is_default
                and rival.score.seconds < _RIVAL_LAYOUTS * incumbent.score.seconds
            ):
                seeds += self._fitted([incumbent.instance], history, other)
        return list(history.untried(seeds))

    def inherited(self, history: TaskHistory, layouts: Layouts) -> list[Instance]:
        """Return the untried schedules with which the task's twins are ahead of it."""
        return list(history.untried(self._fitted(self._similar.twins_ahead(history), history, layouts)))

    def modest(self, history: TaskHistory, layouts: Layouts) -> list[Instance]:
        """Return the defaults of ever smaller GPUs, for a task whose own default the driver has refused."""
        target, found = history.target, []
        assert target.gpu
        for threads in _MODEST_THREADS:
            smaller = replace(target, gpu=replace(target.gpu, most_threads=threads))
            with suppress(Rejected):
                if default := Costs(smaller).defaults(history.task).get(layouts):
                    found.append(changed(default, target, {}))
        return list(history.untried(found))

    def _fitted(self, instances: Iterable[Instance], history: TaskHistory, layouts: Layouts) -> Iterator[Instance]:
        """Yield this task's nearest schedule, in these layouts, to each of these schedules."""
        for instance, start in product(instances, self._of_spaces(history, layouts)):
            answers = dict(instance.candidate.choices) | layout_answers(start.candidate.choices)
            if start.candidate.space == instance.candidate.space and (found := changed(start, history.target, answers)):
                yield found

    def _changed_alike(self, leaders: Iterable[Instance], start: Instance) -> Iterator[Instance]:
        """Yield `start` with the changes that each leader has over its own default, where the estimate was wrong."""
        for leader in leaders:
            default = self._defaults.defaults(leader.task).get(leader.schedule.layouts)
            if default and default.candidate.space == leader.candidate.space == start.candidate.space:
                changes = dict(set(leader.candidate.choices) - set(default.candidate.choices))
                if found := changed(start, start.target, changes):
                    yield found

    def _of_spaces(self, history: TaskHistory, layouts: Layouts) -> list[Instance]:
        """Return the default for these layouts, then that of each other space that offers them."""
        key = (history.task, layouts)
        if key not in self._space_defaults:
            default = self._defaults.defaults(history.task)[layouts]
            others = [space for space in history.spaces if space.name != default.candidate.space]
            found = (next(_defaults_like(default, space, history), None) for space in others)
            self._space_defaults[key] = [default, *filter(None, found)]
        return self._space_defaults[key]

    def _starts(self, history: TaskHistory, layouts: Layouts) -> tuple[Instance, ...]:
        starts: dict[str, Instance] = {}
        for instance in (
            *(entry.instance for entry in history.in_layouts(layouts) if not entry.instance.candidate.listing),
            *self._of_spaces(history, layouts),
        ):
            starts.setdefault(instance.candidate.space, instance)
        return tuple(starts.values())


def _defaults_like(default: Instance, space: Space, history: TaskHistory) -> Iterator[Instance]:
    """Yield a space's defaults in the layouts of `default`. Most spaces name their layout knobs alike."""
    layouts = default.schedule.layouts
    with suppress(Rejected):
        guess = descend(space, history.task, history.target, layout_answers(default.candidate.choices))
        if guess.schedule.layouts == layouts:
            yield from_starts(space, guess)
    yield from (
        default
        for default in space_defaults(space, history.task, history.target)
        if default.schedule.layouts == layouts
    )
