"""Measures the search itself: `python -m benchmarks.search [PART ...]`. It wants a machine that is otherwise idle."""

import argparse
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any

import luthier
from benchmarks.models import Unavailable, cache_folder, input_shapes, make_inputs, model_path
from benchmarks.options import duration, positive
from benchmarks.search.large import large
from benchmarks.search.misleading import when_misled
from benchmarks.search.replay import Recording, replay
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.costs import Costs
from luthier.devices import open_device
from luthier.records import Trial, append_records, read_records
from luthier.schedules.catalogue import is_tunable
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.measure.runner import KernelRunner

Flags = argparse.Namespace
_SIDE_BY_SIDE_SECONDS = 8.0
_MANY_RECORDS = 100_000
_BUDGETS = {"resnet18": (15, 0.02), "resnet50": (60, 0.03)}  # a short run's seconds, and how far it may fall behind


def _tune(
    flags: Flags, model: str, name: str, seconds: float, threads: int, tune: Any = luthier.tune, **options: Any
) -> Any:
    """Tune the model from no records."""
    library = flags.folder / f"{model}-{name}.so"
    library.with_suffix(".records.jsonl").unlink(missing_ok=True)
    return tune(model_path(model), library, shapes=input_shapes(model), threads=threads, time=seconds, **options)


def _compile(flags: Flags, model: str, name: str, records: Sequence[Path], build: Any = luthier.compile) -> Any:
    library = flags.folder / f"{model}-{name}.so"
    return build(model_path(model), library, shapes=input_shapes(model), threads=flags.threads, records=records)


def _long_runs(flags: Flags, model: str) -> Iterator[Any]:
    """Yield the libraries of the long runs, which all parts share."""
    for seed in range(1, flags.long_runs + 1):
        name = f"long{seed}-threads{flags.threads}"
        records = flags.folder / f"{model}-{name}.records.jsonl"
        if records in flags.finished or (flags.reuse and records.exists()):
            yield _compile(flags, model, name, [records])
        else:
            yield _tune(flags, model, name, flags.long, flags.threads, early_stopping=0, seed=seed)
            flags.finished.add(records)


def _side_by_side(model: str, results: Sequence[Any], threads: int) -> list[float]:
    """Return the median milliseconds of each library, run in turns."""
    loaded, inputs = [luthier.load(result.library, threads) for result in results], make_inputs(model)
    samples: list[list[float]] = [[] for _ in loaded]
    end = time.monotonic() + _SIDE_BY_SIDE_SECONDS
    while time.monotonic() < end:
        for library, times in zip(loaded, samples, strict=True):
            library.run(inputs)
            for _ in range(3):
                start = time.perf_counter()
                library.run(inputs)
                times.append(1e3 * (time.perf_counter() - start))
    return [median(times) for times in samples]


def _against(text: str, is_met: bool) -> str:
    return f"  [{'met' if is_met else 'MISSED'}: {text}]"


def throughput(flags: Flags) -> Iterator[str]:
    result = _tune(flags, "resnet18", "throughput", flags.short or 30, flags.threads, early_stopping=0)
    rate = result.trials / result.search_seconds
    yield (
        f"resnet18: {result.trials} trials in {result.search_seconds:.1f} s of search, {rate:.1f} a second"
        + _against("40 or more", rate >= 40)
    )


def budget(flags: Flags) -> Iterator[str]:
    for model in flags.models:
        usual, margin = _BUDGETS[model]
        seconds = flags.short or usual
        run = _tune(flags, model, "short", seconds, flags.threads)
        yield f"{model}: --time {seconds:g}s took {run.seconds:.1f} s for {run.trials} trials" + _against(
            "at most 10% over", run.seconds <= 1.1 * seconds
        )
        built = [_compile(flags, model, "untuned", []), run, *_long_runs(flags, model)]
        untuned, short, *long = _side_by_side(model, built, flags.threads)
        yield (
            f"{model}: untuned {untuned:.2f} ms, after {seconds:g} s {short:.2f} ms, "
            f"after a long run {' and '.join(f'{ms:.2f}' for ms in long)} ms"
        ) + _against(f"within {margin:.0%}", short <= (1 + margin) * min(long))


def misled(flags: Flags) -> Iterator[str]:
    model, seconds = "resnet18", flags.short or 60
    built = [
        _compile(flags, model, "misled-untuned", [], partial(when_misled, luthier.compile)),
        _tune(flags, model, "misled", seconds, flags.threads, partial(when_misled, luthier.tune)),
        _compile(flags, model, "untuned", []),
        *_long_runs(flags, model),
    ]
    untuned, tuned, *informed = _side_by_side(model, built, flags.threads)
    best = min(informed)
    yield f"{model} with the true estimate: untuned {informed[0]:.2f} ms, best known {best:.2f} ms"
    yield f"  with wrong caches and latencies, untuned: {untuned:.2f} ms" + _against(
        "10% slower than with the true ones, or this shows nothing", untuned >= 1.1 * informed[0]
    )
    yield f"  after {seconds:g} s and {built[1].trials} trials: {tuned:.2f} ms" + _against(
        "within 3% of the best known", tuned <= 1.03 * best
    )


