"""Compiling C and linking through zig, with its cache."""

from luthier.toolchain.compiling import compile_c
from luthier.toolchain.library import check_output_path, write_library, written_files
from luthier.toolchain.linking import build_executable, link_objects

__all__ = ["build_executable", "check_output_path", "compile_c", "link_objects", "write_library", "written_files"]
