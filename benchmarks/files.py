"""Published files, compiled with ranges as they are, against ONNX Runtime on the same file."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx

import luthier
from benchmarks.engines import ENGINES, REFERENCE, Setup
from benchmarks.models import kokoro
from benchmarks.models.published import FILES, Published
from benchmarks.options import add_shared_flags, positive
from benchmarks.results import Ratio, milliseconds
from benchmarks.table import markdown
from benchmarks.worker import Worker

HEADER = ["File", "Threads", "Luthier", "ONNX Runtime", "Speed over it", "Error", "File (MB)", "Library (MB)"]


def build(name: str, options: argparse.Namespace) -> Path:
    """Return one library for all thread counts, scheduled for the largest."""
    file, threads = FILES[name], max(options.threads)
    path = options.folder / f"file-{name}-{options.target}-{threads}-{options.time:g}s.so"
    if not (options.reuse and path.is_file()):
        options.folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".records.jsonl").unlink(missing_ok=True)
        keywords = {"dims": file.dims, "threads": threads, "targets": [options.target]}
        if options.time:
            luthier.tune(file.path(), path, time=options.time, **keywords)
        else:
            luthier.compile(file.path(), path, **keywords)
    return path


def error_by_stages(file: Published) -> float:
    """Return the error of Kokoro's worst stage or of its audio's spectrum. Each stage starts from our values."""
    with tempfile.TemporaryDirectory() as folder:
        model, library, feed = Path(folder) / "model.onnx", Path(folder) / "model.so", file.inputs()[0]
        onnx.save(kokoro.with_probes(file.path()), model)
        luthier.compile(model, library, dims=file.dims)
        actual = luthier.load(library).run(feed)
        following, given = kokoro.following(file.path(), actual)
        onnx.save(following, model)
        outputs = ENGINES[REFERENCE].open(Setup(model, {}, 1, "host")).run({**feed, **given})
    expected = dict(zip(actual, outputs, strict=True))
    audio = next(iter(actual))
    return max(kokoro.error_of_stages(actual, expected), kokoro.spectrum_error(actual[audio], expected[audio]))


def measure(file: Published, library: Path, threads: int, rounds: int) -> tuple[list[float], list[float], float]:
    """Return a call's seconds in each round, in Luthier and in ONNX Runtime, and the worst output's error."""
    inputs, paths = file.inputs(), {"untuned": library, REFERENCE: file.path()}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(Worker(ENGINES[name].open, Setup(path, {}, threads, "host"), inputs)))
            for name, path in paths.items()
        ]
        ours, theirs = ([output for run in worker.run_all() for output in run] for worker in workers)
        times: tuple[list[float], list[float]] = [], []
        for number in range(rounds):
            for side in (number % 2, 1 - number % 2):
                times[side].append(workers[side].time_all() / len(inputs))
    if file.original:
        original = ENGINES[REFERENCE].open(Setup(file.original(), {}, 1, "host"))
        exact = [output for feed in inputs for output in original.run(feed)]
        errors = [np.mean(list(map(kokoro.relative_error, outputs, exact))) for outputs in (ours, theirs)]
        return *times, abs(float(errors[0] / errors[1]) - 1)
    return *times, float(np.max(list(map(kokoro.relative_error, ours, theirs))))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2])
    add_shared_flags(parser, tuning="0")
    options = parser.parse_args(arguments)
    rows, wrong = [], set()
    for name in options.models:
        file, source, start = FILES[name], FILES[name].path(), time.perf_counter()
        library = build(name, options)
        sizes = [f"{path.stat().st_size / 1e6:.1f}" for path in (source, library)]
        seconds = "" if options.reuse else f"{time.perf_counter() - start:.0f}"
        staged = error_by_stages(file) if file.in_stages else None
        for threads in options.threads:
            ours, theirs, error = measure(file, library, threads, options.rounds)
            error = error if staged is None else staged
            wrong |= set() if error <= file.tolerance else {file.title}
            speed = [milliseconds(ours), milliseconds(theirs), str(Ratio.of(theirs, ours))]
            rows.append([file.title, str(threads), *speed, f"{error:.0e}", *sizes, seconds])
            print(*rows[-1], file=sys.stderr)
    print(markdown([*HEADER, "Build (s)"], rows))
    if wrong:
        print(f"outputs differ from ONNX Runtime's: {', '.join(sorted(wrong))}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
