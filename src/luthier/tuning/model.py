"""Tunes a model: search on each device, compare across the fleet, and build what `compile` would."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from math import ceil, inf, isfinite

from luthier.compiler.pipeline import build_library, choose
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.recorded import plain_costs
from luthier.compiler.variants import Chooser, Variants, Wanted
from luthier.devices import Device, ModelTiming
from luthier.errors import DeviceError, DeviceLost, RunTimeout
from luthier.fleet.tuner import FleetTuner, comparing_share
from luthier.options.building import BuildOptions
from luthier.records import Machine, read_records
from luthier.resolver.devices import Station
from luthier.resolver.variants import resolve_variants
from luthier.target.extensions import in_float32, with_extensions
from luthier.tuning.budget import claims_of, weights_of
from luthier.tuning.confirm.assembling import PooledAssembler
from luthier.tuning.confirm.confirmer import Verdict
from luthier.tuning.confirm.plan_timing import most_plans_at_once, time_plans
from luthier.tuning.confirm.whole_runs import run_limit
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.session import Session
from luthier.tuning.variant import VariantTuner

_BUDGET_MARGIN = 2


class ModelTuner:
    def __init__(self, chooser: Chooser, stations: Sequence[Station], session: Session) -> None:
        self._chooser, self._partition, self._stations, self._session = chooser, chooser.partition, stations, session
        self._attached = {station.machine: station.device for station in stations if station.machine}
        self._claims = [claim for station in stations for claim in claims_of(station)]
        self._weights = [weight for station in stations for weight in weights_of(station)]
        self._tuners: list[VariantTuner] = []
        self.differences: list[float] = []  # from float32, of each variant with 16-bit floats
        self.interrupted = False

    @property
    def verdict(self) -> Verdict | None:
        """The first variant's verdict, if the run got so far."""
        return self._tuners[0].verdict if self._tuners else None

    @property
    def unmeasured(self) -> tuple[int, ...]:
        """The numbers of the tasks that the budget did not reach."""
        return tuple(sorted({number for tuner in self._tuners if tuner.search for number in tuner.search.unmeasured}))

    def run(self, options: BuildOptions, command: Callable[[Mapping[str, object]], str]) -> Variants:
        """Tune on one device after another, write the library that the records then give, and return its variants.

        `command` returns the command that resumes the run, with the given flags replaced.
        Ctrl-C ends the search, and the library is built from the records so far.
        A device that stays away ends it too: the library is built likewise, and then DeviceLost is raised.
        """
        session, lost = self._session, None
        session.listen_to(*(station.device for station in self._stations))
        session.run_limit = run_limit(self._partition, session)
        _note_unmeasured_variants(self._chooser.wanted, self._stations, session)
        for station in self._stations:
            self._chooser.gpus |= {own: station.device.identity_for(own) for own in station.targets if own.gpu}
        with closing(KernelBuilder(session.options.build_timeout)) as builder:
            self._assembler = assembler = PooledAssembler(self._partition, builder)
            startup = session.now() - session.started
            try:
                self._tune_variants(builder)
                self._compare_fleet()
            except KeyboardInterrupt:
                self.interrupted = True
            except DeviceLost as error:
                lost = error

            session.place = ""
            session.report("building", self._chooser.wanted.targets[0].name)
            variants = resolve_variants(self._chooser, read_records(session.paths), self._stations[0].device.identity)
            output = options.library
            notes = build_library(assembler, variants.choices, output, options.prefix, options.weights, variants.fleet)
        if lost:
            raise DeviceLost(
                f"{lost.message}\n{output} is built from the best schedules so far, "
                f"and {session.paths[0]} has every trial",
                f"{lost.hint or 'check the device'}; then resume with: {command({})}",
            )
        resume = command(self._needed_budget(startup))
        for note in (*variants.skipped, *variants.notes, *notes, *self._shortfall_notes(resume), *variants.untuned):
            session.note(note)
        return variants

    def _tune_variants(self, builder: KernelBuilder) -> None:
        """Tune each target in turn. They share the budget in the proportions of their default budgets."""
        session, claims, weights = self._session, self._claims, self._weights
        turns = [(station, target) for station in self._stations for target in station.targets]
        reserve = comparing_share(self._chooser, session.earlier, self._attached)
        deadline = session.deadline - reserve * session.seconds
        # Targets that no device measures are first built at the end, so time is kept back for them.
        measured = {target for _, target in turns}
        others = 0 if reserve else sum(target not in measured for target in self._chooser.wanted.targets)
        for number, (station, target) in enumerate(turns):
            if number and station is not turns[number - 1][0]:
                session.earlier = read_records(session.paths)  # so that one device's findings seed the next search
            self._enter(station.device)
            share, limit = claims[number] / sum(claims[number:]), session.options.trials
            trials = inf if limit is None else ceil((limit - session.trials) * weights[number] / sum(weights[number:]))
            tuner = VariantTuner(self._chooser.defaults(target), station.device, self._assembler, session)
            self._tuners.append(tuner)
            # The float32 plan that a half one is compared with takes as long to build as another variant.
            tuner.tune(builder, deadline, share, trials, others + 2 * bool(target.half))
            if target.half and tuner.verdict:
                self._compare_with_float32(station.device, tuner.verdict.choice)

    def _compare_with_float32(self, device: Device, choice: Choice) -> None:
        """Measure the largest difference in any floating output, over that output's largest magnitude."""
        session, name, target = self._session, choice.selection.target.name, in_float32(choice.selection.target)
        reference = choose(self._partition, plain_costs(self._partition, Costs(target), {}))
        try:
            difference = self._time(device, [reference, choice], target.threads, 0.0)[1].deviation
        except DeviceLost:
            raise
        except DeviceError as error:
            session.note(f"{name} cannot be compared with float32, which does not run: {error.message}")
            return
        if isfinite(difference):
            self.differences.append(difference)
        else:
            session.note(f"{name} gives infinities, NaNs or other values where float32 does not: leave --precision out")

    def _compare_fleet(self) -> None:
        session, chooser = self._session, self._chooser
        if not (session.runs_whole and comparing_share(chooser, session.earlier, self._attached)):
            return

        def timer(member: Machine, choices: Sequence[Choice], seconds: float) -> Sequence[ModelTiming]:
            self._enter(self._attached[member])
            session.report("comparing", chooser.level(member.features, member.threads).name)
            return self._time(self._attached[member], choices, member.threads, seconds)

        records = read_records(session.paths)
        # Building the library's kernels now leaves little for after the deadline.
        most = most_plans_at_once(self._assembler.program(resolve_variants(chooser, records, None).choices))
        slowest = max(tuner.verdict.untuned_seconds for tuner in self._tuners if tuner.verdict)
        tuner = FleetTuner(chooser, records, list(self._attached), timer, most, slowest)
        try:
            for comparison in tuner.compare(lambda: session.deadline - session.now(), session.latest_date):
                session.record([comparison])
        except RunTimeout as error:
            session.note(f"the fleet's plans cannot be compared: {error.message}")

    def _time(self, device: Device, choices: Sequence[Choice], threads: int, seconds: float) -> list[ModelTiming]:
        limit = self._session.run_limit and self._session.seconds
        return time_plans(self._assembler, device, choices, threads, self._session.inputs, seconds, limit)[0]

    def _enter(self, device: Device) -> None:
        self._session.place = f" on {device.link.name}" if len(self._stations) > 1 else ""

    def _needed_budget(self, startup: float) -> dict[str, object]:
        """Return the --time and --trials that another run needs to reach every task, where this run's are too small."""
        session, seconds, trials = self._session, 0.0, 0
        for tuner, claim, weight in zip(self._tuners, self._claims, self._weights, strict=False):
            seconds = max(seconds, _BUDGET_MARGIN * (startup + tuner.needed_seconds * sum(self._claims) / claim))
            unmeasured = len(tuner.search.unmeasured) if tuner.search else 0
            trials = max(trials, ceil(unmeasured * sum(self._weights) / weight) + len(self._weights) - 1)
        flags: dict[str, object] = {"--time": f"{ceil(seconds / 60)}m"} if seconds > session.seconds else {}
        limit = session.options.trials
        return flags | ({"--trials": trials} if limit is not None and trials > limit else {})

    def _shortfall_notes(self, resume: str) -> Iterator[str]:
        if self._session.trials and any(tuner.is_rushed for tuner in self._tuners):
            yield f"there was no time to compare whole models, so the untuned plan is kept\nto resume: {resume}"
        elif count := len(self.unmeasured):
            yield f"tuning ended with {count} task{'s' * (count > 1)} unmeasured\nto resume: {resume}"
        elif not (self._session.trials or self._session.options.trials == 0 or self.interrupted) and any(
            tuner.search and tuner.search.neglected_seconds for tuner in self._tuners
        ):
            yield f"the time ran out before the first trial\nto resume: {resume}"


def _note_unmeasured_variants(wanted: Wanted, stations: Sequence[Station], session: Session) -> None:
    measured = {target.tags for station in stations for target in station.targets}
    tunes_only_gpus = not any(station.machine for station in stations)
    subject = "the device cannot" if len(stations) == 1 else "no device can"
    for target in (target for target in wanted.targets if target.tags not in measured):
        if tunes_only_gpus and not target.gpu and any(station.device.can_run(target) for station in stations):
            level = with_extensions(target, set()).name
            session.note(f"{target.name} is built without measuring, as a fallback; add --target {level} to tune it")
        elif wanted.are_named:
            session.note(f"{subject} run {target.name}, so that variant is built without measuring")
