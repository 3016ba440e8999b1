"""Target names, and TVM's target strings, to `Target` records."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from luthier.errors import UsageError
from luthier.target import arm, extensions, x86
from luthier.target.gpu_strings import parse_gpu
from luthier.target.gpus import APIS
from luthier.target.hardware import Target, architecture
from luthier.target.host import check_core_class, host_features, host_platform, host_processors, usable_cores
from luthier.target.levels import LEVELS, best_level, for_platform, gpu_target
from luthier.target.tvm_strings import check_options, split_target, unknown

MOST_THREADS = 1024  # the runtime's limit too

# The platform that each name stands for.
_NAMED = {level.name: x86.PLATFORM for level in x86.LEVELS} | {name: name for name in LEVELS if name != x86.PLATFORM}
_NAMES = ("host", *_NAMED, "llvm", *APIS)
_CHOICES = f"use host, {', '.join((*_NAMED, *APIS))}, or a TVM string such as 'llvm -mcpu=core-avx2'"
_OTHER_GPUS = ("metal", "nvptx", "rocm", "vulkan", "webgpu")
_OTHER_PLATFORMS = ("riscv", "wasm")
_OPTIONS = ("device", "keys", "libs", "mattr", "mcpu", "mfloat-abi", "model", "mtriple", "num-cores", "tag", "target")
_TRIPLES = {
    r"(x86_64|amd64)-(\w+-)?linux(-gnu)?": x86.PLATFORM,
    r"(x86_64|amd64)-(\w+-)?linux-android\d*": "x86-64-android",
    r"(x86_64|amd64)-(\w+-)?(windows(-gnu|-msvc[\d.]*)?|win32|mingw32)": "x86-64-windows",
    r"(aarch64|arm64)-(\w+-)?linux(-gnu)?": "aarch64-linux",
    r"(aarch64|arm64)-(\w+-)?linux-android\d*": "aarch64-android",
    r"(arm|armv7[al]?|armv8l|thumbv7a?)-(\w+-)?linux-gnueabihf": "armv7-linux",
    r"(arm|armv7[al]?|armv8l|thumbv7a?)-(\w+-)?linux-android(eabi)?\d*": "armv7-android",
}


def host_target(threads: int | None = None, cores: str | None = None) -> Target:
    """Return the highest level that this machine can run."""
    return _fitted(_host_level(), threads, cores)


def parse_target(
    text: str | None, threads: int | None = None, cores: str | None = None, host: str | None = None
) -> Target:
    """Return the target that `text` names. None, "host" and a bare "llvm" mean this machine. `host` is a GPU's."""
    platform = None if host is None else stated_platform([] if text is None else [text], host)
    if text is None:
        return host_target(threads, cores)
    kind, options = split_target(text)
    if kind in APIS:
        target = gpu_target(parse_gpu(text, kind, options), platform or host_platform())
    else:
        target = _level(text, kind, options)
    if "libs" in options:
        warnings.warn("-libs has no effect: Luthier generates every kernel itself", stacklevel=2)
    return target if target.gpu else _fitted(target, stated_threads([text]) if threads is None else threads, cores)


def parse_targets(
    texts: Iterable[str], threads: int | None = None, cores: str | None = None, host: str | None = None
) -> tuple[Target, ...]:
    """Return the variants of one library, in order. "x86-64" is every level, and no text at all is the host."""
    texts = list(texts)
    platform = stated_platform(texts, host) or host_platform()
    targets: dict[str, Target] = {}
    for text in texts or ["host"]:
        for target in _variants(text, threads, cores):
            first = targets.setdefault(target.name, for_platform(target, platform))
            if first.gpu and target.gpu and first.gpu.tags != target.gpu.tags:
                raise UsageError(f"two targets with different limits are both {target.name}", "leave one out")
    if platform.endswith("android") and all(target.gpu for target in targets.values()):
        targets[platform] = _fitted(LEVELS[platform][0], threads, cores)
    return in_order(list(targets.values()))


def in_order(targets: Sequence[Target]) -> tuple[Target, ...]:
    """Sort the CPU targets by level, highest first, and leave the GPUs in their places."""
    cpus = [target for target in targets if not target.gpu]
    processors = iter(sorted(cpus, key=lambda target: -len(target.features - extensions.FEATURES)))
    return tuple(target if target.gpu else next(processors) for target in targets)


