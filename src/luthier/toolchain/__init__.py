"""Compiling C and linking through zig, with its cache."""

from luthier.toolchain.compiling import build_executable, compile_c
from luthier.toolchain.linking import link_objects

__all__ = ["build_executable", "compile_c", "link_objects"]
