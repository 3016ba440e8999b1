"""Races this checkout's libraries against another checkout's, which judges a change whatever the day's processor."""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import geometric_mean

from benchmarks.compare import DISTINCT_INPUTS, alternate, relative_error
from benchmarks.engines import Setup, open_luthier
from benchmarks.libraries import build_library
from benchmarks.models import CHECKOUT, MODELS, input_shapes, make_inputs
from benchmarks.options import add_shared_flags, positive
from benchmarks.results import Ratio, milliseconds
from benchmarks.table import markdown, threads_title
from benchmarks.worker import Worker


def race(model: str, threads: int, options: argparse.Namespace) -> tuple[list[float], list[float], float]:
    """Return the other checkout's seconds in each round, this one's, and how far their outputs differ."""
    inputs = [make_inputs(model, seed) for seed in range(DISTINCT_INPUTS)]
    sides = {"other": (options.folder / options.checkout.name, options.checkout), "this": (options.folder, CHECKOUT)}
    with ExitStack() as stack:
        workers = {}
        for side, (folder, checkout) in sides.items():
            built = build_library(
                model, folder, threads, options.target, options.time, options.reuse, checkout=checkout
            )
            setup = Setup(built.path, input_shapes(model), threads, options.target)
            workers[side] = stack.enter_context(closing(Worker(open_luthier, setup, inputs)))
        times = alternate(workers, options.rounds, {})
    return times["other"], times["this"], relative_error(workers["this"].outputs, workers["other"].outputs)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("checkout", type=lambda text: Path(text).resolve(), help="the other one, as from `git worktree add`")
    add("--models", nargs="+", choices=MODELS, default=[name for name, model in MODELS.items() if model.default])
    add("--threads", nargs="+", type=positive, default=[1, 2])
    add_shared_flags(parser, tuning="0")
    options = parser.parse_args(arguments)
    if not (options.checkout / "src" / "luthier").is_dir():
        parser.error(f"{options.checkout} is no checkout of Luthier: make one with `git worktree add FOLDER COMMIT`")
    for threads in options.threads:
        lines, ratios = [], []
        for model in options.models:
            other, this, difference = race(model, threads, options)
            ratios.append(ratio := Ratio.of(other, this))
            lines.append([MODELS[model].title, *map(milliseconds, (other, this)), str(ratio), f"{difference:.0e}"])
        print(markdown(["Model", "Other (ms)", "This (ms)", "Speed over the other", "Difference"], lines))
        mean = geometric_mean(ratio.value for ratio in ratios)
        print(f"\n{threads_title(threads)}: geometric mean {mean:.2f}x\n", flush=True)


if __name__ == "__main__":
    main()
