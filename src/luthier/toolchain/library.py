"""A program to the files that a user ships: the library, its header, and what else belongs beside them."""

import os
from collections.abc import Sequence
from pathlib import Path

from luthier.folders import remove_leftovers, work_folder
from luthier.library import abi
from luthier.library.embedding import fill_weights
from luthier.library.header import FUNCTIONS, header_text
from luthier.library.program import Program
from luthier.library.tables import write_tables
from luthier.library.weights_file import write_separate
from luthier.scratch import put_in_place
from luthier.toolchain.compiling import compile_once, object_file
from luthier.toolchain.interface import toolchain_for
from luthier.toolchain.linking import link_shared, link_static
from luthier.toolchain.outputs import check_output_path
from luthier.toolchain.platforms import find_platform
from luthier.toolchain.sources import GPU_PLAN_SOURCES, GPU_SOURCES, RUNTIME_FOLDER, RUNTIME_SOURCES
from luthier.toolchain.windows import check_image_size, link_dll


def write_library(
    program: Program, path: str | os.PathLike[str], prefix: str | None = None, weights: str = "embed"
) -> None:
    """Write all of `written_files`, static if the suffix says so. The old files stay until all are whole."""
    prefix = check_output_path(path, prefix, program.platform, weights)
    path, system = Path(path), find_platform(program.platform)
    if system.is_windows:
        embedded = sum(weight.nbytes for weight in program.weights) if weights == "embed" else 0
        check_image_size(embedded + sum(map(len, program.objects)), path)
    has_gpu = any(variant.gpu for variant in program.variants)
    names = (*RUNTIME_SOURCES, *GPU_PLAN_SOURCES, *GPU_SOURCES) if has_gpu else RUNTIME_SOURCES
    sources = [RUNTIME_FOLDER / system.substitutes.get(name, name) for name in names]
    runtime = [object_file(source, program.platform) for source in sources]
    remove_leftovers()
    # Beside the output, so that a rename puts the files in place, and running programs keep the library that they have.
    with work_folder(path.parent) as folder:
        params_name = path.with_suffix(".params").name if weights == "separate" else None
        reserves = not params_name and toolchain_for(program.platform).can_reserve
        tables = compile_once(write_tables(program, prefix, folder, params_name, reserves), program.platform)
        (folder / "header.h").write_text(header_text(prefix))
        finished = {".h": folder / "header.h"}
        if params_name:
            finished |= write_separate(program, prefix, folder)
        finished |= _link(program, [tables, *runtime], path, prefix, folder)
        if reserves:
            fill_weights(finished[path.suffix], program.weights)
        put_in_place({file: path.with_suffix(suffix) for suffix, file in finished.items()})


def _link(program: Program, files: Sequence[Path], path: Path, prefix: str, folder: Path) -> dict[str, Path]:
    """Link the library, and return the new files by suffix, with the library last."""
    exports = [f"{prefix}_{name}" for name in FUNCTIONS]
    if path.suffix in find_platform(program.platform).static_suffixes:
        return {path.suffix: link_static(folder, program.objects, files, prefix, exports, program.platform)}
    if path.suffix == ".dll":
        dll, imports = link_dll(folder, program.objects, files, path.name, exports, program.platform)
        return {".lib": imports, ".dll": dll}
    (folder / "exports.txt").write_text(f"{{ global: {'; '.join([abi.TABLE_SYMBOL, *exports])}; local: *; }};\n")
    # Without the kernels' names, which depend on who built them, `tune` and `compile` write the same bytes.
    options = [f"--soname={path.name}", "--version-script=exports.txt", "--no-undefined", "--strip-all"]
    return {".so": link_shared(folder, program.objects, [*options, *files], program.platform)}
