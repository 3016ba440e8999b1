"""Object files to shared libraries, straight through the linker."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from luthier.toolchain.cache import cached, work_folder
from luthier.toolchain.compiling import RUNTIME_FOLDER, compile_once, object_file
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.zig import run_zig

_LINK = ("ld.lld", "-shared", "-Bsymbolic", "--hash-style=both", "--eh-frame-hdr", "-znow", "-zrelro", "-znoexecstack")


def link_objects(objects: Sequence[bytes], platform: str) -> bytes:
    """A bare shared library that exports the objects' global symbols. What they leave undefined is found at load."""
    with work_folder() as folder:
        return link_shared(folder, objects, ["--threads=1"], platform).read_bytes()


def link_shared(folder: Path, objects: Sequence[bytes], arguments: Sequence[str | Path], platform: str) -> Path:
    """Links `objects`, any files among `arguments` and the system's libraries, working in `folder`."""
    names = [f"kernels{index}.o" for index in range(len(objects))]
    for name, contents in zip(names, objects, strict=True):
        (folder / name).write_bytes(contents)
    (folder / "objects.txt").write_text("\n".join(names))
    stubs = [_stub(soname, versions, platform) for soname, versions in find_platform(platform).imports.items()]
    helpers: list[str | Path] = ["--start-lib", object_file(RUNTIME_FOLDER / "half.c", platform), "--end-lib"]
    run_zig([*_LINK, *arguments, "@objects.txt", *helpers, "--as-needed", *stubs, "-o", "linked.so"], folder)
    return folder / "linked.so"


def _stub(soname: str, versions: Mapping[str, tuple[str, ...]], platform: str) -> Path:
    """Stands in for a system library at link time, so that the result asks for it and for these symbol versions."""
    source = "".join(f"void {name}(void) {{}}\n" for names in versions.values() for name in names)
    script = "".join(f"{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items())

    def build(output: Path) -> None:
        folder = output.parent
        (folder / "stub.c").write_text(source)
        (folder / "versions.txt").write_text(script)
        stub = compile_once(folder / "stub.c", platform)
        run_zig([*_LINK, f"--soname={soname}", "--version-script=versions.txt", stub, "-o", output], folder)

    return cached(soname, [platform, soname, source, script], build)