def stated_platform(texts: Sequence[str], host: str | None = None) -> str | None:
    """Return the one platform that `host` and the CPU targets name, or None if that is left to a device."""
    if host is not None and not texts:
        raise UsageError("--target-host names a GPU's host, and there is no --target", "add --target opencl or cuda")
    if host is not None and split_target(host)[0] in APIS:
        raise UsageError(f"--target-host is {host!r}, a GPU", "name its processor, such as aarch64-android")
    platforms: dict[str, None] = {}
    for text in (*([] if host is None else [host]), *texts):
        kind, options = split_target(text)
        if kind not in APIS:
            platforms[x86.PLATFORM if text.strip() == "x86-64" else _level(text, kind, options).platform] = None
    if len(platforms) > 1:
        raise UsageError(
            f"one library cannot be for both {' and '.join(platforms)}", "build a library for each platform"
        )
    return next(iter(platforms), None)


def _variants(text: str, threads: int | None, cores: str | None) -> list[Target]:
    if text.strip() == "x86-64":
        return [_fitted(level, threads, cores) for level in x86.LEVELS]
    target = parse_target(text, threads, cores)
    if target.gpu or target.platform == x86.PLATFORM or target.platform not in x86.TRIPLES:
        return [target]
    kind, options = split_target(text)
    levels = [replace(_fitted(level, target.threads, cores), barred=target.barred) for level in LEVELS[target.platform]]
    if _x86_cpu(kind, options) is None and not re.search(r"(^|,)[+\w]", options.get("mattr", "")):
        forbidden = set(options.get("mattr", "").replace(",-", ",").removeprefix("-").split(","))
        return [level for level in levels if not level.features & forbidden]
    # An app cannot choose its devices, so it always gets the baseline too.
    return [target, levels[0]] if target.platform.endswith("android") else [target]


def stated_threads(texts: Iterable[str]) -> int | None:
    """Return the first -num-cores among these target strings."""
    for text in texts:
        if (count := split_target(text)[1].get("num-cores")) is not None:
            if not re.fullmatch("[0-9]{1,9}", count):
                raise UsageError(f"-num-cores is {count!r} in target {text!r}", "give a whole number")
            return int(count)
    return None


def _level(text: str, kind: str, options: Mapping[str, str]) -> Target:
    if kind in _OTHER_GPUS:
        raise UsageError(f"the GPU target {kind!r} is not supported", _CHOICES)
    if kind.startswith(_OTHER_PLATFORMS):
        raise _other_platform(text, kind)
    if kind == "x86-64":
        raise UsageError("target 'x86-64' stands for three variants, and one is needed here", _CHOICES)
    if kind not in _NAMES:
        cpus = (f"llvm -mcpu={cpu}" for cpu in (*x86.CPUS, *arm.CPUS) if cpu == kind)
        raise unknown("target", kind, [*_NAMES, *cpus], _CHOICES)
    check_options(options, _OPTIONS)
    for key, value in options.items():
        if not value and key in ("mcpu", "mtriple", "target"):
            raise UsageError(f"-{key} has no value in target {text!r}", "write options as -key=value")
    if options.get("device", "cpu") not in ("cpu", "x86", "arm_cpu"):
        raise _other_platform(text, options["device"])

    platform = _platform(text, kind, options)
    attributes = [word for word in options.get("mattr", "").split(",") if word]
    known = x86.FEATURES if platform in x86.TRIPLES else arm.FEATURES
    for attribute in attributes:
        if attribute.lstrip("+-") not in known:
            raise unknown("CPU feature", attribute.lstrip("+-"), known, f"{platform} has no such feature")
    if platform in x86.TRIPLES:
        level = for_platform(_x86_level(text, platform, _x86_cpu(kind, options), attributes), platform)
    else:
        level = _arm_level(text, platform, options, attributes)
    if _is_this_machine(kind, options, platform):
        level = extensions.detected(level, host_features())
    left_out = extensions.FEATURES.intersection(word[1:] for word in attributes if word.startswith("-"))
    return replace(level, barred=level.barred | left_out)


def _is_this_machine(kind: str, options: Mapping[str, str], platform: str) -> bool:
    if platform != host_platform() or re.search(r"(^|,)[+\w]", options.get("mattr", "")):
        return False
    is_bare = kind == "llvm" and options.keys().isdisjoint(("mtriple", "target", "model"))
    return options.get("mcpu", "host" if is_bare else kind) in ("host", "native")


