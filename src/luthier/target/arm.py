"""The ARM platforms that code is generated for, and the names by which their cores and boards are known."""

from dataclasses import replace

from luthier.target import designs
from luthier.target.hardware import Target

_THREADS = 4  # with no device to ask: most phones have that many fast cores, and most boards that many cores


def _baseline(platform: str, triple: str, features: set[str], registers: int) -> Target:
    level = Target(platform, platform, triple, frozenset(features), vector_bytes=16, registers=registers)
    return replace(level, threads=_THREADS, l2_bytes=256 << 10, l3_bytes=2 << 20)


BASELINES = {
    baseline.platform: baseline
    for baseline in (
        _baseline("aarch64-linux", "aarch64-unknown-linux-gnu", {"fp-armv8", "neon"}, 32),
        _baseline("aarch64-android", "aarch64-unknown-linux-android24", {"fp-armv8", "neon"}, 32),
        _baseline("armv7-linux", "armv7a-unknown-linux-gnueabihf", {"neon"}, 16),
        _baseline("armv7-android", "armv7a-unknown-linux-androideabi24", {"neon"}, 16),
    )
}

# By the implementer's and the part's numbers in /proc/cpuinfo. Records hold these names, so a design that
# has gone by its numbers must keep them.
_ARM_PARTS = """c05 A5 c07 A7 c08 A8 c09 A9 c0d A12 c0e A17 c0f A15 d01 A32 d03 A53 d04 A35 d05 A55 d07 A57 d08 A72
    d09 A73 d0a A75 d0b A76 d0d A77 d41 A78 d42 A78AE d44 X1 d46 A510 d47 A710 d48 X2 d4b A78C d4d A715 d4e X3
    d80 A520 d81 A720 d82 X4 d85 X925 d87 A725""".split()  # noqa: SIM905 - a table
DESIGNS = {
    **{f"Cortex-{name}": int(f"41{part}", 16) for part, name in zip(_ARM_PARTS[::2], _ARM_PARTS[1::2], strict=True)},
    "Neoverse-N1": 0x41D0C,
    "Neoverse-V1": 0x41D40,
    "Neoverse-N2": 0x41D49,
    "Neoverse-V2": 0x41D4F,
    "Oryon": 0x51001,
    "Kryo-2xx-Gold": 0x51800,
    "Kryo-2xx-Silver": 0x51801,
    "Kryo-3xx-Gold": 0x51802,
    "Kryo-3xx-Silver": 0x51803,
    "Kryo-4xx-Gold": 0x51804,
    "Kryo-4xx-Silver": 0x51805,
}

_ONLY_32_BITS = tuple(f"cortex-a{number}" for number in (5, 7, 8, 9, 12, 15, 17, 32))
_CPU_DESIGNS = {
    **{name.lower(): design for name, design in DESIGNS.items()},
    "cortex-a34": 0x41D02,
    "cortex-a320": 0x41D8F,
    "krait": 0x5106F,
    "kryo": 0x51205,
    "oryon-1": 0x51001,
    "exynos-m3": 0x53002,
    "exynos-m4": 0x53003,
    "exynos-m5": 0x53004,
}
CPUS = (
    *(name.lower() for name in DESIGNS if name.startswith(("Cortex", "Neoverse"))),
    *("a64fx", "ampere1", "carmel", "cortex-a34", "cortex-a320", "exynos-m3", "exynos-m4", "exynos-m5", "falkor"),
    *("krait", "kryo", "oryon-1", "thunderx2t99", "tsv110"),
)
# Those with i8mm and bf16. Naming another core saves building the variants that use them.
_WITH_MATRICES = (
    *(f"cortex-{name}" for name in ("a320", "a510", "a520", "a710", "a715", "a720", "a725", "x2", "x3", "x4", "x925")),
    *("ampere1", "neoverse-n2", "neoverse-v1", "neoverse-v2", "oryon-1"),
)
# Asking for any of these selects the baseline, which gets its extensions where a model has a use for them.
FEATURES = (
    *("aes", "bf16", "crc", "crypto", "d32", "dotprod", "fp-armv8", "fp16", "fp16fml", "fullfp16", "i8mm", "lse"),
    *("neon", "rdm", "sve", "sve2", "thumb-mode", "thumb2", "v7", "v8a", "v9a", "vfp3", "vfp4"),
    *(f"v8.{minor}a" for minor in range(1, 10)),
)
# TVM's names for boards and chips: the platform, and the fast cores.
MODELS = {
    **dict.fromkeys(("pixel2", "snapdragon835"), ("aarch64-android", "cortex-a73", 4)),
    **dict.fromkeys(("mate10", "mate10pro", "p20", "p20pro", "kirin970"), ("aarch64-android", "cortex-a73", 4)),
    **dict.fromkeys(("rasp3b", "bcm2837"), ("armv7-linux", "cortex-a53", 4)),
    **dict.fromkeys(("rasp4b", "bcm2711"), ("armv7-linux", "cortex-a72", 4)),
    "rasp4b64": ("aarch64-linux", "cortex-a72", 4),
    "rk3399": ("aarch64-linux", "cortex-a72", 2),
    "ultra96": ("aarch64-linux", "cortex-a53", 4),
}


def is_32_bit(cpu: str) -> bool:
    return cpu.lower() in (*_ONLY_32_BITS, "krait")


def is_in_order(cpu: str) -> bool:
    return _CPU_DESIGNS.get(cpu.lower()) in designs.SMALL


def lacked_by(cpu: str) -> frozenset[str]:
    """Return the extensions that a target for this core does not get."""
    return frozenset(("i8mm", "bf16") if cpu in CPUS and cpu not in _WITH_MATRICES else ())


def core_name(design: int) -> str:
    names = (name for name, known in DESIGNS.items() if known == design)
    return next(names, f"ARM-{design >> 12:02x}-{design & 0xFFF:03x}")


def for_cpu(platform: str, cpu: str) -> Target:
    caches = designs.usual_caches(_CPU_DESIGNS.get(cpu.lower(), 0))
    return replace(BASELINES[platform].with_caches(caches), in_order=is_in_order(cpu))
