"""`luthier compare`."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import asdict, replace
from math import inf
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from luthier.cli import flags
from luthier.cli.output import counted, note, print_json, show, show_table, tell, tensor_text, time_text
from luthier.errors import UsageError, listed, quoted
from luthier.options.building import BuildOptions
from luthier.options.paths import as_path
from luthier.options.running import RunOptions
from luthier.options.values import as_seconds

if TYPE_CHECKING:
    from luthier.checking.comparing.findings import Diagnosis, Output, Run

_MOST_NAMED = 8


@flags.with_flags(RunOptions, first=("input", "tolerance"), without=("seed",))
def compare(
    model: flags.ModelPath,
    library: flags.LibraryPath,
    tolerance: Annotated[
        float | None,
        Option(metavar="SHARE", help="The error that still agrees, such as 1e-4. Default: what suits the precision."),
    ] = None,
    consts: flags.Consts = None,
    time: Annotated[str, Option("--time", metavar="TIME", help="How long to time the two. 0 leaves that out.")] = "2s",
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Compare a library's answers and time with ONNX Runtime's.

    If the answers differ, it names the first layer that does, and ends with status 1.
    """
    from luthier.api.building import constants_of
    from luthier.api.sizes import usual_runs
    from luthier.checking.comparing.comparison import EngineComparison
    from luthier.checking.comparing.original import Original
    from luthier.checking.comparing.reference import import_onnxruntime
    from luthier.cli.opening import load_on, open_for
    from luthier.runtime import Model

    if tolerance is not None and not 0 <= tolerance < inf:
        raise UsageError(f"--tolerance is {tolerance}", "give a number of 0 or more, such as 1e-4")
    seconds, options = 0.0 if time in ("0", "0s") else as_seconds(time, "--time"), RunOptions(**keywords)
    source, path = as_path(model, "the model"), as_path(library, "the library")
    if source.suffix == ".so" or path.suffix == ".onnx":
        raise UsageError("the model comes first, and then the library", "write: luthier compare MODEL.onnx LIB.so")
    version, original = import_onnxruntime().__version__, Original(source)
    given = constants_of(BuildOptions.among({"consts": consts}, source))
    with (
        open_for(path, options) if options.devices else nullcontext() as device,
        load_on(device, path, options) as loaded,
    ):
        sizes = [options]
        if options.input is None and loaded.inputs:
            tell("comparing on seeded inputs; --input gives real ones")
            if not (options.dims or options.shapes):  # each plan has kernels of its own
                sizes = [replace(options, dims=dims, shapes=shapes) for dims, shapes in usual_runs(loaded.description)]
        if seconds and not isinstance(loaded, Model):
            note("ONNX Runtime runs on this machine and the library on another, so their times are not compared")
        runs = []
        for size in sizes:
            comparison = EngineComparison(original, loaded, path, size, given, tolerance)
            runs.append(comparison.run(seconds / len(sizes)))
            if not comparison.agrees:
                break
        diagnosis, last = comparison.diagnose(), runs[-1]

    if as_json:
        facts = {"precision": comparison.precision, "variant": loaded.variant, "threads": loaded.threads}
        sized = {"onnxruntime_version": version, "runs": list(map(asdict, runs))}
        print_json(asdict(last) | facts | sized | asdict(diagnosis))
    else:
        show_table(("output", "type", ">error", "verdict"), (_row(output) for run in runs for output in run.outputs))
        if last.speedup:
            engines = (f">Luthier {loaded.variant}", f">ONNX Runtime {version}")
            show()
            show_table((f"on {counted(loaded.threads, 'thread')}", *engines, ">speed"), map(_times, runs))
        limit = f"{last.tolerance:g}" + f", the default for {comparison.precision}" * (tolerance is None)
        show(f"\nthe answers {'agree' if last.agrees else 'DIFFER'}, at a tolerance of {limit}")
        _show_diagnosis(diagnosis)
    if not last.agrees:
        raise Exit(1)


def _times(run: Run) -> list[str]:
    shapes = ", ".join(str(list(shape)) for shape in dict.fromkeys(run.shapes.values()) if shape)
    times = (time_text(value / 1e3) for value in (run.luthier_ms, run.onnxruntime_ms) if value)
    return [shapes, *times, f"{run.speedup:.2f}x"]


def _row(output: Output) -> list[str]:
    verdict = {True: "agrees", False: "DIFFERS", None: "random, so not compared"}[output.agrees]
    error = "-" if output.error is None else f"{output.error:.1e}"
    remark = f": {output.remark}" if output.remark else ""
    return [output.name, tensor_text(output.dtype, output.shape), error, verdict + remark]


def _show_diagnosis(diagnosis: Diagnosis) -> None:
    layer, stale = diagnosis.first_difference, diagnosis.other_weights
    if diagnosis.untraced:
        show(f"the first layer that differs cannot be traced: {diagnosis.untraced}")
    if layer:
        size = f", by {layer.error:.1e}" if layer.error else ""
        show(f"the first layer that differs is node {quoted(layer.name)} ({layer.operator}){size}")
        if layer.remark:
            show(f"  {layer.remark}")
        if layer.kernel:
            show(
                f"  its kernel is {layer.kernel}, {layer.algorithm}" + f", task {layer.task}" * (layer.task is not None)
            )
        if layer.others:
            names = [f"{quoted(node.name)} ({node.operator})" for node in layer.others[-_MOST_NAMED:]]
            rest = f" and {len(layer.others) - len(names)} earlier ones" * (len(layer.others) > len(names))
            show(f"  the cause may also be in nodes whose results it does not keep apart: {', '.join(names)}{rest}")
    if stale is None:
        show("the library's weights have other sizes: it is from another model, other constants or another version")
    elif stale:
        show(
            f"the library's weights are not the model's in {counted(len(stale), 'node')}: {listed(stale, _MOST_NAMED)}"
        )
        show("build it again from this model, or write separate weights again with `luthier weights`")
    elif layer or diagnosis.untraced:
        show("no weight was found to differ; compile without records or --precision, to rule those out")
