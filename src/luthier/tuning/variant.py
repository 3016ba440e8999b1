"""Tuning one target on one device: first trials, the untuned model, the search, and then whole plans."""

from collections.abc import Iterator
from contextlib import contextmanager

from luthier.compiler.lookup import Lookup, look_up
from luthier.compiler.pipeline import choose
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.deviation import cautious_plan
from luthier.compiler.select.packings import share_packings
from luthier.compiler.select.plans import schedules_of
from luthier.devices import Device
from luthier.errors import RunTimeout
from luthier.graph.fusion import Partition
from luthier.records import Machine, PlanRecord
from luthier.tuning.confirm.assembling import PooledAssembler
from luthier.tuning.confirm.confirmer import Confirmer, Verdict
from luthier.tuning.confirm.whole_runs import run_untuned
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.measure.runner import KernelRunner
from luthier.tuning.search.alternatives import runners_up
from luthier.tuning.search.batches import Batches
from luthier.tuning.search.model_search import Budget, Search
from luthier.tuning.session import Session

# The most that these steps take of a variant's time.
_OPENING_SHARE = 0.25  # with choosing the defaults
_CONFIRMING_SHARE = 0.13
_FINALISTS_SHARE = 0.07  # of what confirming leaves
_GRACE = 0.05  # the overrun that confirming is worth
_RETIMING_SECONDS, _GPU_RETIMING_SECONDS = 0.15, 5.0  # for a task's finalists, apart from their calls
_PLAIN_SLOWDOWN = 100


