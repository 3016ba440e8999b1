"""Target names, and TVM's target strings, to `Target` records."""

import difflib
import json
import os
import platform
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace

from luthier.errors import DeviceError, UsageError
from luthier.target import x86
from luthier.target.hardware import Target
from luthier.target.host import host_caches, host_features, usable_cores

MOST_THREADS = 1024  # the runtime's limit too

_NAMES = ("host", *(level.name for level in x86.LEVELS), "llvm")
_CHOICES = "use host, x86-64-v2, x86-64-v3, x86-64-v4, or a TVM string such as 'llvm -mcpu=core-avx2'"
_GPUS = ("cuda", "metal", "nvptx", "opencl", "rocm", "vulkan", "webgpu")
_OTHER_PLATFORMS = ("aarch64", "arm", "riscv", "wasm", "x86-64-android", "x86-64-windows")
_OPTIONS = ("device", "keys", "libs", "mattr", "mcpu", "mfloat-abi", "model", "mtriple", "num-cores", "tag", "target")
_ARM_CPUS = ("apple-", "arm", "cortex-", "kryo", "neoverse-")
_ARM_FEATURES = ("dotprod", "fp-armv8", "fullfp16", "i8mm", "neon", "sve", "v8", "v9", "vfp")
_ARM_MODELS = (
    *("bcm2711", "bcm2837", "kirin970", "mate10", "mate10pro", "p20", "p20pro", "pixel2"),
    *("rasp3b", "rasp4b", "rasp4b64", "rk3399", "snapdragon835", "ultra96"),
)
# Strings pasted from web pages come with typographic quotes and dashes.
_PLAIN_PUNCTUATION = str.maketrans("\u2013\u2014", "--", "'\"\u2018\u2019\u201c\u201d")


def host_target(threads: int | None = None) -> Target:
    """The highest level that this machine can run."""
    return _fitted(_host_level(), threads)


def parse_target(text: str | None, threads: int | None = None) -> Target:
    """The target that `text` names. None, "host" and a bare "llvm" mean this machine."""
    if text is None:
        return host_target(threads)
    kind, options = _split(text)
    level = _level(text, kind, options)
    if "libs" in options:
        warnings.warn("-libs has no effect: Luthier generates every kernel itself", stacklevel=2)
    if threads is None and "num-cores" in options:
        if not options["num-cores"].isdecimal():
            raise UsageError(f"-num-cores is {options['num-cores']!r} in target {text!r}", "give a whole number")
        threads = int(options["num-cores"])
    return _fitted(level, threads)


def parse_targets(texts: Iterable[str], threads: int | None = None) -> tuple[Target, ...]:
    """The variants of one library, widest vectors first. "x86-64" is every level, and no text at all is the host."""
    targets: dict[str, Target] = {}
    for text in list(texts) or ["host"]:
        for name in [level.name for level in x86.LEVELS] if text.strip() == "x86-64" else [text]:
            target = parse_target(name, threads)
            targets.setdefault(target.name, target)
    return tuple(sorted(targets.values(), key=lambda target: -target.vector_bytes))


def _split(text: str) -> tuple[str, dict[str, str]]:
    if text.lstrip().startswith("{"):
        return _split_json(text)
    kind, *words = text.translate(_PLAIN_PUNCTUATION).split() or [""]
    options: dict[str, str] = {}
    while words:
        word = words.pop(0)
        key, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            raise UsageError(f"cannot read {word!r} in target {text!r}", "write options as -key=value")
        if not equals and words and (key == "mattr" or not words[0].startswith("-")):
            value = words.pop(0)
        options[key] = f"{options[key]},{value}" if key == "mattr" and key in options else value
    return kind.lower(), options


def _split_json(text: str) -> tuple[str, dict[str, str]]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise UsageError(f"target {text!r} is not valid JSON: {error}", _CHOICES) from None
    options = {
        key: ",".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in fields.items()
    }
    return options.pop("kind", ""), options


