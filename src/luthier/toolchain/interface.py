"""What Luthier needs of a C compiler and its linker, and which one builds for a platform."""

import os
from pathlib import Path
from typing import Protocol

from luthier.target import host_platform
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.process import Command
from luthier.toolchain.system_cc import SystemCc
from luthier.toolchain.zig import Zig


class Toolchain(Protocol):
    """Makes commands for `run`, to which the caller adds the output. `helpers` are the platform's helper objects."""

    @property
    def pins_imports(self) -> bool:
        """Whether what it builds calls only the system functions that `Platform.imports` lists."""

    @property
    def can_reserve(self) -> bool:
        """Whether it joins a part of a section that has no contents to one that has, as library/embedding.py asks."""

    def version(self) -> str:
        """Return the compiler's version, for the cache's keys."""

    def run(self, command: Command, folder: Path) -> str:
        """Run a command in a scratch folder, and return its standard output."""

    def compile_command(self, is_freestanding: bool) -> Command:
        """Return a command that takes GCC's flags. Freestanding C includes no header of the C library."""

    def shared_command(self, arguments: Command, helpers: Command) -> Command:
        """Return a command that links a shared library from files and GNU ld's options, one word each."""

    def program_command(self, objects: Command, helpers: Command) -> Command:
        """Return a command that links a program with libc, libm, libdl and pthreads."""

    def merge_command(self, objects: Command, helpers: Command) -> Command:
        """Return a command that links ELF objects into one."""

    def archive_command(self) -> Command:
        """Return a command that takes the arguments of ar."""


def toolchain_for(platform: str) -> Toolchain:
    """Return the compiler that LUTHIER_CC names if the platform is this machine's, and otherwise zig."""
    if (name := os.environ.get("LUTHIER_CC")) and platform == host_platform():
        return SystemCc.named(name)
    return Zig(find_platform(platform))
