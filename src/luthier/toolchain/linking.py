"""Object files to shared libraries and programs, straight through the linker."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from luthier.toolchain.cache import cached
from luthier.toolchain.compiling import RUNTIME_FOLDER, compile_once, object_file
from luthier.toolchain.folders import work_folder
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.zig import run_zig

_LINK = ("ld.lld", "-Bsymbolic", "--hash-style=both", "--eh-frame-hdr", "-znow", "-zrelro", "-znoexecstack")


def link_objects(objects: Sequence[bytes], platform: str) -> bytes:
    """A bare shared library that exports the objects' global symbols. What they leave undefined is found at load."""
    with work_folder() as folder:
        return link_shared(folder, objects, ["--threads=1"], platform).read_bytes()


def link_shared(folder: Path, objects: Sequence[bytes], arguments: Sequence[str | Path], platform: str) -> Path:
    """Links `objects`, any files among `arguments` and the system's libraries, working in `folder`."""
    listed = write_objects(folder, objects)
    run_zig([*_LINK, "-shared", *arguments, listed, *_system(platform), "-o", "linked.so"], folder)
    return folder / "linked.so"


def write_objects(folder: Path, objects: Sequence[bytes]) -> str:
    """Returns the argument that names them all to a linker that works in `folder`."""
    names = [f"kernels{index}.o" for index in range(len(objects))]
    for name, contents in zip(names, objects, strict=True):
        (folder / name).write_bytes(contents)
    (folder / "objects.txt").write_text("\n".join(names))
    return "@objects.txt"


def helper_objects(platform: str) -> list[Path]:
    return [object_file(RUNTIME_FOLDER / name, platform) for name in find_platform(platform).helpers]


def build_executable(names: Sequence[str], platform: str) -> Path:
    """A program made of the named C files of the runtime's folder, linked with libc, libm, libdl and pthreads."""
    system = find_platform(platform)
    objects = [str(object_file(RUNTIME_FOLDER / name, platform)) for name in names]
    if system.zig_target:
        # The helpers stand in for zig's own, which take longer to build than all the rest.
        command = ["cc", "-target", system.zig_target, *system.flags, "-O2", "-s", "-rtlib=none", *objects]
        command += [*map(str, helper_objects(platform)), "-lm", "-ldl", "-lpthread"]
    else:
        start = object_file(RUNTIME_FOLDER / "android_start.c", platform)
        command = [*_LINK, "-pie", "-s", f"--dynamic-linker={system.loader}", str(start), *objects, *_system(platform)]

    def build(output: Path) -> None:
        run_zig([*command, "-o", output], output.parent)

    return cached(Path(names[0]).stem, command, build)


def _system(platform: str) -> list[str]:
    """What ends every link: the helpers that are needed, and stand-ins for the system's libraries."""
    system = find_platform(platform)
    helpers = map(str, helper_objects(platform))
    stubs = [str(_stub(soname, versions, platform)) for soname, versions in system.imports.items()]
    return [f"-zmax-page-size={system.page_size}", "--start-lib", *helpers, "--end-lib", "--as-needed", *stubs]


def _stub(soname: str, versions: Mapping[str, tuple[str, ...]], platform: str) -> Path:
    """Stands in for a system library at link time, so that the result asks for it and for these symbol versions."""
    source = "".join(f"void {name}(void) {{}}\n" for names in versions.values() for name in names)
    script = "".join(f"{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items())

    def build(output: Path) -> None:
        folder = output.parent
        (folder / "stub.c").write_text(source)
        (folder / "versions.txt").write_text(script)
        stub = compile_once(folder / "stub.c", platform)
        run_zig([*_LINK, "-shared", f"--soname={soname}", "--version-script=versions.txt", stub, "-o", output], folder)

    return cached(soname, [platform, soname, source, script], build)
