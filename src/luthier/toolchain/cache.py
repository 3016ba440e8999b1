"""Files that are built once and kept between runs, each under a hash of all that went into it."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from luthier.folders import cache_folder, work_folder


def cached(name: str, ingredients: Iterable[str | bytes], build: Callable[[Path], None]) -> Path:
    """Return the cached file `name` for `ingredients`. If it is missing or damaged, `build` writes it first.

    Two processes may build at once: each renames a finished file into place, and the files are equivalent.
    """
    digest = hashlib.sha256()
    for ingredient in ingredients:
        digest.update(hashlib.sha256(os.fsencode(ingredient)).digest())
    cache = cache_folder()
    path = cache / digest.hexdigest()[:32] / name
    seal = path.with_name(f"{name}.seal")
    with suppress(OSError):
        if seal.read_bytes() == _seal(path):
            return path
    with work_folder(cache) as folder:
        build(folder / name)
        (folder / seal.name).write_bytes(_seal(folder / name))
        path.parent.mkdir(mode=0o700, exist_ok=True)
        for file in (path, seal):
            (folder / file.name).replace(file)
    return path


def _seal(path: Path) -> bytes:
    """Return a checksum of the contents and the mode, which a power cut or a careless copy may change."""
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()} executable={os.access(path, os.X_OK)}\n".encode()
