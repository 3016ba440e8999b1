"""What more shapes, or ranges, cost MiniLM: time and memory to compile, and memory to run beside ONNX Runtime."""

import argparse
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from numpy.typing import NDArray

from benchmarks.models import MODELS, Unavailable, make_inputs, model_path
from benchmarks.options import positive
from luthier.checking.comparing.reference import open_session

MODEL = "minilm"
SHAPES = [(batch, tokens) for batch in (1, 2, 4, 8) for tokens in (128, 64, 32, 16)]
COUNTS = (1, 8, 16)
RANGES = "1..32,1..512"

Result = TypeVar("Result")


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """Return this process's peak resident memory. That of `getrusage` would include its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def compile_model(shapes: object, library: Path, threads: int) -> tuple[float, float, float]:
    """Return the seconds, CPU seconds and peak megabytes of compiling with these shapes for each input."""
    started = time.perf_counter()
    import luthier

    luthier.compile(model_path(MODEL), library, shapes=dict.fromkeys(MODELS[MODEL].shapes, shapes), threads=threads)
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return time.perf_counter() - started, sum(usage.ru_utime + usage.ru_stime for usage in usages), peak_megabytes()


def run_model(library: Path | None, threads: int, shapes: list[tuple[int, ...]]) -> tuple[float, list[NDArray[Any]]]:
    """Return the peak megabytes of running every shape, and a sample of each output. No library means ONNX Runtime."""
    if library:
        import luthier

        model = luthier.load(library, threads)
    else:
        session = open_session(model_path(MODEL), threads)
    samples = []
    for shape in shapes * 2:  # ONNX Runtime plans a shape's memory in its second run
        feed = make_inputs(MODEL, 0, dict.fromkeys(MODELS[MODEL].shapes, shape))
        outputs = model.run(feed).values() if library else session.run(None, feed)
        samples += [output.ravel()[::101].copy() for output in outputs]
        del outputs
    return peak_megabytes(), samples


def main(arguments: list[str] | None = None) -> int:
    # Imported here, so that the measured processes do not carry them.
    from benchmarks.compare import relative_error
    from benchmarks.results import TOLERANCE
    from benchmarks.streams import STREAMS
    from benchmarks.table import markdown, threads_title

    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=3, help="processes for each compile (default 3)")
    options = parser.parse_args(arguments)
    threads = options.threads
    try:
        model_path(MODEL)
    except Unavailable as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    stream = [STREAMS[MODEL].shape_at(sizes) for sizes in STREAMS[MODEL].sizes()]
    cases = {str(count): (SHAPES[:count], SHAPES[:count]) for count in COUNTS} | {RANGES: (RANGES, stream)}
    lines, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "model.so"
        for name, (built, run) in cases.items():
            rounds = [in_new_process(compile_model, built, library, threads) for _ in range(options.rounds)]
            seconds, cpu_seconds, peak = (median(figures) for figures in zip(*rounds, strict=True))
            own, outputs = in_new_process(run_model, library, threads, run)
            peer, expected = in_new_process(run_model, None, threads, run)
            errors.append(relative_error(outputs, expected))
            megabytes = (peak, library.stat().st_size / 1e6, own, peer)
            lines.append([name, f"{seconds:.1f}", f"{cpu_seconds:.1f}", *(f"{size:.0f}" for size in megabytes)])
    header = ["Shapes", "Compile (s)", "CPU (s)", "Compiling (MB)", "File (MB)", "Running (MB)", "ONNX Runtime (MB)"]
    print(markdown(header, lines))
    print(
        f"\n{MODELS[MODEL].title}, untuned, {threads_title(threads)}, median of {options.rounds} compiles. "
        f"The outputs differ from ONNX Runtime's by {max(errors):.0e} of the largest."
    )
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
