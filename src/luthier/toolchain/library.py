"""A program to the files that a user ships: OUT.so and OUT.h."""

import os
import re
from pathlib import Path

from luthier.errors import UsageError
from luthier.runtime import abi
from luthier.runtime.program import Program
from luthier.runtime.sources import RUNTIME_SOURCES
from luthier.toolchain.cache import work_folder
from luthier.toolchain.compiling import RUNTIME_FOLDER, compile_once, object_file
from luthier.toolchain.header import FUNCTIONS, HEADER_MARK, header_text
from luthier.toolchain.linking import link_shared
from luthier.toolchain.tables import write_tables


def write_library(
    program: Program, path: str | os.PathLike[str], prefix: str | None = None, weights: str = "embed"
) -> None:
    """Writes the library and its header. The files that were there stay until both new ones are whole."""
    prefix = check_output_path(path, prefix)
    path = Path(path)
    runtime = [object_file(RUNTIME_FOLDER / name, program.platform) for name in RUNTIME_SOURCES]
    exports = [abi.TABLE_SYMBOL, *(f"{prefix}_{name}" for name in FUNCTIONS)]
    # Beside the output, so that a rename puts the files in place, and running programs keep the library that they have.
    with work_folder(path.parent) as folder:
        tables = compile_once(write_tables(program, prefix, folder), program.platform)
        (folder / "exports.txt").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
        # Without the kernels' names, which depend on who built them, `tune` and `compile` write the same bytes.
        options = [f"--soname={path.name}", "--version-script=exports.txt", "--no-undefined", "--strip-all"]
        library = link_shared(folder, program.objects, [*options, tables.name, *runtime], program.platform)
        (folder / "header.h").write_text(header_text(prefix))
        (folder / "header.h").replace(path.with_suffix(".h"))
        library.replace(path)


def check_output_path(
    path: str | os.PathLike[str], prefix: str | None = None, platform: str | None = None, weights: str = "embed"
) -> str:
    """Raises if a library cannot be written at `path` with this prefix. Returns the prefix that it would get."""
    path = Path(path)
    if path.suffix == ".a":
        raise UsageError(f"cannot write {path}: static libraries are not supported", "end the name in .so")
    if path.suffix != ".so" or "\0" in str(path):
        raise UsageError(f"cannot write a library at {path}", "give a file name that ends in .so, such as model.so")
    try:
        _check_files(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}", "choose another path") from None
    if prefix is None:
        name = re.sub(r"[^A-Za-z0-9_]+", "_", path.stem.removeprefix("lib")).strip("_")
        return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", prefix):
        raise UsageError(
            f"the prefix {prefix!r} is not a C name", "use letters, digits and underscores, and no digit first"
        )
    return prefix


def written_files(
    path: str | os.PathLike[str], platform: str | None = None, weights: str = "embed"
) -> tuple[Path, ...]:
    """The library at `path`, and then the files that are written beside it."""
    path = Path(path)
    suffixes = [".lib"] * (path.suffix == ".dll") + [".h"] + [".json", ".params"] * (weights == "separate")
    return (path, *map(path.with_suffix, suffixes))


def _check_files(path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}", "create it, or choose another path")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write {path}: the folder {path.parent} is not writable", "choose another path")
    header = path.with_suffix(".h")
    for file in (path, header):
        if file.exists() and not file.is_file():
            raise UsageError(f"cannot write {file}: it exists and is not a file", "choose another name")
    if header.exists() and header.stat().st_size and HEADER_MARK.encode() not in header.read_bytes():
        raise UsageError(
            f"the library's header would replace {header}, which Luthier did not write",
            "move that file, or choose another name for the library",
        )
