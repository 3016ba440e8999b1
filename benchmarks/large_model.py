"""The time and memory to compile a decoder of Llama 3.2 1B's shape, and the memory to run it against ONNX Runtime's."""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.models.llama import Llama, decoder
from benchmarks.options import positive

PROMPT, STEPS = 32, 8
DIMS = (
    "batch_size=1",
    "sequence_length=1..512@1,128",
    "past_sequence_length=0..2047@256,0",
    "total_sequence_length=1..2048@257,128",
)


def write_model(llama: Llama, path: Path, is_inline: bool) -> None:
    onnx.save(decoder(llama), path, save_as_external_data=not is_inline, location=f"{path.name}.data")


def _status(process: int | str, field: str) -> int:
    """Return a field of a process's status in bytes, or 0 if the process has ended."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(field)), 0)


def tree_bytes(process: int) -> int:
    """Return the resident memory of a process and all its descendants."""
    with suppress(OSError):
        lists = Path(f"/proc/{process}/task").glob("*/children")
        children = [int(word) for file in lists for word in file.read_text().split()]
        # A child shares its parent's memory until it starts its own program.
        own = Path(f"/proc/{process}/cmdline").read_bytes()
        started = [child for child in children if Path(f"/proc/{child}/cmdline").read_bytes() != own]
        return _status(process, "VmRSS") + sum(map(tree_bytes, started))
    return 0


def compile_model(model: Path, library: Path, weights: str) -> tuple[float, int]:
    """Return the seconds that `luthier compile` takes, and the most memory that it and its tools hold at once."""
    flags = ["-o", str(library), "--weights", weights, *(f"--dim={dim}" for dim in DIMS)]
    start, peak = time.monotonic(), 0
    with subprocess.Popen([sys.executable, "-m", "luthier", "compile", str(model), *flags]) as process:
        while process.poll() is None:
            peak = max(peak, tree_bytes(process.pid))
            time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    return time.monotonic() - start, peak


def generate(llama: Llama, path: Path) -> tuple[float, int]:
    """Open a library or a model, and run a prompt and some steps. Return the seconds to open, and the peak memory."""
    if path.suffix == ".onnx":
        from luthier.checking.comparing.reference import import_onnxruntime, open_session

        import_onnxruntime()  # before the clock starts
        start, session = time.monotonic(), open_session(path)
        names = [output.name for output in session.get_outputs()]

        def run(inputs: Any) -> Any:
            return dict(zip(names, session.run(None, inputs), strict=True))
    else:
        from luthier import load

        start, run = time.monotonic(), load(path).run
    seconds, total = time.monotonic() - start, 0
    parts = [f"{layer}.{part}" for layer in range(llama.layers) for part in ("key", "value")]
    outputs = {f"present.{part}": np.zeros((1, llama.key_heads, 0, llama.head_size), np.float32) for part in parts}
    for length in (PROMPT, *(1,) * STEPS):
        total += length
        tokens = np.random.default_rng(total).integers(llama.vocabulary, size=(1, length))
        cache = {f"past_key_values.{part}": outputs[f"present.{part}"] for part in parts}
        outputs = run({"input_ids": tokens, "attention_mask": np.ones((1, total), np.int64), **cache})
    return seconds, _status("self", "VmHWM")


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("--layers", type=positive, default=Llama.layers)
    parser.add_argument("--bits", type=int, choices=(4, 32), default=4)
    parser.add_argument("--inline", action="store_true", help="keep the weights in the .onnx file, up to 2 GB")
    parser.add_argument("--weights", choices=("embed", "separate"), default="embed")
    options = parser.parse_args()
    llama = Llama(layers=options.layers, bits=options.bits)
    with tempfile.TemporaryDirectory() as folder:
        model, library = Path(folder, "llama.onnx"), Path(folder, "llama.so")
        in_new_process(write_model, llama, model, options.inline)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        seconds, peak = compile_model(model, library, options.weights)
        print(f"compile: {seconds:.1f} s and {peak / 1e6:.0f} MB, {peak / size:.2f}x the model's {size / 1e6:.0f} MB")
        for engine, path in (("Luthier", library), ("ONNX Runtime", model)):
            seconds, peak = in_new_process(generate, llama, path)
            print(f"{engine}: opens in {seconds:.2f} s, and generates in {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
