"""What deployment costs: variants in one library, denormal weights, lost or shared cores, long use, and Python."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import onnx
from onnx import helper, numpy_helper

import luthier
from benchmarks.compare import DISTINCT_INPUTS, TURN_SECONDS, relative_error
from benchmarks.engines import Setup, open_luthier
from benchmarks.models import MODELS, Arrays, Unavailable, input_shapes, make_inputs, model_path
from benchmarks.options import positive
from benchmarks.results import TOLERANCE, Ratio, milliseconds
from benchmarks.table import markdown, threads_title
from benchmarks.worker import Worker
from luthier.library import abi
from luthier.toolchain.sources import INCLUDE_FOLDER

LARGE_MODEL = "resnet50"
BRISK_MODEL = "mobilenetv2"  # its short kernels make threads meet often
THREADS = (1, 2)
REPETITIONS = {"runs": 100_000, "opens": 1_000, "loads": 1_000}
CALLS = 500  # of a tiny model, in one sample

Groups = Mapping[str, Sequence[Worker]]  # the workers of a group run at the same time
Times = Mapping[str, Sequence[float]]


def convolution(channels: int, side: int, weight: float) -> onnx.ModelProto:
    nodes = [helper.make_node("Conv", ["x", "w"], ["sum"], pads=[1] * 4), helper.make_node("Relu", ["sum"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, channels, side, side)) for name in "xy")
    weights = numpy_helper.from_array(np.full((channels, channels, 3, 3), weight, np.float32), "w")
    graph = helper.make_graph(nodes, "convolution", [x], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])


@contextmanager
def started(inputs: Sequence[Arrays], groups: Mapping[str, Sequence[tuple[Path, int]]]) -> Iterator[Groups]:
    """Start a process for each library and thread count."""
    with ExitStack() as stack:

        def start(library: Path, threads: int) -> Worker:
            return stack.enter_context(closing(Worker(open_luthier, Setup(library, {}, threads, "host"), inputs)))

        yield {name: [start(*member) for member in members] for name, members in groups.items()}


def alternate(groups: Groups, rounds: int, summary: Callable[[list[float]], float] = median) -> Times:
    """Return each group's seconds in each round. The groups take turns."""
    times: dict[str, list[float]] = {name: [] for name in groups}
    with ThreadPoolExecutor() as executor:
        for number in range(rounds):
            for name in list(groups)[:: -1 if number % 2 else 1]:
                samples = executor.map(lambda worker: worker.time(TURN_SECONDS), groups[name])
                times[name].append(mean(map(summary, samples)))
    return times


def comparison(title: str, times: Times) -> str:
    latencies = ", ".join(f"{name} {milliseconds(rounds)} ms" for name, rounds in times.items())
    return f"{title}: {latencies}, {Ratio.of(*times.values())}"


def require_agreement(groups: Groups) -> None:
    first, *others = (worker.outputs for workers in groups.values() for worker in workers)
    if (difference := max(relative_error(other, first) for other in others)) > TOLERANCE:
        raise Unavailable(f"the outputs of {' and '.join(groups)} differ by {difference:.0e} of the largest")