def _platform(text: str, kind: str, options: Mapping[str, str]) -> str:
    if triple := options.get("mtriple") or options.get("target"):
        found = next((platform for form, platform in _TRIPLES.items() if re.fullmatch(form, triple)), None)
        if found is None:
            raise _other_platform(text, triple)
        if _NAMED.get(kind, found) != found and not (kind in x86.CPUS and found in x86.TRIPLES):
            raise UsageError(f"target {text!r} names both {_NAMED[kind]} and {found}", "leave one out")
        return found
    if kind in _NAMED:
        return _NAMED[kind]
    if options.get("model") in arm.MODELS:
        return arm.MODELS[options["model"]][0]
    attributes = {word.lstrip("+-") for word in options.get("mattr", "").split(",")}
    is_arm = options.get("device") == "arm_cpu" or options.get("mcpu") in arm.CPUS
    if (is_arm or attributes & {*arm.FEATURES} - {*x86.FEATURES}) and host_platform() == x86.PLATFORM:
        raise UsageError(
            f"target {text!r} is for ARM, and does not say for which platform",
            f"add a triple, such as -mtriple=aarch64-linux-android, or use one of {', '.join(arm.BASELINES)}",
        )
    return x86.PLATFORM if options.get("mcpu") in x86.CPUS else host_platform()


def _x86_cpu(kind: str, options: Mapping[str, str]) -> str | None:
    return options.get("mcpu", None if kind in ("llvm", *x86.TRIPLES) else kind)


def _x86_level(text: str, platform: str, cpu: str | None, attributes: list[str]) -> Target:
    wanted = [x86.FEATURES[word.lstrip("+")] for word in attributes if not word.startswith("-")]
    if cpu is None and not wanted:
        cpu = "host" if platform == x86.PLATFORM else "generic"
    if cpu in ("host", "native"):
        wanted.append(_host_level() if host_platform() == x86.PLATFORM else x86.V2)
    elif cpu in x86.CPUS:
        wanted.append(x86.CPUS[cpu])
    elif cpu is not None:
        raise unknown("CPU", cpu, x86.CPUS, _CHOICES)
    most = max((level.features for level in wanted), key=len)
    forbidden = {word[1:] for word in attributes if word.startswith("-")}
    allowed = [level for level in x86.LEVELS if level.features <= most and not level.features & forbidden]
    if not allowed:
        raise UsageError(f"target {text!r} is below x86-64-v2, the lowest level supported", _CHOICES)
    return allowed[-1]


def _arm_level(text: str, platform: str, options: Mapping[str, str], attributes: list[str]) -> Target:
    _, usual, threads = arm.MODELS.get(options.get("model", ""), (platform, "generic", arm.BASELINES[platform].threads))
    cpu = options.get("mcpu", usual)
    if cpu not in (*arm.CPUS, "generic", "host", "native"):
        raise unknown("CPU", cpu, arm.CPUS, "leave -mcpu out: the library then serves every core")
    if "-neon" in attributes:
        raise UsageError(f"target {text!r} has no NEON, which Luthier's kernels need", "leave -neon out")
    if platform == "armv7-linux" and options.get("mfloat-abi", "hard") != "hard":
        raise UsageError(f"target {text!r} is for soft floats, and armv7-linux has hard ones", "leave -mfloat-abi out")
    barred = arm.lacked_by(cpu).difference(word.lstrip("+") for word in attributes)
    return replace(arm.for_cpu(platform, cpu), threads=threads, barred=barred)


def _other_platform(text: str, name: str) -> UsageError:
    where = "" if name == text else f" in {text!r}"
    return UsageError(f"the target {name!r}{where} is not supported", _CHOICES)


def _host_level() -> Target:
    return extensions.detected(best_level(host_platform(), host_features()), host_features())


def default_threads(cores: str | None = None) -> int:
    """Return the threads that the environment asks for, or else the usable cores. The C runtime does the same."""
    for name in ("LUTHIER_NUM_THREADS", "TVM_NUM_THREADS"):
        text = os.environ.get(name, "").strip(" ") or "0"
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) > MOST_THREADS:
            raise UsageError(f"{name} is {text[:40]!r}", f"set it to a count from 1 to {MOST_THREADS}, or unset it")
        if int(text):
            return int(text)
    return min(usable_cores(cores), MOST_THREADS)


def _fitted(level: Target, threads: int | None, cores: str | None) -> Target:
    """Return the level with its thread count, and with this machine's caches if it can run here."""
    check_core_class(cores)
    # Every x86-64 platform is planned alike, so that what is tuned on Linux is what the others get.
    is_native = host_platform() == (x86.PLATFORM if architecture(level.platform) == "x86-64" else level.platform)
    if threads is None:
        threads = default_threads(cores) if is_native else level.threads
    if not 1 <= threads <= MOST_THREADS:
        raise UsageError(f"cannot plan for {threads} threads", f"give a count from 1 to {MOST_THREADS}")
    if is_native and level.features <= host_features():
        level = host_processors(cores).fit(level)
    return replace(level, threads=threads)
