"""Finds a model's entry in the cache, by its content, and keeps a copy of the model there.

A session may compile long after it was made, when the user's file has been deleted or exported again.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from luthier.errors import ModelError
from luthier.folders import work_folder
from luthier.scratch import put_in_place
from luthier.session.cache import Entry, source_digest
from luthier.session.interface import Interface

Source = str | os.PathLike[str] | bytes


class StoredModel:
    """A model's entry and interface. It remembers their source, in case the cache is deleted."""

    def __init__(self, source: Source) -> None:
        self._source: Path | bytes
        if isinstance(source, str | os.PathLike):
            path = Path(source).absolute()
            with _reading(path):
                self._source = path.read_bytes() if path.is_fifo() else path
        elif isinstance(source, bytes | bytearray | memoryview):
            self._source = bytes(source)
        else:
            raise ModelError(
                f"a model cannot be of type {type(source).__name__}",
                "give a path, or bytes as from SerializeToString()",
            )
        self.entry, self.interface = _open(self._source)

    @property
    def path(self) -> Path:
        return self.entry.model_folder / self.interface.file_name

    def restore(self) -> None:
        """Copy the model into the cache again, if it has gone from there."""
        if not os.path.exists(self.path):
            entry, interface = _open(self._source)
            if entry.folder.name != self.entry.folder.name:
                raise ModelError("the cache was deleted, and the model's file has changed", "make a new session")
            self.entry, self.interface = entry, interface


def _open(source: Path | bytes) -> tuple[Entry, Interface]:
    if isinstance(source, Path):
        return _open_file(source)
    entry = Entry(hashlib.sha256(source).hexdigest())
    interface = entry.read(_interface_name(), Interface)
    if interface and (entry.model_folder / interface.file_name).exists():
        return entry, interface
    from luthier.session.importing import require_whole

    require_whole(source)
    with work_folder(entry.cache) as folder:
        (folder / "model.onnx").write_bytes(source)
        return _open_file(folder / "model.onnx")


def _open_file(path: Path) -> tuple[Entry, Interface]:
    entry = Entry(digest := _digest(path))
    if not (interface := entry.read(_interface_name(), Interface)):
        from luthier.session.importing import read_interface

        interface = read_interface(path)
        if _digest(path) != digest:
            raise _changed(path)
        entry.write(_interface_name(), interface)
    files = {name: path.parent / name for name in interface.side_files}
    digests = [*map(_digest, files.values()), digest]
    if files:  # models with other weights may have the same main file
        entry = Entry(hashlib.sha256("".join(digests).encode()).hexdigest())
    if not (entry.model_folder / interface.file_name).exists():
        from luthier.session.importing import check_side_file

        for name in files:  # the interface may have been read in another folder
            check_side_file(path, name)
        _copy(entry, files | {interface.file_name: path}, digests)
    return entry, interface


def _copy(entry: Entry, files: dict[str, Path], digests: Sequence[str]) -> None:
    """Copy the files into the entry. They appear in order, so the last one shows that all are there."""
    with work_folder(entry.cache) as folder:
        drafts: dict[Path, Path] = {}
        for (name, path), digest in zip(files.items(), digests, strict=True):
            draft = shutil.copyfile(path, folder / str(len(drafts)))
            if _digest(draft) != digest:
                raise _changed(path)
            drafts[draft] = entry.model_folder / name
            drafts[draft].parent.mkdir(parents=True, exist_ok=True)
        put_in_place(drafts)
    entry.trim_cache()


def _interface_name() -> str:
    return f"interface-{source_digest()}.json"  # another version may support other operators


def _digest(path: Path) -> str:
    with _reading(path):
        if not path.is_file():
            raise ModelError(f"cannot read {path}: there is no such file", "give the path of an .onnx file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}", "check the file and its permissions") from None


def _changed(path: Path) -> ModelError:
    return ModelError(f"{path} changed while it was read", "try again when the export has ended")
