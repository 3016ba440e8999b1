"""Runs LLVM. The emitter has vectorised, unrolled and hoisted already, so registers' promotion is the only pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from threading import Lock

import llvmlite.binding as llvm

from luthier.codegen.llvm_functions import emit_module
from luthier.ir.loops import Function
from luthier.target.hardware import Target

_OPTIONS_LOCK = Lock()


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


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """The emitter steps its own pointers. LLVM's options are the whole process's, so this one is put back."""
    with _OPTIONS_LOCK:
        llvm.set_option("luthier", "-disable-lsr=true")
        try:
            yield
        finally:
            llvm.set_option("luthier", "-disable-lsr=false")


def compile_functions(functions: Mapping[str, Function], target: Target, hidden: bool = False) -> bytes:
    """An object file with each function under its symbol. Hidden symbols do not leave the library."""
    module = _module(functions, target, hidden)
    with _without_strength_reduction():
        return bytes(_machine(target.triple, target.features).emit_object(module))


def assembly_text(functions: Mapping[str, Function], target: Target) -> str:
    module = _module(functions, target, hidden=False)
    with _without_strength_reduction():
        return str(_machine(target.triple, target.features).emit_assembly(module))
