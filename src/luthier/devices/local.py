"""This machine as a device: `local`, or with limits, `local:threads=1,isa=v3`."""

from pathlib import Path

from luthier.devices.transport import Transport
from luthier.errors import DeviceError, UsageError
from luthier.target import host_cpu_name, host_features, host_target, parse_target, usable_cores, x86
from luthier.toolchain import build_executable
from luthier.toolchain.compiling import RUNTIME_FOLDER

_EXAMPLE = "write local, or with limits, local:threads=1,isa=v3"


def build_agent(platform: str) -> Path:
    return build_executable([*sorted(path.name for path in RUNTIME_FOLDER.glob("agent*.c")), "pool.c"], platform)


def local_transport(spec: str) -> Transport:
    limits = _limits(spec)
    cores, features = usable_cores(), host_features()
    if "threads" in limits:
        if not limits["threads"].isdecimal() or int(limits["threads"]) == 0:
            raise UsageError(f"threads is {limits['threads']!r} in device {spec!r}", "give a whole number above 0")
        cores = min(cores, int(limits["threads"]))
    target = host_target(cores)
    if "isa" in limits:
        levels = {level.name.removeprefix("x86-64-"): level for level in x86.LEVELS}
        level = levels.get(limits["isa"].removeprefix("x86-64-"))
        if level is None:
            raise UsageError(f"isa is {limits['isa']!r} in device {spec!r}", f"use one of {', '.join(levels)}")
        if missing := level.features - features:
            raise DeviceError(
                f"this machine cannot run {level.name}: it lacks {', '.join(sorted(missing))}",
                f"use isa={target.name.removeprefix('x86-64-')} or lower",
            )
        target, features = parse_target(level.name, cores), level.features
    return Transport(spec, (str(build_agent(target.platform)),), host_cpu_name(), features, target)


def _limits(spec: str) -> dict[str, str]:
    limits = {}
    for word in filter(None, spec.partition(":")[2].split(",")):
        name, equals, value = map(str.strip, word.partition("="))
        if name not in ("threads", "isa") or not equals:
            raise UsageError(f"cannot read {word!r} in device {spec!r}", _EXAMPLE)
        if name in limits:
            raise UsageError(f"device {spec!r} gives {name} twice", _EXAMPLE)
        limits[name] = value
    return limits
