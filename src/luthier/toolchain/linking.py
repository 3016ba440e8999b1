"""Object files to libraries and programs."""

from collections.abc import Sequence
from pathlib import Path

from luthier.errors import ToolchainError
from luthier.folders import work_folder
from luthier.toolchain import coff_objects, elf_objects
from luthier.toolchain.cache import cached
from luthier.toolchain.compiling import object_file
from luthier.toolchain.interface import toolchain_for
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.sources import RUNTIME_FOLDER


def link_objects(objects: Sequence[bytes], platform: str) -> bytes:
    """Return a shared library that exports the objects' global symbols. Undefined ones are found at load."""
    with work_folder() as folder:
        return link_shared(folder, objects, [], platform).read_bytes()


def link_shared(folder: Path, objects: Sequence[bytes], arguments: Sequence[str | Path], platform: str) -> Path:
    """Link `objects`, any files among `arguments` and the system's libraries, working in `folder`."""
    toolchain = toolchain_for(platform)
    command = toolchain.shared_command([*arguments, write_objects(folder, objects)], helper_objects(platform))
    toolchain.run([*command, "-o", "linked.so"], folder)
    return folder / "linked.so"


def link_static(
    folder: Path, objects: Sequence[bytes], files: Sequence[Path], prefix: str, exports: Sequence[str], platform: str
) -> Path:
    """Link a static library of one object, in which only `exports` are global: all models' runtimes share names."""
    system, toolchain, helpers = find_platform(platform), toolchain_for(platform), helper_objects(platform)
    (folder / "member").mkdir()
    member = folder / "member" / f"{prefix[:100]}.o"
    # One name for all the rest: the kernels' own depend on who built them, and `tune` and `compile` must agree.
    private = f"{prefix}_private"
    if system.is_windows:
        own = [file.read_bytes() for file in (*files, *helpers)]
        needed = coff_objects.merge([*own, *objects], member, exports, private)
    else:
        command = toolchain.merge_command([*files, write_objects(folder, objects)], helpers)
        toolchain.run([*command, "-o", "merged.o"], folder)
        needed = elf_objects.localise(folder / "merged.o", member, exports, private)
    if toolchain.pins_imports and (missing := needed - system.imported_names - {"_GLOBAL_OFFSET_TABLE_"}):
        raise ToolchainError(f"nothing defines {', '.join(sorted(missing))}", "report this as a bug in Luthier")
    # D leaves out dates and owners.
    toolchain.run([*toolchain.archive_command(), "rcsD", "linked.a", member], folder)
    return folder / "linked.a"


def write_objects(folder: Path, objects: Sequence[bytes]) -> str:
    """Write the objects in `folder`, and return the argument that names them all to a linker there."""
    names = [f"kernels{index}.o" for index in range(len(objects))]
    for name, contents in zip(names, objects, strict=True):
        (folder / name).write_bytes(contents)
    (folder / "objects.txt").write_text("\n".join(names))
    return "@objects.txt"


def helper_objects(platform: str) -> list[Path]:
    return [object_file(RUNTIME_FOLDER / name, platform) for name in find_platform(platform).helpers]


def build_executable(names: Sequence[str], platform: str) -> Path:
    """Return a program made of these C files of the runtime, linked with libc, libm, libdl and pthreads."""
    toolchain, start = toolchain_for(platform), ["os/android_start.c"] if platform.endswith("android") else []
    objects = [object_file(RUNTIME_FOLDER / name, platform) for name in (*start, *names)]
    command = toolchain.program_command(objects, helper_objects(platform))

    def build(output: Path) -> None:
        toolchain.run([*command, "-o", output], output.parent)

    return cached(Path(names[0]).stem, map(str, command), build)
