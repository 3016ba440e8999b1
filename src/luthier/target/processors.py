"""What Linux's files say of a machine's processors, whether it is this machine or a device."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from luthier.target import arm, designs
from luthier.target.hardware import Target

Read = Callable[[Sequence[str]], Sequence[str]]  # the text of each file, empty for one that cannot be read

CPU_FOLDER = "/sys/devices/system/cpu"
_LISTING = "/proc/cpuinfo"
_SIZE_SHIFTS = {"K": 10, "M": 20, "G": 30}
_CACHE_INDICES = range(5)
_MOST_COMPARED = 256


@dataclass(frozen=True)
class Processors:
    """Some of a machine's cores. If only some are slow, the caches and the order are those of the others."""

    kinds: tuple[str, ...]  # of each, the fastest first
    caches: Mapping[int, int]  # bytes of data cache by level, the least that any of them has
    in_order: bool
    fast: int = 0  # how many are fast, if some are slow

    def identity(self, count: int | None = None) -> str:
        """Return the hardware's name in records. `count` is how many of the cores are used, if not all."""
        return " + ".join(f"{kind} x{times}" for kind, times in Counter(self.kinds[:count]).items())

    def fit(self, target: Target) -> Target:
        return replace(target.with_caches(self.caches), in_order=self.in_order, fast_cores=self.fast)


def read_processors(read: Read, cores: Sequence[int], unknown: str) -> Processors:
    """Describe these cores from Linux's files. `unknown` is the name for a core that the files do not name."""
    entries = _entries(*read([_LISTING]))
    cores = _with_twins(read, cores, entries)
    speeds = map(_number, read([f"{CPU_FOLDER}/cpu{core}/cpufreq/cpuinfo_max_freq" for core in cores]))
    named = {}
    for core, speed in sorted(zip(cores, speeds, strict=True), key=lambda pair: -pair[1]):
        entry = entries.get(core, {})
        if design := _design(entry):
            # One design is in many chips, which the frequency tells apart.
            named[core] = arm.core_name(design) + (f" {speed / 1e6:.2f} GHz" if speed else "")
        else:
            named[core] = " ".join(entry.get("model name", "").split()) or unknown
    slow = slow_cores(read, max(*cores, *entries, 0) + 1)
    fast = [core for core in cores if core not in slow] or cores
    first_of_each_kind = {kind: core for core, kind in reversed(named.items()) if core in fast}
    used = {core: _design(entries.get(core, {})) for core in first_of_each_kind.values()}
    caches: dict[int, int] = {}
    for core, design in used.items():
        for level, size in _caches(read, core, design).items():
            caches[level] = min(size, caches.get(level, size))
    kinds = tuple(kind for core, kind in named.items() for _ in range(cores.count(core)))
    return Processors(kinds, caches, not designs.SMALL.isdisjoint(used.values()), len(fast) % len(cores))


def slow_cores(read: Read, count: int) -> set[int]:
    """Return the slow ones among `count` cores. The C runtime follows the same rule.

    Small designs are slow beside larger ones, and large designs never are. Other cores go by their speed.
    """
    entries = _entries(*read([_LISTING]))
    # An old kernel's one description may be wrong for some of the cores.
    is_vague = any(entry is following for entry, following in pairwise(entries.values()))
    known = {} if is_vague else {core: design for core, entry in entries.items() if (design := _design(entry))}
    if small := {core for core, design in known.items() if design in designs.SMALL}:
        return small if len(small) < len(known) else set()

    def counts_as_slow(core: int, share: float) -> bool:
        # AMD's compact cores are its large ones at a lower clock, where Intel's are of a smaller design.
        if core not in known and not _number(*read([f"{CPU_FOLDER}/cpu{core}/cpufreq/amd_pstate_highest_perf"])):
            return True
        return not designs.is_large(known.get(core, 0)) and share <= 5 / 8

    for file in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = list(map(_number, read([f"{CPU_FOLDER}/cpu{core}/{file}" for core in range(count)[:_MOST_COMPARED]])))
        if slow := {core for core in _slowest_kind(speeds) if counts_as_slow(core, speeds[core] / max(speeds))}:
            return slow
    return set()


def lacks_extensions(listing: str) -> bool:
    """Whether /proc/cpuinfo has a core without dot products and float16, which the kernel may report all the same."""
    return any(_design(entry) in designs.ARMV8_0 for entry in _entries(listing).values())


def listed_cores(text: str) -> set[int]:
    """Return the cores in a list such as "0-3,7" or "4 5 6"."""
    ranges = re.findall(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", text)
    return {core for first, last in ranges for core in range(int(first), int(last or first) + 1)}


def _slowest_kind(speeds: Sequence[int]) -> list[int]:
    """Return the cores below the first gap in speed of over an eighth, if any. Cores of one kind differ by less."""
    gaps = (limit for limit, following in pairwise(sorted(filter(None, speeds))) if following - limit > limit // 8)
    limit = next(gaps, 0)
    return [core for core, speed in enumerate(speeds) if 0 < speed <= limit]


def _with_twins(read: Read, cores: Sequence[int], listed: Collection[int]) -> list[int]:
    """Replace each offline core, which /proc/cpuinfo omits, by a listed one that shares its clock."""
    if all(core in listed for core in cores):
        return list(cores)
    clusters = map(listed_cores, read([f"{CPU_FOLDER}/cpu{core}/cpufreq/related_cpus" for core in listed]))
    twins = {core: twin for twin, cluster in zip(listed, clusters, strict=True) for core in cluster}
    return [core if core in listed else twins.get(core, core) for core in cores]


def _entries(listing: str) -> dict[int, dict[str, str]]:
    """Parse /proc/cpuinfo by core. Old ARM kernels list all the cores' numbers, and then one description for all."""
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


def _design(entry: Mapping[str, str]) -> int:
    """Return the core's design number, or 0 if it is not ARM."""
    try:
        return int(entry["CPU implementer"], 0) << 12 | int(entry["CPU part"], 0)
    except (KeyError, ValueError):
        return 0


def _caches(read: Read, core: int, design: int) -> dict[int, int]:
    folders = [f"{CPU_FOLDER}/cpu{core}/cache/index{index}" for index in _CACHE_INDICES]
    texts = iter(read([f"{folder}/{name}" for folder in folders for name in ("level", "type", "size")]))
    found = {
        _number(level): _number(size) << _SIZE_SHIFTS.get(size.strip()[-1], 0)
        for level, kind, size in zip(texts, texts, texts, strict=True)
        if kind.strip() != "Instruction" and _number(level) and _number(size)
    }
    # A kernel that knows the second level would know of a third.
    return found if 2 in found else designs.usual_caches(design) | found


def _number(text: str) -> int:
    found = re.match(r"[0-9]{1,18}", text)
    return int(found[0]) if found else 0
