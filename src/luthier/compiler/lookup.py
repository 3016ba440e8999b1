"""Chooses a model's schedules from records. `compile` and `tune` both build what this returns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from luthier.compiler.pipeline import choose
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs, Option
from luthier.compiler.select.plans import conversion_tasks, restore_plan
from luthier.compiler.select.recorded import Restorer, measured_options, model_coldness
from luthier.compiler.select.transfer import Lenders, Transfer
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Task
from luthier.records import PlanRecord, Records, Trial
from luthier.records.ranking import rank
from luthier.records.storage import abridged, without_collection
from luthier.schedules.catalogue import UNPROVEN, USERS, barred_spaces, is_tunable
from luthier.schedules.space import Rejected
from luthier.target.hardware import Target

Status = Literal["tuned", "transferred", "default"]
STATUSES: tuple[Status, ...] = ("tuned", "transferred", "default")


@dataclass(frozen=True)
class Lookup:
    """What the records say about one variant."""

    choice: Choice  # named after the target; for `Assembler.program`
    statuses: Mapping[Task, Status]  # of the tunable tasks, in the order of `Partition.tasks`
    seconds: Mapping[Task, float]  # the best measured time of each that is tuned
    skipped: tuple[str, ...]  # notes on records that could not be used
    summary: str | None  # what was not tuned, and why; None without any records
    planned: bool  # whether a `plan` record decided
    costs: Costs  # what the trials say, whether or not a plan decided

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.skipped, self.summary) if self.summary else self.skipped

    @property
    def counts(self) -> dict[Status, int]:
        found = Counter(self.statuses.values())
        return {status: found[status] for status in STATUSES}


@without_collection()
def look_up(
    partition: Partition, target: Target, records: Records, device: str | None = None, defaults: Costs | None = None
) -> Lookup:
    """Return the schedules for one variant. Nothing is measured.

    `records` come from `read_records(paths)`. Those of `device`, an identity, are preferred, and only they can choose
    an unproven space. For a GPU it defaults to the one that was measured last.
    `defaults`, for the same target and without measurements, saves working them out.
    """
    base = defaults or Costs(target)
    device = device or _latest_gpu(records, target)
    tasks = [task for task in partition.tasks if is_tunable(task)]
    cache, skipped = model_coldness(partition, target), list[str]()
    measured: dict[Task, list[Option]] = {}
    for task in dict.fromkeys((*tasks, *conversion_tasks(partition).values())):
        trials = [trial for trial in records.trials.get(task.signature, ()) if trial.machine.matches(target)]
        if task in partition.ranged_tasks:  # a user's loops are written for one size
            trials = [trial for trial in trials if not trial.setting.space.startswith(USERS)]
        if trials and (options := _options(task, trials, base, device, cache, skipped)):
            measured[task] = options
    missed = [task for task in tasks if task not in measured]
    lenders = Lenders(records if missed else Records())
    transfers = {task: found for task in missed if (found := lenders.transfer(task, base))}
    costs = base.derived(measured, {task: found.instances for task, found in transfers.items()})
    planned = _planned(partition, records, costs, device, skipped)
    statuses: dict[Task, Status] = {
        task: "tuned" if task in measured else "transferred" if task in transfers else "default" for task in tasks
    }
    reasons = [_reason(task, transfers.get(task), records, lenders, target) for task in missed]
    return Lookup(
        planned or choose(partition, costs),
        statuses,
        {task: min(option.seconds for option in measured[task]) for task in tasks if task in measured},
        records.notes + abridged(skipped),
        _summary(reasons, len(tasks), target) if missed and records.entries else None,
        planned is not None,
        costs,
    )


def _latest_gpu(records: Records, target: Target) -> str | None:
    measured = (entry for entry in records.entries if isinstance(entry, Trial | PlanRecord)) if target.gpu else ()
    own = ((entry.date, entry.machine.device) for entry in measured if entry.machine.matches(target))
    return max(own, default=(None, None))[1]


def _options(
    task: Task, trials: Sequence[Trial], base: Costs, device: str | None, cache: str, skipped: list[str]
) -> list[Option]:
    """Return the options from the device and cache mode that fit best. Times from different ones are never mixed."""
    barred = barred_spaces(task)
    trials = [trial for trial in trials if trial.setting.space not in barred]
    series: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        series.setdefault((trial.machine.device, trial.cache), []).append(trial)
    restorer = Restorer(task, base.target)
    options: list[Option] = []

    def misfit(key: tuple[str, str]) -> tuple[object, ...]:
        is_foreign = series[key][0].machine.platform != base.target.platform
        return key[0] != device, is_foreign, key[1] != cache, -len(series[key]), key

    for key in sorted(series, key=misfit):
        restorer.screen(series[key])
        unusable = barred if key[0] == device else barred | UNPROVEN
        scores = {setting: score for setting, score in rank(series[key]).items() if setting.space not in unusable}
        if options := measured_options(scores, restorer, base.defaults(task).values(), series[key]):
            break
    skipped += restorer.skipped(trials)
    return options


def _planned(
    partition: Partition, records: Records, base: Costs, device: str | None, skipped: list[str]
) -> Choice | None:
    """Return the latest plan for this model, unless one of its tasks was measured again afterwards."""
    plans = [
        plan
        for plan in records.plans
        if plan.model == partition.signature
        and plan.machine.matches(base.target)
        and plan.winograd == partition.winograd
        and (plan.machine.device == device or UNPROVEN.isdisjoint(own.space for own in plan.groups if own))
    ]
    if not plans:
        return None
    plan = max(
        plans,
        key=lambda plan: (plan.machine.device == device, plan.machine.platform == base.target.platform, plan.date),
    )
    trials = (trial for task in partition.tasks for trial in records.trials.get(task.signature, ()))
    if any(trial.date > plan.date and trial.kind == "trial" and trial.machine == plan.machine for trial in trials):
        return None
    try:
        return restore_plan(plan.schedules, partition, base)
    except Rejected as reason:
        skipped.append(f"skipped the plan at {plan.origin}: {reason}")
        return None


def _reason(task: Task, transfer: Transfer | None, records: Records, lenders: Lenders, target: Target) -> str:
    if transfer:
        return f"transferred from {transfer.reason}"
    trials = records.trials.get(task.signature, ())
    matching = [trial for trial in trials if trial.machine.matches(target)]
    if not trials:
        why = "no record of a similar task suits it" if lenders.has_relatives_of(task, target) else "there is no record"
    elif all(bool(trial.machine.api) != bool(target.gpu) for trial in trials):
        why = f"the records are for a {'CPU' if target.gpu else 'GPU'}"
    elif not matching:
        same = any(trial.machine.has_instructions_of(target) for trial in trials)
        why = f"the records are for another {'GPU' if target.gpu else 'thread count' if same else 'instruction set'}"
    elif all(trial.failure for trial in matching):
        why = "every trial failed"
    else:
        why = "no recorded schedule can be used"
    return f"left at the default because {why}"


def _summary(reasons: Sequence[str], total: int, target: Target) -> str:
    listed = "; ".join(f"{count} {reason}" for reason, count in Counter(reasons).most_common())
    threads = "1 thread" if target.threads == 1 else f"{target.threads} threads"
    subject = target.name if target.gpu else f"{target.name} on {threads}"
    return f"not tuned for {subject}: {len(reasons)} of {total} tasks ({listed})"
