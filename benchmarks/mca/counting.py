"""Counts how often each basic block of a kernel runs, by running it under qemu."""

import re
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.mca.assembly import Block, blocks_of, multiply_adds
from benchmarks.mca.cores import llvm_tool, output_of, remembered
from luthier.codegen import assembly_text
from luthier.devices.transports.qemu import qemu_transport
from luthier.ir.loops import Buffer
from luthier.schedules.kernel import Kernel
from luthier.target import Target
from luthier.toolchain import build_executable, link_objects

PLATFORM = "aarch64-linux"
_COUNT = """stp x0, x1, [sp, #-16]!
adrp x0, .Lcounts+{0}
ldr x1, [x0, :lo12:.Lcounts+{0}]
add x1, x1, #1
str x1, [x0, :lo12:.Lcounts+{0}]
ldp x0, x1, [sp], #16
"""


@cache
def _runner() -> list[str | Path]:
    program = build_executable([str(Path(__file__).with_name("count.c"))], PLATFORM)
    return [*qemu_transport("qemu:max", None).command[:-1], program]


def _counting(assembly: str, blocks: Sequence[Block], idle: Sequence[str]) -> str:
    """Return the assembly with a counter in each block. Multiply-adds steer nothing and emulate slowly, so they go."""
    lines = assembly.splitlines()
    for number, block in enumerate(blocks):
        for line, instruction in enumerate(block.instructions, block.line) if block.function not in idle else ():
            if multiply_adds(instruction) and lines[line].strip() == instruction:
                lines[line] = ""
        lines[block.line] = _COUNT.format(8 * number) + lines[block.line]
    # The counters may put a label out of a short branch's reach.
    text = re.sub(r"(tbn?z\s.*, )(\.L\w+)", r"\g<1>1f\nb 2f\n1: b \2\n2:", "\n".join(lines))
    return f"{text}\n.bss\n.globl counts\n.p2align 3\ncounts:\n.Lcounts: .zero {8 * len(blocks)}\n"


def _word(buffer: Buffer) -> int:
    """Return 8 bytes of an operand. With these values no term is skipped or masked, and Winograd's guard passes."""
    value = 0.37 if buffer.dtype.is_float else 1
    return int(np.full(8 // buffer.dtype.bytes, value, buffer.dtype.numpy).view(np.int64)[0])


def _run(source: str, request: Sequence[int]) -> bytes:
    assemble = [llvm_tool("llvm-mc"), "-triple=aarch64", "-mcpu=neoverse-v2", "-filetype=obj", "-o", "-"]
    with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as library:
        library.write(link_objects([output_of(assemble, source.encode())], PLATFORM))
        return output_of([*_runner(), library.name], np.array(request, np.int64).tobytes())


def block_counts(kernel: Kernel, target: Target) -> dict[Block, int]:
    """Return all blocks of the kernel's machine code, with how often each runs in one inference on one thread."""
    functions = {f"function{number}": each for number, each in enumerate(kernel.prepare + kernel.phases)}
    assembly, at_open = assembly_text(functions, target), len(kernel.prepare)
    blocks = blocks_of(assembly)
    source = _counting(assembly, blocks, [*functions][:at_open])
    words = {operand.buffer: _word(operand.buffer) for operand in kernel.operands}
    words |= dict.fromkeys((*kernel.packed, *kernel.workspace), 0)
    request = [len(blocks), len(words), *(part for buffer in words for part in (buffer.bytes, words[buffer]))]
    request.append(len(functions))
    for function in functions.values():
        request += [function.items, function.scratch_size, len(function.parameters)]
        request += map([*words].index, function.parameters)
    counts = remembered(partial(_run, source, request), source, str(request))
    so_far = np.frombuffer(bytes(8 * len(blocks)) + counts, np.int64).reshape(-1, len(blocks))
    return dict(zip(blocks, map(int, so_far[-1] - so_far[at_open]), strict=True))
