"""Hidden folders for files that are not finished. What a killed process leaves, the next one removes.

A folder's owner holds a lock on a file in it, which the system releases however the owner ends. A folder's name ends in
a checksum of its start, so that nothing of a user's is taken for one.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from luthier.errors import UsageError
from luthier.termination import tidy_termination, uninterrupted

_PREFIX = ".luthier-"
_LOCK = ".lock"
_DIGITS = 8  # of the random part, and of the checksum


class OwnedFolder:
    """A new, private folder, which no other process removes while this one lives."""

    def __init__(self, parent: Path) -> None:
        remove_abandoned(parent)
        while True:
            self.path = parent.absolute() / _name(secrets.token_hex(_DIGITS // 2))
            self.path.mkdir(mode=0o700)
            try:
                self._lock = _open_lock(self.path)
            except FileNotFoundError:
                continue  # until it is locked, another process may take it for abandoned
            except OSError:
                self.path.rmdir()
                raise
            with suppress(OSError):  # where there are no locks, nothing is taken for abandoned
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            if is_same_file(self.path / _LOCK, self._lock):
                return
            os.close(self._lock)

    def remove(self) -> None:
        with uninterrupted():
            os.close(self._lock)  # first, since NFS keeps a folder that holds an open file
            shutil.rmtree(self.path, ignore_errors=True)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new folder in `parent` or among the temporary files, and remove it, also after SIGTERM or SIGHUP."""
    with tidy_termination(), ExitStack() as stack:
        with uninterrupted():
            folder = OwnedFolder(parent or Path(tempfile.gettempdir()))
            stack.callback(folder.remove)
        yield folder.path


def check_destination(path: Path) -> None:
    """Raise unless `path` is in a folder that exists, and is a file or is free."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}", "create it, or choose another path")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it exists and is not a file", "choose another name")


def put_in_place(drafts: Mapping[Path, Path]) -> None:
    """Sync the drafts and rename them. The slow parts come before and after, so the files change together."""
    with ExitStack() as stack:
        for draft, destination in drafts.items():
            with suppress(FileNotFoundError):
                # While the old file is open, a rename does not stop to free its blocks.
                stack.callback(os.close, os.open(destination, os.O_PATH | os.O_NOFOLLOW))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        with uninterrupted():
            for draft, destination in drafts.items():
                draft.replace(destination)


def remove_abandoned(parent: Path) -> None:
    """Remove this user's scratch folders whose owners have ended."""
    try:
        names = [name for name in os.listdir(parent) if name.startswith(_PREFIX)]
    except OSError:
        return
    for folder in (parent / name for name in names if name == _name(name[len(_PREFIX) : -_DIGITS])):
        with suppress(OSError), ExitStack() as stack:
            if folder.is_symlink() or folder.lstat().st_uid != os.geteuid():
                continue
            stack.callback(os.close, lock := _open_lock(folder))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_same_file(folder / _LOCK, lock):
                shutil.rmtree(folder)


def _name(start: str) -> str:
    return _PREFIX + start + hashlib.sha256(os.fsencode(start)).hexdigest()[:_DIGITS]


def _open_lock(folder: Path) -> int:
    """Open or create the lock file. An owner may be killed before it has made it, or after it has removed it."""
    return os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def is_same_file(path: Path, lock: int) -> bool:
    """Whether the open lock file is still the one at this path. Its last holder may have removed it."""
    try:
        return os.path.samestat(os.fstat(lock), path.stat())
    except FileNotFoundError:
        return False
