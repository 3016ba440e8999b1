"""Builds Luthier's libraries for the benchmark, each in a fresh process so that its time includes the imports."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.models import CHECKOUT, Unavailable, input_shapes, model_path


@dataclass(frozen=True)
class Library:
    path: Path
    seconds: float  # that compiling or tuning took

    @property
    def flops(self) -> int:
        from luthier.runtime import describe

        return sum(kernel["flops"] for kernel in describe(self.path)["variants"][0]["plans"][0]["kernels"])


def build_library(
    model: str,
    folder: Path,
    threads: int,
    target: str,
    tuning: float,
    reuse: bool = False,
    precision: str = "f32",
    checkout: Path = CHECKOUT,
) -> Library:
    """Tune for `tuning` seconds from no records, or compile if that is 0, with the Luthier in `checkout`."""
    name = model if precision == "f32" else f"{model}-{precision}"
    path = folder / f"{name}-{target}-{threads}-{f'tuned{tuning:g}s' if tuning else 'untuned'}.so"
    note = path.with_suffix(".build.json")
    if not (reuse and path.is_file() and note.is_file()):
        folder.mkdir(parents=True, exist_ok=True)
        # Records of an earlier run would be resumed from, and the time would no longer be the whole budget.
        for stale in (note, *folder.glob(f"{path.stem}.*records.jsonl")):
            stale.unlink(missing_ok=True)
        options = {"shapes": input_shapes(model), "threads": threads, "targets": [target], "precision": precision}
        request = json.dumps([str(model_path(model)), str(path.resolve()), tuning, options])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (checkout / "src", CHECKOUT)))}
        done = subprocess.run(
            [sys.executable, "-m", __name__, request], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise Unavailable(f"building it ended with status {done.returncode}: {done.stderr[-300:]}")
        note.write_text(done.stdout)
    return Library(path, json.loads(note.read_text())["seconds"])


def _build(source: str, path: str, tuning: float, options: dict[str, Any]) -> float:
    start = time.perf_counter()
    import luthier

    if tuning:
        luthier.tune(source, path, time=tuning, **options)
    else:
        luthier.compile(source, path, **options)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(json.dumps({"seconds": _build(*json.loads(sys.argv[1]))}))
