"""Whole models on a fast core alone, and beside one that is held to a third of the speed.

The libraries are built with a wrapper that, after each chunk of work on that core, waits for twice as long as it took.
That stands in for a phone's small core. It has none of a real one's smaller caches, or its distance from the others.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import luthier
from benchmarks.models import MODELS, Arrays, input_shapes, make_inputs, model_path
from benchmarks.options import positive
from luthier.runtime.model import Model

SOURCES = Path(__file__).with_name("c")
_USUAL_MODELS = ("resnet50", "mobilenetv2", "minilm", "rfb320", "cls", "silero")
_TURN_SECONDS = 0.04
_PROCESS = ctypes.CDLL(None)


def seconds(model: Model, core: int, inputs: Arrays) -> float:
    """Return the median of a turn's runs, called from this core."""
    sleep(0.002)  # for the last model's worker to fall asleep
    os.sched_setaffinity(0, {core})
    model.run(inputs)
    times, end = list[float](), perf_counter() + _TURN_SECONDS
    while (start := perf_counter()) < end:
        model.run(inputs)
        times.append(perf_counter() - start)
    return median(times)


def race(name: str, path: Path, folder: Path, slow: int, fast: int, rounds: int) -> str:
    def opened(threads: int, is_declared: bool) -> Model:
        os.sched_setaffinity(0, {slow, fast})
        _PROCESS.make_small(slow, is_declared)
        library = folder / f"{name}-{threads}-{is_declared}.so"
        luthier.compile(path, library, shapes=input_shapes(name), threads=threads, cores="all")
        # Pinning puts the caller on the last core, so that cores which are taken as equal do the best that they can.
        return stack.enter_context(luthier.load(library, threads, cores="all", pin=threads > 1 and not is_declared))

    with ExitStack() as stack:
        single, inputs = opened(1, False), make_inputs(name)
        entrants = (single, fast), (single, slow), (opened(2, False), fast), (opened(2, True), fast)
        times = [[seconds(model, core, inputs) for model, core in entrants] for _ in range(rounds)]
    speeds = (f"{median(row[0] / row[column] for row in times):.2f}x" for column in (1, 2, 3))
    return f"| {MODELS[name].title} | {1e3 * median(row[0] for row in times):.3g} ms | {' | '.join(speeds)} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.uneven", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=_USUAL_MODELS)
    parser.add_argument("--rounds", type=positive, default=9)
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("it needs two cores")
    paths = {name: model_path(name) for name in options.models}
    with tempfile.TemporaryDirectory(prefix="luthier-") as folder:
        if not hasattr(_PROCESS, "make_small"):
            library = f"{folder}/slow_core.so"
            subprocess.run(["gcc", "-O2", "-shared", "-fPIC", SOURCES / "slow_core.c", "-o", library], check=True)
            return subprocess.run(sys.orig_argv, env=os.environ | {"LD_PRELOAD": library}).returncode
        compiler = Path(folder, "cc")
        compiler.write_text(f'#!/bin/sh\nexec gcc -include {shlex.quote(str(SOURCES / "slow_core.h"))} "$@"\n')
        compiler.chmod(0o755)
        os.environ.update(LUTHIER_CC=str(compiler), XDG_CACHE_HOME=folder)  # no other build must get this runtime
        print("| Model | Fast core alone | Slow core alone | Both, taken as equal | Both, with `--cores all` |")
        print("|---|---|---|---|---|")
        for name, path in paths.items():
            print(race(name, path, Path(folder), cores[0], cores[-1], options.rounds), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