def _level(text: str, kind: str, options: dict[str, str]) -> Target:
    if kind in _GPUS:
        raise UsageError(f"the GPU target {kind!r} is not supported", _CHOICES)
    if kind.startswith(_OTHER_PLATFORMS):
        raise _other_platform(text, kind)
    if kind == "x86-64":
        raise UsageError("target 'x86-64' stands for three variants, and one is needed here", _CHOICES)
    if kind not in _NAMES:
        raise _unknown("target", kind, [*_NAMES, *(f"llvm -mcpu={cpu}" for cpu in x86.CPUS if cpu == kind)], _CHOICES)
    _check_platform(text, options)
    for key, value in options.items():
        if key not in _OPTIONS:
            raise _unknown("target option", key, _OPTIONS, f"the options are {', '.join(_OPTIONS)}")
        if not value and key in ("mcpu", "mtriple", "target"):
            raise UsageError(f"-{key} has no value in target {text!r}", "write options as -key=value")

    attributes = [word for word in options.get("mattr", "").split(",") if word]
    for attribute in attributes:
        if attribute.lstrip("+-") not in x86.FEATURES:
            raise _unknown("CPU feature", attribute.lstrip("+-"), x86.FEATURES, "write them as -mattr=+avx2,+fma")
    wanted = [x86.FEATURES[word.lstrip("+")] for word in attributes if not word.startswith("-")]
    cpu = options.get("mcpu", kind if kind != "llvm" else None)
    if cpu in ("host", "native") or (cpu is None and not wanted):
        wanted.append(_host_level())
    elif cpu in x86.CPUS:
        wanted.append(x86.CPUS[cpu])
    elif cpu is not None:
        raise _unknown("CPU", cpu, x86.CPUS, _CHOICES)

    widest = max(level.vector_bytes for level in wanted)
    forbidden = {word[1:] for word in attributes if word.startswith("-")}
    allowed = [level for level in x86.LEVELS if level.vector_bytes <= widest and not level.features & forbidden]
    if not allowed:
        raise UsageError(f"target {text!r} is below x86-64-v2, the lowest level supported", _CHOICES)
    return allowed[-1]


def _check_platform(text: str, options: dict[str, str]) -> None:
    triple = options.get("mtriple") or options.get("target")
    if triple and not (triple.startswith(("x86_64-", "amd64-")) and triple.endswith(("linux", "linux-gnu"))):
        raise _other_platform(text, triple)
    if options.get("device", "cpu") not in ("cpu", "x86"):
        raise _other_platform(text, options["device"])
    if options.get("model") in _ARM_MODELS:
        raise _other_platform(text, options["model"])
    if options.get("mcpu", "").startswith(_ARM_CPUS):
        raise _other_platform(text, options["mcpu"])
    for attribute in options.get("mattr", "").split(","):
        if attribute.lstrip("+-").startswith(_ARM_FEATURES):
            raise _other_platform(text, attribute)


def _other_platform(text: str, name: str) -> UsageError:
    where = "" if name == text else f" in {text!r}"
    return UsageError(f"the target {name!r}{where} is not supported: Luthier builds for x86-64 Linux", _CHOICES)


def _unknown(what: str, name: str, known: Iterable[str], otherwise: str) -> UsageError:
    nearest = difflib.get_close_matches(name, list(known), cutoff=0.5)
    return UsageError(f"unknown {what} {name!r}", f"the nearest names: {', '.join(nearest)}" if nearest else otherwise)


def _host_level() -> Target:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise DeviceError(
            f"this machine ({platform.system()} on {platform.machine()}) is not supported", "use x86-64 Linux"
        )
    features = host_features()
    for level in reversed(x86.LEVELS):
        if level.features <= features:
            return level
    missing = ", ".join(sorted(x86.V2.features - features))
    raise DeviceError(f"this CPU lacks {missing}", "use a machine with x86-64-v2 or later")


def default_threads() -> int:
    """What the environment asks for, or else the usable cores. The C runtime follows the same rule."""
    for name in ("LUTHIER_NUM_THREADS", "TVM_NUM_THREADS"):
        text = os.environ.get(name, "").strip(" ") or "0"
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) > MOST_THREADS:
            raise UsageError(f"{name} is {text[:40]!r}", f"set it to a count from 1 to {MOST_THREADS}, or unset it")
        if int(text):
            return int(text)
    return min(usable_cores(), MOST_THREADS)


def _fitted(level: Target, threads: int | None) -> Target:
    """`level` with its thread count, and with this machine's caches if it can run here."""
    if threads is None:
        threads = default_threads()
    if not 1 <= threads <= MOST_THREADS:
        raise UsageError(f"cannot plan for {threads} threads", f"give a count from 1 to {MOST_THREADS}")
    caches = host_caches() if level.features <= host_features() else {}
    return replace(
        level,
        threads=threads,
        l1_bytes=caches.get(1, level.l1_bytes),
        l2_bytes=caches.get(2, level.l2_bytes),
        l3_bytes=caches.get(3, level.l3_bytes),
    )
