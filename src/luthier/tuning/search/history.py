"""All that is known about one task on one machine."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from luthier.compiler.select.costs import Costs, Option
from luthier.compiler.select.recorded import Restorer, measured_options
from luthier.graph.tasks import Task
from luthier.records import Setting, Trial
from luthier.records.ranking import Score, rank
from luthier.schedules.catalogue import SPACES, UNPROVEN, spaces_for, unproven_spaces_for, users_spaces_for
from luthier.schedules.space import Candidate, Instance, Layouts

# A restored schedule takes time and memory, so a long history keeps only its fastest and a sample of the others.
_FASTEST_RESTORED, _OTHERS_RESTORED = 200, 200
_GOLDEN_RATIO = 0.6180339887
_LEAST_GAIN = 1.005
_BUILD_SECONDS, _GPU_BUILD_SECONDS = 0.06, 1.0


@dataclass(frozen=True)
class Measured:
    instance: Instance
    score: Score
    is_default: bool


class TaskHistory:
    def __init__(self, task: Task, defaults: Costs, earlier: Sequence[Trial] = (), is_ranged: bool = False) -> None:
        self.task, self.target, self._defaults = task, defaults.target, defaults
        self.spaces = [*spaces_for(task, self.target), *unproven_spaces_for(task, self.target)]
        self.templates = [] if is_ranged else users_spaces_for(task)
        self.restorer = Restorer(task, self.target)
        self.restorer.screen(earlier)
        usable = {(space.name, space.version) for space in (*self.spaces, *self.templates)}
        earlier = [
            trial for trial in earlier if trial.setting[:2] in usable and trial.setting not in self.restorer.problems
        ]
        # If nothing worked, the cause may be gone by now: a short limit, say.
        self._trials = earlier if any(trial.samples for trial in earlier) else []
        self.tried = {Candidate(trial.setting.space, trial.setting.choices) for trial in self._trials}
        self.measured: list[Measured] = []  # the most trusted first
        # Of a trial, all but its timed calls. Drivers differ widely, so on a GPU the batches correct it.
        self.build_seconds = _GPU_BUILD_SECONDS if self.target.gpu else _BUILD_SECONDS
        self.stopped: str | None = None
        # These count the present run alone.
        self.trials = self.trials_without_gain = self.failures_in_a_row = 0
        self.failures: Counter[str] = Counter()
        self._leaders: list[tuple[int, Candidate]] = []  # after how many trials each came to lead
        self._scores: dict[Setting, Score] = {}
        self._rank()

    def add(self, trials: Sequence[Trial], layouts: Layouts) -> None:
        """Add a batch's trials. Only a better schedule in these layouts counts as a gain."""
        before = self.best(layouts)
        self._trials += trials
        for trial in trials:
            self.tried.add(Candidate(trial.setting.space, trial.setting.choices))
            if not trial.retimed:
                self.trials += 1
                self.trials_without_gain += 1
                self.failures_in_a_row = self.failures_in_a_row + 1 if trial.failure else 0
                self.failures.update([trial.failure] if trial.failure else [])
        self._rank()
        after = self.best(layouts)
        if after and (before is None or self._seconds(before.instance.candidate) > _LEAST_GAIN * after.score.seconds):
            self.trials_without_gain = 0
            self._leaders.append((self.trials, after.instance.candidate))

    @property
    def estimate(self) -> float:
        return self._defaults.estimate(self.task)

    @property
    def revision(self) -> int:
        """A number that grows with every trial, repeated ones included."""
        return len(self._trials)

    @property
    def failed(self) -> list[Trial]:
        return [trial for trial in self._trials if trial.failure]

    def untried(self, instances: Iterable[Instance | None]) -> Iterator[Instance]:
        seen = set()
        for instance in instances:
            if instance and instance.candidate not in self.tried and instance.candidate not in seen:
                seen.add(instance.candidate)
                yield instance

    def in_layouts(self, layouts: Layouts | None) -> list[Measured]:
        return [entry for entry in self.measured if layouts in (None, entry.instance.schedule.layouts)]

    def best(self, layouts: Layouts | None = None) -> Measured | None:
        return next(iter(self.in_layouts(layouts)), None)

    def incumbent(self, layouts: Layouts | None) -> Measured | None:
        """Return the schedule to time a batch against. A new one must win twice, or its luck would bias later ones."""
        ranked = self.in_layouts(layouts) or self.measured
        return next((entry for entry in ranked if entry.is_default or entry.score.batches > 1), self.best(layouts))

    def is_default(self, instance: Instance) -> bool:
        default = self._defaults.defaults(self.task).get(instance.schedule.layouts)
        return default is not None and default.candidate == instance.candidate

    @property
    def speed_up(self) -> float:
        """The time of the fastest default over that of the best schedule."""
        default = next((entry for entry in self.measured if entry.is_default), None)
        return default.score.seconds / self.measured[0].score.seconds if default else 1.0

    def recent_gain(self, trials: int) -> float:
        """Return the fraction by which the best time fell during the last so many trials."""
        if not self._leaders or not self.measured:
            return 0.0
        earlier = [leader for when, leader in self._leaders if when <= self.trials - trials] or [self._leaders[0][1]]
        return max(0.0, 1 - self.measured[0].score.seconds / self._seconds(earlier[-1]))

    def options(self, plain: bool = False) -> list[Option]:
        """Return the measured schedules for selection. If `plain`, only from Luthier's proven spaces of plain sums."""
        trusted = {space.name for space in self.spaces if not space.rounds_more} - UNPROVEN
        scores = {setting: score for setting, score in self._scores.items() if not plain or setting.space in trusted}
        if not scores:
            return []
        return measured_options(scores, self.restorer, self._defaults.defaults(self.task).values(), self._trials)

    def _seconds(self, candidate: Candidate) -> float:
        score = self._scores.get(Setting(candidate.space, SPACES[candidate.space].version, candidate.choices))
        return score.seconds if score else float("inf")

    def _rank(self) -> None:
        self._scores = scores = rank(self._trials)
        if not scores:
            self.measured = []
            return
        defaults = {instance.candidate for instance in self._defaults.defaults(self.task).values()}
        wanted, measured = self._worth_restoring(scores), []
        for setting, score in scores.items():
            is_default = Candidate(setting.space, setting.choices) in defaults
            if (is_default or setting in wanted) and (instance := self.restorer.get(setting)):
                measured.append(Measured(instance, score, is_default))
        self.measured = sorted(measured, key=lambda entry: entry.score.trusted_seconds(entry.is_default))
        if len(wanted) < len(scores):
            self.restorer = Restorer(self.task, self.target)
            for entry in measured:
                self.restorer.add(entry.instance)

    def _worth_restoring(self, scores: Mapping[Setting, Score]) -> set[Setting]:
        """Return the fastest, each space's best, and a sample of the rest that changes little with each batch."""
        leaders = {setting.space: setting for setting in reversed(list(scores))}
        fastest = {*islice(scores, _FASTEST_RESTORED), *leaders.values()}
        arrivals = enumerate(dict.fromkeys(trial.setting for trial in self._trials))
        spread = (setting for _, setting in sorted(arrivals, key=lambda arrival: arrival[0] * _GOLDEN_RATIO % 1))
        others = (setting for setting in spread if setting in scores and setting not in fastest)
        return fastest | set(islice(others, _OTHERS_RESTORED))
