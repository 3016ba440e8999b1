"""A library file, loaded into this process."""

import ctypes
import json
import os
import stat
from typing import Any

from luthier.errors import UsageError
from luthier.runtime import abi
from luthier.runtime.elf import check_library


class Library:
    """Holds the file's code in memory until `unload`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fsdecode(path)
        self._handle = _load(self.path)
        try:
            # A copy, whose fields can still be read after `unload`.
            self.table = abi.CTable.from_buffer_copy(abi.CTable.in_dll(self._handle, abi.TABLE_SYMBOL))
        except ValueError:
            self.unload()
            raise UsageError(f"{self.path} is damaged: its function table is missing", "build it again") from None

    def description(self) -> dict[str, Any]:
        selected = self.table.selected()
        return {**json.loads(self.table.describe()), "selected": selected and selected.decode()}

    def unload(self) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._handle._handle))


def _load(path: str) -> ctypes.CDLL:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not make us wait
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot open {path}: {getattr(error, 'strerror', error)}",
            "give the path of a library written by luthier compile or luthier tune",
        ) from None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is not a file", "give the path of the library itself")
        check_library(descriptor, path)
        name = _loader_name(descriptor, status, path)
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            raise UsageError(
                f"cannot load {path}: {str(error).removeprefix(f'{name}: ')}",
                "check that it was built for this platform, and that its file system is not mounted noexec",
            ) from None
    finally:
        os.close(descriptor)


def _loader_name(descriptor: int, status: os.stat_result, path: str) -> str:
    """A name for the open file that no other file has been loaded under.

    The system's loader answers a name that it has seen with the code that it has, even after a rebuild. So the name
    spells out the file's identity, bit by bit, in path components that lead nowhere.
    """
    name = f"/proc/self/fd/{descriptor}"
    folder, leaf = os.path.split(name if os.path.exists(name) else os.path.realpath(path))
    identity = f"{status.st_dev << 64 | status.st_ino:b}".replace("0", "/").replace("1", "./")
    return f"{folder}/{identity}{leaf}"