def guidance(flags: Flags) -> Iterator[str]:
    partition = read_model(model_path("resnet18"), input_shapes("resnet18"))
    with open_device() as device, closing(KernelBuilder()) as builder:
        costs = Costs(device.target(flags.threads))
        tunable = [(number, task) for number, task in enumerate(partition.tasks) if is_tunable(task)]
        heaviest = sorted(tunable, key=lambda pair: -costs.estimate(pair[1]))
        # One of each shape: what is fused with a layer changes little.
        distinct = {(task.inputs[0], task.output.shape): (number, task) for number, task in reversed(heaviest)}
        guided, blind = [], []
        for number, task in [pair for pair in heaviest if pair in distinct.values()][: flags.tasks]:
            name = hashlib.sha256(f"{task.signature} {device.identity} {flags.threads}".encode()).hexdigest()[:12]
            path = flags.folder / f"timings-{name}.json"
            if not flags.reuse:
                path.unlink(missing_ok=True)
            recording = Recording(KernelRunner(device, builder, costs.target), path)
            found = replay(partition, number, costs, recording, flags.trials, flags.seeds)
            yield f"{task.summary}: default at {found.default_speed:.0%}; xgb {found.xgb}, random {found.random}"
            if found.default_speed < 0.9:
                guided, blind = guided + found.xgb, blind + found.random
    if not guided:
        yield "every default is within 10% of the best known schedule, so there is nothing to compare"
        return
    yield f"median trials to 95% of the best: xgb {median(guided):g}, random {median(blind):g}" + _against(
        "a quarter or fewer", median(guided) <= min(median(blind) / 4, flags.trials // 3)
    )


def threads(flags: Flags) -> Iterator[str]:
    one, many = (_tune(flags, "resnet18", f"threads{n}", flags.short or 30, n) for n in (1, flags.threads))
    rebuilt = _compile(flags, "resnet18", "rebuilt", [one.records])
    own, same, borrowed = _side_by_side("resnet18", [many, one, rebuilt], flags.threads)
    yield f"resnet18 on {flags.threads} threads: tuned for that {own:.2f} ms"
    yield f"  the library tuned on 1 thread: {same:.2f} ms" + _against("within 10%", same <= 1.1 * own)
    yield f"  built again from its records: {borrowed:.2f} ms" + _against("within 10%", borrowed <= 1.1 * own)


def transfer(flags: Flags) -> Iterator[str]:
    lender = _tune(flags, "resnet18", "lender", flags.short or 30, flags.threads)
    built = [_compile(flags, "resnet50", "untuned", []), _compile(flags, "resnet50", "borrowed", [lender.records])]
    untuned, borrowed = _side_by_side("resnet50", built, flags.threads)
    yield f"resnet50: untuned {untuned:.2f} ms, from resnet18's records {borrowed:.2f} ms {built[1].tasks}" + _against(
        "no slower, to within 1%", borrowed <= 1.01 * untuned
    )


def lookup(flags: Flags) -> Iterator[str]:
    """The large file is a real run's trials many times over, as if from a fleet of ten devices."""
    real = _tune(flags, "resnet18", "lookup", flags.short or 30, flags.threads).records
    trials = [entry for entry in read_records([real]).entries if isinstance(entry, Trial)]
    if not trials:
        raise Unavailable("tuning measured nothing in the time given")
    copies = (
        replace(trial, batch=f"{trial.batch}{copy}", machine=trial.machine._replace(device=f"device {copy % 10}"))
        for copy in count()
        for trial in trials
    )
    many = flags.folder / "many.jsonl"
    many.unlink(missing_ok=True)
    append_records(many, list(islice(copies, _MANY_RECORDS)))
    few, large = (
        min(_compile(flags, "resnet18", "built", [records]).seconds for _ in range(2)) for records in (real, many)
    )
    many.unlink()
    yield (
        f"resnet18 compiles in {few:.1f} s from {len(trials):,} records, {large:.1f} s from {_MANY_RECORDS:,}"
        + _against("under 3 s more", large - few < 3)
    )


PARTS: dict[str, Callable[[Flags], Iterator[str]]] = {
    part.__name__: part for part in (throughput, budget, large, misled, guidance, threads, transfer, lookup)
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all, which takes an hour)")
    add("--threads", type=positive, default=2, help="(default 2)")
    add("--short", type=duration, help="time for each short run (default 15s to 60s, by the part)")
    add("--long", type=duration, default="10m", help="time for each long run (default 10m)")
    add("--long-runs", type=positive, default=2, help="of each model, shared by budget and misled (default 2)")
    add("--models", nargs="+", choices=_BUDGETS, default=list(_BUDGETS), help="that budget tunes (default: both)")
    add("--tasks", type=positive, default=12, help="tasks that guidance replays (default 12)")
    add("--trials", type=positive, default=240, help="random trials that guidance records for each (default 240)")
    add("--seeds", type=positive, default=5, help="seeds that guidance replays (default 5)")
    add("--reuse", action="store_true", help="use the long runs and guidance's timings that are in the folder")
    add("--folder", type=Path, default=cache_folder() / "search", help="where libraries and records go")
    flags = parser.parse_args(arguments)
    if unknown := [name for name in flags.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    flags.folder.mkdir(parents=True, exist_ok=True)
    flags.finished = set()  # the records of long runs
    for name in flags.parts or PARTS:
        try:
            for line in PARTS[name](flags):
                print(f"{name}: {line}", flush=True)
        except Unavailable as reason:
            print(f"{name}: not measured: {reason}")


if __name__ == "__main__":
    main()
