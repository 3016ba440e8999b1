"""What this machine has, as Linux reports it."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from luthier.errors import DeviceError, UsageError
from luthier.target import extensions
from luthier.target.processors import (
    CPU_FOLDER,
    Processors,
    lacks_extensions,
    listed_cores,
    read_processors,
    slow_cores,
)

CORE_CLASSES = ("fast", "all", "slow")

_PLATFORMS = {"x86_64": "x86-64-linux", "aarch64": "aarch64-linux"}
_LLVM_NAMES = {
    "abm": "lzcnt",
    "asimd": "neon",
    "asimddp": "dotprod",
    "asimdhp": "fullfp16",
    "avx512_bf16": "avx512bf16",
    "avx512_vnni": "avx512vnni",
    "avx_vnni": "avxvnni",
    "bmi1": "bmi",
    "fp": "fp-armv8",
    "lahf_lm": "sahf",
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
}


def host_platform() -> str:
    if platform.system() != "Linux" or platform.machine() not in _PLATFORMS:
        raise DeviceError(
            f"this machine ({platform.system()} on {platform.machine()}) is not supported",
            "use Linux on x86-64 or AArch64",
        )
    return _PLATFORMS[platform.machine()]


def host_features() -> frozenset[str]:
    """Return the features that both the CPU and the kernel support, under LLVM's names."""
    listing = _read(Path("/proc/cpuinfo"))
    flags = _field(listing, "flags") or _field(listing, "Features")
    features = frozenset(_LLVM_NAMES.get(flag, flag) for flag in flags.split())
    return features - extensions.FEATURES if lacks_extensions(listing) else features


def host_processors(cores: str | None = None) -> Processors:
    return read_processors(_read_all, _cores_of_class(cores), platform.machine())


def host_cpu_name() -> str:
    return host_processors().kinds[0]


def check_core_class(cores: str | None) -> None:
    if cores not in (None, *CORE_CLASSES):
        raise UsageError(f"--cores is {cores!r}", f"use one of {', '.join(CORE_CLASSES)}")


def usable_cores(cores: str | None = None) -> int:
    """Return how many cores of this class (by default, fast) the process may use, within its cgroups' CPU quota."""
    count = len(_cores_of_class(cores))
    return min(count, quota_cores(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup")) or count)


def quota_cores(membership: str, mount: Path) -> int | None:
    """Return the tightest quota of the cgroups in `membership` and their ancestors, rounded up to whole cores."""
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


def _cores_of_class(cores: str | None) -> list[int]:
    check_core_class(cores)
    count = os.cpu_count() or 1
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(count))
    # The affinity leaves out cores that the kernel has parked until there is work for them.
    status, online = _read_all(["/proc/thread-self/status", f"{CPU_FOLDER}/online"])
    allowed |= listed_cores(_field(status, "Cpus_allowed_list")) & listed_cores(online)
    slow = set() if cores == "all" else slow_cores(_read_all, max(count, max(allowed) + 1))
    return sorted((allowed & slow if cores == "slow" else allowed - slow) or allowed)


def _read_all(paths: Sequence[str]) -> list[str]:
    return [_read(Path(path)) for path in paths]


def _field(text: str, name: str) -> str:
    for line in text.splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
