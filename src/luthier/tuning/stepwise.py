"""Tuning step by step, in the shape of an AutoTVM script: extract the tasks, tune them, and then `compile`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from onnx import ModelProto

from luthier.compiler.lookup import look_up
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.narrow import extend_targets, uses_for
from luthier.devices import Access, Device, open_device
from luthier.errors import UsageError
from luthier.graph.fusion import Partition
from luthier.options.building import BuildOptions, Shapes
from luthier.options.dims import Dims
from luthier.options.paths import PathLike, records_paths
from luthier.options.tuning import TuneOptions
from luthier.records import Trial
from luthier.records.ranking import typical
from luthier.resolver.devices import Station, fitted_targets
from luthier.schedules.catalogue import is_tunable
from luthier.target import parse_target, stated_threads
from luthier.target.extensions import check_precision, extended, multiplies_signed_bytes, require_precision
from luthier.target.parsing import stated_platform
from luthier.termination import tidy_termination
from luthier.tuning.budget import for_stations
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.measure.runner import KernelRunner
from luthier.tuning.progress import Observer
from luthier.tuning.search.batches import Batches
from luthier.tuning.search.model_search import Budget, Search
from luthier.tuning.session import Session

_FINALISTS_SHARE = 0.08
_UNLIMITED_SECONDS = 1e9


@dataclass(frozen=True, eq=False)
class _ModelSource:
    read: Callable[[bool], Partition]  # the model, with signed activations or not
    defaults: Costs
    precision: str
    names_target: bool  # or else it is the device's, and so are the threads unless they were named
    threads: int | None
    platform: str | None  # None leaves it to the device

    def partition(self, platform: str) -> Partition:
        return self.read(multiplies_signed_bytes(platform))

    def on(self, device: Device) -> Costs:
        """Return the default costs for the variant that the device would pick."""
        if self.defaults.target.gpu:
            target = device.gpu_target(self.defaults.target)
        else:
            (target,) = fitted_targets([self.defaults.target] if self.names_target else [], device, self.threads)
        uses = uses_for(self.partition(target.platform), self.precision)
        target = next(filter(device.can_run, extended(target, uses)), target)
        require_precision(self.precision, [target], f"device {device.link.name!r} with {target.name}")
        return self.defaults if target == self.defaults.target else Costs(target)


@dataclass(frozen=True)
class TuningTask:
    number: int  # as `luthier tasks` lists it
    summary: str
    count: int  # how often it occurs in the model
    flops: int
    _source: _ModelSource = field(repr=False)

    def __str__(self) -> str:
        return self.summary


@dataclass(frozen=True)
class TrialResult:
    task: TuningTask
    space: str
    choices: Mapping[str, int | str | bool]
    seconds: float | None  # None if it failed
    failure: str | None
    message: str


@dataclass(frozen=True)
class TasksResult:
    records: Path
    trials: int
    failures: Mapping[str, int]  # by kind
    seconds: float
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Builder:
    """How candidates are built. `timeout` is in seconds, for each."""

    timeout: float | None = None

    def __post_init__(self) -> None:
        TuneOptions(build_timeout=self.timeout)


@dataclass(frozen=True)
class Runner:
    """Where and how candidates are timed. What is left out, the runner chooses for each task."""

    device: str = "local"
    _: KW_ONLY
    timeout: float | None = None
    number: int | None = None
    repeat: int | None = None
    min_repeat_ms: float | None = None
    cache: Literal["auto", "warm", "flush"] = "auto"
    cores: Literal["fast", "all", "slow"] | None = None
    tracker: str | None = None
    credentials: PathLike | None = None
    priority: int | None = None
    device_wait: float | None = None
    gpu: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise UsageError(f"the runner's device is {self.device!r}", 'give a name, such as "local"')
        TuneOptions.among(vars(self))
        self._access()

    def _access(self) -> Access:
        return Access(self.cores, self.tracker, self.credentials, self.priority, self.device_wait, self.gpu)


def extract_tasks(
    model: PathLike | ModelProto,
    target: str | None = None,
    *,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    consts: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | str | None = None,
    threads: int | None = None,
    no_winograd: bool = False,
    target_host: str | None = None,
    precision: Literal["f32", "bf16", "f16"] = "f32",
) -> list[TuningTask]:
    """Return the model's tunable tasks for this target, each once. The runner's device gives what is left out."""
    defaults = Costs(parse_target(target, threads, host=target_host))
    threads = stated_threads([target]) if threads is None and target else threads
    platform = stated_platform([target] if target else [], target_host)
    if isinstance(model, str | os.PathLike):
        model = os.path.expanduser(model)
    given = BuildOptions.among({"shapes": shapes, "dims": dims, "state": state}, model)
    read = cache(
        lambda signed: read_model(
            model, given.shapes, consts, signed, not no_winograd, dims=given.dims, state=given.state
        )
    )
    source = _ModelSource(read, defaults, check_precision(precision), target is not None, threads, platform)
    partition = source.partition(defaults.target.platform)
    if target is not None:
        extend_targets(partition, [defaults.target], source.precision)  # refuses a precision that it lacks
    return [
        TuningTask(number, task.summary, count, task.flops, source)
        for number, (task, count) in enumerate(partition.tasks.items())
        if is_tunable(task)
    ]


def tune_tasks(
    tasks: TuningTask | Iterable[TuningTask],
    *,
    records: PathLike | Iterable[PathLike],
    tuner: str = "xgb",
    trials: int | None = None,
    time: float | None = None,
    early_stopping: int | None = None,
    seed: int = 0,
    builder: Builder | None = None,
    runner: Runner | None = None,
    callbacks: Iterable[Callable[[TrialResult], object]] = (),
) -> TasksResult:
    """Measure candidates, append them to the first of `records`, and pass each to the callbacks.

    `trials` and `time` (seconds) are budgets for all the tasks together. With neither, it takes two minutes on
    this machine, and ten on a GPU or another device.
    """
    started, runner = monotonic(), runner or Runner()
    by_source = _by_source(tasks)
    seconds = _UNLIMITED_SECONDS if time is None and trials is not None else time
    options = replace(TuneOptions.among(vars(runner)), time=seconds, trials=trials, tuner=tuner, seed=seed)
    options = replace(options, early_stopping=early_stopping, build_timeout=(builder or Builder()).timeout)
    paths = records_paths(records)
    observer = _CallbackObserver([callbacks] if callable(callbacks) else list(callbacks))
    first = next(iter(by_source), None)
    platform = first.platform if first else None
    with (
        tidy_termination(),
        open_device(runner.device, runner._access(), platform, first.threads if first else None) as device,
        closing(KernelBuilder(options.build_timeout)) as pool,
    ):
        defaults = {source: source.on(device) for source in by_source}
        station = Station(device, [costs.target for costs in defaults.values()][:1] or [device.target()])
        session = Session(for_stations(options, station), paths, observer, started)
        session.listen_to(device)
        for done, (source, chosen) in enumerate(by_source.items()):
            partition = source.partition(defaults[source].target.platform)
            signatures = [task.signature for task in partition.tasks]
            if len(signatures) != len(source.partition(source.defaults.target.platform).tasks):
                raise UsageError(
                    f"this quantised model has other tasks on {defaults[source].target.platform} than were extracted",
                    "give extract_tasks the device's target, or target_host for a GPU",
                )
            observer.tasks = {signatures[task.number]: task for task in chosen}
            _search(partition, defaults[source], chosen, device, pool, session, len(by_source) - done)
    return TasksResult(paths[0], session.trials, dict(session.failures), monotonic() - started, tuple(session.notes))


def _by_source(tasks: TuningTask | Iterable[TuningTask]) -> dict[_ModelSource, list[TuningTask]]:
    found: dict[_ModelSource, list[TuningTask]] = {}
    for task in tasks if isinstance(tasks, Iterable) else [tasks]:
        if not isinstance(task, TuningTask):
            raise UsageError(f"{task!r:.80} is not a task", "pass what luthier.extract_tasks returns, or a part of it")
        found.setdefault(task._source, []).append(task)
    return found


def _search(
    partition: Partition,
    defaults: Costs,
    tasks: Sequence[TuningTask],
    device: Device,
    pool: KernelBuilder,
    session: Session,
    shares: int,
) -> None:
    """Tune one model's tasks, in one of `shares` even parts of what is left of the budget."""
    target, identity = defaults.target, device.identity_for(defaults.target)
    known = look_up(partition, target, session.earlier, identity, defaults)
    for note in known.skipped:
        session.note(note)
    batches = Batches(partition, target, identity, KernelRunner(device, pool, target), session)
    numbers = {task.number for task in tasks}
    only = None if len(numbers) == len(known.statuses) else numbers
    search = Search(partition, defaults, known.costs, batches, session, only)
    start, limit = session.now(), session.options.trials
    window = max(0.0, session.deadline - start) / shares
    trials = inf if limit is None else -(-(limit - session.trials) // shares)
    search.run(Budget(start, start + (1 - _FINALISTS_SHARE) * window, trials))
    search.retime_finalists(start + window)


class _CallbackObserver(Observer):
    def __init__(self, callbacks: Sequence[Callable[[TrialResult], object]]) -> None:
        if not all(map(callable, callbacks)):
            raise UsageError("a callback is not a function", "give functions that take one argument, the trial")
        self._callbacks = callbacks
        self.tasks: Mapping[str, TuningTask] = {}  # by signature

    def trial(self, trial: Trial) -> None:
        seconds, setting = typical(trial.samples) if trial.samples else None, trial.setting
        result = TrialResult(
            self.tasks[trial.task], setting.space, dict(setting.choices), seconds, trial.failure, trial.message
        )
        for callback in self._callbacks:
            callback(result)
