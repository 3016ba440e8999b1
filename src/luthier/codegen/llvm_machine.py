"""Runs LLVM. The emitter has already vectorised, unrolled and hoisted, so the only IR pass is SROA."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from threading import Lock
from typing import Any

import llvmlite.binding as llvm

from luthier.codegen.llvm_functions import emit_module
from luthier.codegen.llvm_subroutines import UNNAMED, Definition, module_of, name_for
from luthier.ir.expressions import Expr, MultiplyAdd, Unary, walk
from luthier.ir.fragments import MatrixAdd
from luthier.ir.loops import Function, Pick, parts_of, statements
from luthier.ir.types import FLOAT16
from luthier.target.hardware import Target

_Options = tuple[tuple[str, tuple[str, str]], ...]

_OPTIONS_LOCK = Lock()
# Options, with our value and the usual one. The emitter steps its own pointers.
_ALWAYS = {"disable-lsr": ("true", "false")}
# A tile that multiplies by lane fills the registers and places its own loads. Moving them would make it spill, and
# pairing them would undo loading early.
_AS_WRITTEN = {
    **dict.fromkeys(("enable-misched", "enable-post-misched", "aarch64-enable-ldst-opt"), ("false", "true")),
    "pre-RA-sched": ("source", "default"),
}
# The constants that narrow results to bytes or float16 would be hoisted, and take the registers of the tile's sums.
_NO_HOISTING = {"disable-machine-licm": ("true", "false")}
# On ARMv7, hoisted constants would push the sums into the half of the registers that lanes must come from.
_FEW_REGISTERS = {**_NO_HOISTING, "greedy-reverse-local-assignment": ("true", "false")}


@cache
def _machine(triple: str, features: frozenset[str]) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    enabled = ",".join(f"+{feature}" for feature in sorted(features))
    return llvm.Target.from_triple(triple).create_target_machine("", enabled, opt=2, reloc="pic", codemodel="small")


def _is_narrow(value: Expr) -> bool:
    is_half_product = isinstance(value, MultiplyAdd) and value.dtype == FLOAT16
    return is_half_product or (isinstance(value, Unary) and value.operation == "round")


def _neon_options(function: Function, target: Target) -> dict[str, tuple[str, str]]:
    parts = list(walk(*(value for statement in statements(function.body) for value in parts_of(statement)[0])))
    if not any(isinstance(part, Pick | MatrixAdd) for part in parts):
        return _AS_WRITTEN if function.places_loads else {}
    narrows = any(map(_is_narrow, parts))
    return _AS_WRITTEN | (_FEW_REGISTERS if target.registers <= 16 else _NO_HOISTING if narrows else {})


def _runner(functions: Iterable[Function], target: Target, emit: Callable[..., Any]) -> Callable[[str], Any]:
    """Return what runs LLVM on a module's text, with the options that suit these functions."""
    options = dict(_ALWAYS)
    for function in functions if target.has_lane_products else ():
        options |= _neon_options(function, target)
    return partial(_run, machine=_machine(target.triple, target.features), options=tuple(options.items()), emit=emit)


@lru_cache(maxsize=512)  # candidates share most of their packing and subroutines, and so do a model's shapes
def _run(text: str, machine: llvm.TargetMachine, options: _Options, emit: Callable[..., Any]) -> Any:
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    with _OPTIONS_LOCK:  # LLVM's options are global to the process
        try:
            for name, (ours, _) in options:
                llvm.set_option("luthier", f"-{name}={ours}")
            return emit(machine, module)
        finally:
            for name, (_, usual) in options:
                llvm.set_option("luthier", f"-{name}={usual}")


def compile_apart(
    definitions: Mapping[Function, Definition], target: Target
) -> tuple[dict[Function, str], list[bytes]]:
    """Return the functions' symbols, and an object file for each function and subroutine.

    A hash of its code starts each symbol, in place of UNNAMED, so that those that come out alike are stored once.
    """
    run, objects = _runner(definitions, target, llvm.TargetMachine.emit_object), []

    def compiled(definition: Definition) -> str:
        code = bytes(run(module_of([definition], target)))
        for callee in definition.callees:
            code = code.replace(callee.symbol.encode(), compiled(callee).encode())
        symbol = name_for(code) + definition.symbol[len(UNNAMED) :]
        objects.append(code.replace(definition.symbol.encode(), symbol.encode()))
        return symbol

    return {function: compiled(definition) for function, definition in definitions.items()}, objects


def compile_functions(functions: Mapping[str, Function], target: Target) -> bytes:
    """Return one object file with each function under its symbol."""
    return bytes(_runner(functions.values(), target, llvm.TargetMachine.emit_object)(emit_module(functions, target)))


def assembly_text(functions: Mapping[str, Function], target: Target) -> str:
    return str(_runner(functions.values(), target, llvm.TargetMachine.emit_assembly)(emit_module(functions, target)))
