"""Reads a library as a file: the system's loader crashes on a truncated one, and cannot load another platform's."""

import json
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from luthier.errors import UsageError
from luthier.runtime import abi

_MAGIC = b"\x7fELF"
# By the bytes that say 32 or 64 bits, little-endian: the fields that matter here, of the file's header, of a segment's
# and of a section's.
_LAYOUTS = {
    b"\x01\x01": (struct.Struct("<28xII8xHHHH"), struct.Struct("<II8xI12x"), struct.Struct("<I12xII16x")),
    b"\x02\x01": (struct.Struct("<32xQQ8xHHHH"), struct.Struct("<I4xQ16xQ16x"), struct.Struct("<I20xQQ24x")),
}
_NOTE_SEGMENT = 4
_NOTE = struct.Struct("<III")

_BUILD = "build one with: luthier compile MODEL.onnx -o OUT.so"


class LibraryFile:
    """Raises unless the open file is a whole Luthier library in a format that this version knows."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path, self.status = descriptor, path, os.fstat(descriptor)
        if not stat.S_ISREG(self.status.st_mode):
            raise UsageError(f"{path} is not a file", "give the path of the library itself")
        start = os.pread(descriptor, 64, 0)
        if not start.startswith(_MAGIC) or start[4:6] not in _LAYOUTS:
            raise UsageError(f"{path} is not a Luthier library: {_guess_contents(start, path)}", _BUILD)
        header, segment, section = _LAYOUTS[start[4:6]]
        segments_at, sections_at, segments, _, sections, self._names_at = header.unpack(self.read(0, header.size))
        self._sections = list(section.iter_unpack(self.read(sections_at, sections * section.size)))
        notes: dict[int, bytes] = {}
        for kind, offset, length in segment.iter_unpack(self.read(segments_at, segments * segment.size)):
            self._require(offset + length)
            if kind == _NOTE_SEGMENT:
                notes |= _own_notes(self.read(offset, length))
        if abi.VERSION_NOTE not in notes:
            raise UsageError(f"{path} is not a Luthier library: it is a binary built by something else", _BUILD)
        if (version := int.from_bytes(notes[abi.VERSION_NOTE], "little")) > abi.FORMAT_VERSION:
            raise UsageError(
                f"{path} has library format {version}, and this Luthier reads up to {abi.FORMAT_VERSION}",
                "upgrade Luthier",
            )
        try:
            self.description: dict[str, Any] = json.loads(notes[abi.DESCRIPTION_NOTE].rstrip(b"\0"))
        except (KeyError, ValueError):
            raise UsageError(f"{path} is damaged: its description cannot be read", "build it again") from None

    def read(self, offset: int, length: int) -> bytes:
        self._require(offset + length)
        with open(self.descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            return file.read(length)

    def parts(self) -> tuple[bytes, bytes, bytes]:
        """What comes before the weights, the weights, and the rest. Without a table of sections, all is the rest."""
        start = size = 0
        if self._names_at < len(self._sections):
            names, wanted = self.read(*self._sections[self._names_at][1:]), abi.WEIGHTS_SECTION.encode() + b"\0"
            start, size = next((each[1:] for each in self._sections if names.startswith(wanted, each[0])), (0, 0))
        return self.read(0, start), self.read(start, size), self.read(start + size, self.status.st_size - start - size)

    def _require(self, end: int) -> None:
        if end > self.status.st_size:
            raise UsageError(
                f"{self.path} is truncated: it has {self.status.st_size} bytes of at least {end}",
                "copy it again, or build it again",
            )


@contextmanager
def library_file(path: str | os.PathLike[str]) -> Iterator[LibraryFile]:
    name = os.fsdecode(path)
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
