"""Compiles a kernel to machine code. What is measured and what ships are both built here."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from luthier.codegen import UNNAMED, compile_apart, define, emit_kernels, name_for, nvrtc
from luthier.graph.layouts import View
from luthier.graph.tasks import Task
from luthier.ir.loops import Buffer, Function
from luthier.library.program import Module
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Candidate
from luthier.target import Target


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
        guides = ("l1_bytes", "l2_bytes", "l3_bytes", "in_order", "fast_cores")
        usual = {name: getattr(Target, name) for name in guides}
        object.__setattr__(self, "target", replace(self.target, **usual))


@dataclass(frozen=True)
class BuiltKernel:
    """A kernel's machine code, with what a plan needs in order to call it."""

    objects: tuple[bytes, ...]  # with the functions that run on the processor. Other kernels may have the same ones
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


def aligned_buffers(kernel: Kernel) -> tuple[Buffer, ...]:
    """Return the buffers that start on 16 bytes on a GPU. `kernel_spec` sees to that for operands."""
    return (*(operand.buffer for operand in kernel.operands), *kernel.packed, *kernel.workspace)


def build_kernel(kernel: Kernel, target: Target) -> BuiltKernel:
    """Compile a kernel. Its symbols hold a hash of their code, so what comes out alike is stored once."""
    named, on_host, on_gpu = name_functions(kernel, UNNAMED)
    definitions = {function: define(symbol, function, target) for symbol, function in on_host.items()}
    hashed, objects = compile_apart(definitions, target)
    text = emit_kernels(on_gpu, target.gpu, aligned_buffers(kernel)) if target.gpu else ""
    name = name_for(text.encode())
    hashed |= {function: symbol.replace(UNNAMED, name) for symbol, function in on_gpu.items()}
    symbols = {replace(function, body=()): hashed[function] for function in named.values()}
    hollow, text = tuple(symbols), text.replace(UNNAMED, name)
    packings = {
        packed: _packing_hash(packed, [(f.items, definitions[f].body) for f in packers], target, bool(on_gpu))
        for packed, packers in kernel.packers.items()
    }
    module, usage = Module(text.encode()) if text else None, {}
    if text and target.gpu and target.gpu.api == "cuda":
        compiled, cubins = nvrtc.compile_for_cards(text, target.gpu.architecture, target.gpu.later_architectures)
        module = Module(compiled.ptx, cubins)
        usage = {function: compiled.usage[symbol] for function, symbol in symbols.items() if symbol in compiled.usage}
    return BuiltKernel(
        tuple(objects),
        replace(kernel, prepare=hollow[: len(kernel.prepare)], phases=hollow[len(kernel.prepare) :], unpackers={}),
        symbols,
        packings,
        module,
        usage,
    )


def _packing_hash(packed: Buffer, loops: Sequence[tuple[int, str]], target: Target, for_gpu: bool) -> str:
    """Hash how a buffer is packed. The features count, since one kernel's code packs for all that share the buffer."""
    return hashlib.sha256(
        repr((loops, packed.bytes, packed.width, sorted(target.features), for_gpu)).encode()
    ).hexdigest()
