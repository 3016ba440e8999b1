"""Summarising, distilling and combining record files."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from luthier.errors import UsageError
from luthier.records.encoding import encode
from luthier.records.entries import Comparison, Entry, Machine, PlanRecord, Setting, Trial
from luthier.records.ranking import BARRING_FAILURES, Score, rank
from luthier.records.signatures import known_task
from luthier.records.storage import Records, append_records, read_records, replace_records
from luthier.target import level_name

Paths = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class TaskSummary:
    summary: str
    platform: str
    target: str  # the instruction set's name, or else the platform
    threads: int
    device: str
    cache: str
    trials: int
    failures: int
    best_seconds: float | None
    gflops: float | None
    space: str | None
    choices: Mapping[str, int | str | bool]


@dataclass(frozen=True)
class Summary:
    trials: int
    conversions: int
    plans: int
    hints: int
    failures: Mapping[str, int]  # by kind
    tasks: tuple[TaskSummary, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Written:
    read: int
    written: int
    notes: tuple[str, ...]


def summarise(paths: Paths) -> Summary:
    records = read_records(paths)
    first_times = [trial for trials in records.trials.values() for trial in trials if not trial.retimed]
    kinds = Counter(trial.kind for trial in first_times)
    return Summary(
        kinds["trial"],
        kinds["conversion"],
        len(records.plans),
        len(records.hints),
        dict(Counter(trial.failure for trial in first_times if trial.failure and trial.kind == "trial")),
        tuple(_summarise(series) for series in _series(records) if series[0].kind == "trial"),
        records.notes,
    )


def write_best(paths: Paths, output: str | os.PathLike[str]) -> Written:
    """Write what `compile` needs to make the same choices. It replaces only a file that it could have written."""
    records = read_records(paths)
    if Path(output).exists():
        present = read_records([output])
        trials = chain.from_iterable(present.trials.values())
        if present.hints or any(trial.samples and not trial.error for trial in trials):
            raise UsageError(f"{output} holds records that would be lost", "give the output another name, or remove it")
    wholes: list[PlanRecord | Comparison] = [*records.plans, *records.comparisons]
    wholes.sort(key=lambda entry: entry.date)
    latest = {(type(entry), entry.model, entry.machine, entry.winograd): entry for entry in wholes}
    kept: list[Entry] = [*(trial for series in _series(records) for trial in _distil(series)), *latest.values()]
    replace_records(output, kept)
    return Written(len(records.entries), len(kept), records.notes)


def merge(paths: Paths, output: str | os.PathLike[str]) -> Written:
    """Append to the output each record that it lacks."""
    records = read_records(paths)
    present = set(read_records([output]).entries if Path(output).exists() else ())
    new = [entry for entry in dict.fromkeys(records.entries) if entry not in present]
    append_records(output, new)
    return Written(len(records.entries), len(new), records.notes)


def _series(records: Records) -> Iterable[list[Trial]]:
    """Return the trials in groups whose times can be compared."""
    found: dict[tuple[str, Machine, str], list[Trial]] = {}
    for signature, trials in records.trials.items():
        for trial in trials:
            found.setdefault((signature, trial.machine, trial.cache), []).append(trial)
    return found.values()


def _ranked(series: Sequence[Trial]) -> dict[Setting, Score]:
    """Return the schedules' scores, in the order in which look-up prefers them."""
    defaults, scores = {trial.setting for trial in series if trial.default}, rank(series).items()
    return dict(sorted(scores, key=lambda item: item[1].trusted_seconds(item[0] in defaults)))


def _summarise(series: Sequence[Trial]) -> TaskSummary:
    first, best = series[0], next(iter(_ranked(series).items()), None)
    task = known_task(first.task)
    summary, flops = (task.summary, task.flops) if task else ("a task that this version does not know", 0)
    return TaskSummary(
        summary,
        first.machine.platform,
        level_name(first.machine.platform, first.machine.features),
        first.machine.threads,
        first.machine.device,
        first.cache,
        sum(not trial.retimed for trial in series),
        sum(not trial.retimed and trial.failure is not None for trial in series),
        best[1].seconds if best else None,
        flops / best[1].seconds / 1e9 if best and flops else None,
        best[0].space if best else None,
        dict(best[0].choices) if best else {},
    )


def _distil(series: Sequence[Trial]) -> Iterator[Trial]:
    """Yield each winner's time with the drift taken out, and the schedules that must never be used."""
    winners: dict[tuple[object, ...], tuple[Setting, Score]] = {}
    for setting, score in _ranked(series).items():
        layouts = [choice for choice in setting.choices if choice[0].endswith("layout")]
        winners.setdefault((setting.space, setting.version, *layouts), (setting, score))
    defaults = {trial.setting for trial in series if trial.default}
    # With the last date, since that tells whether a plan still stands.
    last = max(series, key=lambda trial: (trial.date, trial.batch))
    batch = hashlib.sha256("".join(sorted(map(encode, series))).encode()).hexdigest()[:12]
    blank = Trial(last.kind, last.task, last.machine, last.setting, last.cache, batch, last.date, units=last.units)
    for setting, score in winners.values():
        yield replace(blank, setting=setting, samples=(score.seconds,), default=setting in defaults, error=score.error)
    yield from (replace(trial, incumbent=None) for trial in series if trial.failure in BARRING_FAILURES)
