"""Files that are built once and kept between runs, each under a hash of all that went into it."""

import atexit
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from luthier.errors import ToolchainError


def cache_folder() -> Path:
    """The user's cache, or a private temporary folder where that cannot be written."""
    folder = platformdirs.user_cache_path("luthier").absolute() / "toolchain"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    return _temporary_cache()


def cached(name: str, ingredients: Iterable[str | bytes], build: Callable[[Path], None]) -> Path:
    """The file `name` made from `ingredients`. If it is not kept yet, `build` writes it at a path in an empty folder.

    Two processes may build at once: each renames a finished file into place, and the files are equivalent.
    """
    digest = hashlib.sha256()
    for ingredient in ingredients:
        digest.update(hashlib.sha256(os.fsencode(ingredient)).digest())
    path = cache_folder() / digest.hexdigest()[:32] / name
    # An empty file is what a power cut leaves of one that was just renamed.
    if not path.is_file() or path.stat().st_size == 0:
        with work_folder(path.parent.parent) as folder:
            build(folder / name)
            path.parent.mkdir(exist_ok=True)
            (folder / name).replace(path)
    return path


@contextmanager
def work_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder for intermediate files, removed afterwards."""
    try:
        with tempfile.TemporaryDirectory(prefix=".luthier-", dir=parent) as folder:
            yield Path(folder).absolute()
    except OSError as error:
        raise ToolchainError(
            f"cannot write build files in {parent or 'the temporary folder'}: {error.strerror or error}",
            "check that it is writable and has free space",
        ) from None


@functools.cache
def _temporary_cache() -> Path:
    try:
        folder = Path(tempfile.gettempdir()) / f"luthier-cache-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        # Cached code is run, so a folder that another user could have filled will not do.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
        folder = Path(tempfile.mkdtemp(prefix="luthier-cache-"))
    except OSError as error:
        raise ToolchainError(
            f"there is no writable folder for the build cache: {error}", "set XDG_CACHE_HOME to a writable folder"
        ) from None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
