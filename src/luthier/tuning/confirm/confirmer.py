"""Times whole plans and picks the fastest.

Kernels' own times can mislead: one that is timed alone finds its inputs in the cache more often than in the model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import median

from luthier.compiler.select.choice import Choice
from luthier.compiler.select.deviation import deviation_allowed
from luthier.compiler.select.mixing import mix, profile_of
from luthier.compiler.select.packings import share_packings
from luthier.compiler.select.plans import schedules_of
from luthier.devices import Device, ModelTiming
from luthier.errors import DeviceError, DeviceLost, RunTimeout
from luthier.records import Schedules
from luthier.tuning.confirm.assembling import PooledAssembler
from luthier.tuning.confirm.plan_timing import most_plans_at_once, time_plans
from luthier.tuning.session import Session

_RUNS = 30  # of each plan in a round, if there is time
# Another plan is built only if that leaves time to run each plan this often, and this long (up to _RUNS runs).
_FAIR_RUNS, _FAIR_SECONDS = 7, 0.4
_LEAST_RUNS = 4
_LEAST_SECONDS = 0.08
_LIMIT_FACTOR = 10  # times the untuned model's time, which any plan gets to end in
_LEAST_LEAD = 0.997
_DRIVER_SECONDS = 1.2  # to build a task. A driver's cache may hide this while the untuned model is opened


@dataclass(frozen=True)
class Verdict:
    choice: Choice
    untuned_seconds: float
    tuned_seconds: float
    refused: float = 0.0  # the largest deviation among the plans that were dropped for theirs
    has_untuned: bool = True  # if a GPU's driver refused the untuned model, the first plan that ran stands in


class Confirmer:
    """Picks the plan that ships. Building and running the untuned model first shows how long those steps take."""

    def __init__(self, assembler: PooledAssembler, device: Device, session: Session, untuned: Choice) -> None:
        self._partition, self._assembler, self._device = assembler.model, assembler, device
        self._session, self._now = session, session.now
        self._note, self._on_gpu = session.note, untuned.selection.target.gpu is not None
        self._failure: DeviceError | None = None  # of the untuned model
        self._untuned, self._reference, self._refused = untuned, untuned, 0.0
        self._kernel_count, self._most_plans = max(1, assembler.unbuilt(untuned)), 0
        self.kernel_seconds = 0.0  # to generate one plan's code
        self.write_seconds = self._open_seconds = self.untuned_seconds = 0.0

    def build_untuned(self) -> None:
        start = self._now()
        self._most_plans = most_plans_at_once(self._assembler.program([self._untuned]))
        self.kernel_seconds = self._now() - start

    def time_untuned(self) -> None:
        if isinstance(timing := self._time_alone(self._untuned), DeviceError):
            self._note(f"the untuned model does not run, so tuning looks for schedules that do: {timing.message}")
            self._failure, self.untuned_seconds = timing, self._untuned.selection.seconds or _LEAST_SECONDS
        else:
            self.untuned_seconds = median(timing.samples)

    @property
    def runs(self) -> bool:
        """Whether the untuned model has been timed."""
        return self.untuned_seconds > 0 and not self._failure

    @property
    def unopposed(self) -> Verdict:
        """The verdict where no other plan is timed."""
        return Verdict(self._untuned, self.untuned_seconds, self.untuned_seconds)

    @property
    def least_seconds(self) -> float:
        """The time to compare one plan with the untuned one, and both with plain sums."""
        plans = 2 + (deviation_allowed(self._untuned) < inf)
        return (plans - 1) * self.kernel_seconds / 2 + self._round_seconds(plans, _LEAST_RUNS)

    @property
    def most_seconds(self) -> float:
        rounds = self._round_seconds(self._most_plans, _RUNS) + self._round_seconds(3, _RUNS)
        return (self._most_plans - 2) * self.kernel_seconds + rounds

    def confirm(self, plans: Iterable[Choice], plain: Choice, deadline: float) -> Verdict:
        """Return the fastest of the untuned plan, as many of these as there is time for, and a mix of their kernels.

        Outputs are compared with those of `plain`, a plan of plain sums, which wins if no other keeps them.
        """
        if failure := self._failure:
            plans = [*plans, plain]
            for plan in self._distinct(plans):
                if isinstance(timing := self._time_alone(plan), ModelTiming):
                    self._untuned, self.untuned_seconds, self._failure = plan, median(timing.samples), None
                    return replace(self.confirm(plans, plain, deadline), has_untuned=False)
            raise DeviceError(
                f"no plan for the whole model runs on the GPU: {failure.message}",
                "the records hold every trial: tune for longer, or state lower limits, such as -max_num_threads=16",
            )
        choices = self._build(plans, deadline)
        self._reference = plain if any(deviation_allowed(choice) < inf for choice in choices) else self._untuned
        if len(choices) == 1 and (self._reference is self._untuned or self._now() > deadline):
            return self.unopposed
        last_round = self._round_seconds(4, _LEAST_RUNS) + self.kernel_seconds / 4
        first_round = self._round_seconds(len(choices) + 1, _LEAST_RUNS)
        if len(choices) > 1 and self._now() + first_round + last_round < deadline:
            timed, _ = self._contest(choices, deadline, len(choices) / (len(choices) + 3))
            leader, *others = (
                profile_of(self._partition, choice, timing.quiet_kernel_seconds) for choice, timing in timed
            )
            # Plans that follow the untuned one have the measurements.
            mixed = share_packings(mix(self._partition, leader, others), choices[1].costs)
            choices = [timed[0][0], replace(timed[0][0], selection=mixed)]
        timed, baseline = self._contest(choices, deadline, 1.0)
        (winner, timing), untuned = timed[0], median(baseline.samples)
        ratio = timing.quiet_seconds / baseline.quiet_seconds
        # A small lead is enough, since the kernels have won alone as well.
        if ratio > _LEAST_LEAD and any(kept is baseline for _, kept in timed):
            return Verdict(self._untuned, untuned, untuned, self._refused)
        return Verdict(winner, untuned, untuned * ratio, self._refused)

    def _contest(
        self, plans: Sequence[Choice], deadline: float, share: float
    ) -> tuple[list[tuple[Choice, ModelTiming]], ModelTiming]:
        """Return the plans that keep the reference's outputs, fastest first, and the untuned plan's timing."""
        choices, kept = self._distinct([self._reference, self._untuned, *plans]), []
        untuned = self._distinct([self._reference, self._untuned])[-1]
        self._assembler.program(choices)
        try:
            timings = self._time(choices, self._timing_seconds(len(choices), deadline, share))
        except DeviceError as error:
            if isinstance(error, DeviceLost | RunTimeout) or not self._on_gpu:
                raise
            self._note(f"a plan is dropped because it does not run as a whole: {error.message}")
            choices = [plan for plan in choices if plan is untuned or isinstance(self._time_alone(plan), ModelTiming)]
            timings = self._time(choices, self._timing_seconds(len(choices), deadline, share))
        for choice, timing in zip(choices, timings, strict=True):
            if timing.deviation > deviation_allowed(choice):
                self._refused = max(self._refused, timing.deviation)
            else:
                kept.append((choice, timing))
        baseline = next(timing for choice, timing in zip(choices, timings, strict=True) if choice is untuned)
        return sorted(kept, key=lambda pair: pair[1].quiet_seconds), baseline

    def _build(self, plans: Iterable[Choice], deadline: float) -> list[Choice]:
        choices = [self._untuned]
        fair = max(_FAIR_RUNS, min(_RUNS, int(_FAIR_SECONDS / self.untuned_seconds)))
        for plan in plans:
            rounds = self._round_seconds(len(choices) + 1, fair) + self._round_seconds(3, fair)
            spare = deadline - self._now() - rounds if len(choices) > 1 else inf
            if len(choices) == self._most_plans or spare < 0:
                break
            if self.kernel_seconds * self._assembler.unbuilt(plan) / self._kernel_count > spare:
                continue
            choices = self._distinct([*choices, plan])
            self._assembler.program(choices[-1:])
        return choices

    def _distinct(self, choices: Sequence[Choice]) -> list[Choice]:
        found: dict[Schedules, Choice] = {}
        for choice in choices:
            found.setdefault(schedules_of(self._partition, choice), choice)
        return list(found.values())

    def _round_seconds(self, plans: int, runs: int) -> float:
        return self.write_seconds + plans * (self._open_seconds + max(_LEAST_SECONDS, runs * self.untuned_seconds))

    def _timing_seconds(self, plans: int, deadline: float, share: float) -> float:
        left = share * (deadline - self._now()) - self.write_seconds - plans * self._open_seconds
        return max(plans * _LEAST_SECONDS, min(left, plans * max(_FAIR_SECONDS / 2, 2 * _RUNS * self.untuned_seconds)))

    def _time_alone(self, choice: Choice) -> ModelTiming | DeviceError:
        """Return a plan's timing, or the error if a GPU's driver refuses one of its kernels."""
        try:
            return self._time([choice], _LEAST_SECONDS)[0]
        except DeviceError as error:
            if isinstance(error, DeviceLost | RunTimeout) or not self._on_gpu:
                raise
            return error

    def _time(self, choices: Sequence[Choice], seconds: float) -> list[ModelTiming]:
        start, threads = self._now(), self._untuned.selection.target.threads
        if limit := self._session.run_limit:
            # Some drivers compile at a kernel's first launch.
            limit = (
                max(limit, _LIMIT_FACTOR * self.untuned_seconds) + self._on_gpu * _DRIVER_SECONDS * self._kernel_count
            )
        timings, self.write_seconds = time_plans(
            self._assembler, self._device, choices, threads, self._session.inputs, seconds, limit
        )
        timed = max(seconds, sum(sum(timing.samples) for timing in timings))
        self._open_seconds = max(0.0, self._now() - start - self.write_seconds - timed) / len(choices)
        if self._on_gpu:
            self._open_seconds = max(self._open_seconds, _DRIVER_SECONDS * self._kernel_count)
        return timings
