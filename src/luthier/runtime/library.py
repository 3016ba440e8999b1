"""A library file, loaded into this process."""

import ctypes
import os
import platform
from typing import Any

from luthier.errors import DeviceError, UsageError
from luthier.runtime import abi
from luthier.runtime.elf import LibraryFile, library_file


def is_native(file: LibraryFile) -> bool:
    return bool(file.description["platform"] == f"{platform.machine().replace('_', '-')}-{platform.system().lower()}")


class Library:
    """Holds the file's code in memory until `unload`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with library_file(path) as file:
            self.path, self._description, self._handle = file.path, file.description, _load(file)
        try:
            # A copy, whose fields can still be read after `unload`.
            self.table = abi.CTable.from_buffer_copy(abi.CTable.in_dll(self._handle, abi.TABLE_SYMBOL))
        except ValueError:
            self.unload()
            raise UsageError(f"{self.path} is damaged: its function table is missing", "build it again") from None

    def description(self) -> dict[str, Any]:
        selected = self.table.selected()
        return {**self._description, "selected": selected and selected.decode()}

    def unload(self) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._handle._handle))


def _load(file: LibraryFile) -> ctypes.CDLL:
    if not is_native(file):
        built_for = file.description["platform"]
        devices = "--device adb" if built_for.endswith("android") else "--device ssh:HOST, or --device qemu"
        raise DeviceError(
            f"this machine cannot run {file.path}: it is built for {built_for}", f"use `luthier run` with {devices}"
        )
    name = _loader_name(file.descriptor, file.status, file.path)
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise UsageError(
            f"cannot load {file.path}: {str(error).removeprefix(f'{name}: ')}",
            "check that it was built for this platform, and that its file system is not mounted noexec",
        ) from None


def _loader_name(descriptor: int, status: os.stat_result, path: str) -> str:
    """A name for the open file that no other file has been loaded under.

    The system's loader answers a name that it has seen with the code that it has, even after a rebuild. So the name
    spells out the file's identity, bit by bit, in path components that lead nowhere.
    """
    name = f"/proc/self/fd/{descriptor}"
    folder, leaf = os.path.split(name if os.path.exists(name) else os.path.realpath(path))
    identity = f"{status.st_dev << 64 | status.st_ino:b}".replace("0", "/").replace("1", "./")
    return f"{folder}/{identity}{leaf}"
