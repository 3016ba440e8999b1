"""From the loop IR to machine code."""

from luthier.codegen.llvm_functions import emit_module
from luthier.codegen.llvm_machine import assembly_text, compile_functions

__all__ = ["assembly_text", "compile_functions", "emit_module"]
