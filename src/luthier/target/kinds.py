"""From a kind of core as target/processors.py names it, to what a library recognises it by at open."""

import re

from luthier.library.program import Core
from luthier.target import arm


def core_of(kind: str, platform: str) -> Core | None:
    """Return the core for a name such as "Cortex-A78 2.40 GHz", or None if a library could not recognise it."""
    kind = " ".join(kind.split())
    if platform.startswith("x86"):
        is_brand = kind and not kind.startswith(("emulated ", "x86_64"))  # the latter stands in for a missing name
        return Core(brand=kind) if is_brand else None
    found = re.fullmatch(r"(\S+)(?: ([0-9]{1,2}\.[0-9]{2}) GHz)?", kind)
    if not found:
        return None
    numbered = re.fullmatch(r"ARM-([0-9a-f]{2})-([0-9a-f]{3})", found[1])
    design = int(numbered[1] + numbered[2], 16) if numbered else arm.DESIGNS.get(found[1])
    return Core(design=design, megahertz=round(1000 * float(found[2] or 0))) if design else None
