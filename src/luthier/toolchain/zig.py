"""The compiler and the linker in the ziglang package, which build for every platform."""

import functools
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from luthier.errors import ToolchainError, install_command
from luthier.toolchain.cache import cached
from luthier.toolchain.platforms import Platform
from luthier.toolchain.process import Command, run_tool

# Settings meant for the user's own compiler, which would change what ours builds.
_FOREIGN_SETTINGS = ("ZIG_", "NIX_", "CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH", "CCC_OVERRIDE_OPTIONS")
_LINK = ("ld.lld", "-Bsymbolic", "--hash-style=both", "--eh-frame-hdr", "-znow", "-zrelro", "-znoexecstack")


@dataclass(frozen=True)
class Zig:
    platform: Platform
    pins_imports = True

    @property
    def can_reserve(self) -> bool:
        return not self.platform.is_windows

    def version(self) -> str:
        return zig_version()

    def run(self, command: Command, folder: Path) -> str:
        return run_zig(command, folder)

    def compile_command(self, is_freestanding: bool) -> Command:
        if is_freestanding:
            return [*self._without_libc(), "-ffreestanding"]
        target = self.platform.zig_target
        return [*(["cc", "-target", target] if target else self._without_libc()), "-Wall", "-Wextra", "-Werror"]

    def shared_command(self, arguments: Command, helpers: Command) -> Command:
        # Links are small, and starting threads takes longer than they save.
        return [*_LINK, "--threads=1", "-shared", *arguments, *self._system_libraries(helpers)]

    def program_command(self, objects: Command, helpers: Command) -> Command:
        if not (target := self.platform.zig_target):
            loader = f"--dynamic-linker={self.platform.loader}"
            return [*_LINK, "-pie", "-s", loader, *objects, *self._system_libraries(helpers)]
        # The helpers stand in for zig's own, which take longer to build than all the rest.
        options = ["-target", target, *self.platform.flags, "-O2", "-s", "-rtlib=none"]
        return ["cc", *options, *objects, *helpers, "-lm", "-ldl", "-lpthread"]

    def merge_command(self, objects: Command, helpers: Command) -> Command:
        return ["ld.lld", "-r", "--strip-debug", *objects, "--start-lib", *helpers, "--end-lib"]

    def archive_command(self) -> Command:
        return ["ar", f"--format={'coff' if self.platform.is_windows else 'gnu'}"]

    def _without_libc(self) -> list[str]:
        headers = zig_folder() / "lib" / "include"
        return ["clang", "-target", self.platform.triple, "-nostdinc", "-isystem", str(headers)]

    def _system_libraries(self, helpers: Command) -> Command:
        """Return the arguments that link the needed helpers, and stubs of the system's libraries."""
        page_size = f"-zmax-page-size={self.platform.page_size}"
        stubs = [self._stub(soname, versions) for soname, versions in self.platform.imports.items()]
        return [page_size, "--start-lib", *helpers, "--end-lib", "--as-needed", *stubs]

    def _stub(self, soname: str, versions: Mapping[str, tuple[str, ...]]) -> Path:
        """Return a stand-in for a system library, so that what is linked asks for it and these symbol versions."""
        source = "".join(f"void {name}(void) {{}}\n" for names in versions.values() for name in names)
        script = "".join(f"{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items())

        def build(output: Path) -> None:
            folder, options = output.parent, [f"--soname={soname}", "--version-script=versions.txt"]
            (folder / "stub.c").write_text(source)
            (folder / "versions.txt").write_text(script)
            run_zig([*self.compile_command(is_freestanding=True), "-fPIC", "-c", "stub.c", "-o", "stub.o"], folder)
            run_zig([*_LINK, "-shared", *options, "stub.o", "-o", output], folder)

        return cached(soname, [self.platform.triple, soname, source, script], build)


@functools.cache
def zig_folder() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise ToolchainError("the ziglang package, which compiles and links libraries, is missing", _reinstall_hint())
    return Path(package.origin).parent


@functools.cache
def zig_version() -> str:
    return run_zig(["version"], zig_folder()).strip()


def run_zig(arguments: Command, folder: Path) -> str:
    """Run zig in `folder`, which must be a scratch one, and return its standard output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_SETTINGS)}
    # Zig never checks the files in its cache, so one that outlived a build would pass any damage on for good.
    environment["ZIG_GLOBAL_CACHE_DIR"] = environment["ZIG_LOCAL_CACHE_DIR"] = "zig-cache"
    hint = "if the disk is not full and memory did not run out, report this as a bug in Luthier"
    try:
        return run_tool([zig_folder() / "zig", *arguments], folder, environment, f"zig {arguments[0]}", hint)
    except OSError as error:
        raise ToolchainError(
            f"cannot start zig from the ziglang package: {error.strerror}", _reinstall_hint()
        ) from None


def _reinstall_hint() -> str:
    return f"reinstall it with: {install_command('--force-reinstall', 'ziglang>=0.17,<0.18')}"
