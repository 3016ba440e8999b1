"""From the loop IR to machine code."""

from luthier.codegen.c_kernels import emit_kernels
from luthier.codegen.llvm_functions import define, emit_module
from luthier.codegen.llvm_machine import assembly_text, compile_apart, compile_functions
from luthier.codegen.llvm_subroutines import UNNAMED, name_for

__all__ = [
    "UNNAMED",
    "assembly_text",
    "compile_apart",
    "compile_functions",
    "define",
    "emit_kernels",
    "emit_module",
    "name_for",
]
