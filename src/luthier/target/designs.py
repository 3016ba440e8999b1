"""Facts about ARM core designs. A design's number is its implementer << 12 | its part.

runtime/c/os/chip.c has the same sets.
"""

_ARM, _QUALCOMM, _NEWEST_ARM_PART = 0x41, 0x51, 0xD90

# Those that run in order, as all that are made to save power do.
SMALL = frozenset(
    (
        *(0x41C05, 0x41C07, 0x41C08, 0x41D01, 0x41D02, 0x41D03, 0x41D04),  # Cortex-A5, A7, A8, A32, A34, A53, A35
        *(0x41D05, 0x41D46, 0x41D80, 0x41D88, 0x41D8A, 0x41D8F),  # A55, A510, A520, A520AE, C1-Nano, A320
        *(0x51801, 0x51803, 0x51805),  # Kryo Silver
    )
)
# Those of 64 bits with neither dot products nor float16 arithmetic, whatever the kernel says.
ARMV8_0 = frozenset(
    (
        *(0x41D02, 0x41D03, 0x41D04, 0x41D07, 0x41D08, 0x41D09),  # Cortex-A34, A53, A35, A57, A72, A73
        *(0x51201, 0x51205, 0x51211, 0x51800, 0x51801),  # Kryo and Kryo 2xx
        *(0x53001, 0x53002),  # Exynos M1 to M3
    )
)

# KiB of data cache by level. Chip makers choose most sizes, and too large a guess costs more than too small a one,
# so these are at the low end of what chips have. Where there is no third level, a cluster shares the second.
_CACHES = {
    (32, 256): (0x41C05, 0x41C07, 0x41C08, 0x41D04),  # Cortex-A5, A7, A8, A35
    (32, 512): (0x41C09, 0x41D03, 0x51801),  # A9, A53, Kryo 2xx Silver
    (32, 1024): (0x41C0D, 0x41C0E, 0x41C0F, 0x41D07, 0x41D08),  # A12, A17, A15, A57, A72
    (64, 1024): (0x41D09, 0x51800),  # A73, Kryo 2xx Gold
    (16, 1024): (0x5104D, 0x5106F),  # Krait
    (24, 512): (0x51201, 0x51205, 0x51211),  # Kryo
    (32, 2048): (0x53001,),  # Exynos M1, M2
    (32, 128, 1024): (0x41D05, 0x51803, 0x51805),  # A55, Kryo 3xx and 4xx Silver
    (32, 128, 2048): (0x41D46, 0x41D80, 0x41D8A),  # A510, A520, C1-Nano
    (64, 256, 1024): (0x41D0A, 0x51802),  # A75, Kryo 3xx Gold
    (64, 256, 2048): (0x41D0B, 0x41D0D, 0x48D40, 0x51804),  # A76, A77, HiSilicon's A76, Kryo 4xx Gold
    (32, 256, 2048): (0x41D41, 0x41D42, 0x41D4B),  # A78, A78AE, A78C
    (32, 256, 4096): (0x41D47, 0x41D4D, 0x41D81, 0x41D87, 0x41D8B),  # A710, A715, A720, A725, C1-Pro
    (64, 512, 4096): (0x41D44, 0x41D48, 0x53002, 0x53003, 0x53004),  # X1, X2, Exynos M3 to M5
    (64, 1024, 8192): (0x41D4E, 0x41D82, 0x41D90),  # X3, X4, C1-Premium
    (64, 2048, 8192): (0x41D85, 0x41D8C),  # X925, C1-Ultra
    # Oryon, and Apple's cores in a virtual machine: one core's share of its cluster's second level, and the whole.
    (64, 2048, 12288): (0x51001, 0x51002, 0x61000),
    (64, 1024, 32768): (0x41D0C, 0x41D40, 0x41D49, 0x41D4F),  # Neoverse N1, V1, N2, V2
}


def is_large(design: int) -> bool:
    """Whether the design is known to be a performance core. One that is too new is neither large nor small."""
    implementer, part = divmod(design, 1 << 12)
    return design not in SMALL and (implementer == _QUALCOMM or (implementer == _ARM and part <= _NEWEST_ARM_PART))


def usual_caches(design: int) -> dict[int, int]:
    """Return the design's usual cache bytes by level, for when Linux does not say. Empty for an unknown design."""
    sizes = next((sizes for sizes, designs in _CACHES.items() if design in designs), ())
    return {level: size << 10 for level, size in enumerate(sizes, 1)}
