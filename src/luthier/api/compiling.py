"""`luthier.compile`: a library from records and defaults, with nothing measured."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from luthier.errors import UsageError
from luthier.options.building import BuildOptions, CompileKeywords, CompileOptions
from luthier.options.declaring import with_keywords
from luthier.options.paths import PathLike
from luthier.resolver.targets import targets_without_device
from luthier.target import Target, architecture, host_platform, host_processors, usable_cores

if TYPE_CHECKING:
    from onnx import ModelProto

    from luthier.compiler.variants import Variants
    from luthier.graph.fusion import Partition

LOG = logging.getLogger("luthier")


@dataclass(frozen=True)
class CompileResult:
    library: Path
    header: Path
    variants: tuple[str, ...]
    threads: int  # that the kernels were planned for
    tasks: Mapping[str, int]  # how many are "tuned", "transferred" and "default", over all variants
    seconds: float
    notes: tuple[str, ...]
    files: tuple[Path, ...] = field(default=(), kw_only=True)  # all that were written, the library first
    fleet: Mapping[str, Any] | None = field(default=None, kw_only=True)  # the matrix of plans against devices
    state: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # the outputs that are kept, by their inputs


@with_keywords(BuildOptions, CompileOptions)
def compile(model: PathLike | ModelProto, output: PathLike, **keywords: Unpack[CompileKeywords]) -> CompileResult:
    """Build the library `output` and its header, from records where there are any and from defaults elsewhere.

    The keywords are the flags of `luthier compile`. Without `records`, OUT.records.jsonl is read if it exists.
    Notes go to the logger "luthier" as well as into the result.
    """
    options = BuildOptions.among(keywords, model, output)
    result = build(options, targets_without_device(options), CompileOptions.among(keywords))
    for note in result.notes:
        LOG.warning("%s", note)
    return result


def build(options: BuildOptions, targets: Sequence[Target], compile_options: CompileOptions) -> CompileResult:
    """Read the model and the records, resolve the variants, and run the pipeline."""
    started = time.monotonic()
    from luthier.api.building import checked_files, notes_on_prefix, read_sources
    from luthier.compiler.dump import Dump
    from luthier.compiler.pipeline import Assembler, build_library
    from luthier.resolver.variants import resolve_variants

    files, steps = checked_files(options, targets[0].platform), Dump(compile_options.dump)
    options = replace(options, records=options.records_to_read or options.records)
    records, chooser = read_sources(options, targets, steps)
    command, device = suggested_tune(options, targets), local_identity(options.cores)
    variants = resolve_variants(chooser, records, device)
    # In a fleet's records, it is enough that what was asked for is tuned, if some other device is not.
    if compile_options.strict and _untuned(variants) and _untuned(chooser.for_targets(records, device)):
        causes = (*variants.skipped, *variants.untuned) or ("there are no records",)
        raise UsageError(
            "\n".join((f"--strict needs a record for every task, and {_untuned(variants)} lack one", *causes)),
            f"leave --strict out, or run: {command}",
        )
    assembler = Assembler(chooser.partition, steps)
    layer_notes = build_library(
        assembler, variants.choices, options.library, options.prefix, options.weights, variants.fleet
    )
    notes = (*record_notes(variants, command), *notes_on_prefix(options), *variants.notes, *layer_notes)
    return built(chooser.partition, variants, files, time.monotonic() - started, notes)


def built(
    model: Partition, variants: Variants, files: tuple[Path, ...], seconds: float, notes: tuple[str, ...]
) -> CompileResult:
    names = tuple(choice.name for choice in variants.choices)
    targets = [choice.selection.target for choice in variants.choices if not choice.known]
    threads = next((target.threads for target in targets if not target.gpu), 1)
    header, tasks = files[0].with_suffix(".h"), variants.counts
    return CompileResult(
        files[0], header, names, threads, tasks, seconds, notes, files=files, fleet=variants.fleet, state=model.state
    )


def _untuned(variants: Variants) -> int:
    return variants.counts["transferred"] + variants.counts["default"]


def suggested_tune(options: BuildOptions, targets: Sequence[Target]) -> str:
    """Return the command that would tune this build, with a device if this machine cannot run it."""
    platform = targets[0].platform
    if architecture(platform) == architecture(host_platform()) and platform != "aarch64-android":
        return options.tune_command()
    return options.tune_command({"--device": "adb" if platform.endswith("android") else "ssh:HOST"})


def local_identity(cores: str | None = None) -> str:
    """Return this machine's name in records, without starting the agent."""
    return host_processors(cores).identity(usable_cores(cores))


def record_notes(variants: Variants, command: str) -> tuple[str, ...]:
    """Return the records that were skipped, then what is not tuned, with the command that would tune it."""
    notes = (*variants.skipped, *(f"{note}\nto tune: {command}" for note in variants.untuned))
    if variants.fleet and variants.untuned:
        notes += ("the records are a fleet's, so give that command a --device for each device",)
    return notes
