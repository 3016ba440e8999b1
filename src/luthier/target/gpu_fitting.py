"""Completes what a target string says of a GPU, from a device's report or from the GPUs that records name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from luthier.target.gpus import FAMILIES, Family, Gpu

_LIMITS = ("most_threads", "shared_bytes", "image_extent")
_MOST_SHARED_IN_CUDA = 48 << 10  # that a kernel may declare
# Patterns for a device's name and vendor. The first that matches decides.
_FAMILY_NAMES = {
    "adreno": "adreno|qualcomm",
    "bifrost": r"mali-g(31|51|52|71|72|76)(?!\d)",
    "valhall": "mali-g|immortalis",
    "mali": "mali",
    "intel_graphics": "intel",
    "nvidia": "nvidia",
}


@dataclass(frozen=True)
class GpuFacts:
    """What a driver reports of one device."""

    api: str
    index: int
    name: str
    vendor: str
    driver: str
    is_processor: bool
    architecture: int
    most_threads: int
    shared_bytes: int
    image_extent: int
    kernel_threads: int  # the limit of one small kernel, if that is known; otherwise 0
    has_half: bool = False  # float16 arithmetic
    units: int = 0  # compute units, as the driver counts them

    @property
    def whole_units(self) -> int:
        """The units that each hold whole work-groups. Intel's driver counts their parts."""
        parts = self.family.unit.schedulers if self.family.name == "intel_graphics" else 1
        return -(-max(self.units, 0) // parts)

    @property
    def family(self) -> Family:
        if self.api == "cuda":
            return FAMILIES["nvidia"]
        if self.is_processor:
            return FAMILIES["cpu"]
        return family_named(f"{self.name} {self.vendor}")


def family_named(device: str) -> Family:
    return FAMILIES[next((name for name, form in _FAMILY_NAMES.items() if re.search(form, device, re.I)), "generic")]


def with_generation(gpu: Gpu, own: Family) -> Gpu:
    """Return the GPU with the device's own family, if that is a generation of the same make."""
    return replace(gpu, family=own) if own.make == gpu.family.make else gpu


def on_device(gpu: Gpu, facts: GpuFacts) -> Gpu:
    """Fit the GPU to a device. What the target string states is kept, but never above the device's limits."""
    family = with_generation(gpu, facts.family).family if "family" in gpu.stated else facts.family
    limits = {
        "most_threads": min(facts.most_threads, facts.kernel_threads or facts.most_threads),
        "shared_bytes": min(facts.shared_bytes, _MOST_SHARED_IN_CUDA) if gpu.api == "cuda" else facts.shared_bytes,
        "image_extent": facts.image_extent if family.has_images else 0,
    }
    limits |= {name: min(getattr(gpu, name), limits[name]) for name in _LIMITS if name in gpu.stated}
    limits["units"] = gpu.units if "units" in gpu.stated else facts.whole_units
    architecture = gpu.architecture if "architecture" in gpu.stated else facts.architecture
    fitted = replace(gpu, family=family, architecture=architecture if gpu.api == "cuda" else 0, later_architectures=())
    return replace(fitted, **limits)  # type: ignore[arg-type]


def as_stated(recorded: Gpu, gpu: Gpu) -> Gpu:
    """Return the recorded GPU for a target string. Older records do not say how many units it had."""
    keeps_own = "units" in gpu.stated or ("architecture" in gpu.stated and not recorded.units)
    return replace(recorded, units=gpu.units if keeps_own else recorded.units, stated=gpu.stated)


def best_fitting(gpu: Gpu, recorded: Sequence[Gpu], taken: Collection[str] = ()) -> Gpu | None:
    """Return the recorded GPU that best matches the stated one, or None. `taken` holds other targets' names."""
    limits = [name for name in _LIMITS if name in gpu.stated]
    fitting = [
        other
        for other in recorded
        if other.api == gpu.api
        and ("family" not in gpu.stated or other.family.make == gpu.family.make)
        and ("architecture" not in gpu.stated or other.architecture == gpu.architecture)
        and all(getattr(other, name) <= getattr(gpu, name) for name in limits)
    ]

    def misfit(other: Gpu) -> tuple[bool, bool]:
        return other.name in taken, any(getattr(other, name) != getattr(gpu, name) for name in limits)

    return min(fitting, key=misfit, default=None)
