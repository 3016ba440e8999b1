"""From the loop IR to machine code."""

from luthier.codegen.c_kernels import emit_kernels
from luthier.codegen.llvm_functions import emit_module
from luthier.codegen.llvm_machine import assembly_text, compile_functions

__all__ = ["assembly_text", "compile_functions", "emit_kernels", "emit_module"]
