"""`luthier tune`."""

from dataclasses import asdict
from time import monotonic
from typing import Any

from typer import Exit

from luthier.api.tuning import TuneResult, Tuning
from luthier.cli import flags
from luthier.cli.compile import show_built
from luthier.cli.output import (
    INTERRUPTED,
    announce_targets,
    note,
    print_json,
    printable,
    show,
    tell,
    time_text,
    trials_text,
)
from luthier.options.building import BuildOptions
from luthier.options.tuning import DeviceOptions, TuneOptions


@flags.with_flags(BuildOptions, DeviceOptions, TuneOptions, first=("time", "trials"))
def tune(model: flags.ModelPath, output: flags.LibraryOutput, as_json: flags.Json = False, **keywords: Any) -> None:
    """Search for fast kernels, then build a library.

    Every trial is appended to the records, so running it again resumes. Ctrl-C builds from the best so far.
    """
    started = monotonic()
    from luthier.cli.progress import display

    options = BuildOptions.among(keywords, model, output)
    with Tuning(options, TuneOptions.among(keywords), DeviceOptions.among(keywords)) as tuning:
        for station in tuning.stations:
            link, is_alone = station.device.link, len(tuning.stations) == 1
            source = None if link.is_local and is_alone else f"{link.name}: {station.device.identity}"
            announce_targets(
                tuning.targets if is_alone else station.targets, detected=not options.targets, device=source
            )
            for facts in dict.fromkeys(station.device.gpu(target.gpu.api) for target in station.targets if target.gpu):
                caveat = ", which runs on the processor and says nothing about a GPU's speed" * facts.is_processor
                tell(f"GPU {facts.index} of {link.name}: {facts.name}{caveat}")
        with display() as observer:
            result = tuning.run(observer, started)
    if result.interrupted:
        note("the library is built from the best schedules so far")
    if as_json:
        print_json(asdict(result))
    else:
        _show_result(result, keywords["input"])
        show_built(result, tuning.targets)
    if result.interrupted:
        raise Exit(INTERRUPTED)


def _show_result(result: TuneResult, inputs: str | None) -> None:
    show(f"measured {trials_text(result.trials, result.failures)}, recorded in {printable(result.records)}")
    if result.untuned_ms and result.tuned_ms:
        untuned, tuned = time_text(result.untuned_ms / 1e3), time_text(result.tuned_ms / 1e3)
        caveat = ", under emulation, which says nothing about real hardware" if result.emulated else ""
        where = f" on {result.device}" if result.fleet else ""
        gain = f"{tuned} tuned ({result.untuned_ms / result.tuned_ms:.2f}x)"
        is_untuned = not result.trials and result.tuned_ms == result.untuned_ms
        show(f"latency{where}: {untuned} untuned, {'which is what the library runs' if is_untuned else gain}{caveat}")
    if result.float32_difference is not None:
        data = "seeded data" if inputs is None else printable(inputs)
        show(f"difference from float32 on {data}: {result.float32_difference:.2g} of the largest output")
