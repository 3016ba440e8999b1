"""Measures the rows of the table. A row is every engine on one model and thread count, in alternation."""

import argparse
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from numpy.typing import NDArray

from benchmarks.engines import AVX2, ENGINES, REFERENCE, Setup
from benchmarks.libraries import Library, build_library
from benchmarks.models import MODELS, Arrays, Unavailable, input_shapes, make_inputs, model_path, ncnn_folder
from benchmarks.precision import GOALS, Runs, engines_for, has_bf16, processor_flags, processor_notes, relative_rms
from benchmarks.results import Result, Row, merge, read_rows, write_rows
from benchmarks.table import threads_title
from benchmarks.worker import Worker
from luthier.checking.comparing import differences
from luthier.checking.comparing.timing import turns
from luthier.devices import open_device

TURN_SECONDS = 0.35  # one engine's part of a round
DISTINCT_INPUTS = 4  # taken in turn, so that no call finds its input in a core's cache
REDUCED_INPUTS = 8  # in int8 and bf16, where errors are compared, and few inputs would make that a matter of chance


@dataclass(frozen=True)
class Settings:
    engines: Sequence[str]
    target: str
    tuning_seconds: float
    rounds: int
    folder: Path
    reuse: bool
    precision: str = "f32"


def relative_error(outputs: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """Return the worst output's largest error over its largest value. Shapes may differ: ncnn has no batch axis."""
    if [output.size for output in outputs] != [output.size for output in expected]:
        return math.inf
    pairs = zip(outputs, expected, strict=True)
    return max(differences.relative_error(ours.ravel(), theirs.ravel(), strict=True) for ours, theirs in pairs)


def alternate(workers: Mapping[str, Worker], rounds: int, skipped: dict[str, str]) -> dict[str, list[float]]:
    """Return each engine's median in each round. The order rotates; an engine that fails goes into `skipped`."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    for name in turns(list(workers), rounds):
        try:
            if name in times:
                times[name].append(median(workers[name].time(TURN_SECONDS)))
        except Unavailable as error:
            skipped[name] = str(error)
            del times[name]
    return times


def original_outputs(model: str, inputs: Sequence[Arrays]) -> Runs:
    """Return the float32 model's outputs in ONNX Runtime."""
    ENGINES[REFERENCE].require()
    setup = Setup(model_path(MODELS[model].original or model), input_shapes(model), 1, "host")
    with closing(Worker(ENGINES[REFERENCE].open, setup, inputs)) as worker:
        return worker.run_all()


def compare(model: str, threads: int, settings: Settings, say: Callable[[str], None]) -> Row:
    source = model_path(model)
    precision = "int8" if MODELS[model].original else settings.precision
    goal = GOALS.get(precision)
    inputs = [make_inputs(model, seed) for seed in range(REDUCED_INPUTS if goal else DISTINCT_INPUTS)]
    with open_device() as host:
        hardware, widest, features = host.identity, host.target().vector_bytes, processor_flags()
    has_amx = goal is not None and "amx_tile" in features and settings.target != AVX2
    in_use = "f32" if precision == "bf16" and not has_bf16(features, settings.target) else precision
    engines = engines_for(precision, settings.engines, has_amx)
    checker = goal.peer if goal else REFERENCE
    libraries: dict[str, Library] = {}
    workers: dict[str, Worker] = {}
    skipped: dict[str, str] = {}

    def prepare(name: str) -> Path:
        if ENGINES[name].peer:
            return ncnn_folder(model) if name == "ncnn" else source
        tuning = settings.tuning_seconds if name == "tuned" else 0
        libraries[name] = build_library(
            model,
            settings.folder,
            threads,
            settings.target,
            tuning,
            settings.reuse,
            "bf16" if in_use == "bf16" else "f32",
        )
        return libraries[name].path

    with ExitStack() as stack:
        for name in dict.fromkeys([*engines, checker]):
            say(f"preparing {ENGINES[name].title}")
            try:
                ENGINES[name].require()
                setup = Setup(prepare(name), input_shapes(model), threads, settings.target, in_use, has_amx)
                workers[name] = Worker(ENGINES[name].open, setup, inputs)
                stack.callback(workers[name].close)
            except Unavailable as error:
                if name == checker:
                    raise Unavailable(f"{ENGINES[name].title} checks all outputs, and cannot run: {error}") from error
                skipped[name] = str(error)
        if goal:
            expected = original_outputs(model, inputs)
            errors = {name: relative_rms(worker.run_all(), expected) for name, worker in workers.items()}
        else:
            errors = {
                name: relative_error(worker.outputs, workers[checker].outputs) for name, worker in workers.items()
            }
        say("measuring")
        timed = {name: worker for name, worker in workers.items() if name in engines}
        times = alternate(timed, settings.rounds, skipped)

    with open_device("local" if settings.target == "host" else f"local:isa={settings.target}") as device:
        peak_flops, bandwidth = device.peak(threads)
        is_widest = device.target().vector_bytes == widest
    batch = MODELS[model].batch
    results = {
        name: Result(
            rounds=[seconds / batch for seconds in rounds],
            error=errors[name],
            version=workers[name].version,
            build_seconds=libraries[name].seconds if name in libraries else None,
            on_target=(is_widest and not has_amx) or ENGINES[name].follows_target,
        )
        for name, rounds in times.items()
    }
    return Row(
        model=model,
        threads=threads,
        target=settings.target,
        hardware=hardware,
        date=date.today().isoformat(),
        peak_flops=peak_flops,
        bandwidth=bandwidth,
        flops=next((library.flops for library in libraries.values()), 0) / batch,
        weight_bytes=source.stat().st_size / batch,
        results=results,
        skipped=skipped,
        precision=precision,
        peer_error=errors[checker] if goal else None,
        notes=list(processor_notes(precision, features, settings.target)),
    )


def compare_all(options: argparse.Namespace) -> list[Row]:
    """Return a row for each model and thread count that the flags name, merged with those in the `--json` file."""
    engines = [name for name in options.engines if name != "tuned" or options.time]
    settings = Settings(
        engines, options.target, options.time, options.rounds, options.folder, options.reuse, options.precision
    )
    rows = read_rows(options.json) if options.json and options.json.exists() else []
    for model in options.models:
        for threads in options.threads:
            say = partial(print, f"{MODELS[model].title}, {threads_title(threads)}:", file=sys.stderr)
            try:
                row = compare(model, threads, settings, say)
            except Unavailable as error:
                say(f"skipped: {error}")
                break
            say(", ".join(f"{name} {result.seconds * 1e3:.2f} ms" for name, result in row.results.items()))
            rows = merge([*rows, row])
            if options.json:
                write_rows(options.json, rows)
    return rows
