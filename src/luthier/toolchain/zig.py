"""Runs the compiler and the linker in the ziglang package."""

import functools
import importlib.util
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from luthier.errors import ToolchainError
from luthier.toolchain.cache import cache_folder

_REINSTALL = "reinstall it with: pip install --force-reinstall 'ziglang>=0.17,<0.18'"
# Settings meant for the user's own compiler, which would change what ours builds.
_FOREIGN_SETTINGS = ("ZIG_", "NIX_", "CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH", "CCC_OVERRIDE_OPTIONS")


@functools.cache
def zig_folder() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise ToolchainError("the ziglang package, which compiles and links libraries, is missing", _REINSTALL)
    return Path(package.origin).parent


@functools.cache
def zig_version() -> str:
    return run_zig(["version"], zig_folder()).strip()


def run_zig(arguments: Sequence[str | Path], folder: Path) -> str:
    """Runs zig in `folder` and returns its standard output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_SETTINGS)}
    environment["ZIG_GLOBAL_CACHE_DIR"] = environment["ZIG_LOCAL_CACHE_DIR"] = str(cache_folder() / "zig")
    try:
        result = subprocess.run(
            [zig_folder() / "zig", *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            # Ctrl-C in a terminal is for Luthier, which may answer it by finishing a build.
            start_new_session=True,
        )
    except OSError as error:
        raise ToolchainError(f"cannot start zig from the ziglang package: {error.strerror}", _REINSTALL) from None
    if result.returncode != 0:
        log = "\n".join(result.stderr.strip().splitlines()[:30])
        raise ToolchainError(
            f"zig {arguments[0]} failed with status {result.returncode}:\n{log}",
            "if the disk is not full and memory did not run out, report this as a bug in Luthier",
        )
    return result.stdout
