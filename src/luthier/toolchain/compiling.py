"""C to object files."""

from collections.abc import Sequence
from pathlib import Path

from luthier import runtime
from luthier.errors import ToolchainError
from luthier.toolchain.cache import cached
from luthier.toolchain.platforms import Platform, find_platform
from luthier.toolchain.zig import run_zig, zig_folder, zig_version

RUNTIME_FOLDER = Path(runtime.__file__).absolute().parent / "c"

_FLAGS = ("-std=gnu11", "-O2", "-g0", "-fPIC", "-fno-stack-protector", "-Wall", "-Wextra", "-Werror")


def compile_c(sources: Sequence[Path], platform: str) -> tuple[bytes, ...]:
    """An object file for each source, for the platform's baseline CPU. The runtime's headers can be included."""
    return tuple(object_file(source, platform).read_bytes() for source in sources)


def object_file(source: Path, platform: str) -> Path:
    """Where the cache keeps the compiled `source`."""
    source = source.absolute()
    system = find_platform(platform)
    command = ["cc", "-target", system.zig_target] if system.zig_target else _without_libc(system)
    command += [*_FLAGS, *system.flags]
    headers = sorted({*source.parent.glob("*.h"), *RUNTIME_FOLDER.glob("*.h")})
    try:
        contents = [path.read_bytes() for path in (source, *headers)]
    except OSError as error:
        raise ToolchainError(f"cannot read {error.filename}: {error.strerror}", "reinstall Luthier") from None

    def build(output: Path) -> None:
        run_zig([*command, "-I", RUNTIME_FOLDER, "-c", source, "-o", output], output.parent)

    return cached(f"{source.stem}.o", [zig_version(), *command, *contents], build)


def compile_once(source: Path, platform: str) -> Path:
    """Compiles C that needs no libc header to an object beside it."""
    output = source.with_suffix(".o")
    command = [*_without_libc(find_platform(platform)), "-std=gnu11", "-fPIC", "-ffreestanding"]
    run_zig([*command, "-I", RUNTIME_FOLDER, "-c", source.name, "-o", output.name], source.parent)
    return output


def _without_libc(system: Platform) -> list[str]:
    return ["clang", "-target", system.triple, "-nostdinc", "-isystem", str(zig_folder() / "lib" / "include")]
