"""Where builds write: the cache's folder, and folders for intermediate files."""

import atexit
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from luthier.errors import ToolchainError
from luthier.scratch import OwnedFolder, remove_abandoned, scratch_folder

_ROOM = 16 << 20  # bytes, several times what a platform's first build takes


def has_room(folder: Path) -> bool:
    return shutil.disk_usage(folder).free >= _ROOM


def cache_folder(part: str = "toolchain") -> Path:
    """Return a part of the user's cache, or of a private folder among the temporary files where that will not do."""
    usable = []
    for folder in _candidates(part):
        # The agent is started from the cache, and libraries are loaded from it.
        if has_room(folder) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
        usable.append(folder)
    if not usable:
        raise ToolchainError(
            "there is no writable folder for the build cache", "set XDG_CACHE_HOME or TMPDIR to a folder of your own"
        )
    return usable[0]


@contextmanager
def work_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a scratch folder for intermediate files. An OSError in the block is reported as a failure to write."""
    try:
        with scratch_folder(parent) as folder:
            yield folder
    except OSError as error:
        raise cannot_write(parent, error.strerror or str(error)) from None


@contextmanager
def library_folder() -> Iterator[Path]:
    """Yield a folder for libraries that are loaded and not kept. Some systems allow no code in /tmp."""
    parent = None
    with ExitStack() as stack:
        try:
            if os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC:
                parent = cache_folder()
            folder = stack.enter_context(scratch_folder(parent))
        except OSError as error:
            raise cannot_write(parent, error.strerror or str(error)) from None
        yield folder


def remove_leftovers() -> None:
    """Remove what killed runs left in the cache and among the temporary files."""
    remove_abandoned(cache_folder())
    with suppress(OSError):  # there may be no temporary folder
        remove_abandoned(Path(tempfile.gettempdir()))


def cannot_write(parent: Path | None, reason: str) -> ToolchainError:
    return ToolchainError(
        f"cannot write build files in {parent or tempfile.tempdir or 'the temporary folder'}: {reason}",
        "check that it is writable and has free space. TMPDIR moves temporary files, and XDG_CACHE_HOME the cache",
    )


def _candidates(part: str) -> Iterator[Path]:
    """Yield the folders that can be written and trusted, best first."""
    with suppress(RuntimeError):  # a user without a home
        own = platformdirs.user_cache_path("luthier")
        if own.is_absolute() and _claim(Path(os.path.realpath(own))) and _claim(own / part):
            yield own / part
    with suppress(OSError):
        temporary = Path(tempfile.gettempdir())
        named = temporary / f"luthier-cache-{os.getuid()}"
        # Anyone may have taken that name first.
        private = named if not named.is_symlink() and _claim(named, closed=0o077) else _until_exit(temporary)
        (private / part).mkdir(mode=0o700, exist_ok=True)
        yield private / part


def _claim(folder: Path, closed: int = stat.S_IWOTH) -> bool:
    """Create the folder, and return whether it is ours alone. Cached code is run, so no other may fill it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & closed and os.access(folder, os.W_OK | os.X_OK)


@functools.cache
def _until_exit(parent: Path) -> Path:
    folder = OwnedFolder(parent)
    atexit.register(folder.remove)
    return folder.path
