"""The steps that `compile`, `tune`, `tasks` and `weights` share: checking the output's path and reading the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from luthier.api.arrays import read_arrays
from luthier.compiler.dump import NO_DUMP, Dump
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.narrow import extend_targets
from luthier.compiler.variants import Chooser, Wanted
from luthier.errors import UsageError
from luthier.graph.fusion import Partition, partition
from luthier.graph.nodes import Graph
from luthier.library.header import prefix_notes
from luthier.options.building import BuildOptions
from luthier.options.paths import refuse_overwriting
from luthier.records import Records, read_records
from luthier.target import Target, host_platform
from luthier.target.extensions import multiplies_signed_bytes
from luthier.toolchain import check_output_path, written_files


def checked_files(options: BuildOptions, platform: str | None, *other_inputs: Path) -> tuple[Path, ...]:
    """Return the files that will be written. Raises if one cannot be, or would replace an input."""
    check_output_path(options.library, options.prefix, platform, options.weights)
    written = written_files(options.library, platform, options.weights)
    refuse_overwriting(written, (*options.sources, *(options.records or ()), *other_inputs))
    return written


def notes_on_prefix(options: BuildOptions) -> tuple[str, ...]:
    return prefix_notes(check_output_path(options.library, options.prefix))


def chooser_for(options: BuildOptions, model: Partition, targets: Sequence[Target]) -> Chooser:
    return Chooser(model, Wanted(targets, bool(options.targets), options.stated_threads, options.precision))


def read_sources(options: BuildOptions, targets: Sequence[Target], dump: Dump = NO_DUMP) -> tuple[Records, Chooser]:
    """Return the records, and a chooser for the model on those forms of the targets that it has a use for."""
    records, model = read_records(options.records or ()), partition_for(options, targets[0].platform, dump)
    return records, chooser_for(options, model, extend_targets(model, targets, options.precision))


def partition_for(options: BuildOptions, platform: str | None = None, dump: Dump = NO_DUMP) -> Partition:
    """Return the model's tasks on that platform, or else on this machine's."""
    if isinstance(options.model, Graph):  # from `te`, which needs no import
        return partition(options.model)
    signed, winograd = multiplies_signed_bytes(platform or host_platform()), not options.no_winograd
    consts = constants_of(options)
    return read_model(options.model, options.shapes, consts, signed, winograd, dump, options.dims, options.state)


def constants_of(options: BuildOptions) -> dict[str, Any]:
    return {name: _read_constant(value) if isinstance(value, Path) else value for name, value in options.consts.items()}


def _read_constant(path: Path) -> Any:
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise UsageError(f"{path} holds {len(arrays)} arrays, and --const takes one", "save it alone with numpy.save")
    return next(iter(arrays.values()))
