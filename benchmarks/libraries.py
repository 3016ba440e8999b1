"""Builds Luthier's libraries for the benchmark, each in a fresh process so that its time includes the imports."""

import json
import multiprocessing
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.models import Unavailable, input_shapes, model_path


@dataclass(frozen=True)
class Library:
    path: Path
    seconds: float  # that compiling or tuning took

    @property
    def flops(self) -> int:
        from luthier.runtime import describe

        return sum(kernel["flops"] for kernel in describe(self.path)["variants"][0]["plans"][0]["kernels"])


def build_library(
    model: str, folder: Path, threads: int, target: str, tuning: float, reuse: bool = False, precision: str = "f32"
) -> Library:
    """Tunes for `tuning` seconds from no records, or compiles if that is 0."""
    name = model if precision == "f32" else f"{model}-{precision}"
    path = folder / f"{name}-{target}-{threads}-{f'tuned{tuning:g}s' if tuning else 'untuned'}.so"
    note = path.with_suffix(".build.json")
    if not (reuse and path.is_file() and note.is_file()):
        folder.mkdir(parents=True, exist_ok=True)
        # Records of an earlier run would be resumed from, and the time would no longer be the whole budget.
        for stale in (note, *folder.glob(f"{path.stem}.*records.jsonl")):
            stale.unlink(missing_ok=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                seconds = pool.submit(
                    _build, model, model_path(model), path, threads, target, tuning, precision
                ).result()
            except BrokenExecutor as error:
                raise Unavailable("the process that was building it died") from error
        note.write_text(json.dumps({"seconds": seconds}))
    return Library(path, json.loads(note.read_text())["seconds"])


def _build(model: str, source: Path, path: Path, threads: int, target: str, tuning: float, precision: str) -> float:
    start = time.perf_counter()
    import luthier

    options: dict[str, Any] = {"shapes": input_shapes(model), "threads": threads, "targets": [target]}
    if precision != "f32":
        options["precision"] = precision
    try:
        if tuning:
            luthier.tune(source, path, time=tuning, **options)
        else:
            luthier.compile(source, path, **options)
    except Exception as error:
        raise Unavailable(f"{type(error).__name__}: {error}") from error
    return time.perf_counter() - start
