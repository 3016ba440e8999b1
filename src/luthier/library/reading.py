"""Reads a library as a file: the system's loader crashes on a truncated one, and cannot load another platform's."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from luthier.errors import UsageError
from luthier.library import abi, sections
from luthier.library.description import read_description

_NOTE = struct.Struct("<III")

_BUILD = "build one with: luthier compile MODEL.onnx -o OUT.so"


class LibraryFile:
    """An open file that has been checked to be a whole Luthier library, in a format that this version knows."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path, self.status = descriptor, path, os.fstat(descriptor)
        if not stat.S_ISREG(self.status.st_mode):
            raise UsageError(f"{path} is not a file", "give the path of the library itself")
        start = os.pread(descriptor, 64, 0)
        self.is_static = start.startswith(sections.ARCHIVE_MAGIC)
        try:
            found = sections.find_sections(start, self.read, self.status.st_size)
        except (ValueError, struct.error):
            raise UsageError(f"{path} is damaged: its headers cannot be read", "build it again") from None
        if found is None:
            raise UsageError(f"{path} is not a Luthier library: {_guess_contents(start, path)}", _BUILD)
        self._require(found.end)
        self.weights_span = found.weights
        notes = {kind: note for span in found.notes for kind, note in _own_notes(self.read(*span)).items()}
        if abi.VERSION_NOTE not in notes and found.imports:
            raise UsageError(f"{path} is an import library, which holds no model", "give the path of its .dll")
        if abi.VERSION_NOTE not in notes:
            raise UsageError(f"{path} is not a Luthier library: it is a binary built by something else", _BUILD)
        if (version := int.from_bytes(notes[abi.VERSION_NOTE][:4], "little")) > abi.FORMAT_VERSION:
            raise UsageError(
                f"{path} has library format {version}, and this Luthier reads up to {abi.FORMAT_VERSION}",
                "upgrade Luthier",
            )
        try:
            self.description: dict[str, Any] = read_description(notes[abi.DESCRIPTION_NOTE].rstrip(b"\0"))
        except (KeyError, ValueError):
            raise UsageError(f"{path} is damaged: its description cannot be read", "build it again") from None

    def read(self, offset: int, length: int) -> bytes:
        self._require(offset + length)
        with open(self.descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            return file.read(length)

    def parts(self) -> tuple[bytes, bytes, bytes]:
        """Return what precedes the weights, the weights, and the rest, which is all if no sections are listed."""
        self.require_shared()
        start, size = self.weights_span
        return self.read(0, start), self.read(start, size), self.read(start + size, self.status.st_size - start - size)

    def require_shared(self) -> None:
        if self.is_static:
            raise UsageError(
                f"cannot run {self.path}: it is a static library",
                "link it into a program; to run it with Luthier, build a shared one with -o OUT.so",
            )

    def _require(self, end: int) -> None:
        if end > self.status.st_size:
            raise UsageError(
                f"{self.path} is truncated: it has {self.status.st_size} bytes of at least {end}",
                "copy it again, or build it again",
            )


@contextmanager
def library_file(path: str | os.PathLike[str]) -> Iterator[LibraryFile]:
    name = os.path.expanduser(os.fsdecode(path))
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not make us wait
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot open {name}: {getattr(error, 'strerror', error)}",
            "give the path of a library written by luthier compile or luthier tune",
        ) from None
    try:
        yield LibraryFile(descriptor, name)
    finally:
        os.close(descriptor)


def _own_notes(segment: bytes) -> dict[int, bytes]:
    notes, at = {}, 0
    while at + _NOTE.size <= len(segment):
        owner_size, size, kind = _NOTE.unpack_from(segment, at)
        start = at + _NOTE.size + owner_size + -owner_size % 4
        if segment[at + _NOTE.size : start].rstrip(b"\0") == abi.NOTE_OWNER.encode():
            notes[kind] = segment[start : start + size]
        at = start + size + -size % 4
    return notes


def _guess_contents(start: bytes, path: str) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, which `git lfs pull` replaces with the file"
    if path.endswith(".onnx"):
        return "a model must be compiled first"
    return "it is not a shared library"
