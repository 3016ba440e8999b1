"""A GPU as its limits and its family. A family is a prior: it says what is likely to be fast, and tuning decides."""

from collections.abc import Set
from dataclasses import dataclass, field, replace

from luthier.target.compute_units import Unit, multiprocessor

APIS = ("opencl", "cuda")


@dataclass(frozen=True)
class Family:
    name: str
    simd: int  # lanes of a vector that one instruction computes
    load_lanes: int  # that one instruction loads
    wave: int  # threads that run in lockstep
    registers: int  # floats that a thread can hold without losing speed
    load_cycles: float  # from the nearest cache, beside 1 for a multiplication
    shared_cycles: float | None  # from local memory; None where that is only global memory again
    unit: Unit
    subgroup: int = 0  # threads that can pass values without memory
    has_images: bool = False  # that are faster than buffers
    generation_of: str = ""  # a family that has the same schedules, and differs only in their estimates

    @property
    def make(self) -> str:
        """The family's name in records and variants, which is the same for every generation."""
        return self.generation_of or self.name


def _unit(cores: int, schedulers: int, threads: int, registers: int, count: int, gigahertz: float, rate: int) -> Unit:
    """Return a unit of a phone or a laptop. `rate` is its bytes a cycle from memory."""
    return Unit(cores, schedulers, threads, 16, 32, count, gigahertz, 3 * rate, rate, registers, latency=150)


FAMILIES = {
    family.name: family
    for family in (
        Family("generic", 1, 4, 16, 64, 4, 3, _unit(32, 2, 512, 1 << 15, 8, 0.8, 4)),
        Family("adreno", 1, 4, 64, 72, 8, 6, _unit(128, 2, 2048, 1 << 16, 3, 0.65, 14), has_images=True),
        # Midgard, the Mali-T series. From Bifrost on, lanes are scalar.
        Family("mali", 4, 4, 8, 56, 2, None, _unit(4, 1, 256, 1 << 13, 4, 0.7, 3)),
        Family("bifrost", 1, 4, 8, 56, 4, None, _unit(24, 3, 768, 3 << 13, 6, 0.8, 3), generation_of="mali"),
        Family("valhall", 1, 4, 16, 56, 4, None, _unit(32, 2, 1024, 1 << 15, 10, 0.85, 3), generation_of="mali"),
        # A unit is a subslice of eight execution units.
        Family("intel_graphics", 1, 4, 16, 64, 5, 2.5, _unit(64, 8, 896, 7 << 13, 3, 1.1, 9), subgroup=16),
        Family("nvidia", 1, 4, 32, 168, 16, 8, multiprocessor(86), subgroup=32),
        # An OpenCL driver that runs on the processor, such as PoCL.
        Family("cpu", 16, 16, 1, 480, 1, 1.5, Unit(1, 1, 4096, 1, 1024, 4, 1, 64, 16, latency=0)),
    )
}


@dataclass(frozen=True)
class Gpu:
    """A GPU's API, family and limits. The default limits are those that nearly every device meets."""

    api: str  # "opencl" or "cuda"
    family: Family
    most_threads: int = 128  # in a work-group
    shared_bytes: int = 16 << 10  # of local memory for a work-group
    image_extent: int = 0  # the most texels along a side; 0 if images are not used
    architecture: int = 0  # CUDA's, such as 61
    half: int = 0  # 1 if kernels may use float16
    units: int = 0  # compute units, if they are known. They guide only the estimate, so they are not among its tags
    later_architectures: tuple[int, ...] = field(default=(), compare=False)  # that get machine code too
    stated: frozenset[str] = field(default=frozenset(), compare=False)  # the fields that a target string gave

    @property
    def unit(self) -> Unit:
        return multiprocessor(self.architecture) if self.architecture else self.family.unit

    @property
    def unit_count(self) -> int:
        return self.units or self.unit.usual_count

    @property
    def multiplies_halves(self) -> bool:
        """Whether kernels may use float16, and its arithmetic is likely to be faster than float32's."""
        if self.api == "cuda":  # sm_61 has it at a 64th of the rate
            return bool(self.half) and self.architecture not in (50, 52, 61)
        return bool(self.half) and self.family.name not in ("nvidia", "cpu")

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has the shapes of `mma.sync` that Luthier uses."""
        return self.architecture >= 80

    @property
    def name(self) -> str:
        """The name of its variant in a library."""
        family = "" if self.family.name == "generic" else f"-{self.family.make.replace('_', '-')}"
        stem = f"cuda-sm{self.architecture}" if self.api == "cuda" else f"opencl{family}"
        return f"{stem}-f16" if self.half else stem

    @property
    def tags(self) -> frozenset[str]:
        """What records hold in place of a processor's features."""
        numbers = (
            f"{name}={getattr(self, name)}" for name in _NUMBERS if getattr(self, name) or name == "shared_bytes"
        )
        return frozenset((self.api, f"family={self.family.make}", *numbers))

    @staticmethod
    def from_tags(tags: Set[str]) -> "Gpu | None":
        values = dict(tag.split("=", 1) for tag in tags if "=" in tag)
        api, family = next((name for name in APIS if name in tags), None), FAMILIES.get(values.get("family", ""))
        if api is None or family is None:
            return None
        numbers = {name: int(values[name][:9]) for name in _NUMBERS if values.get(name, "").isdecimal()}
        return replace(Gpu(api, family), **numbers)  # type: ignore[arg-type]


_NUMBERS = ("most_threads", "shared_bytes", "image_extent", "architecture", "half")
