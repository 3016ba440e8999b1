"""What Linux's files say of a machine's processors, whether it is this machine or a device."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from luthier.target import arm
from luthier.target.hardware import Target

Read = Callable[[Sequence[str]], Sequence[str]]  # the text of each file, empty for one that cannot be read

CPU_FOLDER = "/sys/devices/system/cpu"
_SIZE_SHIFTS = {"K": 10, "M": 20, "G": 30}
_CACHE_INDICES = range(5)
_MOST_COMPARED = 256


@dataclass(frozen=True)
class Processors:
    """Some of a machine's cores."""

    kinds: tuple[str, ...]  # of each, the fastest first
    caches: Mapping[int, int]  # bytes of data cache by level, the least that any of them has
    in_order: bool

    def identity(self, count: int | None = None) -> str:
        """The hardware alone, as records name it. `count` is how many of the cores are used, if not all."""
        return " + ".join(f"{kind} x{times}" for kind, times in Counter(self.kinds[:count]).items())

    def fit(self, target: Target) -> Target:
        caches = self.caches
        # Many ARM chips have no third level, and share the second.
        last = caches.get(3, caches[2] if 2 in caches and target.has_lane_products else target.l3_bytes)
        return replace(
            target,
            l1_bytes=caches.get(1, target.l1_bytes),
            l2_bytes=caches.get(2, target.l2_bytes),
            l3_bytes=last,
            in_order=self.in_order,
        )


def read_processors(read: Read, cores: Sequence[int], unknown: str) -> Processors:
    """`unknown` names a core that the files do not."""
    listing, *speeds = read(["/proc/cpuinfo", *(f"{CPU_FOLDER}/cpu{core}/cpufreq/cpuinfo_max_freq" for core in cores)])
    entries, found = _entries(listing), []
    for core, speed in zip(cores, map(_number, speeds), strict=True):
        entry = entries.get(core, {})
        if name := _arm_name(entry):
            # One design is in many chips, which the frequency tells apart.
            found.append((speed, f"{name} {speed / 1e6:.2f} GHz" if speed else name, arm.is_in_order(name), core))
        else:
            found.append((speed, " ".join(entry.get("model name", "").split()) or unknown, False, core))
    found.sort(key=lambda each: -each[0])
    first_of_each_kind = {kind: core for _, kind, _, core in reversed(found)}
    caches: dict[int, int] = {}
    for core in first_of_each_kind.values():
        for level, size in _caches(read, core).items():
            caches[level] = min(size, caches.get(level, size))
    return Processors(tuple(each[1] for each in found), caches, any(each[2] for each in found))


def slow_cores(read: Read, count: int) -> set[int]:
    """The slowest kind among so many cores, or none if there is one kind. The C runtime follows the same rule."""
    cores = range(min(count, _MOST_COMPARED))
    for file in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = list(map(_number, read([f"{CPU_FOLDER}/cpu{core}/{file}" for core in cores])))
        known = sorted(filter(None, speeds))
        for limit, following in pairwise(known):
            if following - limit > limit // 8:
                return {core for core in cores if 0 < speeds[core] <= limit}
    return set()


def _entries(listing: str) -> dict[int, dict[str, str]]:
    """Old ARM kernels list the cores' numbers first, and then one description for all."""
    entries: dict[int, dict[str, str]] = {}
    latest: dict[str, str] = {}
    for line in listing.splitlines():
        key, _, value = map(str.strip, line.partition(":"))
        if key == "processor" and value.isdecimal():
            latest = entries[int(value)] = {}
        else:
            latest.setdefault(key, value)
    return {
        core: entry if "CPU part" in entry or "CPU part" not in latest else latest for core, entry in entries.items()
    }


def _arm_name(entry: Mapping[str, str]) -> str | None:
    try:
        implementer, part = int(entry["CPU implementer"], 0), int(entry["CPU part"], 0)
    except (KeyError, ValueError):
        return None
    return arm.CORE_NAMES.get((implementer, part), f"ARM-{implementer:02x}-{part:03x}")


def _caches(read: Read, core: int) -> dict[int, int]:
    folders = [f"{CPU_FOLDER}/cpu{core}/cache/index{index}" for index in _CACHE_INDICES]
    texts = iter(read([f"{folder}/{name}" for folder in folders for name in ("level", "type", "size")]))
    return {
        _number(level): _number(size) << _SIZE_SHIFTS.get(size.strip()[-1], 0)
        for level, kind, size in zip(texts, texts, texts, strict=True)
        if kind.strip() != "Instruction" and _number(level) and _number(size)
    }


def _number(text: str) -> int:
    found = re.match(r"[0-9]{1,18}", text)
    return int(found[0]) if found else 0
