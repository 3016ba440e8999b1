"""Runs LLVM. The emitter has vectorised, unrolled and hoisted already, so registers' promotion is the only pass."""

from collections.abc import Mapping
from functools import cache

import llvmlite.binding as llvm

from luthier.codegen.llvm_functions import emit_module
from luthier.ir.loops import Function
from luthier.target.hardware import Target


@cache
def _machine(triple: str, features: frozenset[str]) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    enabled = ",".join(f"+{feature}" for feature in sorted(features))
    return llvm.Target.from_triple(triple).create_target_machine("", enabled, opt=2, reloc="pic", codemodel="small")


def _module(functions: Mapping[str, Function], target: Target, hidden: bool) -> llvm.ModuleRef:
    machine = _machine(target.triple, target.features)
    module = llvm.parse_assembly(emit_module(functions, target, hidden))
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_functions(functions: Mapping[str, Function], target: Target, hidden: bool = False) -> bytes:
    """An object file with each function under its symbol. Hidden symbols do not leave the library."""
    return bytes(_machine(target.triple, target.features).emit_object(_module(functions, target, hidden)))


def assembly_text(functions: Mapping[str, Function], target: Target) -> str:
    return str(_machine(target.triple, target.features).emit_assembly(_module(functions, target, hidden=False)))
