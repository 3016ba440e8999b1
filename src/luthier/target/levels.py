"""Every instruction set that code is generated for, by platform."""

from collections.abc import Set

from luthier.errors import DeviceError
from luthier.target import arm, x86
from luthier.target.hardware import Target

# Each platform's baseline comes first.
LEVELS: dict[str, tuple[Target, ...]] = {
    x86.PLATFORM: x86.LEVELS,
    **{platform: (baseline,) for platform, baseline in arm.BASELINES.items()},
}


def best_level(platform: str, features: Set[str], owner: str = "this CPU") -> Target:
    for level in reversed(LEVELS[platform]):
        if level.features <= features:
            return level
    lowest = LEVELS[platform][0]
    raise DeviceError(
        f"{owner} lacks {', '.join(sorted(lowest.features - features))}, and so can run no target",
        f"use a machine that can run {lowest.name}",
    )


def level_name(platform: str, features: Set[str]) -> str:
    """The platform's own name, if no level has these features."""
    return next((level.name for level in LEVELS.get(platform, ()) if level.features == features), platform)
