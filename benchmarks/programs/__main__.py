"""Runs programs with each engine's InferenceSession, compares their results, and times their calls of `run`."""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.models.kokoro import relative_error
from benchmarks.options import duration, positive
from benchmarks.programs.catalogue import PROGRAMS, Results
from benchmarks.programs.hosting import Host, Pass, Setup
from benchmarks.results import Ratio, milliseconds
from benchmarks.table import markdown
from examples.decoders import installed
from luthier.folders import cache_folder

HEADER = ["Program", "Threads", "ONNX Runtime", "Tuned", "Speed untuned", "Speed tuned", "Error", "Builds", "First (s)"]
Rounds = list[tuple[Pass, Pass]]  # with ONNX Runtime, and with Luthier


@dataclass(frozen=True)
class Outcome:
    expected: Results
    first: Pass  # with an empty cache
    later: Pass  # in a new process, after the tune
    untuned: Rounds
    tuned: Rounds

    @property
    def error(self) -> float:
        passes = [self.first, self.later, *(ours for _, ours in self.untuned + self.tuned)]
        return float(np.max([difference(ours.results, self.expected) for ours in passes]))


def difference(actual: Results, expected: Results) -> float:
    """Return the numbers' worst relative error, which is infinite if anything else differs."""
    if actual[0] != expected[0]:
        return np.inf
    pairs = zip(actual[1], expected[1], strict=True)
    return float(np.max([relative_error(np.asarray(one), np.asarray(other)) for one, other in pairs], initial=0))


def in_turns(theirs: Host, ours: Host, rounds: int) -> Rounds:
    return [(ours.run(), theirs.run())[::-1] if number % 2 else (theirs.run(), ours.run()) for number in range(rounds)]


def measure(name: str, threads: int, seconds: float, rounds: int) -> Outcome:
    """Run a program before and after tuning each of its sessions for so many seconds."""
    program = PROGRAMS[name]
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as cache:
        setup = Setup(name, "luthier", threads, installed(*program.packages), Path(inputs), Path(cache))
        program.download(setup.inputs)
        # The cache has no libraries or records, but the C runtime need not be compiled again.
        (own := setup.cache / "luthier").mkdir(0o700)
        (own / "toolchain").symlink_to(cache_folder("toolchain"))
        with Host(replace(setup, engine="onnxruntime")) as theirs:
            theirs.prepare()
            expected = theirs.run().results
            with Host(setup) as ours:
                first, untuned = ours.run(), in_turns(theirs, ours, rounds)
                ours.tune(seconds)
            with Host(setup) as ours:
                return Outcome(expected, first, ours.run(), untuned, in_turns(theirs, ours, rounds))


def speeds(outcome: Outcome, models: list[str]) -> list[str]:
    """Return the table's cells for the time that these models take together."""
    before, after = (
        [[sum(run.seconds[model] for model in models) for run in side] for side in zip(*rounds, strict=True)]
        for rounds in (outcome.untuned, outcome.tuned)
    )
    return [*map(milliseconds, after), str(Ratio.of(*before)), str(Ratio.of(*after))]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    add = parser.add_argument
    add("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    add("--threads", nargs="+", type=positive, default=[1, 2], help="where a program does not set its own")
    add("--time", type=duration, default="2m", help="tuning time for each session (default 2m)")
    add("--rounds", type=positive, default=5, help="times that the engines alternate (default 5)")
    options = parser.parse_args(arguments)
    rows, wrong = [], set()
    for name in options.programs:
        program = PROGRAMS[name]
        for threads in [program.threads] if program.threads else options.threads:
            outcome = measure(name, threads, options.time, options.rounds)
            first, models = outcome.first, list(outcome.first.seconds)
            cells = [f"{outcome.error:.0e}", str(first.builds), f"{first.seconds.total():.0f}"]
            rows.append([program.title, str(threads), *speeds(outcome, models), *cells])
            wrong |= set() if outcome.error <= program.tolerance else {program.title}
            print(*rows[-1], file=sys.stderr)
            for model in models if len(models) > 1 else ():
                print(" ", model, *speeds(outcome, [model]), file=sys.stderr)
    print(markdown(HEADER, rows))
    if wrong:
        print(f"results differ from those with ONNX Runtime: {', '.join(sorted(wrong))}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
