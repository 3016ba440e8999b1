"""What one compute unit of a GPU (a multiprocessor, a shader core) holds and does, and how many a device has."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Unit:
    """NVIDIA documents its limits. Rates, and the other makers' numbers, are priors."""

    cores: int  # threads whose multiplication starts in one cycle
    schedulers: int  # each with its own waves, and its share of the cores and the registers
    threads: int  # that can be resident
    groups: int
    shared_kib: int
    usual_count: int  # in a device of which nothing else is known
    gigahertz: float
    cache_bytes: float  # that it gets in a cycle from the device's last cache
    memory_bytes: float  # the same from memory, while every unit asks
    registers: int = 1 << 16
    latency: int = 400  # cycles, of a load that misses the nearest cache
    reserved_bytes: int = 0  # of shared memory, that the driver keeps for each group
    load_cost: float = 1.0  # relative to its family's: loads weigh less beside fewer cores

    def resident_groups(self, wave: int, threads: int, registers: int, shared_bytes: int) -> int:
        """Return how many groups fit at once. Registers and shared memory are given out in rounded amounts."""
        waves, shared = -(-threads // wave), _rounded(shared_bytes + self.reserved_bytes, 256)
        by_registers = self.registers // self.schedulers // (wave * _rounded(registers, 8)) * self.schedulers
        most = min(self.groups, min(self.threads // wave, by_registers) // waves)
        return min(most, (self.shared_kib << 10) // shared) if shared else most


def _rounded(number: int, step: int) -> int:
    return -(-number // step) * step


# By architecture. The usual counts are those of the cards in the comments.
_MULTIPROCESSORS = {
    50: Unit(128, 4, 2048, 32, 64, 5, 1.1, 32, 16),  # GTX 750 Ti
    52: Unit(128, 4, 2048, 32, 96, 24, 1.1, 24, 12),  # GTX Titan X
    60: Unit(64, 2, 2048, 32, 64, 56, 1.3, 20, 9, load_cost=0.5),  # P100
    61: Unit(128, 4, 2048, 32, 96, 28, 1.6, 22, 9),  # GTX 1080 Ti
    70: Unit(64, 4, 2048, 32, 96, 80, 1.5, 20, 7, load_cost=0.5),  # V100
    75: Unit(64, 4, 1024, 16, 64, 40, 1.5, 20, 5, load_cost=0.5),  # T4
    80: Unit(64, 4, 2048, 32, 164, 108, 1.4, 22, 10, reserved_bytes=1024, load_cost=0.5),  # A100
    86: Unit(128, 4, 1536, 16, 100, 68, 1.7, 20, 6, reserved_bytes=1024),  # RTX 3080
    87: Unit(128, 4, 1536, 16, 164, 16, 1.3, 24, 9, reserved_bytes=1024),  # AGX Orin
    89: Unit(128, 4, 1536, 24, 100, 76, 2.5, 16, 3.5, reserved_bytes=1024),  # RTX 4080
    90: Unit(128, 4, 2048, 32, 228, 132, 1.75, 22, 13, reserved_bytes=1024),  # H100
    100: Unit(128, 4, 2048, 32, 228, 148, 1.9, 32, 24, reserved_bytes=1024),  # B200
    120: Unit(128, 4, 1536, 24, 100, 84, 2.6, 16, 4, reserved_bytes=1024),  # RTX 5080
}
# A card's name, as -model spells it: its architecture and its multiprocessors.
CARDS = {
    "titanx": (52, 24),
    "p100": (60, 56),
    "1080": (61, 20),
    "1080ti": (61, 28),
    "v100": (70, 80),
    "t4": (75, 40),
    "2080ti": (75, 68),
    "a100": (80, 108),
    "a10": (86, 72),
    "3080": (86, 68),
    "3090": (86, 82),
    "l4": (89, 58),
    "l40s": (89, 142),
    "4090": (89, 128),
    "h100": (90, 132),
    "h200": (90, 132),
}


@cache
def multiprocessor(architecture: int) -> Unit:
    """Return the architecture's unit, or that of the nearest older one."""
    return _MULTIPROCESSORS[max((known for known in _MULTIPROCESSORS if known <= architecture), default=50)]
