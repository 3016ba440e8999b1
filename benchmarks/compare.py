"""Measures one row of the table: every engine on one model and thread count, in alternation."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import ENGINES, REFERENCE, Setup
from benchmarks.libraries import Library, build_library
from benchmarks.models import MODELS, Unavailable, input_shapes, make_inputs, model_path, ncnn_folder
from benchmarks.results import Result, Row
from benchmarks.worker import Worker
from luthier.devices import open_device

TURN_SECONDS = 0.35  # one engine's part of a round
DISTINCT_INPUTS = 4  # taken in turn, so that no call finds its input in a core's cache


@dataclass(frozen=True)
class Settings:
    engines: Sequence[str]
    target: str
    tuning_seconds: float
    rounds: int
    folder: Path
    reuse: bool


def relative_error(outputs: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The worst output's largest error over its largest value. Shapes may differ: ncnn has no batch axis."""
    if [output.size for output in outputs] != [output.size for output in expected]:
        return math.inf
    errors = [
        np.abs(ours.ravel().astype(np.float64) - theirs.ravel()).max() / max(float(np.abs(theirs).max()), 1e-30)
        for ours, theirs in zip(outputs, expected, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=math.inf, posinf=math.inf))


def alternate(workers: Mapping[str, Worker], rounds: int, skipped: dict[str, str]) -> dict[str, list[float]]:
    """Each engine's median in each round. The order rotates; an engine that fails goes into `skipped`."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    for index in range(rounds):
        names = list(times)
        for turn in range(len(names)):
            name = names[(index + turn) % len(names)]
            try:
                times[name].append(median(workers[name].time(TURN_SECONDS)))
            except Unavailable as error:
                skipped[name] = str(error)
                del times[name]
    return times


def compare(model: str, threads: int, settings: Settings, say: Callable[[str], None]) -> Row:
    source = model_path(model)
    inputs = [make_inputs(model, seed) for seed in range(DISTINCT_INPUTS)]
    libraries: dict[str, Library] = {}
    workers: dict[str, Worker] = {}
    skipped: dict[str, str] = {}

    def prepare(name: str) -> Path:
        if ENGINES[name].peer:
            return ncnn_folder(model) if name == "ncnn" else source
        tuning = settings.tuning_seconds if name == "tuned" else 0
        libraries[name] = build_library(model, settings.folder, threads, settings.target, tuning, settings.reuse)
        return libraries[name].path

    with ExitStack() as stack:
        for name in dict.fromkeys([*settings.engines, REFERENCE]):
            say(f"preparing {ENGINES[name].title}")
            try:
                ENGINES[name].require()
                setup = Setup(prepare(name), input_shapes(model), threads, settings.target)
                workers[name] = Worker(ENGINES[name].open, setup, inputs)
                stack.callback(workers[name].close)
            except Unavailable as error:
                if name == REFERENCE:
                    raise Unavailable(f"ONNX Runtime checks all outputs, and cannot run: {error}") from error
                skipped[name] = str(error)
        say("measuring")
        timed = {name: worker for name, worker in workers.items() if name in settings.engines}
        times = alternate(timed, settings.rounds, skipped)

    with open_device() as host:
        hardware, widest = host.identity, host.target().vector_bytes
    with open_device("local" if settings.target == "host" else f"local:isa={settings.target}") as device:
        peak_flops, bandwidth = device.peak(threads)
        is_widest = device.target().vector_bytes == widest
    batch = MODELS[model].batch
    results = {
        name: Result(
            rounds=[seconds / batch for seconds in rounds],
            error=relative_error(workers[name].outputs, workers[REFERENCE].outputs),
            version=workers[name].version,
            build_seconds=libraries[name].seconds if name in libraries else None,
            on_target=is_widest or ENGINES[name].follows_target,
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
    )
