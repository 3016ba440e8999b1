"""The auto-scheduler against the templates, and against ONNX Runtime where there is no template.

Each case is a model of one layer, built untuned and timed whole, changes of layout included. The two sides take
turns, and each side's time is its fastest run. Run it with `python -m benchmarks.automatic`.
"""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from luthier.checking.comparing.reference import TAKING_TURNS, open_session
from luthier.checking.comparing.timing import time_in_turns
from luthier.compiler.pipeline import Assembler, build_library, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.graph.tasks import Task
from luthier.runtime import load
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import space_defaults
from luthier.schedules.space import Instance, Layouts
from luthier.target import Target, parse_target

Run = Callable[[], np.ndarray]
ONNX_RUNTIME = "ONNX Runtime"


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    source: tuple[int, ...]
    weight: tuple[int, ...]
    rival: str  # a template, or ONNX Runtime
    goal: float  # the least share of the rival's speed
    relu: bool = False
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def model(self) -> onnx.ModelProto:
        weight = np.random.default_rng(1).standard_normal(self.weight, np.float32)
        nodes = [helper.make_node(self.operator, ["x", "w"], ["product" if self.relu else "y"], **self.attributes)]
        nodes += [helper.make_node("Relu", ["product"], ["y"])] if self.relu else []
        source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.source)
        result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "layer", [source], [result], [numpy_helper.from_array(weight, "w")])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


CASES = (
    Case("matmul 512x512x512", "MatMul", (512, 512), (512, 512), "matmul", 0.85),
    Case("conv3x3+relu 64x56x56", "Conv", (1, 64, 56, 56), (64, 64, 3, 3), "direct", 0.85, True, {"pads": [1] * 4}),
    Case(
        "transposed conv3x3/2 128x28x28 -> 64x56x56",
        "ConvTranspose",
        (1, 128, 28, 28),
        (128, 64, 3, 3),
        ONNX_RUNTIME,
        1.0,
        attributes={"pads": [1] * 4, "strides": [2, 2], "output_padding": [1, 1]},
    ),
    Case(
        "conv3x3x3+relu 32x16x28x28",
        "Conv",
        (1, 32, 16, 28, 28),
        (32, 32, 3, 3, 3),
        ONNX_RUNTIME,
        1.0,
        True,
        {"pads": [1] * 6},
    ),
)


class OneSpace(Costs):
    """Offers every task the defaults of one schedule space alone."""

    def __init__(self, target: Target, space: str) -> None:
        super().__init__(target)
        self._space = SPACES[space]

    def defaults(self, task: Task) -> Mapping[Layouts, Instance]:
        return {instance.schedule.layouts: instance for instance in space_defaults(self._space, task, self.target)}


def luthier_run(model: onnx.ModelProto, x: np.ndarray, space: str, threads: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "layer.so"
        partition = read_model(model)
        build_library(Assembler(partition), [choose(partition, OneSpace(parse_target("host", threads), space))], path)
        library = load(path, threads)
    return lambda: library.run({"x": x})["y"]


def onnx_runtime_run(model: onnx.ModelProto, x: np.ndarray, threads: int) -> Run:
    session = open_session(model.SerializeToString(), threads, TAKING_TURNS)
    return lambda: session.run(None, {"x": x})[0]


def measure(case: Case, threads: int, seconds: float) -> list[float]:
    """Return the auto-scheduler's time and its rival's, after checking both results against ONNX Runtime's."""
    model, x = case.model(), np.random.default_rng(0).standard_normal(case.source, np.float32)
    reference = onnx_runtime_run(model, x, threads)
    rival = reference if case.rival == ONNX_RUNTIME else luthier_run(model, x, case.rival, threads)
    runs, expected = (luthier_run(model, x, "automatic", threads), rival), reference()
    for run in runs:
        np.testing.assert_allclose(run(), expected, rtol=0, atol=1e-5 * np.abs(expected).max(), err_msg=case.name)
    engines = {side: (call, [run]) for side, run in zip(("ours", "theirs"), runs, strict=True)}
    return list(map(min, time_in_turns(engines, seconds).values()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.automatic", description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="for each case and thread count")
    options = parser.parse_args()
    print("| Layer | Threads | Auto-scheduler | Rival | Its time | Speed | Goal |\n|---|---|---|---|---|---|---|")
    for case in CASES:
        for threads in options.threads:
            ours, theirs = measure(case, threads, options.seconds)
            rival = case.rival if case.rival == ONNX_RUNTIME else f"{case.rival} template"
            verdict = f"{case.goal:.0%}, {'met' if theirs / ours >= case.goal else 'missed'}"
            cells = (
                case.name,
                threads,
                f"{ours * 1e3:.2f} ms",
                rival,
                f"{theirs * 1e3:.2f} ms",
                f"{theirs / ours:.0%}",
            )
            print("|", " | ".join(map(str, (*cells, verdict))), "|", flush=True)


if __name__ == "__main__":
    main()
