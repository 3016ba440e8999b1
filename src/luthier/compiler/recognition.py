"""From a device's identity in records to the kinds of core by which a library recognises that device."""

import re

from luthier.runtime.program import Core
from luthier.target import arm

_DESIGNS = {name: implementer << 12 | part for (implementer, part), name in arm.CORE_NAMES.items()}


def cores_of(identity: str, platform: str) -> tuple[Core, ...]:
    """The kinds in an identity such as "AMD EPYC x2". Empty unless a library could recognise them all at open."""
    read = _x86_core if platform.startswith("x86") else _arm_core
    counted = [re.fullmatch(r"(.+) x[0-9]+", part) for part in re.split(r"(?<=[0-9]) \+ ", identity)]
    cores = [read(" ".join(found[1].split())) if found else None for found in counted]
    return tuple(dict.fromkeys(core for core in cores if core)) if all(cores) else ()


def _x86_core(kind: str) -> Core | None:
    is_brand = kind and not kind.startswith(("emulated ", "x86_64"))  # the latter stands in for a missing name
    return Core(brand=kind) if is_brand else None


def _arm_core(kind: str) -> Core | None:
    found = re.fullmatch(r"(\S+)(?: ([0-9]{1,2}\.[0-9]{2}) GHz)?", kind)
    if not found:
        return None
    numbered = re.fullmatch(r"ARM-([0-9a-f]{2})-([0-9a-f]{3})", found[1])
    design = int(numbered[1] + numbered[2], 16) if numbered else _DESIGNS.get(found[1])
    return Core(design=design, megahertz=round(1000 * float(found[2] or 0))) if design else None
