"""Opens a library as a device would, within its limits on threads and instructions."""

from collections.abc import Sequence
from pathlib import Path

from luthier.devices import Device, open_device
from luthier.errors import DeviceError, UsageError
from luthier.runtime import Model, describe, load


def open_one_device(specs: Sequence[str] | None) -> Device:
    distinct = dict.fromkeys(specs or ())
    if len(distinct) > 1:
        raise UsageError(f"a run uses one device, and {len(distinct)} are given", "give --device once")
    return open_device(*distinct)


def load_on(device: Device, library: Path, threads: int | None, variant: str | None) -> Model:
    variants = [each for each in describe(library)["variants"] if variant in (None, each["name"])]
    fitting = [each["name"] for each in variants if device.features.issuperset(each["features"])]
    if variants and not fitting:
        missing = ", ".join(sorted(set(variants[-1]["features"]) - device.features))
        raise DeviceError(
            f"the device cannot run variant {variants[-1]['name']} of {library}: it lacks {missing}",
            f"build the library with --target {device.target().name}",
        )
    return load(library, device.cores if threads is None else threads, fitting[0] if fitting else variant)
