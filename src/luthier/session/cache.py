"""The sessions' cache: a folder for each model, within a bound on the total size.

Files are written in scratch folders and renamed into place, and locks end with their process. So a process may be
killed at any moment.
"""

import fcntl
import functools
import hashlib
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from luthier.errors import UsageError
from luthier.folders import cache_folder, cannot_write, work_folder
from luthier.scratch import is_same_file, put_in_place

Stored = TypeVar("Stored")

_LIMIT, _DEFAULT_MEGABYTES = "LUTHIER_SESSION_CACHE_MB", 4096
_IN_USE, _BUILDING = "in-use.lock", "building.lock"


@functools.cache
def source_digest() -> str:
    """Return what tells this Luthier from any other. Installations from git share one version number."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()[:16]


class Entry:
    """One model's folder. While this object lives, no process removes more of it than libraries."""

    def __init__(self, digest: str) -> None:
        self.cache, self._limit = cache_folder("sessions"), _limit()
        self.folder = self.cache / digest[:32]
        self.model_folder, self.records = self.folder / "model", self.folder / "records.jsonl"
        try:
            while (lock := self._share()) is None:
                pass  # another process removed the folder meanwhile
            weakref.finalize(self, os.close, lock)
            os.utime(lock)
        except OSError as error:
            raise cannot_write(self.cache, error.strerror or str(error)) from None

    def read(self, name: str, kind: type[Stored]) -> Stored | None:
        """Return what a file holds, or None if it is missing, damaged or of another version's form."""
        try:
            return msgspec.json.decode((self.folder / name).read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    def write(self, name: str, value: object) -> None:
        with work_folder(self.cache) as folder:
            (folder / name).write_bytes(msgspec.json.encode(value))
            put_in_place({folder / name: self.folder / name})

    @contextmanager
    def building(self) -> Iterator[None]:
        """Take turns with other threads and processes, so that a library is built only once."""
        try:
            lock = (self.folder / _BUILDING).open("w")
        except OSError as error:
            raise cannot_write(self.cache, error.strerror or str(error)) from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not, if a child was forked meanwhile

    def trim_cache(self, spared: Path | None = None) -> None:
        """Remove what was used longest ago, until the cache fits. Records go last, since they took time to measure."""
        folders = [folder for folder in self.cache.iterdir() if not folder.name.startswith(".")]
        excess = sum(map(_size, folders)) - self._limit
        if excess <= 0:
            return
        libraries = [(_last_use(file), file, None) for folder in folders for file in folder.glob("*.so")]
        models = [(_last_use(folder / _IN_USE), folder / "model", folder) for folder in folders]
        large = sorted([*libraries, *models], key=lambda part: part[0])
        for _, path, owner in [*large, *((used, folder, folder) for used, _, folder in sorted(models))]:
            if excess > 0 and path != spared:
                excess -= self._remove(path, owner)

    def _share(self) -> int | None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        try:
            lock = os.open(self.folder / _IN_USE, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            return None
        fcntl.flock(lock, fcntl.LOCK_SH)
        if is_same_file(self.folder / _IN_USE, lock):
            return lock
        os.close(lock)
        return None

    def _remove(self, path: Path, owner: Path | None) -> int:
        """Remove a file or a folder, unless the entry `owner` is in use. Return the bytes that it had."""
        with work_folder(self.cache) as trash, suppress(OSError):
            with open(owner / _IN_USE if owner else trash / _IN_USE, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if owner is None or is_same_file(owner / _IN_USE, lock.fileno()):
                    path.rename(trash / "removed")  # at once, so that nobody finds half of it
            return _size(trash)
        return 0


def _limit() -> int:
    text = os.environ.get(_LIMIT, "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise UsageError(f"{_LIMIT} is {text!r:.80}", f"give a whole number of megabytes, such as {_DEFAULT_MEGABYTES}")
    return int(text[:15]) << 20


def _status(path: str | Path) -> os.stat_result | None:
    with suppress(OSError):  # another process may be trimming too
        return os.lstat(path)
    return None


def _size(folder: Path) -> int:
    files = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sum(status.st_size for status in map(_status, files) if status)


def _last_use(path: Path) -> float:
    return status.st_mtime if (status := _status(path)) else 0.0
