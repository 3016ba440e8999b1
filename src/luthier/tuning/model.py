"""Tuning a model, top to bottom: search, confirm on the whole model, and build what `compile` would."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from math import inf
from pathlib import Path

from luthier.compiler.assembly import Choice
from luthier.compiler.costs import Costs
from luthier.compiler.lookup import TUNE_COMMAND, look_up
from luthier.compiler.plans import conversion_settings, group_settings
from luthier.compiler.selection import select
from luthier.devices import Device
from luthier.errors import DeviceError, DeviceLost, UsageError
from luthier.graph.fusion import Partition
from luthier.records import Machine, Plan, read_records
from luthier.records.entries import now
from luthier.target import Target
from luthier.toolchain import check_output_path, write_library
from luthier.tuning.assembling import PooledAssembler
from luthier.tuning.batches import Batches
from luthier.tuning.builder import Builder
from luthier.tuning.confirming import Confirmer, Verdict
from luthier.tuning.mixing import runners_up
from luthier.tuning.options import DEFAULT_SECONDS_ELSEWHERE, TuneOptions
from luthier.tuning.progress import Observer, TuneOutcome
from luthier.tuning.runner import Runner
from luthier.tuning.search import Budget, Search
from luthier.tuning.session import Session

# The most that these steps take of a variant's time.
_CONFIRMING_SHARE = 0.13
_FINALISTS_SHARE = 0.05


def tune_model(
    partition: Partition,
    targets: Sequence[Target],
    device: Device,
    output: Path,
    records: Sequence[Path],
    options: TuneOptions,
    observer: Observer | None = None,
    *,
    prefix: str | None = None,
    command: str = TUNE_COMMAND,
    started: float | None = None,
) -> TuneOutcome:
    """Tunes the targets that the device can run, and writes a library with a variant for every target.

    Trials are appended to the first of `records`, which is created if need be; the others must exist. `command` is
    what notes tell the user to run to resume. The time budget counts from `started`, a reading of `time.monotonic`.
    Ctrl-C ends the search: the library is built from the records so far, and the outcome says `interrupted`.
    A device that stays away ends it too: the library is built likewise, and then DeviceLost is raised.
    The caller closes the device.
    """
    started = time.monotonic() if started is None else started
    _check_request(partition, output, records, options, prefix)
    runnable = runnable_targets(targets, device)
    session = Session.open(for_device(options, device), records, observer or Observer(), started)
    session.listen_to(device)
    for target in targets:
        if target not in runnable:
            session.note(f"the device cannot run {target.name}, so that variant is built without measuring")
    defaults = {target: Costs(target, options.allow_winograd) for target in targets}
    interrupted, lost = False, None
    with closing(Builder(options.build_timeout)) as builder:
        assembler = PooledAssembler(partition, builder)
        variants = [_Variant(partition, defaults[target], device, assembler, session) for target in runnable]
        try:
            for number, variant in enumerate(variants):
                variant.tune(builder, len(variants) - number, len(targets) - len(runnable))
        except KeyboardInterrupt:
            interrupted = True
        except DeviceLost as error:
            lost = error

        session.report("building", targets[0].name)
        final = read_records(records)
        lookups = [
            look_up(partition, target, final, options.allow_winograd, device.identity, command, defaults[target])
            for target in targets
        ]
        program = assembler.program([lookup.choice for lookup in lookups])
    write_library(program, output, prefix)
    if lost:
        raise DeviceLost(
            f"{lost.message}\n{output} is built from the best schedules so far, and {records[0]} has every trial",
            f"{lost.hint or 'check the device'}; then resume with: {command}",
        )

    unmeasured = sorted({number for variant in variants if variant.search for number in variant.search.unmeasured})
    for lookup in lookups:
        for note in lookup.skipped:
            session.note(note)
    if unmeasured:
        count = "1 task" if len(unmeasured) == 1 else f"{len(unmeasured)} tasks"
        session.note(f"tuning ended with {count} unmeasured\nto resume: {command}")
    verdict = variants[0].verdict
    return TuneOutcome(
        tuple(lookups),
        session.trials,
        dict(session.failures),
        time.monotonic() - started,
        session.search_seconds,
        1e3 * verdict.untuned_seconds if verdict else None,
        1e3 * verdict.tuned_seconds if verdict else None,
        tuple(unmeasured),
        interrupted,
        tuple(session.notes),
    )


class _Variant:
    """The tuning of one target."""

    def __init__(
        self, partition: Partition, defaults: Costs, device: Device, assembler: PooledAssembler, session: Session
    ) -> None:
        self._partition, self._defaults, self._device = partition, defaults, device
        self._assembler, self._session = assembler, session
        self._machine = Machine.of(defaults.target, device.identity)
        self.search: Search | None = None
        self.verdict: Verdict | None = None

    def tune(self, builder: Builder, variants_left: int, unmeasured_variants: int) -> None:
        """Takes an even share of the time and the trials that are left."""
        partition, defaults, session, device = self._partition, self._defaults, self._session, self._device
        options, target, start = session.options, defaults.target, session.now()
        session.report("preparing", target.name)
        known = look_up(partition, target, session.earlier, options.allow_winograd, device.identity, defaults=defaults)
        for note in known.skipped:
            session.note(note)
        untuned = Choice(target.name, select(partition, defaults), defaults)
        confirmer = Confirmer(partition, self._assembler, device, session, untuned)
        preparation = session.now() - start
        confirmer.time_untuned()

        final_build = 1.2 * confirmer.write_seconds + 0.1 * preparation + unmeasured_variants * preparation
        window = max(0.0, session.deadline - final_build - start) / variants_left
        confirming = max(confirmer.least_seconds, min(confirmer.most_seconds, _CONFIRMING_SHARE * window))
        finalists_end = start + window - confirming
        trials = inf if options.trials is None else -(-(options.trials - session.trials) // variants_left)

        batches = Batches.of(partition, target, device.identity, Runner(device, builder, target), session)
        searching = session.now()
        try:
            self.search = search = Search(partition, defaults, known.costs, batches, session, options.only)
            session.report("searching", target.name, search.progress())
            finalists = min(_FINALISTS_SHARE * window, 0.15 * len(partition.tasks) + 100 * confirmer.untuned_seconds)
            search.run(Budget(searching, finalists_end - finalists, trials))
            search.retime_finalists(finalists_end)
        finally:
            session.search_seconds += session.now() - searching

        session.report("confirming", target.name, search.progress())
        self.verdict = confirmer.confirm(self._plans(search, known.choice), search.cautious_plan, start + window)
        if self.verdict.refused:
            session.note(
                f"a plan that saves multiplications moved the outputs by {self.verdict.refused:.1g} of their largest "
                "value, so a more precise one is used. With --no-winograd, tuning spends no time on such kernels"
            )
        session.record([self._plan_record(self.verdict, batches.runner.peak())])

    def _plans(self, search: Search, previous: Choice) -> Iterator[Choice]:
        """The most promising first. The plan that the records gave before this run makes sure that none is lost."""
        plans = search.plans
        rivals = [runners_up(plans.best, search.histories, place) for place in range(2)]
        uniform = sorted(plans.uniform, key=lambda each: each.seconds)
        close = [each for each in uniform if each.seconds < 1.15 * plans.best.seconds]
        yield Choice(previous.name, plans.best, plans.costs)
        yield previous
        for selection in (*close[:1], plans.other_blocks, rivals[0], *close[1:], rivals[1]):
            yield Choice(previous.name, selection, plans.costs)

    def _plan_record(self, verdict: Verdict, peak: tuple[float, float]) -> Plan:
        # Later than every record, even those from a machine whose clock is ahead.
        latest = max((entry.date for entry in self._session.earlier.entries), default=now())
        return Plan(
            self._partition.signature,
            self._machine,
            self._defaults.allow_winograd,
            group_settings(self._partition, verdict.choice),
            conversion_settings(self._partition, verdict.choice),
            verdict.untuned_seconds,
            verdict.tuned_seconds,
            max(now(), latest + timedelta(microseconds=1)),
            tuple((group.name, group.task.signature) for group in self._partition.all_groups),
            peak,
        )


def _check_request(
    partition: Partition, output: Path, records: Sequence[Path], options: TuneOptions, prefix: str | None
) -> None:
    """Whatever would spoil the end of a long run is refused at its start."""
    check_output_path(output, prefix)
    if records and records[0].resolve() in (output.resolve(), output.with_suffix(".h").resolve()):
        raise UsageError(f"the library would replace the records {records[0]}", "give --records another name")
    for number in options.only or ():
        if number not in range(len(partition.tasks)):
            raise UsageError(
                f"--only names task {number}, and the model has {len(partition.tasks)} tasks",
                "`luthier tasks` lists them, numbered from 0",
            )


def for_device(options: TuneOptions, device: Device) -> TuneOptions:
    return options if options.time or device.link.is_local else replace(options, time=DEFAULT_SECONDS_ELSEWHERE)


def runnable_targets(targets: Sequence[Target], device: Device) -> list[Target]:
    runnable = [target for target in targets if device.can_run(target)]
    if not runnable:
        missing = ", ".join(sorted(targets[-1].features - device.features))
        own = device.hardware.target.platform
        cause = f"it lacks {missing}" if own == targets[-1].platform else f"it runs {own}"
        raise DeviceError(
            f"the device cannot run {targets[-1].name}: {cause}",
            "tune on a device that can, leave --target out, or use `luthier compile`, which measures nothing",
        )
    return runnable
