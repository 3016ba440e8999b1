"""Schedules for a task without records, borrowed from the nearest task, instruction set or thread count."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import log2

from luthier.compiler.select.costs import Costs
from luthier.graph.tasks import Task
from luthier.records import Machine, Records, Setting, Trial
from luthier.records.ranking import rank
from luthier.records.signatures import known_task
from luthier.schedules.catalogue import SPACES, spaces_for
from luthier.schedules.defaults import descend
from luthier.schedules.space import Answer, Instance, Layouts, Rejected, adapt, layout_answers, other_answers
from luthier.target.hardware import Target

# A borrowed schedule is used if its estimate is within this factor of the default's. A time measured on the very
# same task says more than the estimate does, and one from another shape hardly more.
_TRUST_SAME_TASK = 1.3
_TRUST_OTHER_TASK = 1.05
_LENDERS_TRIED = 3


@dataclass(frozen=True)
class Transfer:
    instances: Mapping[Layouts, Instance]  # in place of the task's defaults
    reason: str  # how the lender differs


@dataclass(frozen=True, eq=False)
class _Lender:
    task: Task
    machine: Machine
    trials: list[Trial]


class Lenders:
    """The tasks that some records hold, by family."""

    def __init__(self, records: Records) -> None:
        self._families: dict[tuple[object, ...], list[_Lender]] = {}
        self._ranked: dict[_Lender, list[Setting]] = {}
        for signature, trials in sorted(records.trials.items()):
            by_machine: dict[Machine, list[Trial]] = {}
            for trial in trials:
                by_machine.setdefault(trial.machine, []).append(trial)
            if task := known_task(signature):
                lenders = [_Lender(task, machine, measured) for machine, measured in by_machine.items()]
                self._families.setdefault(family(task), []).extend(lenders)

    def transfer(self, task: Task, costs: Costs) -> Transfer | None:
        target = costs.target
        nearest = sorted(self._relatives(task, target), key=lambda lender: _distance(lender, task, target))
        for lender in nearest[:_LENDERS_TRIED]:
            if borrowed := dict(self._borrow(lender, task, costs)):
                return Transfer({**costs.defaults(task), **borrowed}, _reason(lender, task, target))
        return None

    def has_relatives_of(self, task: Task, target: Target) -> bool:
        return bool(self._relatives(task, target))

    def _relatives(self, task: Task, target: Target) -> list[_Lender]:
        """Return the lenders of the task's family. CPUs and GPUs never lend to each other."""
        return [
            lender for lender in self._families.get(family(task), ()) if bool(lender.machine.api) == bool(target.gpu)
        ]

    def _borrow(self, lender: _Lender, task: Task, costs: Costs) -> Iterator[tuple[Layouts, Instance]]:
        if lender not in self._ranked:
            scores = rank(lender.trials)
            self._ranked[lender] = sorted(scores, key=lambda setting: scores[setting].cautious_seconds)
        spaces = spaces_for(task, costs.target)
        usable = {(space.name, space.version) for space in spaces}
        settings = [setting for setting in self._ranked[lender] if (setting.space, setting.version) in usable]
        trust = _TRUST_SAME_TASK if lender.task.signature == task.signature else _TRUST_OTHER_TASK
        defaults = sorted({trial.setting for trial in lender.trials if trial.default}, key=repr)
        for layouts, default in costs.defaults(task).items():
            best_of_default_space = [setting for setting in settings if setting.space == default.candidate.space][:1]
            for setting in dict.fromkeys(settings[:1] + best_of_default_space):
                if setting.space == default.candidate.space:
                    found: Instance | None = _blend(_tuned_answers(setting, defaults), default, costs.target, trust)
                else:
                    found = _fit(setting, default, costs.target, trust)
                if found:
                    # With the default's estimate, so that borrowing does not tilt the choice of layouts.
                    yield layouts, replace(found, schedule=replace(found.schedule, seconds=default.schedule.seconds))
                    break


def _tuned_answers(setting: Setting, defaults: Sequence[Setting]) -> dict[str, Answer]:
    """Return the answers that tuning changed. The others follow from the lender's shape, so they are not lent."""
    own = [default for default in defaults if default.space == setting.space]
    choices = set(setting.choices)
    changes = min((choices - set(default.choices) for default in own), key=len, default=choices)
    return other_answers(choice for choice in setting.choices if choice in changes)


def _blend(answers: Mapping[str, Answer], default: Instance, target: Target, trust: float) -> Instance:
    """Return the default with all these answers, or else with as many as suit the task."""
    space, found = SPACES[default.candidate.space], default
    for some in (answers, *({name: answer} for name, answer in answers.items())):
        with suppress(Rejected):
            tried = adapt(space, default.task, target, {**dict(found.candidate.choices), **some})
            if _is_safe(tried, target) and tried.schedule.seconds <= trust * default.schedule.seconds:
                found = tried
    return found


def _fit(setting: Setting, default: Instance, target: Target, trust: float) -> Instance | None:
    """Return the nearest legal schedule in the default's layouts, improved on the estimate if it suits badly."""
    answers = dict(default.candidate.choices) | dict(setting.choices) | layout_answers(default.candidate.choices)
    for method in (adapt, descend):
        with suppress(Rejected):
            found = method(SPACES[setting.space], default.task, target, answers)
            fits = found.schedule.layouts == default.schedule.layouts and _is_safe(found, target)
            if fits and found.schedule.seconds <= trust * default.schedule.seconds:
                return found
    return None


def _is_safe(instance: Instance, target: Target) -> bool:
    """Whether the schedule may run unmeasured. A GPU's driver may refuse one that is near the device's limits."""
    return not target.gpu or instance.schedule.may_be_default


def family(task: Task) -> tuple[object, ...]:
    """Return a key that is equal for tasks that differ only in sizes, attributes and fused element-wise work."""
    main = [step.operator for step in task.steps if step.kind != "elementwise"]
    return (task.inputs[0].dtype.name, len(task.inputs[0].shape), *main) if task.inputs else tuple(main)


def _extents(task: Task) -> list[int]:
    return [extent for operand in task.inputs[:2] for extent in operand.shape]


def task_distance(task: Task, other: Task) -> float:
    """Return the distance between two tasks of one family, roughly in doublings of a size."""
    mine, theirs = _extents(task), _extents(other)
    distance = sum(abs(log2((a + 1) / (b + 1))) for a, b in zip(mine, theirs, strict=False))
    distance += abs(len(mine) - len(theirs)) + 0.25 * (other.signature != task.signature)
    mains = ([step for step in side.steps if step.kind != "elementwise"] for side in (task, other))
    return distance + sum(2 * (a.attributes != b.attributes) for a, b in zip(*mains, strict=True))


def _distance(lender: _Lender, task: Task, target: Target) -> tuple[float, str]:
    distance = task_distance(task, lender.task)
    distance += 0.5 * abs(log2(lender.machine.threads / target.threads))
    distance += 0 if lender.machine.has_instructions_of(target) else 3
    return distance, f"{lender.machine.device} {sorted(lender.machine.features)} {lender.machine.threads}"


def _reason(lender: _Lender, task: Task, target: Target) -> str:
    differences = {
        "a similar task": lender.task.signature != task.signature,
        "another GPU" if target.gpu else "another instruction set": not lender.machine.has_instructions_of(target),
        "another thread count": lender.machine.threads != target.threads,
    }
    return " and ".join(text for text, differs in differences.items() if differs) or "records that no longer fit"
