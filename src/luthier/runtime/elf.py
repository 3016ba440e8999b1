"""Checks a file before it is loaded: the system's loader crashes on a truncated library, and runs a foreign one."""

import os
import struct

from luthier.errors import UsageError
from luthier.runtime import abi

_MAGIC = b"\x7fELF"
_LITTLE_ENDIAN_64 = b"\x02\x01"
# The fields that matter here, of the file's header and of a segment's.
_HEADER = struct.Struct("<32xQQ8xHHH2x")
_SEGMENT = struct.Struct("<I4xQ16xQ16x")
_NOTE_SEGMENT = 4
_NOTE = struct.pack("<III", len(abi.NOTE_OWNER) + 1, 4, abi.NOTE_TYPE) + abi.NOTE_OWNER.encode() + b"\0"

_BUILD = "build one with: luthier compile MODEL.onnx -o OUT.so"


def check_library(descriptor: int, path: str) -> None:
    """Raises unless the open file is a whole Luthier library in a format that this version knows."""
    size = os.fstat(descriptor).st_size

    def require(end: int) -> None:
        if end > size:
            raise UsageError(
                f"{path} is truncated: it has {size} bytes of at least {end}", "copy it again, or build it again"
            )

    def read(offset: int, length: int) -> bytes:
        require(offset + length)
        return os.pread(descriptor, length, offset)

    start = os.pread(descriptor, _HEADER.size, 0)
    if not start.startswith(_MAGIC + _LITTLE_ENDIAN_64):
        raise UsageError(f"{path} is not a Luthier library: {_guess_contents(start, path)}", _BUILD)
    segments_at, sections_at, segment_count, section_size, section_count = _HEADER.unpack(read(0, _HEADER.size))
    require(sections_at + section_size * section_count)
    version = None
    for kind, offset, length in _SEGMENT.iter_unpack(read(segments_at, segment_count * _SEGMENT.size)):
        require(offset + length)
        if kind == _NOTE_SEGMENT:
            _, found, rest = read(offset, length).partition(_NOTE)
            if found:
                version = int.from_bytes(rest[:4], "little")
    if version is None:
        raise UsageError(f"{path} is not a Luthier library: it is a binary built by something else", _BUILD)
    if version > abi.FORMAT_VERSION:
        raise UsageError(
            f"{path} has library format {version}, and this Luthier reads up to {abi.FORMAT_VERSION}", "upgrade Luthier"
        )


def _guess_contents(start: bytes, path: str) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, which `git lfs pull` replaces with the file"
    if path.endswith(".onnx"):
        return "a model must be compiled first"
    return "it is not a 64-bit shared library"
