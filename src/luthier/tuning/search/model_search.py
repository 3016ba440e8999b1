"""The search for one model on one target: each batch goes to the task where the model gains most."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from math import exp
from random import Random

from luthier.compiler.pipeline import choose
from luthier.compiler.select.choice import Choice, scheduled_launches
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.recorded import plain_costs
from luthier.compiler.select.selection import Selection, select
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Task
from luthier.schedules.catalogue import is_tunable, template_name, users_spaces_for
from luthier.schedules.space import Instance, Layouts
from luthier.tuning.progress import TaskProgress
from luthier.tuning.search import scheduler
from luthier.tuning.search.alternatives import uniform_selections, with_other_blocks
from luthier.tuning.search.batches import Batches
from luthier.tuning.search.hints import Hints
from luthier.tuning.search.history import TaskHistory
from luthier.tuning.search.seeds import Seeds
from luthier.tuning.search.similar_tasks import SimilarTasks
from luthier.tuning.search.tuners import TUNERS
from luthier.tuning.search.tuners.moves import neighbours
from luthier.tuning.search.user_templates import UserTemplates
from luthier.tuning.session import Session
from luthier.tuning.size_classes import group_weights

_BATCH = 10
_TASKS_IN_A_ROUND = 3  # the next one's candidates are chosen while the last one's are being built
_FIRST_LOOKS = 6  # built together
_SURVEY_SHARE = 1 / 3  # of the time, the most that timing all remaining defaults may take
_KEPT_BACK = 0.3  # of the time that is left, in which twins can take what a round finds
_FINISHING = 0.8  # of the budget
_CONVERSION_SHARE = 0.08  # of the time
_CONVERSION_NEIGHBOURS = 3
_FINALISTS = 4
_SHARED_SECONDS = 2.0  # for a batch on a device that others may be waiting for
_LEAST_GPU_BATCH = 5  # each batch builds the incumbent again


@dataclass(frozen=True)
class Budget:
    start: float  # readings of the session's clock
    deadline: float
    trials: float  # may be infinite


@dataclass(frozen=True)
class Selections:
    """What the graph tuner makes of the measurements so far."""

    costs: Costs
    best: Selection
    other_blocks: Selection
    uniform: Sequence[Selection]


@dataclass(frozen=True)
class _Proposal:
    history: TaskHistory
    layouts: Layouts
    new: Sequence[Instance]


class Search:
    """Tunes a model's tasks, or those numbered in `only`.

    `defaults` holds only estimates. `informed` may hold transferred schedules in their place.
    """

    def __init__(
        self,
        partition: Partition,
        defaults: Costs,
        informed: Costs,
        batches: Batches,
        session: Session,
        only: Collection[int] | None = None,
    ) -> None:
        self._partition, self._defaults, self._informed = partition, defaults, informed
        self._batches, self._session = batches, session
        self._numbers = {task: number for number, task in enumerate(partition.tasks)}
        self.histories: dict[Task, TaskHistory] = {}  # of conversions too
        own = [self._history(task) for task in partition.tasks if is_tunable(task)]
        self._only = only
        self._tuned = [history for history in own if only is None or self._numbers[history.task] in only]
        self._random = Random(session.options.seed)
        self._tuner = TUNERS[session.options.tuner](self._random, own)
        self._similar = SimilarTasks(own)
        self._seeds = Seeds(defaults, informed, self._similar, Hints(session.earlier.hints))
        self._templates = UserTemplates(defaults, session.options.tuner, self._random)
        self._untuned = {
            instance.task: instance.candidate for instance in select(partition, defaults).instances.values()
        }
        self._conversion_seconds = 0.0
        self._planned_revision = -1
        self.replan()

    @property
    def trials(self) -> int:
        """The number of trials in this run, including those under way."""
        return sum(history.trials for history in self._tuned) + self._batches.trials_under_way

    @property
    def unmeasured(self) -> list[int]:
        return [self._numbers[history.task] for history in self._tuned if not (history.tried or history.stopped)]

    @property
    def neglected_seconds(self) -> float:
        """The time for one batch of each task that could have had a trial in this run, and had none."""
        neglected = (history for history in self._tuned if not (history.trials or history.stopped))
        return _BATCH * sum(map(scheduler.trial_seconds, neglected))

    def open(self, budget: Budget) -> None:
        """Time the heaviest task's default and one batch. That leaves a trial for each of the other tasks."""
        self._batches.deadline = budget.deadline
        for heaviest in self._by_weight()[:1]:
            with self._batches.recording():
                self._first_looks([heaviest], budget)
                if heaviest.measured and not heaviest.stopped:
                    self._round([heaviest], replace(budget, trials=budget.trials - len(self.unmeasured)))

    def run(self, budget: Budget) -> None:
        """Time all defaults once that is cheap beside the budget. Until then, a task's waits for its first turn."""
        self._batches.deadline = budget.deadline
        is_surveyed, next_plan = False, 0.0
        with self._batches.recording():
            while active := [history for history in self._tuned if not history.stopped]:
                if not is_surveyed and self._may_survey(budget):
                    self._first_looks(self._by_weight(), budget)
                    self._replace_failed_defaults(budget)
                    is_surveyed = True
                    continue
                if is_surveyed and self.trials >= next_plan and self._room(active[0], budget):
                    self._measure_conversions(budget)
                    next_plan = max(self.trials + 6 * _BATCH, 1.3 * self.trials)
                if not self._round(active, budget):
                    break
        if self.trials and self._session.now() < budget.deadline:
            with self._batches.recording():
                self._measure_conversions(budget)
        self.replan()

    def retime_finalists(self, deadline: float) -> None:
        """Time each task's leaders and its default side by side, and for longer."""
        with self._batches.recording():
            for history in self._by_weight():
                if self._session.now() + _BATCH * scheduler.trial_seconds(history) / 2 > deadline or not history.trials:
                    continue
                layouts = self._main_layouts(history)
                ranked = history.in_layouts(layouts)
                finalists = sorted(ranked, key=lambda entry: entry.score.seconds)[:_FINALISTS]
                finalists += [entry for entry in ranked if entry.is_default]
                finalists += filter(None, map(history.best, self._other_layouts(history.task, layouts)))
                finalists += [entry for entry in history.measured if entry.instance.candidate.listing][:1]
                if len({entry.instance for entry in finalists}) > 1:
                    self._batches.start(history, layouts, [], [entry.instance for entry in finalists], thorough=True)
        self.replan()

    def replan(self) -> None:
        """Run the graph tuner, which settles the layouts that each task is tuned in and how much it matters."""
        partition, revision = self._partition, sum(history.revision for history in self.histories.values())
        if revision == self._planned_revision:
            return
        self._planned_revision = revision
        measured = {task: options for task, history in self.histories.items() if (options := history.options())}
        costs = self._informed.derived(measured)
        best = select(partition, costs)
        other = with_other_blocks(partition, best, costs)
        self.plans = Selections(costs, best, other, uniform_selections(partition, best, costs))
        interest = dict.fromkeys(best.instances, 1.0)
        fused = {part: block.whole for block in partition.blocks if block.whole in interest for part in block.parts}
        for block in partition.blocks:
            running = list(dict.fromkeys(fused.get(part, part) for part in block.parts))
            idle = block.parts if block.whole in best.instances else (block.whole,)
            ours, theirs = (sum(costs.best(group.task) for group in side) for side in (running, idle))
            interest |= dict.fromkeys(idle, max(0.01, 0.7 * exp(-6 * max(0.0, theirs / ours - 1.1))))
        self._weights: dict[Task, float] = dict.fromkeys(partition.tasks, 0.0)
        self._wanted: dict[Task, Counter[Layouts]] = {task: Counter() for task in partition.tasks}
        seconds = {group: partition.runs[group] * costs.best(group.task) for group in interest}
        shares = group_weights(partition, {group: seconds[group] for group in best.instances})
        planned = {**other.instances, **best.instances}  # a chain in one hides its blocks' other way to run
        for group in interest:
            self._weights[group.task] += interest[group] * shares[group] * seconds[group]
            offered = self._defaults.defaults(group.task)
            # A user's template may win in layouts that no other space offers.
            layouts = planned[group].schedule.layouts if group in planned else ()
            layouts = layouts if layouts in offered else next(iter(offered))
            self._wanted[group.task][layouts] += 3 if group in best.instances else 1

    def plain_plan(self) -> Choice:
        """Return the best plan that keeps to plain sums and to Luthier's own spaces."""
        measured = {task: kept for task, history in self.histories.items() if (kept := history.options(plain=True))}
        return choose(self._partition, plain_costs(self._partition, self._defaults, measured))

    def progress(self) -> list[TaskProgress]:
        rows = []
        for history in self._tuned:
            task, best = history.task, history.best()
            seconds = best.score.seconds if best else None
            rows.append(
                TaskProgress(
                    self._numbers[task],
                    task.summary,
                    self._partition.tasks[task],
                    self._default_seconds(history),
                    seconds,
                    task.flops / seconds / 1e9 if seconds else None,
                    history.trials,
                    dict(history.failures),
                    history.stopped,
                )
            )
        return rows

    def _default_seconds(self, history: TaskHistory) -> float | None:
        """Return the default's time, in the untuned model's layouts if those were measured."""
        defaults = [entry for entry in history.measured if entry.is_default]
        defaults.sort(key=lambda entry: entry.instance.candidate != self._untuned.get(history.task))
        return defaults[0].score.seconds if defaults else None

    def _history(self, task: Task) -> TaskHistory:
        if task not in self.histories:
            series = (self._batches.machine, self._batches.coldness)
            earlier = self._session.earlier.trials.get(task.signature, ())
            own = [trial for trial in earlier if (trial.machine, trial.cache) == series]
            is_ranged = task in self._partition.ranged_tasks
            self.histories[task] = TaskHistory(task, self._defaults, own, is_ranged)
            for space in users_spaces_for(task) if is_ranged else ():
                self._session.note(f'the template "{template_name(space.name)}" is not tried where sizes vary')
        return self.histories[task]

    def _by_weight(self) -> list[TaskHistory]:
        """Return the tasks that are tuned, the heaviest first."""
        return sorted(self._tuned, key=lambda history: -self._weights[history.task])

    def _awaits_first_look(self, history: TaskHistory) -> bool:
        return not (history.measured or history.trials or history.stopped or self._batches.under_way(history))

    def _may_survey(self, budget: Budget) -> bool:
        """Whether to time every default now. On a GPU, only that finds those which the driver refuses."""
        seconds = sum(map(scheduler.first_look_seconds, filter(self._awaits_first_look, self._tuned)))
        return bool(self._defaults.target.gpu) or seconds <= _SURVEY_SHARE * (budget.deadline - budget.start)

    def _first_look(self, history: TaskHistory) -> _Proposal:
        """Return the task's default alone. Rivals wait until it has earned a batch."""
        layouts = self._main_layouts(history)
        return _Proposal(history, layouts, [self._defaults.defaults(history.task)[layouts]])

    def _first_looks(self, histories: Sequence[TaskHistory], budget: Budget) -> None:
        proposals = [self._first_look(history) for history in histories if self._awaits_first_look(history)]
        for done, proposal in enumerate(proposals):
            if not self._room(proposal.history, budget):
                break
            for coming in proposals[done : done + _FIRST_LOOKS] if done % _FIRST_LOOKS == 0 else ():
                self._batches.runner.prepare(coming.new)
            self._measure(proposal)
        self._batches.record_all()

    def _replace_failed_defaults(self, budget: Budget) -> None:
        """Try smaller schedules where a GPU's default failed. The model cannot run until every task has one."""
        for history in self._tuned:
            if history.target.gpu and history.failures and not history.measured:
                layouts = self._main_layouts(history)
                if new := self._seeds.modest(history, layouts)[: self._room(history, budget)]:
                    self._measure(_Proposal(history, layouts, new))
        self._batches.record_all()

    def _round(self, active: Sequence[TaskHistory], budget: Budget) -> bool:
        """Measure a batch for each of the few tasks with the most to gain. Return False once the budget is spent."""
        priorities = self._priorities(active)
        chosen = sorted(active, key=lambda history: -priorities[history])[:_TASKS_IN_A_ROUND]
        spent = (self._session.now() - budget.start) / (budget.deadline - budget.start)
        finishing = max(spent, self.trials / max(budget.trials, 1)) > _FINISHING
        chosen = [history for history in chosen if priorities[history] >= priorities[chosen[0]] / 2]
        budget = replace(budget, deadline=budget.deadline - _KEPT_BACK * (budget.deadline - self._session.now()))
        proposals: list[_Proposal] = []
        # Catching up with a twin is an almost sure gain, so it comes first.
        for history in (*(history for history in active if history not in chosen), *chosen):
            propose = partial(self._propose, finishing=finishing) if history in chosen else self._catch_up
            if not (room := self._room(history, budget)):
                if not proposals:
                    return False
            elif proposal := propose(history, room):
                proposals.append(proposal)
                self._batches.runner.prepare(proposal.new)
                count = len(proposal.new)
                seconds = scheduler.trial_seconds(history) if history.tried else scheduler.first_look_seconds(history)
                budget = Budget(budget.start, budget.deadline - count * seconds, budget.trials - count)
        for proposal in proposals:
            self._measure(proposal)
        return True

    def _priorities(self, active: Sequence[TaskHistory]) -> dict[TaskHistory, float]:
        """Rank the tasks. One of each set of twins searches for them all, since the others take what it finds."""
        roofline, weights, priorities = self._roofline(), self._weights, {}
        standing = {history: (len(history.tried), weights[history.task], -n) for n, history in enumerate(active)}
        for history in active:
            twins = [twin for twin in self._similar.twins(history) if twin in standing]
            leads = all(standing[twin] < standing[history] for twin in twins)
            weight = weights[history.task] + leads * sum(weights[twin.task] for twin in twins)
            priority = scheduler.priority(history, weight, roofline, sum(len(twin.tried) for twin in twins))
            # A task's next batch is worth less while it cannot learn from those under way.
            priorities[history] = priority / (1 + self._batches.under_way(history))
        return priorities

    def _catch_up(self, history: TaskHistory, room: int) -> _Proposal | None:
        layouts = self._main_layouts(history)
        if self._batches.under_way(history) or not (new := self._seeds.inherited(history, layouts)):
            return None
        first = self._first_look(history).new if self._awaits_first_look(history) else ()
        return _Proposal(history, layouts, list(history.untried((*first, *new)))[:room])

    def _roofline(self) -> scheduler.Roofline:
        peak, cold = self._batches.runner.peak(), self._batches.coldness == "flush"
        return scheduler.Roofline.of(peak, cold, self._tuned, self._defaults.target.features)

    def _room(self, history: TaskHistory, budget: Budget) -> int:
        """Return how many new candidates the task's next batch may hold."""
        seconds = budget.deadline - self._session.now()
        if seconds <= 0:
            return 0
        limits = [_BATCH, budget.trials - self.trials, max(1, seconds / scheduler.trial_seconds(history))]
        if self._batches.runner.capacity > 1:
            limits.append(
                max(_LEAST_GPU_BATCH if history.target.gpu else 2, _SHARED_SECONDS / scheduler.trial_seconds(history))
            )
        if patience := self._session.options.early_stopping:
            limits.append(max(1, patience - history.trials_without_gain))
        return max(0, int(min(limits)))

    def _propose(self, history: TaskHistory, room: int, finishing: bool) -> _Proposal | None:
        """Return the task's next batch. Users' templates get a share, or all once the other spaces are exhausted."""
        if self._awaits_first_look(history):
            return self._first_look(history)
        theirs = self._templates.propose(history, self._templates.share(history, room))
        own = self._propose_built_in(history, room - len(theirs), finishing) if len(theirs) < room else None
        if own:
            return replace(own, new=list(history.untried(chain(own.new, theirs))))
        if theirs := theirs or self._templates.propose(history, room):
            return _Proposal(history, self._main_layouts(history), theirs)
        history.stopped = "every candidate has been tried"
        return None

    def _propose_built_in(self, history: TaskHistory, room: int, finishing: bool) -> _Proposal | None:
        wanted = self._wanted[history.task]
        (chosen,) = self._random.choices(list(wanted), list(wanted.values()))
        # Other layouts get their turn only when the wanted ones are exhausted.
        for layouts in dict.fromkeys((chosen, *wanted, *self._defaults.defaults(history.task))):
            seeds = self._seeds.untried(history, layouts, self._other_layouts(history.task, layouts))[:room]
            query = self._seeds.query(history, layouts, room, finishing)
            proposed = self._tuner.propose(query) if len(seeds) < room else []
            if new := list(islice(history.untried(seeds + proposed), room)):
                return _Proposal(history, layouts, new)
        return None

    def _measure(self, proposal: _Proposal) -> None:
        history, layouts, new = proposal.history, proposal.layouts, proposal.new
        incumbent = history.incumbent(layouts)
        challengers = [
            entry.instance
            for entry in history.in_layouts(layouts)
            if incumbent and entry.score.batches == 1 and entry.score.seconds < incumbent.score.seconds
        ]
        self._batches.start(history, layouts, new, challengers[:2], then=lambda: self._review(history))

    def _review(self, history: TaskHistory) -> None:
        early_stopping = self._session.options.early_stopping
        history.stopped = history.stopped or scheduler.reason_to_stop(history, early_stopping, self._roofline())
        for note in self._templates.notes(history):
            self._session.note(note)
        self._session.report("searching", history.target.name, self.progress(), self._numbers[history.task])

    def _main_layouts(self, history: TaskHistory) -> Layouts:
        return self._wanted[history.task].most_common(1)[0][0]

    def _other_layouts(self, task: Task, layouts: Layouts) -> list[Layouts]:
        instances = (
            instance for plan in self.plans.uniform for instance in plan.instances.values() if instance.task == task
        )
        found = dict.fromkeys((*self._wanted[task], *(instance.schedule.layouts for instance in instances)))
        return [other for other in found if other != layouts and other in self._defaults.defaults(task)]

    def _measure_conversions(self, budget: Budget) -> None:
        """Measure the conversions that the present plans need. Only the best plan's get more than their default."""
        self.replan()
        if self._only is not None:
            return
        plans, allowance = self.plans, _CONVERSION_SHARE * (budget.deadline - budget.start)
        before = self._conversion_seconds
        for selection in (plans.best, *plans.uniform):
            for launch, instance in scheduled_launches(self._partition, selection, plans.costs):
                start = self._session.now()
                if launch.group or start > budget.deadline or self._conversion_seconds > allowance:
                    continue
                history, layouts = self._history(launch.task), instance.schedule.layouts
                wanted = 1 + _CONVERSION_NEIGHBOURS if selection is plans.best else 1
                missing = wanted - len(history.in_layouts(layouts))
                if missing > 0 and launch.task not in self._numbers and not history.failures:
                    if self._batches.under_way(history):
                        continue
                    nearby = history.untried(neighbours(instance, history.target))
                    ranked = [instance, *sorted(nearby, key=lambda instance: instance.schedule.seconds)]
                    if new := list(islice(history.untried(ranked), missing)):
                        self._batches.start(history, layouts, new)
                        self._conversion_seconds += self._session.now() - start
        if self._conversion_seconds > before:
            self.replan()
