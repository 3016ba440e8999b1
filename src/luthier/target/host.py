"""What this machine has, as Linux reports it."""

import os
import platform
from pathlib import Path, PurePosixPath

_LLVM_NAMES = {
    "abm": "lzcnt",
    "avx512_bf16": "avx512bf16",
    "avx512_vnni": "avx512vnni",
    "avx_vnni": "avxvnni",
    "bmi1": "bmi",
    "lahf_lm": "sahf",
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
}
_SIZE_SHIFTS = {"K": 10, "M": 20, "G": 30}


def host_features() -> frozenset[str]:
    """The features that both the CPU and the kernel support, under LLVM's names."""
    return frozenset(_LLVM_NAMES.get(flag, flag) for flag in _cpu_field("flags").split())


def host_cpu_name() -> str:
    return " ".join(_cpu_field("model name").split()) or platform.machine()


def usable_cores() -> int:
    """The cores that this process may run on, held to its control groups' CPU quota."""
    cores = len(_allowed_cores())
    return min(cores, quota_cores(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup")) or cores)


def quota_cores(membership: str, mount: Path) -> int | None:
    """The tightest quota on the groups in `membership` and on their ancestors, rounded up to whole cores."""
    quotas = []
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group at the mount's root, which the walk upwards reaches too.
        leaf = PurePosixPath(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            if controllers:
                fields = [_read(mount / "cpu" / folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                fields = _read(mount / folder / "cpu.max").split()
            if len(fields) == 2 and all(field.isdigit() and int(field) > 0 for field in fields):
                quotas.append(-(-int(fields[0]) // int(fields[1])))
    return min(quotas, default=None)


def host_caches() -> dict[int, int]:
    """Bytes of data cache by level, for the levels that the system reports."""
    sizes = {}
    for folder in Path(f"/sys/devices/system/cpu/cpu{min(_allowed_cores())}/cache").glob("index*"):
        level, size = _read(folder / "level"), _read(folder / "size")
        if _read(folder / "type") != "Instruction" and level.isdigit() and size[:-1].isdigit() and int(size[:-1]):
            sizes[int(level)] = int(size[:-1]) << _SIZE_SHIFTS.get(size[-1], 0)
    return sizes


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cpu_field(name: str) -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
