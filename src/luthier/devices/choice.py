"""The variant that a library would choose on a device. runtime/c/core/choice.c follows the same rule.

The library knows nothing of a limit on a device's instructions, so the choice is made here and then forced.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from luthier.devices.hardware import Hardware
from luthier.errors import DeviceError, DeviceLost, UsageError
from luthier.library.program import Core
from luthier.target.kinds import core_of

Description = Mapping[str, Any]

_TOLERANCE_MEGAHERTZ = 10


def named_variants(description: Description, name: str | None, library: Path) -> list[Description]:
    """Return the variant of that name, or else those that have it before their "@". None names all."""
    variants: list[Description] = description["variants"]
    named = [variant for variant in variants if name in (None, variant["name"])]
    named = named or [variant for variant in variants if variant["name"].partition("@")[0] == name]
    if not named:
        known = ", ".join(variant["name"] for variant in variants)
        raise UsageError(f"{library} has no variant {name!r}", f"its variants are {known}")
    return named


def runnable_variants(
    description: Description, name: str | None, hardware: Hardware, library: Path
) -> list[Description]:
    """Return the named variants that the device can run, or raise DeviceError if there is none."""
    named = named_variants(description, name, library)
    remedy = f"build the library with --target {hardware.target.name}"
    if description["platform"] != hardware.target.platform:
        raise DeviceError(f"the device cannot run {library}: it is built for {description['platform']}", remedy)
    capable = [variant for variant in named if hardware.features.issuperset(variant["features"])]
    refusals = [_gpu_refusal(variant, hardware, library) for variant in capable]
    if runnable := [variant for variant, refusal in zip(capable, refusals, strict=True) if not refusal]:
        return runnable
    if refusals and refusals[0]:
        raise refusals[0]
    missing = ", ".join(sorted(set(named[-1]["features"]) - hardware.features))
    raise DeviceError(f"the device cannot run variant {named[-1]['name']} of {library}: it lacks {missing}", remedy)


def find_variant(
    description: Description, name: str | None, hardware: Hardware, library: Path, threads: int | None = None
) -> Description:
    """Return the one of the named variants that the library would open on this device."""
    runnable = runnable_variants(description, name, hardware, library)
    threads = threads or hardware.target.threads
    for place, variant in enumerate(runnable):
        if not variant["gpu"]:
            continue
        if earlier := _best_for_processor(runnable[:place], hardware, threads):
            return earlier
        # The last one is not tried: if it fails, the run says why.
        if len(runnable) == place + 1 or not (hardware.probe and hardware.probe.refusal(library, variant["name"])):
            return variant
    first = next(variant for variant in runnable if not variant["gpu"])
    return _best_for_processor(runnable, hardware, threads) or first


def _gpu_refusal(variant: Description, hardware: Hardware, library: Path) -> DeviceError | None:
    if not (gpu := variant["gpu"]) or not hardware.probe:
        return None
    try:
        facts = hardware.probe.gpu(gpu["api"])
    except DeviceLost:
        raise
    except DeviceError as error:
        return error
    if facts.architecture >= gpu["architecture"]:
        return None
    return DeviceError(
        f"the device cannot run variant {variant['name']} of {library}: its {facts.name} is sm_{facts.architecture}",
        f"build the library with --target 'cuda -arch=sm_{facts.architecture}'",
    )


def _best_for_processor(variants: Sequence[Description], hardware: Hardware, threads: int) -> Description | None:
    """Return the CPU variant that was tuned for these cores, or else the first that is for any."""
    present = [core for kind in hardware.processors.kinds if (core := core_of(kind, hardware.target.platform))]
    on_cpu = [variant for variant in variants if not variant["gpu"]]
    fitting = [variant for variant in on_cpu if all(_has(present, core) for core in variant["cores"])]
    # Wider vectors are worth more than a brand, which CPUs of several generations may share.
    tuned = [
        variant
        for variant in fitting
        if variant["cores"] and not any(set(variant["features"]) < set(rival["features"]) for rival in fitting)
    ]
    if tuned:
        return min(tuned, key=lambda variant: (abs(variant["threads"] - threads), -len(variant["cores"])))
    return next((variant for variant in fitting if not variant["cores"]), None)


def _has(present: Sequence[Core], wanted: Description) -> bool:
    return any(
        (core.brand, core.design) == (wanted["brand"], wanted["design"])
        and (not wanted["megahertz"] or abs(core.megahertz - wanted["megahertz"]) <= _TOLERANCE_MEGAHERTZ)
        for core in present
    )
