"""C to object files and executables."""

from collections.abc import Sequence
from pathlib import Path

from luthier import runtime
from luthier.errors import ToolchainError
from luthier.toolchain.cache import cached
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.zig import run_zig, zig_folder, zig_version

RUNTIME_FOLDER = Path(runtime.__file__).absolute().parent / "c"

_FLAGS = ("-std=gnu11", "-O2", "-g0", "-fPIC", "-fno-stack-protector", "-Wall", "-Wextra", "-Werror")


def compile_c(sources: Sequence[Path], platform: str) -> tuple[bytes, ...]:
    """An object file for each source, for the platform's baseline CPU. The runtime's headers can be included."""
    return tuple(object_file(source, platform).read_bytes() for source in sources)


def build_executable(names: Sequence[str], platform: str) -> Path:
    """A program made of the named C files of the runtime's folder, linked with libc, libm, libdl and pthreads."""
    objects = [object_file(RUNTIME_FOLDER / name, platform) for name in names]
    command = ["cc", "-target", find_platform(platform).zig_target, "-O2", "-s", *map(str, objects)]
    command += ["-lm", "-ldl", "-lpthread"]

    def build(output: Path) -> None:
        run_zig([*command, "-o", output], output.parent)

    return cached(Path(names[0]).stem, command, build)


def object_file(source: Path, platform: str) -> Path:
    """Where the cache keeps the compiled `source`."""
    source = source.absolute()
    command = ["cc", "-target", find_platform(platform).zig_target, *_FLAGS]
    headers = sorted({*source.parent.glob("*.h"), *RUNTIME_FOLDER.glob("*.h")})
    try:
        contents = [path.read_bytes() for path in (source, *headers)]
    except OSError as error:
        raise ToolchainError(f"cannot read {error.filename}: {error.strerror}", "reinstall Luthier") from None

    def build(output: Path) -> None:
        run_zig([*command, "-I", RUNTIME_FOLDER, "-c", source, "-o", output], output.parent)

    return cached(f"{source.stem}.o", [zig_version(), *command, *contents], build)


def compile_once(source: Path, platform: str) -> Path:
    """Compiles C that needs no libc header to an object beside it. Unlike `zig cc`, this keeps no copy in a cache."""
    output = source.with_suffix(".o")
    command = ["clang", "-target", find_platform(platform).triple, "-std=gnu11", "-fPIC", "-ffreestanding", "-nostdinc"]
    command += ["-isystem", str(zig_folder() / "lib" / "include"), "-I", str(RUNTIME_FOLDER)]
    run_zig([*command, "-c", source.name, "-o", output.name], source.parent)
    return output
