"""Builds or tunes tensors as a model of their own, and calls the library on NumPy arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from numpy.typing import ArrayLike

from luthier.api import compiling
from luthier.api.tuning import TuneResult, Tuning
from luthier.errors import UsageError, listed, quoted
from luthier.graph.builder import GraphBuilder
from luthier.graph.nodes import Graph, Value
from luthier.ir import tensors as ir
from luthier.library.abi import MOST_AXES
from luthier.options.building import BuildOptions, CompileOptions
from luthier.options.paths import PathLike
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.options.values import Duration
from luthier.runtime import load
from luthier.target import parse_targets
from luthier.te.nodes import add_nodes
from luthier.te.tensors import Constant, Tensor, definitions_of
from luthier.toolchain import library_folder

Tensors = Tensor | Sequence[Tensor]
Records = PathLike | Iterable[PathLike] | None


class Function:
    """Machine code for an operator. Call it with an array for each input, and it returns new arrays."""

    def __init__(self, result: compiling.CompileResult, is_single: bool) -> None:
        self._model, self._is_single = load(result.library, result.threads), is_single
        self.tasks: Mapping[str, int] = result.tasks  # how many are "tuned", "transferred" and "default"
        self.untuned_ms = result.untuned_ms if isinstance(result, TuneResult) else None
        self.tuned_ms = result.tuned_ms if isinstance(result, TuneResult) else None

    def __call__(self, *arrays: ArrayLike) -> Any:
        """Run the operator. Returns an array, or a tuple of them if the outputs were given as a list."""
        inputs = self._model.inputs
        if len(arrays) != len(inputs):
            raise UsageError(
                f"expected {len(inputs)} array(s), for {listed(tensor.name for tensor in inputs)}, got {len(arrays)}",
                "pass the inputs alone: the results are returned",
            )
        for tensor, array in zip(inputs, arrays, strict=True):
            if (shape := tuple(getattr(array, "shape", tensor.shape))) != tensor.shape:
                raise UsageError(
                    f"input {quoted(tensor.name)}: expected shape {list(tensor.shape)}, got {list(shape)}",
                    "shapes are fixed: build the operator again for this one",
                )
        results = tuple(
            self._model.run({tensor.name: array for tensor, array in zip(inputs, arrays, strict=True)}).values()
        )
        return results[0] if self._is_single else results


def build(inputs: Tensors, outputs: Tensors, *, records: Records = None, threads: int | None = None) -> Function:
    """Compile for this machine, with schedules from `records` where they have one. Measures nothing."""
    with _options(inputs, outputs, records, threads) as options:
        result = compiling.build(options, parse_targets(options.targets, options.threads), CompileOptions())
        for note in result.notes:
            compiling.LOG.warning("%s", note)
        return Function(result, isinstance(outputs, Tensor))


def tune(
    inputs: Tensors,
    outputs: Tensors,
    *,
    records: Records = None,
    threads: int | None = None,
    time: Duration | None = None,
    trials: int | None = None,
    tuner: str | None = None,
    seed: int | None = None,
) -> Function:
    """Search on this machine, then build. The keywords are those of `luthier.tune`; no `records` keeps none."""
    started = monotonic()
    search = TuneOptions.among({"time": time, "trials": trials, "tuner": tuner, "seed": seed})
    with _options(inputs, outputs, records, threads) as options, Tuning(options, search, DeviceOptions()) as tuning:
        return Function(tuning.run_logged(started), isinstance(outputs, Tensor))


class _OperatorOptions(BuildOptions):
    """For a graph that comes from no ONNX model, and that no shell command can tune."""

    def tune_command(self, flags: Mapping[str, object] | None = None) -> str:
        return "call te.tune with the same tensors and records"


@contextmanager
def _options(inputs: Tensors, outputs: Tensors, records: Records, threads: int | None) -> Iterator[BuildOptions]:
    graph = graph_of(inputs, outputs)
    with library_folder() as folder:
        given = {"threads": threads, "records": records}
        yield _OperatorOptions.among(given, graph, folder / "operator.so")


def graph_of(inputs: Tensors, outputs: Tensors) -> Graph:
    sources, results = definitions_of(inputs, "the inputs"), definitions_of(outputs, "the outputs")
    if not results:
        raise UsageError("there are no outputs", "give a tensor from te.compute, or a list of them")
    for tensor in (*sources, *results):
        if tensor.rank > MOST_AXES:
            raise UsageError(f"{quoted(tensor.name)} has {tensor.rank} axes", f"merge some, to {MOST_AXES} at most")
    builder, names = GraphBuilder(), [str(tensor.name) for tensor in sources]
    values: dict[ir.Tensor, Value] = {}
    for number, (tensor, name) in enumerate(zip(sources, names, strict=True)):
        if tensor.body is not None or isinstance(tensor, Constant) or tensor in values:
            problem = "is listed twice" if tensor in values else "is not a placeholder"
            raise UsageError(f"the input {quoted(name)} {problem}", "list each placeholder once, and the outputs apart")
        is_distinct = len(set(names)) == len(names) and all(map(str.isidentifier, names))
        values[tensor] = builder.input(name if is_distinct else f"{number}", tensor.shape, tensor.dtype)
    try:
        computed = add_nodes(builder, values, results)
    except ValueError as error:
        raise UsageError(str(error), "check the values of the constants") from None
    return builder.finish({f"output {number}": computed[tensor] for number, tensor in enumerate(results)})
