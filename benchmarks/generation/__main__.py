"""Text generation and transcription, with the caches kept as state, against ONNX Runtime and llama.cpp."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import luthier
from benchmarks.engines import Setup
from benchmarks.generation import llama_cpp
from benchmarks.generation.engines import CONTEXT, Luthier
from benchmarks.generation.measuring import PROMPT, STEPS, TRANSCRIPT, Race, make_inputs, races
from benchmarks.generation.models import MODELS, Model, cache_bytes, weight_bytes
from benchmarks.options import add_shared_flags, positive
from benchmarks.results import Ratio, milliseconds
from benchmarks.table import markdown, threads_title
from benchmarks.worker import Worker, peak_bytes
from examples import decoders
from luthier.devices import open_device

HEADER = ["Model", "Work", "Threads", "Luthier", "ONNX Runtime", "Speed over it", "llama.cpp", "Speed over it"]
HEADER += ["Bandwidth", "Error", "Peak memory (MB)"]
LEGEND = (
    "Times are milliseconds, the median of the rounds; brackets hold the lowest and highest ratio of a round. "
    "One library, scheduled for the most threads, serves all thread counts. "
    "The share of the bandwidth counts one read of the products' weights, as stored, and of the caches, in each run. "
    "Weights that partly stay in the processor's cache can exceed 100%. "
    "The error is that of the worst step's logits, by norm. "
    "Peak memory is that of Luthier's process, ONNX Runtime's and llama.cpp's, up to that row. "
    "llama.cpp runs after the others, not in turn with them, with or without flash attention, whichever is faster. "
    "Its cache is float16, "
    "and for a prompt it computes only the last token's logits."
)


def build(name: str, source: Path, options: argparse.Namespace, is_encoder: bool = False) -> Path:
    """Return one library for all thread counts, scheduled for the largest. An encoder takes half of the time."""
    threads, has_encoder = max(options.threads), MODELS[name].encoder is not None
    stem = f"generation-{name}{'-encoder' * is_encoder}-{options.target}-{threads}-{options.time:g}s"
    path, records = options.folder / f"{stem}.so", options.folder / f"{stem}.records.jsonl"
    if options.reuse and path.is_file():
        return path
    print(f"building {path}", file=sys.stderr)
    options.folder.mkdir(parents=True, exist_ok=True)
    dims = decoders.ranges(source, decoders.positions(source, CONTEXT), 1 if has_encoder else decoders.LONGEST_RUN)
    keywords = {"dims": dims, "state": None if is_encoder else "auto", "threads": threads, "targets": [options.target]}
    if options.time and not (options.reuse and records.is_file()):
        records.unlink(missing_ok=True)
        luthier.tune(source, path, time=options.time / (1 + has_encoder), **keywords)
    else:
        luthier.compile(source, path, **keywords)  # reads the records beside it, if there are any
    return path


def bandwidth(threads: int) -> float:
    with open_device() as device:
        return device.peak(threads)[1]


def measure(
    model: Model, library: Path, encoder: Path | None, threads: int, rounds: int
) -> list[tuple[Race, list[int]]]:
    """Return each race, with the engines' peak memory at its end."""
    engines = {library: partial(Luthier, encoder=encoder), model.path(): model.reference}
    inputs, context = [make_inputs(0, bool(encoder))], decoders.positions(model.path(), CONTEXT)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(Worker(engine, Setup(path, {}, threads, "host"), inputs)))
            for path, engine in engines.items()
        ]
        return [
            (race, [peak_bytes(worker.pid) for worker in workers])
            for race in races(workers, rounds, context, bool(encoder))
        ]


def rows_of(name: str, options: argparse.Namespace, peaks: dict[int, float]) -> Iterator[tuple[list[str], bool]]:
    """Yield the table's rows for a model, and whether each is right. `peaks` keeps the best bandwidth seen."""
    model, source = MODELS[name], MODELS[name].path()
    library, encoder = build(name, source, options), model.encoder and build(name, model.encoder, options, True)
    weights = weight_bytes(source)
    for threads in options.threads:
        before, results = bandwidth(threads), measure(model, library, encoder, threads, options.rounds)
        peaks[threads] = max(peaks.get(threads, 0), before, bandwidth(threads))
        for race, memory in results:
            read = weights + cache_bytes(source, TRANSCRIPT // 2 if encoder else race.depth)
            read = weight_bytes(model.encoder) + TRANSCRIPT * read if model.encoder else read
            cells = [milliseconds(race.ours), milliseconds(race.theirs), str(Ratio.of(race.theirs, race.ours)), "", ""]
            if model.four_bits and options.llama_cpp:
                work = {"steps": STEPS, "depth": race.depth - STEPS // 2} if race.depth else {"prompt": PROMPT}
                file = llama_cpp.gguf_file(model.origin, options.llama_cpp)
                times, peak = llama_cpp.bench(options.llama_cpp, file, threads, options.rounds, **work)
                cells[-2:], memory = [milliseconds(times), str(Ratio.of(times, race.ours))], [*memory, peak]
            cells += [f"{read / median(race.ours) / peaks[threads]:.0%}", f"{race.error:.0e}"]
            cells += [" / ".join(f"{size / 1e6:.0f}" for size in memory)]
            yield [model.title, race.title, str(threads), *cells], race.error <= model.tolerance


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2])
    on_path = shutil.which("llama-bench")
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        default=on_path and Path(on_path).parent,
        help="the folder with llama-bench and llama-quantize (default: found on PATH)",
    )
    add_shared_flags(parser, tuning="120s")
    options = parser.parse_args(arguments)
    if options.llama_cpp and not (options.llama_cpp / "llama-bench").is_file():
        parser.error(f"{options.llama_cpp} has no llama-bench; give the bin folder of a build of llama.cpp")
    if options.rounds > 40:
        parser.error("the caches grow with each round, so there can be at most 40")
    rows, wrong, peaks = [], set(), {}
    for name in options.models:
        for row, is_right in rows_of(name, options, peaks):
            print(*row, sep=" | ", file=sys.stderr)
            rows.append(row)
            wrong |= set() if is_right else {row[0]}
    print(markdown(HEADER, rows), LEGEND, sep="\n\n", end="\n\n")
    for threads, peak in peaks.items():
        print(f"- Memory on {threads_title(threads)}: at best {peak / 1e9:.1f} GB/s.")
    if options.llama_cpp:
        print(f"- llama.cpp was built for: {llama_cpp.features(options.llama_cpp)}.")
    else:
        print("- llama.cpp did not run: give its folder with --llama-cpp.")
    if wrong:
        print(f"logits differ from ONNX Runtime's: {', '.join(sorted(wrong))}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
