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


def load_on(device: Device | None, library: Path, threads: int | None, variant: str | None) -> Model:
    """Without a device, the library chooses for itself."""
    variants = describe(library)["variants"]
    named = [each for each in variants if variant in (None, each["name"])]
    if not named:
        known = ", ".join(each["name"] for each in variants)
        raise UsageError(f"{library} has no variant {variant!r}", f"its variants are {known}")
    if device is None:
        return load(library, threads, variant)
    for each in named:
        if device.features.issuperset(each["features"]):
            return load(library, device.target(threads).threads, each["name"])
    missing = ", ".join(sorted(set(named[-1]["features"]) - device.features))
    raise DeviceError(
        f"the device cannot run variant {named[-1]['name']} of {library}: it lacks {missing}",
        f"build the library with --target {device.target().name}",
    )
