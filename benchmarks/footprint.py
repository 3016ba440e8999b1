"""What a C program pays to open and run ResNet-50: with a Luthier library, and with ONNX Runtime's C API."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.compare import relative_error
from benchmarks.libraries import build_library
from benchmarks.models import Unavailable, make_inputs, model_path
from benchmarks.options import add_shared_flags, positive
from benchmarks.results import TOLERANCE
from benchmarks.table import markdown, threads_title

MODEL = "resnet50"
SOURCES = Path(__file__).with_name("c")
# Title, key in the program's report, scale and format.
FIGURES = (
    ("Peak memory (MB)", "peak_bytes", 1e-6, ".1f"),
    ("Open (ms)", "open_seconds", 1e3, ".0f"),
    ("First run (ms)", "first_run_seconds", 1e3, ".0f"),
    ("Allocations in the first run", "first_run_allocations", 1, ".0f"),
    ("In each later run", "run_allocations", 1, ".0f"),
)


@dataclass(frozen=True)
class Program:
    executable: Path
    files: tuple[Path, ...]  # what must be shipped with it


def build_program(source: str, library: Path, folder: Path, flags: Sequence[str] = ()) -> Path:
    executable = folder / Path(source).stem
    command = [sys.executable, "-m", "ziglang", "cc", "-O2", "-Wall", "-Wextra", "-Werror", "-rdynamic", *flags]
    command += [str(SOURCES / "footprint.c"), str(SOURCES / source), str(library), "-o", str(executable)]
    done = subprocess.run([*command, f"-Wl,-rpath,{folder}"], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{source} did not build:\n{done.stderr[-2000:]}")
    return executable


def luthier_program(library: Path, folder: Path) -> Program:
    header = library.with_suffix(".h").resolve()
    (prefix,) = set(re.findall(r"\bint\s+(\w+)_open\(", header.read_text()))
    (folder / library.name).symlink_to(library.resolve())
    flags = [f'-DLIBRARY_HEADER="{header}"', f"-DENTRY(name)={prefix}_##name"]
    return Program(build_program("with_luthier.c", folder / library.name, folder, flags), (library,))


def onnxruntime_program(folder: Path) -> Program:
    package = find_spec("onnxruntime")
    found = sorted(Path(package.origin).parent.glob("capi/libonnxruntime.so.*")) if package and package.origin else []
    if not found:
        raise Unavailable("no installed onnxruntime wheel holds libonnxruntime.so: pip install -U onnxruntime")
    link = folder / "libonnxruntime.so.1"  # its SONAME
    link.symlink_to(found[0])
    return Program(build_program("with_onnxruntime.c", link, folder), (found[0], model_path(MODEL)))


def run_program(program: Program, threads: int) -> dict[str, Any]:
    (image,) = make_inputs(MODEL).values()
    command = [str(program.executable), str(model_path(MODEL)), str(threads)]
    done = subprocess.run(command, input=image.tobytes(), capture_output=True)
    if done.returncode:
        problem = done.stderr.decode(errors="replace")
        raise Unavailable(f"{program.executable.name} ended with status {done.returncode}: {problem}")
    return dict(json.loads(done.stdout.replace(b"-nan", b"nan").replace(b"nan", b"NaN").replace(b"inf", b"Infinity")))


def weight_bytes() -> int:
    import onnx

    return sum(onnx.numpy_helper.to_array(weight).nbytes for weight in onnx.load(model_path(MODEL)).graph.initializer)


def render(programs: Mapping[str, Program], reports: Mapping[str, Sequence[Mapping[str, Any]]], weights: int) -> str:
    lines = []
    for name, program in programs.items():
        size = sum(file.stat().st_size for file in program.files)
        figures = [format(median(run[key] for run in reports[name]) * scale, form) for _, key, scale, form in FIGURES]
        lines.append([name, *figures, f"{size / 1e6:.1f}", f"{size / weights:.3f}x"])
    return markdown(["Engine", *(figure[0] for figure in FIGURES), "Files (MB)", "Files over weights"], lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    add_shared_flags(parser, tuning="0")
    options = parser.parse_args(arguments)
    try:
        library = build_library(MODEL, options.folder, options.threads, options.target, options.time, options.reuse)
        with tempfile.TemporaryDirectory() as folder:
            programs = {
                "Luthier": luthier_program(library.path, Path(folder)),
                "ONNX Runtime": onnxruntime_program(Path(folder)),
            }
            reports: dict[str, list[dict[str, Any]]] = {name: [] for name in programs}
            for _ in range(options.rounds):
                for name, program in programs.items():
                    reports[name].append(run_program(program, options.threads))
    except (Unavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    difference = relative_error(*([np.array(runs[0]["output"])] for runs in reports.values()))
    weights = weight_bytes()
    print(render(programs, reports, weights))
    print(
        f"\nResNet-50 ({weights / 1e6:.1f} MB of weights), {'tuned' if options.time else 'untuned'}, "
        f"{threads_title(options.threads)}, median of {options.rounds} processes. "
        f"The outputs differ by {difference:.0e} of the largest."
    )
    return int(difference > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
