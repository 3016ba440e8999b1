"""Byte products and 16-bit floats: instructions beyond a level's, which a variant gets only if the model uses them."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from luthier.errors import UsageError
from luthier.target.hardware import Target, architecture

PRECISIONS = ("f32", "bf16", "f16")
BYTES = "bytes"
_OWNERS = {
    "bf16": "x86-64-v4 with AVX-512 BF16 (Cooper Lake, Sapphire Rapids, Zen 4 and later), or AArch64 with BF16",
    "f16": "AArch64 from ARMv8.2, or a GPU",
}


@dataclass(frozen=True)
class Extension:
    feature: str  # LLVM's name
    use: str  # BYTES, or a precision
    suffix: str  # of a variant's name
    gain: int  # the products of its instruction, over those of one in float32
    needs: str = ""  # another extension, which every core with this one has


# By architecture and the bytes of a vector, in the order of their suffixes. The newest come last, since a
# target's variants drop them from the end.
_EXTENSIONS = {
    ("x86-64", 32): (Extension("avxvnni", BYTES, "vnni", 4),),
    ("x86-64", 64): (Extension("avx512vnni", BYTES, "vnni", 4), Extension("avx512bf16", "bf16", "bf16", 2)),
    ("aarch64", 16): (
        Extension("dotprod", BYTES, "dotprod", 4),
        Extension("fullfp16", "f16", "f16", 2),
        Extension("i8mm", BYTES, "i8mm", 8, needs="dotprod"),
        Extension("bf16", "bf16", "bf16", 4),
    ),
}
_BY_FEATURE = {extension.feature: extension for extensions in _EXTENSIONS.values() for extension in extensions}
FEATURES = frozenset(_BY_FEATURE)


def multiplies_signed_bytes(platform: str) -> bool:
    """Whether the dot product takes int8 activations, as ARM's does. x86's takes uint8."""
    return architecture(platform) != "x86-64"


def extensions_of(level: Target) -> tuple[Extension, ...]:
    return () if level.gpu else _EXTENSIONS.get((architecture(level.platform), level.vector_bytes), ())


def uses_of(features: Set[str]) -> set[str]:
    return {_BY_FEATURE[feature].use for feature in features & FEATURES}


def with_extensions(target: Target, features: Set[str]) -> Target:
    """Return the target's level with exactly those of its extensions that are among `features`."""
    name, kept = target.name, [extension for extension in extensions_of(target) if extension.feature in features]
    for extension in reversed(extensions_of(target)):
        name = name.removesuffix(f"-{extension.suffix}")
    return replace(
        target,
        name="-".join((name, *(extension.suffix for extension in kept))),
        features=target.features - FEATURES | {extension.feature for extension in kept},
    )


def in_float32(target: Target) -> Target:
    if target.gpu:
        gpu = replace(target.gpu, half=0)
        return replace(target, name=gpu.name, gpu=gpu)
    return with_extensions(target, {feature for feature in target.features if uses_of({feature}) == {BYTES}})


def detected(level: Target, features: Set[str]) -> Target:
    """Return the level, marked as that of a machine known to have exactly these features."""
    return replace(level, barred=FEATURES - features, is_detected=True)


def _may_join(extension: Extension, others: Set[str]) -> bool:
    """Whether a variant with the others may have this one too. It has at most one precision."""
    has_other_precision = extension.use != BYTES and bool(uses_of(others) - {BYTES})
    return (not extension.needs or extension.needs in others) and not has_other_precision


def every_form(level: Target, uses: Set[str] | None = None) -> list[Target]:
    """Return the level with each combination of its extensions, or of those for `uses`, from the most to none."""
    combinations = [frozenset[str]()]
    for extension in extensions_of(level):
        if uses is None or extension.use in uses:
            suited = (others for others in combinations if _may_join(extension, others))
            combinations = [*(others | {extension.feature} for others in suited), *combinations]
    return [with_extensions(level, features) for features in combinations]


def extended(target: Target, uses: Set[str]) -> list[Target]:
    """Return the variants to build for a target, best first. A detected machine needs only the best."""
    if target.gpu:
        # Kernels only load and store float16, which every GPU can.
        gpu = replace(target.gpu, half=1)
        return [replace(target, name=gpu.name, gpu=gpu), target] if "f16" in uses else [target]
    features: list[str] = []
    for extension in extensions_of(target):
        if extension.use in uses and extension.feature not in target.barred and _may_join(extension, {*features}):
            features.append(extension.feature)
    variants = [with_extensions(target, set(features[:count])) for count in range(len(features), -1, -1)]
    return variants[:1] if target.is_detected else variants


def check_precision(precision: object) -> str:
    if precision is None:
        return "f32"
    if not isinstance(precision, str) or precision not in PRECISIONS:
        hint = f"use one of {', '.join(PRECISIONS)}. A model runs in int8 if it was quantised, with no flag"
        raise UsageError(f"--precision is {precision!r:.80}", hint)
    return precision


def require_precision(precision: str, targets: Iterable[Target], subject: str | None = None) -> None:
    """Raise UsageError unless some target has this precision. `subject` is what the message calls the targets."""
    targets = list(targets)
    if precision == "f32" or any(target.half == precision for target in targets):
        return
    names = ", ".join(dict.fromkeys(target.name for target in targets))
    subject = subject or (f"this machine ({names})" if all(target.is_detected for target in targets) else names)
    other = "f16" if precision == "bf16" else "bf16"
    has_other = any(variant.half for target in targets for variant in extended(target, {other}))
    raise UsageError(
        f"--precision {precision} cannot be used on {subject}: it needs {_OWNERS[precision]}",
        f"{f'use --precision {other}, ' * has_other}choose a target or device that has it, or leave --precision out",
    )


def peak_gain(features: Set[str], use: str) -> int:
    """Return how many times as many products an instruction does for this use as in float32, at most."""
    gains = (_BY_FEATURE[feature].gain for feature in features if uses_of({feature}) == {use})
    return max(gains, default=2 if use == BYTES else 1)
