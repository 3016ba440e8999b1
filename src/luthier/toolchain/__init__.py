"""Compiling C and linking through zig or LUTHIER_CC, with a cache."""

from luthier.folders import library_folder
from luthier.toolchain.library import write_library
from luthier.toolchain.linking import build_executable, link_objects
from luthier.toolchain.outputs import check_output_path, written_files

__all__ = ["build_executable", "check_output_path", "library_folder", "link_objects", "write_library", "written_files"]
