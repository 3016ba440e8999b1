"""Times a new process from its start to MiniLM's first result, with each engine's InferenceSession."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.models.published import FILES
from benchmarks.table import markdown
from luthier.folders import cache_folder

ROUNDS = 9
PROGRAM = """\
import importlib, os, sys
import numpy as np

session = importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2])
session.run(None, {tensor.name: np.ones((1, 24), np.int64) for tensor in session.get_inputs()})
os._exit(0)
"""


def main() -> None:
    model = FILES["minilm"].path()
    with tempfile.TemporaryDirectory() as cache:
        # The C runtime is compiled once for all models, and pip compiles Python's bytecode when it installs.
        (own := Path(cache, "luthier")).mkdir(0o700)
        (own / "toolchain").symlink_to(cache_folder())
        settings = {"XDG_CACHE_HOME": cache, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        environment = os.environ | settings | {"ORT_DISABLE_TELEMETRY": "1"}

        def seconds(engine: str) -> float:
            start = perf_counter()
            subprocess.run([sys.executable, "-c", PROGRAM, engine, model], env=environment, check=True)
            return perf_counter() - start

        first, _ = seconds("luthier"), seconds("onnxruntime")
        later, theirs = zip(*((seconds("luthier"), seconds("onnxruntime")) for _ in range(ROUNDS)), strict=True)
    header = ["Luthier, first (s)", "Luthier, later (s)", "ONNX Runtime (s)"]
    print(markdown(header, [[f"{first:.1f}", f"{median(later):.2f}", f"{median(theirs):.2f}"]]))


if __name__ == "__main__":
    main()
