"""Opens a library as a device would, within its limits on threads and instructions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from statistics import median
from typing import Any

from luthier.api.tuning import access_of
from luthier.cli.output import note
from luthier.devices import Device, open_device
from luthier.devices.choice import Description, find_variant, named_variants, runnable_variants
from luthier.devices.remote_model import RemoteModel
from luthier.errors import RunTimeout, UsageError
from luthier.library.reading import library_file
from luthier.options.running import RunOptions
from luthier.runtime import Model
from luthier.runtime.model import fallback_text
from luthier.runtime.options import calibration_budget, gpu_number, random_seed
from luthier.target import host_target


def open_for(library: Path, options: RunOptions) -> Device:
    access, distinct = access_of(vars(options)), dict.fromkeys(options.devices or ["local"])
    if len(distinct) > 1:
        raise UsageError(f"a run uses one device, and {len(distinct)} are given", "give --device once")
    return open_device(next(iter(distinct)), access, _description(library)["platform"], options.threads, note)


@contextmanager
def load_on(device: Device | None, library: Path, options: RunOptions) -> Iterator[Model | RemoteModel]:
    """Open the variant that the device would choose. Without a device, the library chooses for itself."""
    threads, variant, weights, gpu = options.threads, options.variant, options.weights, options.gpu
    description, budget = _description(library), calibration_budget(options.calibrate)
    seed = random_seed(options.seed)
    has_gpu = any(entry["gpu"] for entry in named_variants(description, variant, library))
    if gpu_number(gpu) and not has_gpu:
        note("--gpu does nothing for a variant that runs on the processor")
    if budget and variant is not None:
        note("--variant decides, so --calibrate does nothing")
    if variant is not None or len(description["variants"]) == 1:
        budget = 0
    if device:
        threads = device.target(threads).threads
        # Only the library itself can tell whether a GPU variant opens.
        own, host = device.hardware.target, host_target()
        if not ((budget or has_gpu) and device.link.is_local and (own.name, own.barred) == (host.name, host.barred)):
            named = named_variants(description, variant, library)
            variant = str(find_variant(description, variant, device.hardware, library, threads)["name"])
            _note_fallback(device, library, named, variant)
            if budget:
                variant, budget = _fastest(device, library, variant, threads, weights, budget), 0
        if variant is not None and not device.link.is_local:
            yield RemoteModel(device, library, variant, threads, weights, seed)
            return
    with Model(
        library, threads, variant, cores=options.cores, weights=weights, calibrate=budget, gpu=gpu, seed=seed
    ) as model:
        if model.fallback:
            note(model.fallback)
        yield model


def _note_fallback(device: Device, library: Path, variants: Sequence[Description], chosen: str) -> None:
    earlier = takewhile(lambda variant: variant["name"] != chosen, variants)
    passed = next((variant["name"] for variant in earlier if variant["gpu"]), None)
    if passed and (reason := device.refusal(library, passed)):
        note(fallback_text(chosen, reason))


def _description(library: Path) -> dict[str, Any]:
    """Read the description without loading the library, so that no GPU driver starts."""
    with library_file(library) as file:
        return file.description


def _fastest(device: Device, library: Path, usual: str, threads: int, weights: Path | None, budget: int) -> str:
    """Return the fastest variant. The agent times them, since a library knows nothing of a device's limits."""
    names = [str(entry["name"]) for entry in runnable_variants(_description(library), None, device.hardware, library)]
    if len(names) == 1:
        return usual
    try:
        timings = device.time_model(library, names, threads, seconds=budget / 1e3, weights=weights)
    except (UsageError, RunTimeout) as error:
        note(f"cannot calibrate: {error.message}")
        return usual
    return min(zip((median(timing.samples) for timing in timings), names, strict=True))[1]
