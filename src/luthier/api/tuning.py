"""`luthier.tune`: search on a device, then build what `compile` would from the records."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Unpack

from luthier.api.compiling import CompileResult, built
from luthier.errors import UsageError
from luthier.options.building import BuildOptions
from luthier.options.declaring import with_keywords
from luthier.options.paths import PathLike, refuse_overwriting
from luthier.options.tuning import DeviceOptions, TuneKeywords, TuneOptions
from luthier.target.parsing import stated_platform
from luthier.termination import tidy_termination
from luthier.tuning.progress import Observer

if TYPE_CHECKING:
    from onnx import ModelProto

    from luthier.devices import Access


@dataclass(frozen=True)
class TuneResult(CompileResult):
    records: Path  # the file that was appended to
    trials: int  # measured in this run
    failures: Mapping[str, int]  # by kind
    search_seconds: float  # choosing, building and measuring
    # Of the whole model. None if the run was interrupted first, or the model did not run.
    untuned_ms: float | None
    tuned_ms: float | None
    unmeasured: tuple[int, ...]  # the tasks that the budget did not reach
    interrupted: bool
    device: str  # its hardware, as the records name it. In a fleet, this and the latencies are the first device's
    emulated: bool  # so the times say nothing about real hardware
    # With 16-bit floats: the outputs' largest difference from float32, over their largest magnitude.
    float32_difference: float | None = None
    refused_error: float | None = None  # the largest for which a faster but less precise plan was dropped


@with_keywords(BuildOptions, TuneOptions, DeviceOptions)
def tune(model: PathLike | ModelProto, output: PathLike, **keywords: Unpack[TuneKeywords]) -> TuneResult:
    """Search for fast schedules, append them to the records, and build the library `output` and its header.

    The keywords are the flags of `luthier tune`. Calling it again resumes. Notes go to the logger "luthier" as well as
    into the result. On Ctrl-C the library is built from the best so far, and then KeyboardInterrupt is raised.
    If the device stays away, it is built likewise, and then a LuthierError says so.
    """
    started, options = monotonic(), BuildOptions.among(keywords, model, output)
    with Tuning(options, TuneOptions.among(keywords), DeviceOptions.among(keywords)) as tuning:
        return tuning.run_logged(started)


def access_of(keywords: Mapping[str, Any]) -> Access:
    """Return how to reach devices, from `cores` and the keywords of `DeviceOptions`."""
    from luthier.devices import Access

    where = DeviceOptions.among(keywords)
    return Access(keywords["cores"], where.tracker, where.credentials, where.priority, where.device_wait, where.gpu)


class Tuning:
    """One run, with its paths checked, its devices open and its model read."""

    def __init__(self, options: BuildOptions, search: TuneOptions, where: DeviceOptions) -> None:
        from luthier.api.building import checked_files, chooser_for, notes_on_prefix, partition_for
        from luthier.resolver.devices import extend_assignment, open_stations

        self._options, self._search, self._where = options, search, where
        access = access_of(vars(options) | vars(where))
        input_files = [where.input] if isinstance(where.input, Path) else []
        checked_files(options, stated_platform(options.targets, options.target_host), *input_files)
        self._records = options.records or (options.default_records,)
        refuse_overwriting(self._records[:1], (*options.sources, *input_files))
        with ExitStack() as stack:
            earlier = tuple(filter(os.path.exists, self._records))
            assigned = open_stations(replace(options, records=earlier), where.devices, access, stack)
            platform = assigned.targets[0].platform
            self._files = checked_files(options, platform, *input_files)
            partition = partition_for(options, platform)
            if unknown := [number for number in search.only or () if number not in range(len(partition.tasks))]:
                raise UsageError(
                    f"--only names task {unknown[0]}, and the model has {len(partition.tasks)} tasks",
                    "`luthier tasks` lists them, numbered from 0",
                )
            assigned = extend_assignment(assigned, partition, options.precision)
            self._chooser = chooser_for(options, partition, assigned.targets)
            self.stations, self.targets = assigned.stations, assigned.targets
            self._notes = (*notes_on_prefix(options), *assigned.notes)
            self._devices = stack.pop_all()

    def __enter__(self) -> Tuning:
        return self

    def __exit__(self, *exception: object) -> None:
        self._devices.close()

    @tidy_termination()
    def run(self, observer: Observer, started: float, command: str | None = None) -> TuneResult:
        """Tune and build. The budget counts from `started` on `time.monotonic`. `command` replaces the resuming one."""
        from luthier.api.inputs import graph_inputs
        from luthier.tuning.budget import for_stations
        from luthier.tuning.model import ModelTuner
        from luthier.tuning.session import Session

        inputs = graph_inputs(self._chooser.partition.graphs, self._where.input)
        session = Session(for_stations(self._search, *self.stations), self._records, observer, started, *inputs)
        for note in self._notes:
            session.note(note)
        tuner = ModelTuner(self._chooser, self.stations, session)
        variants = tuner.run(self._options, lambda budget: command or self._command(budget))
        verdict, first = tuner.verdict, self.stations[0]
        return TuneResult(
            **vars(built(self._chooser.partition, variants, self._files, monotonic() - started, tuple(session.notes))),
            records=self._records[0],
            trials=session.trials,
            failures=dict(session.failures),
            search_seconds=session.search_seconds,
            untuned_ms=1e3 * verdict.untuned_seconds if verdict and verdict.has_untuned else None,
            tuned_ms=1e3 * verdict.tuned_seconds if verdict else None,
            unmeasured=tuner.unmeasured,
            interrupted=tuner.interrupted,
            device=first.device.identity_for(first.targets[0]),
            emulated=first.device.hardware.emulated,
            float32_difference=max(tuner.differences, default=None),
            refused_error=(verdict.refused or None) if verdict else None,
        )

    def run_logged(self, started: float) -> TuneResult:
        """Run for a Python program: notes go to the logger, and Ctrl-C is raised again once the library is built."""
        result = self.run(Observer(), started)
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    def _command(self, budget: Mapping[str, object]) -> str:
        return self._options.tune_command({**self._search.flags(), **budget, **self._where.flags()})
