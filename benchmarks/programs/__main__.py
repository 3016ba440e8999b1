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
from luthier.checking.comparing.timing import turns
from luthier.folders import cache_folder

HEADER = ["Program", "Threads", "ONNX Runtime", "Untuned", "Tuned", "Speed untuned", "Speed tuned"]
HEADER += ["Error", "Builds", "First (s)"]


@dataclass(frozen=True)
class Outcome:
    expected: Results
    first: Pass  # with an empty cache
    later: Pass  # in a new process, after the tune
    rounds: dict[str, list[Pass]]  # of ONNX Runtime, and of Luthier untuned and tuned

    @property
    def error(self) -> float:
        passes = [self.first, self.later, *self.rounds["untuned"], *self.rounds["tuned"]]
        return float(np.max([difference(ours.results, self.expected) for ours in passes]))


def difference(actual: Results, expected: Results) -> float:
    """Return the numbers' worst relative error, which is infinite if anything else differs."""
    if actual[0] != expected[0]:
        return np.inf
    pairs = zip(actual[1], expected[1], strict=True)
    return float(np.max([relative_error(np.asarray(one), np.asarray(other)) for one, other in pairs], initial=0))


def measure(name: str, threads: int, seconds: float, rounds: int) -> Outcome:
    """Run a program before and after tuning each of its sessions for so many seconds."""
    program = PROGRAMS[name]
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as cache:
        setup = Setup(name, "luthier", threads, installed(*program.packages), Path(inputs), Path(cache))
        program.download(setup.inputs)
        # The cache has no libraries or records, but the C runtime need not be compiled again.
        (own := setup.cache / "luthier").mkdir(0o700)
        (own / "toolchain").symlink_to(cache_folder("toolchain"))
        with Host(replace(setup, engine="onnxruntime")) as theirs, Host(setup) as untuned, Host(setup) as tuned:
            theirs.prepare()
            expected, first = theirs.run().results, untuned.run()
            with Host(setup) as tuner:  # the first process keeps the libraries that it has open
                tuner.run()
                tuner.tune(seconds)
            hosts = {"onnxruntime": theirs, "untuned": untuned, "tuned": tuned}
            outcome = Outcome(expected, first, tuned.run(), {name: [] for name in hosts})
            for turn in turns(list(hosts), rounds):
                outcome.rounds[turn].append(hosts[turn].run())
            return outcome


def speeds(outcome: Outcome, models: list[str]) -> list[str]:
    """Return the table's cells for the time that these models take together."""
    theirs, *ours = ([sum(run.seconds[x] for x in models) for run in side] for side in outcome.rounds.values())
    return [*map(milliseconds, (theirs, *ours)), *(str(Ratio.of(theirs, own)) for own in ours)]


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
