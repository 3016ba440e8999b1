"""Libraries that hold a given variant. A build serves all its variants, so tests share a few for each platform."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import luthier
from luthier.target.extensions import BYTES, extensions_of, with_extensions
from luthier.target.levels import LEVELS, all_forms
from luthier.toolchain.platforms import find_platform
from tests.platforms.models import models

KINDS = ("shared", "static")


def every_level(platform):
    return "x86-64" if platform == "x86-64-linux" else platform


def forms_like(form):
    """The variants that are tested with this one. Those with matrix instructions need another emulated core."""
    forms = all_forms(form.platform)
    return [other for other in forms if bool(other.matrix_instructions) == bool(form.matrix_instructions)]


def target_with(form, precision):
    """A library gains its extensions in order, so a variant that skips one needs a target that leaves that one out."""
    features = [extension.feature for extension in extensions_of(form) if extension.use in (BYTES, precision)]
    unused = set(features).difference(*(other.features for other in forms_like(form)))
    while features and features[-1] not in form.features:
        features.pop()
    if not (skipped := ",".join(f"-{feature}" for feature in sorted(unused | set(features) - form.features))):
        return every_level(form.platform)
    level = f"-mcpu={with_extensions(form, set()).name}" if len(LEVELS[form.platform]) > 1 else ""
    return f"llvm -mtriple={form.triple} {level} -mattr={skipped}"


def narrowest_precision(forms):
    return next((form.half for form in forms if form.half), "f32")


def suffix_of(platform, kind):
    system = find_platform(platform)
    return system.shared_suffix if kind == "shared" else system.static_suffixes[0]


@cache
def _built(root, name, suffix, target, precision):
    folder = Path(tempfile.mkdtemp(dir=root))
    luthier.compile(models()[name].model, folder / f"{name}{suffix}", targets=[target], precision=precision)
    return folder


def put_libraries(folder, form, kind):
    """Puts the models' libraries in a test's folder, and returns what to link. Builds are kept beside it."""
    root, suffix = folder.parent, suffix_of(form.platform, kind)
    precision = narrowest_precision([form, *forms_like(form)])
    one = _built(root, "one", suffix, target_with(form, precision), precision)
    for built in (one, _built(root, "two", suffix, every_level(form.platform), "f32")):
        shutil.copytree(built, folder, dirs_exist_ok=True)
    return [name + (".lib" if suffix == ".dll" else suffix) for name in models()]


def choosing(form):
    """The environment in which deployed.c runs this variant."""
    return {"ONE_VARIANT": form.name, "TWO_VARIANT": with_extensions(form, set()).name, "THREADS": 2}