def variants(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    inputs = [make_inputs(LARGE_MODEL, seed) for seed in range(DISTINCT_INPUTS)]
    libraries = {target: folder / f"{target}.so" for target in ("x86-64", "host")}
    source, shapes, lines = model_path(LARGE_MODEL), input_shapes(LARGE_MODEL), []
    for threads in THREADS:
        for target, path in libraries.items():
            luthier.compile(source, path, targets=[target], shapes=shapes, threads=threads, records=options.records)
        with started(inputs, {target: [(path, threads)] for target, path in libraries.items()}) as groups:
            require_agreement(groups)
            times = alternate(groups, options.rounds).values()
        sizes = [f"{path.stat().st_size / 1e6:.2f}" for path in libraries.values()]
        lines.append([threads_title(threads), *map(milliseconds, times), str(Ratio.of(*times)), *sizes])
    title = f"{MODELS[LARGE_MODEL].title}, {'from records' if options.records else 'untuned'}"
    yield markdown([title, "`x86-64` (ms)", "`host` (ms)", "Time over `host`'s", "`x86-64` (MB)", "`host` (MB)"], lines)


def denormals(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    inputs = [{"x": np.random.default_rng(seed).random((1, 64, 56, 56), np.float32)} for seed in range(DISTINCT_INPUTS)]
    libraries = {weight: folder / f"convolution{weight}.so" for weight in ("1e-40", "1e-2")}
    for threads in THREADS:
        for weight, path in libraries.items():
            luthier.compile(convolution(64, 56, float(weight)), path, threads=threads)
        with started(inputs, {f"weights {weight}": [(path, threads)] for weight, path in libraries.items()}) as groups:
            yield comparison(f"3x3 convolution, 56x56x64, {threads_title(threads)}", alternate(groups, options.rounds))


def cores(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    """Both sides run one library, so only the threads differ. Means are compared, since a median would hide stalls."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise Unavailable("losing a core cannot be measured with only one")
    inputs, library = [make_inputs(BRISK_MODEL, seed) for seed in range(DISTINCT_INPUTS)], folder / "brisk.so"
    luthier.compile(model_path(BRISK_MODEL), library, shapes=input_shapes(BRISK_MODEL), threads=2)
    for title, processes in (("cores shrunk to one after open", 1), ("two processes on two cores", 2)):
        with started(inputs, {threads_title(count): [(library, count)] * processes for count in (2, 1)}) as groups:
            require_agreement(groups)
            for worker in (worker for workers in groups.values() for worker in workers):
                for thread in os.listdir(f"/proc/{worker.pid}/task"):
                    os.sched_setaffinity(int(thread), allowed[-processes:])
            yield comparison(f"{MODELS[BRISK_MODEL].title}, {title}", alternate(groups, options.rounds, mean))


def build_endurance(folder: Path) -> Path:
    source, program = Path(__file__).with_name("c") / "endurance.c", folder / "endurance"
    _output_of(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-I", INCLUDE_FOLDER, source, "-ldl", "-o", program])
    return program


def holdings(program: Path, library: Path, kind: str, count: int) -> list[dict[str, int]]:
    """Return what a C program holds before and after `count` repetitions."""
    return list(json.loads(_output_of([program, library, kind, str(count)])))


def _output_of(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{command[0]} ended with status {done.returncode}: {done.stderr[-2000:]}")
    return done.stdout


def memory(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    program, library, lines = build_endurance(folder), folder / "small.so", []
    luthier.compile(convolution(16, 14, 1e-2), library, threads=2)
    for kind, count in REPETITIONS.items():
        before, after = holdings(program, library, kind, count)
        lines.append([f"{count:,} {kind}", *(f"{before[key]:,} ({after[key] - before[key]:+,})" for key in before)])
    header = ["3x3 convolution, 14x14x16, 2 threads", *(key.replace("_", " ").capitalize() for key in before)]
    yield f"\n{markdown(header, lines)}"


def tiny(inputs: int, outputs: int) -> onnx.ModelProto:
    """Each output is an element-wise function of the first input and the last."""
    fed, made = (
        [helper.make_tensor_value_info(f"{letter}{number}", onnx.TensorProto.FLOAT, (1, 8)) for number in range(count)]
        for letter, count in (("x", inputs), ("y", outputs))
    )
    nodes = [
        helper.make_node(operator, [fed[0].name, fed[-1].name], [result.name])
        for operator, result in zip(("Add", "Mul"), made, strict=False)
    ]
    return helper.make_model(helper.make_graph(nodes, "tiny", fed, made), opset_imports=[helper.make_opsetid("", 13)])


def calls(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    """Python and a loop in C take turns in one process. Each gives its fastest sample, since noise only adds."""
    source, repeater, lines = Path(__file__).with_name("c") / "repeat.c", folder / "repeat.so", []
    _output_of(
        ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", INCLUDE_FOLDER, source, "-o", repeater]
    )
    repeat = ctypes.CDLL(str(repeater)).repeat
    for inputs, outputs in ((1, 1), (2, 1), (2, 2)):
        library = folder / f"tiny{inputs}{outputs}.so"
        luthier.compile(tiny(inputs, outputs), library, threads=1)
        table = abi.CTable.in_dll(ctypes.CDLL(str(library)), abi.TABLE_SYMBOL)
        context = ctypes.c_void_p()
        if table.open(abi.COptions(ctypes.sizeof(abi.COptions), 1), context, None):
            raise Unavailable(f"{library} does not open")
        in_c = partial(repeat, ctypes.byref(table), context, CALLS)
        if in_c():
            raise Unavailable(f"{library} does not run")
        with luthier.load(library, threads=1) as model:
            arrays = {tensor.name: np.ones(tensor.shape, tensor.dtype) for tensor in model.inputs}
            in_python = timeit.Timer("model.run(arrays)", globals={"model": model, "arrays": arrays})
            samples = [(in_python.timeit(CALLS), timeit.timeit(in_c, number=1)) for _ in range(10 * options.rounds)]
        table.close(context)
        python, plain = (1e6 * min(seconds) / CALLS for seconds in zip(*samples, strict=True))
        lines.append([f"{inputs} in, {outputs} out", *(f"{time:.2f}" for time in (python, plain, python - plain))])
    yield f"\n{markdown(['Tensors of 8 floats', 'Python (us)', 'C (us)', 'Difference (us)'], lines)}"


PARTS = {part.__name__: part for part in (variants, denormals, cores, memory, calls)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--records", type=Path, action="append", help="ResNet-50's, for both of its libraries")
    parser.add_argument("--rounds", type=positive, default=21, help="times that two sides alternate (default 21)")
    options = parser.parse_args(arguments)
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name in options.parts:
                for line in PARTS[name](Path(folder), options):
                    print(line, flush=True)
    except (Unavailable, luthier.LuthierError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
