"""Windows programs: built without a C library's start-up code, and run under Wine."""

import os
import subprocess
from contextlib import contextmanager

from luthier.toolchain.compiling import compile_once
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.windows import import_library
from luthier.toolchain.zig import run_zig
from tests.emulation import program

WINDOWS = "x86-64-windows"


@contextmanager
def wine(folder):
    """The start of a command that runs a program, in a Windows of its own that ends with the block."""
    settings = {
        "WINEPREFIX": str(folder),
        "WINEDEBUG": "-all",
        # Nothing to download, no entries in the user's menus, and no debugger to wait for after a crash.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "DISPLAY": "",
        "LC_ALL": "C.UTF-8",
    }
    loader, server = program("wine"), program("wineserver")

    def quietly(*command):
        return subprocess.run(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    try:
        quietly(server, "--persistent=300").check_returncode()
        quietly(loader, "wineboot", "--init").check_returncode()
        yield ["env", *(f"{name}={value}" for name, value in settings.items()), loader]
    finally:
        quietly(server, "--kill")
        quietly(server, "--wait")


def main_object(source, folder):
    """The entry is `start`: with a `main`, the compiler would call on the start-up code."""
    (folder / "main.c").write_text(f"#define main start\n{source.read_text()}")
    return compile_once(folder / "main.c", WINDOWS)


def c_library():
    """GNU ld binds only one import library for each DLL, so the tests' functions join the runtime's."""
    more = {"ucrtbase.dll": ("atoi", "exit", "fclose", "fopen", "fread", "fwrite", "getenv", "puts")}
    return [import_library(dll, names[""] + more.get(dll, ())) for dll, names in find_platform(WINDOWS).imports.items()]


def link_program(source, folder, *inputs):
    """With the linker that takes Microsoft's arguments."""
    options = ["/entry:start", "/subsystem:console", "/nodefaultlib", "/WX", "/out:main.exe"]
    run_zig(["lld-link", *options, main_object(source, folder), *inputs, *c_library()], folder)
    return folder / "main.exe"