class VariantTuner:
    def __init__(self, defaults: Costs, device: Device, assembler: PooledAssembler, session: Session) -> None:
        self._partition, self._defaults, self._device = assembler.model, defaults, device
        self._assembler, self._session = assembler, session
        self._machine = Machine.of(defaults.target, device.identity_for(defaults.target))
        self.search: Search | None = None
        self.verdict: Verdict | None = None
        self.is_rushed = False  # there was no time to confirm a plan, so the untuned one ships
        self._overhead = 0.0

    def tune(self, builder: KernelBuilder, deadline: float, share: float, trials: float, other_variants: int) -> None:
        """Search and confirm in a share of the time to `deadline`, less what building the variants will need."""
        partition, defaults, session, device = self._partition, self._defaults, self._session, self._device
        options, target, start = session.options, defaults.target, session.now()
        identity = self._machine.device
        session.report("preparing", target.name)
        known = look_up(partition, target, session.earlier, identity, defaults)
        for note in known.skipped:
            session.note(note)
        untuned = choose(partition, defaults)
        confirmer = Confirmer(self._assembler, device, session, untuned)
        batches = Batches(partition, target, identity, KernelRunner(device, builder, target), session)
        self.search = search = Search(partition, defaults, known.costs, batches, session, options.only)
        choosing = session.now() - start
        if not known.planned:  # a new trial outdates a recorded plan, and the model may yet refuse its inputs
            with self._searching(search):
                search.open(Budget(session.now(), start + _OPENING_SHARE * share * (deadline - start), trials))

        # The search may use only what is left after the steps that follow it, and this shows how long they take.
        session.report("preparing", target.name)
        building = session.now()
        confirmer.build_untuned()
        run_untuned(confirmer.time_untuned, session)
        preparation = choosing + confirmer.kernel_seconds
        final_build = 1.2 * confirmer.write_seconds + 0.1 * preparation + other_variants * preparation
        window = share * max(0.0, deadline - final_build - start)
        searching, end = session.now(), start + window
        # Trials build each task's kernels again, and run its plain loops.
        first_looks = 2 * preparation + _PLAIN_SLOWDOWN * confirmer.untuned_seconds
        self._overhead = choosing + searching - building + first_looks + confirmer.least_seconds + final_build

        # A plan from the records must be confirmed again at any cost, or it would be lost.
        is_new = schedules_of(partition, known.choice) == schedules_of(partition, untuned)
        self.is_rushed = is_new and confirmer.runs and searching + confirmer.least_seconds > end + _GRACE * window
        confirming = max(confirmer.least_seconds, min(confirmer.most_seconds, _CONFIRMING_SHARE * window))
        finalists_end = end if self.is_rushed else end - confirming
        retiming = (_GPU_RETIMING_SECONDS if target.gpu else _RETIMING_SECONDS) * len(partition.tasks)
        finalists = min(
            _FINALISTS_SHARE * max(0.0, finalists_end - searching), retiming + 100 * confirmer.untuned_seconds
        )
        with self._searching(search):
            search.run(Budget(searching, finalists_end - finalists, trials))
            search.retime_finalists(finalists_end)

        if not session.runs_whole:
            return
        session.report("confirming", target.name, search.progress())
        try:
            self.verdict = confirmer.unopposed if self.is_rushed else self._confirm(confirmer, search, known, end)
        except RunTimeout as error:
            # Other rounding may keep a loop from ending.
            session.note(f"the untuned plan is kept, because with a tuned one {error.message}")
            self.verdict = confirmer.unopposed
        if self.verdict.refused:
            session.note(
                "a plan with Winograd, tensor cores or a user's template moved the outputs by "
                f"{self.verdict.refused:.1g} of their largest value, so a more precise one is used"
            )
        session.record([self._plan_record(self.verdict, batches.runner.peak())])

    @property
    def needed_seconds(self) -> float:
        """Roughly the time for another run to give a batch to each task that this one did not reach."""
        return self._overhead + (self.search.neglected_seconds if self.search else 0.0)

    @contextmanager
    def _searching(self, search: Search) -> Iterator[None]:
        session, start = self._session, self._session.now()
        try:
            session.report("searching", self._defaults.target.name, search.progress())
            yield
        finally:
            session.search_seconds += session.now() - start

    def _confirm(self, confirmer: Confirmer, search: Search, known: Lookup, end: float) -> Verdict:
        plain = search.plain_plan()
        if any(history.measured for history in search.histories.values()):
            plans = plans_to_confirm(self._partition, search, known, plain, self._session.has_real_inputs)
            return confirmer.confirm(plans, plain, end)
        # Any other plan would be a guess, and its lead the luck of a few runs. So one is tried only after a refusal.
        verdict = confirmer.confirm([known.choice], plain, end)
        may_retry = verdict.refused and verdict.has_untuned and self._session.now() + confirmer.least_seconds < end
        if may_retry and (cautious := cautious_plan(self._partition, known.choice, plain)):
            return confirmer.confirm([cautious, verdict.choice], plain, end)
        return verdict

    def _plan_record(self, verdict: Verdict, peak: tuple[float, float] | None) -> PlanRecord:
        schedules = schedules_of(self._partition, verdict.choice)
        return PlanRecord(
            self._partition.signature,
            self._machine,
            self._partition.winograd,
            schedules.groups,
            schedules.conversions,
            verdict.untuned_seconds,
            verdict.tuned_seconds,
            self._session.latest_date(),
            tuple((group.name, group.task.signature) for group in self._partition.all_groups),
            peak,
            tuple(
                dict.fromkeys(f"{name}={dim}" for given in self._partition.given for name, dim in given.dims.items())
            ),
        )


def plans_to_confirm(
    partition: Partition, search: Search, known: Lookup, plain: Choice, on_real_data: bool = False
) -> Iterator[Choice]:
    """Yield the most promising plans first. There may be time for only one, and memory for only two."""
    plans, name = search.plans, known.choice.name
    best = Choice(name, share_packings(plans.best, plans.costs), plans.costs)
    leaders = list(filter(None, (cautious_plan(partition, best, plain), best)))
    # A recorded plan is lost unless it is timed, so it gives way to one plan at most, and only after new trials.
    leaders.insert(min(search.trials, 1) if known.planned else len(leaders), known.choice)
    yield from leaders
    rivals = [runners_up(plans.best, search.histories, place, on_real_data) for place in range(2)]
    uniform = sorted(plans.uniform, key=lambda selection: selection.seconds)
    close = [selection for selection in uniform if selection.seconds < 1.15 * plans.best.seconds]
    for selection in (*close[:1], plans.other_blocks, rivals[0], *close[1:], rivals[1]):
        yield Choice(name, share_packings(selection, plans.costs), plans.costs)
