"""Hardware as the few numbers that schedules and code generation depend on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from luthier.target.gpus import Gpu


def architecture(platform: str) -> str:
    """Return the platform without its operating system: "x86-64", "aarch64" or "armv7"."""
    return platform.rpartition("-")[0] or platform


@dataclass(frozen=True)
class Target:
    name: str  # such as "x86-64-v3"; also the variant's name in a library
    platform: str  # "x86-64-linux"
    triple: str  # LLVM's
    features: frozenset[str]  # what generated code may use, under LLVM's names
    vector_bytes: int
    registers: int  # vector registers
    threads: int = 1
    l1_bytes: int = 32 << 10  # data cache of one core
    l2_bytes: int = 512 << 10  # of one core
    l3_bytes: int = 8 << 20  # shared
    in_order: bool = False  # a load that is used at once stalls the core
    fast_cores: int = 0  # if threads beyond so many are on slow cores
    gpu: Gpu | None = None  # if kernels run there. The rest then describes its host
    # These two say only which variants it stands for (extensions.py).
    barred: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # extensions that it must not get
    is_detected: bool = field(default=False, compare=False, repr=False)  # so it has all the others

    @property
    def tags(self) -> frozenset[str]:
        """What records hold of it: a processor's features, or a GPU's family and limits."""
        return self.gpu.tags if self.gpu else self.features

    def with_caches(self, caches: Mapping[int, int]) -> "Target":
        """Return the target with these cache sizes, given as bytes by level."""
        # Many ARM chips have no third level, and share the second.
        last = caches.get(3, caches[2] if 2 in caches and self.has_lane_products else self.l3_bytes)
        first, second = caches.get(1, self.l1_bytes), caches.get(2, self.l2_bytes)
        return replace(self, l1_bytes=first, l2_bytes=second, l3_bytes=last)

    def lanes(self, element_bytes: int) -> int:
        return max(1, self.vector_bytes // element_bytes)

    @property
    def has_fma(self) -> bool:
        """Whether a multiplication and an addition are one instruction."""
        return "fma" in self.features or "neon" in self.features

    @property
    def has_lane_products(self) -> bool:
        """Whether an instruction can multiply a vector by one lane of another register."""
        return "neon" in self.features

    @property
    def has_byte_products(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane."""
        return not self.features.isdisjoint(("avx512vnni", "avxvnni", "dotprod"))

    @property
    def matrix_instructions(self) -> tuple[str, ...]:
        """The names of those in ir/fragments.py that kernels may use."""
        return ("smmla",) * ("i8mm" in self.features) + ("bfmmla",) * ("bf16" in self.features)

    @property
    def converts_float16(self) -> bool:
        """Whether one instruction widens a vector of float16."""
        return not self.features.isdisjoint(("f16c", "fp-armv8"))

    @property
    def half(self) -> str:
        """The 16-bit floats that kernels may use, if any: "bf16" or "f16"."""
        if self.gpu:
            return "f16" if self.gpu.half else ""
        return half_of(self.features)

    def storage(self, dtype: str) -> str:
        """Return the 16-bit form in which a tensor of this type may be stored between kernels, if there is one."""
        # Without a product of bytes, x86 multiplies pairs of int16s. Widening them once spares each tile from it.
        widens = dtype == "uint8" and not (self.gpu or self.has_lane_products or self.has_byte_products)
        return self.half if dtype == "float32" else "u16" * widens

    @property
    def address_bits(self) -> int:
        return 32 if self.platform.startswith("armv7") else 64

    @property
    def has_lane_masks(self) -> bool:
        """Whether a masked load or store costs no more than a whole one."""
        return "avx512f" in self.features


def half_of(features: Collection[str]) -> str:
    """Return the 16-bit floats that a processor's kernels may use with these features."""
    return "bf16" if {"avx512bf16", "bf16"} & set(features) else "f16" if "fullfp16" in features else ""
