"""Compiles a kernel to machine code. What is measured and what ships are both built here."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from luthier.codegen import compile_functions, emit_kernels, emit_module, nvrtc
from luthier.graph.layouts import View
from luthier.graph.tasks import Task
from luthier.ir.loops import Buffer, Function
from luthier.library.program import Module
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Candidate
from luthier.target import Target

_UNNAMED = "kernel_" + "x" * 24


@dataclass(frozen=True)
class PackedTable:
    """A product that reads the same weights as a look-up."""

    product: "KernelSpec"
    operands: tuple[tuple[int, int], ...]  # each one's number in the look-up and in the product


@dataclass(frozen=True)
class KernelSpec:
    """All that decides a kernel's code. It can be pickled, so another process can build the kernel."""

    task: Task
    target: Target
    candidate: Candidate | None  # None for the plain lowering
    views: tuple[View, ...]
    usual: Task | None = None  # what the candidate schedules, if the task's sizes vary
    table: PackedTable | None = None

    def __post_init__(self) -> None:
        # Caches guide only estimates, so a kernel that was built for one device serves the next.
        usual = {name: getattr(Target, name) for name in ("l1_bytes", "l2_bytes", "l3_bytes", "in_order")}
        object.__setattr__(self, "target", replace(self.target, **usual))


@dataclass(frozen=True)
class BuiltKernel:
    """A kernel's machine code, with what a plan needs in order to call it."""

    code: bytes  # an object file with the functions that run on the processor; empty if there are none
    outline: Kernel  # its functions have no bodies
    symbols: Mapping[Function, str]
    packings: Mapping[Buffer, str]  # a hash of how each is packed, by which kernels share it
    module: Module | None = None  # with those that run on a GPU
    usage: Mapping[Function, nvrtc.Usage] = field(default_factory=dict)  # registers and spills, of those for CUDA


def name_functions(kernel: Kernel, prefix: str) -> tuple[dict[str, Function], dict[str, Function], dict[str, Function]]:
    """Return the kernel's functions by symbol: all of them, those for the host and those for a GPU."""
    functions = enumerate(kernel.prepare + kernel.phases)
    named = {f"{prefix}_{number}_{function.name}": function for number, function in functions}
    on_host = {symbol: function for symbol, function in named.items() if not function.thread}
    return named, on_host, {symbol: function for symbol, function in named.items() if function.thread}


def build_kernel(kernel: Kernel, target: Target) -> BuiltKernel:
    """Compile a kernel. Its symbols are a hash of its code, so kernels that come out alike are stored once."""
    named, on_host, on_gpu = name_functions(kernel, _UNNAMED)
    code = compile_functions(on_host, target) if on_host else b""
    text = emit_kernels(on_gpu, target.gpu, (*kernel.packed, *kernel.workspace)) if target.gpu else ""
    name = f"kernel_{hashlib.sha256(code + text.encode()).hexdigest()}"[: len(_UNNAMED)]
    hollow = tuple(replace(function, body=()) for function in named.values())
    symbols = {function: symbol.replace(_UNNAMED, name) for function, symbol in zip(hollow, named, strict=True)}
    text = text.replace(_UNNAMED, name)
    module, usage = Module(text.encode()) if text else None, {}
    if text and target.gpu and target.gpu.api == "cuda":
        compiled, cubins = nvrtc.compile_for_cards(text, target.gpu.architecture, target.gpu.later_architectures)
        module = Module(compiled.ptx, cubins)
        usage = {function: compiled.usage[symbol] for function, symbol in symbols.items() if symbol in compiled.usage}
    return BuiltKernel(
        code.replace(_UNNAMED.encode(), name.encode()),
        replace(kernel, prepare=hollow[: len(kernel.prepare)], phases=hollow[len(kernel.prepare) :], unpackers={}),
        symbols,
        {packed: _packing_hash(packed, packers, target, bool(on_gpu)) for packed, packers in kernel.packers.items()},
        module,
        usage,
    )


def _packing_hash(packed: Buffer, packers: Sequence[Function], target: Target, for_gpu: bool) -> str:
    """Hash how a buffer is packed. The features count, since one kernel's code packs for all that share the buffer."""
    loops = [(function.items, emit_module({"pack": function}, target)) for function in packers]
    return hashlib.sha256(
        repr((loops, packed.bytes, packed.width, sorted(target.features), for_gpu)).encode()
    ).hexdigest()
