"""The C compiler that LUTHIER_CC names, with this machine's own linker, archiver and C library."""

import functools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from luthier.errors import ToolchainError
from luthier.folders import work_folder
from luthier.toolchain.process import Command, run_tool

_LINK = ("-s", "-Wl,-Bsymbolic,-znow,-zrelro,-znoexecstack,--as-needed")
_LIBRARIES = ("-lm", "-ldl", "-lpthread")
_HINT = "set LUTHIER_CC to a working GCC or Clang, with binutils and the C library's headers, or unset it to use zig"


@dataclass(frozen=True)
class SystemCc:
    program: str  # an absolute path
    pins_imports = False
    can_reserve = False  # binutils before 2.35 cannot

    @classmethod
    def named(cls, name: str) -> "SystemCc":
        if not (found := shutil.which(name)):
            raise ToolchainError(f"LUTHIER_CC is {name!r}, which is not a program", _HINT)
        return cls(os.path.abspath(found))

    def version(self) -> str:
        return _version(self)

    def run(self, command: Command, folder: Path) -> str:
        try:
            return run_tool(command, folder, os.environ, str(command[0]), _HINT)
        except OSError as error:
            raise ToolchainError(f"cannot start {command[0]}: {error.strerror}", _HINT) from None

    def compile_command(self, is_freestanding: bool) -> Command:
        # No -Werror, since every new compiler has new warnings.
        return [self.program, *["-ffreestanding"] * is_freestanding]

    def shared_command(self, arguments: Command, helpers: Command) -> Command:
        # -Wl would split a library's name at its commas.
        words = [word for argument in arguments for word in [*["-Xlinker"] * str(argument).startswith("-"), argument]]
        return [self.program, "-shared", *_LINK, *words, *helpers, *_LIBRARIES]

    def program_command(self, objects: Command, helpers: Command) -> Command:
        return [self.program, *_LINK, *objects, *helpers, *_LIBRARIES]

    def merge_command(self, objects: Command, helpers: Command) -> Command:
        return [self.program, "-r", "-nostdlib", *objects, *helpers]

    def archive_command(self) -> Command:
        return ["ar"]


@functools.cache
def _version(compiler: SystemCc) -> str:
    with work_folder() as folder:
        return compiler.run([compiler.program, "--version"], folder)
