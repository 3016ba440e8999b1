"""`luthier run`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from luthier.cli import flags
from luthier.cli.output import print_json, printable, show, show_table, tell, tensor_text
from luthier.options.paths import as_path, refuse_overwriting
from luthier.options.running import RunOptions

if TYPE_CHECKING:
    from numpy.typing import NDArray


@flags.with_flags(RunOptions, first=("input", "output"))
def run(
    library: flags.LibraryPath,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="OUT.npz", help="Saves the outputs by name, or a single one as .npy."),
    ] = None,
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Run one inference."""
    from luthier.api.arrays import check_arrays_path, write_arrays
    from luthier.api.inputs import model_inputs
    from luthier.cli.opening import load_on, open_for

    path, options = as_path(library, "the library"), RunOptions(**keywords)
    destination = None if output is None else as_path(output, "--output")
    with (
        open_for(path, options) if options.devices else nullcontext() as device,
        load_on(device, path, options) as model,
    ):
        if destination:
            refuse_overwriting([destination], filter(None, (path, options.input, options.weights)))
            check_arrays_path(destination, [tensor.name for tensor in model.outputs])
        if options.input is None and model.inputs:
            tell("running on seeded inputs; --input gives real ones")
        # A run that tries seeded inputs is the one to show: a second would draw other random numbers.
        tried: list[dict[str, NDArray[Any]]] = []
        inputs = model_inputs(model, options, lambda candidate: tried.append(model.run(candidate)))
        outputs = tried[0] if tried else model.run(inputs)
    if destination:
        write_arrays(destination, outputs)
    summaries = [_summary(name, array) for name, array in outputs.items()]
    if as_json:
        print_json({"variant": model.variant, "threads": model.threads, "outputs": summaries, "output": destination})
        return
    show_table(("output", "type", ">min", ">max", ">mean", ">NaN or inf"), map(_row, summaries))
    if destination:
        show(f"wrote {printable(destination)}")


def _summary(name: str, array: NDArray[Any]) -> dict[str, Any]:
    """Return an output's type and shape, and the statistics of its finite values."""
    import numpy as np

    finite = array[np.isfinite(array)]
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "mean": float((finite.astype(np.float64) / finite.size).sum()) if finite.size else None,
        "not_finite": array.size - finite.size,
    }


def _row(summary: dict[str, Any]) -> list[object]:
    statistics = ("-" if summary[key] is None else f"{summary[key]:.6g}" for key in ("min", "max", "mean"))
    return [summary["name"], tensor_text(summary["dtype"], summary["shape"]), *statistics, summary["not_finite"]]
